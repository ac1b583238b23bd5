"""The table that selects a part's samples."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loaderd.errors import DataError, examples
from loaderd.formats.csv.table import read_csv
from loaderd.formats.opening import opened, reading
from loaderd.formats.tables import table_format
from loaderd.protocol.cells import plain_column
from loaderd.protocol.declaration import CsvTable, Part, TableColumns
from loaderd.storage.registry import open_file

FILL_OR_MISSING = "Fill in such cells, drop those rows, or give the field a missing= value"


@dataclass(frozen=True)
class Table:
    """A part's table, from a file or from the declaration itself."""

    name: str  # for messages
    columns: TableColumns  # none in a part that has no table
    lines: Sequence[int] = ()  # of a text file, for each row
    warnings: list[str] = field(default_factory=list)
    stamps: dict[str, list[int]] = field(default_factory=dict)  # of its file, by its path

    @staticmethod
    def of(part: Part, wanted: Collection[str]) -> Table:
        if part.table is None:
            return Table(part.root, {})
        if isinstance(part.table, str) and (format := _format_of(part.table)):
            table = _typed_table(format, part.table, wanted)
        elif isinstance(part.table, str | CsvTable):
            path = part.table if isinstance(part.table, str) else part.table.path
            columns, lines, warnings, stamp = read_csv(part.table, wanted)
            table = Table(path, dict(columns), lines, warnings, {path: list(stamp)})
        else:
            table = Table("the table", part.table)
        if not table.length:
            raise DataError(table.name, "it has no rows", "List at least one sample")
        return table

    @property
    def length(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def place(self, row: int) -> str:
        """Name a row for a message, counting from 1.

        A text file's line is added: an editor shows that, and it counts the header and blank rows too.
        """
        return f"row {row + 1:,}" + (f" (line {self.lines[row]:,})" if self.lines else "")

    def check_filled(self, row: int, names: Iterable[str], consequence: str, remedy: str) -> None:
        """Raise if the row has an empty cell among `names`, which is the likely cause when it matches nothing."""
        for name in names:
            if name in self.columns and not self.texts(name)[row].strip():
                raise DataError(self.name, f"it has an empty cell in {self.place(row)}, so {consequence}", remedy, name)

    def texts(self, name: str) -> list[str]:
        """A column's cells as they fill a pattern."""
        cells = self.columns[name]
        listed = cells.tolist() if isinstance(cells, np.ndarray) else _as_integers(cells)
        return [
            os.fsdecode(cell) if isinstance(cell, bytes) else "" if is_blank(cell) else str(cell) for cell in listed
        ]


def _format_of(path: str) -> str | None:
    with open_file(path) as file, reading("csv", path):
        return table_format(file)


def _typed_table(format: str, path: str, wanted: Collection[str]) -> Table:
    with opened(format, path, {}) as source:
        stamp = source.file.stamp()
        names, columns, lines = source.table(wanted)
        source.file.check_unchanged(stamp)
    if not columns:
        cause = f"no field uses one of its columns, which are: {examples(names, len(names)) or 'none'}"
        raise DataError(path, cause, "Check the names in ld.column and in the patterns")
    plain = {name: plain_column(name, cells) for name, cells in columns.items()}
    return Table(path, plain, lines, stamps={path: list(stamp)})


def _as_integers(cells: list[Any]) -> list[Any]:
    """Turn 7.0 into 7 in a column of integers of which some have become floats. Any other column stays as it is."""
    if not {int, float} <= set(map(type, cells)):
        return cells
    whole = [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in cells]
    return whole if all(isinstance(cell, int) or is_blank(cell) for cell in whole) else cells


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str | float) and (cell == "" or cell != cell))
