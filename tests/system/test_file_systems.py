"""File systems without locks, files under a lease, and users without a home."""

import errno
import fcntl
import logging
import os
import pwd
import subprocess
import sys
from contextlib import contextmanager

import h5py
import numpy as np
import pytest

import loaderd as ld
from loaderd.system import cache_files
from support import LOADERD, numbered, numbers_in
from system import without_flock
from system.machines import run

NUMPY = {"framework": "numpy", "on_error": "skip"}
NO_LOCKS = {"NFS": errno.ENOLCK, "Lustre": errno.ENOSYS, "FUSE": errno.EOPNOTSUPP, "DVS": 524}
on_each_file_system = pytest.mark.parametrize("code", NO_LOCKS.values(), ids=NO_LOCKS)


def refusing_flock(code):
    if without_flock.FLOCK is None:
        pytest.skip("flock's number on this processor is not known")
    return [sys.executable, without_flock.__file__, str(code)]


READING_HDF5 = """
import sys
import loaderd as ld

for key in "plain", "packed", "linked", "virtual":
    data = ld.dataset(x=ld.h5("all.h5", key).rows(), root=sys.argv[1])
    for workers in 0, 1:
        with ld.Loader(data, 4, output="x", framework="numpy", num_workers=workers, on_error="skip") as loader:
            print(key, [batch.tolist() for batch in loader])
"""


@pytest.fixture
def values(tmp_path):
    """What all.h5 holds under each of its keys."""
    values = np.arange(1, 401).reshape(4, 100)
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["x"] = values
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file["plain"], file["linked"] = values, h5py.ExternalLink("other.h5", "x")
        file.create_dataset("packed", data=values, compression="lzf")
        (layout := h5py.VirtualLayout(values.shape, values.dtype))[:] = h5py.VirtualSource("other.h5", "x", (4, 100))
        file.create_virtual_dataset("virtual", layout)
    return values


@pytest.mark.parametrize("key", ["linked", "virtual"])
def test_a_writers_lock_on_another_file_is_no_shortage(tmp_path, address, values, key):
    data = ld.dataset(x=ld.h5("all.h5", key).rows(), root=tmp_path)
    with h5py.File(tmp_path / "other.h5", "a"), pytest.raises(ld.DataError, match="other.h5.*open for writing"):
        ld.Loader(data, address=address, **NUMPY)


@on_each_file_system
def test_hdf5_is_read_without_locks(tmp_path, values, code):
    keys = [key for key in ("plain", "packed", "linked", "virtual") for _ in range(2)]
    assert run(READING_HDF5, tmp_path, prefix=refusing_flock(code)) == [f"{key} {[values.tolist()]}" for key in keys]


@on_each_file_system
def test_a_daemon_asks_for_a_folder_with_locks(tmp_path, code):
    command = [*refusing_flock(code), *LOADERD, "serve", "--address", tmp_path / "sockets", "--root", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "cannot be locked" in done.stderr and "local file system" in done.stderr


@on_each_file_system
def test_an_export_asks_for_a_folder_with_locks(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    with ld.Loader(numbered(tmp_path, 8), 4, num_workers=0, **NUMPY) as loader:
        with monkeypatch.context() as patch, pytest.raises(ld.LoaderError, match="cannot be locked.*local folder"):
            patch.setattr(fcntl, "lockf", refuse)
            ld.export(loader, tmp_path / "out")
        ld.export(loader, tmp_path / "out")
    assert numbers_in(ld.Loader(ld.exported(tmp_path / "out"), 4, num_workers=0, **NUMPY)) == list(range(8))


LEASING = """
import fcntl, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
fcntl.fcntl(os.open(sys.argv[1], os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print("leased", flush=True)
print("recalled" if signal.sigtimedwait([signal.SIGIO], 60) else "never opened")
signal.sigtimedwait([signal.SIGUSR1], 0.2)
"""


@contextmanager
def leased(path):
    """As Samba or an NFS server holds a file: it lets go a moment after another process has tried to open it."""
    with subprocess.Popen([sys.executable, "-c", LEASING, path], stdout=subprocess.PIPE, text=True) as holder:
        if not holder.stdout.readline():
            pytest.skip("this file system has no leases")
        yield
        assert holder.stdout.readline() == "recalled\n"


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("is_leased_at_indexing", [False, True])
def test_a_lease_is_waited_for(tmp_path, num_workers, is_leased_at_indexing):
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.full((1, 100), number))
    field = ld.npy("{n}.npy").rows() if is_leased_at_indexing else ld.npy("{n}.npy")
    with leased(tmp_path / "2.npy"):
        data = ld.dataset(x=field, root=tmp_path)
        with ld.Loader(data, 4, output="x", num_workers=num_workers, **NUMPY) as loader:
            assert [batch.reshape(4, 100).tolist() for batch in loader] == [[[number] * 100 for number in range(4)]]


@pytest.mark.parametrize("home", [None, "", "/dev/null"], ids=["unset", "blank", "unwritable"])
def test_without_a_home_the_index_is_not_cached(tmp_path, monkeypatch, caplog, home):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", home or "")
    if home is None:
        monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    (workplace := tmp_path / "workplace").mkdir()
    monkeypatch.chdir(workplace)
    cache_files._warn_uncached.cache_clear()
    with caplog.at_level(logging.WARNING), ld.Loader(numbered(tmp_path, 8), 4, num_workers=0, **NUMPY) as loader:
        assert numbers_in(loader) == list(range(8))
    assert caplog.text.count("XDG_CACHE_HOME") == 1 and not list(workplace.iterdir())
