"""Turn a request's positions in the epoch into dataset indices, and find the blocks that those lie in."""

import pickle
from typing import Any

import numpy as np

from loaderd.index.runs import Runs
from loaderd.order.epoch import SamplesAt, samples_at
from loaderd.protocol.requests import BATCH_LIMIT, Order, Request

# Computing the order has a fixed cost of some hundred NumPy calls, so small requests share a longer chunk of it.
SMALL_REQUEST = 1024
CHUNK_POSITIONS = 8192
_REMEMBERED_BLOCKS = 2**16  # many more than are ever mixed at once
_NONE = np.zeros(0, np.int64)


class IndexResolver:
    """Finds each request's dataset indices, and keeps a chunk of the epoch's order for the requests that follow.

    `may_unpickle` allows a sampler's indices to come pickled. Only workers that run the user's code may do that.
    """

    def __init__(self, order_of: SamplesAt = samples_at, *, may_unpickle: bool) -> None:
        self._samples_at, self._may_unpickle = order_of, may_unpickle
        self._epoch: tuple[Order, int] | None = None
        self._start, self._step, self._samples = 0, 1, _NONE  # a chunk of the epoch's order
        self._blocks_seen: np.ndarray | None = None

    def indices(self, request: Request) -> np.ndarray | list[Any]:
        """Return the sampler's indices as a list if the request has any, and else the epoch's own as an array."""
        order, epoch, start, stop, step, sampled, _ = request
        if not 0 < (count := len(range(start, stop, step))) <= BATCH_LIMIT:
            raise ValueError(f"a batch of {count:,} samples is empty, or over the limit of {BATCH_LIMIT:,}")
        if sampled is not None:
            return list(pickle.loads(sampled) if isinstance(sampled, bytes) and self._may_unpickle else sampled)
        if self._epoch != (order, epoch):
            self._epoch, self._samples, self._blocks_seen = (order, epoch), _NONE, None
        first, between = divmod(start - self._start, step)
        if between or step != self._step or not 0 <= first <= len(self._samples) - count:
            ahead = len(range(start, order.size, step)[:CHUNK_POSITIONS]) if count < SMALL_REQUEST else 0
            self._samples = _NONE  # an interrupt must not leave the old chunk at the new start
            self._start, self._step, first = start, step, 0
            self._samples = self._samples_at(order, epoch, np.arange(start, start + max(count, ahead) * step, step))
        return self._samples[first : first + count]

    def new_blocks(self, request: Request, indices: np.ndarray, count: int) -> Runs:
        """Return the blocks of these samples, among `count` in all, that this worker has not yet met in their epoch."""
        if self._blocks_seen is None:
            self._blocks_seen = np.full(_REMEMBERED_BLOCKS, -1)
        length = request.order.block_length
        blocks = indices // length
        new = np.unique(blocks[self._blocks_seen[blocks % _REMEMBERED_BLOCKS] != blocks])
        self._blocks_seen[new % _REMEMBERED_BLOCKS] = new
        return Runs.of(new * length, np.minimum(length, count - new * length))
