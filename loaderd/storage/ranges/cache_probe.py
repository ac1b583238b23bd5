"""Learn whether a field's data is in the store's cache, where hints to prefetch it would be wasted calls."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

COLD_BATCHES = 4  # are asked for in full after one has had to wait
PROVEN_BATCHES = 4  # in a row that did not wait, although ever more of their rows were not asked for


class CacheHitProbe:
    """Detects cached data by hinting at ever fewer rows of each batch, until a read has to wait."""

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
    def watching(self) -> Iterator[None]:
        """Note whether a batch's reads make this thread wait."""
        sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        yield
        has_waited = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw != sleeps
        self._streak = -COLD_BATCHES if has_waited else self._streak + 1
