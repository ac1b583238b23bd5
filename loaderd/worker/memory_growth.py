"""Measure whether a worker's memory has grown too much, as it does when user code leaks."""

import ctypes
import mmap
import os

from loaderd.system.sizes import format_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MMAP_THRESHOLD_CEILING = 32 * 2**20  # as far as glibc raises it by itself; it trims at twice that
_TRIMMING_FREE_BYTES = 2**16  # freeing less does not make it look at the heap's end


def release_free_heap() -> None:
    """Return the heap's free memory to the kernel.

    A trainer's freed memory is resident in its forks too, so a leak could fill it without showing as growth.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):  # glibc's; musl keeps little free memory
        return
    libc.malloc_trim(0)
    is_tuned = "_threshold=" in os.environ.get("GLIBC_TUNABLES", "")
    if not (is_tuned or os.environ.keys() & {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"}):
        # `malloc_trim` skips the end of a thread's own heap, which a main thread also has after a failed allocation.
        libc.mallopt(_M_TRIM_THRESHOLD, 0)
        bytearray(_TRIMMING_FREE_BYTES)  # freeing it trims that end
        # Once one threshold is set, glibc adapts neither, and low ones cost page faults for every large array.
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_THRESHOLD_CEILING)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_CEILING)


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
