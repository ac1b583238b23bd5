"""Open a zip archive and find its members' bytes. `zipfile` parses the list of members, and this checks it."""

import stat
import struct
import zipfile
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from operator import attrgetter

from loaderd.errors import DataError
from loaderd.storage.archives.directory import Contents, Entry, Method
from loaderd.storage.archives.headers import HeaderReader
from loaderd.storage.archives.names import encoded
from loaderd.storage.file import File

MAGIC = b"PK\x03\x04"
HEADERS_AT_ONCE = 1024
ENCRYPTED, _UTF8_NAME = 1, 0x800  # flags of a member
_UNIX = 3  # the system whose members have a file mode
_LINK_BYTES = 4096  # the longest target
# The signature, the flags, and the lengths of the name and the extra field. The last is not the central directory's.
_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")
# The records that end an archive, before its comment. The first two are there for zip64, and hold its count of
# members, a signature and the offset of the first. The last holds a signature and a count that stops at _MANY.
_ZIP64_END, _END = struct.Struct("<32xQ16x4s4xQ4x"), struct.Struct("<4s6xH10x")
_ZIP64_SIGNATURE, _END_SIGNATURE, _MANY = b"PK\x06\x07", b"PK\x05\x06", 0xFFFF


class Zip:
    """A file that is open as a zip archive. Raises ValueError if it is none, or a damaged one."""

    def __init__(self, file: File) -> None:
        self._file, begins_with_member = file, file.read(0, len(MAGIC)) == MAGIC
        try:
            self.zipfile = zipfile.ZipFile(file.stream())
        except zipfile.BadZipFile as error:
            if isinstance(failure := error.__context__, OSError) and failure.errno:  # zipfile takes it for damage
                raise failure from None
            if self._repeats_a_zip64_archive():
                raise self._several() from None
            if begins_with_member:
                cause = "the list of members at its end is truncated or damaged, or more data follows it"
                raise ValueError(cause) from None
            raise ValueError("it does not begin like one") from None
        self.members = self.zipfile.infolist()
        self.has_prefix = bool(self.members) and all(member.header_offset for member in self.members)
        if begins_with_member and (self.has_prefix or not self.members):  # zipfile would read only the last archive
            raise self._several()
        self.has_suffix = not self._check_end()

    def data_offset(self, member: zipfile.ZipInfo, read: Callable[[int, int], bytes]) -> int:
        """Find where a member's data begins, from its own header. Raises ValueError if that is not this member's."""
        start, size = member.header_offset, _LOCAL_HEADER.size + len(member.orig_filename.encode())
        header = read(start, size) if 0 <= start < self._file.stat.size else b""
        if len(header) < _LOCAL_HEADER.size or not header.startswith(MAGIC):
            raise ValueError(f"its member {member.filename} is not where the list of members says")
        _, flags, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(header)
        recorded = header[_LOCAL_HEADER.size :][:name_bytes]
        name = recorded.decode("utf8" if flags & _UTF8_NAME or recorded.isascii() else "cp437", "replace")
        if name != member.orig_filename or len(recorded) < name_bytes:
            raise ValueError(f"its list of members has {member.orig_filename!r} where the member itself says {name!r}")
        return int(start + _LOCAL_HEADER.size + name_bytes + extra_bytes)

    def _check_end(self) -> bool:
        """Raise if members are lost from the list, which zipfile passes over. Returns whether the file ends with it."""
        end = self._file.stat.size - len(self.zipfile.comment) - _END.size
        signature, count = _END.unpack(self._file.read(end, _END.size))
        if count == _MANY:
            count, _ = self._zip64_end(end) or (0, 0)
        if signature == _END_SIGNATURE and len(self.members) < count:
            raise ValueError(f"its list of members shows only {len(self.members):,} of {count:,}")
        return bool(signature == _END_SIGNATURE)

    def _repeats_a_zip64_archive(self) -> bool:
        """Whether the last archive's offsets fit an earlier one of its size. A recent zipfile takes that for damage."""
        if not (found := self._zip64_end(self._file.stat.size - _END.size)):
            return False
        after_first = found[1] + _ZIP64_END.size + _END.size
        return after_first < self._file.stat.size and self._file.read(after_first, len(MAGIC)) == MAGIC

    def _zip64_end(self, end: int) -> tuple[int, int] | None:
        """Return the count and the offset in the zip64 records that precede the last record, if they are there."""
        if end < _ZIP64_END.size:
            return None
        count, signature, offset = _ZIP64_END.unpack(self._file.read(end - _ZIP64_END.size, _ZIP64_END.size))
        return (count, offset) if signature == _ZIP64_SIGNATURE else None

    def _several(self) -> DataError:
        cause = "it holds several archives, one after another"
        return DataError(self._file.path, cause, "Save each to a file of its own. If it is one, it is truncated")


def list_zip(file: File) -> Contents:
    """Locate every member. The list has no checksum, so each is compared with its own header and its neighbour."""
    try:
        archive = Zip(file)
    except (NotImplementedError, OverflowError, struct.error) as error:
        raise ValueError(str(error)) from None
    reader, contents = HeaderReader(file), Contents()
    (last := zipfile.ZipInfo()).header_offset = file.stat.size
    members = sorted(archive.members, key=attrgetter("header_offset"))
    for number, (member, following) in enumerate(pairwise([*members, last])):
        if not number % HEADERS_AT_ONCE:
            reader.prefetch(coming.header_offset for coming in members[number : number + HEADERS_AT_ONCE + 1])
        offset, size, packed_size = archive.data_offset(member, reader.read), member.file_size, member.compress_size
        method = Method.ENCRYPTED if member.flag_bits & ENCRYPTED else member.compress_type
        is_consistent = size == packed_size if method == Method.STORED else size < 2**63
        if not is_consistent or offset + packed_size > min(following.header_offset, file.stat.size):
            raise ValueError(f"its member {member.filename} does not have the size that the list of members says")
        is_link = member.create_system == _UNIX and member.external_attr >> 28 == stat.S_IFLNK >> 12
        if (name := _name(member)).endswith(b"/"):
            contents.add_folder(name)
        elif not is_link:
            contents.add(name, Entry(offset, size, packed_size, member.CRC, method))
        elif method == Method.STORED and size <= _LINK_BYTES:
            contents.add_symbolic_link(name, reader.read(offset, size))
        else:
            contents.add(name, Entry.empty(Method.IRREGULAR))
    return contents


def _name(member: zipfile.ZipInfo) -> bytes:
    """Undo two habits of common writers: Windows' backslashes, and macOS's UTF-8 without the flag that says so."""
    name = member.filename
    if not (name.isascii() or member.flag_bits & _UTF8_NAME):
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return encoded(name.replace("\\", "/"))
