"""Declared batches whose samples differ: in length, in kind, or by being broken."""

import pickle

import numpy as np
import pytest

import loaderd as ld
from every_route import refused, save


@pytest.fixture(params=["caller", "workers"])
def where(request, address):
    return {"num_workers": 0} if request.param == "caller" else {"address": address}


def batches(dataset, batch_size, **keywords):
    with ld.Loader(dataset, batch_size, **keywords) as loader:
        return list(loader)


def plain(batch):
    return {name: value.tolist() for name, value in batch.items()}


def test_padding(tmp_path, where):
    save(tmp_path, {"a0.npy": [1, 2], "a1.npy": np.zeros(0, int), "a2.npy": [3]} | {f"y{n}.npy": n for n in range(3)})
    save(tmp_path, {"b0.npy": [[1, 2]], "b1.npy": [[3], [4]], "b2.npy": [[5]]})
    dataset = ld.dataset(root=tmp_path, **{name: ld.npy(name + "{n}.npy") for name in "aby"})
    first, last = map(plain, batches(dataset, 2, pad={"a": -1, "b": 9}, **where))
    assert first == {
        "a": [[1, 2], [-1, -1]],
        "a_length": [2, 0],
        "b": [[[1, 2], [9, 9]], [[3, 9], [4, 9]]],
        "b_length": [[1, 2], [2, 1]],
        "y": [0, 1],
    }
    assert last == {"a": [[3]], "a_length": [1], "b": [[[5]]], "b_length": [[1, 1]], "y": [2]}
    assert batches(dataset, 2, pad=0, output=("a_length", "y"), **where)[0][0].tolist() == [2, 0]
    with pytest.raises(ld.DataError, match="b1.npy.*b0.npy"):
        batches(dataset, 2, pad={"a": 0}, **where)


def test_strings_and_objects_arrive_as_lists(tmp_path, where):
    import torch

    records = [{"ids": np.arange(n), "text": "é" * n, "tags": ["a"] * n, "note": None, "n": n} for n in (2, 1)]
    (tmp_path / "x").write_bytes(pickle.dumps(records))
    [batch] = batches(ld.dataset(x=ld.pickle("x").rows(), root=tmp_path), 2, pad=0, output="x", **where)
    assert (batch["text"], batch["tags"], batch["note"]) == (["éé", "é"], [["a", "a"], ["a"]], [None, None])
    assert batch["ids"].tolist() == [[0, 1], [0, 0]] and batch["ids_length"].tolist() == [2, 1]
    assert isinstance(batch["n"], torch.Tensor) and batch["n"].tolist() == [2, 1]


def test_a_late_sample_may_be_far_larger(tmp_path, where):
    lengths = [4000] * 30 + [400_000, 4000]
    save(tmp_path, {f"{n}.npy": np.full(length, n + 1, "f4") for n, length in enumerate(lengths)})
    found = batches(ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path), 2, pad=0, **where)
    samples = [sample for batch in found for sample in zip(batch["x"], batch["x_length"], strict=True)]
    assert [length for _, length in samples] == lengths
    assert all((x[:length] == n + 1).all() and not x[length:].any() for n, (x, length) in enumerate(samples))


@pytest.mark.parametrize("read", [ld.npy, lambda path: ld.npz(path, "x")], ids=["unscanned", "scanned"])
def test_skipping(tmp_path, where, read, caplog):
    for n in range(8):
        with open(tmp_path / str(n), "wb") as file:
            if n not in (0, 4, 5):
                np.save(file, np.full(40, n)) if read is ld.npy else np.savez(file, x=np.full(40, n))
    dataset = ld.dataset(x=read("{n}"), y=ld.column("n", dtype=int), root=tmp_path)
    with ld.Loader(dataset, 2, on_error="skip", **where) as loader:
        found, skipped = list(loader), loader.stats().skipped
    assert all((batch["x"] == batch["y"][:, None]).all() for batch in found)
    first, second, [substitute], last = (batch["y"].tolist() for batch in found)
    assert (first, second, last) == ([1], [2, 3], [6, 7]) and substitute not in (0, 4, 5)
    assert [(skip.sample, "empty" in skip.error) for skip in skipped] == [(0, True), (4, True), (5, True)]
    assert "substitute" in caplog.text
    refused(dataset, None, "empty")


def test_a_dataset_can_be_indexed_inside_a_transform(tmp_path):
    save(tmp_path, {"x.npy": np.arange(240).reshape(6, 40)})
    dataset = ld.dataset(x=ld.npy("x.npy").rows(name="i"), i=ld.column("i", dtype=int), root=tmp_path)
    [batch] = batches(dataset, 6, num_workers=1, transform=lambda sample: dataset[5 - sample["i"]])
    assert batch["x"][:, 0].tolist() == [200, 160, 120, 80, 40, 0]
