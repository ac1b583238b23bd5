"""Measure whether a worker's memory has grown too much, as it does when user code leaks."""

import mmap
import os
from resource import RUSAGE_SELF, getrusage

from loaderd.system.sizes import format_bytes
from loaderd.system.usage import COPY_ON_WRITE, CopiedPages

COPY_STEPS = 8  # in which copied pages are counted up to the limit


class MemoryGrowth:
    """Checks a worker's private memory, with the pages that it has copied from the trainer, for growth beyond `limit`.

    Growth counts from the end of the first batch, which loads libraries and fills caches.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._statm = limit, os.open("/proc/self/statm", os.O_RDONLY)
        self._copied: CopiedPages | None = None
        self.resident_bytes = self._baseline = self._samples = 0

    def after_batch(self, samples: int) -> str:
        """Return a warning if the worker has grown by more than the limit, and else an empty string."""
        _, resident, shared, *_ = map(int, os.pread(self._statm, 256, 0).split())
        self.resident_bytes, page_faults = (resident - shared) * mmap.PAGESIZE, getrusage(RUSAGE_SELF).ru_minflt
        if self._copied is None:
            self._baseline = self.resident_bytes
            self._copied = CopiedPages(os.getpid(), page_faults, self._limit // COPY_STEPS)
            return ""
        self._samples += samples
        self._copied.update(page_faults)
        if (grown := self.resident_bytes - self._baseline + self._copied.bytes) <= self._limit:
            return ""
        cause = COPY_ON_WRITE if self._copied.bytes > grown / 2 else "the dataset's code probably leaks memory"
        return (
            f"a worker grew by {format_bytes(grown)} over {self._samples:,} samples, "
            f"{format_bytes(grown / max(1, self._samples))} per sample: {cause}"
        )
