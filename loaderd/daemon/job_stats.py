"""A job's recent throughput and waiting time, for `status`, `top` and the metrics."""

import time
from collections import Counter, deque
from statistics import fmean
from typing import Any

from loaderd.protocol.messages import PACE_INTERVAL_S, TRAFFIC_COUNTS, Done, Pace

HISTORY_SECONDS = 30
RECENT_SECONDS = 5
WAITING_MATTERS = 0.15  # the share of the client's time from which the daemon counts as the bottleneck
STAGES = ("disk", "decode", "transform")


class JobStats:
    """Collects one job's statistics from workers' Done and the client's Pace messages, and names its bottleneck."""

    def __init__(self) -> None:
        self.samples = 0
        self._busy_s = [0.0] * len(STAGES)
        self._traffic: Counter[str] = Counter()
        self._earlier_traffic = deque([self._traffic.copy()], maxlen=RECENT_SECONDS)  # after each second with batches
        self._pace, self._paced_at = Pace(0.0, 1.0), time.monotonic()
        self._depth = 1  # the most slots that the client has had in the daemon's hands at once
        self._pending: deque[int] = deque([0], maxlen=RECENT_SECONDS)
        self._rates: deque[float] = deque(maxlen=HISTORY_SECONDS)
        self._counted, self._counted_at = 0, time.monotonic()

    def add_batch(self, done: Done) -> None:
        self.samples += done.samples
        self._busy_s = [total + more for total, more in zip(self._busy_s, done.busy_s, strict=True)]
        if done.traffic:
            self._traffic.update(done.traffic)

    def note_pace(self, pace: Pace) -> None:
        self._pace, self._paced_at = pace, time.monotonic()

    def note_pending(self, slots: int) -> None:
        """Track the client's read-ahead depth: the most slots that it has had submitted at once."""
        self._depth = max(self._depth, slots)

    def record(self, pending_slots: int) -> None:
        """Add the current throughput and number of unfilled slots to the history. Call it once a second."""
        now = time.monotonic()
        self._rates.append((self.samples - self._counted) / (now - self._counted_at))
        if self.samples > self._counted:
            self._earlier_traffic.append(self._traffic.copy())
        self._counted, self._counted_at = self.samples, now
        self._pending.append(pending_slots)

    def status(self) -> dict[str, Any]:
        """Return this job's statistics, under the keys of the status report."""
        waiting = self._pace.waiting
        if time.monotonic() - self._paced_at > 3 * PACE_INTERVAL_S:  # it takes no batches: it is starved, or busy
            waiting = float(self._pending[-1] > 0)
        seconds, cached = dict(zip(STAGES, self._busy_s, strict=True)), self._pace.cached
        if "network_s" in self._traffic:
            seconds["network"], cached = self._traffic["network_s"], self._share_spared_the_network()
        return {
            "samples": self.samples,
            "samples_per_second": round(fmean(list(self._rates)[-RECENT_SECONDS:] or [0]), 1),
            "history": [round(rate, 1) for rate in self._rates],
            "wait_fraction": round(waiting, 3),
            "ring_fill": round(1 - fmean(self._pending) / self._depth, 3),
            "cached_fraction": round(cached, 3),
            "worker_seconds": seconds,
            "bottleneck": max(seconds, key=seconds.__getitem__) if waiting >= WAITING_MATTERS else "consumer",
            **{name: self._traffic[name] for name in TRAFFIC_COUNTS},
        }

    def _share_spared_the_network(self) -> float:
        """Compare the bytes as they are stored. Those of the batches may be many more, once they are decoded."""
        recent = self._traffic - self._earlier_traffic[0]
        return 1 - recent["network_bytes"] / max(1, recent["network_bytes"] + recent["cache_bytes"])
