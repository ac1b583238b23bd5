"""A field's `unpack` option, for the formats whose attributes follow the CF conventions."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from loaderd.arrays.cf_packing import CfPacking
from loaderd.formats.source import Source
from loaderd.protocol.declaration import Key

AS_STORED = "unpack=False for the stored numbers without this warning"
_UNPACK = f"Pass unpack=True to apply scale_factor, add_offset and _FillValue (as NaN), or {AS_STORED}"
_FILLS = "_FillValue", "missing_value"


def packing_to_apply(source: Source, dtype: np.dtype, stated: Mapping[str, Any], key: Key) -> CfPacking | None:
    """Return how the field unpacks an array with these attributes, if it does. Warns if `unpack` is left out."""
    if (unpack := source.options.get("unpack")) is False or not stated:
        return None
    try:
        packing = _packing_of(dtype, stated)
    except ValueError as error:
        if unpack:
            raise source.error(f"it cannot be unpacked: {error}", "Pass unpack=False", key) from None
        source.warn("packed", f"it arrives as stored, and {error}", f"Pass {AS_STORED}", key)
        return None
    if packing and not unpack and packing.changes:
        source.warn("packed", f"it arrives as stored, without regard to its {packing.changes}", _UNPACK, key)
    return packing if unpack else None


def with_parsed_fills(stated: dict[str, Any]) -> dict[str, Any]:
    """Convert the fill values that are given as text, such as "-9999", to their numbers."""
    return stated | {name: _parsed(stated[name]) for name in _FILLS if name in stated}


def _packing_of(dtype: np.dtype, stated: Mapping[str, Any]) -> CfPacking | None:
    """Like `CfPacking.of`, which ignores a fill value that is text. That is right only for one such as "none"."""
    for name in _FILLS if dtype.kind in "iuf" else ():
        if any(map(str.isdigit, text := _text_of(stated.get(name)))):
            raise ValueError(f"its {name} {text!r} is not a number")
    return CfPacking.of(dtype, stated)


def _parsed(fill: Any) -> Any:
    if words := _text_of(fill).split():
        for number in int, float:
            with suppress(ValueError, OverflowError):
                return np.array([number(word) for word in words], number)
    return fill


def _text_of(value: Any) -> str:
    items = (item.decode(errors="replace") if isinstance(item, bytes) else item for item in np.ravel(value))
    return " ".join(item for item in items if isinstance(item, str))
