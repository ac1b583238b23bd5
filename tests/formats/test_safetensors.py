import json
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from formats.located import load, mutations, seeded
from loaderd.errors import DataError
from loaderd.formats.opening import opened

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]
TENSORS = arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
SAMPLE = safetensors.numpy.save({"a": np.arange(6, dtype="f4").reshape(2, 3), "b": np.arange(4, dtype="u1")})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def file_of(data_bytes, **entries):
    fields = ("dtype", "shape", "data_offsets")
    header = json.dumps({name: dict(zip(fields, entry, strict=False)) for name, entry in entries.items()}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(data_bytes)


@seeded(40)
@given(tensors=st.dictionaries(st.text("ab./é", min_size=1, max_size=4), TENSORS, min_size=1, max_size=3))
def test_equals_the_library(path, tensors):
    safetensors.numpy.save_file(tensors, path, metadata={"format": "np"})
    with opened("safetensors", str(path), {}) as source:
        assert sorted(source.children(())) == sorted(tensors)
        assert all(source.locate((name,)).offset is not None for name in tensors)
    for name, expected in safetensors.numpy.load_file(path).items():
        np.testing.assert_array_equal(load("safetensors", path, (name,)), expected, strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_types_that_numpy_lacks(path, dtype):
    safetensors.numpy.save_file({"w": np.array([1.5, -2, 0.25], dtype)}, path)
    value = load("safetensors", path, ("w",))
    assert value.dtype == dtype
    assert value.astype(float).tolist() == [1.5, -2, 0.25]


def test_absent_keys_have_no_value_and_no_children(path):
    path.write_bytes(SAMPLE)
    with opened("safetensors", str(path), {}) as source:
        assert [source.locate(key) for key in [(), ("c",), ("a", "b")]] == [None] * 3
        assert list(source.children(("a",))) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (SAMPLE[:30], "truncated: it has 30 bytes"),
        (SAMPLE[:-1], f"truncated: .* declares {len(SAMPLE)}"),
        (SAMPLE + b"more", f"accounts for only {len(SAMPLE)}"),
        (file_of(4, a=("I32", [1], [0, 4]), b=("F32", [1], [0, 4])).replace(b'"b"', b'"a"'), "two entries named 'a'"),
        (b"\xff" * 8 + b"{}", "over the limit of 100,000,000"),
        (file_of(4, a=("F32", [10**12], [0, 4 * 10**12])), "truncated"),
        (file_of(8, a=("F32", [3], [0, 8])), r"key 'a': F32 of shape \(3,\) takes 12 bytes, but the header gives it 8"),
        (file_of(6, a=("U8", [4], [0, 4]), b=("U8", [4], [2, 6])), "starts 'b' at 2, but the data before ends at 4"),
        (file_of(4, a=("U8", [-2, -2], [0, 4])), "lacks a valid type, shape or offsets for 'a'"),
        (file_of(4, a=("U8", [4])), "lacks a valid type, shape or offsets for 'a'"),
        (file_of(2, a=("F4", [4], [0, 2])), "its type F4 is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_explained(path, content, message):
    path.write_bytes(content)
    with pytest.raises(DataError, match=message):
        load("safetensors", path, ("a",))


@seeded(150)
@given(content=mutations(SAMPLE))
def test_mutated_bytes_give_the_librarys_values_or_a_data_error(path, content):
    path.write_bytes(content)
    values = {}
    with suppress(DataError):
        with opened("safetensors", str(path), {}) as source:
            names = list(source.children(()))
        values = {name: load("safetensors", path, (name,)) for name in names}
    for name, value in values.items():
        np.testing.assert_array_equal(value, safetensors.numpy.load(content)[name], strict=True)
