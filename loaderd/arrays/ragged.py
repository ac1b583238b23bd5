"""Arrays that differ only in length, and lie in one stretch of memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loaderd.arrays.layout import Layout


class Ragged(Sequence[Any]):
    """A sequence whose item i has `lengths[i]` steps of the layout `step`, from byte `offsets[i]` of `memory` on."""

    def __init__(self, memory: np.ndarray, offsets: np.ndarray, lengths: np.ndarray, step: Layout) -> None:
        self.memory, self.offsets, self.lengths, self.step = memory, offsets, lengths, step

    @property
    def shapes(self) -> np.ndarray:
        """A row for each item."""
        shapes = np.empty((len(self), 1 + len(self.step.shape)), np.int64)
        shapes[:, 0], shapes[:, 1:] = self.lengths, self.step.shape
        return shapes

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Ragged(self.memory, self.offsets[index], self.lengths[index], self.step)
        shape = self.lengths.item(index), *self.step.shape
        return np.ndarray(shape, self.step.dtype, self.memory, self.offsets.item(index))
