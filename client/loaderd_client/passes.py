"""The iterator that `iter(loader)` returns."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from itertools import chain, tee
from typing import TYPE_CHECKING, Any

from loaderd_client.plans import Move, Streaming
from loaderd_client.ring import Step

if TYPE_CHECKING:
    from loaderd_client.loader import Loader


class Pass:
    """Not a generator, which would end for good at its first error: a caller may catch one and go on."""

    def __init__(self, loader: Loader, detour: tuple[int, int] | None = None, *, read_ahead: bool = True) -> None:
        """A `detour` starts at that epoch and cursor, and leaves the loader's position and workers alone."""
        self._loader, self._detour, self._read_ahead = loader, detour, read_ahead
        self._exhausted: set[int] = set()
        self._moves: Iterator[Move] | None = None  # None until the first next() binds the epoch
        self._move: Move | None = None  # the next one
        self._epoch = self._cursor = 0
        self._to_replay = 0
        self._handed_out_at: float | None = None

    def __iter__(self) -> Pass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        asked_at, loader = time.perf_counter(), self._loader
        if self._moves is None:
            self._begin()
        while (move := self._move) is not None:
            try:
                batch, report = loader._open_feed().get(move.step, self._following)
            except Exception:
                self._advance()  # but not after Ctrl-C, which says nothing about the batch
                raise
            if report.is_exhausted:
                self._exhausted.add(move.step.worker)
            self._advance()
            if not report.samples:  # an iterable has ended, or all of its batch was skipped
                loader._recorder.add_report(report)
            elif self._to_replay:
                self._to_replay -= 1
            else:
                self._cursor = self._cursor + 1 if isinstance(loader._plan, Streaming) else move.cursor
                loader._reached(self, *((self._epoch, self._cursor) if self._move else (self._epoch + 1, 0)))
                loader._recorder.add_report(report)
                self._note_timing(asked_at)
                return batch
        loader._reached(self, self._epoch + 1, 0)
        raise StopIteration

    def _begin(self) -> None:
        self._epoch, self._cursor = self._detour or self._loader._begin_pass(self)
        moves = self._loader._plan.moves(self._loader._order(), self._epoch, self._cursor, self._exhausted)
        self._to_replay = self._cursor if isinstance(self._loader._plan, Streaming) else 0
        [self._moves] = tee(moves, 1)  # so that it can be copied
        self._advance()

    def _advance(self) -> None:
        assert self._moves is not None
        self._move = next(self._moves, None)
        if self._move is None and self._detour is None:
            self._loader._open_feed().end_pass()

    def _following(self) -> Iterator[Step]:
        assert self._moves is not None
        if not self._read_ahead:
            return iter(())
        return chain((move.step for move in copy.copy(self._moves)), self._loader._steps_after(self._epoch))

    def _note_timing(self, asked_at: float) -> None:
        step_s = None if self._handed_out_at is None else asked_at - self._handed_out_at
        self._handed_out_at = time.perf_counter()
        self._loader._recorder.add_step(step_s, self._handed_out_at - asked_at)
