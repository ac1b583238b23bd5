"""The decoded cache: arrays that cost CPU to decode, kept as plain bytes in one sparse memfd that workers share.

    │ marks │ value, in C order │ marks │ value │ ... │ pooled limit │      at the places that the index has chosen

A value is decoded a unit at a time. Its mark is written last, by the worker that holds the unit's lock, and names the
very file that the unit came from. Nothing is ever evicted or overwritten, so readers need no lock. The workers may
be those of several ranks.
"""

import itertools
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import mul

import numpy as np

from loaderd.arrays.layout import Layout, Region
from loaderd.errors import ShortageError
from loaderd.index.decoded_cache_layout import marks_bytes, unit_counts, unit_shape
from loaderd.storage.concurrent_calls import batches
from loaderd.storage.file import Stat
from loaderd.system import memfd
from loaderd.system.limits import available_memory
from loaderd.system.locks import BRIEF_POLLS, LockWaiter, try_lock, unlock
from loaderd.system.mapping import allocate_pages, map_file
from loaderd.system.pooled_limit import TRAILER_BYTES, pooled_bytes
from loaderd.system.shortage import naming_shortages

SPARE_BYTES = 512 * 2**20  # the cache stops growing when no more than this is available
REVIEW_BYTES = 16 * 2**20  # are written between two looks at the available memory
EMPTY = 0
FOLDER_MARK = 1  # for a value that lies in many files, which has a cache of its own once any of them changes

Unit = tuple[int, ...]
# Given one region, or several of whole rows to join. It returns None if the result must not be kept.
Decode = Callable[..., np.ndarray | None]


def mark_of(stat: Stat) -> int:
    """Condense a file's identity into one number, which is never EMPTY."""
    return hash(stat) or 1


class DecodedCache:
    """One worker's mapping of the decoded cache.

    It stops growing at `limit` bytes, at what its ranks have brought to it if that is less, or when memory runs low.
    """

    def __init__(self, borrowed_fd: int, limit: int) -> None:
        mapped = map_file(borrowed_fd, writable=True, is_sparse=True)
        self.memory, self._trailer = mapped[:-TRAILER_BYTES], mapped[-TRAILER_BYTES:].data
        self.fd, self.limit = os.dup(borrowed_fd), limit
        self.locks = LockWaiter(self.fd, BRIEF_POLLS)
        self.lacks_memory = False
        self._full_at = -1.0  # the limit that it has run into
        self._unreviewed = REVIEW_BYTES
        weakref.finalize(self, os.close, self.fd)

    @property
    def is_full(self) -> bool:
        """Whether room has been refused. Only a rank that joins later can change that."""
        return self.lacks_memory or (self._full_at >= 0 and self._full_at >= self._present_limit)

    def missing_share(self, data_bytes: int) -> float:
        """Return the share of so much data that will never be cached. It is 0 until the cache is full."""
        return max(0.0, 1 - self._used_bytes / data_bytes) if self.is_full else 0.0

    @property
    def _present_limit(self) -> float:
        return min(self.limit, pooled_bytes(self._trailer))

    @property
    def _used_bytes(self) -> int:
        return memfd.allocated_bytes(os.fstat(self.fd))

    def marks_at(self, place: int, size: int) -> np.ndarray | bytes:
        """Return the marks at a value's place.

        A full cache uses `pread`: a look through the map allocates a page, which it cannot spare for each absent value.
        """
        if self.is_full and size <= mmap.PAGESIZE:
            return os.pread(self.fd, size, place)
        return self.memory[place : place + size]

    def make_room(self, size: int) -> bool:
        """Return whether `size` more bytes may be written. After one refusal the cache counts as full."""
        self._unreviewed += size
        if self._unreviewed >= REVIEW_BYTES and not self.is_full:
            self._unreviewed, self.lacks_memory = 0, available_memory() - size < SPARE_BYTES
        if not self.is_full and self._used_bytes + size > (limit := self._present_limit):
            self._full_at = limit
        return not self.is_full


class CachedValue:
    """One value's entry in the cache: its array, and a mark for each unit of it.

    `mark` is that of the file as it is now. Units that came from another file count as absent.
    """

    def __init__(self, cache: DecodedCache, place: int, layout: Layout, mark: int) -> None:
        self._cache, self._place, self.mark, self.memory = cache, place, mark, cache.memory
        self.unit, self.offset = unit_shape(layout), place + marks_bytes(layout)
        marks = cache.marks_at(place, marks_bytes(layout))
        self._marks = np.ndarray(unit_counts(layout), np.int64, marks)
        self._has_live_marks = not isinstance(marks, bytes)
        self._array = np.ndarray(layout.shape, layout.dtype, cache.memory, self.offset)

    @property
    def is_filled(self) -> bool:
        return bool(self._marks.all())

    def _units_of(self, region: Region) -> tuple[slice, ...]:
        return tuple(slice(p.start // n, (p.stop - 1) // n + 1) for p, n in zip(region, self.unit, strict=True))

    def holds(self, region: Region) -> bool:
        return bool((self._marks[self._units_of(region)] == self.mark).all())

    def holds_rows(self, firsts: np.ndarray, count: int) -> np.ndarray:
        """Return a mask of which runs of `count` whole rows, starting at `firsts`, are cached."""
        holds = np.ones(len(firsts), bool)
        for row in {*range(0, count, self.unit[0]), count - 1}:
            holds &= (self._marks[(firsts + row) // self.unit[0]] == self.mark).reshape(len(firsts), -1).all(axis=1)
        return holds

    def view(self, region: Region) -> np.ndarray:
        view = self._array[region]
        view.flags.writeable = False
        return view

    def fill(self, regions: Iterable[Region], decode: Decode, joined_bytes: int = 0) -> None:
        """Decode and store the absent units that these regions touch, as far as there is room.

        Units of whole rows are decoded up to `joined_bytes` in one call. Those that other workers are decoding come
        last, and by then are mostly done. A stopped worker's stay absent.
        """
        if self._has_live_marks and not self._cache.is_full:
            unit_bytes, has_whole_rows = (
                math.prod(self.unit) * self._array.itemsize,
                self.unit[1:] == self._array.shape[1:],
            )
            with suppress(ShortageError), naming_shortages("nothing is cached"):  # the caller then decodes for itself
                self._fill(regions, decode, max(1, joined_bytes // unit_bytes) if has_whole_rows else 1)

    def _fill(self, regions: Iterable[Region], decode: Decode, at_once: int) -> None:
        spans = ((range(part.start, part.stop) for part in self._units_of(region)) for region in regions)
        touched = sorted({unit for span in spans for unit in itertools.product(*span)})
        busy: list[Unit] = []
        for units in batches((unit for unit in touched if self._marks[unit] == EMPTY), at_once):
            held: list[Unit] = []
            try:
                for unit in units:
                    (held if try_lock(self._cache.fd, self._lock_of(unit)) else busy).append(unit)
                self._decode(held, decode)
            finally:
                for unit in held:
                    unlock(self._cache.fd, self._lock_of(unit))
        for unit in busy:
            if self._cache.locks.acquire(self._lock_of(unit)):
                try:
                    self._decode([unit], decode)
                finally:
                    unlock(self._cache.fd, self._lock_of(unit))

    def _lock_of(self, unit: Unit) -> int:
        return self._place + sum(map(mul, unit, self._marks.strides))

    def _region_of(self, unit: Unit) -> Region:
        axes = zip(unit, self.unit, self._array.shape, strict=True)
        return tuple(slice(n * size, min(n * size + size, end), 1) for n, size, end in axes)

    def _decode(self, units: list[Unit], decode: Decode) -> None:
        """Decode and store units whose locks are held."""
        regions = {unit: self._region_of(unit) for unit in units if self._marks[unit] == EMPTY}
        targets = [self._array[region] for region in regions.values()]
        if not targets or not self._cache.make_room(targets[0].nbytes):
            return
        decoded, shape = decode(*regions.values()), (sum(map(len, targets)), *targets[0].shape[1:])
        if decoded is None or (decoded.dtype, decoded.shape) != (self._array.dtype, shape):
            return
        for unit, target in zip(regions, targets, strict=True):
            if target is targets[0] or self._cache.make_room(target.nbytes):
                self._store(unit, target, decoded[: len(target)])
            decoded = decoded[len(target) :]

    def _store(self, unit: Unit, target: np.ndarray, decoded: np.ndarray) -> None:
        try:
            if target.flags.c_contiguous:
                allocate_pages(target)
            target[...] = decoded  # `pwrite` would hold the whole file's lock, so workers would take turns
            # A system call, so that no processor sees the mark before the bytes.
            os.pwrite(self._cache.fd, np.int64(self.mark).tobytes(), self._lock_of(unit))
        except OSError:  # memory has run out
            self._cache.lacks_memory = True
