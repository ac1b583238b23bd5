"""The shuffle buffer: the blocks being mixed, for data that neither the page cache nor the decoded cache keeps.

Every batch takes a few rows from hundreds of blocks, whichever worker makes it, so the workers share one memfd:

    │ table │ a block's rows │ a block's rows │ ...          once for each field

The table is changed under its lock. A worker loads a block under that place's own lock, and sets `is_ready` last.
Readers hold no lock while they copy: a place that has since been given away shows in its `version`.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.index.model import NONE, FileTable, Index, layout_from_text
from loaderd.order.epoch import LANES
from loaderd.storage.byte_runs import copy_runs
from loaderd.system.locks import locked, try_lock, unlock
from loaderd.system.mapping import map_file

# A lane's first and last stretches are up to twice as wide as the others, and workers are some batches apart.
SLACK = 1.75
SPARE_PLACES = 16
EPOCHS_TOLD_APART = 2**16
_ENTRY = np.dtype([("block", "i8"), ("used", "i8"), ("version", "i8"), ("is_ready", "i8")])

# Reads these samples into these rows of the array, and says whether it could.
Load = Callable[[np.ndarray, np.ndarray, np.ndarray], bool]


def shuffle_buffer_bytes(index: Index) -> int:
    """Return the most memory that one rank's shuffle buffers can need."""
    return sum(_bytes_for(index, layout, _places_for(index, LANES, 1)) for layout in _sample_layouts(index).values())


def open_shuffle_buffers(index: Index, borrowed_fd: int) -> dict[str, ShuffleBuffer]:
    """Open a buffer for each field that can use one. A smaller memfd than they could use gives them fewer places."""
    memory, layouts = map_file(borrowed_fd, writable=True, is_sparse=True), _sample_layouts(index)
    places, buffers, start = len(memory) // sum(_bytes_for(index, layout, 1) for layout in layouts.values()), {}, 0
    for name, layout in layouts.items() if places else ():
        buffers[name] = ShuffleBuffer(index, layout, borrowed_fd, memory, start, places)
        start += _bytes_for(index, layout, places)
    return buffers


class ShuffleBuffer:
    """One field's shuffle buffer: places that hold a block each, of which the least recently used is reused."""

    def __init__(
        self, index: Index, layout: Layout, borrowed_fd: int, memory: np.ndarray, start: int, places: int
    ) -> None:
        self.layout, self._index, self._length = layout, index, index.summary.block_length
        self._blocks = -(-index.summary.count // self._length)
        self._fd, self._lock = os.dup(borrowed_fd), start  # the locks of its places follow that of the table
        self._table = np.ndarray(places, _ENTRY, memory, start)
        rows_at = start + self._table.nbytes
        self._rows = np.ndarray((places * self._length, *layout.shape), layout.dtype, memory, rows_at)
        self._bytes = memory[rows_at : rows_at + self._rows.nbytes]
        weakref.finalize(self, os.close, self._fd)

    def places_needed(self, step: int, bypass_share: float) -> int:
        """Count the places for a rank that takes every `step`-th position. Returns 0 if the buffer has too few.

        Places beyond that count are never touched.
        """
        needed = _places_for(self._index, LANES // math.gcd(LANES, step), bypass_share)
        return needed if needed <= len(self._table) else 0

    def is_worth_loading(self, epoch: int, indices: np.ndarray, samples_left: int) -> bool:
        """Return whether enough of the epoch is left to justify loading these samples' absent blocks.

        It is not if the next epoch has taken their places while the last batches of this one were waiting.
        """
        if samples_left >= len(self._rows):
            return True
        lacking = np.setdiff1d(self._blocks_of(epoch, indices), self._table["block"])
        return len(lacking) * self._length <= 2 * samples_left

    def read(self, epoch: int, indices: np.ndarray, out: np.ndarray, rows: np.ndarray, usable: int, load: Load) -> bool:
        """Fill `out[rows]` with these samples, loading their blocks into the first `usable` places as needed.

        Returns False if that failed, and the rows' content is then undefined.
        """
        blocks, block_of = np.unique(self._blocks_of(epoch, indices), return_inverse=True)
        if len(blocks) > usable:
            halves = zip(np.array_split(indices, 2), np.array_split(rows, 2), strict=True)
            return all(self.read(epoch, half, out, half_rows, usable, load) for half, half_rows in halves)
        if (found := self._gather_blocks(blocks, usable, load)) is None:
            return False
        places, versions = found
        size = self.layout.nbytes
        starts = (places[block_of] * self._length + indices % self._length) * size
        copy_runs(self._bytes, starts, out.reshape(-1).view(np.uint8), rows * size, size)
        with locked(self._fd, self._lock):
            entries = self._table[places]
        return bool(((entries["version"] == versions) & (entries["is_ready"] == 1)).all())

    def _blocks_of(self, epoch: int, indices: np.ndarray) -> np.ndarray:
        """Number each sample's block, from 1, because a new table is all zeros.

        Each epoch has its own numbers, so that it reads the files again and notices a change.
        """
        return np.asarray(1 + epoch % EPOCHS_TOLD_APART * self._blocks + indices // self._length)

    def _gather_blocks(self, blocks: np.ndarray, usable: int, load: Load) -> tuple[np.ndarray, np.ndarray] | None:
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

    def _load(self, blocks: np.ndarray, places: np.ndarray, load: Load) -> bool:
        if not len(blocks):
            return True
        within = np.arange(self._length)
        indices = ((blocks - 1)[:, None] % self._blocks * self._length + within).ravel()
        exists = indices < self._index.summary.count
        if not load(indices[exists], self._rows, (places[:, None] * self._length + within).ravel()[exists]):
            return False
        with locked(self._fd, self._lock):
            self._table["is_ready"][places] = 1
        return True

    def _try_lock(self, place: int) -> bool:
        return try_lock(self._fd, self._lock + 1 + place)


def _sample_layouts(index: Index) -> dict[str, Layout]:
    """Return the sample layout of each field that can use a buffer.

    Those are the fields whose samples are arrays that follow each other in a file, without much overlap.
    """
    tables = {
        name: t for name, t in index.parts[0].fields.items() if isinstance(t, FileTable) and not t.is_inlined.all()
    }
    layouts = {name: layout_from_text(table.example) for name, table in tables.items()}
    return {
        name: layout
        for name, layout in layouts.items()
        if index.summary.block_length > 1 and 0 < layout.nbytes <= 2 * int(tables[name].step.max())
    }


def _places_for(index: Index, lanes: int, bypass_share: float) -> int:
    blocks = -(-index.summary.count // index.summary.block_length)
    return min(blocks, int(SLACK * lanes * index.summary.lane_blocks * bypass_share) + SPARE_PLACES)


def _bytes_for(index: Index, layout: Layout, places: int) -> int:
    block_bytes = -(-index.summary.block_length * layout.nbytes // _ENTRY.itemsize) * _ENTRY.itemsize
    return places * (_ENTRY.itemsize + block_bytes)
