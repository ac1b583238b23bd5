"""Keep recently used files open, within the descriptors that the process can spare."""

import resource
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import NamedTuple

from loaderd.storage.file import File, Stamp
from loaderd.system.shortage import descriptor_load

OPEN_FILES_LIMIT = 1024
KEPT_LOAD = 0.5  # the share of the process's descriptors up to which files stay open, whoever holds the others
CONCURRENCY_LIMIT = 64  # with 5 ms for each call, this many at once keep a worker's core busy

Opener = Callable[[str], File]


class FileKey(NamedTuple):
    """A file as the index knows it, and the way to open it."""

    path: str
    stamp: Stamp
    opener: Opener

    def open(self) -> File:
        file = self.opener(self.path)
        if self.stamp:
            file.expect_random_reads()
        return file


class OpenFiles:
    """A least-recently-used cache of open files. Other threads than its owner may only call `borrow`."""

    def __init__(self) -> None:
        self._limit = OPEN_FILES_LIMIT
        self._files: OrderedDict[FileKey, File] = OrderedDict()
        self._borrowed: list[FileKey] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._files)

    def get(self, key: FileKey) -> File:
        """Return the open file, which stays open until the next call."""
        if (file := self._files.get(key)) is not None:
            with self._lock:
                self._files.move_to_end(key)
            return file
        with self._lock:
            idle = (other for other in self._files if other not in self._borrowed)
            for oldest in list(islice(idle, max(0, len(self._files) + 1 - self._limit))):
                self._files.pop(oldest).close()
        file = key.open()
        with self._lock:
            if (kept := self._files.setdefault(key, file)) is not file:  # a thread has opened it meanwhile
                file.close()
            elif is_crowded(file, KEPT_LOAD):
                self._limit = max(1, len(self._files) - 1)
        return kept

    @contextmanager
    def borrow(self, key: FileKey) -> Iterator[File]:
        """Hold a file open for a block. It closes no other file, so a new one is kept only if there is room."""
        with ExitStack() as on_exit:
            with self._lock:
                self._borrowed.append(key)
            on_exit.callback(self._give_back, key)
            # An unscanned file is never shared: nothing would notice if it were replaced while it is kept.
            if not key.stamp or (file := self._files.get(key)) is None:
                file = key.open()
                if not (key.stamp and self._keep(key, file)):
                    on_exit.enter_context(file)
            yield file

    def take(self, key: FileKey) -> File:
        """Hand over an unscanned file, which is read once an epoch. The caller closes it."""
        if key not in self._files:
            return key.open()
        with self._lock:
            return self._files.pop(key)

    def discard(self, keys: Iterable[FileKey]) -> None:
        """Close those of these unscanned files that are open."""
        for key in keys if self._files else ():
            if key in self._files:
                self.take(key).close()

    def close(self) -> None:
        """Close every file. No thread may still have one borrowed."""
        while self._files:
            self._files.popitem()[1].close()
        self._limit = OPEN_FILES_LIMIT

    def _keep(self, key: FileKey, file: File) -> bool:
        with self._lock:
            has_room = len(self._files) < self._limit and not is_crowded(file, KEPT_LOAD)
            return has_room and self._files.setdefault(key, file) is file

    def _give_back(self, key: FileKey) -> None:
        with self._lock:
            self._borrowed.remove(key)


def is_crowded(new_file: File, load: float) -> bool:
    """Whether at least this share of the process's descriptors is in use, to judge by a file that was just opened."""
    return (fd := new_file.held_fd) is not None and descriptor_load(fd) >= load


def concurrency() -> int:
    """How many files a worker may have calls under way on."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(2, min(CONCURRENCY_LIMIT, allowed // 8))
