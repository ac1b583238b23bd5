"""From a request's positions to samples, and the reading ahead that block order allows."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from loaderd.index.runs import Runs
from loaderd.order.epoch import samples_at
from loaderd.protocol.job import BATCH_LIMIT, Order, Request

# Computing the order has a fixed cost of some hundred NumPy calls, which this many positions share.
STRETCH_POSITIONS = 16_384
BLOCKS_AHEAD = 64  # asked of the disk before their first sample is needed
_REMEMBERED_BLOCKS = 2**16  # many more than are ever mixed at once


class Positions:
    def __init__(self, *, may_unpickle: bool) -> None:
        self._may_unpickle = may_unpickle
        self._epoch: tuple[Order, int] | None = None
        self._stretch, self._samples = range(0), np.zeros(0, np.int64)
        self._examined = 0  # how far into the stretch blocks have been asked for
        self._blocks_seen: np.ndarray | None = None

    def indices(self, request: Request) -> np.ndarray | list[Any]:
        wanted = request.positions
        if not 0 < len(wanted) <= BATCH_LIMIT:
            raise ValueError(f"a batch of {len(wanted):,} samples is empty, or over the limit of {BATCH_LIMIT:,}")
        if isinstance(request.indices, bytes) and self._may_unpickle:
            return list(pickle.loads(request.indices))
        if request.indices is not None:
            return list(request.indices)
        if self._epoch != request[:2]:
            self._epoch, self._stretch, self._blocks_seen = request[:2], range(0), None
        left = max(len(wanted), -((wanted.start - request.order.size) // wanted.step))
        needed = range(wanted.start, 2**63, wanted.step)[: min(left, len(wanted) + _positions_ahead(request.order))]
        if not _holds(self._stretch, needed):
            self._stretch = stretch = range(wanted.start, 2**63, wanted.step)[
                : min(left, len(needed) + STRETCH_POSITIONS)
            ]
            self._samples = samples_at(
                request.order, request.epoch, np.arange(stretch.start, stretch.stop, stretch.step)
            )
            self._examined = 0
        first = self._stretch.index(wanted.start)
        return self._samples[first : first + len(wanted)]

    def new_blocks(self, request: Request, indices: np.ndarray) -> Runs:
        """The blocks that the samples from `indices` on will soon need, and that this worker has not yet seen."""
        first, ahead = self._stretch.index(request.start), _positions_ahead(request.order)
        if self._examined >= min(first + len(indices) + ahead // 2, len(self._samples)):
            return _NO_BLOCKS  # so that the work below is shared by several batches
        if self._blocks_seen is None:
            self._blocks_seen = np.full(_REMEMBERED_BLOCKS, -1)
        length, self._examined = request.order.block_length, first + len(indices) + ahead
        blocks = self._samples[first : self._examined] // length
        new = np.unique(blocks[self._blocks_seen[blocks % _REMEMBERED_BLOCKS] != blocks])
        self._blocks_seen[new % _REMEMBERED_BLOCKS] = new
        return Runs.of(new * length, np.minimum(length, request.order.size - new * length))


_NO_BLOCKS = Runs.of([], [])


def _positions_ahead(order: Order) -> int:
    return min(BLOCKS_AHEAD * order.block_length, STRETCH_POSITIONS // 2) if order.block_length > 1 else 0


def _holds(stretch: range, wanted: range) -> bool:
    return stretch.step == wanted.step and wanted.start in stretch and wanted[-1] in stretch
