"""Sample the kernel's counters for the trainer and its descendants."""

import os
import threading
from time import perf_counter, thread_time
from typing import NamedTuple

from loaderd.system.usage import CopiedPages, Usage, descendants_of, scheduling_of, threads_of, usage_of

COPY_STEP_BYTES = 16 * 2**20
COPIES_MATTER_BYTES = 128 * 2**20  # the interpreter alone makes a worker copy a third of this
WALK_S = 1e-4  # a quicker count has walked no page tables
TIME_SHARE = 1e-3  # of a long run, for looking at the kernel's counters


class TreeUsage(NamedTuple):
    """The counters of a process tree at one moment."""

    taken_at: float
    trainer: int  # the root's id
    processes: dict[int, Usage]
    copied_bytes: dict[int, int]  # by process, where they have been counted
    queued_s: float  # how long the trainer's threads have waited for a CPU

    def total(self, counter: str) -> int:
        return sum(getattr(usage, counter) for usage in self.processes.values())


class ProcessTree:
    """This process and, `with_descendants`, all below it.

    Copied pages are slow to count, and workers are alike. So they are counted for one descendant: the busiest.
    """

    def __init__(self, *, with_descendants: bool) -> None:
        self.pid, self._with_descendants = os.getpid(), with_descendants
        self._copied: CopiedPages | None = None
        self._follow_another_at = 0.0

    def sample(self) -> TreeUsage:
        # A child that ends meanwhile is missed once. Read in the other order, it would be counted twice.
        processes = {self.pid: usage_of(self.pid)}
        parents = python_threads() if self._with_descendants else []
        others = {pid: usage_of(pid) for pid in descendants_of(self.pid, parents)}
        queued_s = sum(scheduling_of(self.pid, thread).queued_s for thread in threads_of(self.pid))
        return TreeUsage(perf_counter(), self.pid, processes | others, self._copied_bytes(others), queued_s)

    def _copied_bytes(self, others: dict[int, Usage]) -> dict[int, int]:
        faults = {pid: usage.page_faults for pid, usage in others.items() if usage.memory_bytes > COPIES_MATTER_BYTES}
        if len(faults) < 2:  # a lone fork also stops sharing the pages that the trainer writes to
            return {}
        busiest, now = max(faults, key=faults.__getitem__), perf_counter()
        is_followed = self._copied and 4 * faults.get(self._copied.pid, 0) > faults[busiest]
        if not is_followed and now >= self._follow_another_at:
            self._copied = CopiedPages(busiest, 0, COPY_STEP_BYTES)
        if not self._copied or self._copied.pid not in faults:
            return {}
        began = thread_time()
        self._copied.update(faults[self._copied.pid])
        if (cost_s := thread_time() - began) > WALK_S:
            self._follow_another_at = max(now, self._follow_another_at) + cost_s / TIME_SHARE
        return {self._copied.pid: self._copied.bytes}


def python_threads() -> list[int]:
    """List the kernel's ids of this process's Python threads."""
    return list({os.getpid(), *(thread.native_id for thread in threading.enumerate() if thread.native_id)})
