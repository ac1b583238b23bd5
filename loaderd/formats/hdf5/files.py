"""Open a file in HDF5 so that it shows the content of one given `File`, as it is now.

HDF5 opens by path, and for a file that the process already has open it reuses that handle and its metadata, however
stale. Its own driver is therefore checked, and otherwise it reads through the `File`, which is slower.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary, finalize

import h5py
from h5py import h5f, h5p

from loaderd.errors import DataError
from loaderd.storage.file import File, Stamp
from loaderd.system.shortage import NO_LOCKS

METADATA_CACHE_BYTES = 2**20  # HDF5 lets it grow to 32 MiB of file bytes, which take ten times that in memory


@dataclass
class _Handle:
    """One of HDF5's handles that was opened here, and what its file held then."""

    stamp: Stamp


_handles: WeakValueDictionary[tuple[int, int], _Handle] = WeakValueDictionary()  # by HDF5's number


class Hdf5File:
    """A `File` that is open in HDF5 too. Closing `h5` leaves the `File` open."""

    def __init__(self, file: File) -> None:
        self.file, self.path, is_settled = file, file.path, file.stat.is_settled
        self.stamp: Stamp = () if file.fd is None else file.stamp()
        by_path = None if file.fd is None else _open_by_path(self.path, file.fd, self.stamp)
        self.h5 = h5py.File(file.stream()) if by_path is None else by_path
        if by_path is None:
            finalize(self, self.h5.close)  # at exit too: HDF5 would close it after Python has ended, and crash
        config = self.h5.id.get_mdc_config()
        config.set_initial_size = True
        config.min_size = config.initial_size = config.max_size = METADATA_CACHE_BYTES
        self.h5.id.set_mdc_config(config)
        if is_settled:  # otherwise the stamp could hide a later change
            self._handle = _handles.setdefault(self.h5.id.fileno, _Handle(self.stamp))  # kept while any sharer lives


def _open_by_path(path: str, fd: int, stamp: Stamp) -> h5py.File | None:
    """Open the file with HDF5's own driver. Returns None if that gives another file, or a handle that may be stale."""
    os.close(next_fd := os.dup(fd))  # a new handle gets the lowest free descriptor, and an old one has another
    h5 = _open_locked(path)
    if h5.mode != "r":  # HDF5 shared the writer's handle, and the bytes on disk may lag behind it
        h5.close()
        raise DataError(path, "this process has it open for writing", "Close it first")
    handle, earlier = h5.id.get_vfd_handle(), _handles.get(h5.id.fileno)
    is_current = handle == next_fd if earlier is None else earlier.stamp == stamp
    with suppress(OSError):
        if is_current and os.path.sameopenfile(handle, fd):
            return h5
    h5.close()
    return None


def _open_locked(path: str) -> h5py.File:
    """Open a file for reading, under HDF5's lock wherever that can be had."""
    access, name = h5p.create(h5p.FILE_ACCESS), os.fsencode(path)
    access.set_fapl_sec2()
    access.set_sieve_buf_size(0)  # after a read into that buffer has failed, HDF5 goes on to serve what it holds
    with suppress(BlockingIOError):  # as a cause it would read as a shortage, but this file is unfinished
        try:
            return h5py.File(h5f.open(name, h5f.ACC_RDONLY, access))
        except OSError as error:
            # HDF5 insists on the way in which this process already has the file open.
            if error.errno not in NO_LOCKS and "locking flag" not in str(error):
                raise
        access.set_file_locking(False, ignore_when_disabled=False)
        return h5py.File(h5f.open(name, h5f.ACC_RDONLY, access))
    remedy = "Close it there, or set HDF5_USE_FILE_LOCKING=FALSE"
    raise DataError(path, "another process has it open for writing", remedy)
