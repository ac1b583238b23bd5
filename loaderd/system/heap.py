"""Return the heap's free memory to the kernel."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MMAP_THRESHOLD_CEILING = 32 * 2**20  # as far as glibc raises it by itself; it trims at twice that
_TRIMMING_FREE_BYTES = 2**16  # freeing less does not make it look at the heap's end


def release_free_heap() -> None:
    """Have glibc return what it has kept of freed memory."""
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
