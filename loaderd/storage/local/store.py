"""List, identify and open the files of local and mounted file systems."""

import errno
import os
from collections.abc import Sequence
from stat import S_ISDIR, S_ISREG

from loaderd.storage import confinement
from loaderd.storage.file import Stat
from loaderd.storage.local.file import LocalFile, broken_link_in, stat_of, unreachable
from loaderd.storage.local.range_reader import LocalRangeReader
from loaderd.storage.store import FolderEntries, Store, irregular

_ABSENT = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG


class LocalStore(Store):
    """The store for every path that is no URL."""

    range_reader = LocalRangeReader

    def list(self, folder: str) -> FolderEntries | None:
        confinement.check_allowed(folder)
        folders, files, links = found = FolderEntries([], [], [])
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    (links if entry.is_symlink() else folders if entry.is_dir() else files).append(entry.name)
        except OSError as error:
            if any(found):  # it has gone while it was being listed
                raise unreachable(folder, error) from None
            _confirm_absence(folder, error)
            return None
        return found

    def stat(self, path: str) -> Stat | None:
        if (status := _status(path)) and not S_ISREG(status.st_mode):
            raise irregular(path)
        return stat_of(status) if status else None

    def open(self, path: str) -> LocalFile:
        return LocalFile(path)

    def read_start(self, path: str, buffers: Sequence[memoryview | bytearray]) -> int:
        if confinement.is_confined():
            return super().read_start(path, buffers)
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a folder or a pipe fails the read, so it needs no fstat
        try:
            return os.preadv(fd, buffers, 0)
        finally:
            os.close(fd)

    def is_folder(self, path: str) -> bool:
        return (status := _status(path)) is not None and S_ISDIR(status.st_mode)

    def exists(self, path: str) -> bool:
        return "\0" not in path and _status(path, follow_symlinks=False) is not None

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def check_allowed(self, path: str) -> None:
        confinement.check_allowed(path)


def _status(path: str, *, follow_symlinks: bool = True) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)
    except OSError as error:
        _confirm_absence(path, error)
        return None


def _confirm_absence(path: str, error: OSError) -> None:
    """Raise unless the error shows that nothing lies at the path. Behind a broken link, nobody can tell."""
    if error.errno not in _ABSENT:
        raise unreachable(path, error) from None
    if broken := broken_link_in(path):
        raise broken from None
