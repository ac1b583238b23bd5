"""The readers of one field of one part."""

from __future__ import annotations

import numpy as np

from loaderd.index.model import NONE, Column, FileTable, Index
from loaderd.read.decoder import Decoder
from loaderd.read.in_place.base import FieldSamples, InPlaceReader
from loaderd.read.in_place.byte_ranges import ByteRangeReader
from loaderd.read.in_place.decoded_rows import DecodedRowReader
from loaderd.read.in_place.whole_files import WholeFileReader
from loaderd.read.residency import Residency
from loaderd.read.resources import Resources
from loaderd.read.value_reader import ValueReader
from loaderd.storage.range_reader import Routes


class FieldReader:
    def __init__(
        self, table: FileTable, means: Resources, residency: Residency | None, places: np.ndarray | None
    ) -> None:
        self.table, self.routes = table, Routes(table, residency, means.fetcher)
        self.decoder = Decoder(table, means, self.routes, places)
        self.single = ValueReader(table, means, self.routes, self.decoder)
        self.direct: InPlaceReader
        if not (table.spec.operations or len(table.stamps)):
            self.direct = WholeFileReader(table, means.files, self.routes)
        elif places is not None and table.step.any() and (table.form == NONE).all():
            self.direct = DecodedRowReader(table, self.decoder)
        else:
            self.direct = ByteRangeReader(table, means.files, self.routes)

    def wanted(self, groups: np.ndarray, within: np.ndarray) -> FieldSamples:
        return FieldSamples(groups, np.asarray(self.table.first[groups] + within // self.table.repeat[groups]))


def open_fields(index: Index, means: Resources, names: list[str]) -> list[dict[str, FieldReader | Column]]:
    """For each part."""
    residency = Residency(index, names) if means.fetcher else None
    return [
        {
            name: FieldReader(table, means, residency, places.get(name)) if isinstance(table, FileTable) else table
            for name, table in part.fields.items()
        }
        for part, places in zip(index.parts, index.decoding.places, strict=True)
    ]
