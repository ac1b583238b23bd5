"""Every HDF5 dataset that h5py reads gives the same values. Where h5py would invent zeros, there is an error."""

import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import loaderd as ld
from every_route import NUMBERS, arrays, check, fresh, refused
from formats.located import seeded
from support import REPOSITORY

PUBLIC_FILES = REPOSITORY.parent / "shared/public-files/pyfive"
ROWS = np.arange(1, 161, dtype="f4").reshape(4, 40)  # too wide for the index to hold
OTHERS = st.sampled_from([np.dtype("S3"), np.dtype([("a", ">i2"), ("b", "f4", (2, 3)), ("c", "S3")])])
SHAPES = npst.array_shapes(min_dims=1, max_dims=3, max_side=4) | st.sampled_from([(3, 70), (70, 2), (2, 9, 8)])
STORAGE = st.sampled_from(
    [{}, {"chunks": True}, {"compression": "gzip", "shuffle": True}, {"compression": "lzf", "fletcher32": True}]
)


def one(folder, key, name="a.h5", **keywords):
    return ld.dataset(x=ld.h5(name, key, **keywords), root=folder)


def rows(folder, key="x", name="a.h5"):
    return ld.dataset(x=ld.h5(name, key).rows(), root=folder)


def check_like_h5py(folder, address, *keys):
    """Each dataset whole, and by rows."""
    with h5py.File(folder / "a.h5") as file:
        values = {key: file[key][()] for key in keys}
    whole = ld.dataset(root=folder, **{key: ld.h5("a.h5", key) for key in keys})
    check(whole, address, **{key: [value] for key, value in values.items()})
    for key, value in values.items():
        if np.ndim(value) and len(value):
            check(rows(folder, key), None, x=list(value))


@seeded(18)
@given(
    array=arrays(NUMBERS | OTHERS, SHAPES),
    storage=STORAGE,
    user_block=st.sampled_from([0, 512]),
    version=st.sampled_from(["earliest", "latest"]),
    data=st.data(),
)
def test_random_arrays(tmp_path, address, array, storage, user_block, version, data):
    folder, axis = fresh(tmp_path), data.draw(st.integers(0, array.ndim - 1))
    if storage:
        storage = storage | {"chunks": tuple(data.draw(st.integers(1, n)) for n in array.shape)}
    with h5py.File(folder / "a.h5", "w", userblock_size=user_block, libver=version) as file:
        file.create_dataset("g/10", data=np.flip(array), **storage)
        file.create_dataset("g/2", data=array, **storage)
    dataset = ld.dataset(x=ld.h5("a.h5", "g/{key}").rows(axis), whole=ld.h5("a.h5", "/g/{key}"), root=folder)
    count = array.shape[axis]
    x = [*np.moveaxis(array, axis, 0), *np.moveaxis(np.flip(array), axis, 0)]
    check(dataset, address if count % 2 else None, x=x, whole=[array] * count + [np.flip(array)] * count)


@pytest.mark.parametrize("user_block", [0, 512])
def test_kinds_of_storage(tmp_path, address, user_block):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=user_block) as file:
        file.create_dataset("unwritten", (4, 40), "f4", fillvalue=7)
        file.create_dataset("unwritten_small", (4,), "i1", fillvalue=7)
        file.create_dataset("partly", (4, 40), "f4", chunks=(3, 7), fillvalue=-1)[1, :9] = 5
        compact = h5p.create(h5p.DATASET_CREATE)
        compact.set_layout(h5d.COMPACT)
        file.create_dataset("compact", data=ROWS, dcpl=compact)
        (tmp_path / "outside").touch()
        file.create_dataset("external", data=ROWS, external=[(str(tmp_path / "outside"), 16, ROWS.nbytes)])
        file.create_dataset("scaled", data=ROWS.astype("i4"), scaleoffset=0)
        file.update(scalar=3.5, empty=np.zeros((0, 3)), hollow=np.zeros((2, 0)))
        keys = list(file)
    check_like_h5py(tmp_path, address, *keys)


def test_kinds_of_type(tmp_path, address):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"], file["texts"] = "één", np.array(["", "b", "ccc"], h5py.string_dtype())
        file["flags"], file["times"] = ROWS > 50, np.arange(3).astype(h5py.opaque_dtype(np.dtype("M8[s]")))
        file["opaque"] = np.void(b"a\0b\0")
        file.create_dataset("enum", data=[2, 0, 2], dtype=h5py.enum_dtype({"no": 0, "yes": 2}, "u1"))
        file.create_dataset("arrays", (4,), np.dtype(("f4", (40,))))[...] = ROWS
        file.create_dataset("one_array", (), np.dtype(("f4", (40,))))[...] = ROWS[0]
        file["named"] = np.array([("a", 1), ("bb", 2)], [("name", h5py.string_dtype()), ("n", "i4")])
        ragged = file.create_dataset("ragged", (3,), h5py.vlen_dtype("i2"))
        ragged[0], ragged[2] = [1, 2, 3], [4]

        short_float, shifted_int = h5t.IEEE_F32LE.copy(), h5t.STD_I16LE.copy()
        short_float.set_fields(15, 7, 8, 0, 7)
        short_float.set_size(2)
        shifted_int.set_precision(10)
        shifted_int.set_offset(3)
        for name, kind in (b"short_float", short_float), (b"shifted_int", shifted_int):
            h5py.Dataset(h5d.create(file.id, name, kind, h5s.create_simple(ROWS.shape)))[...] = -ROWS
        keys = list(file)
        file["null"] = h5py.Empty("f4")
    check_like_h5py(tmp_path, address, *keys)
    check(one(tmp_path, "null"), address, x=[None])
    check(ld.dataset(x=ld.h5("a.h5", "texts", dtype=str).rows(), root=tmp_path), None, x=["", "b", "ccc"])


def test_attributes(tmp_path, address):
    values = {"n": np.int16(3), "text": "één", "blank": "", "array": ROWS, "fixed": np.bytes_(b"ab"), "none": []}
    values |= {"texts": ["a", "bb"], "couple": np.array((1, 2.5), "i4,f8")}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["top"] = 9
        file.create_group("g/1").attrs.update(values)
        file.create_dataset("g/2", data=0).attrs.update(values | {"n": np.int16(4)})
        file["g/2"].attrs["extra"] = 5
        file["a@b"] = 6
        expected = {name: [file[key].attrs[name] for key in ("g/1", "g/2")] for name in values}
    fields = {name: ld.h5("a.h5", "g/{key}@" + name) for name in values}
    fields |= {"top": ld.h5("a.h5", "@top"), "extra": ld.h5("a.h5", "g/{key}@extra", missing=-1)}
    check(ld.dataset(root=tmp_path, **fields), address, **expected, top=[9, 9], extra=[-1, 5])
    check(rows(tmp_path, "g/1@array"), None, x=list(ROWS))
    check(one(tmp_path, "a@@b"), None, x=[6])
    refused(one(tmp_path, "g/1@absent"), None, "a.h5", "g/1", "attribute 'absent'")


def test_matlab_cells_arrive_as_what_they_refer_to(tmp_path, address):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["plain"], file["#refs#/a"], file["#refs#/b"] = ROWS, ROWS[:2], ROWS[2:]
        file["cells"] = np.array([[file["#refs#/a"].ref], [file["#refs#/b"].ref]], h5py.ref_dtype)
        loop = file.create_dataset("loop", (1,), h5py.ref_dtype)
        loop[0] = loop.ref
    with open(tmp_path / "a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    check(rows(tmp_path, "plain", "a.mat"), address, x=list(ROWS))
    check(ld.dataset(x=ld.h5("a.mat", "cells")[:, 0].rows(), root=tmp_path), address, x=[ROWS[:2], ROWS[2:]])
    refused(one(tmp_path, "loop", "a.mat"), None, "cycle")


def test_links(tmp_path, address):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["padding"], file["g/x"] = np.zeros(999), -ROWS
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/x"], file["g/near"], file["soft"] = ROWS, h5py.SoftLink("x"), h5py.SoftLink("/g/near")
        file["outer"], file["group"] = h5py.ExternalLink("other.h5", "g/x"), h5py.ExternalLink("other.h5", "/g")
        file["through"] = h5py.SoftLink("/group/x")
        file["dangling"], file["loop"] = h5py.SoftLink("/nowhere"), h5py.SoftLink("/loop")
    check_like_h5py(tmp_path, address, "soft", "outer", "group/x", "through")
    refused(one(tmp_path, "dangling"), address, "a.h5", "/nowhere", "missing")
    refused(one(tmp_path, "loop"), None, "cycle")
    (tmp_path / "other.h5").write_bytes(b"")
    refused(rows(tmp_path, "outer"), None, "other.h5")
    (tmp_path / "other.h5").unlink()
    refused(rows(tmp_path, "outer"), address, "a.h5", "other.h5 is missing")


@pytest.mark.parametrize("selection", [np.s_[...], np.s_[:2]], ids=["all", "part"])
def test_virtual_sources_must_be_whole(tmp_path, address, selection):
    layout = h5py.VirtualLayout(ROWS.shape, "f4")
    for n in range(2):
        with h5py.File(tmp_path / f"part{n}.h5", "w") as file:
            file["x"] = ROWS[2 * n : 2 * n + 2]
        layout[2 * n : 2 * n + 2] = h5py.VirtualSource(f"part{n}.h5", "x", (2, 40))[selection]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    check(rows(tmp_path), address, x=list(ROWS))

    for content, cause in ({"x": ROWS[:1]}, "too little"), ({"y": ROWS}, "missing"):
        with h5py.File(tmp_path / "new.h5", "w") as file:
            file.update(content)
        (tmp_path / "new.h5").replace(tmp_path / "part1.h5")
        refused(rows(tmp_path), address, "part1.h5", cause)
    (tmp_path / "part1.h5").write_bytes(b"not HDF5")
    refused(rows(tmp_path), None, "part1.h5", "cannot be read")
    (tmp_path / "part1.h5").unlink()
    refused(rows(tmp_path), address, "part1.h5 is missing")


def test_external_storage_must_be_whole(tmp_path, address):
    (outside := tmp_path / "outside").touch()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=ROWS, external=[(str(outside), 0, h5py.h5f.UNLIMITED)])
    check(rows(tmp_path), address, x=list(ROWS))
    outside.write_bytes(outside.read_bytes()[:-4])
    refused(rows(tmp_path), address, "outside", "truncated")
    outside.unlink()
    refused(rows(tmp_path), address, "outside is missing")


def test_plugin_filters(tmp_path, address):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for plugin in hdf5plugin.Blosc, hdf5plugin.Zstd, hdf5plugin.LZ4:
            file.create_dataset(plugin.__name__, data=np.tile(ROWS, 9), chunks=(3, 360), **plugin())
    check_like_h5py(tmp_path, address, "Blosc", "Zstd", "LZ4")
    script = (
        "import sys; sys.modules['hdf5plugin'] = None; import loaderd as ld; ld.dataset(x=ld.h5('a.h5', 'Zstd'))[0]"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "DataError" in done.stderr and "Install the package hdf5plugin" in done.stderr


def test_a_file_that_is_open_for_writing(tmp_path, address):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = ROWS
        file.flush()
        refused(rows(tmp_path), address, "a.h5", "open for writing")
        file["y"] = 1  # the refusal has left the writer's handle alone
    with h5py.File(tmp_path / "a.h5", "r", locking=False):
        check(rows(tmp_path), None, x=list(ROWS))


def test_broken_files(tmp_path, address):
    for name in "0.h5", "1.h5":
        with h5py.File(tmp_path / name, "w") as file:
            chunk = file.create_dataset("x", data=ROWS, compression="gzip").id.get_chunk_info(0)
    sound = (tmp_path / "1.h5").read_bytes()
    damaged = sound[: chunk.byte_offset + 9] + bytes(9) + sound[chunk.byte_offset + 18 :]
    cases = {b"": "empty", sound[:-1]: "truncated", damaged: "damaged", b"version https://git-lfs.github.com": "LFS"}
    for content, cause in cases.items():
        (tmp_path / "1.h5").write_bytes(content)
        for dataset in rows(tmp_path, "x", "{n}.h5"), one(tmp_path, "x", "{n}.h5"), one(tmp_path, "{key}", "{n}.h5"):
            assert refused(dataset, None, cause).path == str(tmp_path / "1.h5")
        refused(dataset, address, cause)


def test_a_wrong_key_shows_the_right_ones(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/images"] = ROWS
    refused(one(tmp_path, "g/image"), None, "g/image'", "g/images")
    refused(one(tmp_path, "g"), None, "no array", "g/images")


def test_a_huge_unwritten_dataset_is_read_by_rows_but_never_whole(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2**40, 4), "f4", chunks=(8, 4), fillvalue=2)
    assert rows(tmp_path)[-1]["x"].tolist() == [2] * 4
    with pytest.raises(ld.DataError, match="over the limit"):
        one(tmp_path, "x")[0]


@pytest.mark.skipif(not PUBLIC_FILES.exists(), reason="needs the public sample files")
def test_public_files():
    def resolved(value, file):
        if isinstance(value, h5py.Reference):
            if not value or not isinstance(target := file[value], h5py.Dataset):
                return target_name(value, file)
            return target[value] if isinstance(value, h5py.RegionReference) else target[()]
        if isinstance(value, np.ndarray | np.void) and value.dtype.names:
            return {name: resolved(value[name], file) for name in value.dtype.names}
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return [resolved(item, file) for item in value]
        return None if isinstance(value, h5py.Empty) else value

    def target_name(reference, file):
        return file[reference].name if reference else None

    compared = 0
    for path in sorted({*PUBLIC_FILES.iterdir()} - {PUBLIC_FILES / "LICENSE.txt"}):
        with h5py.File(path) as file:
            file.visit((names := ["/"]).append)
            values = {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}
            for name in [name for name in values if "not a netCDF variable" in str(file[name].attrs.get("NAME"))]:
                refused(ld.dataset(x=ld.h5(path, name)), None, "dimension without a variable")
                del values[name]
            values |= {f"{name}@{key}": value for name in names for key, value in file[name].attrs.items()}
            expected = {key: [resolved(value, file)] for key, value in values.items()}
        if expected:
            check(ld.dataset(fields={key: ld.h5(path, key) for key in expected}), None, **expected)
        compared += len(expected)
    assert compared > 100


def test_as_many_shapes_as_the_narrowest_integer_can_number(tmp_path):
    names = ["9", *map(str, range(100, 227))]  # the first sample's is the last that HDF5 lists
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for length, name in enumerate(names):
            file[name] = np.arange(length + 1)
    check(ld.dataset(x=ld.h5("a.h5", "{n}"), root=tmp_path), None, x=[np.arange(n + 1) for n in range(128)])


@pytest.mark.parametrize("form", [{}, {"libver": "latest"}, {"userblock_size": 512}])
@pytest.mark.parametrize(("before", "padding"), [(b"", b""), (b"", bytes(100)), (bytes(512), b"left over")])
def test_an_appended_file_is_warned_of_and_padding_is_not(tmp_path, caplog, form, before, padding):
    with h5py.File(path := tmp_path / "a.h5", "w", **form) as file:
        file["x"] = ROWS
        file["embedded"] = np.frombuffer(b"\x89HDF\r\n\x1a\n", "u1")
    content = before + path.read_bytes() + padding
    for copies in 1, 2:
        path.write_bytes(content * copies)
        assert len(rows(tmp_path)) == len(ROWS)
        assert caplog.text.count("another HDF5 file follows") == copies - 1
