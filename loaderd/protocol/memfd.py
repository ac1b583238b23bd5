"""Create and seal memfds through libc. A Python built for old systems, as conda-forge's is, lacks these calls."""

from __future__ import annotations

import ctypes
import fcntl
import os

# From Linux's headers, and the same on every architecture.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SHRINK, _F_SEAL_GROW = 2, 4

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
