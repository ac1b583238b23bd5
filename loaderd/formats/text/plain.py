"""Plain text, whole or by its lines."""

import codecs
from collections.abc import Callable, Mapping
from typing import Any

from loaderd.arrays.layout import Layout, Region
from loaderd.formats.records import RecordForm, decoded_text
from loaderd.formats.source import Stored
from loaderd.formats.text.lines import HEAD_BYTES, LinesSource, check_has_no_hole, check_is_text
from loaderd.protocol.declaration import Key


class TextSource(LinesSource):
    """A UTF-8 file: one string, whose rows are its lines."""

    scanned, key_depth, whole_form = False, 0, RecordForm("parsed")

    def locate(self, key: Key) -> Stored:
        return Stored(Layout(None))

    def locate_rows(self, key: Key) -> Stored:
        return self.listed(self.lines(RecordForm("text"), with_blanks=True))

    def read(self, key: Key, region: Region) -> str:
        return _whole_text(self.content())

    @classmethod
    def record_parser(cls, options: Mapping[str, Any]) -> Callable[[bytes], str]:
        return _whole_text


def _whole_text(content: bytes) -> str:
    """Decode a file, with LF for its line ends and without the last one."""
    check_is_text(content[:HEAD_BYTES])
    check_has_no_hole(content)
    text = decoded_text(content.removeprefix(codecs.BOM_UTF8))
    return text.replace("\r\n" if "\n" in text else "\r", "\n").removesuffix("\n")
