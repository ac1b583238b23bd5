"""User code that leaks memory: the leak is measured, and its workers are replaced."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loaderd as ld
from differential import Made, values
from system.machines import in_fresh_process

PR_SET_THP_DISABLE, PR_GET_THP_DISABLE = 41, 42
LIMITED = {"max_worker_growth": "20MiB", "framework": "numpy"}


@pytest.fixture
def small_pages():
    """With huge pages, memory grows in steps of 2 MiB, which blurs the figure for a leak of 20."""
    prctl = ctypes.CDLL(None).prctl
    before = prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0)
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    yield
    prctl(PR_SET_THP_DISABLE, before, 0, 0, 0)


def check_leak():
    kept = []

    def leak(index):
        kept.append(np.ones(2**20, "uint8"))
        return index, len(kept)

    loader = ld.Loader(Made(leak, 200), 4, num_workers=2, **LIMITED)
    with loader, pytest.warns(RuntimeWarning, match=r"(1\.[01] MiB|10\d\d\.\d KiB) per sample") as warned:
        indices, leaked = zip(*loader, strict=True)
    assert values(indices) == [*range(200)] and max(values(leaked)) <= 20 + 2 * 4
    assert [warning.filename for warning in warned] == [__file__] and loader.stats().worker_restarts >= 5


def test_a_leaking_worker_is_replaced_with_one_warning(small_pages):
    in_fresh_process(check_leak)


def check_leak_from_a_thread():
    def train():
        for _ in range(2):  # the first is mapped apart, and teaches malloc to keep the second
            np.ones(25 * 2**20, "uint8")
        check_leak()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(train).result()


def test_a_leak_cannot_hide_at_the_end_of_a_threads_heap(small_pages):
    in_fresh_process(check_leak_from_a_thread)


def test_a_leak_cannot_hide_in_memory_that_the_trainer_has_freed():
    pieces, kept = [bytearray(b"x" * 2**16) for _ in range(1000)], []
    del pieces[:-1]  # the last keeps the heap from shrinking

    def leak(index):
        kept.append(bytearray(b"x" * 2**16))
        return index

    loader = ld.Loader(Made(leak, 500), 4, num_workers=1, **LIMITED)
    with loader, pytest.warns(RuntimeWarning, match="probably leaks memory"):
        assert values(loader) == [*range(500)]
