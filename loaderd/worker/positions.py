"""From a request's positions to samples, and the reading ahead that block order allows."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from loaderd.index.runs import Runs
from loaderd.order.epoch import samples_at
from loaderd.protocol.job import BATCH_LIMIT, Order, Request

# Computing the order has a fixed cost of some hundred NumPy calls, which this many positions share.
STRETCH_POSITIONS = 8192
_REMEMBERED_BLOCKS = 2**16  # many more than are ever mixed at once


class Positions:
    def __init__(self, *, may_unpickle: bool) -> None:
        self._may_unpickle = may_unpickle
        self._stretch: tuple[Order, int, range] | None = None
        self._samples = np.zeros(0, np.int64)
        self._blocks_of: tuple[Order, int] | None = None
        self._blocks_seen = np.zeros(0, np.int64)

    def indices(self, request: Request) -> np.ndarray | list[Any]:
        if len(request.positions) > BATCH_LIMIT:
            raise ValueError(f"a batch of {len(request.positions):,} samples is over the limit of {BATCH_LIMIT:,}")
        if isinstance(request.indices, bytes) and self._may_unpickle:
            return list(pickle.loads(request.indices))
        if request.indices is not None:
            return list(request.indices)
        wanted = request.positions
        if self._stretch is None or self._stretch[:2] != request[:2] or not _holds(self._stretch[2], wanted):
            count = max(len(wanted), min(STRETCH_POSITIONS, (request.order.size - wanted.start) // wanted.step + 1))
            stretch = range(wanted.start, wanted.start + count * wanted.step, wanted.step)
            self._stretch = request.order, request.epoch, stretch
            self._samples = samples_at(
                request.order, request.epoch, np.arange(stretch.start, stretch.stop, stretch.step)
            )
        first = self._stretch[2].index(wanted.start)
        return self._samples[first : first + len(wanted)]

    def new_blocks(self, request: Request, indices: np.ndarray) -> Runs:
        """The blocks that these samples are the first to need in their epoch, as far as this worker knows."""
        if self._blocks_of != request[:2]:
            self._blocks_of, self._blocks_seen = request[:2], np.full(_REMEMBERED_BLOCKS, -1)
        length = request.order.block_length
        blocks = indices // length
        new = np.unique(blocks[self._blocks_seen[blocks % _REMEMBERED_BLOCKS] != blocks])
        self._blocks_seen[new % _REMEMBERED_BLOCKS] = new
        return Runs.of(new * length, np.minimum(length, request.order.size - new * length))


def _holds(stretch: range, wanted: range) -> bool:
    return stretch.step == wanted.step and wanted.start in stretch and wanted[-1] in stretch
