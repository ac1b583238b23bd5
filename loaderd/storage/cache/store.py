"""Serve another store's files from the disk cache, and add those that it lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, cast

import numpy as np

from loaderd.storage.cache.disk import DiskCache, Found, Parts
from loaderd.storage.cache.entries import STRIPE_BYTES, stripe_size
from loaderd.storage.cache.file import CachedFile, stripes_of
from loaderd.storage.concurrent_calls import batches
from loaderd.storage.confinement import is_confined
from loaderd.storage.file import Stat, ends_early, first_bytes
from loaderd.storage.ranges.reader import RangeReader
from loaderd.storage.store import Buffers, FolderEntries, Read, Store, no_such_file
from loaderd.storage.traffic import Traffic

FETCHED_BYTES = 32 * 2**20  # of whole stripes in one call, which are in memory until they have been written


class _Miss(NamedTuple):
    """The parts of one stripe that a call wants, and the cache lacks."""

    file: CachedFile
    stripe: int
    parts: Parts
    is_unfinished: bool  # its entry has its room already

    @property
    def size(self) -> int:
        return stripe_size(self.file.stat.size, self.stripe)


class CachingStore(Store):
    """Looks like `base`, which still lists the files and tells their versions.

    A miss fetches its whole stripe for as long as the cache has room, and after that only what was asked for.
    """

    def __init__(self, base: Store, cache: DiskCache, traffic: Traffic) -> None:
        self.base, self.cache, self._traffic = base, cache, traffic
        self.is_remote, self.can_list = base.is_remote, base.can_list
        self.range_reader = base.range_reader if base.is_remote else RangeReader  # the local one needs descriptors

    def list(self, folder: str) -> FolderEntries | None:
        return self.base.list(folder)

    def stat(self, path: str) -> Stat | None:
        return self.base.stat(path)

    def open(self, path: str) -> CachedFile:
        self._check_all_allowed((path,))
        if (stat := self.base.stat(path)) is None:
            raise no_such_file(path)
        return CachedFile(self, path, stat)

    def read_starts(self, paths: Sequence[str], buffers: Sequence[Buffers]) -> Sequence[int]:
        """Read the files' starts. A cached one of a single stripe takes only three system calls, like a local one."""
        self._check_all_allowed(paths)
        stem, read = self.cache.stem, self.cache.read_start
        counts, others, reads = [], [], []
        for path, stat, own in zip(paths, self.base.stat_all(paths), buffers, strict=True):
            if stat is None:
                raise no_such_file(path)
            if (count := stat[0]) > STRIPE_BYTES or read(stem(path, stat), own) != count:
                others.append(file := CachedFile(self, path, stat))
                count = 0
                for buffer in first_bytes(own, stat.size):
                    reads.append((file, count, buffer))
                    count += len(buffer)
            counts.append(count)
        self._traffic.disk_cache_hits += len(counts) - len(others)
        self._traffic.cache_bytes += sum(counts) - sum(len(buffer) for _, _, buffer in reads)
        try:
            self.read_all(reads)
        finally:
            for file in others:
                file.close()
        return counts

    def read_all(self, reads: Sequence[Read]) -> None:
        misses = []
        for (file, stripe), parts in _by_stripe(cast("Sequence[tuple[CachedFile, int, memoryview]]", reads)).items():
            found = self.cache.read_parts(f"{stem}{stripe}", parts) if (stem := file.stem) else Found.NOTHING
            if found is Found.ALL:
                self._traffic.disk_cache_hits += len(parts)
                self._traffic.cache_bytes += sum(len(part) for _, part in parts)
            else:
                misses.append(_Miss(file, stripe, parts, is_unfinished=found is Found.UNFINISHED))
        for some in batches(misses, FETCHED_BYTES // max((miss.size for miss in misses), default=1)):
            self._fetch(some)

    def is_folder(self, path: str) -> bool:
        return self.base.is_folder(path)

    def exists(self, path: str) -> bool:
        return self.base.exists(path)

    def resolve(self, path: str) -> str:
        return self.base.resolve(path)

    def check_allowed(self, path: str) -> None:
        self.base.check_allowed(path)

    def _check_all_allowed(self, paths: Sequence[str]) -> None:
        """Make the check that opening the source would, since a hit does not."""
        for path in paths if is_confined() else ():
            self.base.check_allowed(path)

    def _fetch(self, misses: Sequence[_Miss]) -> None:
        """Read these parts from their sources, and put the stripes that may be kept."""
        has_room, reads, stripes = self.cache.has_room(), list[Read](), []
        with ExitStack() as opened:
            sources = {file: opened.enter_context(file.source()) for file in {miss.file for miss in misses}}
            for miss in misses:
                source, offset = sources[miss.file], miss.stripe * STRIPE_BYTES
                if (has_room or miss.is_unfinished) and miss.file.is_cacheable:
                    stripes.append((miss, content := np.empty(miss.size, np.uint8).data))
                    reads.append((source, offset, content))
                else:
                    reads += ((source, offset + start, part) for start, part in miss.parts)
                    if not has_room and (stem := miss.file.stem):
                        self.cache.note_miss(stem)
            if len(reads) == 1 and not stripes:  # a parser's, so the source may read ahead
                reads[0][0].read_into(*reads[0][1:])
            else:
                self.base.read_all(reads)
            entries = {}
            for miss, content in stripes:
                for start, part in miss.parts:
                    part[:] = content[start : start + len(part)]
                if sources[miss.file].current_stat()[:3] == miss.file.stat[:3] and (stem := miss.file.stem):
                    entries[f"{stem}{miss.stripe}"] = content
        self.cache.put(entries)


def _by_stripe(reads: Sequence[tuple[CachedFile, int, memoryview]]) -> dict[tuple[CachedFile, int], Parts]:
    """Cut reads where stripes end, and gather the parts of each file's stripe."""
    parts = defaultdict[tuple[CachedFile, int], Parts](list)
    for file, offset, out in reads:
        if len(out) and offset + len(out) > file.stat.size:
            raise ends_early(file.stat.size)
        for stripe, start, length in stripes_of(offset, len(out)):
            parts[file, stripe].append((start, out[:length]))
            out = out[length:]
    return parts
