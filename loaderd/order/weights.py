"""Draws with replacement, in proportion to a weight for each sample."""

import numpy as np

from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive
from loaderd.protocol.requests import Order

WEIGHT_BITS = 40  # of the largest weight. Rounding the others to integers keeps the draws the same on every machine


class Weights:
    """Sample i is drawn by the numbers from ends[i - 1] up to ends[i]. A weight that is not zero gets one at least."""

    def __init__(self, weights: np.ndarray) -> None:
        scale = 2 ** min(WEIGHT_BITS, 62 - len(weights).bit_length())
        self.ends = np.cumsum(np.maximum(np.rint(weights / weights.max() * scale).astype(np.int64), weights > 0))

    def samples_at(self, order: Order, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the sample that is drawn at each of an epoch's `positions`."""
        total, uniforms = self.ends.item(-1), (derive(Purpose.DRAW, order.seed, epoch, positions) >> 11) / 2**53
        return np.asarray(self.ends.searchsorted(np.minimum((uniforms * total).astype(np.int64), total - 1), "right"))
