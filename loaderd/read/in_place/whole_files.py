"""One unscanned file a sample. A single read fetches header and data; the header must be the expected one."""

from __future__ import annotations

import os
from contextlib import suppress

import numpy as np

from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Layout
from loaderd.errors import DataError
from loaderd.formats.registry import opened
from loaderd.index.model import NONE, FileTable
from loaderd.protocol.dtypes import is_array_type
from loaderd.read.in_place.base import Advice, FieldSamples, InPlaceReader, bytes_and_places
from loaderd.storage.byte_runs import copy_runs
from loaderd.storage.cache_hits import CacheHitProbe
from loaderd.storage.open_files import OpenFiles, ask_ahead
from loaderd.storage.prefetch import FAILURES, Arrival, Prefetch
from loaderd.storage.range_reader import Routes

PAUSE_LIMIT = 1024  # batches


class WholeFileReader(InPlaceReader):
    def __init__(self, table: FileTable, files: OpenFiles, routes: Routes) -> None:
        self._table, self._files, self._routes = table, files, routes
        self._header = b""
        self._layout: Layout | None = None
        self._warmth = CacheHitProbe()
        # Files of many shapes would each be read twice, so every failure in a row doubles a pause.
        self._pause = self._paused_for = 0

    def prefetch(self, wanted: FieldSamples, *, in_blocks: bool) -> Advice:
        self._paused_for -= self._paused_for > 0
        files, unasked = self._table.file[wanted.groups], np.ones(len(wanted.groups), bool)
        self._files.close_leftovers(self._table.files[file] for file in files.tolist() if file != NONE)
        if (layout := self.form(wanted.groups)) is None:
            return Advice([], unasked)
        size = len(self._header) + layout.nbytes
        fetches = self._routes.start(unasked, files, np.zeros(len(files), np.int64), size, may_bypass=True)
        asked = files[unasked][self._warmth.trusted_rows :].tolist()
        with self._routes.latency.watching(len(asked), size, is_reading=False):
            for file in asked:
                with suppress(DataError):
                    ask_ahead(self._files.open_ahead(self._table.files[file]), 0, size)
        return Advice(fetches, np.zeros(len(files), bool))

    def form(self, groups: np.ndarray) -> Layout | None:
        if self._paused_for or (self._table.file[groups] == NONE).any():
            return None
        if not self._header:
            with suppress(*FAILURES):
                self._expect_like(self._table.files[self._table.file.item(groups[0])])
            if not self._header:
                self._note_failure()
        return self._layout

    def read(self, wanted: FieldSamples, out: np.ndarray, rows: np.ndarray, fetches: list[Prefetch]) -> bool:
        memory, places, size = bytes_and_places(out, rows)
        files, header = self._table.file[wanted.groups], self._header

        def accept(arrival: Arrival) -> bool:
            found = arrival.memory.data
            if any(found[start : start + len(header)].tobytes() != header for start in arrival.starts.tolist()):
                return False
            copy_runs(arrival.memory, arrival.starts + len(header), memory, places[arrival.chosen], size)
            return True

        fitting = [fetch for fetch in fetches if fetch.size == len(header) + size]
        with suppress(*FAILURES):
            leftovers = self._routes.leftovers(np.ones(len(files), bool), fitting, accept)
            if all(self._read_cached(files[some], memory.data, places[some], size) for some in leftovers):
                self._pause = 0
                return True
        self._note_failure()
        return False

    def _read_cached(self, files: np.ndarray, out: memoryview, places: np.ndarray, size: int) -> bool:
        paths, expected, header = self._table.files, self._header, bytearray(len(self._header))
        forgets = self._routes.passing_share()
        with self._warmth.watching(), self._routes.latency.watching(len(files), size, is_reading=True):
            for file, place in zip(files.tolist(), places.tolist(), strict=True):
                fd = self._files.take(paths[file])
                try:
                    count = os.preadv(fd, (header, out[place : place + size]), 0)
                    if forgets:
                        self._routes.evictor.after_reading(fd, file, 0, count)
                finally:
                    os.close(fd)
                if count != len(expected) + size or header != expected:
                    return False
        return True

    def _note_failure(self) -> None:
        self._header, self._layout = b"", None  # the expected file may have been the odd one
        self._paused_for, self._pause = self._pause, min(2 * self._pause + 1, PAUSE_LIMIT)

    def _expect_like(self, path: str) -> None:
        with opened(self._table.spec.format, path, self._table.spec.options) as source:
            stored = source.locate(()) if (header := source.deciding_header()) else None
            if stored is None or stored.offset is None or stored.layout.dtype is None:
                return
            whole = Extent.of(stored.layout, stored.offset, tuple(slice(0, n, 1) for n in stored.layout.shape))
            if whole.is_contiguous and is_array_type(whole.dtype):
                self._header, self._layout = header, Layout(whole.dtype, whole.shape)
