"""Overlap many listings or stats on threads, but only after they prove to wait: otherwise threads only cost time."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from itertools import islice
from typing import TypeVar

from loaderd.errors import ShortageError
from loaderd.system.shortage import naming_shortages

THREADS = 64
TRIAL_CALLS = 4  # timed together, since a clock costs about as much as a cached stat
SLOW_CALL_S = 200e-6  # of waiting; a local SSD answers sooner, a network does not
SLOW_TRIALS = 2  # in a row; a single one may be the scheduler's doing
TASK_CALLS = 16  # at most, for one task of a thread

T = TypeVar("T")
R = TypeVar("R")


class Stopwatch:
    """Measures how this thread has spent its time."""

    def __init__(self) -> None:
        self._wall, self._cpu = time.monotonic(), time.thread_time()

    def lap(self) -> tuple[float, float]:
        """Return the seconds of waiting and of computing since the last lap."""
        wall, cpu = self._wall, self._cpu
        self._wall, self._cpu = time.monotonic(), time.thread_time()
        return (self._wall - wall) - (self._cpu - cpu), self._cpu - cpu


class ConcurrentCalls:
    """A `map` that remembers whether its calls wait. No thread outlives one, so the process may fork in between."""

    def __init__(self, *, are_slow: bool = False) -> None:
        self._slow_trials = SLOW_TRIALS if are_slow else 0

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        results: list[R] = []
        stopwatch = Stopwatch()
        for at in range(0, len(items), TRIAL_CALLS):
            if self._slow_trials >= SLOW_TRIALS and len(items) - at > 1:
                return results + _in_threads(function, items[at:])
            results += map(function, trial := items[at : at + TRIAL_CALLS])
            waited, computed = stopwatch.lap()
            self._slow_trials = self._slow_trials + 1 if waited > max(computed, len(trial) * SLOW_CALL_S) else 0
        return results


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Cut the items into lists of `size`."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def _in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    tasks = batches(items, max(1, min(TASK_CALLS, len(items) // (4 * THREADS))))
    context = copy_context()  # which says what stores there are

    def run(task: list[T]) -> list[R]:
        return context.copy().run(list, map(function, task))

    with suppress(ShortageError), naming_shortages("calls cannot overlap"), ThreadPoolExecutor(THREADS) as pool:
        return [result for done in pool.map(run, tasks) for result in done]
    return list(map(function, items))  # which takes no thread, and one descriptor
