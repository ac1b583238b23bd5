"""What a scan keeps of a list of records: their places, in a few bytes each, and if need be their shapes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loaderd.arrays.extents import bytes_of
from loaderd.arrays.layout import Layout, rows_holding
from loaderd.arrays.lazy import LazyArray
from loaderd.errors import error_to_wire
from loaderd.formats.records import NULL, Absent, BadValue, Records
from loaderd.formats.source import Source
from loaderd.index.model import NONE, layout_to_text, narrowed
from loaderd.index.operations import Cut, CutError, steps_before_shapes
from loaderd.protocol.declaration import FileField, Operation
from loaderd.protocol.parcel import from_parcel_bytes, parcel_bytes

ABSENT = -2  # among the numbers of layouts: the record is null or lacks the key. NONE means that it is broken


class ScannedRecords(NamedTuple):
    """One file's records. A gap is the distance from the end of the record before, which is small and so is narrow."""

    first_start: int
    gaps: np.ndarray
    sizes: np.ndarray
    form: tuple[Any, ...]
    stream: str  # its layout, if there is one
    plan: Any
    # Only if each record's shape is needed:
    layouts: list[str]
    layout: np.ndarray  # for each record
    problems: dict[int, list[str]]  # of the first that is ABSENT, and of the first that is broken

    @staticmethod
    def unpack(packed: bytes) -> ScannedRecords:
        return ScannedRecords(*from_parcel_bytes(packed))

    def write_starts(self, out: np.ndarray) -> None:
        out[:1] = self.first_start
        np.maximum(self.sizes[:-1], 0, out=out[1:])
        out[1:] += self.gaps
        np.cumsum(out, dtype=out.dtype, out=out)


def pack_records(records: Records, source: Source, field: FileField, row_steps: tuple[Operation, ...] | None) -> bytes:
    """Return the ScannedRecords of a located list, packed.

    It has each record's shape if the field's operations need that, or else after any `row_steps`.
    """
    starts, sizes = records.starts.astype(np.int64, copy=False), narrowed(records.sizes)
    source.check_decoded_size(int(sizes.max(initial=0)))
    gaps = np.diff(starts)
    gaps -= sizes[:-1].clip(0)
    source.plan = records.plan
    steps = steps_before_shapes(field) if row_steps is None else row_steps
    shapes = ([], sizes[:0], {}) if steps is None else _shapes(records, source, field, steps)
    stream = layout_to_text(records.stream) if records.stream else ""
    places = int(starts[:1].sum()), narrowed(gaps), sizes
    return parcel_bytes(ScannedRecords(*places, tuple(records.form), stream, records.plan, *shapes))


def _shapes(
    records: Records, source: Source, field: FileField, steps: tuple[Operation, ...]
) -> tuple[list[str], np.ndarray, dict[int, list[str]]]:
    """Find each record's layout after `steps`. Of arrays, only the first of each size is looked at."""
    form, count = records.form, len(records.sizes)
    is_told_by_size = form.kind == "array" and not steps
    chosen, same_as = np.arange(count), np.arange(count)
    if is_told_by_size:
        _, chosen, same_as = np.unique(records.sizes, return_index=True, return_inverse=True)
    parse, layouts, numbers, problems = source.parser_of(form, field.options), dict[str, int](), [], {}
    for number in chosen.tolist():
        start, size = records.starts.item(number), records.sizes.item(number)
        try:
            if size == NULL:
                raise Absent("it is null")
            if is_told_by_size:
                layout = form.layout(size)
            else:
                layout = _layout_after(steps, partial(parse, record_content(source, records, number)))
                if layout == Layout(None) and steps_before_shapes(field) is not None:
                    raise CutError("it is neither an array nor a list, so it has no rows or windows")
            numbers.append(layouts.setdefault(layout_to_text(layout), len(layouts)))
        except BadValue as error:
            numbers.append(ABSENT if isinstance(error, Absent) else NONE)
            if numbers[-1] not in problems:
                cause = f"in {source.name_record(number, start)}, {error}"
                problems[numbers[-1]] = error_to_wire(source.error(cause, error.remedy))
    return list(layouts), narrowed(np.array(numbers, np.int64))[same_as], problems


def _layout_after(steps: tuple[Operation, ...], parse: Callable[[], Any]) -> Layout:
    if (value := parse()) is None:
        raise Absent("it is null")
    cut = Cut(value, [(step, None) for step in steps], (), 0)
    if isinstance(cut.value, LazyArray | np.ndarray):
        return Layout(cut.value.dtype, cut.value.shape, rate=cut.embedded.rate if cut.embedded else 0)
    return Layout(None, (len(cut.value),) if isinstance(cut.value, list) else ())


def record_content(source: Source, records: Records, number: int) -> bytes:
    """Read one of the records that `source` has located. It must not be null."""
    start, size = records.starts.item(number), records.sizes.item(number)
    if records.stream is None or not size:
        return source.file.read(start, size)
    return bytes(bytes_of(np.ascontiguousarray(source.read((), rows_holding(records.stream, start, size)))))
