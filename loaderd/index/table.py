"""The table that selects a part's samples."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from loaderd.formats.csv_table import read_csv
from loaderd.protocol.declaration import Part, TableColumns
from loaderd.protocol.errors import DataError


@dataclass(frozen=True)
class Table:
    name: str  # for messages
    columns: TableColumns  # none in a part that has no table

    @staticmethod
    def of(part: Part, wanted: Collection[str]) -> Table:
        if part.table is None:
            return Table(part.root, {})
        if isinstance(part.table, str):
            table = Table(part.table, dict(read_csv(part.table, wanted)))
        else:
            table = Table("the table", part.table)
        if not table.length:
            raise DataError(table.name, "it has no rows", "List at least one sample")
        return table

    @property
    def length(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def texts(self, name: str) -> list[str]:
        """A column's cells as they fill a pattern."""
        cells = self.columns[name]
        listed = cells.tolist() if isinstance(cells, np.ndarray) else cells
        return [
            os.fsdecode(cell) if isinstance(cell, bytes) else "" if is_blank(cell) else str(cell) for cell in listed
        ]


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str | float) and (cell == "" or cell != cell))
