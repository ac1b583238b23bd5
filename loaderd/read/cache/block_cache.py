"""Blocks of one size in memory that a job's workers share. The least recently used one gives up its place.

    │ table │ a block │ a block │ ...

The table is changed under its lock. A worker loads a block under that place's own lock, and sets `is_ready` last.
Readers hold no lock while they copy: a place that has since been given away shows in its `version`.
"""

import os
import weakref
from collections.abc import Callable

import numpy as np

from loaderd.index.model import NONE
from loaderd.system.locks import locked, try_lock, unlock

EPOCHS_TOLD_APART, BLOCKS_LIMIT = 2**16, 2**46
_ENTRY = np.dtype([("block", "i8"), ("used", "i8"), ("version", "i8"), ("is_ready", "i8")])

# Writes these blocks to these offsets of the memory, and says whether it could.
LoadBlocks = Callable[[np.ndarray, np.ndarray, np.ndarray], bool]
# Copies out these of the caller's items, whose blocks lie at these offsets of the memory.
CopyOut = Callable[[slice, np.ndarray, np.ndarray], None]
ReadBlocks = Callable[[np.ndarray, LoadBlocks, CopyOut], bool]  # `BlockCache.read`, for one epoch


def place_bytes(block_bytes: int) -> int:
    """Return the memory that each of a cache's places takes."""
    return _ENTRY.itemsize * (1 + -(-block_bytes // _ENTRY.itemsize))


class BlockCache:
    """One worker's view of the cache that lies in `memory` from `start` on, with so many `places`."""

    def __init__(self, borrowed_fd: int, memory: np.ndarray, start: int, places: int, block_bytes: int) -> None:
        self.places, self._block_bytes = places, block_bytes
        self._fd, self._lock = os.dup(borrowed_fd), start  # the locks of its places follow that of the table
        self._table = np.ndarray(places, _ENTRY, memory, start)
        self._memory = memory[start + self._table.nbytes :][: places * block_bytes]
        weakref.finalize(self, os.close, self._fd)

    def count_lacking(self, epoch: int, blocks: np.ndarray) -> int:
        return len(np.setdiff1d(_tagged(epoch, blocks), self._table["block"]))

    def read(self, epoch: int, usable: int, blocks: np.ndarray, load: LoadBlocks, copy: CopyOut) -> bool:
        """Copy out items, given each one's block. Blocks are loaded into the first `usable` places as needed.

        Returns False if that failed, and what was copied is then undefined.
        """
        return self._read(_tagged(epoch, blocks), slice(0, len(blocks)), usable, load, copy)

    def _read(self, tagged: np.ndarray, some: slice, usable: int, load: LoadBlocks, copy: CopyOut) -> bool:
        blocks, block_of = np.unique(tagged[some], return_inverse=True)
        if len(blocks) > usable:
            halves = slice(some.start, middle := (some.start + some.stop) // 2), slice(middle, some.stop)
            return all(self._read(tagged, half, usable, load, copy) for half in halves)
        if (found := self._gather_blocks(blocks, usable, load)) is None:
            return False
        places, versions = found
        copy(some, self._memory, places[block_of] * self._block_bytes)
        with locked(self._fd, self._lock):
            entries = self._table[places]
        return bool(((entries["version"] == versions) & (entries["is_ready"] == 1)).all())

    def _gather_blocks(self, blocks: np.ndarray, usable: int, load: LoadBlocks) -> tuple[np.ndarray, np.ndarray] | None:
        """Load these blocks, or wait for the workers that are loading them. Returns their places and versions."""
        try:
            with locked(self._fd, self._lock):
                places, claimed = self._claim(blocks, usable)
                versions = self._table["version"][places]
            if (places == NONE).any() or not self._load(blocks[claimed], places[claimed], load):
                return None
        finally:
            unlock(self._fd, self._lock + 1, len(self._table))
        for place in places[self._table["is_ready"][places] == 0].tolist():
            with locked(self._fd, self._lock + 1 + place):
                pass
        with locked(self._fd, self._lock):
            return (places, versions) if self._table["is_ready"][places].all() else None

    def _claim(self, blocks: np.ndarray, usable: int) -> tuple[np.ndarray, list[int]]:
        """Give each block a place. Also returns which blocks this worker must load, with their places locked."""
        table, now = self._table, self._table["used"].max() + 1
        holders = np.flatnonzero(np.isin(table["block"], blocks, kind="sort"))
        places = np.full(len(blocks), NONE)
        places[blocks.searchsorted(table["block"][holders])] = holders
        table["used"][holders] = now
        wanted = np.flatnonzero((places == NONE) | (table["is_ready"][places] == 0)).tolist()
        oldest = table["used"][:usable].argsort(kind="stable") if wanted else places[:0]
        spare = (place for place in oldest[table["used"][oldest] < now].tolist() if self._try_lock(place))
        claimed = []
        for at in wanted:
            if places[at] == NONE:
                if (place := next(spare, None)) is None:
                    break
                # In this order, since the worker may be killed between any two.
                table["is_ready"][place] = 0
                table["version"][place] += 1
                table["block"][place], table["used"][place], places[at] = blocks[at], now, place
            elif not self._try_lock(int(places[at])):  # else whoever began it has died or failed
                continue
            claimed.append(at)
        return places, claimed

    def _load(self, blocks: np.ndarray, places: np.ndarray, load: LoadBlocks) -> bool:
        if not len(blocks):
            return True
        if not load((blocks - 1) % BLOCKS_LIMIT, self._memory, places * self._block_bytes):
            return False
        with locked(self._fd, self._lock):
            self._table["is_ready"][places] = 1
        return True

    def _try_lock(self, place: int) -> bool:
        return try_lock(self._fd, self._lock + 1 + place)


def _tagged(epoch: int, blocks: np.ndarray) -> np.ndarray:
    """Number the blocks for the table: from 1, because a new table is all zeros.

    Each epoch has its own numbers, so that it reads the files again and notices a change.
    """
    return np.asarray(1 + epoch % EPOCHS_TOLD_APART * BLOCKS_LIMIT + blocks)
