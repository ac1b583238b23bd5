"""Read the byte ranges of a whole batch into their places, and start on those of later batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from loaderd.errors import DataError
from loaderd.storage.byte_runs import by_value, copy_runs, run_begins
from loaderd.storage.file import File
from loaderd.storage.ranges.cache_probe import CacheHitProbe
from loaderd.storage.ranges.file_list import FileList
from loaderd.storage.ranges.latency_probe import LatencyProbe
from loaderd.storage.ranges.prefetch import FAILURES, SAMPLE_BYTES_LIMIT, Arrival, Prefetch, Prefetcher
from loaderd.storage.ranges.read_threads import AfterReading, ReadThreads, Snapshot

SNAPSHOTS_LIMIT, SNAPSHOTS_BYTES = 512, 64 * 2**20  # for one batch


class ByteRanges(NamedTuple):
    """One range for each sample, all of one size."""

    files: np.ndarray  # their numbers
    offsets: np.ndarray
    size: int
    header: bytes = b""  # for files that are read whole: what each must begin with. Just `size` bytes follow it

    @property
    def stored_size(self) -> int:
        return len(self.header) + self.size

    def select(self, chosen: np.ndarray) -> ByteRanges:
        return ByteRanges(self.files[chosen], self.offsets[chosen], self.size, self.header)


class Pieces(NamedTuple):
    """One range for each sample, each of its own size."""

    files: np.ndarray  # their numbers
    offsets: np.ndarray
    sizes: np.ndarray

    @staticmethod
    def of(files: np.ndarray, offsets: np.ndarray, size: int) -> Pieces:
        return Pieces(files, offsets, np.full(len(files), size))

    def select(self, chosen: np.ndarray | slice) -> Pieces:
        return Pieces(self.files[chosen], self.offsets[chosen], self.sizes[chosen])


class RangeReader:
    """Reads one field's byte ranges. It is given a whole batch at a time, so that it can merge and overlap the reads.

    The worker makes the calls itself for as long as they are quick, and leaves them to threads once they wait.
    That works on any store. A store's own subclass may add quicker ways, and a cache that some reads bypass.
    """

    def __init__(
        self, files: FileList, prefetcher: Prefetcher | None, resident_share: Callable[[], float], *, holds_many: bool
    ) -> None:
        """Make a reader of `files`. Without a `prefetcher`, as in the trainer, it starts no thread and maps no file.

        `resident_share` tells how much of the field fits in memory. `holds_many` says that a file holds many samples.
        """
        self.files, self.latency = files, LatencyProbe()
        self._prefetcher, self._cache_hits, self._is_in_blocks = prefetcher, CacheHitProbe(), False

    def prefetch(self, ranges: ByteRanges, *, in_blocks: bool = False) -> list[Prefetch]:
        """Start bringing in the ranges, and return what `read` needs to get them.

        With `in_blocks`, `prefetch_blocks` has already asked for the blocks that they lie in.
        """
        self._is_in_blocks, started = in_blocks, []
        if self._prefetcher and 0 < ranges.stored_size <= SAMPLE_BYTES_LIMIT:
            started = self._start(ranges, self.latency.own_rows(self.files, ranges.files))
        if not in_blocks:
            files, offsets, *_ = ranges.select(_not_among(started, len(ranges.files))) if started else ranges
            self.hint(files, offsets, ranges.stored_size)
        return started

    def hint(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray | int) -> None:
        """Tell the store which ranges will be read, unless they have proved to be in its cache anyway."""
        self._is_in_blocks = False
        if len(files) > (first := self._cache_hits.trusted_rows):
            with self.latency.watching(len(files) - first, sizes if isinstance(sizes, int) else 0, is_reading=False):
                self._hint(files[first:], offsets[first:], (offsets + sizes)[first:])

    def prefetch_blocks(
        self, files: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, sizes: np.ndarray | int, *, is_buffered: bool
    ) -> None:
        """Tell the store of runs of samples, given the offsets of each run's first and last.

        `is_buffered` says that those which bypass the cache come through the shuffle buffer instead.
        """
        self._is_in_blocks = True
        self._hint(files, firsts, lasts + sizes)

    def read(self, ranges: ByteRanges, out: np.ndarray, places: np.ndarray, started: list[Prefetch]) -> bool:
        """Copy each range to its place among the bytes of `out`. `started` is what `prefetch` returned for them.

        Returns False if anything is amiss, and `out` is then undefined. Reading the samples singly tells the cause.
        """
        header = ranges.header

        def accept(arrival: Arrival) -> bool:
            found, starts = arrival.memory.data, arrival.starts
            if header and any(found[start : start + len(header)].tobytes() != header for start in starts.tolist()):
                return False
            copy_runs(arrival.memory, starts + len(header), out, places[arrival.chosen], ranges.size)
            return True

        with suppress(*FAILURES):
            if not (started := [each for each in started if each.size == ranges.stored_size]):
                return self._read_now(ranges, out, places)
            leftovers = self._leftovers(len(places), started, accept)
            return all(self._read_now(ranges.select(some), out, places[some]) for some in leftovers)
        return False

    def read_pieces(self, pieces: Pieces, out: np.ndarray, places: np.ndarray) -> bool:
        """Like `read`, for ranges of scanned files that `hint` has announced."""
        with suppress(*FAILURES), self._cache_hits.watching(len(places)):
            self._read_pieces(pieces, out, places)
            return True
        return False

    def file_sizes(self, files: np.ndarray) -> np.ndarray | None:
        """Return the sizes of these unscanned files if they are known, and `read_pieces` can then read them whole."""
        return None

    def read_bypassing(self, ranges: ByteRanges, out: np.ndarray, places: np.ndarray) -> bool:
        """Like `read`, for ranges that were not prefetched and are to stay out of the store's cache."""
        return self.read(ranges, out, places, self._start_bypassing(ranges))

    def start_snapshots(
        self, numbers: Sequence[int], is_needed: Callable[[int], bool], usual_size: int
    ) -> dict[int, Future[Snapshot]]:
        """If calls wait, have threads fetch these small files whole; of one that is not needed, only its identity."""
        if self._prefetcher is None:
            return {}
        snapshots, room, threads = {}, SNAPSHOTS_BYTES, self._prefetcher.engine(ReadThreads)
        with suppress(RuntimeError):  # no thread can be started, so the worker reads the others itself
            for number in numbers[self.latency.own_rows(self.files, numbers) :][:SNAPSHOTS_LIMIT]:
                stamp, with_content = self.files.key(number).stamp, is_needed(number)
                if (room := room - (stamp[0] if stamp else usual_size) * with_content) >= 0:
                    snapshots[number] = threads.start_snapshot(
                        self.files, number, self.after_reading, with_content=with_content
                    )
        return snapshots

    def bypass_share(self) -> float:
        """Return the share of the field that is kept out of the store's cache, since it does not fit."""
        return 0.0

    def bypassing(self, files: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return a mask of the places that belong to that share."""
        return np.zeros(len(files), bool)

    def after_reading(self, file: File, number: int, offset: int, size: int) -> None:
        """Drop a range that has just been read from the store's cache, if it belongs to that share."""

    def _start(self, ranges: ByteRanges, own_rows: int) -> list[Prefetch]:
        """Start the ranges that the worker should not read itself. It may read the first `own_rows`."""
        return self._on_threads(ranges, np.arange(own_rows, len(ranges.files)))

    def _start_bypassing(self, ranges: ByteRanges) -> list[Prefetch]:
        return self._on_threads(ranges, np.arange(len(ranges.files)), self.after_reading)

    def _on_threads(self, ranges: ByteRanges, chosen: np.ndarray, after: AfterReading | None = None) -> list[Prefetch]:
        if not (self._prefetcher and len(chosen)):
            return []
        start = partial(self._prefetcher.engine(ReadThreads).start_reads, self.files, after)
        return [self._prefetcher.start(start, chosen, ranges.files, ranges.offsets, ranges.stored_size)]

    def _leftovers(
        self, count: int, started: list[Prefetch], accept: Callable[[Arrival], bool]
    ) -> Iterator[np.ndarray]:
        """Yield masks of the ranges that the worker must read itself: those never started, then those that failed."""
        if (unstarted := _not_among(started, count)).any():
            yield unstarted  # while the others are under way
        for each in started:
            with suppress(*FAILURES):
                if self._finish(each, accept):
                    continue
            yield ~_not_among([each], count)

    def _finish(self, started: Prefetch, accept: Callable[[Arrival], bool]) -> bool:
        return all(map(accept, started.arrivals()))

    def _hint(self, files: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        if not len(self.files.stamps):  # each file comes once, so there is nothing to merge
            for number, end in zip(files.tolist(), ends.tolist(), strict=True):
                with suppress(DataError):  # reading will report it
                    self.files.open_ahead(number).prefetch(0, end)
            return
        order = np.lexsort((starts, files))
        files, starts, ends = files[order], starts[order], ends[order]
        begins = run_begins((files[1:] == files[:-1]) & (starts[1:] <= ends[:-1]))
        sizes = np.maximum.reduceat(ends, begins) - starts[begins]
        merged = list(zip(starts[begins].tolist(), sizes.tolist(), strict=True))
        for number, own in by_value(files[begins]):
            with suppress(DataError):
                file = self.files.get(number)
                for start, size in merged[own]:
                    file.prefetch(start, size)

    def _read_now(self, ranges: ByteRanges, out: np.ndarray, places: np.ndarray) -> bool:
        rows = len(places)
        with self._cache_hits.watching(rows), self.latency.watching(rows, ranges.size, is_reading=True):
            if ranges.header and not len(self.files.stamps):
                return self._read_whole_files(ranges, out.data, places)
            if ranges.header:
                return self._read_whole_members(ranges, out, places)
            self._read_pieces(Pieces.of(ranges.files, ranges.offsets, ranges.size), out, places)
            return True

    def _read_whole_files(self, ranges: ByteRanges, out: memoryview, places: np.ndarray) -> bool:
        """Fetch each file's header and data in one call, which also asks for a spare byte that must not be there."""
        header, spare, size, evicts = bytearray(len(ranges.header)), bytearray(1), ranges.size, self.bypass_share()
        files, whole_size = self.files, ranges.stored_size
        for number, place in zip(ranges.files.tolist(), places.tolist(), strict=True):
            buffers = header, out[place : place + size], spare
            if evicts or number in files.opened_ahead:
                with files.take(number) as file:
                    count = file.readv(0, buffers)
                    if evicts:
                        self.after_reading(file, number, 0, count)
            else:
                count = files.store.read_start(files.paths[number], buffers)
            if count != whole_size or header != ranges.header:
                return False
        return True

    def _read_whole_members(self, ranges: ByteRanges, out: np.ndarray, places: np.ndarray) -> bool:
        """Read files that lie inside scanned ones, as in an archive: first all of their headers, then their data."""
        files, offsets, size, header = ranges
        found = np.empty(len(files) * len(header), np.uint8)
        self._read_pieces(Pieces.of(files, offsets, len(header)), found, np.arange(len(files)) * len(header))
        self._read_pieces(Pieces.of(files, offsets + len(header), size), out, places)
        return found.tobytes() == header * len(files)

    def _read_pieces(self, pieces: Pieces, out: np.ndarray, places: np.ndarray) -> None:
        into, evicts = out.data, self.bypass_share() and not self._is_in_blocks
        for number, reads in self._joined(pieces, places):
            file = self.files.get(number)
            for offset, place, end in reads:
                if file.readv(offset, (into[place:end],)) != end - place:
                    file.read_into(offset, into[place:end])
                if evicts:
                    self.after_reading(file, number, offset, end - place)
            file.check_unchanged(self.files.key(number).stamp)

    @staticmethod
    def _joined(pieces: Pieces, places: np.ndarray) -> list[tuple[int, list[tuple[int, int, int]]]]:
        """List each file's reads as an offset, a place and its end. Neighbours there and in the batch share one."""
        order = pieces.files.argsort(kind="stable")
        files, offsets, sizes, places = (each[order] for each in (*pieces, places))
        ends = places + sizes
        adjacent = (offsets[1:] == (offsets + sizes)[:-1]) & (places[1:] == ends[:-1])
        begins = run_begins(adjacent & (files[1:] == files[:-1]))
        ends = np.append(ends[begins[1:] - 1], ends[-1])
        reads = list(zip(offsets[begins].tolist(), places[begins].tolist(), ends.tolist(), strict=True))
        return [(number, reads[own]) for number, own in by_value(files[begins])]


def _not_among(started: list[Prefetch], count: int) -> np.ndarray:
    mask = np.ones(count, bool)
    for each in started:
        mask[each.chosen] = False
    return mask
