"""ld.watch stands in for any source of batches, and it and the Loader warn by themselves."""

import copy
import errno
import gc
import inspect
import math
import multiprocessing
import operator
import os
import pickle
import threading
import time
import warnings
import weakref
from collections import UserDict, UserList
from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import make_dataclass

import numpy as np
import pytest

import loaderd as ld
import loaderd_client.iteration.iterator
from clocks import Clock
from differential import Made, values
from loaderd.system.usage import Scheduling
from loaderd_client.diagnosis import monitor, process_tree
from loaderd_client.watching import timer
from support import numbered, wait_until
from system.machines import in_fresh_process

MIB = 2**20


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timer, "thread_time", (clock := Clock()).thread_time)
    monkeypatch.setattr(monitor, "thread_time", lambda: 0)
    monkeypatch.setattr(process_tree, "scheduling_of", lambda *_: Scheduling(0, 0))  # an idle machine
    return clock.install(monkeypatch, timer, loaderd_client.iteration.iterator)


def look_often():
    """Let the batches alone decide when the kernel is asked, however quick this machine is."""
    monitor.LEAST_GAP_S, monitor.EARLY_TIME_SHARE = 0, math.inf


def pairs(count, size=4):
    for number in range(count):
        yield np.full((size, 2), number, "float32"), {"y": np.zeros(size, "uint8"), "name": "ab"}


def test_a_generator_stays_one():
    watched = ld.watch(pairs(5))
    assert inspect.isgenerator(watched) and iter(watched) is watched and watched
    assert not isinstance(watched, Sized) and not hasattr(watched, "__getitem__")
    assert next(watched)[0][0, 0] == 0 and [x[0, 0] for x, _ in watched] == [1, 2, 3, 4]
    stats = watched.stats()
    assert isinstance(stats, ld.Stats)
    assert (stats.batches, stats.samples, stats.bytes_used) == (5, 20, 5 * (32 + 4 + 2))


def test_other_iterables_keep_their_attributes_and_batches():
    class Batches(list):
        size = 4

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.clear()

    source = Batches(pairs(3))
    with ld.watch(source) as watched:
        watched.size *= 2
        assert (len(watched), source.size, repr(watched)) == (3, 8, repr(source)) and isinstance(watched, Batches)
        assert all(a is b for _ in range(2) for a, b in zip(watched, source, strict=True)) and watched[1] is source[1]
        assert (watched.stats().batches, watched.stats().passes) == (7, 2) and ld.watch(watched) is watched
    assert not watched


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_is_watched_anew(duplicate):
    list(watched := ld.watch(range(3)))
    assert list(twin := duplicate(watched)) == [0, 1, 2] and twin.stats().batches == watched.stats().batches == 3


def test_a_copy_has_attributes_of_its_own():
    watched = ld.watch(UserList([1]))
    copy.copy(watched).data = [2]
    assert list(watched) == [1]


class Touchy(Mapping):
    """A batch that must be left alone, as a lazy one or a TensorDict must."""

    def __getitem__(self, *_):
        pytest.fail("it was touched")

    __iter__ = __len__ = __bool__ = __getitem__


@pytest.mark.parametrize(
    ("batch", "samples", "size"),
    [
        (UserDict(x=np.zeros((3, 2)), note=None), 3, 56),
        (make_dataclass("Batch", ["x"])(np.zeros(5, "uint8")), 5, 5),
        ([{"tokens": list(range(100))}] * 32, 32, 25_600),
        ((np.zeros(7), Touchy()), 7, 0),
        (np.float32(1), 1, 4),
    ],
    ids=["UserDict", "dataclass", "lists", "opaque", "scalar"],
)
def test_batches_are_measured_or_count_as_unknown(batch, samples, size):
    watched = ld.watch([batch] * 3)
    assert all(each is batch for each in watched)
    assert (watched.stats().samples, watched.stats().bytes_used) == (3 * samples, 3 * size)


def test_a_failed_diagnosis_does_not_reach_the_loop(numbers, monkeypatch):
    def fail(history):
        failures.append(len(history.snapshots))
        raise OSError(errno.EMFILE, "no descriptors")

    failures = []
    monkeypatch.setattr(monitor, "find_trainer_growth", fail)
    assert list(numbers(20)) == list(range(20)) and failures


def test_an_error_passes_through_and_the_pass_goes_on():
    watched = ld.watch(map(operator.floordiv, [6, 6, 6], [1, 0, 2]))
    assert next(watched) == 6
    with pytest.raises(ZeroDivisionError):
        next(watched)
    assert list(watched) == [3]


def test_what_gives_no_batches_is_refused():
    with pytest.raises(TypeError, match="not a function. Call it"):
        ld.watch(pairs)


def test_a_loader_watches_itself():
    class Own(ld.Loader):
        pass

    with Own(range(4), 2, num_workers=0, framework="numpy") as loader:
        assert ld.watch(loader) is loader


def test_time_is_divided_into_steps_and_waits(clock):
    class Slow:
        def __iter__(self):
            clock.sleep(3)
            return (clock.compute(0.03) for _ in range(21))

    watched = ld.watch(Slow())
    for _ in range(2):
        for _ in watched:
            clock.sleep(0.01)
        clock.sleep(100)
    stats = watched.stats()
    assert (stats.step_seconds, stats.wait_fraction, stats.startup_seconds) == pytest.approx((0.01, 0.75, 6.06))
    assert stats.bottleneck == "transform" and "is the CPU" in str(stats) and "healthy" not in str(stats)


def test_a_loader_that_sleeps_is_not_called_bound_by_the_cpu(clock):
    list(watched := ld.watch(clock.sleep(0.1) for _ in range(200)))
    assert "mostly sleeps" in str(watched.stats()) and not watched.stats().findings


def test_a_healthy_loop_is_called_so(clock):
    for _ in (watched := ld.watch(pairs(500))):
        clock.sleep(0.05)
    assert "looks healthy" in str(watched.stats())


@pytest.mark.parametrize(("batch_s", "wait_fraction"), [(0.04, 0), (0.05, 1)])
def test_a_prefetcher_is_waited_for_only_if_it_never_pauses(clock, batch_s, wait_fraction):
    def prefetch():
        for _ in watched:
            clock.sleep(0.05 - batch_s)

    watched = ld.watch(clock.compute(batch_s) for _ in range(50))
    (thread := threading.Thread(target=prefetch)).start()
    thread.join()
    assert watched.stats().wait_fraction == pytest.approx(wait_fraction)
    assert watched.stats().samples_per_second == pytest.approx(20, rel=0.01)


class Queued:
    """Has what tells a PyDataset that Keras reads ahead of, into a queue."""

    workers, use_multiprocessing, max_queue_size = 1, False, 10

    def __init__(self, clock):
        self.compute = clock.compute

    def __getitem__(self, number):
        return self.compute(0.01)

    def on_epoch_end(self):
        pass


@pytest.mark.parametrize("length", [8, 50])
def test_filling_a_queue_is_no_wait(clock, length):
    def prefetch():
        for _ in range(20):
            ends_at = clock.perf_counter() + 0.01 + (length - 1) * 0.05
            for number in range(length):
                clock.sleep(0.04 * (number > 10))
                watched[number]
            clock.sleep(ends_at - clock.perf_counter())
            watched.on_epoch_end()

    watched = ld.watch(Queued(clock))
    (thread := threading.Thread(target=prefetch)).start()
    thread.join()
    stats = watched.stats()
    assert (stats.batches, stats.passes, stats.findings) == (20 * length, 20, {})
    assert (stats.wait_fraction, stats.step_seconds, stats.step_growth) == pytest.approx((0, 0.05, 1))


def test_wrapping_in_each_epoch_forgets_nothing(clock):
    source = UserList(range(5))
    with pytest.warns(RuntimeWarning, match="step keeps growing") as warned:
        for epoch in range(100):
            for _ in ld.watch(source):
                clock.sleep(0.005 + epoch * 1e-3)
    assert len(warned) == 1 and ld.watch(source).stats().passes == 100


@pytest.fixture(params=["watch", "Loader"])
def numbers(request):
    """Makes a source of the numbers up to a count."""
    if request.param == "watch":
        return lambda count: ld.watch(range(count))
    return lambda count: ld.Loader(range(count), None, num_workers=0, framework="numpy")


def test_a_growing_step_is_warned_of_once_at_the_loop(clock, numbers):
    batches = numbers(400)
    with pytest.warns(RuntimeWarning, match="step keeps growing") as warned:
        for number in batches:
            clock.sleep(0.005 + number * 2e-4)
    assert [warning.filename for warning in warned] == [__file__]
    assert str(warned[0].message) in str(batches.stats())


def test_so_is_one_in_epochs_of_one_batch(clock, numbers):
    batches = numbers(1)
    with pytest.warns(RuntimeWarning, match="step keeps growing"):
        for epoch in range(400):
            for _ in batches:
                clock.sleep(0.005 + epoch * 2e-4)
    assert batches.stats().bottleneck == "consumer"


def test_a_warning_that_is_raised_loses_no_batch(clock, numbers):
    batches, taken, raised = iter(numbers(400)), [], 0
    with warnings.catch_warnings(action="error"), suppress(StopIteration):
        while True:
            try:
                taken.append(next(batches))
            except RuntimeWarning:
                raised += 1
            clock.sleep(0.005 + len(taken) * 2e-4)
    assert (taken, raised) == (list(range(400)), 1)


def test_an_export_warns_of_its_batch_fn(tmp_path, clock):
    def extract(batch):
        clock.sleep(0.005 + batch["y"][0] * 2e-4)
        return batch

    loader = ld.Loader(numbered(tmp_path, 300), 1, num_workers=0, framework="numpy")
    with pytest.warns(RuntimeWarning, match="batch_fn keeps growing") as warned:
        ld.export(loader, tmp_path / "out", extract)
    assert [warning.filename for warning in warned] == [__file__]


def leaking(count):
    kept = []

    def leak(index):
        kept.append(np.ones(MIB, "uint8"))
        return index, os.getpid()

    return Made(leak, count)


def check_leak(make, where):
    look_often()
    with pytest.warns(RuntimeWarning, match=f"Memory keeps growing in {where}") as warned:
        indices, pids = zip(*make(leaking(240)), strict=True)
    assert values(indices) == list(range(240))
    assert len(warned) == 1 and any(f"pid {pid}" in str(warned[0].message) for pid in set(values(pids)))


def in_a_loader(workers):
    loader = lambda data: ld.Loader(data, 2, num_workers=workers, framework="numpy")  # noqa: E731
    check_leak(loader, "a worker" if workers else "the main process")


def in_a_data_loader(workers):
    from torch.utils.data import DataLoader

    check_leak(lambda data: ld.watch(DataLoader(data, 2, num_workers=workers)), "a worker" if workers else "the main")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("check", [in_a_loader, pytest.param(in_a_data_loader, marks=pytest.mark.torch)])
def test_a_leak_is_found_in_its_process_with_the_defaults(check, workers):
    in_fresh_process(check, workers)


def check_kept_batches():
    from torch.utils.data import DataLoader

    look_often()
    watched = ld.watch(DataLoader(Made(lambda _: np.ones(MIB, "uint8"), 40), 2, num_workers=1, persistent_workers=True))
    with pytest.warns(RuntimeWarning, match="the main process"):
        kept = [(batch, batch.max()) for _ in range(7) for batch in watched]
    assert len(kept) == 140


@pytest.mark.torch
def test_so_are_a_data_loaders_batches_that_are_kept():
    in_fresh_process(check_kept_batches)


def check_single_batches():
    look_often()
    loader = ld.Loader(leaking(10**6), 4, num_workers=0, framework="numpy")
    with loader, pytest.warns(RuntimeWarning, match="the main process"):
        for _ in range(60):
            next(iter(loader))


def test_so_is_one_in_a_loop_that_takes_one_batch_a_pass():
    in_fresh_process(check_single_batches)


def check_two_loops():
    look_often()
    kept, train, validation = [], ld.watch(range(60)), iter(ld.watch(range(60)))
    with pytest.warns(RuntimeWarning, match="the main process") as warned:
        for _ in train:
            kept.append((next(validation), np.ones(4 * MIB, "uint8")))
    assert len(warned) == 1 and "memory" in train.stats().findings and "memory" in validation.stats().findings


def test_loops_side_by_side_warn_of_one_leak_once():
    in_fresh_process(check_two_loops)


def check_copies(megabytes, limit, words):
    look_often()
    rows = [bytes(2**11 + number % 2) for number in range(megabytes * 2**9)]
    data = Made(lambda index: sum(map(len, rows[index * 2**9 : (index + 1) * 2**9])), megabytes)
    loader = ld.Loader(data, 1, num_workers=1, prefetch_factor=2, framework="numpy", max_worker_growth=limit)
    with loader, pytest.warns(RuntimeWarning, match=f"{words}.*copies every page"):
        assert len(list(loader)) == megabytes


def test_copied_pages_are_growth():
    in_fresh_process(check_copies, 240, None, "Memory grows in a worker")


def test_they_count_towards_a_workers_limit():
    in_fresh_process(check_copies, 60, "20MiB", "a worker grew by")


@pytest.mark.torch
def test_a_data_loader_stays_one():
    import torch
    from torch.utils.data import DataLoader

    def make():
        return DataLoader(range(10), 4, True, num_workers=1, generator=torch.Generator().manual_seed(1))

    watched, plain = ld.watch(source := make()), make()
    assert issubclass(type(watched), DataLoader) and len(watched) == len(iter(watched)) == len(iter(plain)) == 3
    assert watched.sampler is source.sampler
    assert [values(watched), values(watched)] == [values(plain), values(plain)]
    assert (watched.stats().samples, watched.stats().bytes_used) == (20, 160)
    assert values(type(watched)(range(3), 2)) == [0, 1, 2] and watched.stats().samples == 23  # as Lightning does
    for original in ld.watch(DataLoader(range(3))), type(watched)(range(3), 2):
        for twin in copy.copy(original), pickle.loads(pickle.dumps(original)):
            assert values(twin) == [0, 1, 2] and twin.stats().samples == 3 and vars(twin) is not vars(original)


@pytest.mark.torch
def test_a_samplers_length_is_not_asked_for():
    from torch.utils.data import DataLoader

    class Drawing(list):
        def __len__(self):
            pytest.fail("counting may draw random numbers")

    watched = ld.watch(DataLoader(range(4), batch_sampler=Drawing([[3, 1], [0]])))
    assert values(watched) == [3, 1, 0]


@pytest.mark.torch
def test_persistent_workers_end_with_the_last_reference():
    from torch.utils.data import DataLoader

    watched = ld.watch(DataLoader(range(4), num_workers=1, persistent_workers=True))
    assert values(watched) == values(watched) == [0, 1, 2, 3]
    workers = weakref.ref(watched._iterator)
    del watched
    assert workers() is None


@pytest.mark.torch
def test_workers_that_compute_are_told_from_ones_that_sleep():
    from torch.utils.data import DataLoader

    def compute(_):
        ends_at = time.process_time() + 0.02
        while time.process_time() < ends_at:
            pass
        return 0

    for work, bottleneck in (compute, "transform"), (lambda _: time.sleep(0.02) or 0, "network"):
        list(watched := ld.watch(DataLoader(Made(work, 60), num_workers=2)))
        assert watched.stats().bottleneck == bottleneck


class Pooled:
    """Has what tells a PyDataset that Keras runs in other processes."""

    workers, use_multiprocessing, max_queue_size = 2, True, 10

    def __getitem__(self, number):
        return np.zeros(number + 1)


def check_relay(method):
    os.setsid()  # for multiprocessing's resource tracker, which outlives this process by a moment
    watched, context = ld.watch(Pooled()), multiprocessing.get_context(method)
    (worker := context.Process(target=operator.getitem, args=(watched, 4))).start()
    worker.join()
    wait_until(lambda stats=watched.stats: stats().samples == 5)
    del watched, worker
    wait_until(lambda: gc.collect() >= 0 and threading.active_count() == 1)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_timings_come_back_from_other_processes(method):
    in_fresh_process(check_relay, method)
