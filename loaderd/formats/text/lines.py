"""Find the lines of a UTF-8 file, a block at a time and with no Python object for a line."""

import codecs
from collections.abc import Iterator

import numpy as np

from loaderd.formats.diagnosis import POINTERS
from loaderd.formats.records import SAVE_AS_UTF8, BadValue, RecordForm, Records
from loaderd.formats.source import Source
from loaderd.storage.file import FETCH_AGAIN

BLOCK_BYTES = 2**20
HEAD_BYTES = 2**12
_HOLE = bytes(512)  # a sector that was never written. A stray zero is no fault, since scraped text has some
_WIDE_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
_LF, _CR, _SPACE = b"\n\r "


class LinesSource(Source):
    """A file of lines. They end in LF or CRLF, or in CR if the file has no LF. A BOM belongs to none of them."""

    def open(self) -> None:
        check_is_text(head := self.file.read(0, HEAD_BYTES))
        self._start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0

    def lines(self, form: RecordForm, *, with_blanks: bool) -> Records:
        """Find each line, without its end. The plan has each block's offset and the number of lines before it."""
        marks = [(self._start, 0)]
        starts, sizes = [np.zeros(0, np.int64)], [np.zeros(0, np.int8)]
        for offset, block, line_end in self._blocks():
            check_has_no_hole(block, offset)
            content = np.frombuffer(block, np.uint8)
            ends = np.flatnonzero(content == line_end)
            if block[-1] != line_end:
                ends = np.append(ends, len(block))
            begins = np.concatenate([[0], ends[:-1] + 1])
            ends -= (ends > begins) & (content[ends - 1] == _CR)
            kept = slice(None) if with_blanks else _are_filled(block, begins, ends)
            starts.append(offset + begins[kept])
            sizes.append((ends - begins)[kept].astype(np.min_scalar_type(-len(block) - 1)))
            marks.append((offset + len(block), marks[-1][1] + len(ends)))
        self.plan = np.array(marks).T.copy()
        return Records(np.concatenate(starts), np.concatenate(sizes), form, plan=self.plan)

    def name_record(self, number: int, start: int) -> str:
        offsets, lines_before = self.plan
        at = offsets.searchsorted(start, "right") - 1
        before = self.file.read(offsets.item(at), start - offsets.item(at))
        return f"line {lines_before[at] + (before.count(_LF) or before.count(_CR)) + 1:,}"

    def _blocks(self) -> Iterator[tuple[int, bytes, int]]:
        """Yield blocks of whole lines, each after its offset and before the byte that ends its lines."""
        offset, size, end = self._start, BLOCK_BYTES, self.file.stat.size
        while offset < end:
            if len(block := self.file.read(offset, size)) < min(size, end - offset):
                raise EOFError("the file was truncated while it was being read")
            is_last = offset + size >= end
            if length := len(block) if is_last else block.rfind(b"\n") + 1:
                is_old_mac = offset == self._start and b"\n" not in block
                yield offset, block[:length], _CR if is_old_mac else _LF
                offset, size = offset + length, BLOCK_BYTES
            else:
                size *= 2
                self.check_decoded_size(min(size, end - offset))


def check_is_text(head: bytes) -> None:
    """Raise ValueError for what would pass as UTF-8, or fail obscurely, although it is something else."""
    if head.startswith(_WIDE_MARKS):
        raise BadValue("it is UTF-16 or UTF-32 text, not UTF-8", SAVE_AS_UTF8)
    if b"\0" in head or head.startswith(POINTERS):
        raise ValueError("it holds no text")  # the diagnosis says what it is


def check_has_no_hole(content: bytes, offset: int = 0) -> None:
    """Raise BadValue if zeros stand for lost lines, as in an unfinished download that has reserved its space."""
    if b"\0" in content and (at := content.find(_HOLE)) >= 0:
        cause = f"it has a run of zeros at byte {offset + at:,}, where text should be"
        raise BadValue(cause, FETCH_AGAIN)


def _are_filled(block: bytes, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return a mask of the lines that hold more than white space. Nearly always, one of their two ends shows it."""
    content, is_filled = np.frombuffer(block, np.uint8), ends > begins
    for at in np.flatnonzero(is_filled & (np.maximum(content[begins], content[ends - 1]) <= _SPACE)).tolist():
        is_filled[at] = not block[begins[at] : ends[at]].isspace()
    return is_filled
