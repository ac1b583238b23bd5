"""The shuffle buffer: the blocks being mixed, for data that neither the page cache nor the decoded cache keeps.

Every batch takes a few rows from hundreds of blocks, whichever worker makes it, so the workers share one memfd. It
holds a `BlockCache` for each field: of whole blocks of rows, or of the decoded chunks that a block's records lie in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.index.model import NONE, FileTable, Index, layout_from_text
from loaderd.order.epoch import LANES
from loaderd.read.cache.block_cache import BlockCache, CopyOut, LoadBlocks, place_bytes
from loaderd.storage.byte_runs import copy_runs
from loaderd.system.mapping import map_file

# A lane's first and last stretches are up to twice as wide as the others, and workers are some batches apart.
SLACK = 1.75
SPARE_PLACES = 16
# Windows are kept whole, so their blocks take as many times the room as they overlap. Decoding is worth more of that.
MOST_OVERLAP, MOST_DECODED_OVERLAP = 2, 8

# Reads these samples into these rows of the array, and says whether it could.
Load = Callable[[np.ndarray, np.ndarray, np.ndarray], bool]


class _Need(NamedTuple):
    """What one field keeps in its buffer."""

    layout: Layout | None  # of a sample; None for records
    unit_bytes: int  # of what a place holds: a block, or a chunk
    units: int  # in the dataset
    units_per_block: float
    is_extra: bool = False  # it gets only the memory that the other fields leave

    def places(self, index: Index, lanes: int = LANES, bypass_share: float = 1) -> int:
        if index.mixture:  # every rank takes from every lane of every source
            lanes = LANES * (len(index.mixture.bounds) - 1)
        blocks = SLACK * lanes * index.summary.lane_blocks * bypass_share
        return min(self.units, int(blocks * self.units_per_block) + SPARE_PLACES)

    def samples_per_load(self, index: Index) -> int:
        return index.summary.block_length if self.layout else max(1, index.part_runs.count // self.units)

    def nbytes(self, index: Index) -> int:
        return self.places(index) * place_bytes(self.unit_bytes)


def shuffle_buffer_bytes(index: Index) -> int:
    """Return the most memory that one rank's shuffle buffers can need."""
    return sum(need.nbytes(index) for _, need in _needs(index))


def samples_per_load(index: Index, name: str, form: Layout | None) -> int:
    """Count the samples of this form that a field's buffer would load together. It is 1 if they cannot use one."""
    need = dict(_needs(index)).get(name)
    return need.samples_per_load(index) if need and need.layout == form else 1


def open_shuffle_buffers(index: Index, borrowed_fd: int) -> dict[str, ShuffleBuffer]:
    """Open a buffer for each field that can use one. A smaller memfd than they could use gives them fewer places."""
    memory, buffers, start = map_file(borrowed_fd, writable=True, is_sparse=True), {}, 0
    for is_extra in False, True:
        needs = {name: need for name, need in _needs(index) if need.is_extra == is_extra}
        room, most = len(memory) - start, sum(need.nbytes(index) for need in needs.values())
        for name, need in needs.items():
            if places := need.places(index) * min(room, most) // most:
                blocks = BlockCache(borrowed_fd, memory, start, places, need.unit_bytes)
                buffers[name] = ShuffleBuffer(index, need, blocks)
                start += places * place_bytes(need.unit_bytes)
    return buffers


class ShuffleBuffer:
    """One field's shuffle buffer. Its `layout` is that of a sample, or None if it holds chunks of records."""

    def __init__(self, index: Index, need: _Need, blocks: BlockCache) -> None:
        self.layout, self._need, self._blocks = need.layout, need, blocks
        self._index, self._length = index, index.summary.block_length

    def places_needed(self, step: int, bypass_share: float) -> int:
        """Count the places for a rank that takes every `step`-th position. Returns 0 if the buffer has too few.

        Places beyond that count are never touched.
        """
        needed = self._need.places(self._index, LANES // math.gcd(LANES, step), bypass_share)
        return needed if needed <= self._blocks.places else 0

    def is_worth_loading(self, epoch: int, indices: np.ndarray, samples_left: int) -> bool:
        """Return whether enough of the epoch is left to justify loading these samples' absent blocks.

        It is not if the next epoch has taken their places while the last batches of this one were waiting.
        """
        if samples_left >= self._blocks.places * self._length:
            return True
        return self._blocks.count_lacking(epoch, indices // self._length) * self._length <= 2 * samples_left

    def read(self, epoch: int, indices: np.ndarray, out: np.ndarray, rows: np.ndarray, usable: int, load: Load) -> bool:
        """Fill `out[rows]` with these samples, loading their blocks into the first `usable` places as needed.

        Returns False if that failed, and the rows' content is then undefined.
        """
        assert self.layout is not None
        layout, size, (blocks, within) = self.layout, self.layout.nbytes, np.divmod(indices, self._length)

        def load_rows(blocks: np.ndarray, memory: np.ndarray, starts: np.ndarray) -> bool:
            samples, into = (
                np.add.outer(first, range(self._length)) for first in (blocks * self._length, starts // size)
            )
            exists = samples < self._index.selection.count
            return load(
                samples[exists], np.ndarray((len(memory) // size, *layout.shape), layout.dtype, memory), into[exists]
            )

        def copy(some: slice, memory: np.ndarray, starts: np.ndarray) -> None:
            copy_runs(memory, starts + within[some] * size, out.reshape(-1).view(np.uint8), rows[some] * size, size)

        return self._blocks.read(epoch, usable, blocks, load_rows, copy)

    def read_chunks(
        self, epoch: int, usable: int, part: int, chunks: np.ndarray, load: LoadBlocks, copy: CopyOut
    ) -> bool:
        """Like `BlockCache.read`, for chunks that one of the dataset's parts has numbered."""
        parts = len(self._index.parts)
        return self._blocks.read(
            epoch, usable, chunks * parts + part, lambda blocks, *where: load(blocks // parts, *where), copy
        )


def _needs(index: Index) -> Iterator[tuple[str, _Need]]:
    """Yield the fields that can use a buffer.

    Their samples are arrays that follow each other in a file and do not overlap too much, or records that are decoded.
    """
    length, count = index.summary.block_length, index.selection.count
    for name, table in index.parts[0].tables.items() if length > 1 else ():
        layout = layout_from_text(table.example)
        if table.records:
            if streams := [stream for part in index.parts for stream in _streams(part.tables.get(name))]:
                chunks = sum(-(-stream.nbytes // stream.chunk_bytes) for stream in streams)
                per_block = 1 + length * chunks / index.part_runs.count  # it seldom begins where a chunk does
                yield name, _Need(None, max(stream.chunk_bytes for stream in streams), chunks, per_block)
        elif not table.is_inlined.all() and layout.nbytes and (step := int(table.step.max())):
            overlap, is_decoded = layout.nbytes / step, (table.offset == NONE).all()
            if overlap <= (MOST_DECODED_OVERLAP if is_decoded else MOST_OVERLAP):
                yield name, _Need(layout, length * layout.nbytes, -(-count // length), 1, overlap > MOST_OVERLAP)


def _streams(table: FileTable | None) -> Iterator[Layout]:
    streams = map(table.records.stream_of, range(len(table.files))) if table and table.records else ()
    return (stream for stream in streams if stream and stream.nbytes)
