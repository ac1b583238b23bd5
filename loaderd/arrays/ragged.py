"""Arrays that differ in length, held end to end in one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np


class Ragged(Sequence[Any]):
    """A sequence whose item i is `steps[bounds[i] : bounds[i + 1]]`. A slice of it is again Ragged."""

    def __init__(self, steps: np.ndarray, bounds: np.ndarray) -> None:
        self.steps, self.bounds = steps, bounds

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return self.steps[self.bounds[chosen] : self.bounds[chosen + 1]]
        assert chosen.step == 1
        bounds = self.bounds[chosen.start : chosen.stop + 1]
        return Ragged(self.steps[bounds[0] : bounds[-1]], bounds - bounds[0])
