"""An open local file, and why one cannot be opened."""

import errno
import os
from collections.abc import Sequence
from functools import cached_property
from stat import S_ISREG

from loaderd.errors import DataError, ShortageError
from loaderd.storage.confinement import check_allowed, check_resolved, is_confined
from loaderd.storage.file import File, Stamp, Stat
from loaderd.storage.store import irregular, no_such_file
from loaderd.system.shortage import shortage_behind

# The kernel silently shortens a longer request to the device's read-ahead size, which can be as small as this.
ADVICE_BYTES = 128 * 2**10


class LocalFile(File):
    """A regular file that this process is allowed to read."""

    fd: int

    def __init__(self, path: str) -> None:
        try:
            self.path, self.fd = path, _open(path)
        except OSError as error:
            check_allowed(path)
            raise unreachable(path, error) from None
        try:
            if is_confined():
                check_resolved(path, os.readlink(f"/proc/self/fd/{self.fd}"))
            self._status = os.fstat(self.fd)
            if not S_ISREG(self._status.st_mode):
                raise irregular(path)
        except BaseException as error:
            os.close(self.fd)
            if isinstance(error, OSError):
                raise unreachable(path, error) from None
            raise

    @cached_property
    def stat(self) -> Stat:  # type: ignore[override]
        return stat_of(self._status)  # only on demand, since it costs a tenth of reading a small file

    def readv(self, offset: int, buffers: Sequence[memoryview | bytearray]) -> int:
        return os.preadv(self.fd, buffers, offset)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.fd, size, offset)
        return data if len(data) == size or offset + len(data) >= self.stat.size else super().read(offset, size)

    def current_stat(self) -> Stat:
        return stat_of(os.fstat(self.fd))

    def check_unchanged(self, stamp: Stamp) -> None:
        status = os.fstat(self.fd)  # without a Stat, since a batch may check hundreds of files
        if (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino) != stamp[:-1]:
            super().check_unchanged(stamp)

    def prefetch(self, offset: int, size: int) -> None:
        advise(self.fd, offset, size)

    def expect_random_reads(self) -> None:
        os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_RANDOM)

    def close(self) -> None:
        os.close(self.fd)


def advise(fd: int, offset: int, size: int) -> None:
    """Have the kernel start reading a range into the page cache."""
    if 0 < size <= ADVICE_BYTES:  # the usual case, for which a loop would cost as much as the call
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_WILLNEED)
        return
    for start in range(offset, offset + size, ADVICE_BYTES):
        os.posix_fadvise(fd, start, min(ADVICE_BYTES, offset + size - start), os.POSIX_FADV_WILLNEED)


def stat_of(status: os.stat_result) -> Stat:
    return Stat(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino % 2**63)  # it must fit int64


def unreachable(path: str, error: OSError) -> DataError | ShortageError:
    """Explain why a file or a folder could not be opened."""
    if shortage := shortage_behind(error, f"{path} cannot be opened"):
        return shortage
    if isinstance(error, FileNotFoundError):
        return broken_link_in(path) or no_such_file(path)
    if error.errno == errno.ELOOP:
        return DataError(path, "it is reached through a cycle of links", "Remove or correct the link")
    return DataError(path, f"it cannot be read: {error.strerror}", "Check its permissions and its file system")


def broken_link_in(absent: str) -> DataError | None:
    """Name the link to nothing, if that is why a path does not exist. Its target may only be unmounted."""
    link = absent.rstrip("/")
    while not os.path.islink(link):
        if link == (above := os.path.dirname(link)) or os.path.exists(above):
            return None
        link = above
    if os.path.exists(link):
        return None
    cause = f"it is a link to {os.readlink(link)}, which does not exist"
    return DataError(link, cause, "Fetch or mount the link's target, or remove the link")


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang the open
    except BlockingIOError:
        pass
    # Samba or an NFS server holds a lease, and has now been told to give it up. The kernel bounds this wait.
    check_allowed(path)
    return os.open(path, os.O_RDONLY)
