"""Give up reading several batches at once when they turn out much larger or slower than was expected."""

import math
import sys
from time import perf_counter
from typing import Any


class OverLimit(Exception):
    """A read has passed its `ReadLimit`."""


class ReadLimit:
    """Counts what a read takes, and raises OverLimit past `most_bytes`, or past a `deadline` of `perf_counter`."""

    def __init__(self, most_bytes: float, deadline: float) -> None:
        self._left_bytes, self._deadline = most_bytes, deadline

    def add_bytes(self, size: int) -> None:
        self._left_bytes -= size
        self.check()

    def check(self) -> None:
        if self._left_bytes < 0 or perf_counter() > self._deadline:
            raise OverLimit

    def add_value(self, value: Any) -> None:
        self.add_bytes(getattr(value, "nbytes", 0) or sys.getsizeof(value))


UNLIMITED = ReadLimit(math.inf, math.inf)
