"""Convert a table's cells to plain data, which can be sent to a daemon and kept in an index."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from loaderd.protocol.dtypes import exact_array, is_array_type

_SCALARS = int | float | complex | np.number | np.bool_ | np.datetime64


def plain_column(name: str, cells: Any) -> np.ndarray | list[Any]:
    """Return a column as one array if that loses nothing, or else as a list with None for its blanks."""
    if isinstance(cells, str | bytes | Mapping | set) or not hasattr(cells, "__len__"):
        raise TypeError(f"the table's column {name!r} must be a sequence, not a {type(cells).__name__}")
    # Integers beside blanks would become floats, and pandas' own blanks would become text.
    if hasattr(cells, "isna") and (not isinstance(cells.dtype, np.dtype) or cells.dtype.hasobject):
        cells = np.where(cells.isna(), np.array(None), cells.astype(object))
    if np.ma.is_masked(cells):
        cells = cells.filled(np.array("NaT", cells.dtype)) if cells.dtype.kind in "mM" else cells.tolist()
    if hasattr(cells, "null_count") and _may_be_rounded(np.asarray(cells)):  # Arrow and Polars, likewise
        cells = cells.to_pylist() if hasattr(cells, "to_pylist") else cells.to_list()
    if hasattr(cells, "__array__"):
        if is_array_type((array := np.asarray(cells)).dtype):
            return array.copy()
        cells = array.tolist()
    is_uniform = len(kinds := set(map(type, cells))) == 1 and issubclass(kinds.pop(), _SCALARS)
    numbers = exact_array(cells) if is_uniform else None
    return [_plain_cell(cell) for cell in cells] if numbers is None else numbers


def _plain_cell(cell: Any) -> Any:
    if type(cell) in (str, float):
        return cell
    if (pandas := sys.modules.get("pandas")) and (cell is pandas.NA or cell is pandas.NaT):
        return None
    if isinstance(cell, np.generic):  # a time in nanoseconds would become a bare integer
        cell = str(cell) if cell.dtype.kind == "M" and isinstance(cell.item(), int) else cell.item()
    if np.ma.is_masked(cell):
        return cell.tolist()
    if hasattr(cell, "__array__"):
        return np.asarray(cell).copy()
    if isinstance(cell, list | tuple):
        are_numbers = cell and all(isinstance(item, int | float | np.number) for item in cell)
        numbers = exact_array(cell) if are_numbers else None
        return [_plain_cell(item) for item in cell] if numbers is None else numbers
    if isinstance(cell, Mapping):
        return {key: _plain_cell(item) for key, item in cell.items()}
    if isinstance(cell, int) and not -(2**63) <= cell < 2**64:
        return str(cell)
    return cell if cell is None or isinstance(cell, str | bytes | int | float) else str(cell)


def _may_be_rounded(array: np.ndarray) -> bool:
    return array.dtype == np.float64 and bool((abs(array) >= 2**53).any())
