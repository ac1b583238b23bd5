"""Samples that the index has located: rows, windows and whole arrays in files of any format."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache

import numpy as np

from loaderd.arrays.extents import read_exactly
from loaderd.arrays.layout import Layout
from loaderd.errors import DataError
from loaderd.index.model import NONE, FileTable, layout_from_text
from loaderd.protocol.dtypes import is_array_type
from loaderd.read.in_place.base import Advice, FieldSamples, InPlaceReader, bytes_and_places
from loaderd.read.residency import resident_part
from loaderd.storage.byte_runs import by_value, copy_runs, run_begins
from loaderd.storage.cache_hits import CacheHitProbe
from loaderd.storage.local.mapped import MAPPED_FILES_LIMIT, ROW_BYTES_LIMIT, MappedFiles
from loaderd.storage.open_files import OpenFiles, ask_ahead, check_unchanged
from loaderd.storage.prefetch import FAILURES, Arrival, Prefetch
from loaderd.storage.range_reader import Routes

LAYOUTS_CACHED = 1024


class ByteRangeReader(InPlaceReader):
    def __init__(self, table: FileTable, files: OpenFiles, routes: Routes) -> None:
        self._table, self._files, self._routes = table, files, routes
        self._layout = lru_cache(LAYOUTS_CACHED)(lambda number: layout_from_text(table.layouts[number]))
        has_small_rows = layout_from_text(table.example).nbytes <= ROW_BYTES_LIMIT and table.step.any()
        is_mappable = routes.is_in_worker and has_small_rows and len(table.files) <= MAPPED_FILES_LIMIT
        self._mapped = MappedFiles(table.stamps[:, 0].clip(0)) if is_mappable else None
        self._warmth, self._is_in_blocks = CacheHitProbe(), False

    def prefetch(self, wanted: FieldSamples, *, in_blocks: bool) -> Advice:
        table, groups, self._is_in_blocks = self._table, wanted.groups, in_blocks
        if (is_held := table.is_held[groups]).all():
            return Advice([], ~is_held)
        is_located = table.form[groups] != NONE
        files, offsets, unasked = table.file[groups], self._offsets(wanted), is_located & ~is_held
        layout = self.form(groups)
        fetches = self._routes.start(unasked, files, offsets, layout.nbytes, may_bypass=not in_blocks) if layout else []
        if not in_blocks and len(asked := np.flatnonzero(unasked)[self._warmth.trusted_rows :]):
            with self._routes.latency.watching(len(asked), layout.nbytes if layout else 0, is_reading=False):
                self._ask_for(files[asked], offsets[asked], offsets[asked] + self._sizes(groups[asked]))
        return Advice(fetches, ~is_located & ~is_held)

    def prefetch_runs(self, firsts: FieldSamples, lasts: np.ndarray, *, skips_passing: bool) -> None:
        table = self._table
        if not (asked := (table.form[firsts.groups] != NONE) & ~table.is_held[firsts.groups]).any():
            return
        firsts, lasts = firsts.part(asked), lasts[asked]
        files, sizes = table.file[firsts.groups], self._sizes(firsts.groups)
        starts, last_starts = self._offsets(firsts), self._offsets(FieldSamples(firsts.groups, lasts))
        if skips_passing:
            starts, last_starts = resident_part(files, starts, last_starts, self.passing_share())
        if (asked := starts <= last_starts).any():
            self._ask_for(files[asked], starts[asked], (last_starts + sizes)[asked])

    def form(self, groups: np.ndarray) -> Layout | None:
        forms = self._table.form[groups]
        if forms[0] == NONE or (forms != forms[0]).any():
            return None
        layout = self._layout(forms.item(0))
        return layout if layout.dtype is not None and is_array_type(layout.dtype) else None

    def passing(self, wanted: FieldSamples) -> np.ndarray:
        table, groups = self._table, wanted.groups
        return np.asarray(self._routes.passing(table.file[groups], self._offsets(wanted)) & ~table.is_held[groups])

    def passing_share(self) -> float:
        return self._routes.passing_share()

    def read_passing(self, wanted: FieldSamples, out: np.ndarray, rows: np.ndarray) -> bool:
        files, offsets = self._table.file[wanted.groups], self._offsets(wanted)
        fetches = self._routes.start_passing(~self._table.is_held[wanted.groups], files, offsets, out[0].nbytes)
        return self.read(wanted, out, rows, fetches)

    def read(self, wanted: FieldSamples, out: np.ndarray, rows: np.ndarray, fetches: list[Prefetch]) -> bool:
        if not out.nbytes:
            return True
        memory, places, size = bytes_and_places(out, rows)
        offsets, held = self._offsets(wanted), self._table.is_held[wanted.groups]
        if held.any():
            copy_runs(self._table.held, offsets[held], memory, places[held], size)
            if held.all():
                return True
        files = self._table.file[wanted.groups]

        def accept(arrival: Arrival) -> bool:
            copy_runs(arrival.memory, arrival.starts, memory, places[arrival.chosen], size)
            return True

        try:
            for some in self._routes.leftovers(~held, fetches, accept):
                self._read_cached(files[some], offsets[some], memory, places[some], size)
        except FAILURES:
            return False
        return True

    def _ask_for(self, files: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        order = np.lexsort((starts, files))
        files, starts, ends = files[order], starts[order], ends[order]
        begins = run_begins((files[1:] == files[:-1]) & (starts[1:] <= ends[:-1]))
        sizes = np.maximum.reduceat(ends, begins) - starts[begins]
        ranges = list(zip(starts[begins].tolist(), sizes.tolist(), strict=True))
        for file, own in by_value(files[begins]):
            with suppress(DataError):
                fd = self._files.descriptor(*self._routes.identify(file))
                for start, size in ranges[own]:
                    ask_ahead(fd, start, size)

    def _read_cached(
        self, files: np.ndarray, offsets: np.ndarray, out: np.ndarray, places: np.ndarray, size: int
    ) -> None:
        with self._warmth.watching(), self._routes.latency.watching(len(files), size, is_reading=True):
            if not self._gather(files, offsets, out, places, size):
                self._read_files(files, offsets, out.data, places, size)

    def _gather(self, files: np.ndarray, offsets: np.ndarray, out: np.ndarray, places: np.ndarray, size: int) -> bool:
        # A page that is mapped for a single row costs more than reading that row.
        if self._mapped is None or not (self._is_in_blocks or self._warmth.is_proven):
            return False
        touched = np.flatnonzero(np.bincount(files)).tolist()
        try:
            for file in filter(self._mapped.lacks, touched):
                self._mapped.add(file, self._checked(file))
        except OSError:  # some file systems cannot map, and address space may be limited
            self._mapped = None
            return False
        self._mapped.gather(files, offsets, out, places, size)
        for file in touched:
            self._checked(file)
        return True

    def _read_files(
        self, files: np.ndarray, offsets: np.ndarray, out: memoryview, places: np.ndarray, size: int
    ) -> None:
        order = files.argsort(kind="stable")
        files, offsets, places = files[order], offsets[order], places[order]
        # Neighbours in the file that are neighbours in the batch take one read.
        adjacent = (offsets[1:] == offsets[:-1] + size) & (places[1:] == places[:-1] + size)
        begins = run_begins(adjacent & (files[1:] == files[:-1]))
        ends = np.append(places[begins[1:] - 1], places[-1]) + size
        reads = list(zip(offsets[begins].tolist(), places[begins].tolist(), ends.tolist(), strict=True))
        preadv, forgets = os.preadv, self._routes.passing_share() and not self._is_in_blocks
        for file, own in by_value(files[begins]):
            path, stamp = self._routes.identify(file)
            fd = self._files.descriptor(path, stamp)
            for offset, place, end in reads[own]:
                if preadv(fd, (out[place:end],), offset) != end - place:
                    read_exactly(fd, out[place:end], offset)
                if forgets:
                    self._routes.evictor.after_reading(fd, file, offset, end - place)
            check_unchanged(fd, path, stamp)

    def _checked(self, file: int) -> int:
        path, stamp = self._routes.identify(file)
        check_unchanged(fd := self._files.descriptor(path, stamp), path, stamp)
        return fd

    def _offsets(self, wanted: FieldSamples) -> np.ndarray:
        return np.asarray(self._table.start[wanted.groups] + wanted.samples * self._table.step[wanted.groups])

    def _sizes(self, groups: np.ndarray) -> np.ndarray | int:
        forms = self._table.form[groups]
        if (forms == forms[0]).all():
            return self._layout(forms.item(0)).nbytes
        return np.array([self._layout(form).nbytes for form in forms.tolist()])
