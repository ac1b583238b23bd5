"""What the passes over one loader share: its feed, its order, and its position."""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from itertools import chain, count
from typing import Any, Literal, NamedTuple

from loaderd.protocol.requests import Order, Outline
from loaderd_client.devices.host import Delivery
from loaderd_client.diagnosis.recorder import StatsRecorder
from loaderd_client.iteration.state_dict import IDENTITY_FIELDS, SavedState, StateError
from loaderd_client.iteration.worker_overlap import OverlapCheck
from loaderd_client.sampling.dataset_epoch import DatasetEpoch, takes_an_epoch
from loaderd_client.sampling.plan import Plan
from loaderd_client.sampling.request_queue import PlannedRequest, RequestQueue
from loaderd_client.stats import Stats
from loaderd_client.transport.feed import DaemonFeed, Feed, JobSpec

# Nothing tells how large a map-style dataset's samples are, so its blocks have a fixed length.
USER_BLOCK_LENGTH, USER_LANE_BLOCKS, USER_LEAST_BLOCKS = 64, 16, 1024
CLOSE_WAIT_S = 2.0  # for another thread's next(), whose batch may never come


class Position(NamedTuple):
    """A place in a run, from which a pass can start."""

    epoch: int
    cursor: int  # in the plan's unit


class LoaderState:
    """The working parts of a Loader, which its iterators and the Keras adapter share.

    It lives for as long as its Loader or any pass does, and then closes its feed. Hold `lock` to use the feed or to
    move the position. Reading the position, the length or the statistics needs none, and so never waits for a batch.
    """

    def __init__(
        self,
        dataset: Any,
        job: JobSpec,
        make_plan: Callable[[Callable[[], Order], Outline], Plan],
        shuffle: bool | Literal["blocks"],
        seed: int,
        make_delivery: Callable[[], Delivery],
    ) -> None:
        """Open the feed, and then make the plan from `order` and the dataset's outline."""
        self.job, self.shuffle = job, shuffle
        self.recorder = StatsRecorder(with_descendants=bool(job.code and job.workers))  # only user code can leak there
        self._dataset, self._seed, self._make_delivery = dataset, seed, make_delivery
        self._saved_blocks: tuple[int, int] | None = None  # a loaded state's, which outrank this release's choice
        self._next_start = Position(0, 0)
        self.leftover_queue: RequestQueue | None = None  # a finished pass's, which may reach into the next epoch
        self.position: tuple[int, int] = self._next_start
        self._latest_pass: weakref.ref[object] | None = None  # the latest to begin; only it moves the position
        is_iterable = bool(job.code and job.code.is_stream)
        self.dataset_epoch = DatasetEpoch(dataset, is_iterable=is_iterable) if takes_an_epoch(dataset) else None
        self.overlap = OverlapCheck(dataset, job.workers)
        self._is_closed = self.is_close_due = False
        self._enter_process()
        self._feed: Feed | None = None
        self._close_feed: Callable[[], object] | None = None
        outline = self.open_feed().outline
        try:
            self.plan = make_plan(self.order, outline)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return self.plan.length(self.order(), self.position[0])

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the feed: a copy in another process starts a daemon of its own."""
        return vars(self) | dict.fromkeys(("_feed", "_close_feed", "_latest_pass", "leftover_queue", "lock"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._enter_process()

    @property
    def next_epoch(self) -> int:
        return self._next_start.epoch

    def open_feed(self) -> Feed:
        """Return the feed, and open it first if need be. Raises ValueError once the loader is closed."""
        if self._is_closed:
            raise ValueError("this Loader is closed")
        if self._feed is None:
            feed = self._new_feed()
            try:
                if feed.summary:
                    self._dataset._confirm(feed.summary, feed.identity.groupings if feed.identity else ())
            except BaseException:
                feed.close()
                raise
            self._feed, self._close_feed = feed, weakref.finalize(self, feed.close)
        return self._feed

    def end_pass(self) -> None:
        """Tell the feed that a pass is over, unless the loader was closed during it."""
        if not self._is_closed:
            self.open_feed().end_pass()

    def close(self) -> None:
        """Close the feed. If another thread stays in `next()`, that is left for it to do as it returns."""
        self._is_closed = self.is_close_due = True
        if (lock := self.lock).acquire(timeout=CLOSE_WAIT_S):
            try:
                self.is_close_due = False
                if self._close_feed:
                    self._close_feed()
            finally:
                lock.release()

    def stats(self) -> Stats:
        return self.recorder.stats(self._feed.worker_restarts if self._feed else 0)

    def order(self) -> Order:
        """Return what decides the order of the samples now. A map-style dataset may have changed its length."""
        if summary := (self._feed or self.open_feed()).summary:
            size, blocks = summary.count, (summary.block_length, summary.lane_blocks)
        else:
            is_counted = self.job.code and not self.job.code.is_stream and isinstance(self._dataset, Sized)
            size = len(self._dataset) if is_counted else 0
            blocks = max(1, min(USER_BLOCK_LENGTH, size // USER_LEAST_BLOCKS)), USER_LANE_BLOCKS
        if self.shuffle != "blocks":
            return Order(size, self._seed, bool(self.shuffle))
        return Order(size, self._seed, True, *(self._saved_blocks or blocks))

    def begin_pass(self, begun: object) -> Position:
        """Return where a new pass starts, and make it the one that moves the loader's position."""
        self.open_feed().end_pass()
        self.position = start = self._next_start
        self._next_start, self._latest_pass = Position(start.epoch + 1, 0), weakref.ref(begun)
        return start

    def record_position(self, by: object, position: tuple[int, int]) -> None:
        """Move the loader's position, unless another pass has begun or the position has been set since `by` began."""
        if self._latest_pass and self._latest_pass() is by:
            self.position = position

    def queue_from(self, plan: Plan, epoch: int, cursor: int, exhausted: Collection[int]) -> RequestQueue:
        """Return the queue for a pass: the last pass's if that has run on into this epoch, or else a new one."""
        order, queue, self.leftover_queue = self.order(), self.leftover_queue, None
        if queue and not cursor and (head := queue.peek(0)) and head.request[:2] == (order, epoch):
            return queue
        # Only declared data is read on into later epochs. User code and samplers may be changed before those begin.
        later = _epochs_from(plan, order, epoch + 1) if plan.is_pure and not self.job.code else ()
        return RequestQueue(chain(plan.requests(order, epoch, cursor, exhausted), later))

    def set_epoch(self, epoch: int) -> None:
        self._start_at(self._next_start if epoch == self._next_start.epoch else Position(epoch, 0))

    def skip_to(self, epoch: int, batches: int) -> None:
        self._start_at(self.position_after(epoch, batches))

    def position_after(self, epoch: int, batches: int) -> Position:
        return Position(epoch, self.plan.cursor_after(self.order(), epoch, batches))

    def saved_state(self) -> SavedState:
        order, feed = self.order(), self._feed or self.open_feed()
        summary, identity = feed.summary, feed.identity
        (epoch, cursor), sampler = self.position, self.plan.sampler_signature()
        return SavedState(
            summary.fingerprint if summary else getattr(self._dataset, "__name__", type(self._dataset).__name__),
            order.size,
            self.plan.unit(self.shuffle),
            order.seed,
            order.block_length,
            order.lane_blocks,
            epoch,
            cursor,
            self.plan.sampler_epoch(epoch),
            sampler.settings,
            sampler.length,
            **{name: getattr(identity, name) for name in IDENTITY_FIELDS if identity},
        )

    def restore(self, saved: Mapping[str, Any]) -> SavedState:
        """Check a saved state and go to its position. One that is refused changes nothing."""
        state = (before := self.saved_state()).continued_from(saved)
        if self.plan.is_pure and state.cursor > state.samples:
            raise StateError(f"the state is damaged: its cursor is {state.cursor:,} of {state.samples:,} samples")
        self.plan.set_sampler_epoch(state.sampler_epoch)  # a sampler's length may depend on it
        try:
            state.check_sampler(self.plan.sampler_signature())
        except StateError:
            self.plan.set_sampler_epoch(before.sampler_epoch)
            raise
        self._seed, self._saved_blocks = state.seed, (state.block_length, state.lane_blocks)
        self._start_at(Position(state.epoch, state.cursor))
        return state

    def _enter_process(self) -> None:
        self.lock = threading.RLock()  # a signal handler or the user's own code may call the loader from inside next()
        _states.add(self)

    def _start_at(self, start: Position) -> None:
        self.position = self._next_start = start
        self._latest_pass = None

    def _new_feed(self) -> Feed:
        if self.job.workers:
            return DaemonFeed(self.job, self._make_delivery())
        from loaderd_client.in_process.feed import InProcessFeed

        return InProcessFeed(self.job, self._make_delivery())


def _epochs_from(plan: Plan, order: Order, first: int) -> Iterator[PlannedRequest]:
    """Yield the requests of every epoch from `first` on, up to one that has none."""
    for epoch in count(first):
        if (head := next(requests := plan.requests(order, epoch, 0), None)) is None:
            return
        yield head
        yield from requests


def _renew_locks() -> None:
    """Give a forked child locks of its own, since the threads that held its parent's are not there to release them."""
    for state in list(_states):
        state._enter_process()


_states: weakref.WeakSet[LoaderState] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
