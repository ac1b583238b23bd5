"""The last bytes of a decoded cache, in which the ranks that share it add up the memory that each brings.

│ total │ pid, bytes │ pid, bytes │ ... │      a pid of 0 marks a free entry
"""

import os
import struct

from loaderd.system.locks import BRIEF_POLLS, LockWaiter, unlock

ENTRIES = 128  # further ranks use the cache, but bring nothing
_TOTAL, _ENTRY = struct.Struct("d"), struct.Struct("qd")
TRAILER_BYTES = _TOTAL.size + ENTRIES * _ENTRY.size


def contribute(fd: int, pid: int, size: float) -> None:
    """Let the cache grow by `size` bytes for this process. Its largest offer counts, however many loaders it makes."""
    place = os.fstat(fd).st_size - TRAILER_BYTES
    LockWaiter(fd, BRIEF_POLLS).acquire(place)  # if its holder is stopped, one of the two contributions may be lost
    try:
        entries = _ENTRY.iter_unpack(os.pread(fd, TRAILER_BYTES - _TOTAL.size, place + _TOTAL.size))
        parts = {owner: part for owner, part in entries if owner}
        if pid in parts or len(parts) < ENTRIES:
            parts[pid] = max(size, parts.get(pid, 0))
        os.pwrite(fd, _TOTAL.pack(sum(parts.values())) + b"".join(_ENTRY.pack(*each) for each in parts.items()), place)
    finally:
        unlock(fd, place)


def set_total(fd: int, size: float) -> None:
    """Set the limit of a cache that no ranks pool."""
    os.pwrite(fd, _TOTAL.pack(size), os.fstat(fd).st_size - TRAILER_BYTES)


def pooled_bytes(trailer: memoryview) -> float:
    """Return the sum of the contributions."""
    return float(_TOTAL.unpack_from(trailer)[0])
