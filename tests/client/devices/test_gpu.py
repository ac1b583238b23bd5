"""The checks that need a real GPU. Run them with `pytest -m gpu`."""

import warnings
from itertools import cycle, islice

import numpy as np
import pytest
import torch

import loaderd as ld
from loaderd.protocol.dtypes import is_widening
from loaderd_client.devices import cuda_calls
from support import numbered, numbers_in

pytestmark = pytest.mark.gpu

COUNT, WIDTH = 512, 2**14
STALL_CYCLES = 20_000_000  # some milliseconds, in which a worker can refill a slot


def numbers_on(device, batches):
    batches = list(batches)
    assert {tensor.device for batch in batches for tensor in batch.values()} == {torch.device(device)}
    return numbers_in({name: tensor.cpu() for name, tensor in batch.items()} for batch in batches)


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, COUNT, WIDTH)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_arrive_and_slots_can_be_pinned(data, num_workers):
    with warnings.catch_warnings(), ld.Loader(data, 8, device="cuda", num_workers=num_workers) as loader:
        warnings.filterwarnings("error", "CUDA refused to pin")
        assert numbers_on("cuda:0", loader) == numbers_on("cuda:0", loader) == list(range(COUNT))


def test_a_slow_copy_stream_gets_the_right_bytes(data, monkeypatch):
    upload = cuda_calls.Gpu.upload

    def stalled(gpu, tensor):
        with torch.cuda.stream(gpu._stream):
            torch.cuda._sleep(STALL_CYCLES)
        return upload(gpu, tensor)

    monkeypatch.setattr(cuda_calls.Gpu, "upload", stalled)
    with ld.Loader(data, 8, device="cuda") as loader:
        copies = [{name: tensor.clone() for name, tensor in batch.items()} for batch in loader]
        assert numbers_on("cuda:0", copies) == list(range(COUNT))


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_slow_model_keeps_its_batch(data, has_own_stream):
    """The host drops each batch long before the kernels that read it run."""
    copies = []
    with (
        ld.Loader(data, 8, device="cuda") as loader,
        torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None),
    ):
        for batch in loader:
            torch.cuda._sleep(STALL_CYCLES)
            copies.append({name: tensor.clone() for name, tensor in batch.items()})
        assert numbers_on("cuda:0", copies) == list(range(COUNT))


def test_each_batch_may_be_taken_on_another_stream(data):
    copies = []
    with ld.Loader(data, 1, device="cuda") as loader:  # small enough to share slots
        iterator = iter(loader)
        for stream in islice(cycle([torch.cuda.Stream() for _ in range(3)]), COUNT):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(STALL_CYCLES // 10)
                copies.append(next(iterator))
    torch.cuda.synchronize()
    assert numbers_on("cuda:0", copies) == list(range(COUNT))


def test_kept_labels_hold_no_slot(data):
    before = torch.cuda.memory_allocated()
    with ld.Loader(data, 8, device="cuda") as loader:
        labels = [batch["y"] for batch in loader]
    assert torch.cuda.memory_allocated() - before < 2**20
    assert torch.cat(labels).tolist() == list(range(COUNT))


@pytest.mark.parametrize("stored", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "float32"])
def test_the_gpu_widens_as_the_host_does(tmp_path, stored):
    x = np.random.default_rng(0).integers(256, size=(8, 2**18), dtype="uint8").view(stored)
    np.save(tmp_path / "x.npy", x)
    wide = map(np.dtype, ["int16", "int32", "int64", "float16", "float32", "float64"])
    fields = {each.name: ld.npy("x.npy", dtype=each).rows() for each in wide if is_widening(x.dtype, each)}
    with ld.Loader(ld.dataset(**fields, root=tmp_path), 8, device="cuda", num_workers=1) as loader:
        [batch] = loader
    for name in fields:
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(batch[name].cpu().numpy(), x.astype(name), strict=True)


def test_batches_outlive_abandoned_passes_and_the_loader(data):
    with ld.Loader(data, 8, device="cuda") as loader:
        kept = [batch for _ in range(20) for batch in islice(loader, 2)]
    assert numbers_on("cuda:0", kept) == list(range(16)) * 20


@pytest.mark.parametrize("num_workers", [0, 2])
def test_nested_batches(data, num_workers):
    def collate(samples):
        batch = torch.utils.data.default_collate(samples)
        return [({"inner": batch}, "text")]

    with ld.Loader(data, 8, device="cuda", collate_fn=collate, num_workers=num_workers) as loader:
        assert numbers_on("cuda:0", (outer["inner"] for [(outer, _)] in loader)) == list(range(COUNT))


def test_two_loaders_at_once(data):
    with ld.Loader(data, 8, device="cuda") as one, ld.Loader(data, 8, device="cuda") as other:
        for batches in zip(*zip(one, other, strict=True), strict=True):
            assert numbers_on("cuda:0", batches) == list(range(COUNT))


@pytest.mark.parametrize("num_workers", [0, 2])
def test_pin_memory_without_a_device(data, num_workers):
    copies = []
    with ld.Loader(data, 8, pin_memory=True, num_workers=num_workers) as loader:
        for batch in loader:
            assert all(tensor.is_pinned() for tensor in batch.values())
            torch.cuda._sleep(STALL_CYCLES)
            copies.append({name: tensor.to("cuda", non_blocking=True) for name, tensor in batch.items()})
    assert numbers_on("cuda:0", copies) == list(range(COUNT))


def test_a_gpu_that_is_not_the_default(data):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with ld.Loader(data, 8, device="cuda:1") as named, ld.Loader(data, 8, device="cuda") as current:
        assert numbers_on("cuda:1", named) == list(range(COUNT))
        assert torch.cuda.current_device() == 0
        with torch.cuda.device(1):
            assert numbers_on("cuda:1", current) == list(range(COUNT))


def test_a_failed_registration_leaves_cuda_usable(data, monkeypatch):
    pin = cuda_calls.Gpu.pin
    monkeypatch.setattr(cuda_calls.Gpu, "pin", lambda gpu, memory: pin(gpu, memory[:0]))  # CUDA refuses a size of 0
    with ld.Loader(data, 8, device="cuda") as loader, pytest.warns(UserWarning, match="refused to pin") as caught:
        copies = [{name: tensor + 0 for name, tensor in batch.items()} for batch in loader]
    assert numbers_on("cuda:0", copies) == list(range(COUNT))
    assert sum("refused to pin" in str(warning.message) for warning in caught) == 1
