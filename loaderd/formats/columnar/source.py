"""Serve a column in the cheapest of three ways, which is chosen for each file.

1. Numbers of one shape and without nulls are an array, whose chunks are the row groups.
2. Other values that lie plainly in the file are records with offsets in the file.
3. The rest are records in a stream, whose chunks each hold some decoded row groups and then zeros.
"""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from loaderd.arrays.layout import Layout, Region
from loaderd.errors import DataError
from loaderd.formats.columnar.buffers import NullItem, byte_strings
from loaderd.formats.columnar.cells import all_cells, is_light
from loaderd.formats.columnar.column import Spans, StoredColumn
from loaderd.formats.columnar.objects import parse
from loaderd.formats.columnar.row_groups import RowGroupReader, StreamPlan
from loaderd.formats.columnar.shapes import ShapeSurvey
from loaderd.formats.columnar.types import (
    Numbers,
    is_binary,
    is_text,
    member_names,
    member_type,
    numbers_of,
    value_type,
)
from loaderd.formats.records import ANY_LENGTH, NULL, RecordForm, Records
from loaderd.formats.source import Source, Stored
from loaderd.formats.tables import TypedTable
from loaderd.protocol.declaration import ENCODED_OPTION, WITHIN_OPTION, Key
from loaderd.protocol.dtypes import dtype_to_text
from loaderd.protocol.parcel import aligned
from loaderd.storage.byte_runs import end_to_end

INDEX_BYTES = 16  # for each record's start and size
SMALL_ROW_BYTES = 256  # below this, keeping the rows themselves costs little more than keeping their places


class ColumnSource(Source):
    """A file of columns. Its one value, at the key (), is the column that the field's options name."""

    key_depth, has_records = 0, True
    schema: pa.StructType  # set by `open`

    @abstractmethod
    def column_at(self, path: Sequence[int]) -> StoredColumn:
        """Open the column that these numbers lead to: that of a column, and then those of members."""

    def column(self, names: Key) -> StoredColumn | None:
        """Open a column, or a member of one. Returns None if there is none of this name."""
        path = self._path_to(names)
        return self.column_at(path) if names and len(path) == len(names) else None

    def children(self, group: Key) -> Iterable[str]:
        """List the columns, or the members of the struct in which the field's name is missing."""
        return () if group else member_names(member_type(self.schema, self._path_to(self._names[:-1])))

    def locate(self, key: Key) -> Stored | None:
        if key or self.column(self._names) is None:
            return None
        if form := numbers_of(self._column.type):
            return self._locate_numbers(form)
        type = value_type(self._column.type)
        if not (is_text(type) or is_binary(type) or pa.types.is_decimal(type)):
            return self.listed(self._records(RecordForm("parsed")))
        records = self._records(RecordForm("bytes" if is_binary(type) else "text"))
        if self._names != tuple(self.options[WITHIN_OPTION]):
            self._check_embedded(records.sizes == NULL)
        return self.listed(records)

    def locate_rows(self, key: Key) -> Stored | None:
        """Like `locate`, but the rows of an array that lies plainly in several runs are records, read by range."""
        if (stored := self.locate(key)) is None or not stored.layout.chunks or self.is_packed(key):
            return stored
        layout = stored.layout
        assert layout.dtype is not None
        if layout.nbytes < layout.shape[0] * SMALL_ROW_BYTES or (spans := self._spans()) is None:
            return stored
        return self.listed(Records(*spans, RecordForm("array", dtype_to_text(layout.dtype), layout.shape[1:])))

    def table(self, wanted: Collection[str]) -> TypedTable:
        names = member_names(self.schema)
        counts, loaded = Counter(names), {}
        for number, name in enumerate(names):
            if name in wanted:
                loaded[name] = all_cells(self.column_at(self._path_to((name,))))
            elif counts[name] == 1:
                with suppress(DataError):  # one that is refused, say as encrypted, matters only if it is wanted
                    if is_light(column := self.column_at([number])):
                        loaded[name] = all_cells(column)
        return TypedTable(names, loaded)

    def read(self, key: Key, region: Region) -> np.ndarray:
        return self._reader.read(region)

    def stored_ranges(self, key: Key, region: Region) -> Iterable[tuple[int, int]]:
        return self._reader.stored_ranges(region)

    def is_packed(self, key: Key) -> bool:
        return self._reader.is_packed()

    @classmethod
    def record_parser(cls, options: Mapping[str, Any]) -> Callable[[bytes], Any]:
        return parse

    def close(self) -> None:
        for name in "_reader", "_column":  # they refer back, so their row groups would wait for the garbage collector
            vars(self).pop(name, None)
        super().close()

    def error(self, cause: str, remedy: str, key: Key = ()) -> DataError:
        return super().error(cause, remedy, key or tuple(self.options.get(WITHIN_OPTION, ())))

    # Finding the column

    @cached_property
    def _names(self) -> Key:
        names = tuple(self.options.get(WITHIN_OPTION, ()))
        is_file = self.options.get(ENCODED_OPTION) and len(self._path_to((*names, "bytes"))) > len(names)
        return (*names, "bytes") if is_file else names

    @cached_property
    def _column(self) -> StoredColumn:
        if (column := self.column(self._names)) is None:
            raise self.error("there is no such column", "Check its name")
        return column

    @cached_property
    def _reader(self) -> RowGroupReader:
        return RowGroupReader(self, self._column)

    def _path_to(self, names: Key) -> list[int]:
        """Turn names into the numbers of members, as far as they exist."""
        path: list[int] = []
        for name in names:
            if name not in (members := member_names(member_type(self.schema, path))):
                break
            if (count := members.count(name)) > 1:
                raise self.error(f"it has {count} columns named {name!r}", "Write it again with distinct names")
            path.append(members.index(name))
        return path

    # Locating

    def _locate_numbers(self, form: Numbers) -> Stored:
        column, size = self._column, math.prod(form.shape)
        is_fixed = ANY_LENGTH not in form.shape
        if is_fixed and all(column.is_complete(group, column.rows[group] * size) for group in column.groups):
            return self._array(form.dtype, form.shape)
        survey = ShapeSurvey(form.shape)
        self.check_decoded_size(sum(column.rows) * INDEX_BYTES)
        try:
            for values in (values for group in column.groups for values in column.outline(group)):
                survey.add(values)
        except NullItem as null:
            raise self.error(
                f"its list in {self.name_record(survey.rows + null.row, 0)} holds a null, which {form.dtype} cannot",
                "Fill in or drop such items, or store floats, whose nulls arrive as NaN",
            ) from None
        if not survey.is_regular:
            return self.listed(self._records(RecordForm("parsed")))
        counts, shape = survey.counts, survey.shape
        if ANY_LENGTH not in shape and NULL not in counts:
            return self._array(form.dtype, shape)
        sizes = np.where(counts == NULL, NULL, counts * form.dtype.itemsize)
        return self.listed(self._records(RecordForm("array", dtype_to_text(form.dtype), shape), sizes))

    def _array(self, dtype: np.dtype, shape: tuple[int, ...]) -> Stored:
        rows = self._column.rows
        layout = Layout(dtype, (sum(rows), *shape))
        if not layout.nbytes:
            return self.plain(layout, 0)
        starts = [self._column.run_start(group) for group in self._column.groups]
        if len(starts) == 1 and starts[0] is not None:
            return self.plain(layout, starts[0])
        self.check_decoded_size(Layout(dtype, chunks := (max(rows), *shape)).nbytes)
        return Stored(Layout(dtype, layout.shape, chunks=chunks))

    def _records(self, form: RecordForm, sizes: np.ndarray | None = None) -> Records:
        """Locate each row in the file, or else in a stream. `sizes` spares decoding the rows to measure them."""
        self.check_decoded_size(sum(self._column.rows) * INDEX_BYTES)
        if form.kind != "parsed" and (spans := self._spans()):
            return Records(*spans, form)
        if sizes is None:
            sizes = _joined(
                sizes for group in self._column.groups for sizes, _ in self._reader.serialize(group, form.kind)
            )
        ends = end_to_end(np.maximum(sizes, 0))
        group_starts = ends[self._column.first_rows]
        if not ends[-1]:
            return Records(ends[:-1], sizes, form)
        group_sizes = np.diff(group_starts).tolist()
        self.check_decoded_size(chunk := aligned(max(group_sizes)))
        self.plan = plan = StreamPlan(form.kind, _fit_into_chunks(group_sizes, chunk), group_sizes)
        starts = ends[:-1] + np.repeat(plan.starts - group_starts[:-1], self._column.rows)
        length = plan.starts[-1] + plan.sizes[-1]
        return Records(starts, sizes, form, Layout(np.dtype("u1"), (length,), chunks=(min(chunk, length),)), list(plan))

    def _spans(self) -> Spans | None:
        found = []
        for group in self._column.groups:
            if (spans := self._column.spans(group)) is None:
                return None
            found.append(spans)
        return Spans(_joined(spans.starts for spans in found), _joined(spans.sizes for spans in found))

    def _check_embedded(self, lacks_bytes: np.ndarray) -> None:
        """Raise if one of Hugging Face's structs names a file instead of holding it."""
        if not lacks_bytes.any() or (paths := self.column((*self._names[:-1], "path"))) is None:
            return
        if is_text(value_type(paths.type)):
            sizes = _joined(byte_strings(values)[0] for values in paths.slices())
            for row in np.flatnonzero(lacks_bytes & (sizes > 0))[:1].tolist():
                raise self.error(
                    f"its media are not embedded: {self.name_record(row, 0)} has a path, but no bytes",
                    "Write it again with datasets' save_to_disk or push_to_hub, which embed them, "
                    "or name the files themselves with a pattern",
                )


def _fit_into_chunks(sizes: Iterable[int], chunk: int) -> list[int]:
    """Lay row groups end to end, but move one that would span two chunks to the second. Returns their starts."""
    starts, end = [], 0
    for size in sizes:
        starts.append(end if end % chunk + size <= chunk else end + -end % chunk)
        end = starts[-1] + size
    return starts


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *arrays])
