"""A batch stays right for as long as anything refers to it, whatever the loop does."""

import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import loaderd as ld
from support import numbered, numbers_in

WIDE = 20_000  # a batch of such rows is a view of its slot, not a copy
COUNT = 240


@pytest.fixture
def wide(tmp_path):
    return numbered(tmp_path, COUNT, WIDE)


def shared_mappings():
    with open("/proc/self/maps") as maps:
        return [line.split()[0] for line in maps if "memfd:loaderd" in line]


def is_shared(array):
    spans = [[int(end, 16) for end in span.split("-")] for span in shared_mappings()]
    return any(start <= np.asarray(array).ctypes.data < end for start, end in spans)


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_every_batch_can_be_kept(wide, address, framework):
    with ld.Loader(wide, 4, True, framework=framework, address=address) as loader:
        epochs = [list(loader) for _ in range(3)]
    assert [sorted(numbers_in(epoch)) for epoch in epochs] == [list(range(COUNT))] * 3
    assert is_shared(epochs[0][0]["x"]) and not is_shared(epochs[-1][-1]["x"])


def through_dlpack(tensor):
    import torch

    return torch.from_dlpack(tensor)


@pytest.mark.parametrize(
    "keep",
    [
        lambda x: x[1, 5:9],
        pytest.param(lambda x: x.numpy()[1:].T[7], marks=pytest.mark.torch),
        lambda x: through_dlpack(x).detach()[1],
        pytest.param(lambda x: x.numpy().data, marks=pytest.mark.torch),
    ],
    ids=["slice", "numpy view", "dlpack", "memoryview"],
)
def test_any_view_keeps_its_values(wide, address, keep):
    with ld.Loader(wide, 4, True, address=address) as loader:
        kept = keep(next(iter(loader))["x"])
        expected = np.asarray(kept).copy()
        gc.collect()
        for _ in range(3):
            assert len(numbers_in(loader)) == COUNT
        assert is_shared(kept)
    assert np.array_equal(kept, expected)


def test_kept_labels_hold_no_slot(wide, address):
    with ld.Loader(wide, 4, address=address) as loader:
        labels = [(batch["y"], is_shared(batch["x"])) for _ in range(3) for batch in loader]
    assert np.concatenate([y for y, _ in labels]).tolist() == list(range(COUNT)) * 3
    assert all(was_a_view for _, was_a_view in labels)


def test_writing_to_a_batch_changes_no_other(wide, address):
    with ld.Loader(wide, 4, address=address) as loader:
        seen = []
        for _ in range(2):
            for batch in loader:
                seen += numbers_in([batch])
                batch["x"][:] = batch["y"][:] = -1
    assert seen == list(range(COUNT)) * 2


@pytest.mark.parametrize("width", [4, WIDE])
def test_abandoned_iterators_cost_nothing(tmp_path, address, width):
    data = numbered(tmp_path, COUNT, width)
    with (
        ld.Loader(data, 2, True, seed=0, address=address) as loader,
        ld.Loader(data, 2, True, seed=0, num_workers=0) as plain,
    ):
        abandoned = [iter(loader) for _ in range(1000)]
        for batches in abandoned:
            assert numbers_in([next(batches)]) == numbers_in([next(iter(plain))])
        assert len(shared_mappings()) < 50
        assert numbers_in(loader) == numbers_in(plain)


def test_break_then_a_whole_epoch(wide, address):
    with ld.Loader(wide, 4, True, address=address) as loader:
        for stop in range(12):
            for step, _ in enumerate(loader):
                if step == stop:
                    break
            assert sorted(numbers_in(loader)) == list(range(COUNT))


def test_batches_may_die_in_other_threads(wide, address):
    with ld.Loader(wide, 4, True, address=address) as loader:
        seen = []
        checkers = [threading.Thread(target=lambda b: seen.extend(numbers_in([b])), args=(b,)) for b in loader]
        for checker in checkers:
            checker.start()
        again = numbers_in(loader)
        for checker in checkers:
            checker.join()
    assert sorted(seen) == sorted(again) == list(range(COUNT))


def test_a_forked_child_keeps_its_view(wide, address):
    with ld.Loader(wide, 4, framework="numpy", address=address) as loader:
        batch = next(iter(loader))
        wait, go = os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(0 if (batch["x"] == np.arange(4)[:, None]).all() else 1)
        assert is_shared(batch["x"])
        del batch
        for _ in range(3):
            assert len(numbers_in(loader)) == COUNT
        os.write(go, b"!")
        os.close(wait), os.close(go)
        assert os.waitpid(child, 0)[1] == 0


def test_a_forked_child_gets_a_connection_of_its_own(wide):
    with ld.Loader(wide, 4, framework="numpy") as loader:
        batches = iter(loader)
        first = numbers_in([next(batches)])
        if not (child := os.fork()):
            is_right = False
            try:
                is_right = numbers_in(loader) == list(range(COUNT))
                loader.close()
            finally:
                os._exit(0 if is_right else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert first + numbers_in(batches) == list(range(COUNT))


def test_memory_goes_with_the_loader_and_its_last_batch(wide):
    before = shared_mappings()
    loader = ld.Loader(wide, 4)
    batch = next(iter(loader))
    del loader  # without close() or a collection
    assert len(set(shared_mappings()) - set(before)) == 1
    assert numbers_in([batch]) == [0, 1, 2, 3]
    del batch
    assert set(shared_mappings()) <= set(before)


CLOSE_UNDER_SIGNALS = """
import os, signal, sys
import loaderd as ld

data = ld.dataset(y=ld.npy("y_{n}.npy").rows(), root=sys.argv[1])
signal.signal(signal.SIGALRM, lambda *_: None)
for _ in range(20):
    with ld.Loader(data, 4, framework="numpy", address=sys.argv[2]) as loader:
        next(iter(loader))
        signal.setitimer(signal.ITIMER_REAL, 5e-5, 5e-5)
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(len(os.listdir("/proc/self/fd")))
"""


def test_signals_during_close_leave_no_descriptor_behind(tmp_path, address):
    numbered(tmp_path, 8)
    counts = subprocess.check_output([sys.executable, "-c", CLOSE_UNDER_SIGNALS, tmp_path, address]).split()
    assert counts == counts[:1] * 20


def test_dropping_a_batch_runs_no_code_that_could_swallow_ctrl_c(wide, address):
    with ld.Loader(wide, 4, framework="numpy", output="x", address=address) as loader:
        batch, called = next(iter(loader)), []
    gc.collect()  # the batch now holds the last references to its lease and its mapping
    before = set(shared_mappings())
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_qualname))
    del batch
    sys.setprofile(None)
    assert not called and len(before - set(shared_mappings())) == 1
