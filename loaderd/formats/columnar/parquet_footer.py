"""Read what a Parquet file's footer says of some columns' chunks.

pyarrow tells this too, but aborts the process if a chunk's metadata is damaged or encrypted.
"""

import hashlib
from collections import OrderedDict
from typing import NamedTuple

from loaderd.errors import DataError
from loaderd.formats.columnar.thrift import CompactReader, Struct
from loaderd.storage.file import File

DECRYPT = "Decrypt it with pyarrow, and write it again"
REMEMBERED_CHUNKS = 50_000  # workers reopen files often, and a long footer is slow to parse
_TRAILER_BYTES = 8
_ROW_GROUPS, _COLUMNS = 4, 1  # fields of the footer, and of a row group


class Chunk(NamedTuple):
    """One leaf column's share of a row group."""

    start: int
    size: int
    decoded_size: int
    is_compressed: bool
    values: int  # how many, with the nulls
    nulls: int | None  # None if the statistics do not say


class _Remembered:
    """The chunks of the latest footers, by a hash of the footer and the numbers of the leaves."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[tuple[bytes, range], list[list[Chunk]]] = OrderedDict()
        self._count = 0

    def get(self, path: str, footer: bytes, leaves: range) -> list[list[Chunk]]:
        key = hashlib.sha256(footer).digest(), leaves
        if (chunks := self._chunks.get(key)) is None:
            self._chunks[key] = chunks = _parse(path, footer, leaves)
            self._count += 1 + sum(map(len, chunks))
        while self._count > REMEMBERED_CHUNKS and len(self._chunks) > 1:
            self._count -= 1 + sum(map(len, self._chunks.popitem(last=False)[1]))
        return chunks


_remembered = _Remembered()


def read_chunks(file: File, leaves: range) -> list[list[Chunk]]:
    """For each row group, list the chunks of these leaf columns."""
    end = file.stat.size - _TRAILER_BYTES
    length = int.from_bytes(file.read(end, 4), "little")
    return _remembered.get(file.path, file.read(end - length, length), leaves)


def _parse(path: str, footer: bytes, leaves: range) -> list[list[Chunk]]:
    reader, groups = CompactReader(footer), list[list[Chunk]]()
    for _ in reader.structs_in(_ROW_GROUPS):
        groups.append([])
        for leaf in reader.structs_in(_COLUMNS):
            if leaf in leaves:
                groups[-1].append(_chunk(path, reader.struct()))
            else:
                reader.skip_struct()
        if len(groups[-1]) != len(leaves):
            raise ValueError(f"its row group {len(groups) - 1} lacks a column")
    return groups


def _chunk(path: str, fields: Struct) -> Chunk:
    match fields:
        case {8: _}:
            raise DataError(path, "the column is encrypted", DECRYPT)
        case {1: path_length} if path_length:
            raise DataError(path, "it only describes other Parquet files", "Narrow the pattern to those")
        case {3: {4: int(codec), 5: int(values), 6: int(decoded_size), 7: int(size), 9: int(data)}}:
            dictionary, statistics = fields[3].get(11), fields[3].get(12) or {}
            start = min(dictionary or data, data)  # some writers give 0 for a dictionary page that is absent
            if min(start, size, decoded_size, values) >= 0:
                return Chunk(start, size, decoded_size, bool(codec), values, statistics.get(3))
    raise ValueError("its footer describes a column in an impossible way")
