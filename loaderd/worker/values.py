"""Read one sample of one field, whatever its format and operations. The batch readers are shortcuts for this."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from copy import deepcopy
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from loaderd.formats import open_source, reading
from loaderd.formats.lazy import LazyArray
from loaderd.formats.ranges import Extent
from loaderd.formats.source import Layout, Region, Source
from loaderd.formats.values import CastError, cast, delivered
from loaderd.index.cutting import Cut, CutError, measure
from loaderd.index.model import NONE, FileTable, key_from_text, layout_from_text
from loaderd.protocol.declaration import Key
from loaderd.protocol.dtypes import dtype_from_text, is_array_type
from loaderd.protocol.errors import DataError
from loaderd.worker.files import SMALL_FILE_BYTES, OpenFiles, Stamp, ask_ahead, ask_ahead_if_small, check_unchanged


class ValueReader:
    def __init__(self, table: FileTable, files: OpenFiles) -> None:
        self._table, self._files, self._spec = table, files, table.spec
        self._steps = list(zip(table.spec.operations, table.starts, strict=True))
        self.dtype = dtype_from_text(table.spec.dtype) if table.spec.dtype else None
        self.used_library = False  # for the statistics, which reset it
        self._counts = lru_cache(1024)(lambda number: measure(self._layout(number), self._steps).counts)

    def read(self, group: int, sample: int, draw: int) -> tuple[Any, np.ndarray | None]:
        """The field's `sample`-th sample of this group's value, and its mask if it has one."""
        if self._table.file[group] == NONE:
            value, mask = self._stand_in
            return delivered(deepcopy(value)), deepcopy(mask)
        path, key, number = self.path(group), self._key(group), self._table.layout.item(group)
        with reading(self._spec.format, path, key):
            try:
                if number == NONE:
                    return self._locate_and_read(path, key, draw)
                return self._read_located(group, number, sample, draw)
            except CastError as error:
                raise DataError(path, str(error), "Choose a dtype= that holds it", "/".join(key)) from None
            except CutError as error:
                raise DataError(path, str(error), "Check the field's operations", "/".join(key)) from None

    def advise(self, wanted: Iterable[tuple[int, ...]]) -> None:
        """Ask the disk for each (group, sample, draw)."""
        table, asked_whole = self._table, set[int]()
        for group, sample, draw in wanted:
            if (file := table.file.item(group)) == NONE or table.is_held[group] or file in asked_whole:
                continue
            with suppress(DataError):  # reading will report it
                if table.layout[group] != NONE and table.offset[group] != NONE:
                    self._advise_ranges(group, sample, draw)
                elif not (stamp := self.stamp(file)) or stamp[0] <= SMALL_FILE_BYTES:
                    asked_whole.add(file)
                    ask_ahead_if_small(table.files[file])

    def path(self, group: int) -> str:
        return self._table.files[self._table.file.item(group)]

    def stamp(self, file: int) -> Stamp:
        return tuple(self._table.stamps[file].tolist()) if len(self._table.stamps) else ()

    def describe(self, group: int, sample: int) -> str:
        if self._table.file[group] == NONE:
            return "the missing= value"
        key, number = "/".join(self._key(group)), self._table.layout.item(group)
        has_many = number != NONE and self._counts(number)
        return self.path(group) + f", key '{key}'" * bool(key) + f" [{sample}]" * bool(has_many)

    def _advise_ranges(self, group: int, sample: int, draw: int) -> None:
        table, number = self._table, self._table.layout.item(group)
        fd, layout = self._files.descriptor(self.path(group), self.stamp(table.file.item(group))), self._layout(number)

        def advise(region: Region) -> np.ndarray:
            extent = Extent.of(layout, table.offset.item(group), region)
            for _, piece in extent.pieces():
                ask_ahead(fd, piece.offset, piece.span)
            return np.broadcast_to(np.zeros((), extent.dtype), extent.shape)

        _loaded(self._cut(_lazy(advise, layout), number, sample, draw).value)

    def _read_located(self, group: int, number: int, sample: int, draw: int) -> tuple[Any, np.ndarray | None]:
        table, layout, path = self._table, self._layout(number), self.path(group)
        offset, stamp = table.offset.item(group), self.stamp(table.file.item(group))
        if table.is_held[group]:
            held = np.ndarray(layout.shape, layout.dtype, table.held, offset)
            held.flags.writeable = False  # so that what is delivered is a copy
            return self._finish(self._cut(held, number, sample, draw))
        if offset == NONE:
            source = self._files.source(self._spec, path, stamp)
            fd, value = source.fd, self._through_library(source, self._key(group), layout)
        else:
            fd = self._files.descriptor(path, stamp)
            value = _lazy(lambda region: Extent.of(layout, offset, region).read(fd), layout)
        try:
            return self._finish(self._cut(value, number, sample, draw))
        finally:
            check_unchanged(fd, path, stamp)

    def _locate_and_read(self, path: str, key: Key, draw: int) -> tuple[Any, np.ndarray | None]:
        with closing(open_source(self._spec.format, path, self._spec.options)) as source:
            if (stored := source.locate(key)) is None:
                raise source.error("there is no array at this key", "Check the key", key)
            layout, offset, value = stored.layout, stored.offset, stored.held
            if value is not None:
                return self._finish(Cut(value, self._steps, (), draw))
            if offset is None:
                return self._finish(Cut(self._through_library(source, key, layout), self._steps, (), draw))
            lazy = _lazy(lambda region: Extent.of(layout, offset, region).read(source.fd), layout)
            return self._finish(Cut(lazy, self._steps, (), draw))

    def _through_library(self, source: Source, key: Key, layout: Layout) -> Any:
        self.used_library = True
        return source.read(key, ()) if layout.dtype is None else _lazy(lambda region: source.read(key, region), layout)

    def _cut(self, value: Any, layout: int, sample: int, draw: int) -> Cut:
        counts = self._counts(layout) if self._steps else ()
        coordinates = [sample // math.prod(counts[level + 1 :]) % count for level, count in enumerate(counts)]
        return Cut(value, self._steps, coordinates, draw)

    def _finish(self, cut: Cut) -> tuple[Any, np.ndarray | None]:
        return delivered(_loaded(cut.value), self.dtype), cut.mask() if self._spec.masked else None

    @cached_property
    def _stand_in(self) -> tuple[Any, np.ndarray | None]:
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

    def _key(self, group: int) -> Key:
        return key_from_text(self._table.keys[self._table.key.item(group)])


def _lazy(fetch: Callable[[Region], np.ndarray], layout: Layout) -> LazyArray:
    assert layout.dtype is not None
    return LazyArray.whole(fetch, layout.dtype, layout.shape)


def _loaded(value: Any) -> Any:
    return value.load() if isinstance(value, LazyArray) else value
