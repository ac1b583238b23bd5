"""The iterator that `iter(loader)` returns."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Iterator
from itertools import chain, islice, tee
from threading import Event
from typing import Any

from loaderd.protocol.errors import LoaderError
from loaderd.protocol.job import Report
from loaderd_client.connection import Unreachable
from loaderd_client.course import Course
from loaderd_client.plans import Move, Streaming
from loaderd_client.ring import Step

SUBSTITUTE_BATCHES = 100  # of a sampler, tried in place of one that lost all of its samples

logger = logging.getLogger("loaderd")


class Pass:
    """Not a generator, which would end for good at its first error: a caller may catch one and go on."""

    def __init__(self, course: Course, detour: tuple[int, int] | None = None, *, read_ahead: bool = True) -> None:
        """A `detour` starts at that epoch and cursor, and leaves the loader's position and workers alone."""
        self._course, self._detour, self._read_ahead = course, detour, read_ahead
        self._is_stream = isinstance(course.plan, Streaming)
        self.report: Report | None = None  # of the batch that was handed out last
        self._route: _Route | None = None  # None until the first next() binds the epoch
        self._epoch = self._cursor = 0
        self._to_replay = 0
        self._last_step: Step | None = None
        self._handed_out_at: float | None = None

    def __iter__(self) -> Pass:
        return self

    def __len__(self) -> int:
        return len(self._course)

    def __next__(self) -> Any:
        asked_at, course = time.perf_counter(), self._course
        route = self._route if self._route and not self._route.interrupted.is_set() else self._begin()
        while (move := route.current) is not None:
            try:
                batch, report = self._make(move, route)
            except Unreachable:
                raise  # like Ctrl-C it says nothing about the batch, which the next call must get
            except Exception:
                self._advance(route)
                raise
            assert isinstance(move, Move)
            if report.is_exhausted:
                route.exhausted.add(move.step.worker)
            self._advance(route)
            if not report.samples:  # an iterable has ended, or all of its batch was skipped
                course.recorder.add_report(report)
            elif self._to_replay:
                self._to_replay -= 1
            else:
                self._cursor = self._cursor + 1 if self._is_stream else move.cursor
                course.reached(self, *((self._epoch, self._cursor) if route.current else (self._epoch + 1, 0)))
                course.recorder.add_report(report)
                self.report = report
                self._note_timing(asked_at)
                return batch
        course.reached(self, self._epoch + 1, 0)
        raise StopIteration

    def _begin(self) -> _Route:
        if self._route is None:
            self._epoch, self._cursor = self._detour or self._course.begin_pass(self)
        self._to_replay = self._cursor if self._is_stream else 0
        self._route = _Route(self._course, self._epoch, self._cursor)
        self._advance(self._route)
        return self._route

    def _advance(self, route: _Route) -> None:
        if route.advance() is None and self._detour is None:
            self._course.open_feed().end_pass()

    def _make(self, move: Move | Exception, route: _Route) -> tuple[Any, Report]:
        if isinstance(move, Exception):
            raise move
        batch, report = self._course.open_feed().get(move.step, self._following)
        if report.samples or self._is_stream:
            self._last_step = move.step
            return batch, report
        return self._substitute(report, route)

    def _substitute(self, lost: Report, route: _Route) -> tuple[Any, Report]:
        """Another of the sampler's batches: samples that it does not choose may be another split's."""
        for step in chain(islice(route.later(), SUBSTITUTE_BATCHES), filter(None, [self._last_step])):
            batch, report = self._course.open_feed().get(step, lambda: iter(()))
            if report.samples:
                logger.warning("every sample of a batch was skipped, so a neighbouring batch is a substitute for it")
                return batch, report._replace(skipped=lost.skipped, is_substitute=True)
        raise LoaderError(f"every sample that was tried fails. The first: {lost.skipped[0][1]}")

    def _following(self) -> Iterator[Step]:
        assert self._route is not None
        return chain(self._route.later(), self._course.steps_after(self._epoch)) if self._read_ahead else iter(())

    def _note_timing(self, asked_at: float) -> None:
        step_s = None if self._handed_out_at is None else asked_at - self._handed_out_at
        self._handed_out_at = time.perf_counter()
        self._course.recorder.add_step(step_s, self._handed_out_at - asked_at)


class _Route:
    """A pass's moves. Each is planned once, though the read-ahead sees it first: a sampler may not repeat itself."""

    def __init__(self, course: Course, epoch: int, cursor: int) -> None:
        self.exhausted: set[int] = set()
        self.interrupted = Event()
        self.current: Move | Exception | None = None
        moves = course.plan.moves(course.order(), epoch, cursor, self.exhausted)
        [self._moves] = tee(_guarded(moves, self.interrupted), 1)  # so that it can be copied

    def advance(self) -> Move | Exception | None:
        self.current = next(self._moves, None)
        return self.current

    def later(self) -> Iterator[Step]:
        return (move.step for move in copy.copy(self._moves) if isinstance(move, Move))


def _guarded(moves: Iterator[Move], interrupted: Event) -> Iterator[Move | Exception]:
    """A sampler's error waits for its turn. Ctrl-C ends a generator for good, which must not pass for its end."""
    try:
        yield from moves
    except Exception as error:
        yield error
    except (KeyboardInterrupt, SystemExit):
        interrupted.set()
        raise
