"""Convert the user's table, in whatever form, to plain columns that can be sent to a daemon."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from loaderd.protocol.cells import plain_column
from loaderd.protocol.declaration import CsvTable, TableColumns
from loaderd.protocol.urls import plain_location, url_scheme


def csv(
    path: str | os.PathLike[str],
    *,
    columns: Iterable[str] | None = None,
    separator: str | None = None,
    quoted: bool | None = None,
) -> CsvTable:
    """Declare a CSV file as a dataset's table, and say what is not to be guessed about it. No file is touched yet.

        ld.dataset(ld.csv("metadata.csv", columns=["id", "text"], quoted=False), text=ld.column("text"))

    Args:
        path: The file, relative to the dataset's root.
        columns: The names of all columns, in order, for a file without a header.
        separator: The character between cells. Left out, it is the comma, semicolon, tab or bar that fits.
        quoted: False makes quotation marks plain text, so that each line is a row. True lets them enclose cells, which
            may then hold separators and line breaks. Left out, the file's content decides.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a file's path, not a {type(path).__name__}")
    if not (file := os.fsdecode(path)) or "\0" in file:
        raise ValueError(f"{file!r} is no path")
    if not isinstance(separator, str | None):
        raise TypeError(f"separator must be a str, not a {type(separator).__name__}")
    if separator is not None and (len(separator) != 1 or separator in '"\r\n\0'):
        raise ValueError(f"separator must be one character, and no quotation mark or line break, not {separator!r}")
    if not isinstance(quoted, bool | np.bool_ | None):  # the csv module's QUOTE_NONE would count as true
        raise TypeError(f"quoted must be True, False or None, not {quoted!r}")
    names = None if columns is None else _column_names(columns)
    return CsvTable(file, names, separator, None if quoted is None else bool(quoted))


def plain_table(table: Any, root: str) -> TableColumns | CsvTable | str | None:
    """Return the table's columns. A file stays a path, so that the daemon reads it where the data is."""
    if table is None:
        return None
    if isinstance(table, CsvTable):
        return dataclasses.replace(table, path=_below(root, table.path))
    if isinstance(table, str | os.PathLike):
        return _below(root, os.fsdecode(table))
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
            "the table must be a dict of columns, a list of dicts, a DataFrame, a file's path or ld.csv(...), "
            f"not a {type(table).__name__}. Fields are keywords, as in ld.dataset(x=ld.npy(...))."
        )
    plain = {str(name): plain_column(name, cells) for name, cells in columns.items()}
    if len(plain) != len(columns):
        raise ValueError(f"the table has two columns of the same name: {list(columns)}")
    if len(set(lengths := {name: len(cells) for name, cells in plain.items()}.values())) != 1 or 0 in lengths:
        described = ", ".join(f"{name} has {len(cells)}" for name, cells in plain.items()) or "it has no columns"
        raise ValueError(f"the table's columns need rows, and equally many: {described}")
    return plain


def _below(root: str, path: str) -> str:
    """Resolve a table's path, without normalising it: only the file system knows where "link/.." leads."""
    return path if url_scheme(path := plain_location(path)) else os.path.join(root, os.path.expanduser(path))


def _column_names(columns: Iterable[str]) -> tuple[str, ...]:
    is_ordered = isinstance(columns, Iterable) and not isinstance(columns, str | bytes | set | frozenset)
    names = tuple(columns) if is_ordered else ()
    if not is_ordered or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a sequence of names, not {columns!r:.80}")
    if not names or not all(names) or len(set(names)) != len(names):
        raise ValueError(f"columns must give each column a name of its own, not {list(names)}")
    return tuple(map(str, names))
