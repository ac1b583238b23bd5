"""Who waited for whom, and what to do about it."""

from __future__ import annotations

import logging
import warnings
from collections import deque
from dataclasses import dataclass
from statistics import quantiles
from typing import Any, Literal, NamedTuple

from loaderd.protocol.errors import printable
from loaderd.protocol.job import Report
from loaderd.protocol.machine import format_bytes

Bottleneck = Literal["disk", "decode", "transform", "consumer"]

WAITING_MATTERS = 0.15  # the share of the loop's time from which the loader counts as the bottleneck
TREND_STEPS = 100  # compared at the start and the end of a run
TREND_MATTERS = 1.5
SHORTEST_STEP_S = 2e-3  # the time of a shorter step is mostly noise
SKIPS_LISTED = 10_000
_ADVICE: dict[Bottleneck, str] = {
    "consumer": "The bottleneck is the consumer: batches are ready before your step asks for them.",
    "disk": "The bottleneck is the disk. Try shuffle='blocks' for small rows, more num_workers, or faster storage.",
    "decode": "The bottleneck is decoding and collating. Use more num_workers, or shuffle='blocks' for chunks.",
    "transform": "The bottleneck is your transform or Dataset code. Use more num_workers, or profile it with 0.",
}

logger = logging.getLogger("loaderd")


class Skipped(NamedTuple):
    sample: Any  # its index
    error: str


@dataclass(frozen=True)
class Stats:
    """A loader's whole run. `str()` of it reads as advice."""

    samples: int
    batches: int
    samples_per_second: float  # over the time inside passes
    wait_fraction: float  # of that time, the share spent waiting in next(); each pass's start is left out
    startup_seconds: float  # spent waiting for the first batch of each pass
    bottleneck: Bottleneck
    worker_seconds: dict[str, float]  # on "disk", "decode" and "transform"
    bytes_read: int  # from storage
    bytes_used: int  # in batches
    worker_restarts: int
    skipped: list[Skipped]
    step_growth: float  # how many times as long the user's step takes now as at the start
    wait_growth: float  # how much longer the wait for a batch has become, as a share of the first steps' duration

    def __str__(self) -> str:
        lines = [
            f"{self.samples:,} samples at {self.samples_per_second:,.0f} a second; "
            f"your loop waited for data {self.wait_fraction:.0%} of its time.",
            _ADVICE[self.bottleneck],
            f"Read {format_bytes(self.bytes_read)} from storage for {format_bytes(self.bytes_used)} of batches.",
        ]
        has_slowed = self.wait_growth >= TREND_MATTERS - 1
        if has_slowed:
            lines.append(
                f"The loader has slowed: its added wait is {self.wait_growth:.1f} times a whole step of epoch 1."
            )
        if self.step_growth >= TREND_MATTERS:
            opening = "Besides," if has_slowed else "Over the run, the loader's share is unchanged;"
            lines.append(
                f"{opening} your step now takes {self.step_growth:.1f} times as long as in epoch 1. "
                "Look for something that it keeps or accumulates."
            )
        if self.worker_restarts:
            lines.append(f"Workers were replaced {self.worker_restarts:,} time(s).")
        if self.skipped:
            lines.append(f"{len(self.skipped):,} sample(s) were skipped; the first: {printable(self.skipped[0].error)}")
        return "\n".join(lines)


class Recorder:
    def __init__(self) -> None:
        self._samples = self._batches = self._bytes_read = self._bytes_used = 0
        self._startup_s = self._wait_s = self._step_s = 0.0
        self._worker_s: dict[Bottleneck, float] = {"disk": 0.0, "decode": 0.0, "transform": 0.0}
        self._skipped: dict[Any, str] = {}
        self._warned: set[str] = set()
        self._first: list[tuple[float, float]] = []  # each a step's time and the wait after it
        self._latest: deque[tuple[float, float]] = deque(maxlen=TREND_STEPS)
        self._timed = 0

    def add_report(self, report: Report) -> None:
        self._samples += report.samples
        self._bytes_read += report.bytes_read
        self._bytes_used += report.bytes_used
        self._worker_s["disk"] += report.disk_s
        self._worker_s["decode"] += report.decode_s
        self._worker_s["transform"] += report.transform_s
        for sample, error in report.skipped:
            if sample not in self._skipped:
                logger.warning("skipped sample %s: %s", sample, printable(error))
                if len(self._skipped) < SKIPS_LISTED:
                    self._skipped[sample] = error
        for topic, text in report.warnings:
            if not topic:
                logger.warning("%s", text)
            elif topic not in self._warned:
                self._warned.add(topic)
                warnings.warn(text, RuntimeWarning, stacklevel=4)

    def add_step(self, step_s: float | None, wait_s: float) -> None:
        """`step_s` is the time since the previous batch was handed out; None for a pass's first."""
        self._batches += 1
        if step_s is None:
            self._startup_s += wait_s
            return
        self._step_s += step_s
        self._wait_s += wait_s
        self._timed += 1
        self._latest.append((step_s, wait_s))
        if len(self._first) < TREND_STEPS:
            self._first.append((step_s, wait_s))

    def stats(self, worker_restarts: int) -> Stats:
        loop_s = self._wait_s + self._step_s
        waiting = self._wait_s / loop_s if loop_s else 0.0
        return Stats(
            self._samples,
            self._batches,
            self._samples / (loop_s + self._startup_s) if self._batches else 0.0,
            waiting,
            self._startup_s,
            max(self._worker_s, key=self._worker_s.__getitem__) if waiting >= WAITING_MATTERS else "consumer",
            {str(stage): seconds for stage, seconds in self._worker_s.items()},
            self._bytes_read,
            self._bytes_used,
            worker_restarts,
            [Skipped(*item) for item in self._skipped.items()],
            *self._trend(),
        )

    def _trend(self) -> tuple[float, float]:
        if (span := min(TREND_STEPS, self._timed // 4)) < 3:
            return 1.0, 0.0
        early, late = self._first[:span], list(self._latest)[-span:]
        # Waits come in bursts, since workers finish together, so their median would be zero.
        waits = [sum(wait for _, wait in steps) / span for steps in (early, late)]
        # The lower quartile, since a busy machine slows some steps and a growing step slows all.
        steps = [quantiles(step for step, _ in steps)[0] for steps in (early, late)]
        growth = max(steps[1], SHORTEST_STEP_S) / max(steps[0], SHORTEST_STEP_S)
        return growth, (waits[1] - waits[0]) / max(steps[0] + waits[0], SHORTEST_STEP_S)
