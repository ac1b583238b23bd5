"""Tell a shared daemon what only the client knows of its job's pace, which `loaderd top` shows."""

import time

from loaderd.protocol.messages import PACE_INTERVAL_S, Pace
from loaderd.protocol.requests import Report


class PaceReporter:
    """Adds up the trainer's waits and the bytes read, and makes a `Pace` message of them at intervals."""

    def __init__(self) -> None:
        self._begin(time.monotonic())

    def after_batch(self, waited_s: float, report: Report) -> Pace | None:
        """Count a batch, and return a message for the daemon if one is due."""
        self._waited_s += waited_s
        self._bytes_read += report.bytes_read
        self._bytes_used += report.bytes_used
        if (elapsed_s := (now := time.monotonic()) - self._since) < PACE_INTERVAL_S:
            return None
        pace = Pace(min(1.0, self._waited_s / elapsed_s), max(0.0, 1 - self._bytes_read / max(1, self._bytes_used)))
        self._begin(now)
        return pace

    def _begin(self, now: float) -> None:
        self._since, self._waited_s, self._bytes_read, self._bytes_used = now, 0.0, 0, 0
