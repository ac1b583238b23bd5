"""An open member of an archive."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import cached_property

from loaderd.errors import DataError
from loaderd.storage.archives.decompression import check_readable, decompress
from loaderd.storage.archives.directory import Entry, Method
from loaderd.storage.file import File, MemoryFile, Stamp, Stat, first_bytes

# Open members keep their decompressed content. Of those that are not small, a process keeps this much, or else one.
RETAINED_BYTES, SMALL_MEMBER_BYTES = 256 * 2**20, 64 * 2**10

_retaining: dict[CompressedMember, None] = {}  # the oldest first


def open_member(path: str, entry: Entry, archive: File, stamp: Stamp, release: Callable[[], object]) -> Member:
    """Open a member of an archive that must have this stamp. `release` is called once `archive` is not needed."""
    if entry.method == Method.STORED:
        return Member(path, entry, archive, stamp, release)
    try:
        check_readable(path, entry)
    except BaseException:
        release()
        raise
    return CompressedMember(path, entry, archive, stamp, release)


def member_stat(entry: Entry, archive: Stat) -> Stat:
    """Give a member its archive's times, and a serial that changes with the archive's and with the member's place."""
    place = zlib.crc32(b"%d %d" % (entry.offset, archive.size))
    return Stat(entry.size, archive.mtime_ns, archive.ctime_ns, archive.serial ^ place << 31)


def changed_archive(path: str) -> DataError:
    cause = "its archive has changed since it was indexed"
    return DataError(path, cause, "Finish writing the archive, then declare the dataset again")


class Member(File):
    """A member that is stored as it is. Each read checks that the archive is still the one that was listed."""

    def __init__(self, path: str, entry: Entry, archive: File, stamp: Stamp, release: Callable[[], object]) -> None:
        self.path, self.entry, self.archive, self._stamp, self._release = path, entry, archive, stamp, release

    @cached_property
    def stat(self) -> Stat:  # type: ignore[override]
        return member_stat(self.entry, self.archive.stat)

    @property
    def held_fd(self) -> int | None:
        return self.archive.held_fd

    def readv(self, offset: int, buffers: Sequence[memoryview | bytearray]) -> int:
        within = first_bytes(buffers, max(0, self.entry.size - offset))
        count = self.archive.readv(self.entry.offset + min(offset, self.entry.size), within)
        self._check_archive()
        return count

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.entry.size - offset)
        data = self.archive.read(self.entry.offset + offset, size) if size > 0 else b""
        self._check_archive()
        return data

    def current_stat(self) -> Stat:
        return member_stat(self.entry, self.archive.current_stat())

    def prefetch(self, offset: int, size: int) -> None:
        self.archive.prefetch(self.entry.offset + offset, max(0, min(size, self.entry.size - offset)))

    def expect_random_reads(self) -> None:
        self.archive.expect_random_reads()

    def close(self) -> None:
        self._release()

    def _check_archive(self) -> None:
        try:
            self.archive.check_unchanged(self._stamp)
        except DataError:
            raise changed_archive(self.path) from None


class CompressedMember(Member):
    """A member that is decompressed whole, and compared with its checksum, when any of it is first read."""

    _content: MemoryFile | None = None

    def readv(self, offset: int, buffers: Sequence[memoryview | bytearray]) -> int:
        return self._decompressed().readv(offset, buffers)

    def read(self, offset: int, size: int) -> bytes:
        return self._decompressed().read(offset, size)

    def checksum(self) -> int:
        self._check_archive()
        return self.entry.crc

    def prefetch(self, offset: int, size: int) -> None:
        if self._content is None:
            self.archive.prefetch(self.entry.offset, self.entry.packed_size)

    def close(self) -> None:
        self._forget()
        super().close()

    def _decompressed(self) -> MemoryFile:
        if (content := self._content) is None:
            if self.entry.size > SMALL_MEMBER_BYTES:
                self._make_room()
            packed = self.archive.read(self.entry.offset, self.entry.packed_size)
            self._check_archive()
            content = self._content = MemoryFile(self.path, self.stat, decompress(self.path, self.entry, packed))
        return content

    def _make_room(self) -> None:
        room = RETAINED_BYTES - self.entry.size
        for other in reversed(list(_retaining)):
            if (room := room - other.entry.size) < 0:
                other._forget()
        _retaining[self] = None

    def _forget(self) -> None:
        self._content = None
        _retaining.pop(self, None)
