"""A bounded set of open data files, each checked against the state in which the index saw it."""

from __future__ import annotations

import os
import resource
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from loaderd.errors import DataError
from loaderd.formats.registry import open_source, source_type
from loaderd.formats.source import Source
from loaderd.index.scan.scanner import stamp_of
from loaderd.protocol.declaration import FileField
from loaderd.storage.local.store import Opened, open_file
from loaderd.system import memfd
from loaderd.system.descriptors import closing_fd
from loaderd.system.limits import available_memory
from loaderd.system.shortage import descriptor_load

DESCRIPTOR_LIMIT = 1024
SOURCE_LIMIT = 16  # a library's open file can hold megabytes of caches
# Shares of the process's descriptors. Plain files stay open up to the first, and nothing does beyond the second.
CACHE_LOAD, HIGH_LOAD = 0.5, 0.75
# Whole decoded files are kept for their other rows, up to a fraction of the available memory and within these bounds.
RETAINED_SHARE, LEAST_RETAINED_BYTES, RETAINED_BYTES = 8, 16 * 2**20, 512 * 2**20
# The kernel silently shortens a longer request to the device's read-ahead size, which can be as small as this.
ADVICE_BYTES = 128 * 2**10
SMALL_FILE_BYTES = 4 * 2**20  # a library is likely to read all of a file up to this size

Stamp = tuple[int, ...]  # (size, mtime), or () for a file that was never scanned


class Copy(NamedTuple):
    """What a thread has found out about a file."""

    status: os.stat_result
    content: bytearray | None

    def open(self) -> Opened | None:
        """The content as a file with the original's stamp, which the caller closes."""
        if self.content is None:
            return None
        with suppress(OSError), open(memfd.create("loaderd-copy"), "wb") as file:
            file.write(self.content)
            file.flush()
            os.utime(file.fileno(), ns=(self.status.st_atime_ns, self.status.st_mtime_ns))
            return os.dup(file.fileno()), self.status
        return None  # the machine has no room for a copy, and the file itself will do


class OpenFiles:
    """Keeps recent files open, but only while the process has descriptors to spare, whoever holds the others."""

    def __init__(self) -> None:
        self._descriptor_limit, self._source_limit = DESCRIPTOR_LIMIT, SOURCE_LIMIT
        self._descriptors: OrderedDict[tuple[str, Stamp], int] = OrderedDict()
        self._sources: OrderedDict[tuple[str, Stamp, str, str], Source] = OrderedDict()

    def descriptor(self, path: str, stamp: Stamp) -> int:
        """Valid until the next call."""
        if (fd := self._descriptors.get((path, stamp))) is not None:
            self._descriptors.move_to_end((path, stamp))
            return fd
        while len(self._descriptors) >= self._descriptor_limit:
            os.close(self._descriptors.popitem(last=False)[1])
        fd = self._descriptors[path, stamp] = open_file(path)[0]
        if descriptor_load(fd) >= CACHE_LOAD:
            self._descriptor_limit = max(1, len(self._descriptors) - 1)
        if stamp:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # else the kernel reads far around each row
        return fd

    def open_ahead(self, path: str) -> int:
        """An unscanned file, kept for `take`."""
        return self.descriptor(path, ())

    def close_leftovers(self, paths: Iterable[str]) -> None:
        """What an earlier batch opened ahead and never took may have been replaced since."""
        for path in paths if self._descriptors else ():
            if (fd := self._descriptors.pop((path, ()), None)) is not None:
                os.close(fd)

    def take(self, path: str) -> int:
        """A descriptor of an unscanned file, which the caller closes: such a file is read once an epoch."""
        fd = self._descriptors.pop((path, ()), None)
        return open_file(path)[0] if fd is None else fd

    def source(self, spec: FileField, path: str, stamp: Stamp, copy: Copy | None = None) -> Source:
        """Valid until the next call."""
        key = path, stamp, spec.format, repr(spec.options)
        if key not in self._sources:
            while len(self._sources) >= self._source_limit or self._retains_too_much():
                self._sources.popitem(last=False)[1].close()
            opened = copy.open() if copy and not source_type(spec.format).opens_path else None
            self._sources[key] = open_source(spec.format, path, spec.options, opened)
            if descriptor_load(self._sources[key].fd) >= HIGH_LOAD:
                self._source_limit = max(1, len(self._sources) - 1)
        self._sources.move_to_end(key)
        return self._sources[key]

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        while self._sources:
            self._sources.popitem()[1].close()
        self._descriptor_limit, self._source_limit = DESCRIPTOR_LIMIT, SOURCE_LIMIT

    def _retains_too_much(self) -> bool:
        """Each worker takes a share of what the others have left, so together they never take it all."""
        retained = sum(source.retained_bytes for source in self._sources.values())
        return retained > LEAST_RETAINED_BYTES and retained > min(RETAINED_BYTES, available_memory() // RETAINED_SHARE)


def descriptor_share() -> int:
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(4, min(DESCRIPTOR_LIMIT, allowed // 2))


def check_unchanged(fd: int, path: str, stamp: Stamp) -> None:
    """Call after reading, so that a rewrite during the read is caught as well."""
    status = os.fstat(fd)
    if tuple(stamp_of(status)) != stamp:
        how = (
            f"been truncated or rewritten, from {stamp[0]:,} to {status.st_size:,} bytes,"
            if status.st_size < stamp[0]
            else "changed"
        )
        raise DataError(
            path, f"the file has {how} since it was indexed", "Finish writing it, then declare the dataset again"
        )


def ask_ahead(fd: int, offset: int, size: int) -> None:
    """Have the kernel start reading a range into the page cache."""
    if 0 < size <= ADVICE_BYTES:
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_WILLNEED)
        return
    for start in range(offset, offset + size, ADVICE_BYTES):
        os.posix_fadvise(fd, start, min(ADVICE_BYTES, offset + size - start), os.POSIX_FADV_WILLNEED)


def forget(fd: int, offset: int, size: int) -> None:
    """Drop a range from the page cache. Pages that it shares with its neighbours stay."""
    if size:
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)


def ask_ahead_if_small(path: str) -> None:
    fd, status = open_file(path)
    with closing_fd(fd):
        if status.st_size <= SMALL_FILE_BYTES:
            ask_ahead(fd, 0, status.st_size)
