"""Find the byte arrays in an uncompressed column chunk of a Parquet file, without reading those that are large.

    │ header │ levels │ length │ bytes │ length │ bytes │ ... │      a PLAIN page, or without levels a dictionary page
    │ header │ levels │ bit width │ indices │                        a page that refers to the dictionary

A row has a value only if its definition level is the column's highest. Levels and indices are run-length encoded.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loaderd.formats.columnar.column import Spans
from loaderd.formats.columnar.thrift import CompactReader, Struct
from loaderd.formats.records import NULL
from loaderd.storage.file import File

LARGE_VALUE_BYTES = 8 * 2**10  # from this mean size on, a read for each length beats reading the whole page
HEADER_BYTES, HEADER_LIMIT = 256, 16 * 2**20  # statistics can make a header long
DICTIONARY_PAGE = 2  # data pages have the type 0, or 3 in version 2
PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY = 0, 2, 3, 8
_LENGTH = struct.Struct("<I")


class Page(NamedTuple):
    """What a page's header says."""

    type: int
    start: int  # of its content
    size: int
    decoded_size: int
    checksum: int | None
    values: int  # how many, with the nulls
    encoding: int
    level_bytes: int | None  # None if the levels begin with their own length
    has_usual_levels: bool


def read_page_header(file: File, offset: int) -> Page:
    header, start = _read_struct(file, offset)
    own: tuple[int, int, int | None, bool]
    match header:
        case {1: 0, 5: {1: int(count), 2: int(encoding), 3: int(level_encoding)}}:
            own = count, encoding, None, level_encoding == RLE
        case {1: 2, 7: {1: int(count), 2: int(encoding)}}:
            own = count, encoding, 0, True
        case {1: 3, 8: {1: int(count), 4: int(encoding), 5: int(level_bytes), 6: int(repetition_bytes)}}:
            own = count, encoding, level_bytes, not repetition_bytes
        case _:
            raise ValueError(f"its page at byte {offset:,} has no valid header")
    page = Page(header[1], start, header.get(3, -1), header.get(2, -1), header.get(4), *own)
    if not all(type(number) is int and number >= 0 for number in (page.size, page.decoded_size, count, own[2] or 0)):
        raise ValueError(f"its page at byte {offset:,} has no valid size")
    return page


def byte_array_spans(file: File, offset: int, rows: int, max_level: int) -> Spans | None:
    """Locate the values of the column chunk at `offset`. Returns None if a page is encoded in another way."""
    starts, sizes = np.zeros(rows, np.int64), np.full(rows, NULL, np.int64)
    dictionary, done = None, 0
    for page in _pages(file, offset, rows):
        is_indexed = page.type != DICTIONARY_PAGE and page.encoding in (PLAIN_DICTIONARY, RLE_DICTIONARY)
        if page.encoding not in (PLAIN, PLAIN_DICTIONARY, RLE_DICTIONARY) or (max_level and not page.has_usual_levels):
            return None
        content = _Content(file, page)
        if page.type == DICTIONARY_PAGE:
            dictionary = content.byte_arrays(page.values)
            continue
        filled = done + np.flatnonzero(content.levels(max_level) == max_level)
        done += page.values
        if not is_indexed:
            starts[filled], sizes[filled] = content.byte_arrays(len(filled))
        elif len(filled):
            indices = content.indices(len(filled))
            if dictionary is None or indices.max() >= len(dictionary.starts):
                raise content.damaged("it refers to a value that its dictionary lacks")
            starts[filled], sizes[filled] = dictionary.starts[indices], dictionary.sizes[indices]
    return Spans(starts, sizes)


def _pages(file: File, offset: int, rows: int) -> Iterator[Page]:
    while rows:
        page = read_page_header(file, offset)
        rows -= page.values * (page.type != DICTIONARY_PAGE)
        if rows < 0 or page.size != page.decoded_size or page.start + page.size > file.stat.size:
            raise ValueError(f"its page at byte {offset:,} does not fit its row group")
        yield page
        offset = page.start + page.size


def _read_struct(file: File, offset: int) -> tuple[Struct, int]:
    """Read a struct of unknown size. Also returns the offset at which it ends."""
    size = HEADER_BYTES
    while size <= HEADER_LIMIT:
        reader = CompactReader(file.read(offset, size))
        try:
            return reader.struct(), offset + reader.position
        except IndexError:
            size *= 16
    raise ValueError(f"its page header at byte {offset:,} has no end")


class _Content:
    """Reads through one page, from front to back."""

    def __init__(self, file: File, page: Page) -> None:
        self._file, self._page, self._position = file, page, 0
        self._data = file.read(page.start, page.size) if page.size < page.values * LARGE_VALUE_BYTES else None
        if self._data is not None and page.checksum is not None and zlib.crc32(self._data) != page.checksum % 2**32:
            raise self.damaged("its checksum is wrong")

    def levels(self, max_level: int) -> np.ndarray:
        """Read each row's definition level."""
        if (size := self._page.level_bytes) is None:
            size = _LENGTH.unpack(self._take(_LENGTH.size))[0] if max_level else 0
        levels = self._hybrid(self._take(size), max_level.bit_length(), self._page.values)
        if levels.max(initial=0) > max_level:
            raise self.damaged("it has an impossible definition level")
        return levels

    def indices(self, count: int) -> np.ndarray:
        width = self._take(1)[0]
        return self._hybrid(self._take(self._page.size - self._position), width, count)

    def byte_arrays(self, count: int) -> Spans:
        """Follow the lengths of `count` values, which must fill the rest of the page."""
        page, data, position, unpack = self._page, self._data, self._position, _LENGTH.unpack_from
        bounds = [position]
        try:
            if data is not None:
                bounds += [position := position + _LENGTH.size + unpack(data, position)[0] for _ in range(count)]
            while len(bounds) <= count and position < page.size:
                position += _LENGTH.size + unpack(self._file.read(page.start + position, _LENGTH.size))[0]
                bounds.append(position)
        except struct.error:
            raise self.damaged("a value ends beyond it") from None
        if len(bounds) <= count or position > page.size or self._rest(position).strip(b"\0"):
            raise self.damaged("its values do not fill it")
        edges = np.array(bounds, np.int64)
        return Spans(page.start + edges[:-1] + _LENGTH.size, np.diff(edges) - _LENGTH.size)

    def damaged(self, cause: str) -> ValueError:
        return ValueError(f"its page at byte {self._page.start:,} is damaged: {cause}")

    def _rest(self, position: int) -> bytes:
        """Return what follows the values. fastparquet leaves some zeros there."""
        self._position = position
        return self._take(self._page.size - position)

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._page.size:
            raise self.damaged("it ends too soon")
        return self._file.read(self._page.start + start, size) if self._data is None else self._data[start:][:size]

    def _hybrid(self, data: bytes, width: int, count: int) -> np.ndarray:
        try:
            return decode_hybrid(data, width, count)
        except (IndexError, ValueError):
            raise self.damaged("its levels or indices cannot be decoded") from None


def decode_hybrid(data: bytes, width: int, count: int) -> np.ndarray:
    """Decode `count` integers of `width` bits from Parquet's mix of repeated and bit-packed runs."""
    if not width:
        return np.zeros(count, np.int64)
    if width > 32:
        raise ValueError(f"no index has {width} bits")
    reader, packed, left = CompactReader(data), bytearray(), count
    values, lengths = [], []  # of the runs; a bit-packed one has the value -1
    while left:
        length, is_packed = divmod(reader.varint(), 2)
        length, size = (min(8 * length, left), length * width) if is_packed else (min(length, left), (width + 7) // 8)
        own = data[reader.position : reader.position + size]
        if 8 * len(own) < (length if is_packed else 1) * width:
            raise ValueError("a run is cut short")
        if is_packed:
            packed += own
        values.append(-1 if is_packed else int.from_bytes(own, "little"))
        lengths.append(length)
        reader.position, left = reader.position + size, left - length
    out = np.repeat(np.array(values, np.int64), lengths)
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    places = np.flatnonzero(out < 0)
    out[places] = bits[: len(places) * width].reshape(-1, width) @ (1 << np.arange(width))
    return out
