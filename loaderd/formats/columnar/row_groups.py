"""Read regions of a column's array, or of its stream of records, decoding only the row groups that they touch."""

import math
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Layout, Region, shape_of
from loaderd.formats.columnar.buffers import byte_strings, flattened, numbers
from loaderd.formats.columnar.column import StoredColumn
from loaderd.formats.columnar.objects import serialized
from loaderd.formats.columnar.shapes import ShapeSurvey
from loaderd.formats.columnar.types import Numbers, numbers_of
from loaderd.formats.records import ANY_LENGTH, NULL
from loaderd.formats.source import RECENT_BYTES, Source


class StreamPlan(NamedTuple):
    """Where each row group lies in the stream. The scan keeps this, so that `read` need not decode them all."""

    kind: str  # of the records' form
    starts: list[int]
    sizes: list[int]


class RowGroupReader:
    """Reads a stream if its source has a StreamPlan, and otherwise an array. It keeps the latest row groups."""

    def __init__(self, source: Source, column: StoredColumn) -> None:
        self._source, self._column = source, column
        self._recent: OrderedDict[int, np.ndarray] = OrderedDict()
        self._runs: dict[int, tuple[Layout, int]] = {}  # row groups that are plain arrays, with their offsets

    def read(self, region: Region) -> np.ndarray:
        """Decode a region of the array or the stream. The result may be a read-only view."""
        part, *rest = region
        shape = shape_of(region)
        parts = list(self._parts(part))
        if len(parts) == 1 and parts[0][2] == slice(0, shape[0]):
            return self._read_group(parts[0][0], (parts[0][1], *rest))
        self._source.check_decoded_size(math.prod(shape) * self._dtype.itemsize)
        out = np.zeros(shape, self._dtype)
        for group, inside, place in parts:
            out[place] = self._read_group(group, (inside, *rest))
        return out

    def stored_ranges(self, region: Region) -> Iterator[tuple[int, int]]:
        for group, inside, _ in self._parts(region[0]):
            if run := self._run(group):
                extent = Extent.of(*run, (inside, *region[1:]))
                yield extent.offset, extent.span
            elif group not in self._recent:
                yield from self._column.ranges(group)

    def is_packed(self) -> bool:
        return not all(map(self._run, self._column.groups[:1]))

    def serialize(self, group: int, kind: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the sizes and the bytes of a row group's records, a slice at a time."""
        total = 0
        for values in self._column.decode(group):
            if kind == "array":
                counts, _, items, _ = flattened(values)
                sizes, data = np.where(counts == NULL, NULL, counts * self._numbers.dtype.itemsize), numbers(items)
            else:
                sizes, data = serialized(values) if kind == "parsed" else byte_strings(values)
            self._source.check_decoded_size(total := total + data.nbytes)
            yield sizes, data.view(np.uint8)

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype("u1") if self._source.plan else self._numbers.dtype

    @cached_property
    def _numbers(self) -> Numbers:
        if (form := numbers_of(self._column.type)) is None:
            raise ValueError("the column is no array of numbers")
        return form

    def _parts(self, part: slice) -> Iterator[tuple[int, slice, slice]]:
        """Yield each row group that holds some of this part of the first axis, which of it, and its place in that."""
        plan, column = self._source.plan, self._column
        starts, sizes = StreamPlan(*plan)[1:] if plan else (column.first_rows, column.rows)
        wanted = range(part.start, part.stop, part.step)
        for group in range(max(0, bisect_right(starts, part.start) - 1), len(sizes)):
            if (start := starts[group]) >= part.stop:
                return
            place = slice(bisect_right(wanted, start - 1), bisect_right(wanted, start + sizes[group] - 1))
            if own := wanted[place]:
                yield group, slice(own[0] - start, own[-1] - start + 1, part.step), place

    def _read_group(self, group: int, region: Region) -> np.ndarray:
        if run := self._run(group):
            return Extent.of(*run, region).read(self._source.file)
        if group not in self._recent:
            while self._source.retained_bytes > RECENT_BYTES:
                self._source.retained_bytes -= self._recent.popitem(last=False)[1].nbytes
            decoded = self._decode_records(group) if self._source.plan else self._decode_array(group)
            if decoded[region].nbytes == decoded.nbytes > RECENT_BYTES:
                return decoded  # the decoded cache takes all of it, and will not ask again
            decoded.flags.writeable = False
            self._recent[group] = decoded
            self._source.retained_bytes += decoded.nbytes
        self._recent.move_to_end(group)
        return self._recent[group][region]

    def _run(self, group: int) -> tuple[Layout, int] | None:
        """Return the layout and offset of a row group that is a plain array, whose rows can be read singly."""
        if group not in self._runs:
            if self._source.plan or (start := self._column.run_start(group)) is None:
                return None
            survey = ShapeSurvey(self._numbers.shape)
            survey.add(next(self._column.outline(group))[:1])
            self._runs[group] = Layout(self._dtype, (self._column.rows[group], *survey.shape)), start
        return self._runs[group]

    def _decode_array(self, group: int) -> np.ndarray:
        survey = ShapeSurvey(self._numbers.shape)
        items = [numbers(survey.add(values)) for values in self._column.decode(group)]
        if not survey.is_regular or ANY_LENGTH in survey.shape or NULL in survey.counts:
            raise ValueError(f"its row group {group} has nulls or lengths that its metadata denies")
        return np.concatenate(items).reshape(self._column.rows[group], *survey.shape)

    def _decode_records(self, group: int) -> np.ndarray:
        plan = StreamPlan(*self._source.plan)
        data = np.concatenate([data for _, data in self.serialize(group, plan.kind)])
        if len(data) != plan.sizes[group]:
            raise ValueError(f"its row group {group} no longer has the size that it had when it was indexed")
        return data
