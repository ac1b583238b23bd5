"""Learn whether each call on a field's files waits, as over a network, so that only threads can overlap them."""

import resource
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from loaderd.errors import DataError
from loaderd.storage.ranges.file_list import FileList

# Beside a wait of this length for each sample, handing it to a thread costs next to nothing.
SLOW_SAMPLE_S = 250e-6
SLOW_CALL_S = 2e-3
SLOW_BYTES_PER_S = 200e6  # large samples may take this much longer
ROWS_PER_SLEEP = 16  # a single long sleep is a hiccup, not latency
# A busy disk makes a quick file system wait now and then, so that is given up only once the excess adds up to this.
TOLERATED_S = 0.25
THREADED_BATCHES = 64  # before the worker tries reading for itself again
PROBES = 2
# Streaks of quick batches. The worker reads 2**streak rows of the next one itself.
_CONVINCING, _EVERY_ROW = 8, 32


class LatencyProbe:
    """Decides how many rows the worker reads itself, and how many it leaves to threads.

    Once calls prove slow, threads do all the reading. Then the worker tries one row itself, then two, then four. Until
    that has convinced it, one slow batch is enough to go back to threads.
    """

    def __init__(self) -> None:
        self._streak: int | None = None  # until it is probed; negative while threads do all the reading
        self._excess_s: dict[bool, float] = {}  # the recent sleep beyond what is allowed, by `is_reading`

    @property
    def is_high(self) -> bool:
        return self._streak is not None and self._streak < _CONVINCING

    def own_rows(self, files: FileList, numbers: Iterable[int]) -> int:
        """Return how many rows of the next batch the worker should read itself, given the files of that batch."""
        if files.store.is_remote:  # it overlaps what it has been told to prefetch
            return 1 << _EVERY_ROW
        if self._streak is None:
            is_slow = all(_is_slow(files, int(number)) for number in islice(numbers, PROBES))
            self._streak = -THREADED_BATCHES if is_slow else _EVERY_ROW
        if self._streak >= 0:
            return 1 << self._streak
        self._streak += 1
        return 0

    @contextmanager
    def watching(self, rows: int, size: int, *, is_reading: bool) -> Iterator[None]:
        """Time the worker's own calls for so many rows of `size` bytes: either the hints, or the reads."""
        began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_THREAD)
        yield
        if self._streak is None or self._streak < 0 or not rows:
            return
        after = resource.getrusage(resource.RUSAGE_THREAD)
        asleep_s = time.perf_counter() - began - (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
        excess_s = asleep_s - rows * (SLOW_SAMPLE_S + size / SLOW_BYTES_PER_S)
        if (after.ru_nvcsw - before.ru_nvcsw) * ROWS_PER_SLEEP < rows:
            excess_s = min(excess_s, 0.0)
        total_s = self._excess_s[is_reading] = max(0.0, self._excess_s.get(is_reading, 0.0) + excess_s)
        if total_s > TOLERATED_S or (self.is_high and excess_s > SLOW_CALL_S):
            self._streak, self._excess_s = -THREADED_BATCHES, {}
        elif is_reading:
            self._streak = min(self._streak + 1, _EVERY_ROW)


def _is_slow(files: FileList, number: int) -> bool:
    began, sleeps = time.perf_counter(), resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    try:
        with files.open(number) as file:
            file.read(0, 1)
    except (DataError, OSError, EOFError):
        return False
    return time.perf_counter() - began > SLOW_CALL_S and resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > sleeps
