"""The interface of the in-place readers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.storage.ranges.prefetch import Prefetch


class FieldSamples(NamedTuple):
    """Samples of one field: each one's group, and its number within that group's value."""

    groups: np.ndarray
    samples: np.ndarray

    def select(self, chosen: np.ndarray) -> FieldSamples:
        return FieldSamples(self.groups[chosen], self.samples[chosen])


class Prefetched(NamedTuple):
    """The reads that a prefetch has started, and the samples that it left to `ValueReader`."""

    started: list[Prefetch]  # for `read`
    others: np.ndarray  # a mask of the samples that nothing was done for


class InPlaceReader(ABC):
    """Reads one field's samples straight into the rows of a batch's array, or declines to."""

    @abstractmethod
    def prefetch(self, wanted: FieldSamples, *, in_blocks: bool) -> Prefetched:
        """Start bringing these samples in. With `in_blocks`, `prefetch_runs` has asked for their blocks."""

    def form(self, groups: np.ndarray) -> Layout | None:
        """Return the stored layout that all of these samples are expected to have, or None if there is none."""
        return None

    def read(self, wanted: FieldSamples, out: np.ndarray, rows: np.ndarray, started: list[Prefetch]) -> bool:
        """Fill `out[rows]`, which has the stored layout. Returns False on failure, leaving those rows undefined."""
        return False

    def prefetch_runs(self, firsts: FieldSamples, lasts: np.ndarray, *, is_buffered: bool) -> None:  # noqa: B027
        """Start reading runs of samples, from each of `firsts` up to and including the matching one of `lasts`."""

    def bypassing(self, wanted: FieldSamples) -> np.ndarray:
        """Return a mask of the samples that no cache keeps, whose neighbours would be read or decoded again."""
        return np.zeros(len(wanted.groups), bool)

    def bypass_share(self) -> float:
        """Return the share of the field's samples that no cache keeps."""
        return 0.0

    def read_bypassing(self, wanted: FieldSamples, out: np.ndarray, rows: np.ndarray) -> bool:
        """Like `read`, for samples that are to stay out of the caches, such as blocks for the shuffle buffer."""
        return self.read(wanted, out, rows, [])


def bytes_and_places(out: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return `out` as flat bytes, the offsets of these rows in them, and the size of a row."""
    size = out.nbytes // len(out)
    return out.reshape(-1).view(np.uint8), rows * size, size
