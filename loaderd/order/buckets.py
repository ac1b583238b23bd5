"""Batches of similar length.

Samples are sorted into buckets of lengths that lie within 3% of each other, and batches are cut from that sequence. An
epoch shuffles each bucket, and the order of the batches. So the same samples always make equally many batches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loaderd.order.epoch import Purpose, SamplesAt
from loaderd.order.permutation import derive, permute
from loaderd.protocol.requests import Order

BUCKET_BITS = 6  # lengths that agree in so many leading bits share a bucket
# An order that draws its samples has no fixed set of them to sort, so it is sorted in windows.
WINDOW_BATCHES, LEAST_WINDOW, MOST_WINDOW = 1024, 2**13, 2**20
WINDOWS_KEPT = 8  # a step of many ranks may span several


class Batch(NamedTuple):
    """A batch of the global order."""

    positions: range
    cursor: int  # from which the order goes on after it


class _Sorted(NamedTuple):
    """Samples, from the longest bucket to the shortest."""

    samples: np.ndarray
    buckets: np.ndarray  # the place where each begins, and where the last ends
    sizes: np.ndarray  # of the batches


class BucketOrder:
    """The global order of batches. Its cursor is the position where a window begins, plus the batches taken from it.

    Args:
        lengths: Of every sample. None may be over `max_tokens`.
        batch_size: The most samples in a batch.
        max_tokens: The most that a batch's count times its longest length may be.
        draw: Gives an epoch's samples. None stands for all of them, which are then one window.
    """

    def __init__(self, lengths: np.ndarray, batch_size: int, max_tokens: int | None, draw: SamplesAt | None) -> None:
        self._lengths, self._batch_size, self.max_tokens, self._draw = lengths, batch_size, max_tokens, draw
        window = min(max(WINDOW_BATCHES * batch_size, LEAST_WINDOW), MOST_WINDOW)
        self._window = max(1, window // batch_size) * batch_size if draw else max(1, len(lengths))
        self._kept: dict[object, _Sorted] = {}
        self._counts: dict[tuple[Order, int], int] = {}
        self.is_drawn = draw is not None
        self.has_one_count = draw is None or max_tokens is None  # of batches, in every epoch

    def count(self, order: Order, epoch: int) -> int:
        """Count an epoch's batches. Unless it `has_one_count`, that sorts all of the epoch."""
        if self.max_tokens is None:
            return -(-order.size // self._batch_size)
        if (count := self._counts.get((order, epoch))) is None:
            windows = (self._sorted(order, epoch, start) for start in range(0, order.size, self._window))
            self._counts = {(order, epoch): (count := sum(len(window.sizes) for window in windows))}
        return count

    def cursor_after(self, order: Order, epoch: int, batches: int) -> int:
        """Return the cursor after so many of an epoch's batches."""
        if self.max_tokens is None:
            windows, taken = divmod(batches, -(-self._window // self._batch_size))
            return windows * self._window + taken if batches < self.count(order, epoch) else order.size
        for start in range(0, order.size, self._window):
            if batches < (count := len(self._sorted(order, epoch, start).sizes)):
                return start + batches
            batches -= count
        return order.size

    def batches(self, order: Order, epoch: int, cursor: int) -> Iterator[Batch]:
        """Yield an epoch's batches from `cursor` on. Without `max_tokens`, only the last may be incomplete."""
        first = cursor - cursor % self._window if cursor < order.size else order.size
        for start in range(first, order.size, self._window):
            sizes = self._sorted(order, epoch, start).sizes.copy()
            turns = np.arange(len(sizes))
            if order.shuffle:
                turns = permute(turns, len(turns), derive(Purpose.BATCHES, order.seed, epoch, start))
            if self.max_tokens is None:  # so `drop_last` leaves out other samples in each epoch
                sizes[[turns[-1], -1]] = sizes[[-1, turns[-1]]]
            stops, taken = start + np.cumsum(sizes), max(0, cursor - start)
            for after, turn in enumerate(turns[taken:], start + taken + 1):
                following = after if after < start + len(turns) else min(start + self._window, order.size)
                yield Batch(range(stops.item(turn) - sizes.item(turn), stops.item(turn)), following)

    def samples_at(self, order: Order, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the sample at each of the positions that `batches` gives."""
        samples, starts = np.empty_like(positions), positions - positions % self._window
        for start in np.unique(starts).tolist():
            window, places = self._sorted(order, epoch, start), positions[starts == start] - start
            if order.shuffle:
                bucket = window.buckets.searchsorted(places, "right") - 1
                begins, key = window.buckets[bucket], derive(Purpose.BUCKET, order.seed, epoch, start, bucket)
                places = begins + permute(places - begins, window.buckets[bucket + 1] - begins, key)
            samples[starts == start] = window.samples[places]
        return samples

    def _sorted(self, order: Order, epoch: int, start: int) -> _Sorted:
        """Return the window that begins at `start`. Another thread may be counting, so `_kept` is only replaced."""
        if (window := self._kept.get(key := (order, epoch, start) if self._draw else None)) is None:
            samples = np.arange(start, min(start + self._window, order.size))
            window = self._sort(self._draw(order, epoch, samples) if self._draw else samples)
            self._kept = dict([*self._kept.items(), (key, window)][-WINDOWS_KEPT:])
        return window

    def _sort(self, samples: np.ndarray) -> _Sorted:
        fractions, exponents = np.frexp(lengths := self._lengths[samples].astype(np.float64))  # both are exact
        ranks = -(exponents.astype(np.int16) * 2**BUCKET_BITS + (fractions * 2**BUCKET_BITS).astype(np.int16))
        by_rank = ranks.argsort(kind="stable")
        buckets = np.flatnonzero(np.diff(ranks[by_rank], prepend=1, append=1))
        longest = np.maximum.reduceat(lengths[by_rank], buckets[:-1]).astype(np.int64)
        return _Sorted(samples[by_rank], buckets, self._cut(buckets[1:].tolist(), longest.tolist()))

    def _cut(self, bucket_ends: list[int], longest: list[int]) -> np.ndarray:
        """Return the sizes of the batches. Each is as large as the bucket that it begins in allows."""
        sizes, counts, place = [], [], 0
        for end, length in zip(bucket_ends, longest, strict=True):
            fitting = self.max_tokens // length if self.max_tokens and length else self._batch_size
            sizes.append(size := min(self._batch_size, fitting))
            counts.append(max(0, -((place - end) // size)))
            place += size * counts[-1]
        every = np.repeat(sizes, counts)
        every[-1] -= place - bucket_ends[-1]
        return every
