"""The file in which all processes count the cache's bytes, and whose lock lets one of them add or evict entries."""

import errno
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from loaderd.storage.cache.folder import make
from loaderd.system.cache_files import digest
from loaderd.system.descriptors import closing_fd
from loaderd.system.locks import STALLED_POLLS, LockWaiter

_RECORD = struct.Struct("<16sqd16s")  # the boot that wrote it, then a Ledger's attributes
_turn = threading.Lock()  # a file's lock does not keep a process's own threads apart


class Stalled(Exception):
    """The process that holds the lock is stopped or frozen."""


class Ledger:
    """The ledger's content. A change lasts once it is saved.

    Attributes:
        is_current: False if it is new or damaged, or the machine has restarted since. The rest is then zero.
        used: The bytes that the cache takes, or more.
        next_sweep: The time until which a sweep would find nothing to evict, as long as `claims` stays the same.
        claims: A digest of the claims that were held at the last sweep.
    """

    used: int
    next_sweep: float
    claims: bytes

    def __init__(self, borrowed_fd: int) -> None:
        if os.fstat(borrowed_fd).st_uid != os.geteuid():  # the folder was deleted, and another user has made it again
            raise PermissionError(errno.EACCES, "it belongs to another user")
        self._fd, record = borrowed_fd, os.pread(borrowed_fd, _RECORD.size, 0)
        self.is_current = len(record) == _RECORD.size and record.startswith(_boot())
        _, self.used, self.next_sweep, self.claims = _RECORD.unpack(record if self.is_current else bytes(_RECORD.size))

    def save(self) -> None:
        os.pwrite(self._fd, _RECORD.pack(_boot(), self.used, self.next_sweep, self.claims), 0)


@contextmanager
def locked_ledger(folder: str) -> Iterator[Ledger]:
    """Lock and read the ledger. It is opened anew each time, since the folder may have been deleted.

    Raises Stalled or OSError.
    """
    with _turn, closing_fd(fd := _open(folder)):
        if not LockWaiter(fd, STALLED_POLLS).acquire(0):
            raise Stalled
        yield Ledger(fd)


def is_current(folder: str) -> bool:
    """Return the ledger's `is_current`, without waiting for another process."""
    with _turn, suppress(OSError), closing_fd(fd := os.open(f"{folder}/ledger", os.O_RDONLY)):
        return Ledger(fd).is_current
    return False


def _open(folder: str) -> int:
    try:
        return os.open(f"{folder}/ledger", os.O_RDWR)
    except FileNotFoundError:
        make(folder)
        return os.open(f"{folder}/ledger", os.O_RDWR | os.O_CREAT, 0o600)


@cache
def _boot() -> bytes:
    """Identify this run of the kernel. Where a sandbox hides that, all runs count as one."""
    with suppress(FileNotFoundError, PermissionError):
        return digest(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    return digest(b"")


def _forget_other_threads() -> None:
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_forget_other_threads)
