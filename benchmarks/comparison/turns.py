"""One contestant's turn: a fresh process takes batches as fast as they come, and checks each."""

import gc
import importlib
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import numpy as np

from .machine import Meters, available_bytes

FIRST_EPOCH = ", first epoch"
WARM_UP_SHARE = 1 / 3  # of the time that is measured
LONGEST_EPOCH_S = 30  # a longer one is cut short
PATIENCE_S = 120  # a turn that runs over by this much has hung


class Hosts:
    """A process for each library, which imports it once and forks every turn. Importing takes longer than a turn."""

    def __init__(self):
        self._hosts = {}

    def load(self, library):
        if library not in self._hosts:
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
            self._hosts[library] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._hosts[library].submit(_import, library).result()

    def run(self, turn, contestant, *arguments):
        self.load(contestant.library)
        return self._hosts[contestant.library].submit(_in_a_fork, turn, contestant, *arguments).result()

    def close(self):
        for host in self._hosts.values():
            host.shutdown()


def _import(library):
    for module in library.split():
        importlib.import_module(module)
    gc.freeze()  # or each turn's first collection would copy the library's pages


def _in_a_fork(turn, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(turn, *arguments).result()


def timed_turn(contestant, setting, workload, seconds):
    """For loaders that keep nothing between epochs: a short warm-up, then a span of time."""
    signal.alarm(int(2 * seconds) + PATIENCE_S)
    # Workers deliver in volleys, so a span begins and ends with a whole one.
    volley = max(1, setting.get("workers", 1)) * workload.batch_size
    with closing(contestant.batches(workload, **setting)) as batches:
        take(batches, workload, 0, volley)
        take(batches, workload, seconds * WARM_UP_SHARE, volley)
        return {contestant.name: take(batches, workload, seconds, volley)}


def epochs_turn(contestant, setting, workload, seconds):
    """For a loader with caches: the first epoch with the loader's start, then as `timed_turn` but in whole epochs."""
    signal.alarm(int(2 * seconds) + PATIENCE_S)
    with closing(contestant.batches(workload, **setting)) as batches:
        taken = []
        for span_s in 0, seconds * WARM_UP_SHARE, seconds:
            starts_an_epoch = sum(figures["samples"] for figures in taken) % len(workload) == 0
            taken.append(take(batches, workload, span_s, len(workload), starts_an_epoch))
        return {contestant.name + FIRST_EPOCH: taken[0], contestant.name: taken[-1]}


def take(batches, workload, seconds, unit, starts_an_epoch=False):
    """Takes whole units of samples until the time is up, and returns what that cost."""
    samples, due, available, numbers = 0, unit, [], []
    began = Meters.now()
    for x, y in batches:
        x, y = workload.received(x, y)
        if not workload.is_right(x, y):
            raise ValueError("a batch holds wrong values")
        samples += len(y)
        numbers.append(workload.numbers(y))
        late_s = time.perf_counter() - began.wall_s - seconds
        if (samples >= due and late_s >= 0) or late_s > LONGEST_EPOCH_S:
            break
        if samples >= due:
            due += unit
        if late_s + seconds > len(available):  # once a second
            available.append(available_bytes())
    spent = began.since()
    numbers = np.concatenate(numbers)
    _check_order(numbers[: len(workload)])
    if starts_an_epoch:
        _check_epochs(numbers, len(workload))
    return {
        "samples": samples,
        "samples_per_s": samples / spent.wall_s,
        "cpu_us": spent.cpu_s / samples * 1e6,
        "disk_bytes": spent.disk_bytes / samples,
        "available_bytes": np.mean([*available, available_bytes()]),
    }


def _check_epochs(numbers, count):
    """For a span that begins with an epoch."""
    for first in range(0, len(numbers), count):
        if np.bincount(numbers[first : first + count]).max() > 1:
            raise ValueError("an epoch holds a sample twice")


def _check_order(numbers):
    """Loosely, because a span may straddle two epochs, and some shuffles are weak."""
    if np.count_nonzero(np.bincount(numbers)) < len(numbers) / 2:
        raise ValueError("the batches repeat the same samples")
    if np.count_nonzero(np.diff(numbers) == 1) > len(numbers) / 2:
        raise ValueError("the samples are not shuffled")
