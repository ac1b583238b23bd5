"""Parquet files. pyarrow reads the footer and decodes row groups, on the caller's thread."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from loaderd.formats.columnar.buffers import member
from loaderd.formats.columnar.column import SLICE_ROWS, Spans, StoredColumn
from loaderd.formats.columnar.parquet_footer import DECRYPT, ColumnChunk, Footer
from loaderd.formats.columnar.parquet_pages import DICTIONARY_PAGE, byte_array_spans, read_page_header
from loaderd.formats.columnar.source import ColumnSource
from loaderd.formats.columnar.types import child_types, is_binary, is_text, member_type, storage_type, value_type
from loaderd.storage.file import FETCH_AGAIN

MAGIC, ENCRYPTED_MAGIC = b"PAR1", b"PARE"
SLICE_BYTES = 4 * 2**20  # are decoded at a time, if the metadata is a fair guide
SLICE_LIMIT = 2**30  # even if every row repeats all of the dictionary
_WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


class ParquetSource(ColumnSource):
    """A Parquet file."""

    def open(self) -> None:
        head, tail = self.file.read(0, 4), self.file.read(max(0, self.file.stat.size - 4), 4)
        if head == ENCRYPTED_MAGIC:
            raise self.error("it is encrypted", DECRYPT)
        if head != MAGIC:
            raise ValueError("it does not begin like one")
        if tail != MAGIC:
            raise self.error("the file is truncated: it lacks Parquet's footer", FETCH_AGAIN)
        self.file.expect_random_reads()  # the kernel's read-ahead would bring in other columns, and skipped values
        # Pre-buffering would start pyarrow's threads.
        self.parquet = pq.ParquetFile(self.file.stream(), pre_buffer=False, page_checksum_verification=True)
        self.schema, metadata = pa.struct(self.parquet.schema_arrow), self.parquet.metadata
        self.rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        if min(self.rows, default=0) < 0 or sum(self.rows) != metadata.num_rows:
            raise ValueError(f"its row groups do not add up to its {metadata.num_rows:,} rows")
        self.footer = Footer(self.file, metadata.num_columns)
        self.first_leaves = [0, *accumulate(map(_count_leaves, child_types(self.schema)))]  # of each column

    def column_at(self, path: Sequence[int]) -> StoredColumn:
        return ParquetColumn(self, path)


class ParquetColumn(StoredColumn):
    """A column of a Parquet file. Each of its leaves has a column chunk in each row group."""

    def __init__(self, source: ParquetSource, path: Sequence[int]) -> None:
        self._source, self._parquet = source, source.parquet
        self.type, self.rows = member_type(source.schema, path), source.rows
        self._names, first = [], source.first_leaves[path[0]]
        for depth, number in enumerate(path):
            struct = storage_type(member_type(source.schema, path[:depth]))
            self._names.append(struct.field(number).name)
            first += sum(map(_count_leaves, child_types(struct)[:number])) if depth else 0
        self._leaf_numbers = range(first, first + _count_leaves(self.type))
        self._leaves = [self._parquet.schema.column(leaf) for leaf in self._leaf_numbers]

    def decode(self, group: int) -> Iterator[pa.Array]:
        rows, size, largest_value = self.rows[group], 1, 1
        for leaf, chunk in zip(self._leaves, self._chunks(group), strict=True):
            size += max(chunk.decoded_size, chunk.values * _WIDTHS.get(leaf.physical_type, max(1, leaf.length)))
            if leaf.physical_type == "BYTE_ARRAY":
                page = read_page_header(self._source.file, chunk.start)
                largest_value += page.decoded_size * (page.type == DICTIONARY_PAGE)
        self._source.check_decoded_size(size)
        slice_rows = max(1, min(SLICE_ROWS, rows * SLICE_BYTES // size, SLICE_LIMIT // largest_value))
        if any(leaf.physical_type == "INT96" for leaf in self._leaves):
            self._check_int96(group, slice_rows)
        for values in self._slices(self._parquet, group, slice_rows):
            values.validate()
            rows -= len(values)
            yield values
        if rows:
            raise ValueError(f"its row group {group} does not hold the {self.rows[group]:,} rows that it declares")

    def is_complete(self, group: int, count: int) -> bool:
        [leaf], [chunk] = self._leaves, self._chunks(group)
        return chunk.values == count and (chunk.nulls == 0 or not leaf.max_definition_level)

    def spans(self, group: int) -> Spans | None:
        if not (is_text(type := value_type(self.type)) or is_binary(type)):
            return None
        [leaf], [chunk] = self._leaves, self._chunks(group)
        if leaf.physical_type != "BYTE_ARRAY" or chunk.is_compressed:
            return None
        return byte_array_spans(self._source.file, chunk.start, self.rows[group], leaf.max_definition_level)

    def ranges(self, group: int) -> list[tuple[int, int]]:
        return [(chunk.start, chunk.size) for chunk in self._chunks(group)]

    def _chunks(self, group: int) -> list[ColumnChunk]:
        return [self._source.footer.chunk(group, leaf) for leaf in self._leaf_numbers]

    def _slices(self, parquet: pq.ParquetFile, group: int, rows: int) -> Iterator[pa.Array]:
        # A name with dots may bring further columns along, which `member` passes over.
        for batch in parquet.iter_batches(rows, [group], [".".join(self._names)], use_threads=False):
            yield member(batch.column(self._names[0]), self._names[1:])

    def _check_int96(self, group: int, rows: int) -> None:
        """Raise if one of Spark's old timestamps does not fit into nanoseconds. pyarrow would let it wrap around."""
        options = {"metadata": self._parquet.metadata, "pre_buffer": False, "coerce_int96_timestamp_unit": "ms"}
        for values in self._slices(pq.ParquetFile(self._source.file.stream(), **options), group, rows):
            try:
                values.cast(self.type)
            except pa.ArrowInvalid:
                cause = "it has an INT96 timestamp outside the years 1678 to 2261"
                raise self._source.error(cause, "Write it again with timestamps in microseconds") from None


def _count_leaves(type: pa.DataType) -> int:
    return sum(map(_count_leaves, child_types(type))) or 1
