"""Measure whether a worker's memory has grown too much, as it does when user code leaks."""

import mmap
import os

from loaderd.system.sizes import format_bytes


class MemoryGrowth:
    """Checks a worker's private memory for growth of more than `limit` bytes.

    Growth counts from the end of the first batch, which loads libraries and fills caches.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._statm = limit, os.open("/proc/self/statm", os.O_RDONLY)
        self._baseline: int | None = None
        self._samples = 0

    def after_batch(self, samples: int) -> str:
        """Return a warning if the worker has grown by more than the limit, and else an empty string."""
        _, resident, shared, *_ = map(int, os.pread(self._statm, 256, 0).split())
        private = (resident - shared) * mmap.PAGESIZE
        if self._baseline is None:
            self._baseline = private
            return ""
        self._samples += samples
        if (grown := private - self._baseline) <= self._limit:
            return ""
        return (
            f"a worker grew by {format_bytes(grown)} over {self._samples:,} samples, "
            f"{format_bytes(grown / max(1, self._samples))} per sample: the dataset's code probably leaks memory"
        )
