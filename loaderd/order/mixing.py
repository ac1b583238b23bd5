"""The order of a mixture: which source each position draws from, and which of its samples.

The sources own arcs of a circle, as long as their weights. A pointer turns by a fixed angle from one position to the
next, through all epochs. That angle is the silver ratio, so the pointer covers the circle evenly at any stride, and
each rank sees the shares. A random choice would now and then stray by several points.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

import numpy as np

from loaderd.order.epoch import shuffled
from loaderd.protocol.parcel import portable
from loaderd.protocol.requests import Order

CIRCLE, ANGLE = 1_311_738_121, 543_339_720  # neighbouring Pell numbers, whose product fits 63 bits
POSITIONS_LIMIT = 2**62  # of all epochs together, after which the order starts again


@portable
@dataclass(frozen=True)
class Mixture:
    """Source s has the samples from bounds[s] up to bounds[s + 1], and the arc from edges[s] up to edges[s + 1]."""

    bounds: np.ndarray
    edges: np.ndarray

    @staticmethod
    def of(lengths: Sequence[int] | np.ndarray, weights: Sequence[float]) -> Mixture:
        """Lay out sources of these lengths. A weight that is not zero gets an arc, however small it is."""
        totals, drawn = list(accumulate(map(Fraction, weights))), np.cumsum(np.greater(weights, 0))
        edges = drawn + [total * (CIRCLE - int(drawn[-1])) // totals[-1] for total in totals]
        return Mixture(np.append(0, np.cumsum(lengths, dtype=np.int64)), np.append(0, edges))

    def sources_of(self, samples: np.ndarray) -> np.ndarray:
        return np.asarray(self.bounds.searchsorted(samples, "right") - 1)

    def samples_at(self, order: Order, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the sample at each of an epoch's `positions`, among the sources laid end to end.

        A source's samples come in rounds. Each is a shuffle of all of them, and may reach over several epochs.
        """
        periods, steps = np.divmod(epoch * order.size % POSITIONS_LIMIT + positions % order.size, CIRCLE)
        sources = self.edges.searchsorted(steps * ANGLE % CIRCLE, "right") - 1
        low, high, first = self.edges[sources], self.edges[sources + 1], self.bounds[sources]
        earlier_draws = periods * (high - low) + _visits(steps, low, high)
        sizes = self.bounds[sources + 1] - first
        rounds, places = np.divmod(earlier_draws, sizes)
        if order.shuffle:
            # Turned, so that each source's blocks are also blocks of the whole, which is what readers fetch.
            places = (
                shuffled(order, places, sizes, (order.seed, sources, rounds)) + -first % order.block_length
            ) % sizes
        return np.asarray(first + places)


def _visits(steps: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Count how often the pointer has stood from `low` up to `high` during its first `steps`."""
    # It stands there just when it has passed the one edge once more than the other.
    passed = _floor_sums(np.stack([steps, steps]), CIRCLE - np.stack([low, high]))
    return np.asarray(passed[0] - passed[1])


def _floor_sums(counts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Sum (k * ANGLE + offset) // CIRCLE over k in range(count), in as many steps as Euclid's algorithm takes."""
    sums, slope, divisor = np.zeros_like(counts), ANGLE, CIRCLE
    while counts.any():
        (whole_slope, slope), whole_offsets = divmod(slope, divisor), offsets // divisor
        sums += counts * (counts - 1) // 2 * whole_slope + counts * whole_offsets
        heights = counts * slope + offsets - whole_offsets * divisor
        counts = heights // divisor  # the same lattice points, counted along the other axis
        offsets, slope, divisor = heights - counts * divisor, divisor, slope
    return sums
