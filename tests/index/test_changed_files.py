"""However a file changes, between two runs or during one, no value of its earlier self is passed off as its own."""

import io
import mmap
import os
import pickle
from contextlib import ExitStack

import h5py
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import loaderd as ld
from every_route import check, fresh, save
from loaderd.index.scan import cached_scans
from loaderd.storage.registry import LOCAL
from support import Served, wait_until


def written_by(write):
    def content(arrays):
        write(stream := io.BytesIO(), arrays)
        return stream.getvalue()

    return content


def hdf5(**keywords):
    def write(stream, arrays):
        with h5py.File(stream, "w") as file:
            for name, array in arrays.items():
                file.create_dataset(name, data=array, **keywords)

    def read(path):
        with h5py.File(path) as file:
            return file["x"][()]

    return written_by(write), lambda path: ld.h5(path, "x"), read


def archive(write):
    def read(path):
        with np.load(path) as members:
            return members["x"]

    return written_by(lambda stream, arrays: write(stream, **arrays)), lambda path: ld.npz(path, "x"), read


def pickled(convert, protocol):
    return (
        lambda arrays: pickle.dumps({name: convert(array) for name, array in arrays.items()}, protocol),
        lambda path: ld.pickle(path, "x"),
        lambda path: np.array(pickle.loads(path.read_bytes())["x"]),
    )


# For each: the bytes of a file that holds these arrays, the field of its "x", and "x" as its own library reads it.
FORMATS = {
    "npy": (written_by(lambda stream, arrays: np.save(stream, arrays["x"])), ld.npy, np.load),
    "raw": (
        lambda arrays: arrays["x"].tobytes(),
        lambda path: ld.raw(path, "int64"),
        lambda path: np.fromfile(path, "int64"),
    ),
    "npz": archive(np.savez),
    "deflated npz": archive(np.savez_compressed),
    "hdf5": hdf5(),
    "gzip hdf5": hdf5(compression="gzip"),
    "pickle": pickled(np.asarray, 4),
    "old pickle": pickled(np.asarray, 2),
    "pickled lists": pickled(np.ndarray.tolist, 4),
    "safetensors": (
        safetensors.numpy.save,
        lambda path: ld.safetensors(path, "x"),
        lambda path: safetensors.numpy.load_file(path)["x"],
    ),
}


def keeping_times(change):
    def changed(path, content):
        before = path.stat()
        change(path, content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return changed


def rewrite(path, content):
    path.write_bytes(content)


def rename_over(path, content):
    path.with_name("new").write_bytes(content)
    path.with_name("new").replace(path)


def delete_and_write(path, content):
    path.unlink()
    path.write_bytes(content)


CHANGES = {change.__name__: change for change in (rewrite, rename_over, delete_and_write)}
CHANGES |= {f"{name}, keeping the times": keeping_times(change) for name, change in CHANGES.items()}


def dirty_map(path, open_files):
    """Map a file and touch its pages. Further writes through that map leave all of its times alone."""
    with path.open("r+b") as file:
        memory = open_files.enter_context(mmap.mmap(file.fileno(), 0))
    memory[:] = bytes(memory)
    return memory


def settle(path):
    wait_until(lambda: LOCAL.stat(str(path)).is_settled)


def contents(seed, shape, names):
    return {name: np.random.default_rng([seed, ord(name)]).integers(0, 100, shape) for name in names}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("change", [*CHANGES, "through a map"])
@settings(max_examples=3)
@given(st.data())
def test_the_next_run_reads_what_the_formats_library_does(tmp_path, format, change, data):
    (content_of, field, read), path = FORMATS[format], fresh(tmp_path) / "file"
    size = data.draw(st.sampled_from([8, 48]), "size")  # the rows of the first are inlined
    before = content_of(contents(0, (2, size), "xy"))
    shape = data.draw(st.sampled_from([(size, 2), (2, size), (3, size)]), "shape")
    after = content_of(contents(1, shape, data.draw(st.sampled_from(["yx", "xy"]), "order")))
    path.write_bytes(before)
    with ExitStack() as open_files:
        memory = dirty_map(path, open_files) if change == "through a map" else None
        settle(path)
        check(ld.dataset(x=field(path).rows()), None, x=read(path))
        if memory is None:
            CHANGES[change](path, after)
        else:
            if len(after) != len(before):
                memory.resize(len(after))
            memory[:] = after
    settle(path)
    for _ in range(2):  # the second run uses what the first has cached
        check(ld.dataset(x=field(path).rows()), None, x=read(path))


def test_one_file_that_belies_its_stat_has_all_scanned_again(tmp_path, monkeypatch):
    monkeypatch.setattr(cached_scans, "SPOT_CHECKS", 1)
    content_of, rows = FORMATS["npy"][0], np.arange(240).reshape(4, 2, 30)
    save(tmp_path, {f"{number}.npy": array for number, array in enumerate(rows)})
    with ExitStack() as open_files:
        maps = [dirty_map(tmp_path / f"{number}.npy", open_files) for number in range(4)]
        settle(tmp_path / "3.npy")
        assert len(ld.dataset(x=ld.npy("{n}.npy").rows(), root=tmp_path)) == 8
        for memory, array in zip(maps, rows, strict=True):
            memory[:] = content_of({"x": array.reshape(3, 20)})
    check(ld.dataset(x=ld.npy("{n}.npy").rows(), root=tmp_path), None, x=rows.reshape(12, 20))


def test_labels_are_read_anew_although_their_places_are_cached(tmp_path):
    labels = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", "int64", (5000,))
    labels[:] = 1
    settle(tmp_path / "y.npy")
    assert ld.dataset(y=ld.npy("y.npy").rows(), root=tmp_path)[2500]["y"] == 1
    labels[2500] = 2  # far from the file's ends, which have a checksum
    del labels
    assert ld.dataset(y=ld.npy("y.npy").rows(), root=tmp_path)[2500]["y"] == 2


@pytest.mark.parametrize("format", ["npy", "npz", "hdf5", "pickle"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_during_a_run_is_not_read_at_the_old_offsets(tmp_path, format, change):
    (content_of, field, _), path = FORMATS[format], tmp_path / "file"
    path.write_bytes(content_of(before := contents(0, (2, 48), "xy")))
    settle(path)
    dataset = ld.dataset(x=field(path).rows())
    assert (dataset[1]["x"] == before["x"][1]).all()
    CHANGES[change](path, content_of(contents(1, (2, 48), "yx")))
    with pytest.raises(ld.DataError, match="changed since it was indexed"):
        dataset[1]


def test_new_permissions_and_links_are_no_change(tmp_path):
    save(tmp_path, {"x.npy": (rows := np.arange(8000).reshape(4, 2000))})
    dataset = ld.dataset(x=ld.npy("x.npy").rows(), root=tmp_path)
    with ld.Loader(dataset, 2, framework="numpy", output="x", num_workers=0) as loader:
        next(iter(loader)), dataset[0], settle(tmp_path / "x.npy")
        (tmp_path / "x.npy").chmod(0o400)
        (tmp_path / "backup").hardlink_to(tmp_path / "x.npy")
        assert (np.concatenate(list(loader)) == rows).all() and (dataset[3]["x"] == rows[3]).all()


def test_labels_that_change_during_a_run_are_warned_of_once(tmp_path):
    save(tmp_path, {"y.npy": [1, 2, 3]})
    with ld.Loader(ld.dataset(y=ld.npy("y.npy").rows(), root=tmp_path), 3, framework="numpy", num_workers=0) as loader:
        list(loader), settle(tmp_path / "y.npy")
        save(tmp_path, {"y.npy": [4, 5, 6]})
        with pytest.warns(RuntimeWarning, match="y.npy has changed, but 'y' keeps .* new Loader") as warned:
            assert [batch["y"].tolist() for _ in range(2) for batch in loader] == [[1, 2, 3]] * 2
    assert len(warned) == 1


def test_a_table_that_changes_during_a_run_is_warned_of_once(tmp_path):
    (table := tmp_path / "table.csv").write_text("y\ncat\ndog\n")
    with ld.Loader(ld.dataset(table, y=ld.column("y")), 2, num_workers=0) as loader:
        list(loader), settle(table)
        table.write_text("y\ndog\ncat\n")
        with pytest.warns(RuntimeWarning, match="table.csv has changed, but the dataset keeps") as warned:
            assert [batch["y"] for _ in range(2) for batch in loader] == [["cat", "dog"]] * 2
    assert len(warned) == 1


@pytest.mark.parametrize("by", ["speaker", "code"])
def test_a_split_does_not_follow_a_change_of_its_column(tmp_path, address, by):
    def write(speakers, text):
        (tmp_path / "table.csv").write_text("speaker,text\n" + "".join(f"{name},{text}\n" for name in speakers))

    write("aabbccdd", "old")
    save(tmp_path, {"x.npy": np.arange(8)})
    fields = {"x": ld.npy("x.npy").rows(), "code": ld.column("speaker", encode=True), "text": ld.column("text")}
    train, test = ld.dataset("table.csv", fields=fields, pair="position", root=tmp_path).split(0.5, by=by)
    assert len(train) == 4
    write("aabbccdd", "new")
    with ld.Loader(test, 4, framework="numpy", address=address) as loader:
        assert next(iter(loader))["text"] == ["new"] * 4
    write("zabbccdd", "new")
    for where in {"num_workers": 0}, {"address": address}:
        with pytest.raises(ld.DataError, match="'speaker' has changed .* shifted"), ld.Loader(test, **where) as loader:
            list(loader)


def test_a_reconnection_goes_on_only_with_the_same_data(tmp_path):
    rows, table = np.arange(400).reshape(4, 100), tmp_path / "table.csv"
    save(tmp_path, {f"{name}.npy": rows for name in ("rewritten", "chmod")})
    table.write_text("y\ncat\ndog\n")
    datasets = {name: ld.dataset(x=ld.npy(f"{name}.npy").rows(), root=tmp_path) for name in ("rewritten", "chmod")}
    datasets["table"] = ld.dataset(
        table, x=ld.npy("chmod.npy")[:2].rows(), y=ld.column("y"), pair="position", root=tmp_path
    )
    save(tmp_path, {f"{folder}/{n}.npy": rows[n] + (folder == "new") for folder in ("whole", "new") for n in range(4)})
    datasets["whole"] = ld.dataset(x=ld.npy("whole/*.npy"), root=tmp_path)
    with Served(tmp_path / "daemon", tmp_path, "--workers", "1") as served, ExitStack() as running:
        loaders = {
            name: running.enter_context(ld.Loader(dataset, 4, framework="numpy", address=served.address))
            for name, dataset in datasets.items()
        }
        served.process.kill()
        served.process.wait()
        keeping_times(rewrite)(tmp_path / "rewritten.npy", FORMATS["npy"][0]({"x": rows[::-1]}))
        (tmp_path / "chmod.npy").chmod(0o400)
        table.write_text("y\ndog\ncat\n")
        (tmp_path / "whole").rename(tmp_path / "old"), (tmp_path / "new").rename(tmp_path / "whole")
        served.start()
        assert (next(iter(loaders["chmod"]))["x"] == rows).all()
        causes = {"rewritten": "rewritten.npy: the data of 'x' has", "table": "'y' has", "whole": "'x' has"}
        for name, words in causes.items():
            with pytest.raises(ld.DataError, match=f"{words} changed"):
                next(iter(loaders[name]))
