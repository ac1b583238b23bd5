"""Read one sample of one field, whatever its format and operations. The in-place readers are shortcuts for this."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cache, cached_property, lru_cache, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from loaderd.arrays.casting import CastError, delivered
from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Layout, Region, shape_of
from loaderd.arrays.lazy import lazily, loaded
from loaderd.errors import DataError
from loaderd.formats.opening import reading
from loaderd.formats.records import Absent, BadValue
from loaderd.index.model import NONE, FileTable, PictureSpace, layout_from_text
from loaderd.index.operations import Cut, measure
from loaderd.protocol.dtypes import dtype_from_text, is_number
from loaderd.read.decoder import Decoder
from loaderd.read.embedded_checks import EmbeddedChecks
from loaderd.read.in_place.base import FieldSamples
from loaderd.read.limit import UNLIMITED, ReadLimit
from loaderd.read.missing import blank_mask, stand_in
from loaderd.read.records.values import RecordValues
from loaderd.read.resources import Resources
from loaderd.read.unscanned import UnscannedFiles
from loaderd.storage.file import File
from loaderd.storage.ranges.read_threads import Snapshot
from loaderd.storage.ranges.reader import RangeReader
from loaderd.system.shortage import wait_out

FIRSTS_TRIED = 1024  # groups, and samples in all

Value = tuple[Any, np.ndarray | None]  # with its mask, if it has one
Snapshots = dict[int, Future[Snapshot]]  # by file
SampleRef = tuple[int, int, int]  # a group, a sample of its value, and a random number for its windows and crops
_Result = TypeVar("_Result")


class ValueReader:
    """Reads a field one sample at a time: finds the value, applies the operations and casts the result.

    This is the route that handles every case, and that explains why a sample cannot be read.
    """

    def __init__(
        self,
        table: FileTable,
        resources: Resources,
        storage: RangeReader,
        decoder: Decoder,
        space: PictureSpace | None,
        records: RecordValues | None,
    ) -> None:
        self._table, self._storage, self._decoder, self._spec = table, storage, decoder, table.spec
        self._files, self._close_files = storage.files, resources.close_files
        self._unscanned = UnscannedFiles(table, resources, storage, decoder, space)
        self._records = records
        self._embedded = EmbeddedChecks(table.spec.path, resources.warnings, self._first_decoded)
        self._steps = table.steps
        # Where a group is one record, its layout is what is left after further steps.
        self._all_steps = [*((step, None) for step in (table.records.steps[1:] if table.records else ())), *self._steps]
        self.dtype = dtype_from_text(table.spec.dtype) if table.spec.dtype else None
        self._counts = lru_cache(1024)(lambda number: measure(self._layout(number), self._steps).counts)

    def prefetch(self, refs: list[SampleRef]) -> Snapshots:
        """Start reading these samples. Returns the snapshots of small files that were started, to pass to `read`."""
        table = self._table
        refs = [ref for ref in refs if table.file[ref[0]] != NONE and not table.is_inlined[ref[0]]]
        small = {table.file.item(group): group for group, _, _ in refs if self._fills_a_small_file(group)}
        is_needed = cache(lambda file: not self._seems_cached(small[file]))
        snapshots = self._storage.start_snapshots(list(small), is_needed, self._sample_bytes) if small else {}
        from_files, prefetched_files = [ref for ref in refs if table.file.item(ref[0]) not in snapshots], set[int]()
        with self._storage.latency.watching(len(from_files), self._sample_bytes, is_reading=False):
            for ref in from_files:
                with suppress(DataError):  # reading will report it
                    self._prefetch(ref, prefetched_files)
        return snapshots

    def read(
        self,
        refs: list[SampleRef],
        snapshots: Snapshots,
        *,
        may_lend: bool = False,
        limit: ReadLimit = UNLIMITED,
        spans: list[slice] | None = None,
    ) -> list[Value]:
        """Return each sample's value and mask. With `may_lend`, arrays may be read-only views of the decoded cache.

        With `spans`, only that stretch of each sample's first axis is read.
        """
        values: list[Value] = [(None, None)] * len(refs)
        for at, snapshot in self._in_turn(refs, snapshots):
            is_absent, span = self._table.file[refs[at][0]] == NONE, spans[at] if spans else None
            finish = partial(self._finish, may_lend, span)
            values[at] = (None if is_absent else self._read(refs[at], snapshot, finish)) or self._missing(span)
            limit.add_value(values[at][0])
        return values

    def read_into(
        self, refs: list[SampleRef], snapshots: Snapshots, out: np.ndarray, rows: list[int], limit: ReadLimit
    ) -> bool:
        """Write samples that are not absent into their rows of `out`, uncast. Returns False if one does not fit."""
        for at, snapshot in self._in_turn(refs, snapshots):
            value = self._read(refs[at], snapshot, lambda cut: loaded(cut.value))
            if value is None or (value.dtype, value.shape) != (out.dtype, out.shape[1:]):
                return False
            out[rows[at]] = value
            limit.check()
        return True

    def describe(self, group: int, sample: int) -> str:
        """Name a sample's file, key and number, for a message."""
        if self._table.file[group] == NONE:
            return "the missing= value"
        if record := self._records and self._records.name(group, sample):
            return f"{self.path(group)}, {record}"
        key, number = "/".join(self._decoder.key(group)), self._table.layout.item(group)
        has_many = number != NONE and self._counts(number)
        return self.path(group) + f", key '{key}'" * bool(key) + f" [{sample}]" * bool(has_many)

    def path(self, group: int) -> str:
        return self._files.key(self._table.file.item(group)).path

    def regions(self, ref: SampleRef) -> list[Region]:
        """List the regions of a located array that reading this sample would ask for, without reading them."""
        regions, (group, sample, draw) = [], ref
        layout = self._layout(number := self._table.layout.item(group))

        def record(region: Region) -> np.ndarray:
            regions.append(region)
            return np.broadcast_to(np.zeros((), layout.dtype), shape_of(region))

        if layout.dtype is not None:
            with suppress(BadValue):
                loaded(Cut(lazily(record, layout), self._steps, self._coordinates(number, sample), draw).value)
        return regions

    @cached_property
    def _sample_bytes(self) -> int:
        return layout_from_text(self._table.example).nbytes

    def _fills_a_small_file(self, group: int) -> bool:
        """Whether to fetch this sample's whole file: it is small, and the field takes nothing else from it."""
        table, number = self._table, self._table.layout.item(group)
        if number == NONE:
            return True
        is_small = self._decoder.is_small(table.file.item(group))
        return is_small and 2 * len(table.files) >= len(table.file) and not self._counts(number)

    def _prefetch(self, ref: SampleRef, prefetched_files: set[int]) -> None:
        table, group = self._table, ref[0]
        number, file = table.layout.item(group), table.file.item(group)
        if number != NONE and table.offset[group] != NONE:
            opened = self._files.get(file)
            for region in self.regions(ref):
                for _, piece in Extent.of(self._layout(number), table.offset.item(group), region).pieces():
                    opened.prefetch(piece.offset, piece.span)
        elif file in prefetched_files or self._seems_cached(group):
            return
        elif number == NONE or self._decoder.is_small(file):
            prefetched_files.add(file)
            self._files.prefetch_if_small(file)
        elif self._layout(number).chunks:
            self._decoder.prefetch(group, self.regions(ref))

    def _seems_cached(self, group: int) -> bool:
        return self._decoder.seems_cached(group) or self._unscanned.seems_cached(self._table.file.item(group))

    def _in_turn(self, refs: list[SampleRef], snapshots: Snapshots) -> Iterator[tuple[int, Snapshot | None]]:
        """Yield each sample's number and snapshot. Those without one come first, and their reads are timed."""
        files = [self._table.file.item(ref[0]) for ref in refs]
        from_files = [(at, None) for at, file in enumerate(files) if file not in snapshots]
        with self._storage.latency.watching(len(from_files), self._sample_bytes, is_reading=True):
            yield from from_files
        for at, file in enumerate(files) if snapshots else ():
            if file in snapshots:  # if it failed, reading here gives the reason
                yield at, None if snapshots[file].exception() else snapshots[file].result()

    def _read(self, ref: SampleRef, snapshot: Snapshot | None, finish: Callable[[Cut], _Result]) -> _Result | None:
        """Cut out one sample, and return what `finish` makes of it while its file is open; None for a missing record.

        Any shortage is waited out here, because every other route falls back on this one.
        """
        return wait_out(partial(self._read_once, ref, snapshot, finish), make_room=self._close_files)

    def _read_once(
        self, ref: SampleRef, snapshot: Snapshot | None, finish: Callable[[Cut], _Result], *, is_checked: bool = True
    ) -> _Result | None:
        group, sample, draw = ref
        path, key, layout = self.path(group), self._decoder.key(group), self._table.layout.item(group)

        def use(value: Any) -> _Result:
            result = finish(cut := Cut(value, self._all_steps, self._coordinates(layout, sample), draw))
            if cut.embedded and is_checked:
                self._embedded.check(cut.embedded, partial(self.describe, group, sample))
            return result

        with reading(self._spec.format, path, key):
            try:
                if self._records and self._records.are_in(group):
                    return use(self._records.value(group))
                if layout == NONE:
                    return self._unscanned.read(self._table.file.item(group), key, snapshot, use)
                with self._located(group, snapshot) as value:
                    return use(value)
            except (CastError, BadValue) as error:
                if isinstance(error, Absent) and self._spec.missing is not None:
                    return None
                remedy = error.remedy if isinstance(error, BadValue) else "Choose a dtype= that holds it"
                raise DataError(path, self._in_row(group, sample) + str(error), remedy, "/".join(key)) from None

    def _in_row(self, group: int, sample: int) -> str:
        """Begin an error's cause with the record or the encoded value at fault, if there is one."""
        if record := self._records and self._records.name(group, sample):
            return f"in {record}, "
        return f"in row {sample:,}, " if self._spec.is_encoded and self._spec.counts_samples else ""

    def _first_decoded(self) -> Layout:
        """Return the layout and the rate of the first encoded sample that can be read, which the index has not seen."""

        def layout(cut: Cut) -> Layout:
            value = np.asarray(loaded(cut.value))
            return Layout(self.dtype or value.dtype, value.shape, rate=cut.embedded.rate if cut.embedded else 0)

        for ref in islice(self._stored_samples(), FIRSTS_TRIED):
            with suppress(DataError):
                if found := self._read_once(ref, None, layout, is_checked=False):
                    return found
        return Layout(None)

    def _stored_samples(self) -> Iterator[SampleRef]:
        """Yield the samples of the first groups, except for those that the index knows to be absent or null."""
        for group in np.flatnonzero(self._table.file != NONE)[:FIRSTS_TRIED].tolist():
            layout = self._table.layout.item(group)
            samples = np.arange(1 if layout == NONE else math.prod(self._counts(layout)))
            if self._records:
                samples = samples[~self._records.are_null(FieldSamples(np.full_like(samples, group), samples))]
            yield from ((group, int(sample), 0) for sample in samples)

    @contextmanager
    def _located(self, group: int, snapshot: Snapshot | None) -> Iterator[Any]:
        """Yield the group's whole value. An array is lazy: only what is cut out and loaded in the block is read."""
        table, number = self._table, self._table.file.item(group)
        layout, offset = self._layout(table.layout.item(group)), table.offset.item(group)
        if table.is_inlined[group]:
            inlined = np.ndarray(layout.shape, layout.dtype, table.inlined, offset)
            inlined.flags.writeable = False  # so that what is delivered is a copy
            yield inlined
        elif offset == NONE:
            yield lazily(partial(self._decoder.read, group, snapshot), layout)
        else:
            file = (snapshot and snapshot.file) or self._files.get(number)
            try:
                yield lazily(partial(self._read_extent, file, number, layout, offset), layout)
            finally:
                file.check_unchanged(self._files.key(number).stamp)

    def _read_extent(self, file: File, number: int, layout: Layout, offset: int, region: Region) -> np.ndarray:
        array = (extent := Extent.of(layout, offset, region)).read(file)
        if extent.is_contiguous:
            self._storage.after_reading(file, number, extent.offset, extent.span)
        return array

    def _coordinates(self, layout: int, sample: int) -> list[int]:
        """Return a sample's row or window at each level."""
        counts = self._counts(layout) if self._steps and layout != NONE else ()
        return [sample // math.prod(counts[level + 1 :]) % max(1, count) for level, count in enumerate(counts)]

    def _finish(self, may_lend: bool, span: slice | None, cut: Cut) -> Value:
        value = loaded(cut.value[span] if span else cut.value)
        is_lent = may_lend and self.dtype is None and _is_deliverable(value)
        return value if is_lent else delivered(value, self.dtype), cut.mask() if self._spec.masked else None

    def _missing(self, span: slice | None) -> Value:
        value, mask = self._missing_value
        return delivered(deepcopy(value[span] if span else value)), deepcopy(mask)

    @cached_property
    def _missing_value(self) -> Value:
        example = self._first_decoded() if self._spec.is_encoded else self._table.delivered
        return stand_in(self._table, example), blank_mask(self._table) if self._spec.masked else None

    def _layout(self, number: int) -> Layout:
        return layout_from_text(self._table.layouts[number])


def _is_deliverable(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and is_number(value.dtype) and value.dtype.isnative
