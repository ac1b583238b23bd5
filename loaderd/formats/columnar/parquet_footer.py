"""Read what a Parquet file's footer says of its column chunks.

pyarrow tells this too, but aborts the process if a chunk's metadata is damaged or encrypted.
"""

import hashlib
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from loaderd.errors import DataError
from loaderd.formats.columnar.thrift import CompactReader, Struct
from loaderd.storage.file import File

DECRYPT = "Decrypt it with pyarrow, and write it again"
REMEMBERED_BYTES = 16 * 2**20  # workers reopen files often, and a long footer is slow to go through
_ENTRY_BYTES = 512  # for what is remembered of a footer, beside its offsets
_TRAILER_BYTES = 8
_ROW_GROUPS, _COLUMNS = 4, 1  # fields of the footer, and of a row group


class ColumnChunk(NamedTuple):
    """One leaf column's share of a row group."""

    start: int
    size: int
    decoded_size: int
    is_compressed: bool
    values: int  # how many, with the nulls
    nulls: int | None  # None if the statistics do not say


class Footer:
    """A file's footer. It is gone through once to find its chunks, and each is parsed only when it is asked for."""

    def __init__(self, file: File, leaves: int) -> None:
        end = file.stat.size - _TRAILER_BYTES
        length = int.from_bytes(file.read(end, 4), "little")
        self._path, self._data = file.path, file.read(end - length, length)
        self._offsets = _remembered.offsets(self._data, leaves)

    def chunk(self, group: int, leaf: int) -> ColumnChunk:
        reader = CompactReader(self._data)
        reader.position = self._offsets.item(group, leaf)
        return _chunk(self._path, reader.struct())


class _Remembered:
    """The offsets of the chunks in the latest footers, by a hash of the footer."""

    def __init__(self) -> None:
        self._offsets: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._bytes = 0

    def offsets(self, footer: bytes, leaves: int) -> np.ndarray:
        if (offsets := self._offsets.get(key := hashlib.sha256(footer).digest())) is None:
            self._offsets[key] = offsets = _chunk_offsets(footer, leaves)
            self._bytes += _ENTRY_BYTES + offsets.nbytes
        while self._bytes > REMEMBERED_BYTES and len(self._offsets) > 1:
            self._bytes -= _ENTRY_BYTES + self._offsets.popitem(last=False)[1].nbytes
        return offsets


_remembered = _Remembered()


def _chunk_offsets(footer: bytes, leaves: int) -> np.ndarray:
    """Find where each chunk is described in the footer, by its row group and its leaf."""
    reader, groups = CompactReader(footer), []
    for group in reader.structs_in(_ROW_GROUPS):
        offsets = []
        for _ in reader.structs_in(_COLUMNS):
            offsets.append(reader.position)
            reader.skip_struct()
        if len(offsets) != leaves:
            raise ValueError(f"its row group {group} has {len(offsets)} columns, and not {leaves}")
        groups.append(np.array(offsets, np.uint32))
    return np.array(groups)


def _chunk(path: str, fields: Struct) -> ColumnChunk:
    match fields:
        case {8: _}:
            raise DataError(path, "the column is encrypted", DECRYPT)
        case {1: path_length} if path_length:
            raise DataError(path, "it only describes other Parquet files", "Narrow the pattern to those")
        case {3: {4: int(codec), 5: int(values), 6: int(decoded_size), 7: int(size), 9: int(data)}}:
            dictionary, statistics = fields[3].get(11), fields[3].get(12) or {}
            start = min(dictionary or data, data)  # some writers give 0 for a dictionary page that is absent
            if min(start, size, decoded_size, values) >= 0:
                return ColumnChunk(start, size, decoded_size, bool(codec), values, statistics.get(3))
    raise ValueError("its footer describes a column in an impossible way")
