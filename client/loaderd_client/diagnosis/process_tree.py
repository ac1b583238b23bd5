"""Sample the kernel's counters for the trainer and its descendants."""

import os
from time import perf_counter
from typing import NamedTuple

from loaderd.system.usage import CopiedPages, Usage, descendants_of, scheduling_of, threads_of, usage_of

COPY_STEP_BYTES = 16 * 2**20
TIME_SHARE = 1e-3  # the most that looking at the kernel's counters may take of a run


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
        self._count_copies_at = 0.0

    def sample(self) -> TreeUsage:
        # A child that ends meanwhile is missed once. Read in the other order, it would be counted twice.
        processes = {self.pid: usage_of(self.pid)}
        others = {pid: usage_of(pid) for pid in descendants_of(self.pid)} if self._with_descendants else {}
        queued_s = sum(scheduling_of(self.pid, thread).queued_s for thread in threads_of(self.pid))
        return TreeUsage(perf_counter(), self.pid, processes | others, self._copied_bytes(others), queued_s)

    def _copied_bytes(self, others: dict[int, Usage]) -> dict[int, int]:
        if not others:
            return {}
        if not (self._copied and self._copied.bytes and self._copied.pid in others):
            busiest = max(others, key=lambda pid: others[pid].page_faults)
            followed = others.get(self._copied.pid) if self._copied else None
            if followed is None or others[busiest].page_faults > 2 * followed.page_faults:
                self._copied = CopiedPages(busiest, 0, COPY_STEP_BYTES)
        assert self._copied
        if (began := perf_counter()) >= self._count_copies_at:
            self._copied.update(others[self._copied.pid].page_faults)
            self._count_copies_at = began + (perf_counter() - began) / TIME_SHARE
        return {self._copied.pid: self._copied.bytes}
