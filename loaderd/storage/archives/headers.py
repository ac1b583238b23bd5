"""Read the headers that lie between an archive's members."""

from collections.abc import Iterable
from itertools import pairwise

from loaderd.storage.file import File

WINDOW_BYTES = 8 * 2**10  # are read at a time, which spans the headers of a few small members
APART_BYTES = 256 * 2**10  # closer headers are left to the store's own read-ahead


class HeaderReader:
    """Reads small pieces of a file in ascending order. Those that lie close together share a call."""

    def __init__(self, file: File) -> None:
        self._file, self._start, self._window = file, 0, b""

    def prefetch(self, offsets: Iterable[int]) -> None:
        """Start reading those of these headers that lie far from the one before."""
        for previous, offset in pairwise(offsets):
            if previous + APART_BYTES < offset and 0 <= offset < self._file.stat.size:
                self._file.prefetch(offset, min(WINDOW_BYTES, self._file.stat.size - offset))

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes, or as many as there are before the file's end."""
        if not 0 <= (at := offset - self._start) <= len(self._window) - size:
            if not 0 <= offset < self._file.stat.size:
                return b""
            self._start, self._window, at = offset, self._file.read(offset, max(size, WINDOW_BYTES)), 0
        return self._window[at : at + size]
