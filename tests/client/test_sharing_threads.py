"""Threads that share a loader take turns."""

import copy
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import loaderd as ld
from differential import Made, values
from loaderd_client.iteration import loader_state
from support import numbered, numbers_in


def on_threads(work, count=4):
    with ThreadPoolExecutor(count) as pool:
        return [future.result() for future in [pool.submit(work) for _ in range(count)]]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_one_iterator_gives_each_sample_once(tmp_path, address, num_workers):
    with ld.Loader(numbered(tmp_path, 3000), 4, True, num_workers=num_workers, address=address) as loader:
        batches = iter(loader)
        assert sorted(number for share in on_threads(lambda: numbers_in(batches)) for number in share) == [*range(3000)]
        assert loader.state_dict()["epoch"] == 1


def test_each_threads_own_pass_is_whole():
    with ld.Loader(Made(int, 40), 4, True, num_workers=1) as loader:
        first, second = on_threads(lambda: values(loader), 2)
    assert first != second and sorted(first) == sorted(second) == [*range(40)]


@pytest.fixture
def held():
    """A loader whose second batch a thread is waiting for, the event that ends the wait, and the thread's future."""
    waiting, go_on, thread = threading.Event(), threading.Event(), ThreadPoolExecutor(1)
    loader = ld.Loader(Made(lambda index: index != 1 or waiting.set() or go_on.wait(), 3), None, num_workers=0)
    next(batches := iter(loader))
    future = thread.submit(next, batches)
    waiting.wait()
    with thread:
        yield loader, go_on, future
        go_on.set()


def test_looking_at_a_loader_waits_for_no_batch(held):
    loader, *_ = held
    assert (len(loader), loader.state_dict()["cursor"], loader.stats().batches) == (3, 1, 1)


def test_closing_leaves_a_waiting_thread_its_batch(held, monkeypatch):
    loader, go_on, future = held
    monkeypatch.setattr(loader_state, "CLOSE_WAIT_S", 0)
    loader.close()
    go_on.set()
    assert future.result() is True
    with pytest.raises(ValueError, match="closed"):
        iter(loader)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forks_and_copies_do_not_inherit_a_threads_turn(held):
    loader, *_ = held
    assert next(iter(copy.deepcopy(loader))) is True
    child = multiprocessing.get_context("fork").Process(target=lambda: next(iter(loader)))
    child.start()
    child.join()
    assert child.exitcode == 0
    child.close()
