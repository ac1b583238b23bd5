"""The interface of a place where files lie."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from loaderd.errors import DataError
from loaderd.storage.file import File, Stat
from loaderd.storage.ranges.reader import RangeReader

Buffers = Sequence[memoryview | bytearray]
Read = tuple[File, int, memoryview]  # an open file, an offset, and what to fill from there on


class FolderEntries(NamedTuple):
    """The names in a folder, in any order."""

    folders: list[str]
    files: list[str]
    links: list[str]  # only a further call, `is_folder`, tells which of the two each is


class Store(ABC):
    """Lists, identifies and opens files by their whole paths. Many threads may call it at once.

    Absence is an answer. Any other failure, a broken link too, is a DataError that names the path, or a ShortageError.
    """

    range_reader: type[RangeReader] = RangeReader  # this one works on any store; a subclass may be quicker
    is_remote = False  # each read is a request, and the store itself has many under way
    can_list = True  # if not, `list` raises and nothing is a folder

    @abstractmethod
    def list(self, folder: str) -> FolderEntries | None:
        """Return what a folder holds, or None if there is no such folder."""

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """Return a file's identity, or None if it does not exist."""

    @abstractmethod
    def open(self, path: str) -> File:
        """Open a file for reading. Raises `no_such_file` if it does not exist."""

    def stat_all(self, paths: Sequence[str]) -> Sequence[Stat | None]:
        """Like `stat`, for many files at once."""
        return list(map(self.stat, paths))

    def read_start(self, path: str, buffers: Buffers) -> int:
        """Open a file, fill the buffers from its start as `File.readv` does, and close it. It may raise any OSError."""
        with self.open(path) as file:
            return file.readv(0, buffers)

    def read_starts(self, paths: Sequence[str], buffers: Sequence[Buffers]) -> Sequence[int]:
        """Like `read_start`, for many files at once."""
        return list(map(self.read_start, paths, buffers))

    def read_all(self, reads: Sequence[Read]) -> None:
        """Like `File.read_into`, for many ranges of files that this store has opened."""
        for file, offset, out in reads:
            file.read_into(offset, out)

    def is_folder(self, path: str) -> bool:
        return self.list(path) is not None

    def is_reachable_folder(self, path: str) -> bool:
        """Like `is_folder`, but False where that cannot be found out, as for a broken link."""
        with suppress(DataError):
            return self.is_folder(path)
        return False

    def exists(self, path: str) -> bool:
        """Whether the name is taken, even by something that cannot be read."""
        return self.stat(path) is not None or self.is_folder(path)

    def resolve(self, path: str) -> str:
        """Return the path with its links followed."""
        return path

    def check_allowed(self, path: str) -> None:  # noqa: B027
        """Raise DataError if this process may not read the path. `list` and `open` check that themselves."""


def no_such_file(path: str) -> DataError:
    return DataError(path, "the file does not exist", "Restore it, or declare the dataset without it")


def irregular(path: str) -> DataError:
    return DataError(path, "it is not a regular file", "Narrow the pattern so that it matches only data files")


def is_hidden(name: str) -> bool:
    """Whether wildcards pass over this name."""
    return name[:1] == "." or name in ("__MACOSX", "lost+found")
