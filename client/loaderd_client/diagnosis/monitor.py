"""Decide when to take a snapshot, apply the rules to it, and warn once of each cause."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from time import perf_counter

from loaderd_client.diagnosis.history import History, Snapshot
from loaderd_client.diagnosis.leaks import find_trainer_growth, find_worker_growth
from loaderd_client.diagnosis.process_tree import TIME_SHARE, ProcessTree, TreeUsage
from loaderd_client.diagnosis.step_growth import find_step_growth
from loaderd_client.diagnosis.waiting import find_cause_of_waiting

# A snapshot is due when the batches have grown by a tenth, or else after an interval that grows with the run.
BATCHES_FACTOR, LEAST_BATCHES, LEAST_GAP_S = 1.1, 2, 0.005
INTERVAL_S, INTERVAL_SHARE = 1.0, 0.02

_memory_warned_at: dict[str, float] = {}  # by cause. Loops that run side by side see the same processes


class Monitor:
    """Keeps one loop's history, and the findings so far by their cause."""

    def __init__(self, history: History, *, with_descendants: bool) -> None:
        self.history, self._with_descendants = history, with_descendants
        self.findings: dict[str, str] = {}
        self._begin()

    def is_due(self, batches: int, loop_s: float) -> bool:
        return loop_s >= self._due_s or (batches >= self._due_batches and loop_s >= self._earliest_s)

    def usage(self) -> TreeUsage:
        if self._tree.pid != os.getpid():  # the loop has moved to a copy of this process
            self._begin()
        return self._tree.sample()

    def check(self, take_snapshot: Callable[[TreeUsage], Snapshot], *, judges_waiting: bool) -> None:
        """Add a snapshot to the history, and warn of what is new."""
        began, history = perf_counter(), self.history
        snapshot = take_snapshot(self.usage())
        if history.snapshots and snapshot.batches == history.snapshots[-1].batches:
            return
        history.add(snapshot)
        rules = [find_step_growth, find_trainer_growth, find_worker_growth, *[find_cause_of_waiting] * judges_waiting]
        found = [finding for rule in rules if (finding := rule(history)) and finding.cause not in self.findings]
        interval_s = max(INTERVAL_S, INTERVAL_SHARE * snapshot.loop_s, (perf_counter() - began) / TIME_SHARE)
        self._due_s, self._earliest_s = snapshot.loop_s + interval_s, snapshot.loop_s + LEAST_GAP_S
        self._due_batches = max(snapshot.batches + LEAST_BATCHES, snapshot.batches * BATCHES_FACTOR)
        for cause, text in found:
            self.findings[cause] = text
            if _memory_warned_at.get(cause, 0) < self._began:
                if cause.endswith("memory"):
                    _memory_warned_at[cause] = perf_counter()
                warnings.warn(text, RuntimeWarning, stacklevel=_level_of_user_code())

    def _begin(self) -> None:
        self._tree, self._began = ProcessTree(with_descendants=self._with_descendants), perf_counter()
        self.history.snapshots.clear()
        self._due_batches, self._due_s, self._earliest_s = float(LEAST_BATCHES), INTERVAL_S, 0.0


def _level_of_user_code() -> int:
    """Return the `stacklevel` at which the caller's warning names the innermost line outside this package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(modules, 1) if not name.startswith("loaderd_client.")), 1)
