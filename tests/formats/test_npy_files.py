"""Every .npy file that np.load reads gives the same values, and any other a DataError."""

import io
import os
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import loaderd as ld
from every_route import NUMBERS, arrays, assert_same, check, fresh, refused, save
from formats.located import mutations, seeded

OTHERS = st.sampled_from(["S3", "<U4", ">U3", "V8", "<M8[s]", ">m8[ms]", "g"]).map(np.dtype)
COMPOUND = st.sampled_from(
    [
        np.dtype([("a", ">i2"), ("b", "f4", (2, 3))]),
        np.dtype([("a", "u1"), ("inner", [("t", "M8[D]"), ("name", "U3")])], align=True),
        np.dtype({"names": ["a", "b"], "formats": ["i4", "f8"], "offsets": [4, 16], "itemsize": 32}),
        np.dtype([(("a title", "a"), "i4")]),
    ]
)
# Rows of the larger shapes are read from the file, and those of the smaller from the index.
SHAPES = npst.array_shapes(min_dims=1, max_dims=3, max_side=4) | st.sampled_from([(3, 70), (70, 2), (2, 9, 8)])


def encoded(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode() + data


@seeded(25)
@given(array=arrays(NUMBERS | OTHERS | COMPOUND), order=st.sampled_from("CF"), version=st.integers(1, 3))
def test_whole_files(tmp_path, address, array, order, version):
    folder, values = fresh(tmp_path), [array, np.flip(array), np.roll(array, 1), array]
    for number, value in enumerate(values):
        (folder / f"{number}.npy").write_bytes(encoded(np.array(value, array.dtype, order=order), (version, 0)))
    check(ld.dataset(x=ld.npy("{id}.npy"), root=folder), address, x=[np.load(folder / f"{n}.npy") for n in range(4)])


@seeded(60)
@given(array=arrays(NUMBERS | OTHERS | COMPOUND, SHAPES), order=st.sampled_from("CF"), data=st.data())
def test_rows_along_any_axis(tmp_path, address, array, order, data):
    folder, axis = fresh(tmp_path), data.draw(st.integers(-array.ndim, array.ndim - 1))
    save(folder, {"0.npy": np.array(array, order=order), "1.npy": np.flip(array).copy()})
    rows = [*np.moveaxis(array, axis, 0), *np.moveaxis(np.flip(array), axis, 0)]
    dataset = ld.dataset(x=ld.npy("{n}.npy").rows(axis), root=folder)
    check(dataset, address if len(rows) % 3 == 0 else None, x=rows)


def test_columns_of_a_small_fortran_array(tmp_path, address):
    array = np.asfortranarray(np.arange(6).reshape(2, 3))
    save(tmp_path, {"x.npy": array})
    check(ld.dataset(x=ld.npy("x.npy").rows(axis=1), root=tmp_path), address, x=list(array.T))
    check(ld.dataset(x=ld.npy("x.npy")[:, 1].rows(), root=tmp_path), address, x=list(array[:, 1]))


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 3L), }   \n",
        "{'shape': (2, 3), 'fortran_order': True, 'descr': '>i2'}\n",
        "{'descr': [(u'1L', '<i2')], 'fortran_order': False, 'shape': (6L,), }\n",
        "{'descr': '<U0', 'fortran_order': False, 'shape': (2,), }\n",
    ],
)
@pytest.mark.filterwarnings("ignore:Reading `.npy`", "ignore:.*12 bytes follow")
def test_headers_from_other_writers(tmp_path, address, header):
    (tmp_path / "x.npy").write_bytes(with_header(header, bytes(range(12))))
    array = np.load(tmp_path / "x.npy")
    check(ld.dataset(x=ld.npy("x.npy"), root=tmp_path), address, x=[array])
    check(ld.dataset(x=ld.npy("x.npy").rows(), root=tmp_path), None, x=list(array))


@pytest.mark.parametrize("odd_at", [0, 7])
def test_one_odd_file_among_many(tmp_path, address, odd_at):
    values = list(np.arange(20 * 6, dtype="<f4").reshape(20, 2, 3))
    save(tmp_path, {f"{n}.npy": value for n, value in enumerate(values)})
    dataset, odd = ld.dataset(x=ld.npy("{id}.npy"), root=tmp_path), values[odd_at]
    for content in encoded(np.asfortranarray(odd)), encoded(odd.astype(">f4")), encoded(odd, (2, 0)):
        (tmp_path / f"{odd_at}.npy").write_bytes(content)
        check(dataset, address, x=values)

    np.save(tmp_path / f"{odd_at}.npy", odd.T.copy())
    refused(dataset, address, f"/{odd_at}.npy", "(3, 2)", "(2, 3)", "pad=")
    np.save(tmp_path / f"{odd_at}.npy", odd.astype("i4"))
    refused(dataset, address, f"/{odd_at}.npy", "int32", "float32", "dtype=")
    check(ld.dataset(x=ld.npy("{id}.npy", dtype="float32"), root=tmp_path), address, x=values)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (encoded(np.ones((3, 40)))[:-1], "truncated"),
        (encoded(np.ones((3, 40)))[:50], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"PK\x03\x04" + bytes(40), "ld.npz"),
        (with_header(f"{{'descr': '<f8', 'fortran_order': False, 'shape': ({2**40}, 40)}}"), "truncated"),
        (with_header(f"{{'descr': '<f8', 'fortran_order': False, 'shape': ({2**70}, 0)}}"), "shape"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_named(tmp_path, address, content, cause):
    save(tmp_path, {f"{n}.npy": np.ones((3, 40)) for n in range(5)})
    (tmp_path / "3.npy").write_bytes(content)
    for field in ld.npy("{id}.npy"), ld.npy("{id}.npy")[0], ld.npy("{id}.npy").rows():
        assert refused(ld.dataset(x=field, root=tmp_path), address, cause).path == str(tmp_path / "3.npy")


ROWS = np.arange(6).reshape(2, 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encoded(ROWS) + encoded(ROWS + 1), "several calls of np.save"),
        (encoded(ROWS) + ROWS.tobytes(), "48 bytes follow its first array, more than its header declares"),
        (encoded(ROWS.astype(object)) * 2, "several calls of np.save"),
    ],
    ids=["saved twice", "rows appended", "objects"],
)
def test_data_after_the_first_array_gets_one_warning(tmp_path, caplog, content, cause):
    for name in "ab":
        (tmp_path / f"{name}.npy").write_bytes(content)
    whole, rows = ld.npy("{id}.npy", dtype="i8"), ld.npy("{id}.npy", dtype="i8").rows()
    with warnings.catch_warnings(record=True, action="always") as caught:
        np.testing.assert_array_equal([sample["x"] for sample in ld.dataset(x=whole, root=tmp_path)], [ROWS] * 2)
        with ld.Loader(ld.dataset(x=whole, root=tmp_path), 1, framework="numpy", num_workers=0) as loader:
            assert len(list(loader)) == 2
        assert len(ld.dataset(x=rows, root=tmp_path)) == 4
    said = [*caplog.messages, *(str(warning.message) for warning in caught)]
    assert len(said) == 3 and all(cause in text and "a.npy" in text for text in said), said


def test_what_is_no_file(tmp_path, address):
    save(tmp_path, {"0.npy": 0})
    (tmp_path / "1.npy").symlink_to("gone.npy")
    refused(ld.dataset(x=ld.npy("{id}.npy"), root=tmp_path), address, "1.npy", "gone.npy, which does not exist")
    (tmp_path / "1.npy").unlink()
    os.mkfifo(tmp_path / "1.npy")
    refused(ld.dataset(x=ld.npy("{id}.npy"), root=tmp_path), address, "1.npy", "not a regular file")


@seeded(200)
@given(content=mutations(encoded(np.arange(24, dtype="<i2").reshape(2, 3, 4)), 75), by_rows=st.booleans())
def test_a_mutated_file_gives_what_numpy_gives_or_a_data_error(tmp_path, content, by_rows):
    (path := fresh(tmp_path) / "x.npy").write_bytes(content)
    with warnings.catch_warnings(action="ignore"):
        try:
            values = [sample["x"] for sample in ld.dataset(x=ld.npy(path).rows() if by_rows else ld.npy(path))]
        except ld.DataError:
            return
        try:
            expected = np.load(path)
        except Exception:  # NumPy is stricter about the padding of a header
            expected = np.frombuffer(content[128:], "<i2").reshape(2, 3, 4)
    assert_same(values, list(expected) if by_rows else [expected])
