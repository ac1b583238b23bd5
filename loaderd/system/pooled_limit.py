"""The last bytes of a decoded cache, in which the ranks that share it add up the memory that each brings."""

import os
import struct

from loaderd.system.locks import LockWaiter, unlock

_TOTAL = struct.Struct("d")
TRAILER_BYTES = _TOTAL.size


def contribute(fd: int, size: float) -> None:
    """Let the cache grow by `size` more bytes. Nothing is taken back, since nothing is evicted."""
    place = os.fstat(fd).st_size - TRAILER_BYTES
    LockWaiter(fd).acquire(place)  # if its holder is stopped, one of the two contributions may be lost
    try:
        os.pwrite(fd, _TOTAL.pack(pooled_bytes(os.pread(fd, TRAILER_BYTES, place)) + size), place)
    finally:
        unlock(fd, place)


def pooled_bytes(trailer: bytes | memoryview) -> float:
    """Return the sum of the contributions."""
    return float(_TOTAL.unpack(trailer)[0])
