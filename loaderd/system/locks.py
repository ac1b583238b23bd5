"""Locks between processes, each on one byte of a shared file. The kernel releases those of a process that dies."""

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager

from loaderd.system.processes import ProcessState, state_of

SHORTEST_POLL_S, LONGEST_POLL_S = 0.0001, 0.02
# A holder that has slept through so many of the longest polls counts as frozen. Where its work is quick to do again,
# few are enough, and a batch's timeout may allow no more.
STALLED_POLLS, BRIEF_POLLS = 250, 15
_FLOCK = struct.Struct("hhqqi0q")  # type, whence, start, length, pid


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


class LockWaiter:
    """Waits for locks that another rank may hold, but not for one that a signal has stopped or a cgroup has frozen."""

    def __init__(self, borrowed_fd: int, stalled_polls: int) -> None:
        self._fd, self._stalled_polls = borrowed_fd, stalled_polls
        self._frozen: set[tuple[int, ProcessState]] = set()

    def acquire(self, number: int) -> bool:
        """Take the lock on byte `number`. Returns False, without it, if its holder is not getting on."""
        delay_s, seen, unchanged = SHORTEST_POLL_S, None, 0
        while not try_lock(self._fd, number):
            if delay_s == LONGEST_POLL_S:
                holder = (pid := self._holder_of(number)), (state := state_of(pid))
                seen, unchanged = holder, unchanged + 1 if holder == seen and state.letter != "R" else 0
                if unchanged >= self._stalled_polls:
                    self._frozen.add(holder)
                if state.letter == "T" or holder in self._frozen:
                    return False
            time.sleep(delay_s)
            delay_s = min(delay_s * 1.5, LONGEST_POLL_S)
        return True

    def _holder_of(self, number: int) -> int:
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, number, 1, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_GETLK, question))[-1])
