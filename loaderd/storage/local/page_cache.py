"""Keep a fixed part of each file in the page cache, and the rest out of it.

A hash of each stripe of a file decides on which side it lies. Workers, ranks and later runs thus agree without talking,
and a changed share moves only the stripes at its edge.
"""

import os
from typing import Any

import numpy as np

STRIPE_BYTES = 4 * 2**20
VISIT_MARKS = 2**20
_GOLDEN = 0.6180339887498949  # its multiples spread evenly, so any subset of the data gets its share
_FILE_STRIDE = 1_000_003


class Evictor:
    """Takes the bypassing `share` of one field out of the page cache.

    A stripe goes whole at its first visit. Pages that other programs have left there crowd out the resident ones, and
    the kernel may hold them in pieces that no smaller range drops. Stripes may share a mark, and then only one goes.
    """

    def __init__(self) -> None:
        self._is_visited = np.zeros(VISIT_MARKS, bool)

    def after_bypassing(self, fds: dict[int, int], files: np.ndarray, offsets: np.ndarray, share: float) -> None:
        """Clear the stripes that direct reads have visited. A block may have taken some into a resident stripe."""
        marks = _stripes(files, offsets) % VISIT_MARKS
        is_first = ~self._is_visited[marks] & is_bypassing(files, offsets, share)
        self._is_visited[marks[is_first]] = True
        starts = offsets[is_first] // STRIPE_BYTES * STRIPE_BYTES
        for file, start in set(zip(files[is_first].tolist(), starts.tolist(), strict=True)):
            _evict(fds[file], start, STRIPE_BYTES)

    def after_reading(self, fd: int, file: int, offset: int, size: int, share: float) -> None:
        """Drop a range that came through the page cache, if it should have bypassed it."""
        if not is_bypassing(file, offset, share):
            return
        _evict(fd, offset, size)
        if not self._is_visited[mark := _stripes(file, offset) % VISIT_MARKS]:
            self._is_visited[mark] = True
            _evict(fd, offset // STRIPE_BYTES * STRIPE_BYTES, STRIPE_BYTES)


def is_bypassing(files: Any, offsets: Any, share: float) -> Any:
    """Whether these places belong to that share of a field which is not resident. Arrays give a mask."""
    return _stripes(files, offsets) * _GOLDEN % 1 < share


def resident_part(
    files: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Cut a bypassing stripe off either end of these runs. Their first and last offsets cross if nothing is left."""
    after_first, before_last = (firsts // STRIPE_BYTES + 1) * STRIPE_BYTES, lasts // STRIPE_BYTES * STRIPE_BYTES - 1
    return (
        np.where(is_bypassing(files, firsts, share), after_first, firsts),
        np.where(is_bypassing(files, lasts, share), before_last, lasts),
    )


def _stripes(files: Any, offsets: Any) -> Any:
    return 1 + offsets // STRIPE_BYTES + np.multiply(files, _FILE_STRIDE, dtype=np.int64)


def _evict(fd: int, offset: int, size: int) -> None:
    """Drop a range from the page cache, except for the pages that it shares with its neighbours."""
    if size:
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)
