"""One pass over an epoch: get the batch for each request in the queue, and replace a batch that loses every sample."""

import copy
import logging
from itertools import chain, takewhile
from typing import Any

from loaderd.errors import DaemonError, LoaderError, ShortageError
from loaderd.protocol.requests import NO_WORK, Report
from loaderd.system.shortage import shortage_behind
from loaderd_client.iteration.loader_state import LoaderState, Position
from loaderd_client.sampling.plan import Plan
from loaderd_client.sampling.request_queue import PlannedRequest, RequestQueue
from loaderd_client.transport.feed import RetryableError

SUBSTITUTE_BATCHES = 100  # tried in place of one that lost all of its samples

logger = logging.getLogger("loaderd")


class Pass:
    """Takes one epoch's requests from a queue, and gets their batches from the loader's feed.

    A request leaves the queue only once its batch or its error is in hand, so after Ctrl-C it is asked for again.
    """

    def __init__(self, state: LoaderState, plan: Plan, start: Position, *, read_ahead: bool, ends_pass: bool) -> None:
        """Plan from `start`. With `ends_pass`, the feed is told when the last batch has been taken."""
        self._state, self._plan, (self._epoch, self._cursor) = state, plan, start
        self._read_ahead, self._ends_pass = read_ahead, ends_pass
        self._exhausted: set[int] = set()  # the workers whose iterable has ended
        self._last_good: PlannedRequest | None = None
        self._start_queue()

    def position(self) -> tuple[int, int]:
        """Return the epoch and cursor after what has been taken."""
        return (self._epoch + 1, 0) if self.is_over else (self._epoch, self._cursor)

    def take(self) -> tuple[Any, Report]:
        """Get the batch at the head of the queue, and move on. If the report counts no samples, there is no batch."""
        if self._queue.is_broken:
            self._start_queue()
            return None, NO_WORK
        head = self._queue.entry(0)
        assert head is not None
        try:
            if isinstance(head, Exception):
                raise head
            made = self._batch_for(head, self._queue if self._read_ahead else RequestQueue([head]))
        except RetryableError as retryable:  # as after Ctrl-C, the next call must get this batch
            raise retryable.error from retryable.error.__cause__
        except Exception:
            self._advance()
            raise
        self._advance()
        self._cursor = head.cursor
        return made

    def _start_queue(self) -> None:
        self._queue = self._state.queue_from(self._plan, self._epoch, self._cursor, self._exhausted)
        self.is_over = self._ends_at(0)

    def _advance(self) -> None:
        """Move on to the next request. The head is popped last, so that after Ctrl-C it is asked for again."""
        if (is_last := self._ends_at(1)) and self._ends_pass:
            self._state.end_pass()
        self.is_over = is_last
        self._queue.pop()
        if is_last:
            self._state.leftover_queue = self._queue

    def _ends_at(self, ahead: int) -> bool:
        entry = self._queue.entry(ahead)
        return entry.request.epoch != self._epoch if isinstance(entry, PlannedRequest) else entry is None

    def _batch_for(self, head: PlannedRequest, queue: RequestQueue) -> tuple[Any, Report]:
        made = self._get(head, queue)
        if made[1].samples:
            self._last_good = head
        elif self._state.job.settings.substitutes:
            return self._substitute(made[1])
        return made

    def _get(self, head: PlannedRequest, queue: RequestQueue) -> tuple[Any, Report]:
        try:
            return self._state.open_feed().get(head, queue)
        except RetryableError:
            raise
        except Exception as error:
            # What user code raises belongs to its batch, whatever the cause.
            if isinstance(error, ShortageError) or (not self._state.job.code and shortage_behind(error)):
                raise RetryableError(error) from None
            raise

    def _substitute(self, lost: Report) -> tuple[Any, Report]:
        """Replace a wholly skipped batch by another that the sampler chose. Other samples may be held-out data."""
        places = takewhile(lambda ahead: not self._ends_at(ahead), range(1, SUBSTITUTE_BATCHES + 1))
        for planned in filter(None, chain(map(self._queue.peek, places), [self._last_good])):
            batch, report = self._get(planned, RequestQueue([planned]))
            if report.samples:
                logger.warning("every sample of a batch was skipped, so a neighbouring batch is a substitute for it")
                return batch, report._replace(skipped=lost.skipped, is_substitute=True)
        raise _no_substitute(lost)


class IterablePass(Pass):
    """A pass over an iterable, none of whose batches can be asked for twice.

    Its position counts the batches handed out. It resumes by making that many again and dropping them.
    """

    def __init__(self, state: LoaderState, plan: Plan, start: Position, *, read_ahead: bool, ends_pass: bool) -> None:
        state.overlap.begin_pass()
        super().__init__(state, plan, Position(start.epoch, 0), read_ahead=read_ahead, ends_pass=ends_pass)
        self._batches, self._replayed = 0, start.cursor
        self._spare: tuple[Any, Report] | None = None  # a copy of the first good batch
        self._lost: list[Report] = []  # those that are still owed a substitute

    def position(self) -> tuple[int, int]:
        return (self._epoch + 1, 0) if self.is_over else (self._epoch, max(self._batches, self._replayed))

    def take(self) -> tuple[Any, Report]:
        if self._lost and self._spare:
            self._lost.pop()
            made = copy.deepcopy(self._spare)
        else:
            made = super().take()
        if self._lost and not self._spare and (self.is_over or len(self._lost) > SUBSTITUTE_BATCHES):
            lost, self._lost = self._lost, []
            raise _no_substitute(lost[0])
        self._batches += bool(made[1].samples)
        return (None, NO_WORK) if made[1].samples and self._batches <= self._replayed else made

    def _batch_for(self, head: PlannedRequest, queue: RequestQueue) -> tuple[Any, Report]:
        try:
            batch, report = self._state.open_feed().get(head, queue)
        except DaemonError:
            self._queue = RequestQueue([head])  # one worker's samples are gone, and the others' are not an epoch
            raise
        if report.is_exhausted:
            self._exhausted.add(head.worker)
        elif self._state.job.settings.substitutes:
            self._prepare_substitutes(batch, report)
        if not self._state.overlap.is_done:
            self._state.overlap.add(head.worker, batch, report.samples, is_exhausted=report.is_exhausted)
        return batch, report

    def _prepare_substitutes(self, batch: Any, report: Report) -> None:
        """Note a batch that lost every sample, or keep a copy of the first good one to hand out in its place."""
        if not report.samples:
            self._lost.append(report)
        elif self._spare is None:
            warning = "", "every sample of a batch was skipped, so the first sound batch is a substitute for it"
            as_substitute = NO_WORK._replace(samples=report.samples, warnings=[warning], is_substitute=True)
            self._spare = copy.deepcopy(batch), as_substitute  # the user may write to the batch itself


def _no_substitute(lost: Report) -> LoaderError:
    return LoaderError(f"every sample that was tried fails. The first: {lost.skipped[0][1]}")
