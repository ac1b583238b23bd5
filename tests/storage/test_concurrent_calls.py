"""Calls that wait are overlapped, and give what they give one by one."""

import os
import threading

import h5py
import numpy as np
import pytest

import loaderd as ld
from clocks import Clock, Gate
from every_route import refused, save
from loaderd.storage import concurrent_calls
from loaderd.worker import indexer

NAMES = [(str(a), str(b)) for a in range(6) for b in range(8)]


@pytest.fixture
def clock(monkeypatch):
    return Clock().install(monkeypatch, concurrent_calls)


@pytest.fixture
def slow_down(tmp_path, monkeypatch, clock):
    """Makes one kind of call on the test's files seem slow, and returns the set of the threads that make it."""
    save(tmp_path, {f"{a}/{b}/x.npy": [int(a + b)] for a, b in NAMES})

    def delay(name, **having):
        call, gate, threads = getattr(os, name), Gate(2), set()

        def wrapper(path=".", **keywords):
            if str(path).startswith(f"{tmp_path}/") and having.items() <= keywords.items():
                threads.add(threading.get_ident())
                clock.sleep(0.002)
                gate.pass_through()
            return call(path, **keywords)

        monkeypatch.setattr(os, name, wrapper)
        return threads

    return delay


@pytest.mark.parametrize("pattern", ["{a}/{b}/{c}.npy", "**/x.npy", "{a}/**/*.npy"])
def test_listings_and_stats_overlap(tmp_path, slow_down, pattern):
    listing, statting = slow_down("scandir"), slow_down("stat")
    dataset = ld.dataset(x=ld.npy(pattern).rows(), root=tmp_path)
    assert [sample["x"] for sample in dataset] == [int(a + b) for a, b in NAMES]
    assert len(listing) > 1 and len(statting) > 1


@pytest.mark.parametrize(
    ("pattern", "call", "having"),
    [("{a}/{b}/x.npy", "stat", {"follow_symlinks": False}), ("{a}/{b}/*.npy", "scandir", {})],
)
def test_a_tables_files_are_sought_together(tmp_path, slow_down, pattern, call, having):
    threads = slow_down(call, **having)
    table = [{"a": a, "b": b} for a, b in [*NAMES[:30], ("0", "absent"), *NAMES[30:]]]
    dataset = ld.dataset(table, x=ld.npy(pattern, missing=-1), root=tmp_path)
    numbers = [int(a + b) for a, b in NAMES]
    assert [sample["x"].item() for sample in dataset] == [*numbers[:30], -1, *numbers[30:]]
    assert len(threads) > 1
    refused(ld.dataset(table, x=ld.npy(pattern), root=tmp_path), None, "absent", "row 31")


def test_calls_that_do_not_wait_start_no_thread(monkeypatch):
    monkeypatch.setattr(concurrent_calls.Stopwatch, "lap", lambda _: (0.01, 0.02))
    assert set(concurrent_calls.ConcurrentCalls().map(lambda _: threading.get_ident(), range(100))) == {
        threading.get_ident()
    }


def test_an_error_in_a_thread_reaches_the_caller(clock):
    def fail_in_a_thread(_):
        clock.sleep(0.001)
        return 1 / (threading.current_thread() is threading.main_thread())

    threads = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        concurrent_calls.ConcurrentCalls().map(fail_in_a_thread, range(100))
    assert threading.active_count() == threads


def test_scanners_grow_with_waiting_as_far_as_memory_allows(monkeypatch):
    monkeypatch.setattr(indexer, "usable_cpus", lambda ranks=None: 2)
    monkeypatch.setattr(indexer, "available_memory", lambda: 8 * 2**30)
    cases = (0, 0.1, 0), (0.09, 0.01, 0), (0.1, 0, 0), (0.1, 0, 2**30)
    assert [indexer._scanners(*case) for case in cases] == [4, 20, 64, 4]


def test_a_scan_that_is_handed_over_loses_no_key(tmp_path, address):
    for part in range(3):
        with h5py.File(tmp_path / f"{part}.h5", "w") as file:
            file.update({str(key): np.int32(2000 * part + key) for key in range(2000)})
    dataset = ld.dataset(x=ld.h5("{n}.h5", "{key}"), root=tmp_path)
    with ld.Loader(dataset, 6000, framework="numpy", address=address) as loader:
        assert [batch["x"].tolist() for batch in loader] == [list(range(6000))]


def test_a_link_through_a_file_hides_none_of_its_neighbours(tmp_path):
    save(tmp_path, {"a/1.npy": 1, "b/2.npy": 2})
    (tmp_path / "b/notes").symlink_to("2.npy/gone")
    assert [sample["x"] for sample in ld.dataset(x=ld.npy("{a}/{b}.npy"), root=tmp_path)] == [1, 2]


def test_a_cycle_that_branches_is_found(tmp_path):
    save(tmp_path, {"x.npy": 1})
    for name in "ab":
        (tmp_path / name).symlink_to(".")
    refused(ld.dataset(x=ld.npy("**/x.npy"), root=tmp_path), None, "cycle")
