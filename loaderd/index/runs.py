"""Sequences of sample numbers stored as runs of consecutive ones, so that their length costs nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loaderd.protocol.parcel import portable
from loaderd.storage.byte_runs import end_to_end


@portable
@dataclass(frozen=True)
class Runs:
    """A run-length encoded sequence of integers.

    Run r fills places bounds[r] to bounds[r + 1] of the sequence, with the numbers from starts[r] on.
    """

    starts: np.ndarray
    bounds: np.ndarray

    @staticmethod
    def of(starts: Sequence[int] | np.ndarray, lengths: Sequence[int] | np.ndarray) -> Runs:
        return Runs(np.asarray(starts, np.int64), end_to_end(lengths))

    @staticmethod
    def end_to_end(lengths: Sequence[int] | np.ndarray) -> Runs:
        """Divide the numbers from 0 on into runs of these lengths."""
        bounds = end_to_end(lengths)
        return Runs(bounds[:-1], bounds)

    @staticmethod
    def joined(sequences: Sequence[Runs]) -> Runs:
        """Lay several sequences end to end."""
        starts, lengths = zip(*((each.starts, each.lengths) for each in sequences), strict=True)
        return Runs.of(np.concatenate(starts), np.concatenate(lengths))

    @property
    def count(self) -> int:
        return int(self.bounds[-1])

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)

    @property
    def usual_length(self) -> int:
        """The length that all runs have, though the last may be shorter. It is 0 if they differ."""
        lengths = self.lengths
        return lengths.item(0) if (lengths[:-1] == lengths[0]).all() and lengths[-1] <= lengths[0] else 0

    def locate(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the run of each place, and how far into that run it is."""
        run = self.bounds.searchsorted(places, "right") - 1
        return run, places - self.bounds[run]

    def at(self, places: np.ndarray) -> np.ndarray:
        """Return the number at each place of the sequence."""
        run, within = self.locate(places)
        numbers: np.ndarray = self.starts[run] + within
        return numbers

    def take(self, places: Runs) -> Runs:
        """Select the numbers at `places`, as runs. No run of the result spans two of this sequence."""
        starts, lengths = places.starts[places.lengths > 0], places.lengths[places.lengths > 0]
        first, last = self.locate(starts)[0], self.locate(starts + lengths - 1)[0]
        owner, nth = expand(last - first + 1)
        run = first[owner] + nth
        begin = np.maximum(starts[owner], self.bounds[run])
        end = np.minimum((starts + lengths)[owner], self.bounds[run + 1])
        return Runs.of((self.starts[run] + begin - self.bounds[run])[end > begin], (end - begin)[end > begin])

    def merged(self) -> Runs:
        """The same sequence in the fewest runs."""
        kept = self.lengths > 0
        starts, lengths, begins = self.starts[kept], self.lengths[kept], self.bounds[:-1][kept]
        breaks = np.ones(len(starts), bool)
        breaks[1:] = starts[1:] != (starts + lengths)[:-1]
        return Runs(starts[breaks], np.append(begins[breaks], self.count))


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List every pair (i, k) with k < counts[i], as two arrays."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
