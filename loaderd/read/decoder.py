"""Get a field's located values through their format's library, or from the decoded cache."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from loaderd.arrays.layout import Region
from loaderd.errors import DataError
from loaderd.formats.registry import reading
from loaderd.formats.source import Source
from loaderd.index.model import NONE, FileTable, key_from_text, layout_from_text
from loaderd.index.scan.scanner import stamp_of
from loaderd.protocol.declaration import Key
from loaderd.read.cache.decoded import CachedValue, mark_of
from loaderd.read.resources import Resources
from loaderd.storage.open_files import SMALL_FILE_BYTES, Copy, ask_ahead, ask_ahead_if_small, check_unchanged
from loaderd.storage.range_reader import Routes


class Decoder:
    def __init__(self, table: FileTable, means: Resources, routes: Routes, places: np.ndarray | None) -> None:
        """`places` are those of the field's values in the cache."""
        self._table, self._files, self._identify = table, means.files, routes.identify
        self._cache, self._places = means.cache if places is not None else None, places
        self._unkept: set[int] = set()  # files whose values must stay out of the cache
        self.was_used = False  # for the statistics, which reset it

    def cached(self, group: int, copy: Copy | None = None) -> CachedValue | None:
        """The value's place, if it has one and its file is still the indexed one."""
        file = self._table.file.item(group)
        if not self._has_place(group) or file in self._unkept:
            return None
        path, stamp = self._identify(file)
        try:
            status = copy.status if copy else os.stat(path)
        except OSError:
            return None
        if tuple(stamp_of(status)) != stamp:
            return None
        return self._value(group, mark_of(status))

    def seems_cached(self, group: int) -> bool:
        """Without asking the file system: enough to decide against reading ahead."""
        return self._has_place(group) and self._value(group, 0).is_filled

    def uncached_share(self) -> float:
        """0 for as long as the cache still grows."""
        return 1.0 if self._cache is None or self._unkept else self._cache.missing_share

    def kept_share(self) -> float:
        """How much of the data the cache can hold."""
        return 0.0 if self._cache is None else min(1.0, self._cache.limit / len(self._cache.memory))

    def read(self, group: int, copy: Copy | None, region: Region) -> Any:
        """An array from the cache is a read-only view."""
        if (value := self.cached(group, copy)) is not None:
            if value.holds(region):
                return value.view(region)
            value.fill([region], partial(self.decode_to_keep, group, value.mark, copy=copy))
            if value.holds(region):
                return value.view(region)
        return self.decode(group, region, copy)

    def decode(self, group: int, region: Region, copy: Copy | None = None) -> Any:
        return self._decode(group, region, copy)[0]

    def decode_to_keep(self, group: int, mark: int, region: Region, copy: Copy | None = None) -> np.ndarray | None:
        """None unless it all came from the very file that has this mark: nothing watches a file that is linked to."""
        array, source = self._decode(group, region, copy)
        if source.self_contained and mark_of(source.status) == mark:
            return np.asarray(array)
        self._unkept.add(self._table.file.item(group))
        return None

    def prefetch(self, group: int, regions: Iterable[Region]) -> None:
        path, stamp = self._identify(self._table.file.item(group))
        has_chunks = layout_from_text(self._table.layouts[self._table.layout.item(group)]).chunks
        with suppress(DataError), reading(self._table.spec.format, path):  # reading will report it
            for region in regions:
                if stamp[0] <= SMALL_FILE_BYTES:
                    ask_ahead_if_small(path)
                if stamp[0] <= SMALL_FILE_BYTES or not has_chunks:
                    return
                source = self._files.source(self._table.spec, path, stamp)
                for offset, size in source.stored_ranges(self.key(group), region):
                    ask_ahead(source.fd, offset, size)

    def is_packed(self, group: int) -> bool:
        path, stamp = self._identify(self._table.file.item(group))
        with suppress(DataError), reading(self._table.spec.format, path):  # reading will report it
            return self._files.source(self._table.spec, path, stamp).is_packed(self.key(group))
        return False

    def key(self, group: int) -> Key:
        return key_from_text(self._table.keys[self._table.key.item(group)])

    def _has_place(self, group: int) -> bool:
        return self._cache is not None and self._places is not None and self._places[group] != NONE

    def _value(self, group: int, mark: int) -> CachedValue:
        assert self._cache is not None and self._places is not None
        layout = layout_from_text(self._table.layouts[self._table.layout.item(group)])
        return CachedValue(self._cache, self._places.item(group), layout, mark)

    def _decode(self, group: int, region: Region, copy: Copy | None) -> tuple[Any, Source]:
        (path, stamp), key, self.was_used = self._identify(self._table.file.item(group)), self.key(group), True
        with reading(self._table.spec.format, path, key):
            source = self._files.source(self._table.spec, path, stamp, copy)
            try:
                return source.read(key, region), source
            finally:
                check_unchanged(source.fd, path, stamp)
