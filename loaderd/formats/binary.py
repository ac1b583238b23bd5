"""Any file, as its bytes."""

from loaderd.arrays.layout import Layout, Region
from loaderd.formats.records import RecordForm
from loaderd.formats.source import Source, Stored
from loaderd.protocol.declaration import Key


class BinarySource(Source):
    """A file whose content is not looked at."""

    scanned, key_depth, whole_form = False, 0, RecordForm("bytes")

    def open(self) -> None:
        pass

    def locate(self, key: Key) -> Stored:
        return Stored(Layout(None))

    def read(self, key: Key, region: Region) -> bytes:
        return self.content()
