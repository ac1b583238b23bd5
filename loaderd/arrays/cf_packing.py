"""Unpack numbers by the CF conventions, which netCDF and Zarr files follow: scale, offset and missing values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


@dataclass(frozen=True)
class CfPacking:
    """How one array's stored numbers become those that are meant. Types and rounding are xarray's."""

    dtype: np.dtype  # of the result
    counted_as: np.dtype  # the stored type, with the sign that `_Unsigned` gives it
    scale: np.number | None
    offset: np.number | None
    fills: tuple[np.number, ...]  # stored numbers that mean NaN
    changes: str  # names the attributes that alter a value, and not only its type

    @staticmethod
    def of(stored: np.dtype, attributes: Mapping[str, Any]) -> CfPacking | None:
        """Read an array's attributes. Returns None if there is nothing to do, and raises ValueError for a bad one."""
        if stored.kind not in "iuf":
            return None
        stored = np.dtype(stored.str).newbyteorder("=")
        sign = {("i", "true"): "u", ("u", "false"): "i"}.get((stored.kind, str(attributes.get("_Unsigned")).lower()))
        counted_as = np.dtype(f"{sign}{stored.itemsize}") if sign else stored
        scale, offset = _number(attributes, "scale_factor"), _number(attributes, "add_offset")
        fills = {name: _fills(attributes.get(name), stored) for name in ("_FillValue", "missing_value")}
        marks = tuple(fill for each in fills.values() for fill in each)
        dtype = _result_type(counted_as, scale, offset, bool(marks))
        effects = {"scale_factor": scale not in (None, 1), "add_offset": offset, **fills, "_Unsigned": sign}
        changes = ", ".join(name for name, effect in effects.items() if effect)
        return CfPacking(dtype, counted_as, scale, offset, marks, changes) if changes or dtype != stored else None

    def unpacked(self, stored: np.ndarray) -> np.ndarray:
        """Return the meant values, in a new array."""
        counts = stored.astype(self.counted_as, copy=False)
        values = counts.astype(self.dtype)
        for fill in self.fills:
            values[stored == fill] = np.nan
            if counts.dtype.kind != stored.dtype.kind:  # writers state it with either sign
                values[counts == fill] = np.nan
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def _number(attributes: Mapping[str, Any], name: str) -> np.number | None:
    if attributes.get(name) is None:
        return None
    if (value := np.ravel(attributes[name])).size != 1 or value.dtype.kind not in "iuf":
        raise ValueError(f"its {name} is not one number")
    number: np.number = value[0]
    return number


def _fills(stated: Any, stored: np.dtype) -> list[np.number]:
    if (values := np.ravel(stated)).dtype.kind not in "iuf":
        return []
    with np.errstate(over="ignore"):  # a double such as 1e20 marks the nearest number of the array's type
        return list(values[~np.isnan(values)].astype(stored if stored.kind == "f" else values.dtype))


def _result_type(stored: np.dtype, scale: np.number | None, offset: np.number | None, has_fills: bool) -> np.dtype:
    if scale is None and offset is None:
        return np.promote_types(stored, np.float32) if has_fills and stored.kind != "f" else stored
    is_single = isinstance(scale, np.float32) and (offset is None or isinstance(offset, np.float32))
    is_too_fine = offset is not None and stored.kind != "f" and stored.itemsize == 4
    return np.dtype(np.float32 if is_single and not is_too_fine else np.float64)
