import argparse
import io
import pickle
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pickled import (
    Calling,
    Trap,
    assert_mutations_are_survived,
    assert_region_matches,
    assert_same,
    dumped,
    load,
    locate,
    regions,
    seeded,
    value_of,
    written,
)

from loaderd.errors import DataError
from loaderd.formats.opening import opened

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "float8_e5m2",
]
ROWS = torch.arange(12.0).reshape(3, 4)
both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def saved(value, zipped=True):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def repacked(data, change=lambda name, content: content, method=zipfile.ZIP_STORED):
    """The archive with each member changed, or left out where `change` gives None."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file := io.BytesIO(), "w", method) as new:
        for name in old.namelist():
            if (content := change(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, content)
    return file.getvalue()


def as_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.float().numpy().astype(getattr(ml_dtypes, name)) if hasattr(ml_dtypes, name) else tensor.numpy()


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    base = torch.arange(int(np.prod(shape))).reshape(shape).to(getattr(torch, draw(st.sampled_from(DTYPES))))
    view = base[draw(regions(shape))].permute(draw(st.permutations(range(len(shape)))))
    return view.expand(2, *view.shape) if draw(st.booleans()) else view


@seeded(100)
@given(views(), st.booleans(), st.data())
def test_views_match_torch(tmp_path, view, zipped, data):
    path = written(tmp_path, saved({"before": ROWS, "x": view}, zipped))
    with opened("pt", str(path), {}) as source:
        assert source.locate(("x",)).offset is not None
        assert_region_matches(source, ("x",), as_numpy(view), data)


@both_formats
def test_a_checkpoint_matches_torch(tmp_path, zipped):
    state = torch.nn.BatchNorm1d(3).state_dict()
    path = written(tmp_path, saved({"model": state, "epoch": 3, "mean": np.ones(2), "size": ROWS.shape}, zipped))
    model = {name: tensor.numpy() for name, tensor in torch.load(path, weights_only=False)["model"].items()}
    assert_same(load("pt", path), {"model": model, "epoch": 3, "mean": np.ones(2), "size": (3, 4)})


@both_formats
def test_shared_storage_parameters_and_attributes(tmp_path, zipped):
    tagged, tagged_parameter = ROWS.clone(), torch.nn.Parameter(ROWS)
    tagged.note = tagged_parameter.note = "ignored"
    tensors = [ROWS[2], ROWS[:, 1], torch.nn.Parameter(ROWS), tagged, tagged_parameter]
    assert_same(load("pt", written(tmp_path, saved(tensors, zipped))), [each.detach().numpy() for each in tensors])


def test_conjugated_and_negated_views(tmp_path):
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    path = written(tmp_path, saved([numbers.conj(), numbers.clone().conj().imag, numbers[0].conj()]))
    assert_same(load("pt", path, "0"), np.array([1 - 2j, 3 + 4j], "c8"))
    assert_same(load("pt", path, "1"), np.array([-2, 4], "f4"))
    assert_same(load("pt", path, "2"), np.array(1 - 2j, "c8"))


@both_formats
@pytest.mark.parametrize("trust", [False, True])
def test_saved_on_a_gpu(tmp_path, monkeypatch, zipped, trust):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    data = saved({"x": ROWS.T, "settings": argparse.Namespace() if trust else None}, zipped)
    assert b"cuda:0" in data
    assert_same(load("pt", written(tmp_path, data), trust=trust)["x"], ROWS.T.numpy())


@pytest.mark.parametrize(
    ("rebuild", "data", "dtype"),
    [
        ("_rebuild_device_tensor_from_cpu_tensor", ROWS.T, torch.float32),
        ("_rebuild_device_tensor_from_cpu_tensor", ROWS.bfloat16(), torch.bfloat16),
        ("_rebuild_device_tensor_from_numpy", ROWS.numpy(), torch.float32),
        ("_rebuild_device_tensor_from_numpy", ROWS.numpy(), torch.bfloat16),
    ],
)
def test_saved_on_a_device_without_storages(tmp_path, rebuild, data, dtype):
    on_device = Calling(getattr(torch._utils, rebuild), (data, dtype, "xla:0", False))
    path = written(tmp_path, saved({"x": Calling(torch._utils._rebuild_parameter, (on_device, False, {}))}))
    expected = as_numpy(torch.load(path, map_location="cpu", weights_only=False)["x"])
    assert_same(load("pt", path, "x"), expected)
    assert_same(load("pt", path), {"x": expected})
    assert locate("pt", path, "x").layout.dtype == expected.dtype


def test_attributes_as_an_older_torch_saved_them(tmp_path):
    rebuild, arguments = ROWS.__reduce_ex__(2)
    tagged = Calling(torch._tensor._rebuild_from_type, (rebuild, torch.Tensor, arguments, {"note": 1}))
    assert_same(load("pt", written(tmp_path, saved(tagged))), ROWS.numpy())


@pytest.mark.parametrize(("after", "count"), [(b"", 0), (saved(ROWS + 1, False), 1)], ids=["nothing", "legacy save"])
def test_data_after_the_archive_gets_a_warning(tmp_path, after, count):
    with opened("pt", str(written(tmp_path, saved(ROWS) + after)), {}) as source:
        assert_same(value_of(source, ()), ROWS.numpy())
        assert ["other data follows" in text for text in source.warnings.values()] == [True] * count


def test_saved_on_a_big_endian_machine(tmp_path):
    changes = {"byteorder": b"big", "data/0": ROWS.numpy().astype(">f4").tobytes()}
    assert_same(load("pt", written(tmp_path, repacked(saved(ROWS), changes.get))), ROWS.numpy())


def test_an_archive_that_was_compressed_afterwards(tmp_path):
    path = written(tmp_path, repacked(saved({"x": ROWS[1:].T}), method=zipfile.ZIP_DEFLATED))
    assert locate("pt", path, "x").offset is None
    assert_same(load("pt", path, "x"), ROWS[1:].T.numpy())


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_tensors_in_a_plain_pickle(tmp_path, protocol):
    tensors = [ROWS.T, torch.arange(20_000)[5:]]
    path = dumped(tmp_path, tensors, protocol)
    assert (locate("pickle", path, "0").offset is not None) == (protocol >= 3)
    assert_same(load("pickle", path), [tensor.numpy() for tensor in tensors])


def test_torch_is_not_imported(tmp_path):
    program = """
import sys
from loaderd.formats.opening import opened
with opened("pt", sys.argv[1], {"trust": True}) as source:
    print(source.read((), ())["x"].sum(), "torch" in sys.modules)
"""
    command = [sys.executable, "-c", program, written(tmp_path, saved({"x": ROWS}))]
    assert subprocess.check_output(command, text=True) == "66.0 False\n"


@both_formats
def test_code_runs_only_with_trust(tmp_path, zipped):
    path = written(tmp_path, saved({"x": ROWS.bfloat16().T, "trap": Trap(tmp_path / "ran")}, zipped))
    with pytest.raises(DataError, match=r"posix\.mkdir.*trust=True"):
        load("pt", path)
    assert locate("pt", path, "x").offset == locate("pt", path, "x", trust=True).offset is not None
    assert not (tmp_path / "ran").exists()
    assert_same(load("pt", path, trust=True), {"x": as_numpy(ROWS.bfloat16().T), "trap": None})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (ROWS.to_sparse, "sparse tensor.*to_dense"),
        (ROWS.to_sparse_csr, "sparse tensor.*to_dense"),
        (lambda: torch.quantize_per_tensor(ROWS, 0.1, 0, torch.qint8), "quantized tensor.*dequantize"),
        (lambda: ROWS.to("meta"), "meta device"),
        (lambda: torch.masked.masked_tensor(ROWS, ROWS > 1), "wraps others"),
        (lambda: ROWS.to(torch.complex32), "type complex32, which NumPy lacks"),
    ],
)
def test_tensors_that_are_no_arrays(tmp_path, make, message):
    path = written(tmp_path, saved({"settings": argparse.Namespace(), "odd": make(), "x": ROWS}))
    assert_same(load("pt", path, "x"), ROWS.numpy())
    with pytest.raises(DataError, match=message):
        load("pt", path, "odd")
    with pytest.raises(DataError, match=message):
        load("pt", path, trust=True)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_named(tmp_path):
    torch.jit.save(torch.jit.trace(torch.nn.Identity(), ROWS), tmp_path / "model.pt")
    with pytest.raises(DataError, match="TorchScript"):
        load("pt", tmp_path / "model.pt")


BAD_FILES = {
    "pickle": (pickle.dumps([1]), "Read it with ld.pickle"),
    "other zip": (repacked(saved(ROWS), {"data.pkl": None}.get), "torch.save did not write"),
    "cut zip": (saved(ROWS)[:-30], "truncated or damaged"),
    "cut legacy": (saved(ROWS, False)[:-1], "truncated"),
    "two legacy saves": (saved(ROWS, False) * 2, "several calls of torch.save"),
    "two zip saves": (saved(ROWS) + saved(ROWS + 1), "several archives"),
    "no storage": (repacked(saved(ROWS), {"data/0": None}.get), "storage 0 is missing"),
    "short storage": (repacked(saved(ROWS), {"data/0": b"abc"}.get), "declares 48 bytes where 3 remain"),
    "view past its storage": (saved(ROWS).replace(b"K\x03K\x04\x86", b"K\x04K\x04\x86"), "64 bytes where 48 remain"),
    "vast expansion": (saved([ROWS[0, 0].expand(2**40)]), "over the limit"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(tmp_path, name):
    data, message = BAD_FILES[name]
    with pytest.raises(DataError, match=message):
        load("pt", written(tmp_path, data))


@both_formats
def test_mutated_files(tmp_path, zipped):
    value = {"x": ROWS.T, "more": [torch.nn.Parameter(ROWS[1]), torch.ones(2, dtype=torch.uint16)]}
    assert_mutations_are_survived("pt", tmp_path, saved(value, zipped), 250)
