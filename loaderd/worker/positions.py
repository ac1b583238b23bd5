"""From a request's positions to samples, and to the blocks that those lie in."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from loaderd.index.runs import Runs
from loaderd.order.epoch import samples_at
from loaderd.protocol.job import BATCH_LIMIT, Order, Request

# Computing the order has a fixed cost of some hundred NumPy calls, so small requests share a longer stretch of it.
SMALL_REQUEST = 1024
STRETCH_POSITIONS = 8192
_REMEMBERED_BLOCKS = 2**16  # many more than are ever mixed at once


class Positions:
    def __init__(self, *, may_unpickle: bool) -> None:
        self._may_unpickle = may_unpickle
        self._epoch: tuple[Order, int] | None = None
        self._stretch, self._samples = range(0), np.zeros(0, np.int64)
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
        if not _holds(self._stretch, wanted):
            ahead = range(wanted.start, request.order.size, wanted.step)[:STRETCH_POSITIONS]
            own = ahead if len(wanted) < min(SMALL_REQUEST, len(ahead)) else wanted
            self._samples = samples_at(request.order, request.epoch, np.arange(own.start, own.stop, own.step))
            self._stretch = own
        first = self._stretch.index(wanted.start)
        return self._samples[first : first + len(wanted)]

    def new_blocks(self, request: Request, indices: np.ndarray) -> Runs:
        """The blocks of these samples that this worker has not yet met in their epoch."""
        if self._blocks_seen is None:
            self._blocks_seen = np.full(_REMEMBERED_BLOCKS, -1)
        length = request.order.block_length
        blocks = indices // length
        new = np.unique(blocks[self._blocks_seen[blocks % _REMEMBERED_BLOCKS] != blocks])
        self._blocks_seen[new % _REMEMBERED_BLOCKS] = new
        return Runs.of(new * length, np.minimum(length, request.order.size - new * length))


def _holds(stretch: range, wanted: range) -> bool:
    return stretch.step == wanted.step and wanted.start in stretch and wanted[-1] in stretch
