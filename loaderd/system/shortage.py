"""Tell a machine that has run short from data that is at fault, and wait for the machine to recover.

A shortage says nothing about a sample, so it is never a DataError, and `on_error="skip"` never passes over it.
"""

import errno
import math
import mmap
import os
import resource
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from loaderd.errors import LoaderError, OutageError, ShortageError, printable
from loaderd.system.causes import causes
from loaderd.system.descriptors import O_PATH

RETRY_DELAYS_S = (0.0, 0.1, 0.4, 1.0)
THREAD_EXIT_WAIT_S = 1.0  # it takes microseconds, unless the machine is very busy
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # from NFS, Lustre, FUSE and Cray's DVS

NO_MEMORY = "memory has run out. Use a smaller batch_size or fewer workers, or raise the memory limit."
NO_THREADS = (
    "no further thread or process can be started. "
    "Use fewer workers, or raise the limit (ulimit -u, TasksMax=, the container's pids limit, or ulimit -v for stacks)."
)
NO_DESCRIPTORS = (
    "a process has too many open files. "
    "Close some, use fewer loaders or workers, or raise the limit (ulimit -n, LimitNOFILE=)."
)
_BY_ERRNO = {
    errno.EMFILE: NO_DESCRIPTORS,
    errno.ENFILE: "the machine has too many open files. End some programs, or raise fs.file-max.",
    errno.ENOMEM: NO_MEMORY,
    errno.ENOLCK: "no file lock is available. If the file system is NFS, check its lock service.",
    errno.EAGAIN: "a process could not be started, or another holds a lock or a lease. Try again, or check ulimit -u.",
}
# CPython, the dynamic linker, HDF5 and torch report these as text alone.
_BY_TEXT = {
    "can't start new thread": NO_THREADS,
    "Too many open files": NO_DESCRIPTORS,
    "Cannot allocate memory": NO_MEMORY,
    "memory allocation failed": NO_MEMORY,
}

_Result = TypeVar("_Result")


class ExcessiveRequest(MemoryError):
    """A request for more memory than the machine could ever grant, as a damaged file makes. It is no shortage."""


def shortage_behind(error: BaseException, failed: str = "loaderd cannot go on") -> ShortageError | None:
    """Find the shortage that caused `error`, however it was wrapped. `failed` begins the message."""
    for cause in causes(error):
        if isinstance(cause, ShortageError):
            return cause
        if lack := _lack_named_by(cause):
            return ShortageError(printable(f"{failed}: {lack}"))
    return None


def can_allocate(size: float = math.inf) -> bool:
    """Try to map `size` bytes, or half of the machine's memory if that is less, without touching them."""
    try:
        mmap.mmap(-1, int(min(size, os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE)), mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


@contextmanager
def naming_shortages(failed: str) -> Iterator[None]:
    """Turn an error that a shortage caused into a ShortageError, whose message begins with `failed`."""
    try:
        yield
    except ShortageError:
        raise
    except Exception as error:
        if shortage := shortage_behind(error, failed):
            raise ShortageError(*shortage.args) from error
        raise


@contextmanager
def starting_process(name: str) -> Iterator[None]:
    """Name the shortage that keeps a process from starting. Here EAGAIN can mean only one thing."""
    with naming_shortages(failed := f"{name} cannot start"):
        try:
            yield
        except BlockingIOError:
            raise ShortageError(f"{failed}: {NO_THREADS}") from None


def wait_out(attempt: Callable[[], _Result], make_room: Callable[[], None] = lambda: None) -> _Result:
    """Call `attempt` until it raises no ShortageError, for a second or two. `make_room` precedes each retry."""
    for delay_s in RETRY_DELAYS_S:
        try:
            return attempt()
        except OutageError:
            raise
        except ShortageError:
            pass
        make_room()
        time.sleep(delay_s)
    return attempt()


def descriptor_load(new_fd: int) -> float:
    """Estimate the share of this process's descriptor limit that is in use, from one that was just opened.

    It is a lower bound: the kernel hands out the lowest free number.
    """
    return new_fd / resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def require_descriptors(count: int) -> None:
    """Raise OSError unless this process can open `count` more files."""
    with ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open("/", O_PATH))


def require_threads(count: int) -> None:
    """Raise RuntimeError unless this process can start `count` more threads."""
    release = threading.Event()
    with ExitStack() as started:
        for _ in range(count):
            (thread := threading.Thread(target=release.wait, daemon=True)).start()
            started.callback(_end, thread, release)


def _end(thread: threading.Thread, release: threading.Event) -> None:
    release.set()
    thread.join()
    deadline = time.monotonic() + THREAD_EXIT_WAIT_S  # the kernel counts a thread for a moment after it was joined
    while os.path.exists(f"/proc/self/task/{thread.native_id}") and time.monotonic() < deadline:
        os.sched_yield()


def _lack_named_by(error: BaseException) -> str | None:
    """Return the message for the resource that this one exception says has run out, or None."""
    if isinstance(error, MemoryError):
        return None if isinstance(error, ExcessiveRequest) else NO_MEMORY
    if isinstance(error, OSError) and error.errno:
        return _BY_ERRNO.get(error.errno)
    if isinstance(error, OSError | RuntimeError | ImportError) and not isinstance(error, LoaderError):
        return next((lack for text, lack in _BY_TEXT.items() if text in str(error)), None)
    return None
