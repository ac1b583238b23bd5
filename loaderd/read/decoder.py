"""Get a field's located values through their format's library, or from the decoded cache."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from loaderd.arrays.layout import Region
from loaderd.errors import DataError, LoaderError
from loaderd.formats.opening import reading
from loaderd.formats.registry import is_folder_format
from loaderd.formats.source import Source
from loaderd.index.model import NONE, FileTable, key_from_text
from loaderd.protocol.declaration import Key
from loaderd.read.cache.decoded import FOLDER_MARK, CachedValue, mark_of
from loaderd.read.resources import Resources
from loaderd.storage.file import SMALL_FILE_BYTES, MemoryFile
from loaderd.storage.open_files import FileKey
from loaderd.storage.ranges.file_list import FileList
from loaderd.storage.ranges.read_threads import Snapshot


class Decoder:
    """Decodes one field's values, through the decoded cache where they have a place in it.

    `places` gives the offset of each group's value in that cache, and `data_bytes` what all fields would fill of it.
    """

    def __init__(
        self, table: FileTable, resources: Resources, files: FileList, places: np.ndarray | None, data_bytes: int
    ) -> None:
        self._data_bytes = data_bytes
        self._table, self._files, self._sources = table, files, resources.sources
        self._cache, self._places = resources.cache if places is not None else None, places
        self._plans = {table.files[file]: plan for file, plan in table.records.plans.items()} if table.records else {}
        self._uncacheable: set[int] = set()  # files whose values must stay out of the cache
        self._is_folder = is_folder_format(table.spec.format)
        self.was_used = False  # for the statistics, which reset it

    def cached(self, group: int, snapshot: Snapshot | None = None) -> CachedValue | None:
        """Return the value's entry in the cache, filled or not. None if it has no place, or its file has changed."""
        file = self._table.file.item(group)
        if not self._has_place(group) or file in self._uncacheable:
            return None
        path, stamp, _ = self._files.key(file)
        if self._is_folder:  # the cache is named after its dependencies' stamps, and its source reads nothing else
            return self._value(group, FOLDER_MARK)
        try:
            stat = snapshot.stat if snapshot else self._files.store.stat(path)
        except LoaderError:  # decoding will report it
            return None
        return self._value(group, mark_of(stat)) if stat and stat.may_be(stamp) else None

    def seems_cached(self, group: int) -> bool:
        """Guess whether the value is cached, without asking the file system. That is enough to skip a prefetch."""
        return self._has_place(group) and self._value(group, 0).is_filled

    def uncached_share(self) -> float:
        """Return the share of the data that the cache will never hold. It is 0 while the cache still grows."""
        return 1.0 if self._cache is None or self._uncacheable else self._cache.missing_share(self._data_bytes)

    def cacheable_share(self) -> float:
        """Return the share of the data that the cache has room for."""
        return 0.0 if self._cache is None else min(1.0, self._cache.limit / self._data_bytes)

    def read(self, group: int, snapshot: Snapshot | None, region: Region) -> Any:
        """Return a region of the value, caching it if there is room. An array from the cache is a read-only view."""
        if (value := self.cached(group, snapshot)) is not None:
            if value.holds(region):
                return value.view(region)
            value.fill([region], partial(self.decode_for_cache, group, value.mark, snapshot=snapshot))
            if value.holds(region):
                return value.view(region)
        return self.decode(group, region, snapshot)

    def decode(self, group: int, region: Region, snapshot: Snapshot | None = None) -> Any:
        """Decode a region of the value, without the cache."""
        with self._reading(group, snapshot) as (source, key):
            return source.read(key, region)

    def decode_rows(self, group: int, rows: np.ndarray, others: Region) -> np.ndarray:
        """Decode some rows of the value, as `Source.read_rows` does, without the cache."""
        with self._reading(group, None) as (source, key):
            return source.read_rows(key, rows, others)

    def decode_for_cache(
        self, group: int, mark: int, *regions: Region, snapshot: Snapshot | None = None
    ) -> np.ndarray | None:
        """Decode a region that is to be cached, or join several of whole rows. Returns None if it must not be cached.

        All of it must come from the very file that has this mark, which says nothing of a file that is linked to.
        """
        with self._reading(group, snapshot) as (source, key):
            if len(regions) == 1:
                array = source.read(key, regions[0])
            else:
                array = source.read_rows(key, np.r_[*(region[0] for region in regions)], regions[0][1:])
        if self._is_folder or (source.self_contained and mark_of(source.file.stat) == mark):
            return np.asarray(array)
        self._uncacheable.add(self._table.file.item(group))
        return None

    def prefetch(self, group: int, regions: Iterable[Region]) -> None:
        """Start reading the stored chunks that these regions touch, or the whole file if it is small."""
        file, regions = self._files.key(number := self._table.file.item(group)), list(regions)
        with suppress(DataError), reading(self._table.spec.format, file.path):  # reading will report it
            if regions and self.is_small(number):
                self._files.prefetch_if_small(number)
            elif regions and self._table.layout_of(group).chunks:
                self._source(file).prefetch(self.key(group), regions)

    def is_small(self, file: int) -> bool:
        """Whether a scanned file is small enough to be fetched whole."""
        return not self._is_folder and self._table.stamps.item(file, 0) <= SMALL_FILE_BYTES

    def is_packed(self, group: int) -> bool:
        """Return whether the value is stored compressed or otherwise filtered."""
        file = self._files.key(self._table.file.item(group))
        with suppress(DataError), reading(self._table.spec.format, file.path):  # reading will report it
            return self._source(file).is_packed(self.key(group))
        return False

    def name_record(self, group: int, number: int, start: int) -> str:
        """Name one of the records in the group's file as its format does, for a message."""
        file = self._files.key(self._table.file.item(group))
        with suppress(LoaderError), reading(self._table.spec.format, file.path):
            return self._source(file).name_record(number, start)
        return f"row {number:,}"

    def key(self, group: int) -> Key:
        return key_from_text(self._table.keys[self._table.key.item(group)])

    def _source(self, file: FileKey, snapshot: MemoryFile | None = None) -> Source:
        """Return a file's source, which expects the files that it depends on to be as they were indexed."""
        source = self._sources.get(self._table.spec, file, snapshot)
        source.indexed = self._table.dependencies.get(file.path, {})
        source.plan = self._plans.get(file.path)
        return source

    def _has_place(self, group: int) -> bool:
        return self._cache is not None and self._places is not None and self._places[group] != NONE

    def _value(self, group: int, mark: int) -> CachedValue:
        assert self._cache is not None and self._places is not None
        return CachedValue(self._cache, self._places.item(group), self._table.layout_of(group), mark)

    @contextmanager
    def _reading(self, group: int, snapshot: Snapshot | None) -> Iterator[tuple[Source, Key]]:
        file, key, self.was_used = self._files.key(self._table.file.item(group)), self.key(group), True
        with reading(self._table.spec.format, file.path, key):
            source = self._source(file, snapshot.file if snapshot else None)
            try:
                yield source, key
            finally:
                source.file.check_unchanged(file.stamp)
