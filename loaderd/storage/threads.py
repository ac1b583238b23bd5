"""Two ways to have many reads under way at once: the kernel's queue for a local disk, threads for slow storage."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from loaderd.arrays.extents import read_exactly
from loaderd.read.residency import Evictor
from loaderd.storage.byte_runs import by_value
from loaderd.storage.local.aio import ReadQueue, Submission
from loaderd.storage.local.store import open_file
from loaderd.storage.open_files import HIGH_LOAD, SMALL_FILE_BYTES, Copy, Stamp, check_unchanged, descriptor_share
from loaderd.system.descriptors import closing_fd
from loaderd.system.shortage import descriptor_load

THREADS_LIMIT = 64  # with 5 ms for each call, this many keep a worker's core busy
Identify = Callable[[int], tuple[str, Stamp]]  # from a file's number
Wait = Callable[[], None]  # returns once the reads are done, or raises why they failed
_Result = TypeVar("_Result")


class Reads(NamedTuple):
    """Byte ranges, sorted by file, and their places in a buffer."""

    files: np.ndarray
    offsets: np.ndarray
    places: np.ndarray
    sizes: np.ndarray
    needed: np.ndarray  # of each size; the rest is for alignment, and may lie past the file's end

    def part(self, chosen: slice) -> Reads:
        return Reads(*(array[chosen] for array in self))


class Engines:
    """One for each worker. Threads and the kernel's queue are set up when they are first needed."""

    def __init__(self) -> None:
        self._share = max(2, descriptor_share() // 4)
        self._threads = min(THREADS_LIMIT, self._share)
        self._kept: dict[tuple[str, Stamp, bool], int] = {}  # never evicted, so that threads can share them
        self._lock = threading.Lock()

    def start_direct(self, identify: Identify, evictor: Evictor, reads: Reads, memory: np.ndarray) -> Wait:
        """Past the page cache. Offsets, places and sizes must be aligned."""
        submission, files = Submission(memory), list(by_value(reads.files))
        for first in range(0, len(files), self._threads):
            some = files[first : first + self._threads]
            part = reads.part(slice(some[0][1].start, some[-1][1].stop))
            with ExitStack() as stack:
                fds = {file: stack.enter_context(self._opened(*identify(file), direct=True)) for file, _ in some}
                each = np.repeat([*fds.values()], [own.stop - own.start for _, own in some])
                self._queue.submit(submission, each, *part[1:])
                evictor.after_bypassing(fds, part.files, part.offsets)

        def wait() -> None:
            self._queue.wait(submission)
            for path, stamp in (identify(file) for file, _ in files):
                if stamp:
                    with self._opened(path, stamp, direct=True) as fd:
                        check_unchanged(fd, path, stamp)

        return wait

    def start_threaded(self, identify: Identify, evictor: Evictor | None, reads: Reads, memory: np.ndarray) -> Wait:
        """Through the page cache. Without an evictor, everything stays there."""

        def read(file: int, path: str, stamp: Stamp, ranges: list[tuple[int, int, int]]) -> None:
            with self._opened(path, stamp, direct=False) as fd:
                for offset, place, size in ranges:
                    read_exactly(fd, memory.data[place : place + size], offset)
                    if evictor:
                        evictor.after_reading(fd, file, offset, size)
                if stamp:
                    check_unchanged(fd, path, stamp)

        ranges = list(zip(reads.offsets.tolist(), reads.places.tolist(), reads.needed.tolist(), strict=True))
        step = -(-len(ranges) // self._threads)
        tasks = [
            self._submit(read, file, *identify(file), ranges[first : min(first + step, own.stop)])
            for file, own in by_value(reads.files)
            for first in range(own.start, own.stop, step)
        ]

        def wait() -> None:
            for task in reversed(tasks):  # one sleep instead of one for each
                task.result()

        return wait

    def start_copy(self, path: str, *, with_content: bool) -> Future[Copy]:
        """For a reader that would make several calls on a small file, one after the other."""
        return self._submit(_copy if with_content else lambda path: Copy(os.stat(path), None), path)

    def close(self) -> None:
        """Reads that are under way end first. Everything is set up again when it is next needed."""
        if pool := vars(self).pop("_pool", None):
            pool.shutdown()
        if "_queue" in vars(self):
            self._queue.drain()
        while self._kept:
            os.close(self._kept.popitem()[1])

    @cached_property
    def _queue(self) -> ReadQueue:
        return ReadQueue()

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._threads)

    def _submit(self, function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        """Raises RuntimeError if no further thread can be started, and then makes do with half as many."""
        try:
            return self._pool.submit(function, *arguments)
        except RuntimeError:
            self._threads = max(1, self._threads // 2)
            vars(self).pop("_pool").shutdown()
            raise

    @contextmanager
    def _opened(self, path: str, stamp: Stamp, *, direct: bool) -> Iterator[int]:
        if (fd := self._kept.get(key := (path, stamp, direct))) is not None:
            yield fd
            return
        fd, is_kept = open_file(path, direct=direct)[0], False
        try:
            if stamp:
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
            if stamp and descriptor_load(fd) < HIGH_LOAD:
                with self._lock:
                    is_kept = len(self._kept) < self._share and self._kept.setdefault(key, fd) == fd
            yield fd
        finally:
            if not is_kept:
                os.close(fd)


def _copy(path: str) -> Copy:
    fd, status = open_file(path)
    with closing_fd(fd):
        if status.st_size > SMALL_FILE_BYTES:
            return Copy(status, None)
        read_exactly(fd, memoryview(content := bytearray(status.st_size)), 0)
        check_unchanged(fd, path, (status.st_size, status.st_mtime_ns))
        return Copy(status, content)
