"""Read one sample of one field, whatever its format and operations. The batch readers are shortcuts for this."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np

from loaderd.arrays.casting import CastError, cast, delivered
from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Layout, Region
from loaderd.arrays.lazy import LazyArray
from loaderd.errors import DataError
from loaderd.formats.registry import open_source, reading
from loaderd.index.model import NONE, FileTable, layout_from_text
from loaderd.index.operations import Cut, CutError, measure
from loaderd.protocol.declaration import Key
from loaderd.protocol.dtypes import dtype_from_text, is_array_type, is_number
from loaderd.read.decoder import Decoder
from loaderd.read.resources import Resources
from loaderd.storage.open_files import SMALL_FILE_BYTES, Copy, ask_ahead, ask_ahead_if_small, check_unchanged
from loaderd.storage.range_reader import Routes
from loaderd.system.descriptors import closing_fd
from loaderd.system.shortage import wait_out

Value = tuple[Any, np.ndarray | None]  # with its mask, if it has one
Copies = dict[int, Future[Copy]]  # by file
SampleRef = tuple[int, int, int]  # a group, a sample of its value, and a random number that places its window


class ValueReader:
    def __init__(self, table: FileTable, means: Resources, routes: Routes, decoder: Decoder) -> None:
        self._table, self._routes, self._decoder, self._spec = table, routes, decoder, table.spec
        self._files, self._close_files = means.files, means.close_files
        self._steps = list(zip(table.spec.operations, table.starts, strict=True))
        self.dtype = dtype_from_text(table.spec.dtype) if table.spec.dtype else None
        self._counts = lru_cache(1024)(lambda number: measure(self._layout(number), self._steps).counts)

    def prefetch(self, picks: list[SampleRef]) -> Copies:
        """Ask the disk for each. The result is for `read`."""
        table = self._table
        picks = [pick for pick in picks if table.file[pick[0]] != NONE and not table.is_held[pick[0]]]
        small = {table.file.item(group): group for group, _, _ in picks if self._fills_a_small_file(group)}
        is_needed = cache(lambda file: not self._decoder.seems_cached(small[file]))
        copies = self._routes.start_copies(list(small), is_needed) if small else {}
        own, asked_whole = [pick for pick in picks if table.file.item(pick[0]) not in copies], set[int]()
        with self._routes.latency.watching(len(own), self._sample_bytes, is_reading=False):
            for pick in own:
                with suppress(DataError):  # reading will report it
                    self._prefetch(pick, asked_whole)
        return copies

    def read(self, picks: list[SampleRef], copies: Copies, *, may_lend: bool = False) -> list[Value]:
        """With `may_lend`, arrays may be read-only views of the decoded cache."""
        files, values = [self._table.file.item(pick[0]) for pick in picks], {}
        own = [at for at, file in enumerate(files) if file not in copies]
        with self._routes.latency.watching(len(own), self._sample_bytes, is_reading=True):
            for at in own:
                values[at] = self._read(picks[at], None, may_lend)
        for at, file in enumerate(files) if copies else ():
            if file in copies:  # if it failed, reading here gives the reason
                values[at] = self._read(
                    picks[at], None if copies[file].exception() else copies[file].result(), may_lend
                )
        return [values[at] for at in range(len(picks))]

    def describe(self, group: int, sample: int) -> str:
        if self._table.file[group] == NONE:
            return "the missing= value"
        key, number = "/".join(self._decoder.key(group)), self._table.layout.item(group)
        has_many = number != NONE and self._counts(number)
        return self.path(group) + f", key '{key}'" * bool(key) + f" [{sample}]" * bool(has_many)

    def path(self, group: int) -> str:
        return self._routes.identify(self._table.file.item(group))[0]

    def regions(self, pick: SampleRef) -> list[Region]:
        """Of a located array, the parts that reading this sample asks for."""
        regions, (group, sample, draw) = [], pick
        layout = self._layout(number := self._table.layout.item(group))

        def record(region: Region) -> np.ndarray:
            regions.append(region)
            return np.broadcast_to(np.zeros((), layout.dtype), Extent.of(layout, 0, region).shape)

        if layout.dtype is not None:
            with suppress(CutError):
                _loaded(self._cut(_lazy(record, layout), number, sample, draw).value)
        return regions

    @cached_property
    def _sample_bytes(self) -> int:
        return layout_from_text(self._table.example).nbytes

    def _fills_a_small_file(self, group: int) -> bool:
        """Whether the sample is all that the field takes from its file, as far as is known."""
        table, number = self._table, self._table.layout.item(group)
        if number == NONE:
            return True
        is_small = table.stamps.item(table.file.item(group), 0) <= SMALL_FILE_BYTES
        return is_small and 2 * len(table.files) >= len(table.file) and not self._counts(number)

    def _prefetch(self, pick: SampleRef, asked_whole: set[int]) -> None:
        table, group = self._table, pick[0]
        number, file = table.layout.item(group), table.file.item(group)
        path, stamp = self._routes.identify(file)
        if number != NONE and table.offset[group] != NONE:
            fd = self._files.descriptor(path, stamp)
            for region in self.regions(pick):
                for _, piece in Extent.of(self._layout(number), table.offset.item(group), region).pieces():
                    ask_ahead(fd, piece.offset, piece.span)
        elif file in asked_whole or self._decoder.seems_cached(group):
            return
        elif number == NONE or stamp[0] <= SMALL_FILE_BYTES:
            asked_whole.add(file)
            ask_ahead_if_small(path)
        elif self._layout(number).chunks:
            self._decoder.prefetch(group, self.regions(pick))

    def _read(self, pick: SampleRef, copy: Copy | None, may_lend: bool) -> Value:
        """Every other route falls back on this one, so this is where a shortage is waited out."""
        return wait_out(partial(self._read_once, pick, copy, may_lend), make_room=self._close_files)

    def _read_once(self, pick: SampleRef, copy: Copy | None, may_lend: bool) -> Value:
        group, sample, draw = pick
        if self._table.file[group] == NONE:
            value, mask = self._stand_in
            return delivered(deepcopy(value)), deepcopy(mask)
        path, key = self.path(group), self._decoder.key(group)
        with reading(self._spec.format, path, key):
            try:
                if self._table.layout[group] == NONE:
                    return self._locate_and_read(group, key, draw, copy)
                with self._located(group, copy) as value:
                    return self._finish(self._cut(value, self._table.layout.item(group), sample, draw), may_lend)
            except CastError as error:
                raise DataError(path, str(error), "Choose a dtype= that holds it", "/".join(key)) from None
            except CutError as error:
                raise DataError(path, str(error), "Check the field's operations", "/".join(key)) from None

    @contextmanager
    def _located(self, group: int, copy: Copy | None) -> Iterator[Any]:
        """The group's whole value. An array is read only as far as it is cut out and loaded inside."""
        table, file = self._table, self._table.file.item(group)
        layout, offset = self._layout(table.layout.item(group)), table.offset.item(group)
        if table.is_held[group]:
            held = np.ndarray(layout.shape, layout.dtype, table.held, offset)
            held.flags.writeable = False  # so that what is delivered is a copy
            yield held
        elif offset == NONE:
            yield _through(partial(self._decoder.read, group, copy), layout)
        else:
            (path, stamp), opened = self._routes.identify(file), copy and copy.open()
            with closing_fd(opened[0] if opened else None):
                fd = opened[0] if opened else self._files.descriptor(path, stamp)
                try:
                    yield _lazy(partial(self._read_extent, fd, file, layout, offset), layout)
                finally:
                    check_unchanged(fd, path, stamp)

    def _locate_and_read(self, group: int, key: Key, draw: int, copy: Copy | None) -> Value:
        spec, file = self._spec, self._table.file.item(group)
        with closing(open_source(spec.format, self.path(group), spec.options, copy and copy.open())) as source:
            if (stored := source.locate(key)) is None:
                raise source.error("there is no array at this key", "Check the key", key)
            layout, offset = stored.layout, stored.offset
            value: Any = stored.held
            if value is None and offset is None:
                self._decoder.was_used, value = True, _through(partial(source.read, key), layout)
            elif value is None and offset is not None:
                value = _lazy(lambda region: Extent.of(layout, offset, region).read(source.fd), layout)
            finished = self._finish(Cut(value, self._steps, (), draw), may_lend=False)
            self._routes.evictor.after_reading(source.fd, file, 0, source.status.st_size)
            return finished

    def _read_extent(self, fd: int, file: int, layout: Layout, offset: int, region: Region) -> np.ndarray:
        array = (extent := Extent.of(layout, offset, region)).read(fd)
        if extent.is_contiguous:
            self._routes.evictor.after_reading(fd, file, extent.offset, extent.span)
        return array

    def _cut(self, value: Any, layout: int, sample: int, draw: int) -> Cut:
        counts = self._counts(layout) if self._steps else ()
        coordinates = [sample // math.prod(counts[level + 1 :]) % count for level, count in enumerate(counts)]
        return Cut(value, self._steps, coordinates, draw)

    def _finish(self, cut: Cut, may_lend: bool) -> Value:
        value = _loaded(cut.value)
        is_lent = may_lend and self.dtype is None and _is_deliverable(value)
        return value if is_lent else delivered(value, self.dtype), cut.mask() if self._spec.masked else None

    @cached_property
    def _stand_in(self) -> Value:
        """The `missing` value, in the type of the field's other samples and, if it is a scalar, in their shape."""
        example, value = self._table.delivered, self._spec.missing
        mask = None
        if self._spec.masked:
            number = self._table.layout.item(int(np.argmax(self._table.layout != NONE)))
            layout = self._layout(number)
            blank = np.broadcast_to(np.zeros((), layout.dtype), layout.shape)
            mask = np.zeros_like(self._cut(blank, number, 0, 0).mask())
        if example.dtype is None or not is_array_type(example.dtype):
            return value, mask
        try:
            array = cast(np.asarray(value), example.dtype)
        except CastError as error:
            path = self._table.files.prefix + self._spec.path
            raise DataError(path, f"its missing= is unusable: {error}", "Choose another value or dtype=") from None
        return np.broadcast_to(array, array.shape or example.shape).copy(), mask

    def _layout(self, number: int) -> Layout:
        return layout_from_text(self._table.layouts[number])


def _lazy(fetch: Callable[[Region], np.ndarray], layout: Layout) -> LazyArray:
    assert layout.dtype is not None
    return LazyArray.whole(fetch, layout.dtype, layout.shape)


def _through(read: Callable[[Region], Any], layout: Layout) -> Any:
    return read(()) if layout.dtype is None else _lazy(read, layout)


def _is_deliverable(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and is_number(value.dtype) and value.dtype.isnative


def _loaded(value: Any) -> Any:
    return value.load() if isinstance(value, LazyArray) else value
