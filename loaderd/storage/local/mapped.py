"""Gather samples from memory maps. That spares a system call for each, and glibc copies faster than the kernel.

Only workers may do this: touching a map of a file that has been truncated is SIGBUS. The batch is then redone by
reading, which reports the cause.
"""

import mmap
import resource

import numpy as np

from loaderd.storage.byte_runs import copy_pieces, end_to_end
from loaderd.system.mapping import map_into, reserve_addresses

ROW_BYTES_LIMIT = 256 * 2**10  # a row that has left the cache costs a wait for each of its pages
MAPPED_FILES_LIMIT = 1024  # for each field; a process may have some 65,000 maps
# Page tables live as long as their map, and each fault may add 4 KiB of them, so a huge map is renewed now and then.
RENEWAL_FAULTS = 8192
KEPT_BYTES = 16 * 2**30  # a map of up to this size cannot have more than those anyway


class MappedFiles:
    """Maps a field's files side by side in one stretch of addresses, so that one NumPy index reaches them all."""

    def __init__(self, sizes: np.ndarray) -> None:
        self._bases = end_to_end(-(-sizes // mmap.PAGESIZE) * mmap.PAGESIZE)
        self._memory: np.ndarray | None = None
        self._is_mapped = np.zeros(len(sizes), bool)
        self._faults = 0

    def lacking(self, files: np.ndarray) -> list[int]:
        """Return those of these files that are not mapped."""
        return list(files[~self._is_mapped[files]].tolist())

    def add(self, file: int, fd: int) -> None:
        """Map a file, whose size the caller has checked."""
        if self._memory is None:
            self._memory = reserve_addresses(int(self._bases[-1]))
        map_into(self._memory[self._bases[file] : self._bases[file + 1]], fd)
        self._is_mapped[file] = True

    def gather(
        self, files: np.ndarray, offsets: np.ndarray, out: np.ndarray, places: np.ndarray, sizes: np.ndarray
    ) -> None:
        """Copy so many bytes from each offset of each file to the matching place of `out`."""
        assert self._memory is not None
        faults = _faults()
        copy_pieces(self._memory, self._bases[files] + offsets, out, places, sizes)
        self._faults += _faults() - faults
        if self._faults > RENEWAL_FAULTS and len(self._memory) > KEPT_BYTES:
            self._memory, self._faults = None, 0
            self._is_mapped[:] = False


def _faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_minflt + usage.ru_majflt
