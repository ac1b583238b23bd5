"""The ordering around copies to a GPU, on the CPU: a stand-in GPU reads a slot as late as a real one might."""

import io
from collections import namedtuple
from itertools import cycle, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import loaderd as ld
from loaderd_client.devices import cuda
from loaderd_client.transport.ring import COPYING_LIMIT
from support import numbered, numbers_in


def numbers_on(gpu, batches):
    """Only after the last batch, since the host may run any distance ahead of the GPU."""
    return numbers_in({name: gpu.use(batch[name]) for name in "xy"} for batch in list(batches))


def order_of(data, epoch=0, seed=1):
    with ld.Loader(data, 64, True, seed=seed, num_workers=0) as loader:
        loader.set_epoch(epoch)
        return numbers_in(loader)


@pytest.mark.parametrize("patience", [0, 3, float("inf")])
@pytest.mark.parametrize("width", [4, 8192])
def test_a_slot_is_refilled_only_after_its_copy(tmp_path, address, gpu, patience, width):
    data, gpu.patience = numbered(tmp_path, 300, width), patience
    with ld.Loader(data, 4, True, seed=1, device="cuda", address=address) as loader:
        assert numbers_on(gpu, [*loader, *loader]) == order_of(data) + order_of(data, 1)
    assert 0 < gpu.calls["register"] < 30, "each slot is pinned once, not once a batch"
    assert gpu.calls["upload"] < 100, "no slot held several batches"


def test_the_next_slots_are_already_in_flight(tmp_path, address, gpu, singly):
    gpu.patience = 0
    with ld.Loader(numbered(tmp_path, 400), 4, device="cuda", output="x", address=address) as loader:
        ahead = [gpu.calls["upload"] - handed_out for handed_out, _ in enumerate(loader, 1)]
    assert max(ahead) == cuda.UPLOADS_AHEAD


def test_the_host_waits_for_the_gpu_only_once_that_has_every_slot(tmp_path, gpu, singly):
    depth, batches = 8, []
    with ld.Loader(numbered(tmp_path, 400), 4, device="cuda", num_workers=1, prefetch_factor=depth) as loader:
        iterator = iter(loader)
        while not gpu.calls["synchronize"]:
            batches.append(next(iterator))
        assert len(batches[:-1]) == depth + COPYING_LIMIT + 1
        assert numbers_on(gpu, [*batches, *iterator]) == list(range(400))
        assert gpu.calls["register"] <= depth + COPYING_LIMIT + 1, "the ring grew instead of waiting"


def test_the_calls_into_cuda_are_those_that_the_docs_count(tmp_path, address, gpu):
    gpu.patience = 0
    with ld.Loader(numbered(tmp_path, 2000), 4, device="cuda", address=address) as loader:
        batches, calls = len(list(loader)), gpu.calls.copy()
    slots, taken = calls["upload"], calls.pop("wait_event")
    assert slots - cuda.UPLOADS_AHEAD <= taken <= slots < batches / 2
    assert calls.pop("query") <= taken
    pinning = calls.pop("register", 0) + calls.pop("unregister", 0)
    for_batches = {"current_stream": batches, "copy within": 2 * batches}
    for_slots = {"switch device": slots + pinning, "switch stream": slots, "upload": slots, "record_event": slots}
    assert calls == for_batches | for_slots | {"record_stream": taken}


def test_each_batch_may_be_taken_on_another_stream(tmp_path, address, gpu):
    batches = []
    with ld.Loader(numbered(tmp_path, 800), 4, device="cuda", address=address) as loader:
        iterator = iter(loader)
        for stream in islice(cycle([torch.cuda.Stream() for _ in range(3)]), len(loader)):
            with torch.cuda.stream(stream):
                batches.append(next(iterator))
    assert gpu.calls["wait_event"] > gpu.calls["upload"], "no slot was read by several streams"
    assert numbers_on(gpu, batches) == list(range(800))


@pytest.mark.parametrize("width", [3, 2**15 + 1])
def test_tensors_share_nothing_with_their_slot_or_each_other(tmp_path, address, gpu, width):
    np.save(tmp_path / "x.npy", x := np.random.default_rng(0).integers(256, size=(600, width), dtype="uint8"))
    np.save(tmp_path / "y.npy", np.arange(600))
    data = ld.dataset(x=ld.npy("x.npy").rows(), y=ld.npy("y.npy").rows(), root=tmp_path)
    with ld.Loader(data, 3, device="cuda", output=("x", "y"), address=address) as loader:
        batches = [[gpu.use(tensor) for tensor in batch] for batch in list(loader)]
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for batch in batches for tensor in batch)
    torch.save(batches[-1], io.BytesIO())  # which refuses views of one storage as two types
    weight = torch.ones((), requires_grad=True)
    loss = (weight * batches[-1][1]).sum()
    for batch in batches[:-1]:
        batch[1].zero_()
    loss.backward()  # which refuses if a tensor with the same version counter was written to
    assert weight.grad == 597 + 598 + 599
    assert np.array_equal(torch.cat([batch[0] for batch in batches]), x)


def test_empty_arrays_scalars_and_times_arrive(tmp_path, address, gpu):
    arrays = {"e": np.zeros((9, 0), "float32"), "c": np.arange(9) * 1j, "t": np.arange(9).astype("M8[D]")}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    data = ld.dataset(**{name: ld.npy(f"{name}.npy").rows() for name in arrays}, root=tmp_path)
    with ld.Loader(data, None, device="cuda", address=address) as loader:
        samples = list(loader)
    assert [(gpu.use(each["e"]).shape, gpu.use(each["c"]).item(), each["t"]) for each in samples] == [
        ((0,), number * 1j, arrays["t"][number]) for number in range(9)
    ]


@pytest.mark.parametrize("keywords", [{"device": "cuda"}, {"pin_memory": True}])
def test_byte_strings_stay_on_the_host(tmp_path, address, gpu, keywords):
    contents = [bytes([n]) * 999 * n for n in range(200)]
    pq.write_table(pa.table({"x": contents}), tmp_path / "data.parquet")
    data = ld.dataset(x=ld.parquet(tmp_path / "data.parquet", "x").rows())
    with ld.Loader(data, 4, output="x", address=address, **keywords) as loader:
        assert [content for batch in list(loader) for content in batch] == contents


def test_abandoned_passes_keep_their_batches(tmp_path, address, gpu):
    data = numbered(tmp_path, 100)
    with ld.Loader(data, 4, True, seed=1, device="cuda", address=address) as loader:
        firsts = [batch for _ in range(30) for batch in islice(loader, 2)]
        assert numbers_on(gpu, loader) == order_of(data, 30)
    assert numbers_on(gpu, firsts) == [number for epoch in range(30) for number in order_of(data, epoch)[:8]]


def test_slots_that_grow_are_pinned_anew(tmp_path, address, gpu):
    for number in range(40):
        np.save(tmp_path / f"{number}.npy", np.full(int(1.4**number), number, "int32"))
    data = ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path)
    with ld.Loader(data, 1, device="cuda", output="x", address=address) as loader:
        batches = list(loader)
        assert gpu.calls["unregister"], "no slot was replaced"
    for number, x in enumerate(batches):
        assert x.shape == (1, int(1.4**number)) and (gpu.use(x) == number).all()


@pytest.mark.parametrize("is_closed", [True, False])
def test_the_end_of_a_loader_waits_for_its_copies(tmp_path, address, gpu, is_closed):
    loader = ld.Loader(numbered(tmp_path, 100), 4, device="cuda", address=address)
    batches = list(islice(loader, 3))
    assert gpu.streams[-1].pending
    if is_closed:
        loader.close()
    del loader
    assert not gpu.streams[-1].pending and not gpu.registered
    assert numbers_on(gpu, batches) == list(range(12))


@pytest.mark.parametrize("pins", [0, 2])
def test_a_failed_registration_warns_once_and_stages(tmp_path, address, gpu, pins):
    gpu.pins_left = pins
    with ld.Loader(numbered(tmp_path, 100), 4, device="cuda", address=address) as loader:
        with pytest.warns(UserWarning, match="refused to pin") as caught:
            assert numbers_on(gpu, [*loader, *loader]) == [*range(100), *range(100)]
        assert len(caught) == 1


def test_a_full_gpu_costs_only_the_batch_that_does_not_fit(tmp_path, address, gpu):
    gpu.failing_copies = {("copy within", 2), ("copy within", 151), *(("upload", at) for at in range(2, 200, 10))}
    batches, lost = [], 0
    with ld.Loader(numbered(tmp_path, 400), 4, device="cuda", address=address) as loader:
        iterator = iter(loader)
        for step in range(100):
            try:
                batches.append((step, next(iterator)))
            except torch.cuda.OutOfMemoryError:
                lost += 1
    assert 2 <= lost <= len(gpu.failing_copies)
    kept = numbers_on(gpu, (batch for _, batch in batches))
    assert kept == [4 * step + at for step, _ in batches for at in range(4)]


Pair = namedtuple("Pair", "x y")


def test_every_tensor_of_a_nested_batch_is_moved(tmp_path, gpu):
    def collate(samples):
        x, y = (torch.tensor(np.array([sample[name] for sample in samples])) for name in "xy")
        return {"pairs": [Pair(x, y)], "half": (y.bfloat16(),), "names": [str(n) for n in y.tolist()], "np": x.numpy()}

    with ld.Loader(numbered(tmp_path, 200, 100), 4, device="cuda", collate_fn=collate, num_workers=1) as loader:
        batches = list(loader)
    assert numbers_on(gpu, (batch["pairs"][0]._asdict() for batch in batches)) == list(range(200))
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
        assert [numbers_on(gpu, each) for each in batches] == [order_of(data), order_of(data, seed=2)]


def test_a_missing_gpu_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="torch finds"):
        ld.Loader(numbered(tmp_path, 4), device="cuda:99")
