"""Treat whole files as records, where their sizes are known without opening them, as in an archive."""

import numpy as np

from loaderd.formats.registry import source_type
from loaderd.index.model import NONE, FileTable
from loaderd.read.in_place.base import FieldSamples, InPlaceReader, Prefetched
from loaderd.read.records.batch import BatchRecords
from loaderd.storage.ranges.reader import Pieces, RangeReader
from loaderd.system.sizes import DECODED_LIMIT


class WholeRecords(InPlaceReader):
    """Finds and prefetches the unscanned files of a format that has a `whole_form`."""

    def __init__(self, table: FileTable, storage: RangeReader) -> None:
        kind = source_type(table.spec.format)
        assert kind.whole_form is not None
        self._table, self._storage, self._form = table, storage, kind.whole_form
        self._parse = kind.parser_of(kind.whole_form, table.spec.options)

    def prefetch(self, wanted: FieldSamples, *, in_blocks: bool) -> Prefetched:
        if records := self.as_records(wanted):
            self._storage.hint(*records.pieces)
        return Prefetched([], np.full(len(wanted.groups), records is None))

    def as_records(self, wanted: FieldSamples) -> BatchRecords | None:
        spec, files = self._table.spec, self._table.file[wanted.groups]
        if spec.operations or NONE in files or (sizes := self._storage.file_sizes(files)) is None:
            return None
        pieces = Pieces(files, np.zeros(len(files), np.int64), sizes.astype(np.int64))
        records = BatchRecords(self._form, self._parse, spec.dtype, pieces, self._storage.read_pieces)
        return records if sizes.max() <= DECODED_LIMIT else None
