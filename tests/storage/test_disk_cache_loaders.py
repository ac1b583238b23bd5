"""Loaders and daemons with a disk cache. It lies in /dev/shm, so that the data is on another device."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import loaderd as ld
from loaderd.protocol.requests import DiskCacheSettings
from loaderd.storage.cache import folder as cache_folder
from loaderd.storage.registry import LOCAL
from loaderd.system.mounts import IN_MEMORY, file_system_of
from loaderd_client import loader as loader_module
from storage.caching import entries, ledger, on_disk
from storage.memory_store import upload
from storage.packing import packed
from support import LOADERD, Served, numbered, numbers_in, wait_until

COUNT, WIDTH, LIMIT = 24, 4000, 600_000  # the cache holds one such dataset, and not two
NUMPY = {"framework": "numpy", "output": "x"}


@pytest.fixture
def mount(tmp_path):
    if file_system_of(str(tmp_path)) in IN_MEMORY:
        pytest.skip("the tests' own files lie in memory")
    (folder := tmp_path / "mount").mkdir()
    return folder


@pytest.fixture
def cache():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def settle(folder):
    for path in folder.rglob("*"):
        os.utime(path, (0, time.time() - 100))
    wait_until(lambda: all(LOCAL.stat(str(path)).is_settled for path in folder.rglob("*") if path.is_file()))


def npy_files(folder, value):
    folder.mkdir(exist_ok=True)
    for number in range(COUNT):
        np.save(folder / f"{number}.npy", np.full(WIDTH, value, "int32"))
    settle(folder)
    return ld.dataset(x=ld.npy("{n}.npy"), root=folder)


def values_in(loader):
    return {value for batch in loader for value in np.unique(batch).tolist()}


def run(data, **options):
    with ld.Loader(data, 4, **NUMPY | {"num_workers": 0} | options) as loader:
        return values_in(loader)


def mark(cache, value):
    """Give every cached sample another value, which then shows where a batch has come from."""
    for entry in entries(cache):
        with entry.open("r+b") as file:  # a worker that still reads ahead would fill a truncated entry from its source
            file.seek(-4 * WIDTH, os.SEEK_END)
            file.write(np.full(WIDTH, value, "int32"))


def test_ranks_jobs_and_runs_share_it_until_the_files_are_rewritten(mount, cache, monkeypatch):
    data = npy_files(mount, 1)
    assert run(data, disk_cache=cache, rank=0, world_size=2) == {1}
    assert run(data, disk_cache=cache, rank=1, world_size=2, num_workers=2) == {1}
    mark(cache, -1)
    monkeypatch.setenv("LOADERD_DISK_CACHE", str(cache))
    assert run(data) == run(ld.dataset(x=ld.npy("{other}.npy"), root=mount)) == {-1}
    assert run(data, disk_cache=False) == run(data, disk_cache_size=0) == {1}
    assert run(npy_files(mount, 2)) == {2}


def test_files_on_its_own_device_or_in_memory_are_not_copied(tmp_path, cache):
    for folder in tmp_path / "data", cache:
        assert run(npy_files(folder, 1), disk_cache=tmp_path / "cache") == {1}
    assert not entries(tmp_path / "cache")


def test_a_store_that_waits_is_cached_from_threads(tmp_path, monkeypatch):
    numbered(tmp_path / "data", 64, width=10_000)
    root, cache = upload(tmp_path / "data", monkeypatch), tmp_path / "cache"
    data = ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=root)
    with ld.Loader(data, 16, shuffle=True, framework="numpy", num_workers=1, disk_cache=cache) as loader:
        assert sorted(numbers_in(loader)) == sorted(numbers_in(loader)) == list(range(64))
    assert sum(entry.stat().st_size for entry in entries(cache)) > 64 * 40_000


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_loader_keeps_its_entries_between_passes_and_until_it_is_closed(mount, cache, monkeypatch, is_deleted):
    """The workers for a transform end with each pass."""
    monkeypatch.setenv("LOADERD_DISK_CACHE_SIZE", str(LIMIT))
    train, valid = npy_files(mount / "train", 1), npy_files(mount / "valid", 2)
    with ld.Loader(train, 4, transform=dict, num_workers=1, disk_cache=cache, **NUMPY) as loader:
        if is_deleted:
            shutil.rmtree(ledger(cache).parent)
        assert values_in(loader) == {1}
        mark(cache, -1)
        assert run(valid, disk_cache=cache) == {2}
        assert values_in(loader) == {-1}
    assert run(valid, disk_cache=cache) == {2}
    mark(cache, -2)
    assert run(valid, disk_cache=cache) == {-2} and on_disk(cache) <= LIMIT


@pytest.mark.parametrize("container", ["zarr", "tar"])
def test_a_claim_covers_chunks_and_archives(mount, cache, container):
    rows = np.arange(COUNT * WIDTH, dtype="int32").reshape(COUNT, WIDTH)
    if container == "zarr":
        pytest.importorskip("zarr").create_array(mount / "x.zarr", data=rows, chunks=(1, WIDTH), compressors=None)
        field = ld.zarr("x.zarr").rows()
    else:
        (mount / "x.tar").write_bytes(packed({f"{n}.bin": row.tobytes() for n, row in enumerate(rows)}, "tar"))
        field = ld.raw("x.tar/{n}.bin", "int32")
    other, options = npy_files(mount / "other", 1), {"disk_cache": cache, "disk_cache_size": LIMIT}
    settle(mount)
    with ld.Loader(ld.dataset(x=field, root=mount), 4, num_workers=0, **NUMPY, **options) as loader:
        assert values_in(loader) == {*rows.ravel().tolist()} and on_disk(cache) > rows.nbytes
        kept = {*entries(cache)}
        assert run(other, **options) == {1} and kept < {*entries(cache)}
    assert run(other, **options) == {1} and not kept <= {*entries(cache)}


@pytest.mark.parametrize("key", ["packed", "linked", "virtual"])
def test_hdf5_still_follows_its_links(mount, cache, key):
    values = np.arange(400).reshape(4, 100)
    with h5py.File(mount / "other.h5", "w") as other, h5py.File(mount / "all.h5", "w") as file:
        other["x"], file["linked"] = values, h5py.ExternalLink("other.h5", "x")
        file.create_dataset("packed", data=values, compression="lzf")
        (layout := h5py.VirtualLayout(values.shape, values.dtype))[:] = h5py.VirtualSource("other.h5", "x", (4, 100))
        file.create_virtual_dataset("virtual", layout)
    settle(mount)
    data = ld.dataset(x=ld.h5("all.h5", key).rows(), root=mount)
    assert run(data, disk_cache=cache) == run(data, disk_cache=cache) == {*range(400)} and entries(cache)


def test_a_shared_daemon_writes_only_to_its_own_folder(mount, cache, tmp_path, monkeypatch):
    data, own, theirs = npy_files(mount, 1), cache / "own", cache / "theirs"
    with Served(
        tmp_path / "daemon", mount, "--workers", "1", "--disk-cache", own, "--disk-cache-size", "1MB"
    ) as served:
        shared = {"address": served.address, "num_workers": 1}
        with pytest.warns(UserWarning, match="a shared daemon uses its own"):
            assert run(data, disk_cache=theirs, **shared) == {1}
        mark(own, -1)
        monkeypatch.setenv("LOADERD_DISK_CACHE", str(theirs))
        assert run(data, **shared) == {-1}
        monkeypatch.setattr(loader_module, "choose_disk_cache", lambda *_: DiskCacheSettings(str(theirs), claim="a"))
        assert run(data, **shared) == {-1} and not entries(theirs)


def test_wrong_arguments_are_refused_at_once(tmp_path):
    data = numbered(tmp_path / "data", 4)
    (file := tmp_path / "file").touch()
    (linked := ledger(tmp_path / "linked").parent).parent.mkdir()
    linked.symlink_to(tmp_path / "data")
    for error, message, options in [
        (ValueError, f"{file} cannot hold the disk cache: Not a directory", {"disk_cache": file}),
        (ValueError, "is a link, or another user can write to it", {"disk_cache": linked.parent}),
        (ValueError, "it is a URL", {"disk_cache": "s3://bucket/cache"}),
        (TypeError, "disk_cache must be a folder", {"disk_cache": True}),
        (ValueError, "disk_cache_size needs a folder", {"disk_cache_size": "1GB"}),
        (ValueError, "disk_cache_size: 'lots' is no size", {"disk_cache": tmp_path, "disk_cache_size": "lots"}),
    ]:
        with pytest.raises(error, match=message):
            ld.Loader(data, framework="numpy", **options)
    with pytest.warns(UserWarning, match="serves only an ld.dataset"):
        ld.Loader([1, 2], num_workers=0, framework="numpy", disk_cache=tmp_path).close()
    serve = [*LOADERD, "serve", "--address", tmp_path / "sockets", "--root", tmp_path, "--disk-cache", file]
    refused = subprocess.run(serve, capture_output=True, text=True)
    assert refused.returncode == 2 and "cannot hold the disk cache" in refused.stderr


def test_a_folder_that_other_machines_share_is_refused(tmp_path, monkeypatch):
    assert file_system_of("/proc/self") == "proc"
    monkeypatch.setattr(cache_folder, "file_system_of", lambda _: "nfs4")
    with pytest.raises(ValueError, match="it lies on nfs4.* local disk"):
        ld.Loader(numbered(tmp_path / "data", 4), framework="numpy", disk_cache=tmp_path)
