"""Create, seal and measure memfds. A Python built for old systems, as conda-forge's is, has no calls to make them."""

import ctypes
import fcntl
import os
from contextlib import suppress
from pathlib import Path

# From Linux's headers, and the same on every architecture.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SHRINK, _F_SEAL_GROW = 2, 4

NODE_CACHE = "loaderd-cache-of-node"  # begins the name of a decoded cache that other ranks may hold too

_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    """Make an empty memfd, which the caller closes. The name only labels it in /proc."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def seal_size(fd: int) -> None:
    """Fix a memfd's size for good, so that no mapping of it can fault."""
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)


def is_memory(fd: int) -> bool:
    """Whether the file lies in memory, where no read can block. Only such files have seals."""
    try:
        fcntl.fcntl(fd, _F_GET_SEALS)
    except OSError:
        return False
    return True


def can_shrink(fd: int) -> bool:
    """Whether a file in memory could still be cut short under its mappings."""
    return not fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK


def allocated_bytes(status: os.stat_result) -> int:
    """The memory that a memfd takes, which is less than its size while it has holes."""
    return status.st_blocks * 512


def allocated_by(pid: int, name: str = "") -> int:
    """Sum the bytes that a process's open memfds take, if their names begin with `name`. 0 once it is gone."""
    sizes = {}
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # it has been closed meanwhile
                if os.readlink(link).startswith(f"/memfd:{name}"):
                    status = link.stat()
                    sizes[status.st_ino] = allocated_bytes(status)
    return sum(sizes.values())
