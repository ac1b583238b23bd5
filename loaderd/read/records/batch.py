"""Read all of a batch's records at once, where each sample is just a record or a small file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from loaderd.arrays.casting import cast, delivered
from loaderd.arrays.layout import Layout
from loaderd.arrays.ragged import Ragged
from loaderd.formats.records import NULL, RecordForm
from loaderd.index.model import NONE, FileTable
from loaderd.index.operations import row_slice
from loaderd.protocol.declaration import Pick
from loaderd.protocol.dtypes import dtype_from_text, native
from loaderd.protocol.parcel import ByteStrings
from loaderd.read.cache.block_cache import ReadBlocks
from loaderd.read.in_place.base import FieldSamples
from loaderd.read.limit import ReadLimit
from loaderd.read.records.values import RecordValues
from loaderd.read.sinks import Sink, SlotSink
from loaderd.storage.byte_runs import end_to_end
from loaderd.storage.ranges.reader import Pieces
from loaderd.system.sizes import DECODED_LIMIT

_BYTE = np.dtype(np.uint8)


class BatchRecords(NamedTuple):
    """One part's samples as pieces of bytes, with what is needed to copy them and to make their values."""

    form: RecordForm
    parse: Callable[[bytes], Any]
    dtype: str | None  # to cast to
    pieces: Pieces
    gather: Callable[[Pieces, np.ndarray, np.ndarray], bool]
    lend: Callable[[Pieces], tuple[np.ndarray, np.ndarray] | None] = lambda _: None
    prefetch: Callable[[Pieces], None] = lambda _: None


def as_records(
    table: FileTable, values: RecordValues, wanted: FieldSamples, buffer: ReadBlocks | None
) -> BatchRecords | None:
    """Describe samples that are records of one form, whole or cut by `[:n]`. Returns None for any others."""
    records, spec, numbers = table.records, table.spec, values.gatherer.numbers(wanted)
    if records is None or records.steps or NONE in numbers or NULL in records.sizes[numbers]:
        return None
    pieces = values.gatherer.pieces(numbers)
    if np.ptp(forms := records.form[pieces.files]):
        return None
    form, parse = values.forms[forms.item(0)], values.parsers[forms.item(0)]
    match row_slice(spec.operations):
        case (_, []):
            pass
        case (_, [Pick(slice(start=None | 0, stop=int(most), step=None | 1))]) if most >= 0 and form.is_ragged:
            pieces = pieces._replace(sizes=pieces.sizes.clip(0, min(most * form.step.nbytes, DECODED_LIMIT)))
        case _:
            return None
    gatherer = values.gatherer
    gather = partial(gatherer.gather, buffer=buffer)
    return BatchRecords(form, parse, spec.dtype, pieces, gather, gatherer.lend, gatherer.prefetch_pieces)


def read_records(
    parts: Sequence[tuple[np.ndarray, BatchRecords]], sink: Sink | None, limit: ReadLimit
) -> Sequence[Any] | None:
    """Return the values of each part's records, at its rows of the batch, or None if they must be read one by one.

    With a `sink`, the result is only for collating: it may be Ragged, or ByteStrings that already lie in the slot.
    """
    form, dtype = parts[0][1].form, parts[0][1].dtype
    if any((own.form, own.dtype) != (form, dtype) for _, own in parts):
        return None
    sizes = np.empty(sum(len(rows) for rows, _ in parts), np.int64)
    for rows, own in parts:
        sizes[rows] = own.pieces.sizes
    bounds = end_to_end(sizes)
    limit.add_bytes(total := bounds.item(-1))

    def gather(memory: np.ndarray) -> bool:
        return all(own.gather(own.pieces, memory, bounds[rows]) for rows, own in parts)

    if form.kind == "bytes" and dtype is None and isinstance(sink, SlotSink):
        stacked, memory = sink.allocate(_BYTE, (total,))
        if gather(memory):
            return ByteStrings(stacked.handle, sizes)
        sink.take_back(stacked)
    elif sink and len(parts) == 1 and (lent := _lent(parts[0][1])):
        return lent
    elif gather(memory := np.empty(total, _BYTE)):
        with suppress(ValueError):  # reading one by one names the record
            values = _values(parts, memory, bounds, dtype_from_text(dtype) if dtype else None)
            return values if sink is not None or values is None else list(values)
    limit.add_bytes(-total)
    return None


def _lent(records: BatchRecords) -> Ragged | None:
    """Return ragged arrays as views of the decoded cache, if it has them all and they need no cast."""
    form = records.form
    if form.is_ragged and records.dtype in (None, form.dtype) and (found := records.lend(records.pieces)):
        return Ragged(*found, records.pieces.sizes // form.step.nbytes, form.step)
    return None


def _values(
    parts: Sequence[tuple[np.ndarray, BatchRecords]], memory: np.ndarray, bounds: np.ndarray, dtype: np.dtype | None
) -> Sequence[Any] | None:
    form = parts[0][1].form
    if form.shape and 0 not in form.shape and (dtype is None or dtype.kind not in "SU"):
        stored, bounds = memory.view(dtype_from_text(form.dtype)), bounds // form.step.nbytes
        steps = cast(stored, native(stored.dtype) if dtype is None else dtype)
        step = Layout(steps.dtype, form.step.shape)
        return Ragged(steps.view(_BYTE), bounds[:-1] * step.nbytes, np.diff(bounds), step)
    content, spans = memory.data, list(pairwise(bounds.tolist()))
    values: list[Any] = [None] * len(spans)
    for rows, own in parts:
        for row in rows.tolist():
            values[row] = own.parse(content[slice(*spans[row])].tobytes())
    if all(type(value) is str for value in values):
        if dtype is None:
            return values
        if dtype.kind in "biuf":
            return list(cast(np.array(values), dtype))
    return None if any(value is None for value in values) else [delivered(value, dtype) for value in values]
