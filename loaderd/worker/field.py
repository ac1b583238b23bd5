"""The readers of one field of one part."""

from __future__ import annotations

import numpy as np

from loaderd.index.model import NONE, Column, FileTable, Index
from loaderd.worker.decoder import Decoder
from loaderd.worker.direct.base import DirectReader, Wanted
from loaderd.worker.direct.decoded_rows import DecodedRows
from loaderd.worker.direct.ranges import Ranges
from loaderd.worker.direct.whole_files import WholeFiles
from loaderd.worker.means import Means
from loaderd.worker.residency import Residency
from loaderd.worker.routes import Routes
from loaderd.worker.values import ValueReader


class Field:
    def __init__(self, table: FileTable, means: Means, residency: Residency | None, places: np.ndarray | None) -> None:
        self.table, self.routes = table, Routes(table, residency, means.fetcher)
        self.decoder = Decoder(table, means, self.routes, places)
        self.single = ValueReader(table, means, self.routes, self.decoder)
        self.direct: DirectReader
        if not (table.spec.operations or len(table.stamps)):
            self.direct = WholeFiles(table, means.files, self.routes)
        elif places is not None and table.step.any() and (table.form == NONE).all():
            self.direct = DecodedRows(table, self.decoder)
        else:
            self.direct = Ranges(table, means.files, self.routes)

    def wanted(self, groups: np.ndarray, within: np.ndarray) -> Wanted:
        return Wanted(groups, np.asarray(self.table.first[groups] + within // self.table.repeat[groups]))


def open_fields(index: Index, means: Means, names: list[str]) -> list[dict[str, Field | Column]]:
    """For each part."""
    residency = Residency(index, names) if means.fetcher else None
    return [
        {
            name: Field(table, means, residency, places.get(name)) if isinstance(table, FileTable) else table
            for name, table in part.fields.items()
        }
        for part, places in zip(index.parts, index.decoding.places, strict=True)
    ]
