"""Carry the settings that a program gave Pillow to the workers, which are not forked from it."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

from loaderd.protocol.declaration import Declaration, FileField, Part, map_parts
from loaderd.protocol.pillow_settings import DEFAULTS, PLUGINS_OPTION, SETTINGS_OPTION


def with_pillow_settings(declaration: Declaration) -> Declaration:
    """Return the declaration, with this process's Pillow settings among the options of its image fields."""
    found = {SETTINGS_OPTION: _changed_settings(), PLUGINS_OPTION: _plugins()}
    options = {name: value for name, value in found.items() if value}
    return map_parts(partial(_with_options, options), declaration) if options else declaration


def _changed_settings() -> dict[str, int | float | None]:
    changed = {}
    for setting, default in DEFAULTS.items():
        module, name = setting.split(".")
        if (value := getattr(sys.modules.get(f"PIL.{module}"), name, default)) != default:
            changed[setting] = value if value is None else int(value) if abs(value) < 2**63 else float(value)
    return changed


def _plugins() -> list[str]:
    """List the formats that Pillow opens with code from outside its package."""
    openers = getattr(sys.modules.get("PIL.Image"), "OPEN", {})
    return sorted(name for name, (opener, _) in openers.items() if not opener.__module__.startswith("PIL."))


def _with_options(options: dict[str, Any], part: Part) -> Part:
    images = {
        name: spec.with_decoding_options(options)
        for name, spec in part.fields.items()
        if isinstance(spec, FileField) and spec.decoding.format == "image"
    }
    return replace(part, fields=part.fields | images)
