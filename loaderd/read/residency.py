"""Which part of a dataset lives in the page cache. The rest is kept out, so that it cannot evict that part.

A cache that evicts is nearly useless under a shuffle: a sample comes again only after all the others. The choice
depends on nothing but the files and the free memory, so workers, ranks and later runs agree on it without talking.
"""

from __future__ import annotations

import mmap
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from loaderd.index.model import NONE, FileTable, Index, layout_from_text
from loaderd.protocol.declaration import Windows
from loaderd.storage.open_files import forget
from loaderd.system.limits import available_memory, resident_limit

USABLE_SHARE = 0.95  # of the available memory; the kernel starts evicting before it is full
RESERVED_BYTES = 128 * 2**20  # for the pages of programs and libraries, which count as available too
REVIEW_S = 1.0
STRIPE_BYTES = 4 * 2**20
SIZES_SAMPLED = 4
VISIT_MARKS = 2**20
_GOLDEN = 0.6180339887498949  # its multiples spread evenly, so any subset of the data gets its share
_FILE_STRIDE = 1_000_003

_Files = tuple[str, str]  # a root and a pattern; fields that read the same files share their pages


class Residency:
    def __init__(self, index: Index, names: list[str]) -> None:
        self._limit = resident_limit()
        used: Counter[_Files] = Counter()
        stored: dict[_Files, int] = {}
        selected = index.selection.count / index.part_runs.count
        for part in index.parts:
            for table in map(part.fields.__getitem__, names):
                if isinstance(table, FileTable) and not table.is_held.all():
                    stored[_files_of(table)] = _stored_bytes(table)
                    used[_files_of(table)] += int(selected * _used_bytes(table, part.groups.count))
        # The smallest come first: a byte of theirs saves the most reads.
        self._needs = sorted((max(1, min(size, used[files])), files) for files, size in stored.items())
        self._shares: dict[_Files, float] = {}
        self._reviewed_at = -REVIEW_S

    def share(self, table: FileTable) -> float:
        """How much of the field is resident. It follows the memory that other programs leave."""
        if time.monotonic() - self._reviewed_at >= REVIEW_S:
            with suppress(OSError):  # no descriptor is free to read the limits with, so the last shares stand
                self._review()
        return self._shares.get(_files_of(table), 1.0)

    def _review(self) -> None:
        room = min(self._limit, available_memory() * USABLE_SHARE - RESERVED_BYTES)
        for size, files in self._needs:
            self._shares[files] = min(1.0, max(0.0, room / size))
            room -= size
        self._reviewed_at = time.monotonic()


class Evictor:
    """Takes a field's passing part out of the page cache.

    A stripe goes whole at its first visit. Pages that other programs have left there crowd out the resident ones, and
    the kernel may hold them in pieces that no smaller range drops. Stripes may share a mark, and then only one goes.
    """

    def __init__(self, passing_share: Callable[[], float]) -> None:
        self._passing_share = passing_share
        self._is_visited = np.zeros(VISIT_MARKS, bool)

    def after_bypassing(self, fds: dict[int, int], files: np.ndarray, offsets: np.ndarray) -> None:
        """For reads that went past the page cache. A block may have taken some of them into a resident stripe."""
        marks = _stripes(files, offsets) % VISIT_MARKS
        is_first = ~self._is_visited[marks] & is_passing(files, offsets, self._passing_share())
        self._is_visited[marks[is_first]] = True
        starts = offsets[is_first] // STRIPE_BYTES * STRIPE_BYTES
        for file, start in set(zip(files[is_first].tolist(), starts.tolist(), strict=True)):
            forget(fds[file], start, STRIPE_BYTES)

    def after_reading(self, fd: int, file: int, offset: int, size: int) -> None:
        """For a range that came through the page cache, because it could not pass it."""
        if not (share := self._passing_share()) or not is_passing(file, offset, share):
            return
        forget(fd, offset, size)
        if not self._is_visited[mark := _stripes(file, offset) % VISIT_MARKS]:
            self._is_visited[mark] = True
            forget(fd, offset // STRIPE_BYTES * STRIPE_BYTES, STRIPE_BYTES)


def is_passing(files: Any, offsets: Any, share: float) -> Any:
    """Whether these places belong to that share of a field which is not resident. Arrays give a mask."""
    return _stripes(files, offsets) * _GOLDEN % 1 < share


def resident_part(
    files: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """The first and last offsets of these runs, without a passing stripe at either end. They cross if none is left."""
    after_first, before_last = (firsts // STRIPE_BYTES + 1) * STRIPE_BYTES, lasts // STRIPE_BYTES * STRIPE_BYTES - 1
    return (
        np.where(is_passing(files, firsts, share), after_first, firsts),
        np.where(is_passing(files, lasts, share), before_last, lasts),
    )


def _stripes(files: Any, offsets: Any) -> Any:
    return 1 + offsets // STRIPE_BYTES + np.multiply(files, _FILE_STRIDE, dtype=np.int64)


def _files_of(table: FileTable) -> _Files:
    return table.files.prefix, table.spec.path


def _stored_bytes(table: FileTable) -> int:
    if len(table.stamps):
        return int(table.stamps[:, 0].sum()) + len(table.files) * mmap.PAGESIZE // 2
    sizes = []
    for file in range(0, len(table.files), -(-len(table.files) // SIZES_SAMPLED) or 1):
        with suppress(OSError):
            sizes.append(-(-os.stat(table.files[file]).st_size // mmap.PAGESIZE) * mmap.PAGESIZE)
    return int(np.mean(sizes or [0]) * len(table.files))


def _used_bytes(table: FileTable, samples: int) -> int:
    """A file may hold much that the field never reads, but only samples of one size say how much."""
    has_windows = any(isinstance(step, Windows) for step in table.spec.operations)
    if has_windows or not len(forms := table.form[table.file != NONE]) or forms[0] == NONE or np.ptp(forms):
        return _stored_bytes(table)
    return samples * layout_from_text(table.example).nbytes
