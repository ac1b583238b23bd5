"""A `dtype=` that widens is applied on the GPU, and gives what the host would."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
import torch

import loaderd as ld
from loaderd.protocol.dtypes import is_widening

TYPES = [np.dtype(each) for each in (*"?bBhHiIlLefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, "M8[s]")]
ROWS, WIDTH = 300, 1001


def as_tensor(array):
    return torch.from_numpy(array.view("uint8")).view(getattr(torch, array.dtype.name))


def test_every_widening_is_exact_in_numpy_and_in_torch():
    pairs = [pair for pair in product(TYPES, TYPES) if is_widening(*pair)]
    assert (np.dtype("uint8"), np.dtype("float32")) in pairs
    bits = np.arange(2**16, dtype="uint16")
    bits = np.concatenate([bits, np.random.default_rng(0).permutation(bits), bits[-1:].repeat(2)])
    for stored, wanted in pairs:
        with np.errstate(invalid="ignore"):
            narrow = bits.view(stored)
            exact, wide = narrow.astype("float64"), narrow.astype(wanted)
            np.testing.assert_array_equal(wide.astype("float64"), exact)
        np.testing.assert_array_equal(as_tensor(narrow).to(getattr(torch, wanted.name)).double(), exact)


def check_against_host(gpu, data, batch_size=4, **keywords):
    """Return the bytes that were uploaded for each element of `x`."""
    with ld.Loader(data, batch_size, device="cuda", **keywords) as loader:
        batches = list(loader)
    with ld.Loader(data, batch_size, **keywords | {"num_workers": 0, "address": None}) as loader:
        for batch, expected in zip(batches, loader, strict=True):
            for name in batch | expected:
                assert batch[name].dtype == expected[name].dtype and gpu.use(batch[name]).equal(expected[name])
    return gpu.uploaded_bytes / sum(batch["x"].numel() for batch in batches)


def rows(folder, stored, wanted):
    np.save(folder / "x.npy", np.random.default_rng(0).integers(256, size=(ROWS, WIDTH)).astype(stored))
    np.save(folder / "y.npy", np.arange(ROWS, dtype="int16"))
    return ld.dataset(x=ld.npy("x.npy", dtype=wanted).rows(), y=ld.npy("y.npy", dtype="int64").rows(), root=folder)


@pytest.mark.parametrize(
    ("stored", "wanted", "keywords", "carried"),
    [
        ("uint8", "float32", {}, 1),
        ("uint8", "float32", {"batch_size": ROWS // 10}, 1),
        ("uint8", "bfloat16", {"pad": 0, "on_error": "skip"}, 1),
        ("uint8", "float32", {"sampler": range(ROWS - 1, -1, -1)}, 1),
        (">u2", "int64", {}, 2),
        ("int32", "float32", {}, 4),
        ("float64", "uint8", {}, 1),
    ],
)
def test_the_bus_carries_the_narrower_type(tmp_path, address, gpu, stored, wanted, keywords, carried):
    data = rows(tmp_path, stored, wanted)
    ahead = 1.5  # labels, and the start of the next epoch
    assert carried <= check_against_host(gpu, data, address=address, **keywords) < ahead * carried


def test_a_transform_gets_the_wide_type(tmp_path, gpu):
    data = rows(tmp_path, "uint8", "float32")
    assert check_against_host(gpu, data, transform=lambda sample: {"x": sample["x"] * 300}, num_workers=1) >= 4


def test_batches_that_are_read_one_by_one_are_cast_by_the_host(tmp_path, address, gpu):
    for number in range(40):
        np.save(tmp_path / f"y{number}.npy", number)
        if number != 17:
            np.save(tmp_path / f"x{number}.npy", np.full(WIDTH, number, "int16" if number == 30 else "uint8"))
    data = ld.dataset(y=ld.npy("y{n}.npy"), x=ld.npy("x{n}.npy", dtype="float32", missing=-0.5), root=tmp_path)
    assert check_against_host(gpu, data, address=address) > 1
