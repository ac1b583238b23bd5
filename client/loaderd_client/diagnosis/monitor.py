"""Decide when to take a snapshot, apply the rules to it, and warn once of each cause."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from time import perf_counter, thread_time

from loaderd_client.diagnosis.history import Finding, History, Snapshot
from loaderd_client.diagnosis.leaks import find_trainer_growth, find_worker_growth
from loaderd_client.diagnosis.process_tree import TIME_SHARE, ProcessTree, TreeUsage
from loaderd_client.diagnosis.step_growth import find_step_growth
from loaderd_client.diagnosis.waiting import find_cause_of_waiting

# A snapshot is due when the batches have grown by a tenth, or else after an interval that grows with the run.
BATCHES_FACTOR, BATCHES_APART = 1.1, 2
INTERVAL_S, INTERVAL_SHARE, LONGEST_INTERVAL_S = 1.0, 0.1, 30.0
LEAST_GAP_S = 0.005
FREE_S, EARLY_TIME_SHARE = 0.1, 0.01  # what the early, frequent ones may cost: so much, and that share besides

logger = logging.getLogger("loaderd")
_warned_at = {"memory": 0.0, "worker memory": 0.0}  # loops that run side by side see the same processes


class Monitor:
    """Keeps one loop's history, and the findings so far by their cause."""

    def __init__(self, history: History, *, with_descendants: bool) -> None:
        self.history, self._with_descendants = history, with_descendants
        self.findings: dict[str, str] = {}
        self._begin()

    def is_due(self, batches: int, active_s: float) -> bool:
        return active_s >= self._due_s or (batches >= self._due_batches and active_s >= self._earliest_s)

    def usage(self) -> TreeUsage:
        if self._tree.pid != os.getpid():  # the loop has moved to a copy of this process
            self._begin()
        return self._tree.sample()

    def check(
        self, batches: int, active_s: float, take_snapshot: Callable[[TreeUsage], Snapshot], *, judges_waiting: bool
    ) -> None:
        """Add a snapshot to the history, and warn of what is new. Only a warning that is set to can raise."""
        began = thread_time()
        try:
            self.history.add(take_snapshot(self.usage()))
            found = self._apply_rules(judges_waiting=judges_waiting)
        except Exception:  # such as a lack of descriptors; advice is not worth a training run
            logger.debug("the loop could not be diagnosed", exc_info=True)
            found = []
        cost_s = thread_time() - began
        self._due_s = active_s + max(
            INTERVAL_S, min(INTERVAL_SHARE * active_s, LONGEST_INTERVAL_S), cost_s / TIME_SHARE
        )
        self._spent_s += cost_s
        self._earliest_s = max(active_s + LEAST_GAP_S, (self._spent_s - FREE_S) / EARLY_TIME_SHARE)
        self._due_batches = max(batches + BATCHES_APART, batches * BATCHES_FACTOR)
        for cause, text in found:
            self.findings[cause] = text
            if _warned_at.get(cause, 0) < self._began:
                if cause in _warned_at:
                    _warned_at[cause] = perf_counter()
                warnings.warn(text, RuntimeWarning, stacklevel=_level_of_user_code())

    def _apply_rules(self, *, judges_waiting: bool) -> list[Finding]:
        rules = [find_step_growth, find_trainer_growth, find_worker_growth]
        if judges_waiting:
            rules.append(find_cause_of_waiting)
        return [finding for rule in rules if (finding := rule(self.history)) and finding.cause not in self.findings]

    def _begin(self) -> None:
        self._tree, self._began = ProcessTree(with_descendants=self._with_descendants), perf_counter()
        self.history.snapshots.clear()
        self._due_batches, self._due_s, self._earliest_s = float(BATCHES_APART), INTERVAL_S, 0.0
        self._spent_s: float = 0


def _level_of_user_code() -> int:
    """Return the `stacklevel` at which the caller's warning names the innermost line outside all libraries."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in {"loaderd_client", *sys.stdlib_module_names} and "-packages/" not in frame.f_code.co_filename:
            return level
    return 1
