"""A pass's way through its epoch: the batch for each planned move, and what becomes of one that is lost."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from itertools import chain, islice, tee
from threading import Event
from typing import Any

from loaderd.errors import DaemonError, LoaderError, ShortageError
from loaderd.protocol.job import NO_WORK, Report
from loaderd.system.shortage import shortage_behind
from loaderd_client.loader_state import LoaderState
from loaderd_client.sampling.plans import Move
from loaderd_client.transport.feed import RetryableError
from loaderd_client.transport.ring import Following, Step

SUBSTITUTE_BATCHES = 100  # tried in place of one that lost all of its samples

logger = logging.getLogger("loaderd")


class Route:
    """Each move is planned once, though the read-ahead sees it first: a sampler may not repeat itself."""

    def __init__(self, course: LoaderState, epoch: int, cursor: int, *, read_ahead: bool, ends_pass: bool) -> None:
        self._course, self._epoch, self._cursor = course, epoch, cursor
        self._read_ahead, self._ends_pass = read_ahead, ends_pass
        self.current: Move | Exception | None = None  # None at the end
        self._moves: Iterator[Move | Exception] = iter(())
        self._is_planned = Event()
        self._exhausted: set[int] = set()
        self._last_step: Step | None = None

    def ensure_planned(self) -> None:
        """At the start, and again after an interrupt in the planning."""
        if not self._is_planned.is_set():
            moves = self._course.plan.moves(self._course.order(), self._epoch, self._cursor, self._exhausted)
            [self._moves] = tee(_guarded(moves, self._is_planned), 1)  # so that it can be copied
            self._advance()

    def position(self) -> tuple[int, int]:
        """The epoch and cursor after what has been taken."""
        return (self._epoch + 1, 0) if self.current is None else (self._epoch, self._cursor)

    def take(self) -> tuple[Any, Report]:
        """The current move's batch. If the report counts no samples, there is none to hand out."""
        move = self.current
        assert move is not None
        try:
            if isinstance(move, Exception):
                raise move
            made = self._make(move.step)
        except RetryableError as setback:  # as after Ctrl-C, the next call must get this batch
            raise setback.error from setback.error.__cause__
        except Exception:
            self._advance()
            raise
        self._advance()
        self._cursor = move.cursor
        return made

    def _advance(self) -> None:
        self.current = next(self._moves, None)
        if self.current is None and self._ends_pass:
            self._course.open_feed().end_pass()

    def _make(self, step: Step) -> tuple[Any, Report]:
        made = self._get(step, self._following)
        if made[1].samples:
            self._last_step = step
        elif self._course.job.settings.substitutes:
            return self._neighbour(made[1])
        return made

    def _get(self, step: Step, following: Following) -> tuple[Any, Report]:
        try:
            return self._course.open_feed().get(step, following)
        except RetryableError:
            raise
        except Exception as error:
            # What user code raises belongs to its batch, whatever the cause.
            if isinstance(error, ShortageError) or (not self._course.job.code and shortage_behind(error)):
                raise RetryableError(error) from None
            raise

    def _neighbour(self, lost: Report) -> tuple[Any, Report]:
        """Another of the sampler's batches: samples that it does not choose may be another split's."""
        for step in chain(islice(self._later(), SUBSTITUTE_BATCHES), filter(None, [self._last_step])):
            batch, report = self._get(step, lambda: iter(()))
            if report.samples:
                logger.warning("every sample of a batch was skipped, so a neighbouring batch is a substitute for it")
                return batch, report._replace(skipped=lost.skipped, is_substitute=True)
        raise _no_substitute(lost)

    def _later(self) -> Iterator[Step]:
        return (move.step for move in copy.copy(self._moves) if isinstance(move, Move))

    def _following(self) -> Iterator[Step]:
        return chain(self._later(), self._course.steps_after(self._epoch)) if self._read_ahead else iter(())


class StreamRoute(Route):
    """No batch of an iterable can be asked for twice. Its position counts the batches handed out, and is replayed."""

    def __init__(self, course: LoaderState, epoch: int, cursor: int, *, read_ahead: bool, ends_pass: bool) -> None:
        super().__init__(course, epoch, 0, read_ahead=read_ahead, ends_pass=ends_pass)
        self._batches, self._replayed = 0, cursor
        self._spare: tuple[Any, Report] | None = None  # a copy of the first sound batch
        self._lost: list[Report] = []  # those that are still owed a substitute

    def position(self) -> tuple[int, int]:
        return (self._epoch + 1, 0) if self.current is None else (self._epoch, max(self._batches, self._replayed))

    def take(self) -> tuple[Any, Report]:
        if self._lost and self._spare:
            self._lost.pop()
            made = copy.deepcopy(self._spare)
        else:
            made = super().take()
        if self._lost and not self._spare and (self.current is None or len(self._lost) > SUBSTITUTE_BATCHES):
            lost, self._lost = self._lost, []
            raise _no_substitute(lost[0])
        self._batches += bool(made[1].samples)
        return (None, NO_WORK) if made[1].samples and self._batches <= self._replayed else made

    def _make(self, step: Step) -> tuple[Any, Report]:
        try:
            batch, report = self._course.open_feed().get(step, self._following)
        except DaemonError:
            self._moves = iter(())  # a worker's share is gone, and the others' are not an epoch
            raise
        if report.is_exhausted:
            self._exhausted.add(step.worker)
        elif self._course.job.settings.substitutes:
            self._provide_for_losses(batch, report)
        return batch, report

    def _provide_for_losses(self, batch: Any, report: Report) -> None:
        if not report.samples:
            self._lost.append(report)
        elif self._spare is None:
            warning = "", "every sample of a batch was skipped, so the first sound batch is a substitute for it"
            as_substitute = NO_WORK._replace(samples=report.samples, warnings=[warning], is_substitute=True)
            self._spare = copy.deepcopy(batch), as_substitute  # the user may write to the batch itself


def _guarded(moves: Iterator[Move], is_planned: Event) -> Iterator[Move | Exception]:
    """A sampler's error waits for its turn. Ctrl-C ends a generator for good, which must not pass for its end."""
    try:
        is_planned.set()
        yield from moves
    except Exception as error:
        yield error
    except (KeyboardInterrupt, SystemExit):
        is_planned.clear()
        raise


def _no_substitute(lost: Report) -> LoaderError:
    return LoaderError(f"every sample that was tried fails. The first: {lost.skipped[0][1]}")
