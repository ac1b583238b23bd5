"""Make the values of a field's records, one at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from loaderd.arrays.casting import array_of_numbers
from loaderd.arrays.lazy import LazyList
from loaderd.formats.records import NULL, Absent, BadValue, RecordForm
from loaderd.formats.registry import source_type
from loaderd.index.model import NONE, FileTable, RecordTable
from loaderd.protocol.declaration import Null
from loaderd.read.cache.block_cache import ReadBlocks
from loaderd.read.decoder import Decoder
from loaderd.read.in_place.base import FieldSamples
from loaderd.read.records.gather import RecordGatherer
from loaderd.storage.byte_runs import end_to_end


class RecordValues:
    """Gives `ValueReader` a file's records as a lazy list."""

    def __init__(self, table: FileTable, records: RecordTable, gatherer: RecordGatherer, decoder: Decoder) -> None:
        self._table, self._records, self.gatherer, self._decoder = table, records, gatherer, decoder
        self.forms = [RecordForm(*form) for form in records.forms]
        self.parsers = [source_type(table.spec.format).parser_of(form, table.spec.options) for form in self.forms]
        self._held: dict[int, memoryview] = {}

    def are_in(self, group: int) -> bool:
        """Whether the group's file holds records, and not an ordinary array."""
        return bool(self._records.form[self._table.file[group]] != NONE)

    def are_null(self, wanted: FieldSamples) -> np.ndarray:
        """Return a mask of the samples whose records are known to be null without reading them."""
        is_null = (numbers := self.gatherer.numbers(wanted)) != NONE
        is_null[is_null] = self._records.sizes[numbers[is_null]] == NULL
        return np.asarray(is_null)

    def value(self, group: int) -> Any:
        """Return the group's list, or its one record."""
        file, records = self._table.file.item(group), self._records
        numbers = range(records.bounds.item(file), records.bounds.item(file + 1))
        fetch = partial(self._record, self.parsers[records.form.item(file)])
        whole = LazyList(fetch, partial(self._list, group, fetch), numbers)
        return whole if records.row is None else whole[records.row.item(group)]

    def name(self, group: int, sample: int) -> str:
        """Name the row or line that a sample is cut from. Returns "" if there is no single one."""
        number = self.gatherer.numbers(FieldSamples(np.array([group]), np.array([sample]))).item()
        return "" if number == NONE else self._name(group, number)

    @contextmanager
    def holding(self, numbers: np.ndarray, buffer: ReadBlocks | None = None) -> Iterator[None]:
        """Read these records together, for the values that are made during a block."""
        numbers = np.unique(numbers[numbers != NONE])
        pieces, held = self.gatherer.pieces(numbers), self._held
        bounds = end_to_end(pieces.sizes)
        if self.gatherer.gather(pieces, memory := np.empty(bounds[-1], np.uint8), bounds[:-1], buffer):
            parts = map(memory.data.__getitem__, map(slice, bounds[:-1].tolist(), bounds[1:].tolist()))
            self._held = dict(zip(numbers.tolist(), parts, strict=True))
        try:
            yield
        finally:
            self._held = held

    def _record(self, parse: Callable[[bytes], Any], number: int) -> Any:
        if self._records.sizes[number] == NULL:
            raise Absent("it is null")
        held = self._held.get(number)
        value = parse(self.gatherer.content(number) if held is None else held.tobytes())
        if value is None and (self._table.spec.missing is not None or self._table.spec.dtype):
            raise Absent("it is null")
        return value

    def _list(self, group: int, fetch: Callable[[int], Any], numbers: range) -> Any:
        values, missing = [], self._table.spec.missing
        with self.holding(np.array(numbers, np.int64)):
            for number in numbers:
                try:
                    values.append(fetch(number))
                except BadValue as error:
                    if missing is None or not isinstance(error, Absent):
                        raise BadValue(f"in {self._name(group, number)}, {error}", error.remedy) from None
                    values.append(None if isinstance(missing, Null) else missing)
        return values if (array := array_of_numbers(values)) is None else array

    def _name(self, group: int, number: int) -> str:
        row = number - self._records.bounds.item(self._table.file.item(group))
        return self._decoder.name_record(group, row, self._records.starts.item(number))
