"""The readers of one field of one part."""

from functools import partial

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
from loaderd.storage.ranges.file_list import FileList
from loaderd.storage.registry import store_for


class FieldReader:
    """Holds both routes to one field's samples: `in_place` for a whole batch, and `one_by_one` for when that fails."""

    def __init__(
        self, table: FileTable, resources: Resources, residency: Residency | None, places: np.ndarray | None
    ) -> None:
        store = store_for(table.files.prefix)
        files = FileList(store, table.files, table.stamps, resources.files)
        resident_share = partial(residency.share, table) if residency else lambda: 1.0
        self.table = table
        self._is_one_to_one = not table.first.any() and bool((table.repeat == 1).all())
        holds_many = bool(table.step.any() or 0 < len(table.stamps) < np.count_nonzero(table.file != NONE))
        self.storage = store.range_reader(files, resources.prefetcher, resident_share, holds_many=holds_many)
        self.decoder = Decoder(table, resources, files, places)
        self.one_by_one = ValueReader(table, resources, self.storage, self.decoder)
        self.in_place: InPlaceReader
        if not (table.spec.operations or len(table.stamps)):
            self.in_place = WholeFileReader(table, self.storage)
        elif places is not None and table.step.any() and (table.form == NONE).all():
            self.in_place = DecodedRowReader(table, self.decoder)
        else:
            self.in_place = ByteRangeReader(table, self.storage)

    def wanted(self, groups: np.ndarray, within: np.ndarray) -> FieldSamples:
        """Map samples of the dataset, given by group and number within it, to this field's own rows or windows."""
        if self._is_one_to_one:
            return FieldSamples(groups, within)
        return FieldSamples(groups, np.asarray(self.table.first[groups] + within // self.table.repeat[groups]))


def open_fields(index: Index, resources: Resources, names: list[str]) -> list[dict[str, FieldReader | Column]]:
    """Return each part's fields by name: a reader for those in files, and the Column itself for the others."""
    residency = Residency(index, names) if resources.prefetcher else None
    return [
        {
            name: FieldReader(table, resources, residency, places.get(name)) if isinstance(table, FileTable) else table
            for name, table in part.fields.items()
        }
        for part, places in zip(index.parts, index.decoding.places, strict=True)
    ]
