"""An open file whose bytes come from the disk cache, or else from its source."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from loaderd.errors import DataError
from loaderd.storage.cache.entries import STRIPE_BYTES, stripe_size
from loaderd.storage.file import DECLARE_AGAIN, File, Stat, first_bytes
from loaderd.storage.open_files import KEPT_LOAD, is_crowded
from loaderd.storage.store import Buffers, no_such_file

if TYPE_CHECKING:
    from loaderd.storage.cache.store import CachingStore

PLACEHOLDER_TIMES_NS = 20 * 365 * 86_400 * 10**9  # reproducible images date every file to 1970 or 1980
# Writes through a memory map leave a file's times as they are until Linux has written it out, which it does after 30 s.
QUIET_NS = 60 * 10**9


class CachedFile(File):
    """One version of a file. Its source is opened only for a miss.

    Once the file is seen to have changed, if only by a chmod, every read goes to the source.
    """

    def __init__(self, store: CachingStore, path: str, stat: Stat) -> None:
        self._store, self.path, self.stat = store, path, stat
        self.stem: str | None = store.cache.stem(path, stat)
        self._kept: dict[str, File] = {}  # the source; a dict, so that threads can agree on one
        self._is_random = False

    @property
    def is_local(self) -> bool:
        return self.path.startswith("/")

    @property
    def is_cacheable(self) -> bool:
        """Whether any other content would have another Stat. Ask before reading, and call `current_stat` after."""
        ctime_ns = self.stat.ctime_ns
        is_dated = ctime_ns > PLACEHOLDER_TIMES_NS or ctime_ns % 10**9 != 0
        is_quiet = not self.is_local or abs(time.time_ns() - self.stat.mtime_ns) > QUIET_NS
        return self.stem is not None and is_dated and is_quiet and self.stat.is_settled

    def readv(self, offset: int, buffers: Buffers) -> int:
        count, reads = 0, []
        for buffer in first_bytes(buffers, max(0, self.stat.size - offset)):
            reads.append((self, offset + count, buffer))
            count += len(buffer)
        self._store.read_all(reads)
        return count

    def current_stat(self) -> Stat:
        source = self._kept.get(self.path)
        if (now := source.current_stat() if source else self._store.base.stat(self.path)) is None:
            raise no_such_file(self.path)
        if now[:3] != self.stat[:3]:
            self.stem = None
        return now

    def prefetch(self, offset: int, size: int) -> None:
        self._prefetch(offset, size, is_block=False)

    def prefetch_block(self, offset: int, size: int) -> None:
        self._prefetch(offset, size, is_block=True)

    def expect_random_reads(self) -> None:
        self._is_random = True

    def close(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()

    @contextmanager
    def source(self) -> Iterator[File]:
        """Hold the source open for a block. It stays open afterwards, unless descriptors are scarce."""
        with ExitStack() as on_exit:
            if (source := self._kept.get(self.path)) is None:
                self._check_same(source := on_exit.enter_context(self._store.base.open(self.path)))
                if self._is_random:
                    source.expect_random_reads()
                if not is_crowded(source, KEPT_LOAD) and self._kept.setdefault(self.path, source) is source:
                    on_exit.pop_all()
            yield source

    def _check_same(self, source: File) -> None:
        """Raise DataError if the source is not the file that earlier hits have come from, and nobody knows yet."""
        if self.stem is not None and source.stat[:3] != self.stat[:3]:
            if source.stat.serial != self.stat.serial or not source.stat.may_be(self.stat):
                raise DataError(self.path, "the file has changed since it was opened", DECLARE_AGAIN)
            self.stem = None

    def _prefetch(self, offset: int, size: int, *, is_block: bool) -> None:
        cache, stem = self._store.cache, self.stem
        for stripe, start, length in stripes_of(offset, min(size, self.stat.size - offset)):
            if stem and cache.prefetch(f"{stem}{stripe}", start, length):
                continue
            with suppress(DataError), self.source() as source:  # reading will report it
                if self.is_cacheable and cache.has_room():
                    source.prefetch(stripe * STRIPE_BYTES, stripe_size(self.stat.size, stripe))
                else:
                    (source.prefetch_block if is_block else source.prefetch)(stripe * STRIPE_BYTES + start, length)


def stripes_of(offset: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range where stripes end. Yields each stripe's number, and the start and length within it."""
    stripe, start = divmod(offset, STRIPE_BYTES)
    while size > 0:
        yield stripe, start, (length := min(size, STRIPE_BYTES - start))
        stripe, start, size = stripe + 1, 0, size - length
