"""The ordering around copies to a GPU, on the CPU: a stand-in GPU reads a slot as late as a real one might."""

import ctypes
import weakref
from collections import deque, namedtuple
from itertools import islice

import numpy as np
import pytest
import torch

import loaderd as ld
from loaderd.system.mapping import address_of
from loaderd_client.devices import cuda
from support import numbered, numbers_in

Copy = namedtuple("Copy", "address target staged")


class LateGpu:
    """A copy runs only when the host waits for it, or has asked `patience` times. Until then its target is garbage.

    Like a real GPU it holds the address of a slot, and nothing that keeps the slot mapped.
    """

    device = torch.device("cpu")

    def __init__(self):
        self.patience, self.pins_left, self.failing_uploads = float("inf"), float("inf"), ()
        self.pending, self.pinned, self.staged, self.faults = deque(), {}, {}, []
        self.awaited = {}  # each tensor that the compute stream may use, by its address
        self.pins = self.attempts = self.uploads = 0

    def pin(self, memory):
        if self.pins >= self.pins_left:
            return False
        self.pins += 1
        assert address_of(memory) not in self.pinned
        self.pinned[address_of(memory)] = weakref.finalize(memory, self.faults.append, "unmapped while pinned")
        self.pinned[address_of(memory)].atexit = False
        return True

    def unpin(self, memory):
        start = address_of(memory)
        if any(start <= copy.address < start + memory.nbytes for copy in self.pending):
            self.faults.append("unpinned under a copy")
            self.finish()
        self.pinned.pop(start).detach()

    def stage(self, tensor):
        staged = tensor.clone()
        self.staged[staged.data_ptr()] = staged
        return staged

    def upload(self, tensor):
        self.attempts += 1
        if self.attempts in self.failing_uploads:
            raise torch.cuda.OutOfMemoryError
        address, staged = tensor.data_ptr(), self.staged.pop(tensor.data_ptr(), None)
        ranges = ((start, start + mapped.peek()[0].nbytes) for start, mapped in self.pinned.items() if mapped.alive)
        assert staged is not None or any(start <= address <= stop - tensor.nbytes for start, stop in ranges)
        self.pending.append(Copy(address, torch.full_like(tensor, -1), staged))
        self.uploads += 1
        self.pending[-1].target.upload_number = self.uploads
        return self.pending[-1].target

    def fence(self):
        return LateFence(self, self.uploads)

    def hand_over(self, tensors, fence):
        self.awaited |= {tensor.data_ptr(): tensor for tensor in tensors if tensor.upload_number <= fence.uploads}

    def finish(self, uploads=float("inf")):
        assert "unmapped while pinned" not in self.faults
        while self.pending and self.pending[0].target.upload_number <= uploads:
            copy = self.pending.popleft()
            ctypes.memmove(copy.target.data_ptr(), copy.address, copy.target.nbytes)

    def use(self, tensor):
        """What a kernel would read."""
        assert tensor.data_ptr() in self.awaited, "the compute stream did not wait for this tensor's copy"
        self.finish(self.awaited[tensor.data_ptr()].upload_number)
        return tensor

    def numbers_in(self, batches):
        """Only after the last batch, since the host may run any distance ahead of the GPU."""
        return numbers_in({name: self.use(batch[name]) for name in "xy"} for batch in list(batches))


class LateFence:
    def __init__(self, gpu, uploads):
        self.gpu, self.uploads, self.queries = gpu, uploads, 0

    def query(self):
        self.queries += 1
        if self.queries > self.gpu.patience:
            self.synchronize()
        return not self.gpu.pending or self.gpu.pending[0].target.upload_number > self.uploads

    def synchronize(self):
        self.gpu.finish(self.uploads)


@pytest.fixture
def gpu(monkeypatch):
    gpu = LateGpu()
    monkeypatch.setattr(cuda, "Gpu", lambda device: gpu)
    yield gpu
    assert not gpu.faults
    assert not gpu.pinned


def order_of(data, epoch=0, seed=1):
    with ld.Loader(data, 64, True, seed=seed, num_workers=0) as loader:
        loader.set_epoch(epoch)
        return numbers_in(loader)


@pytest.mark.parametrize("patience", [0, 3, float("inf")])
@pytest.mark.parametrize("width", [4, 8192])
def test_a_slot_is_refilled_only_after_its_copy(tmp_path, address, gpu, patience, width):
    data, gpu.patience = numbered(tmp_path, 300, width), patience
    with ld.Loader(data, 4, True, seed=1, device="cuda", address=address) as loader:
        assert gpu.numbers_in([*loader, *loader]) == order_of(data) + order_of(data, 1)
    assert 0 < gpu.pins < 30, "each slot is pinned once, not once a batch"


def test_the_next_batches_are_already_in_flight(tmp_path, address, gpu):
    with ld.Loader(numbered(tmp_path, 400), 4, device="cuda", output="x", address=address) as loader:
        ahead = [gpu.uploads - handed_out for handed_out, _ in enumerate(loader, 1)]
    assert max(ahead) == cuda.UPLOADS_AHEAD


def test_abandoned_passes_keep_their_batches(tmp_path, address, gpu):
    data = numbered(tmp_path, 100)
    with ld.Loader(data, 4, True, seed=1, device="cuda", address=address) as loader:
        firsts = [batch for _ in range(30) for batch in islice(loader, 2)]
        assert gpu.numbers_in(loader) == order_of(data, 30)
    assert gpu.numbers_in(firsts) == [number for epoch in range(30) for number in order_of(data, epoch)[:8]]


def test_slots_that_grow_are_pinned_anew(tmp_path, address, gpu):
    for number in range(40):
        np.save(tmp_path / f"{number}.npy", np.full(int(1.4**number), number, "int32"))
    data = ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path)
    with ld.Loader(data, 1, device="cuda", output="x", address=address) as loader:
        batches = list(loader)
        assert gpu.pins > len(gpu.pinned), "no slot was replaced"
    for number, x in enumerate(batches):
        assert x.shape == (1, int(1.4**number)) and (gpu.use(x) == number).all()


@pytest.mark.parametrize("is_closed", [True, False])
def test_the_end_of_a_loader_waits_for_its_copies(tmp_path, address, gpu, is_closed):
    loader = ld.Loader(numbered(tmp_path, 100), 4, device="cuda", address=address)
    batches = list(islice(loader, 3))
    assert gpu.pending
    if is_closed:
        loader.close()
    del loader
    assert not gpu.pending and not gpu.pinned
    assert gpu.numbers_in(batches) == list(range(12))


@pytest.mark.parametrize("pins", [0, 2])
def test_a_failed_registration_warns_once_and_stages(tmp_path, address, gpu, pins):
    gpu.pins_left = pins
    with ld.Loader(numbered(tmp_path, 100), 4, device="cuda", address=address) as loader:
        with pytest.warns(UserWarning, match="refused to pin") as caught:
            assert gpu.numbers_in([*loader, *loader]) == [*range(100), *range(100)]
        assert len(caught) == 1


def test_a_full_gpu_costs_only_the_batch_that_does_not_fit(tmp_path, address, gpu):
    gpu.failing_uploads = {2, *range(21, 200, 10)}  # the first batch's second array, and then any
    batches, lost = [], 0
    with ld.Loader(numbered(tmp_path, 400), 4, device="cuda", address=address) as loader:
        iterator = iter(loader)
        for step in range(100):
            try:
                batches.append((step, next(iterator)))
            except torch.cuda.OutOfMemoryError:
                lost += 1
    assert 1 <= lost <= len(gpu.failing_uploads)
    assert gpu.numbers_in(batch for _, batch in batches) == [4 * step + at for step, _ in batches for at in range(4)]


Pair = namedtuple("Pair", "x y")


def test_every_tensor_of_a_nested_batch_is_moved(tmp_path, gpu):
    def collate(samples):
        x, y = (torch.tensor(np.array([sample[name] for sample in samples])) for name in "xy")
        return {"pairs": [Pair(x, y)], "half": (y.bfloat16(),), "names": [str(n) for n in y.tolist()], "np": x.numpy()}

    with ld.Loader(numbered(tmp_path, 200, 100), 4, device="cuda", collate_fn=collate, num_workers=1) as loader:
        batches = list(loader)
    assert gpu.numbers_in(batch["pairs"][0]._asdict() for batch in batches) == list(range(200))
    for batch in batches:
        numbers = batch["pairs"][0].y.tolist()
        assert gpu.use(batch["half"][0]).tolist() == numbers == batch["np"][:, 0].tolist()
        assert batch["names"] == list(map(str, numbers))


def test_two_loaders_share_a_gpu(tmp_path, address, gpu):
    data = numbered(tmp_path, 200)
    with (
        ld.Loader(data, 4, True, seed=1, device="cuda", address=address) as one,
        ld.Loader(data, 4, True, seed=2, device="cuda", address=address) as other,
    ):
        batches = zip(*zip(one, other, strict=True), strict=True)
        assert list(map(gpu.numbers_in, batches)) == [order_of(data), order_of(data, seed=2)]


def test_a_missing_gpu_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="torch finds"):
        ld.Loader(numbered(tmp_path, 4), device="cuda:99")
