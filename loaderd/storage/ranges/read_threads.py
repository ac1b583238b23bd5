"""Read on a pool of threads, for storage on which every call waits."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from loaderd.storage.byte_runs import by_value
from loaderd.storage.file import SMALL_FILE_BYTES, File, MemoryFile, Stat
from loaderd.storage.open_files import concurrency
from loaderd.storage.ranges.file_list import FileList
from loaderd.storage.ranges.prefetch import Reads, Wait

AfterReading = Callable[[File, int, int, int], None]  # given the file, its number, the offset and the size
_Result = TypeVar("_Result")


class Snapshot(NamedTuple):
    """A file as a thread has fetched it."""

    stat: Stat
    file: MemoryFile | None  # None if it is large, or its content was not wanted
    is_settled: bool = True  # False if the file could have been written again without a change in `stat`


class ReadThreads:
    """A worker's threads, which start when they are first needed."""

    def __init__(self) -> None:
        self._count = concurrency()
        self._pool: ThreadPoolExecutor | None = None

    def start_reads(self, files: FileList, after: AfterReading | None, reads: Reads, memory: np.ndarray) -> Wait:
        """Start reading ranges into `memory`."""

        def read(number: int, ranges: list[tuple[int, int, int]]) -> None:
            with files.borrow(number) as file:
                for offset, place, size in ranges:
                    files.check_whole(file, size)
                    file.read_into(offset, memory.data[place : place + size])
                    if after:
                        after(file, number, offset, size)
                if stamp := files.key(number).stamp:
                    file.check_unchanged(stamp)

        ranges = list(zip(reads.offsets.tolist(), reads.places.tolist(), reads.needed.tolist(), strict=True))
        step = -(-len(ranges) // self._count)
        tasks = [
            self._submit(read, number, ranges[first : min(first + step, own.stop)])
            for number, own in by_value(reads.files)
            for first in range(own.start, own.stop, step)
        ]

        def wait() -> None:
            for task in reversed(tasks):  # one sleep instead of one for each
                task.result()

        return wait

    def start_snapshot(
        self, files: FileList, number: int, after: AfterReading, *, with_content: bool
    ) -> Future[Snapshot]:
        """Start fetching a whole small file, for a reader that would make several calls on it, one after another."""
        return self._submit(partial(_snapshot, after=after) if with_content else _stat_only, files, number)

    def drain(self) -> None:
        """Wait for the reads that are under way, and end the threads."""
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown()

    def _submit(self, function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        """Run a call on a thread. If none can be started, raise RuntimeError, and use half as many from then on."""
        self._pool = self._pool or ThreadPoolExecutor(self._count)
        try:
            return self._pool.submit(function, *arguments)
        except RuntimeError:
            self._count = max(1, self._count // 2)
            self.drain()
            raise


def _snapshot(files: FileList, number: int, after: AfterReading) -> Snapshot:
    with files.open(number) as file:
        if file.stat.size > SMALL_FILE_BYTES:
            return Snapshot(file.stat, None)
        is_settled = file.stat.is_settled
        file.read_into(0, memoryview(content := bytearray(file.stat.size)))
        after(file, number, 0, file.stat.size)
        whole = MemoryFile(file.path, file.stat, content)
        if file.current_stat() != file.stat:  # only then is a checksum worth its cost
            file.check_unchanged(whole.stamp())
        return Snapshot(file.stat, whole, is_settled)


def _stat_only(files: FileList, number: int) -> Snapshot:
    if (stat := files.store.stat(path := files.paths[number])) is None:
        raise FileNotFoundError(path)
    return Snapshot(stat, None)
