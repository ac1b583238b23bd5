import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from formats.located import load, seeded
from loaderd.errors import DataError
from loaderd.protocol.dtypes import dtype_to_text

DTYPES = ["u1", "<u2", ">i4", "<f8", "S3", [("id", "<u4"), ("position", "<f4", (3,))]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.bin"


def load_raw(path, stored_dtype="<u2", shape=(), header_bytes=0):
    return load("raw", path, stored_dtype=stored_dtype, shape=shape, header_bytes=header_bytes)


@seeded(50)
@given(
    dtype=st.sampled_from(DTYPES).map(np.dtype),
    shape=st.lists(st.integers(1, 4), max_size=2).map(tuple),
    count=st.integers(1, 5),
    header_bytes=st.integers(0, 20),
)
def test_equals_fromfile(path, dtype, shape, count, header_bytes):
    path.write_bytes(np.random.default_rng(count).bytes(header_bytes + np.empty((count, *shape), dtype).nbytes))
    expected = np.fromfile(path, dtype, offset=header_bytes).reshape(count, *shape)
    value = load_raw(path, dtype_to_text(dtype), shape, header_bytes)
    assert (value.dtype, value.shape, value.tobytes()) == (dtype, expected.shape, expected.tobytes())


def test_a_type_with_a_shape_adds_axes(path):
    np.arange(12, dtype="<u2").tofile(path)
    np.testing.assert_array_equal(load_raw(path, "(3,)<u2", (2,)), np.arange(12).reshape(2, 2, 3))


def test_a_npy_file_is_data_only_once_its_header_is_skipped(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(4, dtype="<u2"))
    with pytest.raises(DataError, match=r"it is a \.npy file.*ld\.npy"):
        load_raw(tmp_path / "tokens.npy")
    assert load_raw(tmp_path / "tokens.npy", header_bytes=128).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n\n", {}, "Git LFS pointer"),
        (b"version https://git-lfs.github.com/spec/v1\n\n", {"header_bytes": 16}, "Git LFS pointer"),
        (b"\x89HDF\r\n\x1a\n", {}, r"ld\.h5"),
        (bytes(24), {"shape": (3,), "header_bytes": 4}, "20 bytes .* 6-byte items .* 3 fit, with 2 left over"),
        (bytes(16), {"header_bytes": 16}, "it has 16 bytes, so no data follows a header of 16"),
        (bytes(16), {"stored_dtype": "O"}, "cannot hold items of object"),
        (bytes(16), {"shape": (0,)}, r"cannot hold items of uint16 and shape \(0,\)"),
    ],
)
def test_bad_files_are_explained(path, content, options, message):
    path.write_bytes(content)
    with pytest.raises(DataError, match=message):
        load_raw(path, **options)
