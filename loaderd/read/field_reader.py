"""The readers of one field of one part."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.formats.registry import source_type
from loaderd.index.model import NONE, Column, FileTable, Index, PictureSpace, layout_from_text
from loaderd.read.cache.block_cache import ReadBlocks
from loaderd.read.decoder import Decoder
from loaderd.read.in_place.base import FieldSamples, InPlaceReader
from loaderd.read.in_place.byte_ranges import ByteRangeReader
from loaderd.read.in_place.decoded_rows import DecodedRowReader
from loaderd.read.in_place.whole_files import WholeFileReader
from loaderd.read.records.batch import BatchRecords, as_records
from loaderd.read.records.gather import RecordGatherer
from loaderd.read.records.values import RecordValues
from loaderd.read.records.whole_files import WholeRecords
from loaderd.read.residency import Residency
from loaderd.read.resources import Resources
from loaderd.read.value_reader import ValueReader
from loaderd.storage.archives.listing import DIRECTORIES
from loaderd.storage.archives.members import MemberList
from loaderd.storage.archives.range_reader import MemberRangeReader
from loaderd.storage.ranges.file_list import FileList
from loaderd.storage.ranges.reader import RangeReader
from loaderd.storage.registry import store_for


class CachePlan(NamedTuple):
    """One field's share of the index's `Decoding`."""

    places: np.ndarray | None
    pictures: PictureSpace | None
    data_bytes: int


class FieldReader:
    """Holds both routes to one field's samples: `in_place` for a whole batch, and `one_by_one` for when that fails."""

    def __init__(self, table: FileTable, resources: Resources, residency: Residency | None, plan: CachePlan) -> None:
        resident_share = partial(residency.share, table) if residency else lambda: 1.0
        self.table = table
        self._is_one_to_one = not table.first.any() and bool((table.repeat == 1).all())
        self.storage = _range_reader(table, resources, resident_share)
        self.decoder = Decoder(table, resources, self.storage.files, plan.places, plan.data_bytes)
        self.records: RecordValues | None = None
        if table.records:
            gatherer = RecordGatherer(table, table.records, self.storage, self.decoder)
            self.records = RecordValues(table, table.records, gatherer, self.decoder)
        self.one_by_one = ValueReader(table, resources, self.storage, self.decoder, plan.pictures, self.records)
        self.has_fixed_size = _has_fixed_size(table)
        self.in_place: InPlaceReader
        if self.records:
            self.in_place = self.records.gatherer
        elif source_type(table.spec.format).whole_form and not len(table.stamps):
            self.in_place = WholeRecords(table, self.storage)
        elif not (table.spec.operations or len(table.stamps)):
            self.in_place = WholeFileReader(table, self.storage)
        elif plan.places is not None and table.step.any() and (table.form == NONE).all():
            self.in_place = DecodedRowReader(table, self.decoder)
        else:
            self.in_place = ByteRangeReader(table, self.storage)

    @property
    def has_records(self) -> bool:
        return isinstance(self.in_place, RecordGatherer | WholeRecords)

    def form(self, groups: np.ndarray) -> Layout | None:
        """Return the layout that these samples are expected to have before any cast, or None if there is none."""
        if self.has_fixed_size:
            return None if NONE in self.table.file[groups] else layout_from_text(self.table.example)
        return self.in_place.form(groups)

    def batch_records(self, wanted: FieldSamples, buffer: ReadBlocks | None) -> BatchRecords | None:
        """Describe these samples as records that can be read all at once, if they are."""
        if self.records:
            return as_records(self.table, self.records, wanted, buffer)
        return self.in_place.as_records(wanted) if isinstance(self.in_place, WholeRecords) else None

    def array_records(self, wanted: FieldSamples) -> BatchRecords | None:
        """Describe these samples as arrays of which any part can be read alone, if they are."""
        if isinstance(self.in_place, ByteRangeReader):
            return self.in_place.as_records(wanted)
        records = self.batch_records(wanted, None)
        return records if records and records.form.kind == "array" else None

    def holding(self, wanted: FieldSamples, buffer: ReadBlocks | None) -> AbstractContextManager[None]:
        """Read any records of these samples together, for `one_by_one` to make their values during a block."""
        return self.records.holding(self.records.gatherer.numbers(wanted), buffer) if self.records else nullcontext()

    def wanted(self, groups: np.ndarray, within: np.ndarray) -> FieldSamples:
        """Return this field's own rows or windows for samples of the dataset."""
        return FieldSamples(groups, within if self._is_one_to_one else self.table.samples_at(groups, within))


def open_fields(index: Index, resources: Resources, names: list[str]) -> list[dict[str, FieldReader | Column]]:
    """Return each part's fields by name: a reader for those in files, and the Column itself for the others."""
    DIRECTORIES.adopt(index.archives)
    residency = Residency(index, names) if resources.prefetcher else None
    data_bytes = index.decoding.data_bytes
    return [
        {
            name: FieldReader(table, resources, residency, CachePlan(places.get(name), pictures.get(name), data_bytes))
            if isinstance(table, FileTable)
            else table
            for name, table in part.fields.items()
        }
        for part, places, pictures in zip(index.parts, index.decoding.places, index.decoding.pictures, strict=True)
    ]


def _range_reader(table: FileTable, resources: Resources, resident_share: Callable[[], float]) -> RangeReader:
    store = store_for(table.files.prefix)
    if table.members:
        members = MemberList(store, table.files, table.stamps, resources.files, table.members)
        return MemberRangeReader(members, resources.prefetcher, resident_share)
    files = FileList(store.base, table.files, table.stamps, resources.files)
    return store.base.range_reader(files, resources.prefetcher, resident_share, holds_many=table.holds_many)


def _has_fixed_size(table: FileTable) -> bool:
    """Whether the field brings unscanned images to one size. `one_by_one` then writes each straight into the batch."""
    return table.spec.has_picture_size and not table.spec.is_encoded and not len(table.stamps)
