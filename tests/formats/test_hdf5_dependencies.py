"""The file that is read is the file that is meant, as it is now, and one that cannot be read never gives zeros."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from hypothesis import given
from hypothesis import strategies as st

import loaderd as ld
from every_route import check, refused
from formats.located import read_located, regions, seeded
from loaderd.formats.hdf5 import dependencies
from loaderd.formats.hdf5.source import Hdf5Source
from loaderd.formats.opening import opened, reading
from loaderd.storage import confinement
from loaderd.storage.file import Stat
from loaderd.storage.local.file import stat_of
from loaderd.storage.registry import open_file

ROWS = np.arange(1, 161, dtype="f4").reshape(4, 40)  # too wide for the index to hold
KINDS = "link", "virtual", "nested", "storage"
on_each_kind = pytest.mark.parametrize("kind", KINDS)


def write(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_target(path, kind, array=ROWS):
    if kind == "storage":
        array.tofile(path)
    else:
        write(path, x=array)


def write_referrer(path, kind, name):
    """A file whose "x" is that of the file called `name`."""
    if kind == "nested":
        write_referrer(path.with_name("middle.h5"), "virtual", name)
        name = "middle.h5"
    with h5py.File(path, "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink(name, "x")
        elif kind == "storage":
            file.create_dataset("x", ROWS.shape, "f4", external=[(os.path.join(path.parent, name), 0, ROWS.nbytes)])
        else:
            (layout := h5py.VirtualLayout(ROWS.shape, "f4"))[:] = h5py.VirtualSource(name, "x", ROWS.shape)
            file.create_virtual_dataset("x", layout)


def rows(folder, key="x", **keywords):
    return ld.dataset(x=ld.h5("a.h5", key, **keywords).rows(), root=folder)


@contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("kind", ["itself", "link", "virtual"])
def test_a_stale_handle_of_the_users_is_not_shared(tmp_path, kind):
    target = tmp_path / ("a.h5" if kind == "itself" else "b.h5")
    write(target, x=ROWS * 0, y=ROWS * 0)
    if kind != "itself":
        write_referrer(tmp_path / "a.h5", kind, "b.h5")
    with h5py.File(tmp_path / "new.h5", "w") as file:
        file["y"] = -ROWS
        file.create_dataset("x", data=ROWS, compression="lzf")
    with h5py.File(tmp_path / "a.h5") as stale:
        assert not (held := stale["x"])[()].any()
        shutil.copyfile(tmp_path / "new.h5", target)
        check(rows(tmp_path), None, x=list(ROWS))
        if kind == "itself":  # these workers are forked, and inherit the handle
            with ld.Loader(rows(tmp_path), 4, num_workers=1, transform=dict, framework="numpy") as loader:
                assert np.array_equal(next(iter(loader))["x"], ROWS)
        assert held.shape == ROWS.shape  # the user's handle is still open
    check(rows(tmp_path), None, x=list(ROWS))


LEFT_OPEN = """
import sys, threading, h5py
from loaderd.formats.opening import open_source

held = h5py.File(sys.argv[1]), open_source("h5", sys.argv[1], {})
threading.Thread(target=lambda held: threading.Event().wait(), args=[held], daemon=True).start()
"""


def test_python_ends_cleanly_with_a_file_that_is_open_twice(tmp_path):
    write(tmp_path / "a.h5", x=ROWS)
    assert subprocess.run([sys.executable, "-c", LEFT_OPEN, tmp_path / "a.h5"]).returncode == 0


def test_sources_share_a_handle_only_while_the_file_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(Stat, "is_settled", True)
    write(path := tmp_path / "a.h5", x=ROWS[:1])
    write(tmp_path / "new.h5", y=-ROWS, x=ROWS)
    with opened("h5", str(path), {}) as first, opened("h5", str(path), {}) as second:
        assert first.locate(("x",)) == second.locate(("x",))
        assert [file.name for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)].count(bytes(path)) == 2
        shutil.copyfile(tmp_path / "new.h5", path)
        with opened("h5", str(path), {}) as third:
            assert np.array_equal(read_located(third, ("x",)), ROWS)


def test_a_file_that_is_replaced_between_the_two_opens_is_not_mixed_up(tmp_path):
    write(tmp_path / "a.h5", x=ROWS)
    write(tmp_path / "new.h5", y=-ROWS, x=ROWS[:3] * 0)
    file = open_file(str(tmp_path / "a.h5"))
    (tmp_path / "new.h5").replace(tmp_path / "a.h5")
    with closing(Hdf5Source(file, {})) as source:
        assert np.array_equal(read_located(source, ("x",)), ROWS)


@on_each_kind
@pytest.mark.parametrize("stays_open", [False, True])
@pytest.mark.parametrize("change", ["rewritten", "backdated", "truncated", "deleted", "replaced"])
def test_a_dependency_that_changes_gives_its_old_values_or_an_error(tmp_path, monkeypatch, kind, change, stays_open):
    if not stays_open:
        monkeypatch.setattr(dependencies, "KEPT_LIMIT", 0)
    write_target(target := tmp_path / "b", kind)
    os.utime(target, (1, 1))
    while not stat_of(target.stat()).is_settled:  # or the change could get the same ctime
        time.sleep(0.01)
    write_referrer(tmp_path / "a.h5", kind, "b")
    write_target(new := tmp_path / "new", kind, -ROWS)
    with opened("h5", str(tmp_path / "a.h5"), {}) as source:
        assert np.array_equal(read_located(source, ("x",)), ROWS)
        {
            "rewritten": lambda: shutil.copyfile(new, target),
            "backdated": lambda: os.utime(shutil.copyfile(new, target), (1, 1)),
            "truncated": lambda: os.truncate(target, target.stat().st_size - 100),
            "deleted": target.unlink,
            "replaced": lambda: new.replace(target),
        }[change]()
        try:
            with reading("h5", source.path):
                found = source.read(("x",), (slice(0, 4, 1), slice(0, 40, 1)))
        except ld.DataError as error:
            assert "since it was indexed" in str(error) or "b is missing" in str(error)
        else:
            assert change in ("deleted", "replaced") and np.array_equal(found, ROWS)


@on_each_kind
@pytest.mark.parametrize("change", ["replaced", "moved away"])
def test_a_dependency_must_be_the_one_that_was_indexed(tmp_path, monkeypatch, address, kind, change):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")  # where HDF5 looks next
    write_target(other := tmp_path / "elsewhere/b", kind, -ROWS)
    write_target(target := tmp_path / "b", kind)
    write_referrer(tmp_path / "a.h5", kind, "b")
    check(dataset := rows(tmp_path), address, x=list(ROWS))
    other.replace(target) if change == "replaced" else target.unlink()
    with pytest.raises(ld.DataError, match="since it was indexed|b is missing"):
        dataset[0]


@on_each_kind
@pytest.mark.parametrize("call", ["open", "stat"])
@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ESTALE, errno.EMFILE])
def test_a_dependency_that_cannot_be_opened_is_an_error(tmp_path, monkeypatch, kind, call, code):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")  # where HDF5 would look next
    write_target(tmp_path / "elsewhere/b", kind, -ROWS)
    write_target(target := tmp_path / "b", kind)
    write_referrer(tmp_path / "a.h5", kind, "b")
    works = getattr(os, call)

    def fail(path, *arguments, **keywords):
        if path == str(target):
            raise OSError(code, os.strerror(code))
        return works(path, *arguments, **keywords)

    monkeypatch.setattr(os, call, fail)
    expected = (ld.DaemonError, "too many open") if code == errno.EMFILE else (ld.DataError, os.strerror(code))
    with pytest.raises(expected[0], match=expected[1]), opened("h5", str(tmp_path / "a.h5"), {}) as source:
        source.read(("x",), (slice(0, 4, 1), slice(0, 40, 1)))


def test_a_copied_folder_whose_old_place_is_closed_is_read_with_a_warning(tmp_path, monkeypatch, caplog):
    write(tmp_path / "b.h5", x=ROWS)
    write_referrer(tmp_path / "a.h5", "virtual", old := str(tmp_path / "closed/b.h5"))
    stat = os.stat

    def deny(path, **keywords):
        if path == old:
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **keywords)

    monkeypatch.setattr(os, "stat", deny)
    check(rows(tmp_path), None, x=list(ROWS))
    assert f"{old} lies in a folder that is closed" in caplog.text
    (tmp_path / "b.h5").unlink()
    refused(rows(tmp_path), None, old, "Permission denied")


def test_more_virtual_sources_than_descriptors(tmp_path):
    layout, expected = h5py.VirtualLayout((80, 40), "f4"), ROWS[0] + np.arange(80, dtype="f4")[:, None]
    for row, values in enumerate(expected):
        write(tmp_path / f"{row}.h5", x=values)
        layout[row] = h5py.VirtualSource(f"{row}.h5", "x", (40,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    before = os.listdir("/proc/self/fd")
    with descriptors_left(20), opened("h5", str(tmp_path / "a.h5"), {}) as source:
        found = read_located(source, ("x",))
    assert np.array_equal(found, expected) and len(os.listdir("/proc/self/fd")) <= len(before)


@on_each_kind
@pytest.mark.parametrize("name", ["up/../b", "down/../../outside/b", "alias"])
def test_the_file_that_is_opened_is_the_one_that_is_checked(tmp_path, monkeypatch, kind, name):
    root, outside = tmp_path / "root", tmp_path / "outside"
    for folder in root / "deep/er", root / "outside", outside / "inner":
        folder.mkdir(parents=True)
    for folder, factor in (root, 1), (root / "outside", 2), (outside, -1):
        write_target(folder / "b", kind, ROWS * factor)
    for link, target in ("up", outside / "inner"), ("down", root / "deep/er"), ("alias", outside / "b"):
        (root / link).symlink_to(target)
    write_referrer(root / "a.h5", kind, name)
    with h5py.File(root / "a.h5") as file:
        expected = file["x"][()]
    check(rows(root), None, x=list(expected))
    monkeypatch.setattr(confinement, "_roots", (f"{root}/",))
    if expected.min() > 0:
        check(rows(root), None, x=list(ROWS * 2))
    else:
        refused(rows(root), None, "outside the folders")


@pytest.mark.parametrize(("kind", "variable"), [("link", "HDF5_EXT_PREFIX"), ("virtual", "HDF5_VDS_PREFIX")])
def test_the_order_of_search(tmp_path, monkeypatch, kind, variable):
    places = [tmp_path / name for name in ("stated", "prefix", "beside", "current", "real")]
    for factor, folder in enumerate(places, 1):
        folder.mkdir()
        write(folder / "b.h5", x=ROWS * factor)
    write_referrer(tmp_path / "real/a.h5", kind, str(tmp_path / "stated/b.h5"))
    (tmp_path / "beside/a.h5").symlink_to(tmp_path / "real/a.h5")
    monkeypatch.chdir(tmp_path / "current")
    monkeypatch.setenv(variable, f"{tmp_path}/none:{tmp_path}/prefix")
    for factor, folder in enumerate(places, 1):
        with h5py.File(tmp_path / "beside/a.h5") as file:
            assert np.array_equal(file["x"], ROWS * factor)
        check(rows(tmp_path / "beside"), None, x=list(ROWS * factor))
        (folder / "b.h5").unlink()
        (folder / "b.h5").symlink_to("nowhere")
        refused(rows(tmp_path / "beside"), None, "nowhere, which does not exist")
        (folder / "b.h5").unlink()


@st.composite
def selections(draw, shape):
    """A dataspace in which one or two hyperslabs are selected."""
    space = h5s.create_simple(shape)
    for operation in [h5s.SELECT_SET, h5s.SELECT_OR][: draw(st.sampled_from([1, 1, 2]))]:
        slabs = []
        for length in shape:
            block = draw(st.integers(1, length - (start := draw(st.integers(0, length - 1)))))
            stride = block + draw(st.integers(0, 2))
            slabs.append((start, draw(st.integers(1, 1 + (length - start - block) // stride)), stride, block))
        space.select_hyperslab(*zip(*slabs, strict=True), op=operation)
    return space


@seeded(80)
@given(
    shape=st.lists(st.integers(1, 7), min_size=1, max_size=3).map(tuple),
    stored=st.sampled_from(["<i4", ">i2", "<f8"]),
    storage=st.sampled_from([{}, {"chunks": True}, {"compression": "gzip"}]),
    data=st.data(),
)
def test_any_virtual_mapping_is_h5pys(tmp_path, shape, stored, storage, data):
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_fill_value(np.array(-7, "i4"))
    drawn = data.draw(selections(shape))
    line = h5s.create_simple((2 * drawn.get_select_npoints(),))
    line.select_hyperslab((1,), (drawn.get_select_npoints(),), (2,))
    whole = h5s.create_simple((drawn.get_select_npoints(), 1))
    pairs = [(drawn, drawn), (drawn, line), (line, drawn), (drawn, whole), (whole, drawn)]
    target, source = data.draw(st.sampled_from(pairs))
    properties.set_virtual(target, b"b.h5", b"x", source)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("x", data=np.arange(np.prod(source.shape)).reshape(source.shape), dtype=stored, **storage)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5d.create(file.id, b"x", h5t.STD_I32LE, h5s.create_simple(target.shape), dcpl=properties)
    with h5py.File(tmp_path / "a.h5") as file:
        expected = file["x"][()]
    wanted = [tuple(slice(0, n, 1) for n in target.shape), *data.draw(st.lists(regions(target.shape), max_size=3))]
    with opened("h5", str(tmp_path / "a.h5"), {}) as source:
        found = [read_located(source, ("x",), region).tolist() for region in wanted]
    assert found == [expected[region].tolist() for region in wanted]


@pytest.mark.parametrize("block", [1, 2])
@pytest.mark.parametrize("lengths", [(4, 4), (3, 0), (1, 4)])
def test_sources_without_a_limit_decide_the_length(tmp_path, block, lengths):
    properties, limits = h5p.create(h5p.DATASET_CREATE), (h5s.UNLIMITED, 40)
    target, source = h5s.create_simple((1, 40), limits), h5s.create_simple((1, 40), limits)
    source.select_hyperslab((0, 0), (1, 1), block=limits)
    for number, length in enumerate(lengths):
        write(tmp_path / f"{number}.h5", x=ROWS[:length] + number / 2)
        target.select_hyperslab((number * block, 0), (h5s.UNLIMITED, 1), (2 * block, 1), (block, 40))
        properties.set_virtual(target, f"{number}.h5".encode(), b"x", source)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5d.create(file.id, b"x", h5t.IEEE_F32LE, h5s.create_simple((1, 40), limits), dcpl=properties)
    with h5py.File(tmp_path / "a.h5") as file:
        expected = file["x"][()]
    check(rows(tmp_path), None, x=list(expected))


@pytest.mark.parametrize("dtype", ["S3", h5py.string_dtype(), np.dtype([("a", ">i2"), ("b", "f4", (2,))])])
def test_virtual_datasets_of_other_types_in_the_same_file(tmp_path, dtype):
    values = np.array([(1, (2, 3))] * 2 if np.dtype(dtype).names else [b"a", b"bcd"], dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["two"], file["one"] = values, np.array(values[1], dtype)
        layout = h5py.VirtualLayout((4,), dtype)
        layout[:2], layout[3] = h5py.VirtualSource(file["two"]), h5py.VirtualSource(".", "one", ())
        file.create_virtual_dataset("x", layout)
        file["cells"] = np.array([file["x"].ref], h5py.ref_dtype)
    expected = values[[0, 1, 1, 1]]
    expected[2] = 0 if values.dtype.names else b""
    check(rows(tmp_path), None, x=list(expected))
    check(rows(tmp_path, "cells"), None, x=[expected])


def test_virtual_datasets_without_axes_or_sources(tmp_path):
    (scalar := h5py.VirtualLayout((), "f8"))[()] = h5py.VirtualSource(".", "number", ())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["number"] = 3.5
        file.create_virtual_dataset("scalar", scalar)
        file.create_virtual_dataset("x", h5py.VirtualLayout(ROWS.shape, "f4"), fillvalue=5)
    check(ld.dataset(x=ld.h5("a.h5", "scalar"), root=tmp_path), None, x=[np.float64(3.5)])
    check(rows(tmp_path), None, x=list(np.full_like(ROWS, 5)))


@pytest.mark.parametrize("dtype", [">i2", "S5", "i1,>f8", "odd"])
def test_external_storage_in_segments(tmp_path, dtype):
    (odd := h5t.STD_I16LE.copy()).set_precision(10)
    odd.set_offset(3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        properties = h5p.create(h5p.DATASET_CREATE)
        for name, offset, size in ("p", 3, 51), ("q", 0, 7), ("p", 99, 9999):
            (tmp_path / name).touch()
            properties.set_external(bytes(tmp_path / name), offset, size)
        kind = odd if dtype == "odd" else h5t.py_create(np.dtype(dtype))
        dataset = h5py.Dataset(h5d.create(file.id, b"x", kind, h5s.create_simple(ROWS.shape), dcpl=properties))
        dataset[...] = expected = ROWS.astype(dataset.dtype)
    check(rows(tmp_path), None, x=list(expected))
    check(ld.dataset(x=ld.h5("a.h5", "x").rows(1)[::3], root=tmp_path), None, x=list(expected[::3].T))


def test_what_cannot_be_read_is_not_absent(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["soft/1/x"], file["soft/2"] = ROWS, h5py.SoftLink("/nowhere")
        file["outer/1/x"], file["outer/2"] = ROWS, h5py.ExternalLink("b.h5", "/")
        file.update({f"names/row_{n}": ROWS for n in range(5)})
    (tmp_path / "b.h5").write_bytes(b"not HDF5")
    for group, cause in ("soft", "/nowhere"), ("outer", "b.h5"):
        for key in "{n}/x", "**/x", "2/x", "2":
            refused(rows(tmp_path, f"{group}/{key}", missing=0), None, cause)

    (tmp_path / "a.h5").write_bytes((tmp_path / "a.h5").read_bytes().replace(b"row_2", b"zow_2"))
    for key in "names/row_{n}", "names/row_3":
        refused(rows(tmp_path, key, missing=0), None, "damaged")


@pytest.mark.parametrize("values", [ROWS, np.array([[b"a", b"bb"]], h5py.string_dtype())], ids=["numbers", "text"])
def test_a_read_that_follows_a_failed_one_is_right(tmp_path, values):
    write(tmp_path / "a.h5", x=values)
    first, path = (slice(0, 1, 1), slice(0, 2, 1)), str(tmp_path / "a.h5")
    with opened("h5", path, {}) as source:
        source.is_packed(("x",))  # opens the dataset, and reads none of it
        held = [int(fd) for fd in os.listdir("/proc/self/fd") if os.path.realpath(f"/proc/self/fd/{fd}") == path]

        def point_at(name):
            for fd in held:
                os.dup2(other := os.open(name, os.O_RDONLY), fd)
                os.close(other)

        point_at(tmp_path)  # reading a folder fails
        with pytest.raises(OSError, match="directory"):
            source.read(("x",), first)
        point_at(path)
        assert source.read(("x",), first).tolist() == values[first].tolist()


@pytest.mark.parametrize(("kind", "prefix"), [("link", "EXT"), ("virtual", "VDS"), ("storage", "EXTFILE")])
def test_a_shared_daemon_never_looks_in_its_own_directory(tmp_path, monkeypatch, kind, prefix):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    write_target(tmp_path / "b", kind)
    with h5py.File("out/a.h5", "w") as file:
        file.create_dataset("x", ROWS.shape, "f4", external=[("b", 0, ROWS.nbytes)])
    if kind != "storage":
        write_referrer(tmp_path / "out/a.h5", kind, "b")
    check(rows("out"), None, x=list(ROWS))
    monkeypatch.setattr(confinement, "_roots", (f"{tmp_path}/",))
    for relative in "", ".":
        monkeypatch.setenv(variable := f"HDF5_{prefix}_PREFIX", relative)
        refused(rows("out"), None, "working directory", variable)
    monkeypatch.setenv(variable, str(tmp_path))
    check(rows("out"), None, x=list(ROWS))
