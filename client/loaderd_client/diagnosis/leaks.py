"""Find memory that keeps growing, and tell it from a warm-up and from a cache that fills."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from loaderd.errors import printable
from loaderd.system.sizes import format_bytes
from loaderd.system.usage import COPY_ON_WRITE
from loaderd_client.diagnosis.history import Finding, History, Snapshot, Span
from loaderd_client.diagnosis.process_tree import COPIES_MATTER_BYTES

GROWTH_MATTERS_BYTES = 80 * 2**20  # in the later half of a process's life
LEAST_SNAPSHOTS, LEAST_BATCHES = 5, 16  # in that half
SLOWING, QUICKENING = 0.6, 2.5  # how its later thirds may grow, against the first
ALIKE = 0.2  # of the largest growth, from which a process counts as growing too
MAIN_LOOP = 0.5  # the share of the time from which a loop's passes tell when a cache is full
SIDE_LOOP = 0.2  # one with less, such as validation, has no bearing on what grows
CACHE_OVERHEAD = 4.0  # the most that a cache is taken to keep for each byte that is read or delivered
HORIZON_S = 24 * 3600  # growth that leaves memory for longer is harmless
_LEAK_REMEDY = (
    "Look for something that keeps every batch or result: a list, a dict, or tensors that still hold their graph "
    "(use torch.no_grad(), .detach() or .item())."
)
_WORKER_REMEDY = (
    "Look for something that the dataset or its transforms keep; num_workers=0 lets a memory profiler see it."
)
_CACHE_REMEDY = (
    "It keeps about as much as it loads, so it seems to hold the data itself, and that will not fit. Read only each "
    "batch's part of a file and keep none of it, as ld.dataset does. A list of all batches grows like this too."
)


class Growth(NamedTuple):
    """The steady growth of some processes together, over a span."""

    pids: list[int]  # the one that has grown most comes first
    span: Span
    bytes: int
    age: int  # the batches since that one was first seen

    @property
    def bytes_per_batch(self) -> float:
        return self.bytes / self.span.batches

    @property
    def loaded_per_batch(self) -> float:
        """The bytes that they have read for each batch, or the batch's own if those are more."""
        first, last = self.span.first.usage, self.span.last.usage
        if self.pids == [last.trainer]:
            before, after = (usage.processes[last.trainer].read_bytes for usage in (first, last))
            read = (after - before) / self.span.batches
        else:  # workers run ahead of the loop, but count from 0
            read = sum(last.processes[pid].read_bytes for pid in self.pids) / self.age
        return max(read, self.span.bytes_used / self.span.batches)


def find_trainer_growth(history: History) -> Finding | None:
    text = _judge(history, [history.snapshots[-1].usage.trainer])
    return Finding("memory", text) if text else None


def find_worker_growth(history: History) -> Finding | None:
    usage = history.snapshots[-1].usage
    for pid, copied in usage.copied_bytes.items():
        if copied >= COPIES_MATTER_BYTES:
            where = _describe(pid, history.snapshots[-1])
            return Finding("worker memory", f"Memory grows in {where}, by {format_bytes(copied)}: {COPY_ON_WRITE}.")
    if text := _judge(history, [pid for pid in usage.processes if pid != usage.trainer]):
        return Finding("worker memory", text)
    return None


def _judge(history: History, pids: list[int]) -> str | None:
    """Describe the joint growth of these processes, if it is a leak or a cache that will not fit."""
    if not (growth := _steady_growth(history, pids)):
        return None
    span, per_batch, available = growth.span, growth.bytes_per_batch, history.available_bytes()
    if (left_s := available / per_batch * span.wall_s / span.batches) > HORIZON_S or span.active_fraction < SIDE_LOOP:
        return None
    remedy = _LEAK_REMEDY if growth.pids == [span.last.usage.trainer] else _WORKER_REMEDY
    if not history.is_export and per_batch <= CACHE_OVERHEAD * growth.loaded_per_batch:
        if span.active_fraction < MAIN_LOOP:
            return None
        # A cache is full once its process has met each sample, and a worker meets only its share in a pass.
        length = history.pass_length
        if length is None or growth.age < 2 * len(growth.pids) * length:
            still_to_load = length - growth.age if length else 2 * growth.age
            if per_batch * still_to_load < available:
                return None
            remedy = _CACHE_REMEDY
    others = f" and {len(growth.pids) - 1} more" if len(growth.pids) > 1 else ""
    return (
        f"Memory keeps growing in {_describe(growth.pids[0], span.last)}{others}: by {format_bytes(growth.bytes)} "
        f"over the last {span.batches:,} batches, {format_bytes(per_batch)} a batch. At that rate the "
        f"{format_bytes(available)} that are left last {_duration(left_s)}. {remedy}"
    )


def _steady_growth(history: History, pids: list[int]) -> Growth | None:
    """Return how these processes have grown in the later half of their life, if their peak has risen evenly.

    Workers take turns, so only their sum rises evenly.
    """
    snapshots, at_first = history.snapshots, {pid: history.first_usage(pid).memory_bytes for pid in pids}

    def gained(pid: int, by: Snapshot) -> int:
        usage = by.usage.processes.get(pid)
        return usage.memory_bytes - at_first[pid] if usage else 0

    gains = {pid: gained(pid, snapshots[-1]) for pid in pids}
    if sum(gain for gain in gains.values() if gain > 0) < GROWTH_MATTERS_BYTES:
        return None
    most = max(gains.values())
    growing = sorted((pid for pid in pids if gains[pid] > most * ALIKE), key=gains.__getitem__, reverse=True)
    life = [each for each in snapshots if growing[0] in each.usage.processes]
    sizes = [sum(gained(pid, each) for pid in growing) for each in life]
    peaks, batches = list(accumulate(sizes, max)), [each.batches for each in life]
    start = max(place for place, count in enumerate(batches) if 2 * count <= batches[0] + batches[-1])
    span, grown = Span(life[start], life[-1]), peaks[-1] - peaks[start]
    if grown < GROWTH_MATTERS_BYTES or len(life) - start < LEAST_SNAPSHOTS or span.batches < LEAST_BATCHES:
        return None
    marks = np.interp(np.linspace(batches[start], batches[-1], 4), batches, peaks)
    thirds = [later - earlier for earlier, later in pairwise(marks)]
    is_steady = all(SLOWING * thirds[0] <= third <= QUICKENING * thirds[0] for third in thirds[1:])
    if not is_steady or sizes[-1] < peaks[-1] - grown / 2:
        return None
    return Growth(growing, span, grown, batches[-1] - batches[0])


def _describe(pid: int, snapshot: Snapshot) -> str:
    if pid == snapshot.usage.trainer:
        return f"the main process (pid {pid})"
    return f"a worker or other child process (pid {pid}, {printable(snapshot.usage.processes[pid].name)})"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
