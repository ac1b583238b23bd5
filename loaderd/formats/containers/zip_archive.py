"""The members of a zip archive as blobs. One that is stored uncompressed is a plain range of the file."""

import zipfile
from collections import Counter

from loaderd.formats.containers.blobs import Blob
from loaderd.formats.source import Source
from loaderd.storage.archives.zip import ENCRYPTED, Zip


class Archive:
    """A source's file, opened as a zip archive."""

    def __init__(self, source: Source) -> None:
        self._source, self._file, self._zip = source, Blob.of_file(source), Zip(source.file)
        self.names = [member.filename for member in self._zip.members]
        self._counts = Counter(self.names)
        self._are_names_checked = False
        if self._zip.has_prefix or self._zip.has_suffix:
            surprise = f"other data {'precedes' if self._zip.has_prefix else 'follows'} its zip archive, and is ignored"
            source.warn("surplus", surprise, "Save each value to a file of its own")

    def member(self, name: str) -> Blob:
        """Return a member as a blob. A deflated one is inflated, and its checksum verified, only when it is read."""
        entry = self._zip.zipfile.getinfo(name)
        if (count := self._counts[name]) > 1:
            surprise = f"it has {count} members named {name}, as after appending to it, and only the last is read"
            self._source.warn("repeated member", surprise, "Save it again, with a name of its own for each")
        # zipfile puts no bound on what the other methods expand to.
        if entry.flag_bits & ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self._source.error(
                f"its member {name} is encrypted, or compressed with another method than deflate",
                "Unpack it, and save it again with the library that made it",
            )
        packed = self._file.part(self._zip.data_offset(entry, self._source.file.read), entry.compress_size)
        if entry.compress_type == zipfile.ZIP_STORED:
            return packed.part(0, entry.file_size)
        return Blob.decoding(self._source, entry.file_size, lambda: self.head(name, entry.file_size))

    def head(self, name: str, size: int) -> bytes:
        """Read up to `size` of a member's first bytes, without inflating the rest."""
        with self._zip.zipfile.open(name) as member:
            return member.read(size)

    def check_names(self) -> None:
        """Raise unless `names` agrees with the members' own headers. It has no checksum, so damage could hide one."""
        for entry in () if self._are_names_checked else self._zip.members:
            self._zip.data_offset(entry, self._source.file.read)
        self._are_names_checked = True
