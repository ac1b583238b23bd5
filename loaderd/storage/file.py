"""An open file of any store, and what identifies a file's content."""

import io
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from loaderd.errors import DataError

SMALL_FILE_BYTES = 4 * 2**20  # a library is likely to read all of a file up to this size
CHECKSUM_END_BYTES = 8 * 2**10  # formats keep their headers and directories at a file's two ends
STREAM_BUFFER_BYTES = 8 * 2**10  # Python 3.14 would read 128 KiB for each header that a parser seeks to
_FINE_CLOCK_TICK_NS = 20_000_000
_COARSE_CLOCK_TICK_NS = 2_000_000_000

# A `File.stamp`: a Stat and then a checksum. It is () for a file that the index has not opened.
Stamp = tuple[int, ...]
STAMP_LENGTH = 5

# The remedies for a file that is damaged, and for one that has changed.
FETCH_AGAIN = "Copy, download or write it again"
DECLARE_AGAIN = "Finish writing it, then declare the dataset again"


class Stat(NamedTuple):
    """What a store says of a file. It changes with the content, though not for every write through a memory map."""

    size: int
    mtime_ns: int
    ctime_ns: int
    serial: int  # the inode, or whatever else a store gives each new file

    def may_be(self, stamp: Stamp) -> bool:
        """Whether the stamp has this size and mtime, which only a write changes."""
        return self[:2] == stamp[:2]

    @property
    def is_settled(self) -> bool:
        """Whether the file is old enough that another write would change its ctime, however coarse the clock is."""
        tick = _FINE_CLOCK_TICK_NS if self.ctime_ns % 10**9 else _COARSE_CLOCK_TICK_NS
        return abs(time.time_ns() - self.ctime_ns) >= tick


class File(ABC):
    """An open file. It has no position, so threads and forked processes may share it. Whoever opens it closes it."""

    path: str
    stat: Stat  # when it was opened
    fd: int | None = None  # only a local file has one, for the C libraries that want it
    _vouched: tuple[Stat, Stamp] | None = None  # a Stat that has proved to mean the same content as this stamp

    @property
    def held_fd(self) -> int | None:
        """The descriptor that it takes to keep the file open, which for a member is its archive's."""
        return self.fd

    @property
    def is_local(self) -> bool:
        """Whether it is a file of this machine's file systems, and so may refer to others there."""
        return self.fd is not None

    @abstractmethod
    def readv(self, offset: int, buffers: Sequence[memoryview | bytearray]) -> int:
        """Fill the buffers in turn from `offset` on, and return the count. It may be short, and is 0 at the end."""

    @abstractmethod
    def current_stat(self) -> Stat:
        """Return the identity of what a read would get now."""

    def prefetch(self, offset: int, size: int) -> None:  # noqa: B027
        """Start bringing a range into the store's cache, if it has one. This must not wait."""

    def prefetch_block(self, offset: int, size: int) -> None:
        """Like `prefetch`, for a range that many batches will each read a part of."""
        self.prefetch(offset, size)

    def expect_random_reads(self) -> None:  # noqa: B027
        """Turn off the store's own read-ahead, if it has one."""

    def close(self) -> None:  # noqa: B027
        """Release whatever holds the file open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes, or as many as there are before the file's end."""
        self.read_into(offset, memoryview(data := bytearray(max(0, min(size, self.stat.size - offset)))))
        return bytes(data)

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`, or raise EOFError. Linux ends one read at 2 GiB, and network file systems sooner."""
        while len(out):
            if not (count := self.readv(offset, (out,))):
                raise ends_early(offset)
            out, offset = out[count:], offset + count

    def stream(self) -> io.BufferedReader:
        """Return a Python file object with a position of its own."""
        return open_stream(self.read_into, self.stat.size)

    def checksum(self) -> int:
        """Compute the CRC-32 of the file's two ends, which tells contents apart where a Stat does not."""
        tail = max(CHECKSUM_END_BYTES, self.stat.size - CHECKSUM_END_BYTES)
        head = zlib.crc32(self.read(0, CHECKSUM_END_BYTES))
        return zlib.crc32(self.read(tail, CHECKSUM_END_BYTES), head) if tail < self.stat.size else head

    def stamp(self) -> Stamp:
        """Return what `check_unchanged` later recognises this content by."""
        return (*self.stat, self.checksum())

    def check_unchanged(self, stamp: Stamp) -> None:
        """Raise DataError unless the file has this stamp. Call it after reading, to catch a rewrite during the read.

        A chmod changes the ctime alone, and some mounts change the serial alone. The checksum then decides.
        """
        if (now := self.current_stat()) == stamp[:-1] or (now, stamp) == self._vouched:
            return
        then, checksum = Stat(*stamp[:-1]), stamp[-1]
        is_same_file = now.ctime_ns == then.ctime_ns or now.serial == then.serial
        if now.may_be(stamp) and is_same_file and self.checksum() == checksum:
            self._vouched = now, stamp
            return
        shrunk = f"been truncated or rewritten, from {then.size:,} to {now.size:,} bytes,"
        cause = f"the file has {shrunk if now.size < then.size else 'changed'} since it was indexed"
        raise DataError(self.path, cause, DECLARE_AGAIN)


class MemoryFile(File):
    """A file whose whole content has already been read."""

    def __init__(self, path: str, stat: Stat, content: bytes | bytearray) -> None:
        self.path, self.stat, self._content = path, stat, memoryview(content)

    def readv(self, offset: int, buffers: Sequence[memoryview | bytearray]) -> int:
        count = 0
        for buffer in buffers:
            part = self._content[offset + count : offset + count + len(buffer)]
            buffer[: len(part)] = part
            count += len(part)
        return count

    def current_stat(self) -> Stat:
        return self.stat


def ends_early(size: int) -> EOFError:
    return EOFError(f"the file is truncated: it ends at byte {size:,}, before its data does")


def first_bytes(buffers: Sequence[memoryview | bytearray], count: int) -> list[memoryview]:
    """Cut buffers down to their first `count` bytes in all."""
    views = []
    for buffer in buffers:
        views.append(memoryview(buffer)[:count])
        count -= len(views[-1])
    return views


def open_stream(read_into: Callable[[int, memoryview], None], size: int) -> io.BufferedReader:
    """Make a seekable file object over `size` bytes that `read_into(offset, out)` supplies."""
    return io.BufferedReader(_Stream(read_into, size), STREAM_BUFFER_BYTES)


class _Stream(io.RawIOBase):
    def __init__(self, read_into: Callable[[int, memoryview], None], size: int) -> None:
        self._read_into, self._size, self._position = read_into, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        wanted = memoryview(buffer)[: max(self._size - self._position, 0)]
        self._read_into(self._position, wanted)
        self._position += len(wanted)
        return len(wanted)

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""  # by default it would take a read for each 8 KiB
