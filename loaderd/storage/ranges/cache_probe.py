"""Learn whether a field's data is in the store's cache, where hints to prefetch it would be wasted calls."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

COLD_BATCHES = 4  # are asked for in full after one has had to wait
PROVEN_BATCHES = 4  # in a row that did not wait, although ever more of their rows were not asked for
HINT_S = 2e-6  # about the least that a hint costs


class CacheHitProbe:
    """Detects cached data by hinting at ever fewer rows of each batch, until reads wait longer than hints take."""

    def __init__(self) -> None:
        self._streak = -COLD_BATCHES

    @property
    def trusted_rows(self) -> int:
        """How many rows of the next batch need no hint."""
        return 1 << min(self._streak, 32) if self._streak >= 0 else 0

    @property
    def is_proven(self) -> bool:
        return self._streak > PROVEN_BATCHES

    @contextmanager
    def watching(self, rows: int) -> Iterator[None]:
        """Note whether the reads of so many rows make this thread wait. A stray page among many does not count."""
        sleeps, idle_s = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, _idle_s()
        yield
        has_waited = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw != sleeps
        if has_waited and self.is_proven:
            has_waited = _idle_s() - idle_s > min(rows, self.trusted_rows) * HINT_S
        self._streak = -COLD_BATCHES if has_waited else self._streak + 1


def _idle_s() -> float:
    """Read a clock that runs only while this thread does not."""
    return time.perf_counter() - time.thread_time()
