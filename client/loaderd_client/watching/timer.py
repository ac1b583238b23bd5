"""Time the calls that give batches, and divide the loop's time into steps and waits."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter, thread_time
from typing import Any, NamedTuple
from weakref import WeakSet, finalize

from loaderd_client.stats import Stats
from loaderd_client.watching.batch_meter import BatchMeter
from loaderd_client.watching.length import harmless_length
from loaderd_client.watching.recorder import WatchRecorder
from loaderd_client.watching.relay import Relay

SATURATED = 0.1  # a prefetcher that pauses for less than this share of its calls is being waited for


class Call(NamedTuple):
    """A prefetcher's call that gave a batch. `perf_counter` is the same clock in every process."""

    caller: int  # the kernel's id of the thread
    began: float
    ended: float
    cpu_s: float
    samples: int
    size: int  # in bytes


class BatchTimer:
    """Times one source's batches, whichever threads and processes ask for them.

    The thread that made the timer waits for as long as its call takes. Any other is taken to be a prefetcher, such as
    Keras's, which keeps the loop waiting only when it never gets to pause.
    """

    def __init__(self, source: Any) -> None:
        self._recorder, self._meter, self._pid = WatchRecorder(), BatchMeter(), os.getpid()
        self._recorder.history.pass_length = harmless_length(source)
        self._enter_process()
        is_pooled = hasattr(type(source), "use_multiprocessing")  # a PyDataset
        self._prefetchers = max(1, source.workers) if is_pooled else 1
        self._queue_size = source.max_queue_size + self._prefetchers if is_pooled else 0
        self._filling: list[Call] = []  # this pass's first calls, which fill that queue whatever the loop does
        self._relay = Relay(self._add_prefetched) if is_pooled and source.use_multiprocessing else None
        self._last_ended: dict[int, float] = {}  # in this pass, by prefetcher; the loop's own thread is 0
        self._last_began = self._startup_s = 0.0
        self._calls = 0  # by prefetchers, in this pass

    def __getstate__(self) -> dict[str, Any]:
        """Pickle for a process that multiprocessing starts."""
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._enter_process()

    def note_length(self, length: int) -> int:
        self._recorder.history.pass_length = length
        return length

    def begin_pass(self, make_iterator: Callable[[], Any]) -> Any:
        began = perf_counter()
        iterator = self.between_passes(make_iterator)
        self._startup_s = perf_counter() - began  # in which a DataLoader starts its workers
        return iterator

    def between_passes(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call a function that begins or ends a pass. The time until the next batch is no step."""
        with self._lock:
            if self._filling:
                self._add_short_pass()
            self._last_ended.clear()
        return function(*arguments, **keywords)

    def time(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that gives a batch."""
        relay = self._relay if self._relay and os.getpid() != self._pid else None
        if not relay:
            with self._lock:
                self._recorder.check()  # before there is a batch to lose, since a warning may be raised
        began, cpu_s = perf_counter(), thread_time()
        try:
            batch = function(*arguments)
        except StopIteration:
            with self._lock:
                self._recorder.end_pass(began - self._last_ended.get(0, began))
            raise
        cpu_s, ended = thread_time() - cpu_s, perf_counter()
        samples, size = self._meter.measure(batch)
        if relay or threading.get_ident() != self._loop_thread:
            call = Call(threading.get_native_id(), began, ended, cpu_s, samples, size)
            (relay.send if relay else self._add_prefetched)(call)
            return batch
        with self._lock:
            last_ended, self._last_ended[0] = self._last_ended.get(0), ended
            self._recorder.add_call(self._loop_thread_id, ended - began, cpu_s, samples, size)
            self._add_step(None if last_ended is None else began - last_ended, ended - began)
        return batch

    def stats(self) -> Stats:
        with self._lock:
            self._leave_untimed()
            return self._recorder.stats()

    def _enter_process(self) -> None:
        self._lock, self._loop_thread = threading.RLock(), threading.get_ident()
        self._loop_thread_id = threading.get_native_id()
        _timers.add(self)

    def _add_prefetched(self, call: Call) -> None:
        # TensorFlow's one prefetcher moves between threads.
        caller, busy_s = call.caller if self._prefetchers > 1 else 1, call.ended - call.began
        with self._lock:
            self._recorder.add_call(call.caller, busy_s, call.cpu_s, call.samples, call.size)
            paused_s = max(0.0, call.began - self._last_ended.get(caller, call.began))
            self._calls = self._calls + 1 if self._last_ended else 1
            if self._calls == 1:
                self._add_step(None, busy_s)
            elif self._calls <= self._queue_size:
                self._filling.append(call)
            elif paused_s < SATURATED * busy_s:
                self._add_step(paused_s / self._prefetchers, busy_s / self._prefetchers)
            else:  # it waited for room in its queue, so the loop's steps set its pace
                self._add_step(max(0.0, call.began - self._last_began), 0.0)
            self._last_ended[caller], self._last_began = call.ended, max(self._last_began, call.began)
            if self._relay:
                self._recorder.check()

    def _add_short_pass(self) -> None:
        """Share a pass's time evenly among its batches, if they all fitted in the queue."""
        calls, self._filling = self._filling, []
        period_s = (perf_counter() - min(call.began for call in calls)) / len(calls)
        busy_s = sum(call.ended - call.began for call in calls) / len(calls) / self._prefetchers
        wait_s = min(busy_s, period_s) if period_s - busy_s < SATURATED * busy_s else 0.0
        for _ in calls:
            self._recorder.add_step(period_s - wait_s, wait_s)

    def _leave_untimed(self) -> None:
        self._recorder.add_untimed(len(self._filling))
        self._filling.clear()

    def _add_step(self, step_s: float | None, wait_s: float) -> None:
        if self._filling:
            self._leave_untimed()
        self._recorder.add_step(step_s, wait_s + self._startup_s)
        self._startup_s = 0.0


def timer_for(source: Any) -> BatchTimer:
    """Return the source's one timer, so that wrapping it anew in each epoch forgets nothing."""
    if not (timer := _by_source.get(id(source))):
        timer = BatchTimer(source)
        with suppress(TypeError):  # it cannot be referred to weakly, as a list cannot
            finalize(source, _by_source.pop, id(source))
            _by_source[id(source)] = timer
    return timer


def _renew_locks() -> None:
    """Give a forked child locks of its own, since a thread that it lacks may hold its parent's."""
    for timer in list(_timers):
        timer._enter_process()


_by_source: dict[int, BatchTimer] = {}
_timers: WeakSet[BatchTimer] = WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
