"""Read a field that has one unscanned file for each sample."""

from contextlib import suppress

import numpy as np

from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Layout, all_of
from loaderd.formats.opening import opened
from loaderd.index.model import NONE, FileTable
from loaderd.protocol.dtypes import is_array_type
from loaderd.read.in_place.base import FieldSamples, InPlaceReader, Prefetched, bytes_and_places
from loaderd.storage.ranges.prefetch import FAILURES, Prefetch
from loaderd.storage.ranges.reader import ByteRanges, RangeReader

PAUSE_LIMIT = 1024  # batches


class WholeFileReader(InPlaceReader):
    """Fetches each file's header and data in a single read.

    It learns the header from one file, and declines a batch in which any file has another.
    """

    def __init__(self, table: FileTable, storage: RangeReader) -> None:
        self._table, self._storage = table, storage
        self._header = b""
        self._layout: Layout | None = None
        # Files of many shapes would each be read twice, so every failure in a row doubles a pause.
        self._pause = self._paused_for = 0

    def prefetch(self, wanted: FieldSamples, *, in_blocks: bool) -> Prefetched:
        self._paused_for -= self._paused_for > 0
        files = self._table.file[wanted.groups]
        self._storage.files.discard(file for file in files.tolist() if file != NONE)
        if (layout := self.form(wanted.groups)) is None:
            return Prefetched([], np.ones(len(files), bool))
        return Prefetched(self._storage.prefetch(self._ranges(files, layout.nbytes)), np.zeros(len(files), bool))

    def form(self, groups: np.ndarray) -> Layout | None:
        if self._paused_for or (self._table.file[groups] == NONE).any():
            return None
        if not self._header:
            with suppress(*FAILURES):
                self._learn_header(self._table.files[self._table.file.item(groups[0])])
            if not self._header:
                self._note_failure()
        return self._layout

    def read(self, wanted: FieldSamples, out: np.ndarray, rows: np.ndarray, started: list[Prefetch]) -> bool:
        memory, places, size = bytes_and_places(out, rows)
        if self._header and self._storage.read(
            self._ranges(self._table.file[wanted.groups], size), memory, places, started
        ):
            self._pause = 0
            return True
        self._note_failure()
        return False

    def _ranges(self, files: np.ndarray, size: int) -> ByteRanges:
        return ByteRanges(files, np.zeros(len(files), np.int64), size, self._header)

    def _note_failure(self) -> None:
        self._header, self._layout = b"", None  # the expected file may have been the odd one
        self._paused_for, self._pause = self._pause, min(2 * self._pause + 1, PAUSE_LIMIT)

    def _learn_header(self, path: str) -> None:
        with opened(self._table.spec.format, path, self._table.spec.options) as source:
            stored = source.locate(()) if (header := source.deciding_header()) else None
            if stored is None or stored.offset != len(header) or stored.layout.dtype is None:
                return
            whole = Extent.of(stored.layout, len(header), all_of(stored.layout.shape))
            if whole.is_contiguous and is_array_type(whole.dtype):
                self._header, self._layout = header, Layout(whole.dtype, whole.shape)
