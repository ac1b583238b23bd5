"""The iterator that `iter(loader)` returns."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from loaderd.protocol.job import Report
from loaderd_client.loader_state import LoaderState
from loaderd_client.sampling.passes import Route, StreamRoute
from loaderd_client.sampling.plans import IterablePlan


class LoaderIterator:
    """Not a generator, which would end for good at its first error: a caller may catch one and go on."""

    def __init__(self, course: LoaderState, detour: tuple[int, int] | None = None, *, read_ahead: bool = True) -> None:
        """A `detour` starts at that epoch and cursor, and leaves the loader's position and workers alone."""
        self._course, self._detour, self._read_ahead = course, detour, read_ahead
        self.report: Report | None = None  # of the batch that was handed out last
        self._route: Route | None = None  # None until the first next() binds the epoch
        self._handed_out_at: float | None = None

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self._course)

    def __next__(self) -> Any:
        asked_at, course = perf_counter(), self._course
        route = self._route or self._begin()
        route.ensure_planned()
        while route.current is not None:
            batch, report = route.take()
            course.reached(self, route.position())
            course.recorder.add_report(report)
            if report.samples:
                step_s = None if self._handed_out_at is None else asked_at - self._handed_out_at
                self.report, self._handed_out_at = report, perf_counter()
                course.recorder.add_step(step_s, self._handed_out_at - asked_at)
                return batch
        course.reached(self, route.position())
        raise StopIteration

    def _begin(self) -> Route:
        kind = StreamRoute if isinstance(self._course.plan, IterablePlan) else Route
        epoch, cursor = self._detour or self._course.begin_pass(self)
        self._route = kind(self._course, epoch, cursor, read_ahead=self._read_ahead, ends_pass=self._detour is None)
        return self._route
