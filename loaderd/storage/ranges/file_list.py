"""One field's files, by the numbers that the index gives them."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from loaderd.errors import DataError
from loaderd.storage.file import SMALL_FILE_BYTES, File
from loaderd.storage.open_files import OPEN_FILES_LIMIT, FileKey, Opener, OpenFiles

if TYPE_CHECKING:
    from loaderd.storage.store import Store


class Paths(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> str: ...


class FileList:
    """Opens a field's files by number, through the process's cache of open files.

    `stamps` has a row for each file that the index has scanned: all of them, or none.
    """

    def __init__(self, store: Store, paths: Paths, stamps: np.ndarray, open_files: OpenFiles) -> None:
        self.store, self.paths, self.stamps, self._open_files = store, paths, stamps, open_files
        key = partial(_key, paths, stamps, store.open)
        self.key = lru_cache(OPEN_FILES_LIMIT)(key) if len(stamps) else key  # an unscanned file comes once an epoch
        self.opened_ahead: set[int] = set()

    def open(self, number: int) -> File:
        """Open a file anew, in any thread. The caller closes it."""
        return self.store.open(self.paths[number])

    def get(self, number: int) -> File:
        """Return the open file, which stays open until the next call."""
        return self._open_files.get(self.key(number))

    def borrow(self, number: int, opener: Opener | None = None) -> AbstractContextManager[File]:
        """Hold the file open for a block, in any thread. An `opener` replaces the store's."""
        key = self.key(number)
        return self._open_files.borrow(key._replace(opener=opener) if opener else key)

    def open_ahead(self, number: int) -> File:
        """Like `get`, for an unscanned file that `take` will soon be asked for."""
        self.opened_ahead.add(number)
        return self.get(number)

    def take(self, number: int) -> File:
        """Open an unscanned file, or take over the one that was opened ahead. The caller closes it."""
        self.opened_ahead.discard(number)
        return self._open_files.take(self.key(number)) if self._open_files else self.open(number)

    def discard(self, numbers: Iterable[int]) -> None:
        """Close what was opened ahead for an earlier batch: such a file may have been replaced since."""
        self._open_files.discard(map(self.key, numbers))

    def check_unchanged(self, numbers: Iterable[int]) -> None:
        """Raise DataError unless each of these scanned files still has its stamp."""
        for key in map(self.key, numbers):
            self._open_files.get(key).check_unchanged(key.stamp)

    def check_whole(self, file: File, size: int) -> None:
        """Raise DataError if an unscanned file, which is always read whole, does not have `size` bytes."""
        if not len(self.stamps) and file.stat.size != size:
            raise DataError(file.path, f"it has {file.stat.size:,} bytes, not {size:,}", "Read it on its own")

    def prefetch_if_small(self, number: int) -> None:
        with self.open(number) as file:
            if file.stat.size <= SMALL_FILE_BYTES:
                file.prefetch(0, file.stat.size)


def _key(paths: Paths, stamps: np.ndarray, opener: Opener, number: int) -> FileKey:
    return FileKey(paths[number], tuple(stamps[number].tolist()) if len(stamps) else (), opener)
