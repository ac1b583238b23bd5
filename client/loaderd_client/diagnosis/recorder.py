"""Add up a loop's timings and its workers' reports."""

import logging
import warnings
from collections import deque
from collections.abc import Sequence
from statistics import quantiles
from typing import Any, ClassVar

from loaderd.errors import printable
from loaderd.protocol.messages import TRAFFIC_COUNTS
from loaderd.protocol.requests import Report, add_traffic
from loaderd_client.diagnosis.history import TREND_STEPS, History, Snapshot, typical_steps
from loaderd_client.diagnosis.monitor import Monitor
from loaderd_client.diagnosis.process_tree import TreeUsage
from loaderd_client.stats import IDLE_STEP_S, SHORTEST_STEP_S, Bottleneck, Skipped, Stats

WAITING_MATTERS = 0.15  # the share of the loop's time from which the loader counts as the bottleneck
SKIPS_LISTED = 10_000

logger = logging.getLogger("loaderd")


class StatsRecorder:
    """Adds up the workers' reports and the loop's timings, from which it makes `Stats`, and has them monitored."""

    stats_class: ClassVar[type[Stats]] = Stats

    def __init__(self, *, with_descendants: bool = False, judges_idle_loops: bool = False) -> None:
        """Monitor this process, and `with_descendants` all below it.

        A loop that does nothing with its batches is sure to wait for them. Only `judges_idle_loops` warns of that.
        """
        self.history = History(self.stats_class._advice)
        self._monitor = Monitor(self.history, with_descendants=with_descendants)
        self._judges_idle_loops = judges_idle_loops
        self._samples = self._batches = self._bytes_read = self._bytes_used = 0
        self._startup_s = self._wait_s = self._step_s = 0.0
        self._worker_s: dict[Bottleneck, float] = {"disk": 0.0, "decode": 0.0, "transform": 0.0}
        self._traffic: dict[str, float] = {}
        self._skipped: dict[Any, str] = {}
        self._warned: set[str] = set()
        self._worker_bytes: dict[int, int] = {}
        self._first: list[tuple[float, float]] = []  # each a step's time, and the workers' time on a sample
        self._latest: deque[tuple[float, float]] = deque(maxlen=TREND_STEPS)
        self._timed = self._passes = self._before_pass = 0
        self._sample_s = 0.0

    def add_report(self, report: Report) -> None:
        """Count a batch's work, and log its skipped samples and warnings."""
        samples, disk_s, decode_s, transform_s, bytes_read, bytes_used, skipped, warned_of, *_, traffic, memory = report
        self._samples += samples
        self._bytes_read += bytes_read
        self._bytes_used += bytes_used
        self._worker_s["disk"] += disk_s
        self._worker_s["decode"] += decode_s
        self._worker_s["transform"] += transform_s
        self._sample_s = (disk_s + decode_s + transform_s) / (samples or 1)
        if traffic:
            add_traffic(self._traffic, traffic)
            self._sample_s += traffic.get("network_s", 0) / (samples or 1)
        if memory:
            self._worker_bytes[memory[0]] = memory[1]
        if skipped or warned_of:
            self._log_and_warn(report)

    def _log_and_warn(self, report: Report) -> None:
        for sample, error in report.skipped:
            if sample not in self._skipped:
                logger.warning("skipped sample %s: %s", printable(str(sample)), printable(error))
                if len(self._skipped) < SKIPS_LISTED:
                    self._skipped[sample] = error
        for topic, text in report.warnings:
            if not topic:
                logger.warning("%s", text)
            elif topic not in self._warned:
                self._warned.add(topic)
                warnings.warn(text, RuntimeWarning, stacklevel=4)

    def add_step(self, step_s: float | None, wait_s: float) -> None:
        """Count a batch that was handed out. `step_s` is the time since the last one; None for a pass's first."""
        self._batches += 1
        if step_s is None:
            self._startup_s += wait_s
            self._passes, self._before_pass = self._passes + 1, self._batches - 1
        else:
            self._time(step_s, wait_s)

    def add_untimed(self, batches: int) -> None:
        """Count batches whose steps cannot be seen."""
        self._batches += batches

    def end_pass(self, last_step_s: float) -> None:
        """Note that a pass has run to its end, which tells the length of a source that has none."""
        batches, self._before_pass = self._batches - self._before_pass, self._batches
        self.history.pass_length = self.history.pass_length or batches or None
        if batches == 1:  # it has no other step to show
            self._time(last_step_s, 0.0)

    def check(self) -> None:
        """Look for causes of slowness if that is due, and warn of new ones. Call it before each batch."""
        if self._monitor.is_due(self._batches, active_s := self._step_s + self._wait_s + self._startup_s):
            judges_waiting = self._judges_idle_loops or self._step_s >= IDLE_STEP_S * self._timed
            self._monitor.check(self._batches, active_s, self._snapshot, judges_waiting=judges_waiting)

    def stats(self, worker_restarts: int = 0) -> Stats:
        loop_s = self._wait_s + self._step_s
        waiting = self._wait_s / loop_s if loop_s else 0.0
        has_only_first_batches = 0 < self._batches == self._passes and self._startup_s >= WAITING_MATTERS * loop_s
        is_waiting = waiting >= WAITING_MATTERS or has_only_first_batches
        worker_s = self._work_s()
        return self.stats_class(
            self._samples,
            self._batches,
            self._samples / (loop_s + self._startup_s) if self._batches else 0.0,
            waiting,
            self._startup_s,
            max(worker_s, key=worker_s.__getitem__) if is_waiting else "consumer",
            {str(stage): seconds for stage, seconds in worker_s.items()},
            self._bytes_read,
            self._bytes_used,
            worker_restarts,
            [Skipped(*item) for item in self._skipped.items()],
            *self._trend(),
            self._step_s / (self._timed or 1),
            self._passes,
            *(int(self._traffic.get(name, 0)) for name in TRAFFIC_COUNTS),
            memory_growth=self.history.memory_growth(),
            findings=self._monitor.findings.copy(),
        )

    def _time(self, step_s: float, wait_s: float) -> None:
        self._step_s += step_s
        self._wait_s += wait_s
        self._timed += 1
        self._latest.append((step_s, self._sample_s))
        if len(self._first) < TREND_STEPS:
            self._first.append((step_s, self._sample_s))

    def _snapshot(self, usage: TreeUsage) -> Snapshot:
        steps = [step_s for step_s, _ in self._latest][-typical_steps(self._timed) :]
        times = self._step_s, self._wait_s, self._startup_s, _lower_quartile(steps), self._work_s()
        return Snapshot(self._batches, *times, self._bytes_read, self._bytes_used, self._as_reported(usage))

    def _as_reported(self, usage: TreeUsage) -> TreeUsage:
        """Give a Loader's workers the memory that they had at the loop's latest batch. They may be far ahead of it."""
        if not self._worker_bytes:
            return usage
        self._worker_bytes = {pid: size for pid, size in self._worker_bytes.items() if pid in usage.processes}
        workers = {pid: usage.processes[pid]._replace(memory_bytes=size) for pid, size in self._worker_bytes.items()}
        processes = {usage.trainer: usage.processes[usage.trainer]} | workers
        copied = {pid: size for pid, size in usage.copied_bytes.items() if pid in workers}
        return usage._replace(processes=processes, copied_bytes=copied)

    def _work_s(self) -> dict[Bottleneck, float]:
        work_s = self._worker_s.copy()
        if "network_s" in self._traffic:
            work_s["network"] = self._traffic["network_s"]
        return work_s

    def _trend(self) -> tuple[float, float]:
        """Return how much the user's step, and the workers' time on a sample, have grown since the start."""
        if (span := typical_steps(self._timed)) < 3:
            return 1.0, 1.0
        (early_step, early_sample), (late_step, late_sample) = (
            [_lower_quartile(seconds) for seconds in zip(*steps, strict=True)]
            for steps in (self._first[:span], list(self._latest)[-span:])
        )
        step_growth = max(late_step, SHORTEST_STEP_S) / max(early_step, SHORTEST_STEP_S)
        least = SHORTEST_STEP_S * self._batches / self._samples
        return step_growth, max(late_sample, least) / max(early_sample, least)


def _lower_quartile(seconds: Sequence[float]) -> float:
    """Return a typical time. A busy machine slows some steps, whereas a growing step slows all."""
    return quantiles(seconds, method="inclusive")[0] if len(seconds) > 1 else sum(seconds)
