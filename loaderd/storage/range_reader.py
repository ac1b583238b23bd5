"""Choose how each of a field's byte ranges travels: through the page cache, past it, or on a thread."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np

from loaderd.index.model import FileTable, layout_from_text
from loaderd.read.residency import Evictor, Residency, is_passing
from loaderd.storage.latency import Latency
from loaderd.storage.open_files import DESCRIPTOR_LIMIT, Copy, Stamp
from loaderd.storage.prefetch import FAILURES, SAMPLE_BYTES_LIMIT, Arrival, Prefetch, Prefetcher
from loaderd.storage.threads import Identify

SECTOR_BYTES = (512, 4096)  # O_DIRECT reads whole sectors, and only a refusal tells their size
COPIES_LIMIT, COPIES_BYTES = 512, 64 * 2**20  # for one batch


class Routes:
    def __init__(self, table: FileTable, residency: Residency | None, fetcher: Prefetcher | None) -> None:
        """Without the last two, the reader does everything itself, through the page cache."""
        self._table, self._fetcher = table, fetcher
        self._sectors = list(SECTOR_BYTES)  # none once the file system has refused them all
        self._accepted: set[int] = set()  # the alignments with which a read has worked
        self.passing_share = partial(_passing_share, table, residency)
        self.evictor = Evictor(self.passing_share)
        self.identify: Identify = lru_cache(DESCRIPTOR_LIMIT)(partial(_identify, table))
        self.latency, self.is_in_worker = Latency(), fetcher is not None

    def passing(self, files: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """A mask of those that should stay out of the page cache."""
        return np.asarray(is_passing(files, offsets, self.passing_share()))

    def start(
        self, unasked: np.ndarray, files: np.ndarray, offsets: np.ndarray, size: int, *, may_bypass: bool
    ) -> list[Prefetch]:
        """Fetch the `unasked` samples that the worker should not read itself, and clear them in that mask."""
        if self._fetcher is None or not 0 < size <= SAMPLE_BYTES_LIMIT:
            return []
        own_rows = self.latency.own_rows(self.identify(int(file))[0] for file in files[unasked])
        share = self.passing_share() if may_bypass else 0
        if own_rows >= len(files) and not share:
            return []
        passing, is_own = is_passing(files, offsets, share), unasked.cumsum() <= own_rows
        fetches = [
            *self._threaded(unasked & ~is_own & ~passing, files, offsets, size, stays_cached=True),
            *self._threaded(unasked & ~is_own & passing, files, offsets, size, stays_cached=False),
            *self._direct(unasked & is_own & passing, files, offsets, size),
        ]
        for fetch in fetches:
            unasked[fetch.chosen] = False
        return fetches

    def start_passing(self, mask: np.ndarray, files: np.ndarray, offsets: np.ndarray, size: int) -> list[Prefetch]:
        """For samples that are needed at once, and are not to be cached."""
        direct = [] if self.latency.is_high else self._direct(mask, files, offsets, size)
        return direct or self._threaded(mask, files, offsets, size, stays_cached=False)

    def start_copies(self, files: Sequence[int], is_needed: Callable[[int], bool]) -> dict[int, Future[Copy]]:
        """On a slow file system, threads fetch whole small files; or only the status of one that is not needed."""
        if self._fetcher is None:
            return {}
        copies, room = {}, COPIES_BYTES
        with suppress(RuntimeError):  # no thread can be started, so the worker reads the others itself
            for file in files[self.latency.own_rows(self.identify(file)[0] for file in files) :][:COPIES_LIMIT]:
                (path, stamp), with_content = self.identify(file), is_needed(file)
                size = stamp[0] if stamp else layout_from_text(self._table.example).nbytes
                if (room := room - size * with_content) >= 0:
                    copies[file] = self._fetcher.engines.start_copy(path, with_content=with_content)
        return copies

    def leftovers(
        self, missing: np.ndarray, fetches: list[Prefetch], accept: Callable[[Arrival], bool]
    ) -> Iterator[np.ndarray]:
        """Masks of the samples that the reader must read itself: those never fetched, then those that failed."""
        for fetch in fetches:
            missing[fetch.chosen] = False
        if missing.any():
            yield missing  # while the fetches go on
        for fetch in fetches:
            if not self._finish(fetch, accept):
                yield np.isin(np.arange(len(missing)), fetch.chosen)

    def _finish(self, fetch: Prefetch, accept: Callable[[Arrival], bool]) -> bool:
        try:
            is_whole = all(map(accept, fetch.arrivals()))
        except FAILURES as error:
            if fetch.alignment in self._sectors and self._is_refusal(error, fetch.alignment):
                self._sectors.remove(fetch.alignment)
            return False
        self._accepted.add(fetch.alignment)
        return is_whole

    def _is_refusal(self, error: Exception, sector: int) -> bool:
        """Sandboxes refuse with any code, but from the start. A later error is the disk's, and may pass."""
        if not isinstance(error, OSError) or error.errno == errno.ENODATA:
            return False
        return error.errno == errno.EINVAL or sector not in self._accepted

    def _direct(self, mask: np.ndarray, files: np.ndarray, offsets: np.ndarray, size: int) -> list[Prefetch]:
        if not (self._fetcher and self._sectors and mask.any()):
            return []
        start = partial(self._fetcher.engines.start_direct, self.identify, self.evictor)
        return [self._fetcher.fetch(start, np.flatnonzero(mask), files, offsets, size, self._sectors[0])]

    def _threaded(
        self, mask: np.ndarray, files: np.ndarray, offsets: np.ndarray, size: int, *, stays_cached: bool
    ) -> list[Prefetch]:
        if not (self._fetcher and mask.any()):
            return []
        start = partial(self._fetcher.engines.start_threaded, self.identify, None if stays_cached else self.evictor)
        return [self._fetcher.fetch(start, np.flatnonzero(mask), files, offsets, size)]


def _passing_share(table: FileTable, residency: Residency | None) -> float:
    return 1 - residency.share(table) if residency else 0.0


def _identify(table: FileTable, file: int) -> tuple[str, Stamp]:
    return table.files[file], tuple(table.stamps[file].tolist()) if len(table.stamps) else ()
