"""Gather small rows from memory maps. A system call for each would cost several times their copy.

Only workers may do this: touching a map of a file that has been truncated is SIGBUS. The batch is then redone by
reading, which reports the cause.
"""

from __future__ import annotations

import mmap
import resource

import numpy as np

from loaderd.protocol.memory import map_into, reserve_addresses
from loaderd.worker.grouping import run_begins

ROW_BYTES_LIMIT = 256 * 2**10  # a larger row is read about as fast
RUN_BYTES = 16 * 2**10  # from this size on, a copy of its own beats NumPy's gather
MAPPED_FILES_LIMIT = 1024  # for each field; a process may have some 65,000 maps
# Page tables live as long as their map, and each fault may add 4 KiB of them, so a huge map is renewed now and then.
RENEWAL_FAULTS = 8192
KEPT_BYTES = 16 * 2**30  # a map of up to this size cannot have more than those anyway
_SLAB_BYTES = 256 * 2**10  # NumPy gathers through a buffer, which should stay in the processor's cache


class MappedFiles:
    """A field's files side by side in one stretch of addresses, so that one NumPy index reaches them all."""

    def __init__(self, sizes: np.ndarray) -> None:
        self._bases = np.concatenate([[0], np.cumsum(-(-sizes // mmap.PAGESIZE) * mmap.PAGESIZE)])
        self._memory: np.ndarray | None = None
        self._is_mapped = np.zeros(len(sizes), bool)
        self._faults = 0

    def lacks(self, file: int) -> bool:
        return not self._is_mapped[file]

    def add(self, file: int, fd: int) -> None:
        """The caller has checked the file's size."""
        if self._memory is None:
            self._memory = reserve_addresses(int(self._bases[-1]))
        map_into(self._memory[self._bases[file] : self._bases[file + 1]], fd)
        self._is_mapped[file] = True

    def gather(self, files: np.ndarray, offsets: np.ndarray, out: np.ndarray, places: np.ndarray, size: int) -> None:
        assert self._memory is not None
        faults = _faults()
        copy_runs(self._memory, self._bases[files] + offsets, out, places, size)
        self._faults += _faults() - faults
        if self._faults > RENEWAL_FAULTS and len(self._memory) > KEPT_BYTES:
            self._memory, self._faults = None, 0
            self._is_mapped[:] = False


def copy_runs(source: np.ndarray, offsets: np.ndarray, out: np.ndarray, places: np.ndarray, size: int) -> None:
    """Copy `size` bytes from each offset of `source` to the matching place of `out`."""
    if not size or not len(offsets):
        return
    is_joined = len(offsets) > 1 and offsets[1] - offsets[0] == size == places[1] - places[0]
    if size >= RUN_BYTES or is_joined:
        begins = run_begins((offsets[1:] == offsets[:-1] + size) & (places[1:] == places[:-1] + size))
        if len(begins) * RUN_BYTES <= len(offsets) * size:
            runs = np.stack([offsets[begins], places[begins], (np.append(begins[1:], len(offsets)) - begins) * size], 1)
            into, given = out.data, source.data
            for offset, place, length in runs.tolist():
                into[place : place + length] = given[offset : offset + length]
            return
    source, out, step = _runs_of(source, size), _runs_of(out, size), max(1, _SLAB_BYTES // size)
    for first in range(0, len(offsets), step):
        out[places[first : first + step]] = source[offsets[first : first + step]]


def _runs_of(memory: np.ndarray, size: int) -> np.ndarray:
    """Element i is the `size` bytes from byte i on."""
    return np.ndarray(len(memory) - size + 1, f"V{size}", memory, strides=(1,))


def _faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_minflt + usage.ru_majflt
