"""Get a field's located values through their format's library, or from the decoded cache."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from loaderd.arrays.layout import Region
from loaderd.errors import DataError, LoaderError
from loaderd.formats.opening import reading
from loaderd.formats.source import Source
from loaderd.index.model import NONE, FileTable, key_from_text, layout_from_text
from loaderd.protocol.declaration import Key
from loaderd.read.cache.decoded import CachedValue, mark_of
from loaderd.read.resources import Resources
from loaderd.storage.file import SMALL_FILE_BYTES
from loaderd.storage.file_list import FileList
from loaderd.storage.threads import Snapshot


class Decoder:
    def __init__(self, table: FileTable, resources: Resources, files: FileList, places: np.ndarray | None) -> None:
        """`places` are those of the field's values in the cache."""
        self._table, self._files, self._sources = table, files, resources.sources
        self._cache, self._places = resources.cache if places is not None else None, places
        self._unkept: set[int] = set()  # files whose values must stay out of the cache
        self.was_used = False  # for the statistics, which reset it

    def cached(self, group: int, snapshot: Snapshot | None = None) -> CachedValue | None:
        """The value's place, if it has one and its file is still the indexed one."""
        file = self._table.file.item(group)
        if not self._has_place(group) or file in self._unkept:
            return None
        path, stamp, _ = self._files.key(file)
        try:
            stat = snapshot.stat if snapshot else self._files.store.stat(path)
        except LoaderError:  # decoding will report it
            return None
        return self._value(group, mark_of(stat)) if stat and stat.stamp == stamp else None

    def seems_cached(self, group: int) -> bool:
        """Without asking the file system: enough to decide against reading ahead."""
        return self._has_place(group) and self._value(group, 0).is_filled

    def uncached_share(self) -> float:
        """0 for as long as the cache still grows."""
        return 1.0 if self._cache is None or self._unkept else self._cache.missing_share

    def kept_share(self) -> float:
        """How much of the data the cache can hold."""
        return 0.0 if self._cache is None else min(1.0, self._cache.limit / len(self._cache.memory))

    def read(self, group: int, snapshot: Snapshot | None, region: Region) -> Any:
        """An array from the cache is a read-only view."""
        if (value := self.cached(group, snapshot)) is not None:
            if value.holds(region):
                return value.view(region)
            value.fill([region], partial(self.decode_to_keep, group, value.mark, snapshot=snapshot))
            if value.holds(region):
                return value.view(region)
        return self.decode(group, region, snapshot)

    def decode(self, group: int, region: Region, snapshot: Snapshot | None = None) -> Any:
        return self._decode(group, region, snapshot)[0]

    def decode_to_keep(
        self, group: int, mark: int, region: Region, snapshot: Snapshot | None = None
    ) -> np.ndarray | None:
        """None unless it all came from the very file that has this mark: nothing watches a file that is linked to."""
        array, source = self._decode(group, region, snapshot)
        if source.self_contained and mark_of(source.file.stat) == mark:
            return np.asarray(array)
        self._unkept.add(self._table.file.item(group))
        return None

    def prefetch(self, group: int, regions: Iterable[Region]) -> None:
        file = self._files.key(number := self._table.file.item(group))
        has_chunks = layout_from_text(self._table.layouts[self._table.layout.item(group)]).chunks
        with suppress(DataError), reading(self._table.spec.format, file.path):  # reading will report it
            for region in regions:
                if is_small := file.stamp[0] <= SMALL_FILE_BYTES:
                    self._files.prefetch_if_small(number)
                if is_small or not has_chunks:
                    return
                source = self._sources.get(self._table.spec, file)
                for offset, size in source.stored_ranges(self.key(group), region):
                    source.file.prefetch(offset, size)

    def is_packed(self, group: int) -> bool:
        file = self._files.key(self._table.file.item(group))
        with suppress(DataError), reading(self._table.spec.format, file.path):  # reading will report it
            return self._sources.get(self._table.spec, file).is_packed(self.key(group))
        return False

    def key(self, group: int) -> Key:
        return key_from_text(self._table.keys[self._table.key.item(group)])

    def _has_place(self, group: int) -> bool:
        return self._cache is not None and self._places is not None and self._places[group] != NONE

    def _value(self, group: int, mark: int) -> CachedValue:
        assert self._cache is not None and self._places is not None
        layout = layout_from_text(self._table.layouts[self._table.layout.item(group)])
        return CachedValue(self._cache, self._places.item(group), layout, mark)

    def _decode(self, group: int, region: Region, snapshot: Snapshot | None) -> tuple[Any, Source]:
        file, key, self.was_used = self._files.key(self._table.file.item(group)), self.key(group), True
        with reading(self._table.spec.format, file.path, key):
            source = self._sources.get(self._table.spec, file, snapshot.file if snapshot else None)
            try:
                return source.read(key, region), source
            finally:
                source.file.check_unchanged(file.stamp)
