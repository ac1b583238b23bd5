"""The index is kept between runs, and never outlives the files that it describes."""

import os
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import loaderd as ld
from every_route import check, refused, save
from loaderd.index.model import Texts
from loaderd.index.scan import cache
from loaderd.index.scan.scanner import scan_file

WIDE = np.arange(400).reshape(10, 40)


SCAN_FILE = "loaderd.index.scan.scanner.scan_file"


@pytest.fixture
def scanned(monkeypatch):
    """The names of the files that this process has scanned."""
    names = []
    monkeypatch.setattr(SCAN_FILE, lambda ask: names.append(Path(ask.path).name) or scan_file(ask))
    return names


def settled_shards(folder):
    save(folder, {"0.npy": [0, 1], "1.npy": [2, 3]})
    settle(folder / "1.npy")
    return lambda: ld.dataset(x=ld.npy("{n}.npy").rows(), root=folder)


def settle(path):
    """A file that has only just been written is not cached."""
    time.sleep(0.03 if path.stat().st_ctime_ns % 10**9 else 2.1)


def cache_files():
    return list(Path(os.environ["XDG_CACHE_HOME"]).glob("loaderd/index/*"))


def test_only_new_files_are_scanned_and_nothing_is_written_beside_them(tmp_path, scanned):
    declare = settled_shards(tmp_path)
    check(declare(), None, x=range(4))
    save(tmp_path, {"2.npy": [4]})
    settle(tmp_path / "2.npy")
    (tmp_path / "0.npy").unlink()
    check(declare(), None, x=[2, 3, 4])
    assert scanned == ["0.npy", "1.npy", "2.npy"]
    assert sorted(os.listdir(tmp_path)) == ["1.npy", "2.npy"]


def test_a_rewrite_that_keeps_size_and_mtime_is_noticed(tmp_path, address):
    declare = settled_shards(tmp_path)
    check(declare(), address, x=range(4))
    before = (tmp_path / "1.npy").stat()
    save(tmp_path, {"1.npy": np.int32([5, 6, 7, 8])})
    os.utime(tmp_path / "1.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (tmp_path / "1.npy").stat().st_size == before.st_size
    check(declare(), address, x=[0, 1, 5, 6, 7, 8])


def test_tables_that_name_different_keys_of_a_file_both_stay_cached(tmp_path, scanned):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(a=1, b=2)
    settle(tmp_path / "a.h5")
    for key, value in [("a", 1), ("b", 2)] * 2:
        check(ld.dataset({"key": [key]}, x=ld.h5("a.h5", "{key}"), root=tmp_path), None, x=[value])
    assert scanned == ["a.h5"] * 2


def test_long_indexes_that_differ_only_in_the_middle_do_not_share_a_scan(tmp_path, scanned):
    (tmp_path / "a.jsonl").write_text(f"{list(range(2000))}\n" * 2)
    settle(tmp_path / "a.jsonl")
    for length in 500, 900, 500:
        mask = np.zeros(2000, bool)
        mask[100 : 100 + length] = True
        field = ld.jsonl("a.jsonl").rows()[mask]
        assert len(ld.dataset(x=field.rows(), root=tmp_path)) == 2 * length
        scanned.clear()
        assert ld.dataset(x=field, root=tmp_path).lengths("x").tolist() == [length] * 2
    assert not scanned


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-5], lambda data: data[:-9] + b"\7" * 9])
def test_a_damaged_cache_is_rebuilt(tmp_path, scanned, damage):
    declare = settled_shards(tmp_path)
    len(declare())
    [file] = cache_files()
    file.write_bytes(damage(file.read_bytes()))
    check(declare(), None, x=range(4))
    assert scanned == ["0.npy", "1.npy"] * 2


def test_a_long_scan_is_saved_as_it_goes(tmp_path, monkeypatch):
    declare, saved = settled_shards(tmp_path), []
    monkeypatch.setattr(cache, "SAVE_INTERVAL_S", 0)
    monkeypatch.setattr(SCAN_FILE, lambda ask: saved.append(len(cache_files())) or scan_file(ask))
    assert len(declare()) == 4 and saved == [0, 1]


def test_an_unwritable_cache_costs_only_time(tmp_path, monkeypatch, caplog):
    declare = settled_shards(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "0.npy"))
    check(declare(), None, x=range(4))
    assert "XDG_CACHE_HOME" in caplog.text


@pytest.mark.parametrize("change", ["rewrite", "truncate", "delete"])
@pytest.mark.parametrize("storage", ["npy", "chunks"])
def test_a_change_during_a_run_is_an_error(tmp_path, address, change, storage):
    def write(array):
        if storage == "npy":
            return save(tmp_path, {"x": array})
        with h5py.File(tmp_path / "new", "w") as file:
            file.create_dataset("x", data=array, chunks=(10, 2000), compression="lzf")
        return (tmp_path / "x").write_bytes((tmp_path / "new").read_bytes())

    field = ld.npy("x") if storage == "npy" else ld.h5("x", "x")
    for where in {"num_workers": 0}, {"address": address}:
        write(np.tile(WIDE, (100, 50)))
        dataset = ld.dataset(x=field.rows(), root=tmp_path)
        with ld.Loader(dataset, 10, framework="numpy", **where) as loader:
            batches = iter(loader)
            next(batches), dataset[0]
            if change == "rewrite":
                write(-np.tile(WIDE, (100, 50)))
            elif change == "truncate":
                os.truncate(tmp_path / "x", 4096)
            else:
                (tmp_path / "x").unlink()
            try:
                for batch in batches:  # what was read before, or through an open file, is still the old data
                    assert (batch["x"][:, :40] == WIDE).all()
                assert change == "delete"
            except ld.DataError as error:
                assert error.path == str(tmp_path / "x")
        with pytest.raises(ld.DataError):
            dataset[0]


def test_a_split_refuses_to_shift_when_files_are_added(tmp_path, address):
    whole = settled_shards(tmp_path)()
    train, validation = whole.split(0.5)
    assert len(train) == 2
    save(tmp_path, {"2.npy": [4, 5]})
    refused(validation, address, "added or removed")


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_the_last_text_is_found_by_the_largest_narrowed_number(dtype):
    last = np.iinfo(dtype).max
    assert Texts.of(map(str, range(last + 1)))[dtype(last)] == str(last)
