"""The one way in which data files are opened, and the folders to which a shared daemon confines that."""

from __future__ import annotations

import fcntl
import os
import stat

from loaderd.errors import DataError, ShortageError
from loaderd.storage.local.confinement import check_allowed, check_resolved, is_confined
from loaderd.system.shortage import shortage_behind

Opened = tuple[int, os.stat_result]  # a descriptor, and the status of the file


def open_file(path: str, *, direct: bool = False) -> Opened:
    """A regular file, which the caller closes. Raises OSError if its file system refuses `direct`."""
    try:
        fd = _open(path)
    except OSError as error:
        check_allowed(path)
        raise unreachable(path, error) from None
    try:
        if is_confined():
            check_resolved(path, os.readlink(f"/proc/self/fd/{fd}"))
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(path, "it is not a regular file", "Narrow the pattern so that it matches only data files")
        if direct:
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    except BaseException:
        os.close(fd)
        raise
    return fd, status


def unreachable(path: str, error: OSError) -> DataError | ShortageError:
    """Explain why a file or a folder could not be opened."""
    if shortage := shortage_behind(error, f"{path} cannot be opened"):
        return shortage
    if isinstance(error, FileNotFoundError) and os.path.islink(path):
        return DataError(path, f"it is a link to {os.readlink(path)}, which does not exist", "Fetch the link's target")
    if isinstance(error, FileNotFoundError):
        return DataError(path, "the file does not exist", "Restore it, or declare the dataset without it")
    return DataError(path, f"it cannot be read: {error.strerror}", "Check its permissions and its file system")


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang the open
    except BlockingIOError:
        pass
    # Samba or an NFS server holds a lease, and has now been told to give it up. The kernel bounds this wait.
    check_allowed(path)
    return os.open(path, os.O_RDONLY)
