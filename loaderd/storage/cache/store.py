"""Serve another store's files from the disk cache, and add those that it lacks."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from loaderd.storage.cache.disk import ABSENT, DiskCache
from loaderd.storage.cache.entries import STRIPE_BYTES, stripe_size
from loaderd.storage.cache.file import CachedFile, stripes_of
from loaderd.storage.concurrent_calls import batches
from loaderd.storage.file import Stat, first_bytes
from loaderd.storage.local.confinement import is_confined
from loaderd.storage.ranges.reader import RangeReader
from loaderd.storage.store import Buffers, FolderEntries, Read, Store, no_such_file
from loaderd.storage.traffic import Traffic

FETCHED_BYTES = 32 * 2**20  # of whole stripes in one call, which are in memory until they have been written


@dataclass
class _Miss:
    """The parts of one stripe that a call wants, and the cache lacks."""

    file: CachedFile
    stripe: int
    is_unfinished: bool  # its entry has its room already
    parts: list[tuple[int, memoryview]] = field(default_factory=list)  # each with its start within the stripe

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
        self.base.check_allowed(path)
        if (stat := self.base.stat(path)) is None:
            raise no_such_file(path)
        return CachedFile(self, path, stat)

    def read_starts(self, paths: Sequence[str], buffers: Sequence[Buffers]) -> Sequence[int]:
        """A file of one stripe that the cache holds takes only the three system calls that a local one does."""
        for path in paths if is_confined() and not self.is_remote else ():  # a bucket's `stat` checks that itself
            self.base.check_allowed(path)
        stem, read = self.cache.stem, self.cache.read
        counts, others, reads = [], [], []
        for path, stat, own in zip(paths, self.base.stat_all(paths), buffers, strict=True):
            if stat is None:
                raise no_such_file(path)
            if (count := stat[0]) > STRIPE_BYTES or read(stem(path, stat) + "0", 0, own) != count:
                others.append(file := CachedFile(self, path, stat))
                count = 0
                for buffer in first_bytes(own, stat.size):
                    reads.append((file, count, buffer))
                    count += len(buffer)
            counts.append(count)
        self._traffic.cache_hits += len(counts) - len(others)
        self._traffic.cache_bytes += sum(counts) - sum(len(buffer) for _, _, buffer in reads)
        try:
            self.read_all(reads)
        finally:
            for file in others:
                file.close()
        return counts

    def read_all(self, reads: Sequence[Read]) -> None:
        misses: dict[tuple[CachedFile, int], _Miss] = {}
        for file, offset, out in cast("Sequence[tuple[CachedFile, int, memoryview]]", reads):
            if len(out) and offset + len(out) > file.stat.size:
                raise EOFError(f"the file is truncated: it ends at byte {file.stat.size:,}, before its data does")
            for stripe, start, length in stripes_of(offset, len(out)):
                part, out = out[:length], out[length:]
                if (miss := misses.get((file, stripe))) is None:
                    count = self.cache.read(f"{stem}{stripe}", start, (part,)) if (stem := file.stem) else ABSENT
                    if count == length:
                        self._traffic.cache_hits += 1
                        self._traffic.cache_bytes += length
                        continue
                    miss = misses[file, stripe] = _Miss(file, stripe, is_unfinished=count != ABSENT)
                miss.parts.append((start, part))
        if misses:
            for some in batches(misses.values(), max(1, FETCHED_BYTES // max(miss.size for miss in misses.values()))):
                self._fetch(some)

    def is_folder(self, path: str) -> bool:
        return self.base.is_folder(path)

    def exists(self, path: str) -> bool:
        return self.base.exists(path)

    def resolve(self, path: str) -> str:
        return self.base.resolve(path)

    def check_allowed(self, path: str) -> None:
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
