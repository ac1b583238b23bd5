"""The members of a zip archive as blobs. One that is stored uncompressed is a plain range of the file."""

import struct
import zipfile
from collections import Counter

from loaderd.formats.containers.blobs import Blob
from loaderd.formats.source import Source

MAGIC = b"PK\x03\x04"
# The signature, the flags, and the lengths of the name and the extra field. The last is not the central directory's.
_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")
_ENCRYPTED, _UTF8_NAME = 1, 0x800
# The three records that end a zip64 archive. The middle one holds a signature, and the offset of the first.
_ZIP64_END = struct.Struct("<56x4s4xQ4x22x")
_ZIP64_LOCATOR = b"PK\x06\x07"
_END, _END_BYTES = b"PK\x05\x06", 22  # the last record, which only the archive's comment follows
_END_COUNT, _MANY = struct.Struct("<4s6xH"), 0xFFFF  # its signature and its count of members, which stops at _MANY
_SEVERAL = "it holds several archives, one after another", "Save each to a file of its own"


class Archive:
    """A source's file, opened as a zip archive."""

    def __init__(self, source: Source) -> None:
        self._source, self._file = source, Blob.of_file(source)
        try:
            self._zip = zipfile.ZipFile(self._file.stream())
        except zipfile.BadZipFile as error:
            if isinstance(failure := error.__context__, OSError) and failure.errno:  # zipfile takes it for damage
                raise failure from None
            if self._repeats_a_zip64_archive():
                raise source.error(*_SEVERAL) from None
            if self._file.head(len(MAGIC)) == MAGIC:
                raise ValueError(
                    "the list of members at its end is truncated or damaged, or more data follows it"
                ) from None
            raise ValueError("it does not begin like one") from None
        self.names = self._zip.namelist()
        # zipfile would read the last archive, and take the others for a prefix.
        if self._file.head(len(MAGIC)) == MAGIC and all(entry.header_offset for entry in self._zip.infolist()):
            raise source.error(*_SEVERAL)
        self._counts = Counter(self.names)
        self._are_names_checked = False
        self._check_end()

    def member(self, name: str) -> Blob:
        """Return a member as a blob. A deflated one is inflated, and its checksum verified, only when it is read."""
        entry = self._zip.getinfo(name)
        if (count := self._counts[name]) > 1:
            surprise = f"it has {count} members named {name}, as after appending to it, and only the last is read"
            self._source.warn("repeated member", surprise, "Save it again, with a name of its own for each")
        # zipfile puts no bound on what the other methods expand to.
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self._source.error(
                f"its member {name} is encrypted, or compressed with another method than deflate",
                "Unpack it, and save it again with the library that made it",
            )
        packed = self._file.part(self._data_offset(entry), entry.compress_size)
        if entry.compress_type == zipfile.ZIP_STORED:
            return packed.part(0, entry.file_size)
        return Blob.decoding(self._source, entry.file_size, lambda: self.head(name, entry.file_size))

    def head(self, name: str, size: int) -> bytes:
        """Read up to `size` of a member's first bytes, without inflating the rest."""
        with self._zip.open(name) as member:
            return member.read(size)

    def check_names(self) -> None:
        """Raise unless `names` agrees with the members' own headers. It has no checksum, so damage could hide one."""
        for entry in () if self._are_names_checked else self._zip.infolist():
            self._data_offset(entry)
        self._are_names_checked = True

    def _data_offset(self, entry: zipfile.ZipInfo) -> int:
        """Find where a member's data begins, from its own header. Raises if that is not this member's."""
        start = entry.header_offset
        rest = self._file.part(start, max(self._file.size - start, 0))
        header = rest.head(_LOCAL_HEADER.size + len(entry.orig_filename.encode()))
        if len(header) < _LOCAL_HEADER.size or not header.startswith(MAGIC):
            raise ValueError(f"its member {entry.filename} is not where the list of members says")
        _, flags, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(header)
        name = header[_LOCAL_HEADER.size :][:name_bytes].decode("utf8" if flags & _UTF8_NAME else "cp437", "replace")
        if name != entry.orig_filename or _LOCAL_HEADER.size + name_bytes > len(header):
            raise ValueError(f"its list of members has {entry.orig_filename!r} where the member itself says {name!r}")
        return int(start + _LOCAL_HEADER.size + name_bytes + extra_bytes)

    def _check_end(self) -> None:
        """Raise if members are lost from the list, and warn of data round the archive. zipfile passes over both."""
        end = self._file.size - len(self._zip.comment) - _END_BYTES
        signature, count = _END_COUNT.unpack(self._file.part(end, _END_COUNT.size).load())
        if signature == _END and len(self.names) < count < _MANY:
            raise ValueError(f"its list of members shows only {len(self.names):,} of {count:,}")
        has_prefix = self.names and all(entry.header_offset for entry in self._zip.infolist())
        if has_prefix or signature != _END:
            surprise = f"other data {'precedes' if has_prefix else 'follows'} its zip archive, and is ignored"
            self._source.warn("surplus", surprise, "Save each value to a file of its own")

    def _repeats_a_zip64_archive(self) -> bool:
        """Whether the last archive's offsets fit an earlier one of its size. A recent zipfile takes that for damage."""
        if (last := self._file.size - _ZIP64_END.size) < 0:
            return False
        signature, first = _ZIP64_END.unpack(self._file.part(last, _ZIP64_END.size).load())
        if signature != _ZIP64_LOCATOR or first + len(MAGIC) > last:
            return False
        return self._file.part(first + _ZIP64_END.size, len(MAGIC)).load() == MAGIC
