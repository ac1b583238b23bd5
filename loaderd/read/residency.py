"""Choose which part of a dataset lives in the page cache. The rest bypasses it, so that it cannot evict that part.

A cache that evicts is nearly useless under a shuffle: a sample comes again only after all the others. The choice
depends on nothing but the files and the free memory, so workers, ranks and later runs agree on it without talking.
"""

import mmap
import time
from collections import Counter
from contextlib import suppress

import numpy as np

from loaderd.errors import LoaderError
from loaderd.index.model import NONE, FileTable, Index, layout_from_text
from loaderd.protocol.declaration import Windows
from loaderd.storage.registry import store_for
from loaderd.system.limits import available_memory, resident_limit

USABLE_SHARE = 0.95  # of the available memory; the kernel starts evicting before it is full
RESERVED_BYTES = 128 * 2**20  # for the pages of programs and libraries, which count as available too
REVIEW_S = 1.0
SIZES_SAMPLED = 4

_Files = tuple[str, str]  # a root and a pattern; fields that read the same files share their pages


class Residency:
    """Divides the memory that the page cache may use among a dataset's fields."""

    def __init__(self, index: Index, names: list[str]) -> None:
        self._limit = resident_limit()
        used: Counter[_Files] = Counter()
        stored: dict[_Files, int] = {}
        selected = index.selection.count / index.part_runs.count
        for part in index.parts:
            for table in map(part.fields.__getitem__, names):
                if isinstance(table, FileTable) and not table.is_inlined.all():
                    stored[_files_of(table)] = _stored_bytes(table)
                    used[_files_of(table)] += int(selected * _used_bytes(table, part.groups.count))
        # The smallest come first: a byte of theirs saves the most reads.
        self._needs = sorted((max(1, min(size, used[files])), files) for files, size in stored.items())
        self._shares: dict[_Files, float] = {}
        self._reviewed_at = -REVIEW_S

    def share(self, table: FileTable) -> float:
        """Return the share of the field that may stay in the page cache. It follows the memory that others leave."""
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


def _files_of(table: FileTable) -> _Files:
    return table.files.prefix, table.spec.path


def _stored_bytes(table: FileTable) -> int:
    """Estimate the page cache that the field's files fill. Unscanned files are judged by a few of them."""
    if table.members:
        return table.members.cached_bytes
    if len(table.stamps):
        return int(table.stamps[:, 0].sum()) + len(table.files) * mmap.PAGESIZE // 2
    sizes = []
    for file in range(0, len(table.files), -(-len(table.files) // SIZES_SAMPLED) or 1):
        with suppress(LoaderError):
            if stat := store_for(table.files.prefix).stat(table.files[file]):
                sizes.append(-(-stat.size // mmap.PAGESIZE) * mmap.PAGESIZE)
    return int(np.mean(sizes or [0]) * len(table.files))


def _used_bytes(table: FileTable, samples: int) -> int:
    """Estimate the bytes that the field reads, which may be far fewer than its files hold.

    Only samples of one size say how many. Otherwise the files count whole.
    """
    has_windows = any(isinstance(step, Windows) for step in table.spec.operations)
    if has_windows or not len(forms := table.form[table.file != NONE]) or forms[0] == NONE or np.ptp(forms):
        return _stored_bytes(table)
    return samples * layout_from_text(table.example).nbytes
