"""The iterator that `iter(loader)` returns."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from loaderd.protocol.requests import Report
from loaderd_client.iteration.epoch_pass import IterablePass, Pass
from loaderd_client.iteration.loader_state import LoaderState, Position


class LoaderIterator:
    """Hands out one pass's batches, and records the loader's position and statistics after each.

    It is not a generator, which would end for good at its first error: a caller may catch one and go on.
    Threads may share it, and then take turns.
    """

    def __init__(self, state: LoaderState, start: Position | None = None, *, read_ahead: bool = True) -> None:
        """Start at the loader's next epoch, or else at `start`, which leaves its position and its workers alone."""
        self._state, self._start, self._read_ahead, self._ends_pass = state, start, read_ahead, start is None
        self.plan = state.plan  # may be replaced until the first next()
        self.report: Report | None = None  # of the batch that was handed out last
        self._pass: Pass | None = None  # None until the first next() binds the epoch
        self._handed_out_at: float | None = None

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self._state)

    def __next__(self) -> Any:
        state = self._state
        with state.lock:
            try:
                state.recorder.check()  # before there is a batch to lose, since a warning may be raised
                asked_at, this_pass = perf_counter(), self._pass or self._begin()
                while not this_pass.is_over:
                    batch, report = this_pass.take()
                    state.record_position(self, this_pass.position())
                    state.recorder.add_report(report)
                    if report.samples:
                        step_s = None if self._handed_out_at is None else asked_at - self._handed_out_at
                        self.report, self._handed_out_at = report, perf_counter()
                        state.recorder.add_step(step_s, self._handed_out_at - asked_at)
                        return batch
                state.record_position(self, this_pass.position())
                state.recorder.end_pass(asked_at - (self._handed_out_at or asked_at))
                raise StopIteration
            finally:
                if state.is_close_due:
                    state.close()

    def _begin(self) -> Pass:
        state, plan = self._state, self.plan
        self._start = start = self._start or state.begin_pass(self)  # once, even if Ctrl-C interrupts what follows
        if code := state.job.code:
            code.begin_pass(state.dataset_epoch.begin_pass(start.epoch) if state.dataset_epoch else None)
            plan = plan.for_pass(code.epoch)
        if plan.is_pure and plan.has_one_length():  # others may be slow to count, or draw random numbers for it
            state.recorder.history.pass_length = len(state)
        kind = IterablePass if plan.is_stream else Pass
        self._pass = kind(state, plan, start, read_ahead=self._read_ahead, ends_pass=self._ends_pass)
        return self._pass
