"""Convert the user's table, in whatever form, to plain columns that can be sent to a daemon."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loaderd.protocol.declaration import TableColumns
from loaderd.protocol.dtypes import exact_array, is_array_type

_SCALARS = int | float | complex | np.number | np.bool_ | np.datetime64


def plain_table(table: Any, root: str) -> TableColumns | str | None:
    """Return the table's columns. A CSV file stays a path, so that the daemon reads it where the data is."""
    if table is None:
        return None
    if isinstance(table, str | os.PathLike):
        return os.path.join(root, os.path.expanduser(table))
    if isinstance(table, Mapping):
        columns = dict(table)
    elif hasattr(table, "columns"):
        if len(set(table.columns)) != len(table.columns):
            raise ValueError(f"the table has two columns of the same name: {list(table.columns)}")
        columns = {name: table[name] for name in table.columns}
    elif isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
        columns = {name: [row.get(name) for row in table] for name in dict.fromkeys(n for row in table for n in row)}
    else:
        raise TypeError(
            "the table must be a dict of columns, a list of dicts, a DataFrame or a CSV file's path, "
            f"not a {type(table).__name__}. Fields are keywords, as in ld.dataset(x=ld.npy(...))."
        )
    plain = {str(name): _plain_column(name, cells) for name, cells in columns.items()}
    if len(set(lengths := {name: len(cells) for name, cells in plain.items()}.values())) != 1 or 0 in lengths:
        described = ", ".join(f"{name} has {len(cells)}" for name, cells in plain.items()) or "it has no columns"
        raise ValueError(f"the table's columns need rows, and equally many: {described}")
    return plain


def _plain_column(name: str, cells: Any) -> np.ndarray | list[Any]:
    if isinstance(cells, str | bytes | Mapping | set) or not hasattr(cells, "__len__"):
        raise TypeError(f"the table's column {name!r} must be a sequence, not a {type(cells).__name__}")
    # Nullable integers would become floats, and pandas' own blanks would become text.
    if hasattr(cells, "isna") and (not isinstance(cells.dtype, np.dtype) or cells.dtype.hasobject):
        cells = cells.to_numpy(object, na_value=None)
    if np.ma.is_masked(cells):
        cells = cells.tolist()
    if hasattr(cells, "__array__"):
        if is_array_type((array := np.asarray(cells)).dtype):
            return array.copy()
        cells = array.tolist()
    is_uniform = len(kinds := set(map(type, cells))) == 1 and issubclass(kinds.pop(), _SCALARS)
    numbers = exact_array(cells) if is_uniform else None
    return [_plain_cell(cell) for cell in cells] if numbers is None else numbers


def _plain_cell(cell: Any) -> Any:
    if isinstance(cell, np.generic):
        cell = cell.item()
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
