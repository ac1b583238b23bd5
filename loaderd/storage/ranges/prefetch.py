"""Read ahead into private buffers while the worker fills earlier batches, in pieces so that memory stays bounded."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from loaderd.errors import DataError, ShortageError
from loaderd.storage.byte_runs import run_begins, run_slices
from loaderd.system.mapping import address_of

READ_BYTES = 2**20  # neighbours share a read of up to this size
PIECE_BYTES = 4 * 2**20
SAMPLE_BYTES_LIMIT = 16 * 2**20  # the kernel reads a larger one ahead well enough
AHEAD_BYTES = 20 * 2**20  # in buffers at a time, for each worker
# What ends a quick route. The last comes when no thread can be started.
FAILURES = (DataError, ShortageError, OSError, EOFError, MemoryError, RuntimeError)
_PAGE_BYTES = 4096


class Reads(NamedTuple):
    """Byte ranges, sorted by file, and their places in a buffer."""

    files: np.ndarray
    offsets: np.ndarray
    places: np.ndarray
    sizes: np.ndarray
    needed: np.ndarray  # of each size; the rest is for alignment, and may lie past the file's end

    def select(self, chosen: slice) -> Reads:
        return Reads(*(array[chosen] for array in self))


class Engine(Protocol):
    """A way to have many reads under way at once, such as a pool of threads."""

    def drain(self) -> None:
        """Wait for the reads that are under way."""


Wait = Callable[[], None]  # returns once the reads are done, or raises why they failed
Start = Callable[[Reads, np.ndarray], Wait]  # begins the reads into that buffer
_Engine = TypeVar("_Engine", bound=Engine)


class Arrival(NamedTuple):
    """Samples that have arrived in a buffer."""

    memory: np.ndarray
    starts: np.ndarray  # of each sample in the memory
    chosen: np.ndarray  # which samples these are


class _Piece(NamedTuple):
    """The reads that share one buffer, and the samples that they bring."""

    reads: Reads
    starts: np.ndarray
    chosen: np.ndarray

    @property
    def size(self) -> int:
        return int(self.reads.places[-1] + self.reads.sizes[-1])


class Prefetcher:
    """Starts a worker's queued reads in order, within a memory limit. A Prefetch that is dropped frees its buffers."""

    def __init__(self) -> None:
        self._engines: dict[type[Engine], Any] = {}
        self._prefetches: weakref.WeakKeyDictionary[Prefetch, None] = weakref.WeakKeyDictionary()

    def engine(self, kind: type[_Engine]) -> _Engine:
        """Return the worker's one engine of this kind, which is made when it is first needed."""
        engine: _Engine = self._engines.get(kind) or self._engines.setdefault(kind, kind())
        return engine

    def drain(self) -> None:
        for engine in self._engines.values():
            engine.drain()

    def start(
        self, start: Start, chosen: np.ndarray, files: np.ndarray, offsets: np.ndarray, size: int, alignment: int = 1
    ) -> Prefetch:
        """Queue the reading of `size` bytes at each of `offsets[chosen]`. `start` begins a piece of them."""
        prefetch = Prefetch(self, start, chosen, size, alignment, _pieces(chosen, files, offsets, size, alignment))
        self._prefetches[prefetch] = None
        self.top_up()
        return prefetch

    def top_up(self, first: Prefetch | None = None) -> None:
        """Start as many pieces as there is room for, beginning with those of `first`."""
        prefetches = list(self._prefetches)
        room = AHEAD_BYTES - sum(prefetch.buffered_bytes for prefetch in prefetches)
        if first:  # somebody waits for it, and must not wait for those ahead of it
            first.start_pieces(max(room, 2 * PIECE_BYTES - first.buffered_bytes))
            room = AHEAD_BYTES - sum(prefetch.buffered_bytes for prefetch in prefetches)
        for prefetch in prefetches:
            room -= prefetch.start_pieces(room)


class Prefetch:
    """The reads for some samples of one batch, which are queued or under way."""

    def __init__(
        self,
        prefetcher: Prefetcher,
        start: Start,
        chosen: np.ndarray,
        size: int,
        alignment: int,
        pieces: Iterator[_Piece],
    ) -> None:
        self.chosen, self.size, self.alignment, self.buffered_bytes = chosen, size, alignment, 0
        self._prefetcher, self._start, self._unstarted = prefetcher, start, deque(pieces)
        self._started: deque[tuple[Wait, Arrival]] = deque()
        self._failure: Exception | None = None

    def arrivals(self) -> Iterator[Arrival]:
        """Wait for each piece in turn, and yield it. Raises one of FAILURES, and can be iterated only once."""
        try:
            while self._started or self._unstarted:
                if self._unstarted:
                    self._prefetcher.top_up(self)
                if self._failure:
                    break
                wait, arrival = self._started.popleft()
                wait()
                yield arrival
                self.buffered_bytes -= len(arrival.memory)
            if self._failure:
                raise self._failure
        finally:
            self._give_up(None)
        self._prefetcher.top_up()

    def start_pieces(self, room: int) -> int:
        """Start pieces until `room` bytes are used up, and return the bytes that they take."""
        taken = 0
        while self._unstarted and taken < room:
            piece = self._unstarted[0]  # it stays there until it has started, so that no exception can lose it
            try:
                spare = np.empty(piece.size + _PAGE_BYTES, np.uint8)
                memory = spare[-address_of(spare) % _PAGE_BYTES :][: piece.size]
                self._started.append((self._start(piece.reads, memory), Arrival(memory, piece.starts, piece.chosen)))
            except FAILURES as error:
                self._give_up(error.with_traceback(None))
                return 0
            self._unstarted.popleft()
            self.buffered_bytes += len(memory)
            taken += len(memory)
        return taken

    def _give_up(self, failure: Exception | None) -> None:
        self._failure, self.buffered_bytes = failure, 0
        self._started.clear()
        self._unstarted.clear()


def _pieces(chosen: np.ndarray, files: np.ndarray, offsets: np.ndarray, size: int, alignment: int) -> Iterator[_Piece]:
    """Sort the ranges, merge neighbours, align them, and cut the result into pieces."""
    chosen = chosen[np.lexsort((offsets[chosen], files[chosen]))]
    files, offsets = files[chosen], offsets[chosen].astype(np.int64)
    is_near = (files[1:] == files[:-1]) & (offsets[1:] < offsets[:-1] + size + alignment)
    begins = run_begins(is_near & (offsets[1:] // READ_BYTES == offsets[:-1] // READ_BYTES))
    bounds = np.append(begins, len(chosen))
    firsts = offsets[begins] // alignment * alignment
    needed = offsets[bounds[1:] - 1] + size - firsts
    sizes = -(-needed // alignment) * alignment
    places = np.cumsum(sizes) - sizes
    starts = offsets + np.repeat(places - firsts, np.diff(bounds))
    for own in run_slices(places[1:] // PIECE_BYTES == places[:-1] // PIECE_BYTES):
        base, samples = places[own.start], slice(bounds[own.start], bounds[own.stop])
        reads = Reads(files[begins[own]], firsts[own], places[own] - base, sizes[own], needed[own])
        yield _Piece(reads, starts[samples] - base, chosen[samples])
