"""Locks between workers, each on one byte of a shared file. The kernel releases those of a worker that dies."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def locked(fd: int, number: int) -> Iterator[None]:
    """Hold the exclusive lock on byte `number` of the file during the block, waiting for it if necessary."""
    fcntl.lockf(fd, fcntl.LOCK_EX, 1, number)
    try:
        yield
    finally:
        unlock(fd, number)


def try_lock(fd: int, number: int) -> bool:
    """Take the lock on byte `number` without waiting. Returns False if another process holds it."""
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
    except BlockingIOError:
        return False
    return True


def unlock(fd: int, number: int, count: int = 1) -> None:
    """Release the locks on `count` bytes, from byte `number` on."""
    fcntl.lockf(fd, fcntl.LOCK_UN, count, number)
