"""A batch's samples once they have been looked up in the index, and the form that a field's have in common."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.index.model import Column, PartIndex
from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive
from loaderd.protocol.dtypes import is_widening, native
from loaderd.read.field_reader import FieldReader
from loaderd.read.sinks import Sink
from loaderd.read.value_reader import SampleRef, Snapshots
from loaderd.storage.ranges.prefetch import Prefetch


@dataclass
class PartSamples:
    """The samples of a batch that lie in one part, and the reads that have been started for each field."""

    number: int
    indexed: PartIndex
    fields: dict[str, FieldReader | Column]
    rows: np.ndarray  # in the batch
    groups: np.ndarray
    within: np.ndarray  # each sample's number within its group
    started: dict[str, list[Prefetch]] = field(default_factory=dict)
    snapshots: dict[str, Snapshots] = field(default_factory=dict)
    buffered: dict[str, np.ndarray] = field(default_factory=dict)  # masks of what comes through the shuffle buffer


@dataclass
class Located:
    """A batch's samples, looked up in the index and split by part. It carries prefetches from `prefetch` to `read`."""

    indices: np.ndarray
    parts: list[PartSamples]
    seed: int
    epoch: int
    keys: np.ndarray  # with those two, each decides its sample's random windows and crops
    buffer_places: dict[str, int] = field(default_factory=dict)  # for the fields that use their shuffle buffers
    samples_left: int = 0  # in the epoch, from these on; known only in block order

    def sample_refs(
        self, part: PartSamples, reader: FieldReader, chosen: Any = slice(None)
    ) -> tuple[list[int], list[SampleRef]]:
        """Return the chosen samples' rows in the batch, and the references that `ValueReader` reads them by.

        Both are in the order of the files, so that a decoded chunk serves its neighbours.
        """
        rows, (groups, samples) = part.rows[chosen], reader.wanted(part.groups[chosen], part.within[chosen])
        draws = derive(Purpose.WINDOW, self.seed, self.epoch, self.keys[rows])
        order = np.lexsort((samples, groups))
        return rows[order].tolist(), list(zip(*(a[order].tolist() for a in (groups, samples, draws)), strict=True))


class SampleForm(NamedTuple):
    """The stored type, delivered type and shape that all of a field's samples in a batch have."""

    stored_dtype: np.dtype
    dtype: np.dtype
    shape: tuple[int, ...]

    def dtype_in(self, sink: Sink) -> np.dtype:
        """Return the type that the samples have in `sink`: the narrow one, if widening is left to the client."""
        is_left = sink.client_widens and is_widening(self.stored_dtype, self.dtype)
        return native(self.stored_dtype) if is_left else self.dtype


def stored_form(part: PartSamples, name: str) -> Layout | None:
    return reader.in_place.form(part.groups) if isinstance(reader := part.fields[name], FieldReader) else None


def common_form(name: str, located: Located) -> SampleForm | None:
    forms = {_form(part.fields[name], part.groups) for part in located.parts}
    return forms.pop() if len(forms) == 1 else None


def _form(reader: FieldReader | Column, groups: np.ndarray) -> SampleForm | None:
    if isinstance(reader, Column):
        values = reader.values
        return SampleForm(values.dtype, values.dtype, values.shape[1:]) if isinstance(values, np.ndarray) else None
    layout, dtype = reader.form(groups), reader.one_by_one.dtype
    if layout is None or layout.dtype is None or (dtype is not None and dtype.kind in "SU"):
        return None
    return SampleForm(layout.dtype, native(layout.dtype) if dtype is None else dtype, layout.shape)
