"""Carry the settings that a program gave Pillow to the workers, which are not forked from it."""

import sys
from dataclasses import replace
from typing import Any

from loaderd.protocol.declaration import Concat, Declaration, FileField, Part, Split, Subset, parts_of
from loaderd.protocol.pillow_settings import DEFAULTS, PLUGINS_OPTION, SETTINGS_OPTION


def with_pillow_settings(declaration: Declaration) -> Declaration:
    """Return the declaration, with this process's Pillow settings among the options of its image fields."""
    found = {SETTINGS_OPTION: _changed_settings(), PLUGINS_OPTION: _plugins()}
    options = {name: value for name, value in found.items() if value}
    return _with_options(declaration, options) if options and any(map(_images, parts_of(declaration))) else declaration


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


def _images(part: Part) -> dict[str, FileField]:
    return {name: spec for name, spec in part.fields.items() if isinstance(spec, FileField) and spec.format == "image"}


def _with_options(declaration: Declaration, options: dict[str, Any]) -> Declaration:
    selections: list[Subset | Split] = []  # they may be nested too deeply for recursion
    while isinstance(declaration, Subset | Split):
        selections.append(declaration)
        declaration = declaration.of
    if isinstance(declaration, Concat):
        declaration = Concat(tuple(_with_options(member, options) for member in declaration.members))
    else:
        images = {name: replace(spec, options=spec.options | options) for name, spec in _images(declaration).items()}
        declaration = replace(declaration, fields=declaration.fields | images)
    for selection in reversed(selections):
        declaration = replace(selection, of=declaration)
    return declaration
