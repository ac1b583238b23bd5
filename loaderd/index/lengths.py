"""Work out the shape of each of a field's samples from the index alone.

The field must have been indexed as a measured one, so that all of its files are scanned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.formats.records import NULL, RecordForm
from loaderd.index.model import (
    NONE,
    Column,
    FileTable,
    PartIndex,
    RecordTable,
    layout_from_text,
    narrowed,
    runs_of_parts,
)
from loaderd.index.operations import CutError, Steps, measure, row_slice
from loaderd.index.record_numbers import RecordNumbers
from loaderd.index.runs import Runs, expand
from loaderd.index.scan.records import ABSENT
from loaderd.protocol.declaration import Null
from loaderd.protocol.dtypes import dtype_from_text, native

SAMPLES_LIMIT = 2**31  # each takes some tens of bytes while its length is found
_NO_ARRAY = Layout(None)


class FieldShapes:
    """The distinct `layouts` that a field's samples are delivered in, and which of them each sample has.

    A sample that cannot be read has the layout NONE.
    """

    def __init__(self, parts: Sequence[PartIndex], name: str) -> None:
        self._parts, self._name = parts, name
        self._part_runs = runs_of_parts(parts)
        self._numbers: dict[Layout, int] = {}
        self._by_group = [self._of_groups(part.fields[name]) for part in parts]
        self._by_record = [self._of_records(part.fields[name]) for part in parts]
        self.layouts = list(self._numbers)
        is_audio = any(name in part.tables and part.tables[name].spec.decoding.format == "audio" for part in parts)
        self.axis = -1 if is_audio else 0  # along which a sample's length runs
        self._sizes = narrowed(np.array([*(each.shape[self.axis] if each.shape else NONE for each in self.layouts), 0]))

    def numbers(self, places: Runs) -> np.ndarray:
        """Return the number of the layout of each of these samples, among the parts laid end to end."""
        if places.count > SAMPLES_LIMIT:
            raise ValueError(f"lengths are found for at most {SAMPLES_LIMIT:,} samples, not for {places.count:,}")
        pieces = self._part_runs.take(places)
        parts, starts = self._part_runs.locate(pieces.starts)
        numbers = np.empty(pieces.count, np.int32)
        for part in np.unique(parts).tolist():
            own = np.flatnonzero(parts == part)
            run, nth = expand(pieces.lengths[own])
            numbers[pieces.bounds[own][run] + nth] = self._in_part(part, starts[own][run] + nth)
        return numbers

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        """Return these layouts' sizes along `axis`, and 0 for NONE. Raises ValueError if they have no axis."""
        if NONE in (lengths := self._sizes[numbers]):
            raise ValueError(
                f"the field '{self._name}' has no lengths: its sample {np.argmin(lengths):,} is a number, a text, or "
                "a value whose shape only reading tells."
            )
        return np.asarray(lengths)

    def _in_part(self, number: int, places: np.ndarray) -> np.ndarray:
        part, by_record = self._parts[number], self._by_record[number]
        groups, within = part.groups.locate(places)
        numbers: np.ndarray = self._by_group[number][groups]
        if by_record is not None and isinstance(table := part.fields[self._name], FileTable) and table.records:
            records = RecordNumbers(table, table.records).of(groups, table.samples_at(groups, within))
            numbers[records != NONE] = by_record[records[records != NONE]]
        return numbers

    def _of_groups(self, field: FileTable | Column) -> np.ndarray:
        """Number the layout of each group's samples, where they share one."""
        if isinstance(field, Column):
            if isinstance(values := field.values, list):
                return np.asarray(self._numbered(map(_layout_of, values))[field.codes])
            layout = Layout(values.dtype, values.shape[1:]) if isinstance(values, np.ndarray) else _NO_ARRAY
            return np.broadcast_to(self._numbered([layout])[0], len(field.codes))
        stored = np.where(field.file == NONE, ABSENT, field.layout)
        if (records := _listed_records(field)) is not None:
            stored[(field.file != NONE) & (records.form[field.file] != NONE)] = NONE
        steps = field.steps
        return self._renumbered(field, stored, lambda number: _cut(layout_from_text(field.layouts[number]), steps))

    def _of_records(self, field: FileTable | Column) -> np.ndarray | None:
        """Number the layout of each record's sample. An array's follows from its size, and scans find others'."""
        if isinstance(field, Column) or (records := _listed_records(field)) is None:
            return None
        if (shapes := records.shapes) is not None and records.shape is not None:
            return self._renumbered(field, records.shape, lambda number: layout_from_text(shapes[number]))
        forms = [RecordForm(*form) for form in records.forms]
        _, operations = row_slice(field.spec.operations) or (None, ())
        steps = [(operation, None) for operation in operations]

        def layout(code: int) -> Layout | None:
            size, form = divmod(code, len(forms))
            return _cut(forms[form].layout(size), steps) if forms[form].kind == "array" else _NO_ARRAY

        codes = records.sizes.astype(np.int64) * len(forms) + np.repeat(records.form, np.diff(records.bounds))
        return self._renumbered(field, np.where(records.sizes == NULL, ABSENT, codes), layout)

    def _renumbered(self, table: FileTable, codes: np.ndarray, layout_of: Callable[[int], Layout | None]) -> np.ndarray:
        """Number the layouts that these codes stand for. ABSENT stands for the field's `missing`, and NONE stays."""
        distinct = np.unique(codes)
        special = {NONE: None, ABSENT: _missing_layout(table)}
        layouts = (special[code] if code < 0 else layout_of(code) for code in distinct.tolist())
        numbers = self._numbered(layout and _delivered(layout, table.spec.dtype) for layout in layouts)
        return np.asarray(numbers[distinct.searchsorted(codes)])

    def _numbered(self, layouts: Iterable[Layout | None]) -> np.ndarray:
        known = self._numbers
        return np.array([NONE if each is None else known.setdefault(each, len(known)) for each in layouts], np.int32)


def _listed_records(table: FileTable) -> RecordTable | None:
    """Return the field's records if each is one sample, and a group holds a whole list of them."""
    records = table.records
    return records if records and records.row is None and row_slice(table.spec.operations) else None


def _cut(layout: Layout, steps: Steps) -> Layout | None:
    with suppress(CutError):  # reading will report it
        return measure(layout, steps).sample if steps else layout
    return None


def _delivered(layout: Layout, cast: str | None) -> Layout:
    stored = None if layout.dtype is None else native(layout.dtype)
    return Layout(dtype_from_text(cast) if cast else stored, layout.shape)


def _missing_layout(table: FileTable) -> Layout | None:
    if (missing := table.spec.missing) is None:
        return None
    if isinstance(missing, Null):
        return Layout(None, (0,))
    return Layout(table.delivered.dtype, _layout_of(missing).shape or table.delivered.shape)


def _layout_of(value: Any) -> Layout:
    if isinstance(value, np.ndarray):
        return Layout(value.dtype, value.shape)
    return Layout(None, (len(value),)) if isinstance(value, list | tuple) else _NO_ARRAY
