"""The snapshots of a run, and what else the rules need to know of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from loaderd.system import limits
from loaderd.system.usage import Usage
from loaderd_client.diagnosis.process_tree import TreeUsage
from loaderd_client.stats import Bottleneck

TREND_STEPS = 100  # the most that a typical time is taken from
RECENT_SNAPSHOTS = 32  # all of these are kept
OLDER_SPACING = 1.04  # of the others' batch counts, so that a run of any length leaves a few hundred


class Snapshot(NamedTuple):
    """A loop's totals at one moment."""

    batches: int
    step_s: float
    wait_s: float  # without the wait for each pass's first batch
    startup_s: float  # that wait
    typical_step_s: float  # of the latest steps
    work_s: Mapping[Bottleneck, float]  # where the making of batches has spent its time
    bytes_read: int  # from storage
    bytes_used: int
    usage: TreeUsage

    @property
    def loop_s(self) -> float:
        return self.step_s + self.wait_s


class Finding(NamedTuple):
    """A cause of slowness, and the text that gives its figures and its remedy."""

    cause: str
    text: str


@dataclass
class History:
    """One loop's snapshots, from the oldest to the newest."""

    advice: Mapping[Bottleneck, str]
    pass_length: int | None = None  # in batches, if it is known
    available_bytes: Callable[[], int] = limits.available_memory
    is_export: bool = False  # it has one pass, so nothing that it keeps is a cache
    snapshots: list[Snapshot] = field(default_factory=list)

    def add(self, snapshot: Snapshot) -> None:
        self.snapshots.append(snapshot)
        if len(self.snapshots) > RECENT_SNAPSHOTS + 1:
            older, leaving = self.snapshots[-RECENT_SNAPSHOTS - 2 : -RECENT_SNAPSHOTS]
            if leaving.batches < older.batches * OLDER_SPACING:
                del self.snapshots[-RECENT_SNAPSHOTS - 1]

    def memory_growth(self) -> int:
        """Return the bytes that the processes of the latest snapshot have gained since each was first seen."""
        latest = self.snapshots[-1].usage.processes if self.snapshots else {}
        return sum(usage.memory_bytes - self.first_usage(pid).memory_bytes for pid, usage in latest.items())

    def first_usage(self, pid: int) -> Usage:
        return next(each.usage.processes[pid] for each in self.snapshots if pid in each.usage.processes)


class Span(NamedTuple):
    """The part of a run between two snapshots."""

    first: Snapshot
    last: Snapshot

    @property
    def batches(self) -> int:
        return self.last.batches - self.first.batches

    @property
    def seconds(self) -> float:
        return self.last.loop_s - self.first.loop_s

    @property
    def wall_s(self) -> float:
        return self.last.usage.taken_at - self.first.usage.taken_at

    @property
    def active_fraction(self) -> float:
        """The share of the time that was spent inside this loop's passes."""
        return (self.seconds + self.last.startup_s - self.first.startup_s) / self.wall_s

    @property
    def wait_fraction(self) -> float:
        return (self.last.wait_s - self.first.wait_s) / self.seconds if self.seconds else 0.0

    @property
    def queued_fraction(self) -> float:
        """How long the trainer's threads have together waited for a CPU, as a share of the time."""
        return max(0.0, self.last.usage.queued_s - self.first.usage.queued_s) / self.wall_s

    @property
    def bytes_read(self) -> int:
        return self.last.bytes_read - self.first.bytes_read

    @property
    def bytes_used(self) -> int:
        return self.last.bytes_used - self.first.bytes_used

    @property
    def work_s(self) -> dict[Bottleneck, float]:
        return {stage: seconds - self.first.work_s.get(stage, 0) for stage, seconds in self.last.work_s.items()}

    def counted(self, counter: str) -> int:
        """Return by how much one of `Usage`'s counters has risen, over all processes."""
        return self.last.usage.total(counter) - self.first.usage.total(counter)


def typical_steps(steps: int) -> int:
    """Return how many of a run's steps make up its start, or its present."""
    return max(1, min(TREND_STEPS, steps // 4))
