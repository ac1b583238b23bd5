"""Parquet files. pyarrow reads the footer and decodes row groups, on the caller's thread."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from loaderd.formats.columnar.buffers import member
from loaderd.formats.columnar.column import SLICE_ROWS, Column, Spans
from loaderd.formats.columnar.parquet_pages import DICTIONARY_PAGE, byte_array_spans, read_page_header
from loaderd.formats.columnar.source import ColumnSource
from loaderd.formats.columnar.types import child_types, is_binary, is_text, member_names, member_type, value_type

MAGIC, ENCRYPTED_MAGIC = b"PAR1", b"PARE"
SLICE_BYTES = 4 * 2**20  # are decoded at a time, if the metadata is a fair guide
SLICE_LIMIT = 2**30  # even if every row repeats all of the dictionary
_WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_DECRYPT = "Decrypt it with pyarrow, and write it again"


class ParquetSource(ColumnSource):
    """A Parquet file."""

    def open(self) -> None:
        head, tail = self.file.read(0, 4), self.file.read(max(0, self.file.stat.size - 4), 4)
        if head == ENCRYPTED_MAGIC:
            raise self.error("it is encrypted", _DECRYPT)
        if head != MAGIC:
            raise ValueError("it does not begin like one")
        if tail != MAGIC:
            raise self.error("the file is truncated: it lacks Parquet's footer", "Copy, download or write it again")
        self.file.expect_random_reads()  # the kernel's read-ahead would bring in other columns, and skipped values
        # Pre-buffering would start pyarrow's threads.
        self.parquet = pq.ParquetFile(self.file.stream(), pre_buffer=False, page_checksum_verification=True)
        self.schema, metadata = pa.struct(self.parquet.schema_arrow), self.parquet.metadata
        self.rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        if min(self.rows, default=0) < 0 or sum(self.rows) != metadata.num_rows:
            raise ValueError(f"its row groups do not add up to its {metadata.num_rows:,} rows")

    def column_at(self, path: Sequence[int]) -> Column:
        return ParquetColumn(self, path)


class ParquetColumn(Column):
    """A column of a Parquet file. Each of its leaves has a column chunk in each row group."""

    def __init__(self, source: ParquetSource, path: Sequence[int]) -> None:
        self._source, self._parquet = source, source.parquet
        self.type, self.rows = member_type(source.schema, path), source.rows
        structs = [(member_type(source.schema, path[:depth]), number) for depth, number in enumerate(path)]
        self._names = [member_names(struct)[number] for struct, number in structs]
        first = sum(_count_leaves(type) for struct, number in structs for type in child_types(struct)[:number])
        self._leaves = range(first, first + _count_leaves(self.type))

    def decode(self, group: int) -> Iterator[pa.Array]:
        chunks, rows = self._chunks(group), self.rows[group]
        size = sum(max(c.total_uncompressed_size, c.num_values * _WIDTHS.get(c.physical_type, 1)) for c in chunks)
        self._source.check_decoded_size(size)
        slice_rows = min(SLICE_ROWS, rows * SLICE_BYTES // max(1, size), SLICE_LIMIT // self._dictionary_bytes(chunks))
        # A name with dots may bring further columns along, which `member` passes over.
        for batch in self._parquet.iter_batches(max(1, slice_rows), [group], [".".join(self._names)], False):
            values = member(batch.column(self._names[0]), self._names[1:])
            values.validate()
            rows -= len(values)
            yield values
        if rows:
            raise ValueError(f"its row group {group} lacks {rows:,} of its rows")

    def is_complete(self, group: int, count: int) -> bool:
        [chunk] = self._chunks(group)
        if chunk.num_values != count:
            return False
        if not self._parquet.schema.column(self._leaves[0]).max_definition_level:
            return True
        return bool(chunk.is_stats_set and chunk.statistics.has_null_count and not chunk.statistics.null_count)

    def spans(self, group: int) -> Spans | None:
        if not (is_text(type := value_type(self.type)) or is_binary(type)):
            return None
        [chunk], leaf = self._chunks(group), self._parquet.schema.column(self._leaves[0])
        if chunk.physical_type != "BYTE_ARRAY" or chunk.compression != "UNCOMPRESSED":
            return None
        return byte_array_spans(self._source.file, _start(chunk), self.rows[group], leaf.max_definition_level)

    def ranges(self, group: int) -> list[tuple[int, int]]:
        return [(_start(chunk), chunk.total_compressed_size) for chunk in self._chunks(group)]

    def _chunks(self, group: int) -> list[Any]:
        row_group = self._parquet.metadata.row_group(group)
        chunks = [row_group.column(leaf) for leaf in self._leaves]
        if any(chunk.file_path for chunk in chunks):
            raise self._source.error("it only describes other Parquet files", "Narrow the pattern to those")
        return chunks

    def _dictionary_bytes(self, chunks: list[Any]) -> int:
        """Return the size of the dictionaries of byte arrays, which bounds what one of their values can take."""
        starts = [_start(chunk) for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]
        pages = [read_page_header(self._source.file, start) for start in starts]
        return 1 + sum(page.decoded_size for page in pages if page.type == DICTIONARY_PAGE)


def _start(chunk: Any) -> int:
    """Return the offset of a column chunk's first page. Some writers give 0 for a dictionary that is absent."""
    return int(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))


def _count_leaves(type: pa.DataType) -> int:
    return sum(map(_count_leaves, child_types(type))) or 1
