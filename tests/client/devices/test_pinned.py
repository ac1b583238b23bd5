"""`pin_memory=True`, against the stand-in for CUDA."""

import os
import signal
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch

import loaderd as ld
from loaderd_client.devices import pinned
from loaderd_client.transport.ring import Ring
from support import numbered, numbers_in, wait_until


@pytest.fixture(autouse=True)
def no_thread_is_left(gpu):
    yield
    assert not stagers()


def stagers():
    return [thread for thread in threading.enumerate() if thread.name == "loaderd-pin"]


def before_each_allocation(monkeypatch, action):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, **keywords: action() or empty(*size, **keywords))


@pytest.mark.parametrize("width", [3, 8192])
def test_a_thread_on_the_ranks_gpu_gives_each_tensor_its_own_memory(tmp_path, address, gpu, width):
    with ld.Loader(numbered(tmp_path, 600, width), 4, pin_memory=True, address=address) as loader:
        torch.cuda.set_device(1)
        batches = [*loader, *loader]
        assert list(gpu.pinned_by) == [(*stagers(), 1)]
    assert gpu.calls["set_device"] < 200, "no slot held several batches"
    assert numbers_in(batches) == [*range(600), *range(600)]
    tensors = [tensor for batch in batches for tensor in batch.values()]
    assert all(tensor.is_pinned() and tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)


def test_the_next_slots_are_staged_while_the_trainer_is_away(tmp_path, address, gpu, singly):
    with ld.Loader(numbered(tmp_path, 400), 4, pin_memory=True, output="x", address=address) as loader:
        ahead = []
        for handed_out, _ in enumerate(islice(loader, 20), 1):
            time.sleep(0.005)
            ahead.append(gpu.pinned_by.total() - handed_out)
    assert max(ahead) == pinned.STAGED_AHEAD


def test_abandoned_passes_keep_their_batches(tmp_path, address):
    data = numbered(tmp_path, 400, 4096)
    with ld.Loader(data, 4, True, seed=1, pin_memory=True, address=address) as loader:
        firsts = [batch for _ in range(8) for batch in islice(loader, 30)]
    with ld.Loader(data, 4, True, seed=1, num_workers=0) as loader:
        assert numbers_in(firsts) == numbers_in(batch for _ in range(8) for batch in islice(loader, 30))


def test_every_tensor_of_a_nested_batch_is_pinned(tmp_path):
    def collate(samples):
        y = torch.tensor([sample["y"] for sample in samples])
        return {"half": (y.bfloat16(),), "empty": y[:0], "sum": y.sum(), "np": np.repeat(y.numpy(), 100)}

    with ld.Loader(numbered(tmp_path, 200), 4, pin_memory=True, collate_fn=collate, num_workers=1) as loader:
        batches = list(loader)
    for batch, numbers in zip(batches, np.arange(200).reshape(-1, 4).tolist(), strict=True):
        assert batch["half"][0].is_pinned() and batch["half"][0].tolist() == numbers == batch["np"][::100].tolist()
        assert batch["empty"].shape == (0,) and batch["sum"].item() == sum(numbers)


def test_an_error_is_raised_with_its_own_batch(tmp_path, address, monkeypatch):
    empty = torch.empty

    def refuse_the_short_batch(shape, **keywords):
        if shape[0] == 1:
            raise RuntimeError("no pinned memory")
        return empty(shape, **keywords)

    with ld.Loader(numbered(tmp_path, 401), 4, pin_memory=True, address=address) as loader:
        monkeypatch.setattr(torch, "empty", refuse_the_short_batch)
        for _ in range(2):
            iterator = iter(loader)
            assert numbers_in(islice(iterator, 100)) == list(range(400))
            with pytest.raises(RuntimeError, match="no pinned memory"):
                next(iterator)


def test_without_a_thread_the_trainer_copies(tmp_path, address, gpu, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with ld.Loader(numbered(tmp_path, 100), 4, pin_memory=True, address=address) as loader:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert numbers_in(loader) == list(range(100))
    assert list(gpu.pinned_by) == [(threading.current_thread(), 0)]


def test_ctrl_c_during_a_copy_loses_no_batch(tmp_path, address, monkeypatch, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    interrupts = [signal.SIGINT]
    with ld.Loader(numbered(tmp_path, 100), 4, pin_memory=True, address=address) as loader:
        main = threading.get_ident()
        before_each_allocation(monkeypatch, lambda: interrupts and signal.pthread_kill(main, interrupts.pop()))
        iterator = iter(loader)
        with pytest.raises(KeyboardInterrupt):
            next(iterator)
        assert numbers_in(iterator) == list(range(100))


def test_the_collector_may_close_a_loader_from_its_thread(tmp_path, address, gpu, monkeypatch, singly):
    owner, is_dropped = [ld.Loader(numbered(tmp_path, 400), 4, pin_memory=True, address=address)], threading.Event()

    def drop_the_loader():
        """Waits in the first copy that is made ahead, and then lets go of the last reference."""
        if gpu.calls["set_device"] == 2 and not is_dropped.is_set():
            is_dropped.wait()
            owner.clear()

    before_each_allocation(monkeypatch, drop_the_loader)
    filled_ahead = Ring.filled_ahead
    monkeypatch.setattr(Ring, "filled_ahead", lambda ring, _: wait_until(lambda: list(filled_ahead(ring, 1))))
    assert numbers_in(islice(owner[0], 1)) == [0, 1, 2, 3]
    is_dropped.set()
    wait_until(lambda: not stagers())


def test_a_forked_child_stages_with_a_thread_of_its_own(tmp_path, address):
    with ld.Loader(numbered(tmp_path, 100), 4, pin_memory=True, address=address) as loader:
        iterator = iter(loader)
        first = next(iterator)
        if not (child := os.fork()):
            try:
                signal.alarm(20)
                os._exit(numbers_in(iterator) != list(range(4, 100)) or len(stagers()) != 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert numbers_in([first, *iterator]) == list(range(100))
