"""Map files and shared memory as NumPy arrays, and allocate that memory.

Shared memory is a memfd, which has no name to go stale, and which the kernel frees with its last user.
"""

import ctypes
import errno
import mmap
import os
import resource
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from loaderd.errors import ShortageError
from loaderd.system import memfd
from loaderd.system.limits import available_memory
from loaderd.system.shortage import naming_shortages, wait_out
from loaderd.system.sizes import format_bytes

# Python's mmap keeps a descriptor for each mapping; libc's does not, so a kept batch costs none.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value
_PROT_NONE, _MAP_FIXED, _MADV_POPULATE_WRITE = 0, 0x10, 23  # Python's mmap module lacks them


class _Mapping:
    """The NumPy base of every view of a mapped file. It unmaps when the last view is gone."""

    # No Python code may run in the finalizer: a Ctrl-C that is raised there is dropped.
    __del__ = property(attrgetter("_unmap"))

    def __init__(self, address: int, size: int, writable: bool) -> None:
        self._unmap = partial(_libc.munmap, address, size)
        self.__array_interface__: dict[str, Any] = {
            "data": (address, not writable),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


def map_file(fd: int, *, writable: bool = False, is_sparse: bool = False) -> np.ndarray:
    """Map a whole file as an array of bytes. The caller still owns `fd`, and may close it at once.

    A writable mapping is faulted in at once, unless `is_sparse`.
    """
    size = os.fstat(fd).st_size
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    # Slots are touched whole: one call is cheaper than a fault a page.
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if writable and not is_sparse else 0)
    return np.asarray(_Mapping(_map(None, size, protection, flags, fd), size, writable))


def allocate_pages(part: np.ndarray) -> None:
    """Allocate the pages under a contiguous part of a sparse file's mapping, in one call instead of a fault a page."""
    before = address_of(part) % mmap.PAGESIZE
    failed = _libc.madvise(address_of(part) - before, before + part.nbytes, _MADV_POPULATE_WRITE)
    if failed and (code := ctypes.get_errno()) != errno.EINVAL:  # before Linux 5.14 it is left to the faults
        raise OSError(code, os.strerror(code))


def reserve_addresses(size: int) -> np.ndarray:
    """Reserve `size` bytes of address space. They must not be touched until `map_into` has put a file there."""
    return np.asarray(_Mapping(_map(None, size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1), size, False))


def map_into(reserved: np.ndarray, fd: int) -> None:
    """Map a file read-only over reserved addresses, with read-around off.

    A miss then reads its own page only. By default the kernel would read far around it.
    """
    address = _map(address_of(reserved), len(reserved), mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd)
    _libc.madvise(address, len(reserved), mmap.MADV_RANDOM)


def _map(at: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    address: int = _libc.mmap(at, size, protection, flags, fd, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def create_memfd(size: int) -> int:
    """Create a memfd whose pages are allocated and whose size is sealed, so that no mapping of it can fault.

    The caller closes it. Raises ShortageError if memory stays short for a second or two.
    """
    return wait_out(partial(_allocate, size))


def _allocate(size: int) -> int:
    needed = f"{format_bytes(size)} of shared memory are needed"
    with naming_shortages(needed), ExitStack() as on_failure:
        # An oversized memfd ends in the OOM killer, not in an error.
        if size > (available := available_memory()):
            remedy = "Use a smaller batch_size, or raise the memory limit."
            raise ShortageError(f"{needed}, but only {format_bytes(available)} are available. {remedy}")
        if 0 <= (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) < size:
            raise ShortageError(f"{needed}, but ulimit -f allows only {format_bytes(limit)}. Raise that limit.")
        on_failure.callback(os.close, fd := memfd.create("loaderd"))
        os.posix_fallocate(fd, 0, size)
        memfd.seal_size(fd)
        on_failure.pop_all()
    return fd


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])
