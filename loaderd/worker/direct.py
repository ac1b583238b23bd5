"""Read a field of a whole batch straight into its final place, where every sample is one run of bytes.

These readers only ever say "done" or "not by this route". Whatever is odd or broken is left to `ValueReader`,
which gets the value or explains why there is none.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Protocol

import numpy as np

from loaderd.formats import opened
from loaderd.formats.ranges import Extent, bytes_of, read_exactly
from loaderd.formats.source import Layout
from loaderd.index.model import NONE, FileTable, layout_from_text
from loaderd.protocol.dtypes import is_array_type
from loaderd.protocol.errors import DataError
from loaderd.worker.files import OpenFiles, ask_ahead, check_unchanged
from loaderd.worker.mapped import MAPPED_FILES_LIMIT, ROW_BYTES_LIMIT, MappedFiles, copy_runs
from loaderd.worker.warmth import Warmth

LAYOUTS_CACHED = 1024


class DirectReader(Protocol):
    def advise(self, groups: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Ask the disk for these samples. Returns a mask of those that this reader knows nothing of."""

    def form(self, groups: np.ndarray) -> Layout | None:
        """The stored layout that all of these samples are expected to have, if there is one."""

    def read(self, groups: np.ndarray, samples: np.ndarray, out: np.ndarray, rows: np.ndarray) -> bool:
        """Fill `out[rows]`, which has the stored layout. On False, its content is undefined."""


def direct_reader(table: FileTable, files: OpenFiles) -> DirectReader:
    return Ranges(table, files) if table.spec.operations or len(table.stamps) else WholeFiles(table, files)


class Ranges:
    """Samples that the index has located: rows, windows and whole arrays in files of any format."""

    def __init__(self, table: FileTable, files: OpenFiles) -> None:
        self._table, self._files = table, files
        self._identify = lru_cache(files.capacity)(lambda file: (table.files[file], tuple(table.stamps[file].tolist())))
        self._layout = lru_cache(LAYOUTS_CACHED)(lambda number: layout_from_text(table.layouts[number]))
        has_small_rows = layout_from_text(table.example).nbytes <= ROW_BYTES_LIMIT and table.step.any()
        is_mappable = files.may_map and has_small_rows and len(table.files) <= MAPPED_FILES_LIMIT
        self._mapped = MappedFiles(table.stamps[:, 0].clip(0)) if is_mappable else None
        self._warmth, self._is_in_blocks = Warmth(), False

    def advise(self, groups: np.ndarray, samples: np.ndarray) -> np.ndarray:
        self._is_in_blocks = False
        if (trusted := self._warmth.trusted_rows) < len(groups):
            self._ask_for(groups[trusted:], samples[trusted:], samples[trusted:])
        return self.unlocated(groups)

    def unlocated(self, groups: np.ndarray) -> np.ndarray:
        return np.asarray((self._table.form[groups] == NONE) & ~self._table.is_held[groups])

    def advise_runs(self, groups: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> None:
        """Ask for the samples from each of `firsts` up to and including the matching one of `lasts`."""
        self._is_in_blocks = True
        self._ask_for(groups, firsts, lasts)

    def _ask_for(self, groups: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> None:
        table = self._table
        on_disk = (table.form[groups] != NONE) & ~table.is_held[groups]
        if not on_disk.any():
            return
        groups, firsts, lasts = groups[on_disk], firsts[on_disk], lasts[on_disk]
        files, starts = table.file[groups], self._offsets(groups, firsts)
        ends = self._offsets(groups, lasts) + self._sizes(groups)
        order = np.lexsort((starts, files))
        files, starts, ends = files[order], starts[order], ends[order]
        begins = _run_begins((files[1:] == files[:-1]) & (starts[1:] <= ends[:-1]))
        sizes = np.maximum.reduceat(ends, begins) - starts[begins]
        ranges = list(zip(starts[begins].tolist(), sizes.tolist(), strict=True))
        for file, own in _by_file(files[begins]):
            with suppress(DataError):
                fd = self._files.descriptor(*self._identify(file))
                for start, size in ranges[own]:
                    ask_ahead(fd, start, size)

    def form(self, groups: np.ndarray) -> Layout | None:
        forms = self._table.form[groups]
        if forms[0] == NONE or (forms != forms[0]).any():
            return None
        layout = self._layout(forms.item(0))
        return layout if layout.dtype is not None and is_array_type(layout.dtype) else None

    def read(self, groups: np.ndarray, samples: np.ndarray, out: np.ndarray, rows: np.ndarray) -> bool:
        if not (size := out.nbytes // len(out)):
            return True
        memory, places = out.reshape(-1).view(np.uint8), rows * size
        offsets, held = self._offsets(groups, samples), self._table.is_held[groups]
        if held.any():
            copy_runs(self._table.held, offsets[held], memory, places[held], size)
            if held.all():
                return True
            groups, offsets, places = groups[~held], offsets[~held], places[~held]
        try:
            files = self._table.file[groups]
            with self._warmth.watching():
                if not self._gather(files, offsets, memory, places, size):
                    self._read_files(files, offsets, memory.data, places, size)
        except (DataError, OSError, EOFError):
            return False
        return True

    def _gather(self, files: np.ndarray, offsets: np.ndarray, out: np.ndarray, places: np.ndarray, size: int) -> bool:
        # A page that is mapped for a single row costs more than reading that row.
        if self._mapped is None or not (self._is_in_blocks or self._warmth.is_proven):
            return False
        touched = set(files.tolist())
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
        begins = _run_begins(adjacent & (files[1:] == files[:-1]))
        ends = np.append(places[begins[1:] - 1], places[-1]) + size
        reads = list(zip(offsets[begins].tolist(), places[begins].tolist(), ends.tolist(), strict=True))
        preadv = os.preadv
        for file, own in _by_file(files[begins]):
            path, stamp = self._identify(file)
            fd = self._files.descriptor(path, stamp)
            for offset, place, end in reads[own]:
                if preadv(fd, (out[place:end],), offset) != end - place:
                    read_exactly(fd, out[place:end], offset)
            check_unchanged(fd, path, stamp)

    def _checked(self, file: int) -> int:
        path, stamp = self._identify(file)
        check_unchanged(fd := self._files.descriptor(path, stamp), path, stamp)
        return fd

    def _offsets(self, groups: np.ndarray, samples: np.ndarray) -> np.ndarray:
        return np.asarray(self._table.start[groups] + samples * self._table.step[groups])

    def _sizes(self, groups: np.ndarray) -> np.ndarray | int:
        forms = self._table.form[groups]
        if (forms == forms[0]).all():
            return self._layout(forms.item(0)).nbytes
        return np.array([self._layout(form).nbytes for form in forms.tolist()])


class WholeFiles:
    """One unscanned file a sample. A single read fetches header and data; the header must be the expected one."""

    def __init__(self, table: FileTable, files: OpenFiles) -> None:
        self._table, self._files = table, files
        self._header = b""
        self._layout: Layout | None = None

    def advise(self, groups: np.ndarray, samples: np.ndarray) -> np.ndarray:
        if (layout := self.form(groups)) is None:
            return np.ones(len(groups), bool)
        size, paths = len(self._header) + layout.nbytes, self._table.files
        for file in self._table.file[groups].tolist():
            try:
                ask_ahead(self._files.open_ahead(paths[file]), 0, size)
            except DataError:
                continue
        return np.zeros(len(groups), bool)

    def form(self, groups: np.ndarray) -> Layout | None:
        if (self._table.file[groups] == NONE).any():
            return None
        if not self._header:
            with suppress(DataError):
                self._expect_like(self._table.files[self._table.file.item(groups[0])])
        return self._layout

    def read(self, groups: np.ndarray, samples: np.ndarray, out: np.ndarray, rows: np.ndarray) -> bool:
        size, memory, paths = out.nbytes // len(out), bytes_of(out), self._table.files
        expected, header = self._header, bytearray(len(self._header))
        for file, place in zip(self._table.file[groups].tolist(), (rows * size).tolist(), strict=True):
            try:
                fd = self._files.take(paths[file])
                try:
                    count = os.preadv(fd, (header, memory[place : place + size]), 0)
                finally:
                    os.close(fd)
            except (DataError, OSError):
                return False
            if count != len(expected) + size or header != expected:
                self._header, self._layout = b"", None  # the expected file may have been the odd one
                return False
        return True

    def _expect_like(self, path: str) -> None:
        with opened(self._table.spec.format, path, self._table.spec.options) as source:
            stored = source.locate(()) if (header := source.deciding_header()) else None
            if stored is None or stored.offset is None or stored.layout.dtype is None:
                return
            whole = Extent.of(stored.layout, stored.offset, tuple(slice(0, n, 1) for n in stored.layout.shape))
            if whole.is_contiguous and is_array_type(whole.dtype):
                self._header, self._layout = header, Layout(whole.dtype, whole.shape)


def _run_begins(continues: np.ndarray) -> np.ndarray:
    """`continues[i]` says whether item i + 1 belongs with item i."""
    return np.flatnonzero(np.concatenate([[True], ~continues]))


def _by_file(files: np.ndarray) -> Iterator[tuple[int, slice]]:
    begins = _run_begins(files[1:] == files[:-1]).tolist()
    return zip(files[begins].tolist(), map(slice, begins, [*begins[1:], len(files)]), strict=True)
