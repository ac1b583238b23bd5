"""Whatever a sample holds is the user's to overwrite: no later sample is affected."""

import pickle
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import loaderd as ld

ROWS = np.arange(200.0).reshape(2, 100)


def overwrite(value):
    value = vars(value) if isinstance(value, SimpleNamespace) else value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            overwrite(item)
    if isinstance(value, np.ndarray):
        value += 1
    elif isinstance(value, dict | list | set | bytearray):
        value.clear()


def describe_then_overwrite(sample):
    described = repr(sample)
    overwrite(sample)
    return described


def _pickled(folder, value, **keywords):
    (folder / "a.pkl").write_bytes(pickle.dumps(value))
    return ld.dataset(x=ld.pickle("a.pkl", **keywords).rows(), root=folder)


def _tensors(folder):
    import torch

    torch.save([torch.ones(3), torch.ones(4)], folder / "a.pt")
    return ld.dataset(x=ld.pt("a.pt").rows(), root=folder)


def _compressed(folder):
    np.savez_compressed(folder / "a.npz", x=ROWS)
    return ld.dataset(x=ld.npz("a.npz", "x").rows(), root=folder)


def _chunked(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=ROWS, compression="gzip").attrs["a"] = [1, 2]
    return ld.dataset(x=ld.h5("a.h5", "x").rows(), a=ld.h5("a.h5", "x@a"), root=folder)


def _absent(folder):
    (folder / "a.pkl").write_bytes(pickle.dumps({"a": "b"}))
    return ld.dataset({"n": ["a", "b"]}, x=ld.pickle("{n}.pkl", missing={"a": np.zeros(2)}), root=folder)


DECLARATIONS = {
    "ragged cells": lambda _: ld.dataset({"c": [[1, 2], [3]]}, c=ld.column("c")),
    "nested cells": lambda _: ld.dataset({"c": [[np.ones(2)], []]}, c=ld.column("c")),
    "even cells": lambda _: ld.dataset({"c": ROWS}, c=ld.column("c")),
    "missing": _absent,
    "pickled list": lambda folder: _pickled(folder, [{"a": ROWS, "b": [1]}, {"a": ROWS, "b": [[2]]}]),
    "pickled containers": lambda folder: _pickled(folder, [{1, 2}, [bytearray(b"a")]]),
    "trusted list": lambda folder: _pickled(folder, [ROWS, SimpleNamespace(a=ROWS)], trust=True),
    "tensors": _tensors,
    "npz": _compressed,
    "hdf5": _chunked,
}


@pytest.mark.parametrize("kind", DECLARATIONS)
def test_a_transform_may_overwrite_its_sample(tmp_path, kind):
    dataset = DECLARATIONS[kind](tmp_path)
    expected = [repr(sample) for sample in dataset]
    twice = dataset.subset([0, 1, 0, 1])
    with ld.Loader(twice, 4, transform=describe_then_overwrite, num_workers=0) as loader:
        assert list(loader) == list(loader) == [expected * 2]
