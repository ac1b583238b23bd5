"""Say which files a running job reads, so that no other job evicts them.

A claim is a file with a digest of those paths, and then their sorted tags. It counts for as long as any process has a
shared lock on it. The kernel releases the locks of those that die.
"""

from __future__ import annotations

import fcntl
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loaderd.storage.cache.entries import key_of, tag_of
from loaderd.storage.cache.folder import CLAIMS
from loaderd.system.cache_files import DIGEST_BYTES, digest
from loaderd.system.descriptors import closing_fd


class JobFiles(NamedTuple):
    """The files that a job reads."""

    digest: bytes  # differs if the paths do
    paths: Callable[[], Iterable[str]]  # called only if the claim does not list them yet
    folders: frozenset[str] = frozenset()  # those paths that stand for all files below them


class Claim:
    """One process's hold on the claim of this name. It ends with `release`, with this object or with the process."""

    def __init__(self, folder: str, name: str) -> None:
        self._path = f"{folder}/{CLAIMS}/{name}"
        self._fd = -1
        self._release: Callable[[], object] = lambda: None

    @property
    def is_held(self) -> bool:
        """Whether this process has the lock, on a file that has not been deleted since."""
        return self._fd >= 0 and os.fstat(self._fd).st_nlink > 0

    def hold(self) -> None:
        """Take the shared lock, and make the file if there is none. Raises OSError."""
        self.release()
        with ExitStack() as on_failure:
            on_failure.callback(os.close, fd := os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            on_failure.pop_all()
        self._fd, self._release = fd, weakref.finalize(self, _unlock_and_close, fd, os.getpid())

    def lists(self, files: JobFiles) -> bool:
        return os.pread(self._fd, DIGEST_BYTES, 0) == files.digest

    def write(self, files: JobFiles) -> int:
        """List these files in the held claim, and return its size. The caller holds the ledger's lock."""
        tags = np.unique(
            np.fromiter((tag_of(key_of(path.rstrip("/"), files.folders)) for path in files.paths()), "<u8")
        )
        with open(self._fd, "r+b", closefd=False) as file:
            file.truncate(0)
            file.seek(DIGEST_BYTES)
            file.write(tags.data)
            file.seek(0)
            file.write(files.digest)  # last, so that the next process completes what a killed one began
        return DIGEST_BYTES + tags.nbytes

    def release(self) -> None:
        self._fd = -1
        self._release()


class HeldClaims:
    """The claims of all running jobs. Looking for them removes the others; the caller holds the ledger's lock."""

    def __init__(self, folder: str) -> None:
        self._paths, heads = list[Path](), list[bytes]()
        for path in sorted(Path(folder, CLAIMS).iterdir()):
            with closing_fd(fd := os.open(path, os.O_RDONLY)):
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    self._paths.append(path)
                    heads.append(os.pread(fd, DIGEST_BYTES, 0))
                else:
                    path.unlink()
        self.digest = digest(b"".join(heads))

    def tags(self) -> np.ndarray:
        """Return the sorted tags of every file that is claimed."""
        lists = (np.fromfile(path, "<u8")[DIGEST_BYTES // 8 :] for path in self._paths)
        return np.unique(np.concatenate([np.zeros(0, "<u8"), *lists]))


def _unlock_and_close(fd: int, holder: int) -> None:
    if os.getpid() == holder:  # forks share the lock: they must neither prolong it nor end it
        fcntl.flock(fd, fcntl.LOCK_UN)
    os.close(fd)
