"""Measure a batch of any make, without running code of the user's."""

from collections import UserDict
from dataclasses import is_dataclass
from itertools import islice
from math import isnan, nan
from typing import Any

MEMBERS_MEASURED = 16  # of a list or a dict; the rest are taken to be like them
DEPTH_MEASURED = 4
VALUES_PER_BATCH = 8  # about a microsecond each
NUMBER_BYTES = 8
_CONTAINERS, _TEXTS, _NUMBERS = (tuple, list, dict), (str, bytes), (int, float, type(None))


class BatchMeter:
    """Gives each batch's count of samples, which is the length of its first array, and its bytes. 0 is unknown.

    A batch of many values is measured only now and then, and stands for those that follow it.
    """

    def __init__(self) -> None:
        self._latest, self._values = (0, 0), 0

    def measure(self, batch: Any) -> tuple[int, int]:
        self._values = max(0, self._values - VALUES_PER_BATCH)
        if not self._values:
            try:
                samples, size = self._measure(batch, DEPTH_MEASURED)
            except Exception:  # sparse and nested tensors, for example, refuse to say
                samples, size = 0, nan
            self._latest = samples, 0 if isnan(size) else int(size)
        return self._latest

    def _measure(self, value: Any, depth: int) -> tuple[int, float]:
        self._values += 1
        if isinstance(value, _CONTAINERS):
            return self._measure_members(value, depth - 1) if depth else (0, nan)
        if isinstance(value, _TEXTS):
            return 0, len(value)
        if isinstance(value, _NUMBERS):
            return 0, NUMBER_BYTES
        if hasattr(type(value), "nbytes"):
            shape: Any = getattr(value, "shape", ())
            return int(shape[0]) if len(shape) else 0, value.nbytes
        if isinstance(value, UserDict):
            return self._measure(value.data, depth)
        return self._measure(vars(value), depth) if is_dataclass(value) else (0, nan)

    def _measure_members(self, container: Any, depth: int) -> tuple[int, float]:
        samples, size, is_dict = 0, 0.0, isinstance(container, dict)
        for member in islice(dict.values(container) if is_dict else container, MEMBERS_MEASURED):
            member_samples, member_size = self._measure(member, depth)
            samples, size = samples or member_samples, size + member_size
        if len(container) <= MEMBERS_MEASURED:
            return samples, size
        return samples if is_dict else len(container), size * len(container) / MEMBERS_MEASURED
