"""Helpers for file descriptors: closing one after a block, their limit, and flags of open(2).

`os` lacks these flags in a Python built for old systems, such as conda-forge's 3.11.0.
"""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The defaults are from Linux's headers. Only Alpha, PA-RISC and SPARC have others.
O_PATH: int = getattr(os, "O_PATH", 0o10000000)
O_TMPFILE: int = getattr(os, "O_TMPFILE", 0o20000000 | os.O_DIRECTORY)


@contextmanager
def closing_fd(fd: int | None) -> Iterator[None]:
    """Close `fd` when the block ends, unless it is None."""
    try:
        yield
    finally:
        if fd is not None:
            os.close(fd)


def allow_many_files() -> None:
    """Raise the soft limit on open files to the hard one. Each slot, worker and open data file takes a descriptor."""
    _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # a sandbox may refuse, and the soft limit then stands
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))
