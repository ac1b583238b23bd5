"""Read what the kernel counts for a process: its memory, its reads and its time.

A counter is 0 if it cannot be read, since the process may have ended and sandboxes leave files out.
"""

import mmap
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

COPY_ON_WRITE = (
    "a forked worker copies every page with a Python object that it reads. Keep long lists and dicts, such as paths "
    "and labels, in NumPy arrays instead"
)
BACK_OFF = 4
_READ_BYTES = 2**14
_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_SHARED_IN_PRIVATE_MAPPING = re.compile(rb"\n[0-9a-f]+-[0-9a-f]+ ...p .*?\nShared_Dirty: +(\d+)", re.DOTALL)


class Usage(NamedTuple):
    """One process's counters. Those of reads and writes include its children that have ended."""

    name: str
    memory_bytes: int  # resident, without the files and shared memory that it maps
    page_faults: int
    cpu_s: float
    system_s: float  # the part of that in the kernel
    storage_bytes: int  # read from storage
    read_bytes: int  # that its calls to read have returned, whether from storage, the page cache or a pipe
    written_bytes: int  # for storage


class Scheduling(NamedTuple):
    """How long a thread has run, and how long it has been ready to run without getting a CPU."""

    running_s: float
    queued_s: float

    def since(self, before: "Scheduling") -> "Scheduling":
        return Scheduling(max(0.0, self.running_s - before.running_s), max(0.0, self.queued_s - before.queued_s))


def usage_of(pid: int) -> Usage:
    io = _read(f"{pid}/io")
    head, _, tail = _read(f"{pid}/stat").rpartition(b")")
    faults, user, system = (int(tail.split()[place]) if tail else 0 for place in (7, 11, 12))
    return Usage(
        os.fsdecode(head.partition(b"(")[2]),
        resident_bytes(pid),
        faults,
        (user + system) * _TICK_S,
        system * _TICK_S,
        *(_counter(io, name) for name in (b"\nread_bytes:", b"rchar:", b"\nwrite_bytes:")),
    )


def resident_bytes(pid: int | None) -> int:
    """Return a process's resident memory, without the files and rings that it maps."""
    _, resident, shared, *_ = map(int, _read(f"{pid}/statm").split() or (0, 0, 0))
    return (resident - shared) * mmap.PAGESIZE


def shared_memory_of(pid: int) -> int:
    """Return the resident bytes of shared memory that a process maps."""
    return _counter(_read(f"{pid}/status"), b"\nRssShmem:") * 1024


def scheduling_of(pid: int, thread: int) -> Scheduling:
    running_ns, queued_ns, *_ = _read(f"{pid}/task/{thread}/schedstat").split() or (b"0", b"0")
    return Scheduling(int(running_ns) / 1e9, int(queued_ns) / 1e9)


def threads_of(pid: int) -> list[int]:
    with suppress(OSError):
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    return []


def descendants_of(pid: int, threads: Iterable[int]) -> list[int]:
    """List the processes that these threads have started, those that their first threads have, and so on."""
    children = (int(child) for thread in threads for child in _read(f"{pid}/task/{thread}/children").split())
    return [each for child in children for each in (child, *descendants_of(child, [child]))]


class CopiedPages:
    """Counts the bytes that a forked process has copied from its parent's memory by writing to them.

    Its resident size does not show them. Finding them means walking its page tables, which takes milliseconds, so they
    are counted in steps: each time that its page faults could have copied another `step_bytes`. The first step goes
    uncounted, and steps get longer while the faults turn out to have other causes.
    """

    def __init__(self, pid: int, page_faults: int, step_bytes: int) -> None:
        self.pid, self._page_faults, self._step_faults = pid, page_faults, step_bytes // mmap.PAGESIZE
        self._inherited_bytes: int | None = None
        self._steps = 1
        self.bytes = 0

    def update(self, page_faults: int) -> None:
        if (faults := page_faults - self._page_faults) <= self._steps * self._step_faults:
            return
        if not (mappings := _read(f"{self.pid}/smaps")):
            return
        inherited = sum(map(int, _SHARED_IN_PRIVATE_MAPPING.findall(b"\n" + mappings))) * 1024
        if self._inherited_bytes is not None:
            copied = min(self._inherited_bytes - inherited, most := faults * mmap.PAGESIZE)
            self.bytes = max(0, self.bytes + copied)
            self._steps = 1 if copied * BACK_OFF > most else self._steps * BACK_OFF
        self._page_faults, self._inherited_bytes = page_faults, inherited


def _counter(text: bytes, name: bytes) -> int:
    words = text.partition(name)[2].split(maxsplit=1)
    return int(words[0]) if words else 0


def _read(name: str) -> bytes:
    """Read a file under /proc. `open` would take three times as long."""
    try:
        fd = os.open(f"/proc/{name}", os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, _READ_BYTES), b""))
        finally:
            os.close(fd)
    except OSError:
        return b""
