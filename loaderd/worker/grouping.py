"""Find runs in sorted arrays."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np


def run_begins(continues: np.ndarray) -> np.ndarray:
    """`continues[i]` says whether item i + 1 belongs with item i."""
    return np.flatnonzero(np.concatenate([[True], ~continues]))


def run_slices(continues: np.ndarray) -> list[slice]:
    begins = run_begins(continues).tolist()
    return list(map(slice, begins, [*begins[1:], len(continues) + 1]))


def by_value(numbers: np.ndarray) -> Iterator[tuple[int, slice]]:
    return ((numbers.item(run.start), run) for run in run_slices(numbers[1:] == numbers[:-1]))
