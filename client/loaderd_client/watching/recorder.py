"""Work out where another loader's time goes, from what the kernel counts for its threads and processes."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from loaderd.system.usage import Scheduling, scheduling_of, shared_memory_of
from loaderd_client.diagnosis.history import Snapshot
from loaderd_client.diagnosis.process_tree import TreeUsage, python_threads
from loaderd_client.diagnosis.recorder import StatsRecorder
from loaderd_client.stats import ADVICE, TREND_MATTERS, Bottleneck, Stats

WORKER_SHARE = 0.25  # of the busiest helper's CPU time, below which one is taken to do something else
STORAGE_SHARE = 0.05  # of the bytes used, below which reading is not what a loader sleeps for


class WatchStats(Stats):
    """`Stats` of another loader, whose time the kernel divides: "disk", "transform" for the CPU, or "network"."""

    _advice: ClassVar[Mapping[Bottleneck, str]] = {
        **ADVICE,
        "disk": (
            "The bottleneck is the disk. Keep more reads under way with more workers, or let ld.Loader read the same "
            "files as an ld.dataset: `loaderd inspect FOLDER` writes the code."
        ),
        "transform": (
            "The bottleneck is the CPU, which loading keeps busy. More workers help if cores are free. Otherwise do "
            "less for each sample: move augmentation to the GPU, or store prepared samples once with ld.export."
        ),
        "network": (
            "The loader mostly sleeps, with neither a CPU nor a local disk to blame: it waits for a network, a lock or "
            "another program. More workers overlap such waits."
        ),
    }

    def _trends(self) -> Iterator[str]:
        if self.step_growth >= TREND_MATTERS and "step" not in self.findings:
            yield f"Your step takes {self.step_growth:.1f} times as long as at first, but has not grown steadily."


class WatchRecorder(StatsRecorder):
    """A recorder for a loader that sends no reports.

    The work is that of the timed calls, unless they mostly wait for helpers: child processes, or other Python threads.
    """

    stats_class = WatchStats

    def __init__(self) -> None:
        super().__init__(with_descendants=True, judges_idle_loops=True)
        self._worker_s = {"disk": 0.0, "decode": 0.0, "transform": 0.0, "network": 0.0}
        self._callers: set[int] = set()
        self._call_s = self._call_cpu_s = self._settled_loop_s = 0.0  # the first two since the last snapshot
        self._settled_bytes_used = 0
        self._times: dict[int, Scheduling] = {}
        self._system_s: dict[int, float] = {}  # by process
        self._storage_bytes = self._monitor.usage().total("storage_bytes")

    def add_call(self, caller: int, seconds: float, cpu_s: float, samples: int, size: int) -> None:
        """Count the call that made a batch, in the thread whose id is `caller`."""
        self._callers.add(caller)
        self._call_s += seconds
        self._call_cpu_s += cpu_s
        self._samples += samples or 1
        self._bytes_used += size

    def stats(self, worker_restarts: int = 0) -> Stats:
        if self._callers:
            self._settle(self._monitor.usage())
        return super().stats(worker_restarts)

    def _snapshot(self, usage: TreeUsage) -> Snapshot:
        self._settle(usage)
        own = usage.processes[usage.trainer]  # a DataLoader's batches arrive in shared memory, and may be kept
        own = own._replace(memory_bytes=own.memory_bytes + shared_memory_of(usage.trainer))
        return super()._snapshot(usage._replace(processes=usage.processes | {usage.trainer: own}))

    def _settle(self, usage: TreeUsage) -> None:
        """Divide the time since the last snapshot into computing and sleeping, and blame the disk or the network."""
        read = max(0, usage.total("storage_bytes") - self._storage_bytes)
        used, loop_s = self._bytes_used - self._settled_bytes_used, self._step_s + self._wait_s - self._settled_loop_s
        computing_s, in_kernel_s, available_s = self._loading_time(usage, loop_s)
        is_reading = read > STORAGE_SHARE * used
        if is_reading:  # the kernel's work to fill and to reclaim the page cache is the disk's doing
            computing_s, available_s = computing_s - in_kernel_s, max(available_s, computing_s)
        self._worker_s["transform"] += computing_s
        self._worker_s["disk" if is_reading else "network"] += max(0.0, available_s - computing_s)
        self._bytes_read += read
        self._storage_bytes += read
        self._settled_bytes_used, self._settled_loop_s = self._bytes_used, self._step_s + self._wait_s
        self._call_s = self._call_cpu_s = 0.0
        self._callers.clear()

    def _loading_time(self, usage: TreeUsage, loop_s: float) -> tuple[float, float, float]:
        """Return how long the loaders have wanted a CPU, how much of that in the kernel, and all the time they had."""
        before, self._times = self._times, _times_of_all(usage)
        spent = {task: times.since(before[task]) for task, times in self._times.items() if task in before}
        system_s, self._system_s = self._system_s, {pid: process.system_s for pid, process in usage.processes.items()}
        helpers = {task: spent[task] for task in spent.keys() - self._callers - {usage.trainer}}
        busiest_s = max((times.running_s for times in helpers.values()), default=0.0)
        loaders = {task for task, times in helpers.items() if times.running_s >= WORKER_SHARE * busiest_s}
        if (running_s := sum(spent[task].running_s for task in loaders)) > self._call_cpu_s:
            available_s = loop_s * len(loaders)
        else:
            loaders, running_s, available_s = self._callers & spent.keys(), self._call_cpu_s, self._call_s
        processes = {task if task in usage.processes else usage.trainer for task in loaders} & system_s.keys()
        in_kernel_s = min(running_s, sum(self._system_s[pid] - system_s[pid] for pid in processes))
        times = [spent[task] for task in loaders]
        stretch = 1 + sum(each.queued_s for each in times) / (sum(each.running_s for each in times) or 1)
        return running_s * stretch, in_kernel_s * stretch, available_s


def _times_of_all(usage: TreeUsage) -> dict[int, Scheduling]:
    """Return the times of the trainer's Python threads and of its descendants, by the kernel's ids."""
    times = {thread: scheduling_of(usage.trainer, thread) for thread in python_threads()}
    for pid, process in usage.processes.items():
        if pid != usage.trainer:
            running_s, queued_s = scheduling_of(pid, pid)  # finer than `cpu_s`, but only of its first thread
            times[pid] = Scheduling(max(running_s, process.cpu_s), queued_s)
    return times
