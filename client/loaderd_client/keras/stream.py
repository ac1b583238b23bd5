"""Cut a source without a length into Keras's epochs. As under Keras, each goes on where the last one stopped."""

import copy
from typing import Any

from loaderd.errors import LoaderError
from loaderd_client.iteration.iterator import LoaderIterator
from loaderd_client.iteration.loader_state import LoaderState, Position
from loaderd_client.keras.stale_copy import StaleCopyCheck

KEPT_BATCHES = 4  # of an epoch's first, so that Keras's probes for shapes use up none
_ENDED = object()


class Stream:
    """Serves each epoch's batches by number from one pass over a source, and starts another pass when that one ends.

    A source that `runs_once`, such as a generator object, has only one pass, so it cannot go back further than the
    batches that are kept.
    """

    def __init__(self, state: LoaderState, steps: int, check: StaleCopyCheck, *, runs_once: bool) -> None:
        self._state, self._steps, self._check, self._runs_once = state, steps, check, runs_once
        self._has_begun = False
        self._pass: LoaderIterator | None = None
        # The epoch in which the pass began and the batches taken from it: now, and when the current epoch began.
        self._place = self._start = Position(0, 0)
        self._epoch = self._taken = 0
        self._kept: list[tuple[Any, Position]] = []  # each with the place after it

    def batch(self, number: int) -> Any:
        """Return a batch of the current epoch. One that has gone by is made again, by replaying the source."""
        batch = self._kept[number][0] if number < len(self._kept) else self._advance_to(number)
        if not number:
            self._check.run()
        return batch

    def next_epoch(self, epoch: int, used: int) -> None:
        """Let this epoch begin with the batch that follows the first `used` of the last one."""
        if 0 < used <= len(self._kept):  # more may have been taken, by a probe or to look for the end
            self._start, self._taken, self._kept = self._kept[used - 1][1], self._taken - used, self._kept[used:]
        else:
            self._start, self._taken, self._kept = self._place, 0, []
        self._epoch = epoch

    def restart(self, epoch: int) -> None:
        """Let this epoch begin a new pass, if the source allows."""
        if epoch != self._epoch and not self._runs_once:
            self._pass, self._place = None, Position(epoch, 0)
            self.next_epoch(epoch, 0)

    def _advance_to(self, number: int) -> Any:
        if self._runs_once:
            number = max(number, self._taken)
        elif number < self._taken or self._pass is None:
            self._open(self._start)
            self._taken, self._kept = 0, []
        if not self._taken and self._start.cursor and not self._runs_once:
            self._skip_remainder()
        while number >= len(self._kept):
            batch = self._counted(self._take_or_restart())
            if self._taken > number:
                return batch
        return self._kept[number][0]

    def _skip_remainder(self) -> None:
        """Start a new pass if this one has under two batches left, as when `steps` counts only the whole ones."""
        for _ in range(min(2, self._steps)):
            if (batch := self._take()) is _ENDED:
                self._start, self._taken, self._kept = Position(self._epoch, 0), 0, []
                self._open(self._start)
                return
            self._counted(batch)

    def _take_or_restart(self) -> Any:
        while (batch := self._take()) is _ENDED:
            if self._runs_once or self._place.epoch == self._epoch:
                once = ", or pass the function that makes the generator, which can be called again" * self._runs_once
                raise LoaderError(
                    f"the data ended after {self._taken} of an epoch's {self._steps} batches. Lower steps={once}."
                )
            self._open(Position(self._epoch, 0))
        return batch

    def _take(self) -> Any:
        batches = self._open(self._place) if self._pass is None else self._pass
        self._pass = batches if self._runs_once else None  # so that after an error the epoch is replayed
        batch = next(batches, _ENDED)
        self._pass, self._place = batches, self._place._replace(cursor=self._place.cursor + (batch is not _ENDED))
        return batch

    def _counted(self, batch: Any) -> Any:
        if len(self._kept) == self._taken < KEPT_BATCHES:
            self._kept.append((copy.deepcopy(batch), self._place))  # the batch itself may hold a slot
        self._taken += 1
        return batch

    def _open(self, place: Position) -> LoaderIterator:
        self._state.open_feed().end_pass()
        if not (self._has_begun and self._state.job.persistent_workers):
            self._check.note_new_workers()
        self._has_begun = True
        start = self._state.position_after(*place)
        self._pass, self._place = LoaderIterator(self._state, start), place
        return self._pass
