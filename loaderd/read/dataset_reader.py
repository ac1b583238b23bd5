"""Read samples of a declared dataset, field by field, each by the fastest route that gives the right values."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loaderd.arrays.casting import CastError, cast, delivered
from loaderd.arrays.layout import Layout
from loaderd.index.model import Column, Index
from loaderd.index.runs import Runs
from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive
from loaderd.protocol.dtypes import native
from loaderd.protocol.job import Request
from loaderd.read.amplification import amplification_warning
from loaderd.read.cache.shuffle_buffer import open_shuffle_buffers
from loaderd.read.field_reader import FieldReader, open_fields
from loaderd.read.resources import Resources
from loaderd.read.sinks import Sink, Stacked
from loaderd.read.value_reader import SampleRef, Snapshots
from loaderd.storage.prefetch import FAILURES, Prefetch


@dataclass
class _PartSamples:
    """The samples of a batch that lie in one part, and what has been started for them, by field."""

    fields: dict[str, FieldReader | Column]
    rows: np.ndarray
    groups: np.ndarray
    within: np.ndarray
    started: dict[str, list[Prefetch]] = field(default_factory=dict)
    snapshots: dict[str, Snapshots] = field(default_factory=dict)
    buffered: dict[str, np.ndarray] = field(default_factory=dict)  # masks of what comes through the shuffle buffer


@dataclass
class Located:
    """Some samples, and where they lie."""

    indices: np.ndarray
    shares: list[_PartSamples]
    seed: int
    epoch: int
    buffer_places: dict[str, int] = field(default_factory=dict)  # for the fields that use their shuffle buffers
    samples_left: int = 0  # in the epoch, from these on; known only in block order

    def picks(
        self, share: _PartSamples, of: FieldReader, chosen: Any = slice(None)
    ) -> tuple[list[int], list[SampleRef]]:
        """With their rows. They are in the order of the files, so that a decoded chunk serves its neighbours."""
        rows, (groups, samples) = share.rows[chosen], of.wanted(share.groups[chosen], share.within[chosen])
        draws = derive(Purpose.WINDOW, self.seed, self.epoch, self.indices[rows])
        order = np.lexsort((samples, groups))
        return rows[order].tolist(), list(zip(*(a[order].tolist() for a in (groups, samples, draws)), strict=True))


class _Form(NamedTuple):
    stored_dtype: np.dtype
    dtype: np.dtype
    shape: tuple[int, ...]


class DatasetReader:
    def __init__(self, index: Index, resources: Resources, names: Collection[str] | None = None) -> None:
        """`names` limits it to the fields that are wanted, themselves or for their masks and lengths."""
        resources.close_files()  # a file that an earlier index saw may have been replaced, even keeping its stamp
        self._index = index
        self.names = [
            name
            for name in index.parts[0].fields
            if names is None or {name, f"{name}_mask", f"{name}_length"} & {*names}
        ]
        self._parts = open_fields(index, resources, self.names)
        self._buffers = (
            {} if resources.shuffle_buffer_fd is None else open_shuffle_buffers(index, resources.shuffle_buffer_fd)
        )

    def locate(self, indices: np.ndarray, seed: int = 0, epoch: int = 0) -> Located:
        parts, places = self._index.part_runs.locate(self._index.selection.at(indices))
        shares = []
        for part in np.unique(parts).tolist() if len(self._parts) > 1 else [0]:
            rows = np.flatnonzero(parts == part)
            shares.append(_PartSamples(self._parts[part], rows, *self._index.parts[part].groups.locate(places[rows])))
        return Located(indices, shares, seed, epoch)

    def prefetch(self, located: Located, *, in_blocks: bool = False) -> None:
        """Start bringing in what `read` will need."""
        # Fields whose parts differ in shape or stored type are read one by one, and would never use a fetch.
        mixed = {name for name in self.names if len(located.shares) > 1 and not _common_form(name, located)}
        for share in located.shares:
            for name, own in self._file_fields(share.fields):
                if name in mixed and not in_blocks:
                    share.snapshots[name] = own.one_by_one.prefetch(located.picks(share, own)[1])
                    continue
                wanted = own.wanted(share.groups, share.within)
                if name in located.buffer_places and (bypassing := own.in_place.bypassing(wanted)).any():
                    share.buffered[name] = bypassing
                    if not bypassing.all():
                        share.started[name] = own.in_place.prefetch(wanted.part(~bypassing), in_blocks=True).started
                    continue
                prefetched = own.in_place.prefetch(wanted, in_blocks=in_blocks)
                share.started[name] = prefetched.started
                if prefetched.others.any():
                    share.snapshots[name] = own.one_by_one.prefetch(located.picks(share, own, prefetched.others)[1])

    def prefetch_blocks(self, located: Located, new_blocks: Runs, request: Request) -> None:
        """`prefetch` in block order."""
        located.samples_left = request.order.size - request.start
        for name in self._buffers.keys() & {*self.names}:
            fields = (share.fields[name] for share in located.shares)
            bypassing = max(own.in_place.bypass_share() if isinstance(own, FieldReader) else 0 for own in fields)
            if places := self._buffer_places(name, located, request.step, bypassing):
                located.buffer_places[name] = places
        pieces = self._index.part_runs.take(self._index.selection.take(new_blocks)) if new_blocks.count else new_blocks
        parts, starts = self._index.part_runs.locate(pieces.starts)
        for part in np.unique(parts).tolist():
            all_groups = self._index.parts[part].groups
            runs = all_groups.take(Runs.of(starts[parts == part], pieces.lengths[parts == part]))
            groups, within = all_groups.locate(runs.starts)
            for name, own in self._file_fields(self._parts[part]):
                firsts, lasts = own.wanted(groups, within), own.wanted(groups, within + runs.lengths - 1)
                own.in_place.prefetch_runs(firsts, lasts.samples, is_buffered=name in located.buffer_places)
        self.prefetch(located, in_blocks=True)

    def read(self, located: Located, sink: Sink, *, may_lend: bool) -> dict[str, Stacked | list[Any]]:
        """Each field as one array in `sink` where its samples allow that, and otherwise as their values."""
        columns: dict[str, Stacked | list[Any]] = {}
        forms = {name: form for name in self.names if (form := _common_form(name, located))}
        sink.expect(len(located.indices) * sum(math.prod(form.shape) * form.dtype.itemsize for form in forms.values()))
        for name in self.names:
            stacked = self._read_stacked(name, forms[name], located, sink) if name in forms else None
            columns |= self._read_values(name, located, may_lend) if stacked is None else {name: stacked}
        return columns

    def sample(self, index: int, seed: int, epoch: int) -> dict[str, Any]:
        located = self.locate(np.array([index]), seed, epoch)
        columns = (self._read_values(name, located, may_lend=False) for name in self.names)
        return {key: values[0] for column in columns for key, values in column.items()}

    def describe(self, index: int, name: str) -> str:
        """Where a sample's field comes from; or all of its fields, if no such one is read from files."""
        [share] = self.locate(np.array([index])).shares
        named = share.fields.get(name)
        places = [
            own.one_by_one.describe(share.groups.item(), own.wanted(share.groups, share.within).samples.item())
            for _, own in ([(name, named)] if isinstance(named, FieldReader) else self._file_fields(share.fields))
        ]
        return (
            places[0]
            if isinstance(named, FieldReader)
            else f"sample {index}" + f" ({', '.join(places)})" * bool(places)
        )

    def amplification_warnings(self, located: Located, request: Request) -> Iterator[tuple[str, str]]:
        """For the fields whose layout makes scattered samples like these cost many times their size."""
        share, count = located.shares[0], self._index.summary.count
        for name, own in self._file_fields(share.fields):
            sharers = partial(self._buffer_sharers, name, located, request.step) if request.is_in_blocks else None
            if text := amplification_warning(name, own, located.picks(share, own, slice(1))[1][0], count, sharers):
                yield f"waste {name}", text

    def used_library(self) -> bool:
        """Whether anything was decoded since the last call."""
        decoders = [own.decoder for part in self._parts for _, own in self._file_fields(part)]
        used = any(decoder.was_used for decoder in decoders)
        for decoder in decoders:
            decoder.was_used = False
        return used

    def _file_fields(self, fields: dict[str, FieldReader | Column]) -> Iterator[tuple[str, FieldReader]]:
        return ((name, own) for name in self.names if isinstance(own := fields[name], FieldReader))

    def _buffer_places(self, name: str, located: Located, step: int, bypass_share: float) -> int:
        """0 if these samples cannot go through a window."""
        if not bypass_share or (buffer := self._buffers.get(name)) is None:
            return 0
        is_usable = all(_stored(share, name) == buffer.layout for share in located.shares)
        return buffer.places_needed(step, bypass_share) if is_usable else 0

    def _buffer_sharers(self, name: str, located: Located, step: int, bypass_share: float) -> int:
        return self._index.summary.block_length if self._buffer_places(name, located, step, bypass_share) else 1

    def _read_stacked(self, name: str, form: _Form, located: Located, sink: Sink) -> Stacked | None:
        stored_dtype, dtype, shape = form
        stacked, out = sink.allocate(dtype, (len(located.indices), *shape))
        stored = out if stored_dtype == dtype else np.empty(out.shape, stored_dtype)
        try:
            if all(self._fill(name, located, share, stored) for share in located.shares):
                if stored is not out:
                    out[...] = cast(stored, dtype)
                return stacked
        except CastError:
            pass  # reading one by one names the file
        sink.take_back(stacked)
        return None

    def _fill(self, name: str, located: Located, share: _PartSamples, out: np.ndarray) -> bool:
        if isinstance(own := share.fields[name], Column):
            out[share.rows] = own.take(share.groups)
            return True
        wanted, rows, started = own.wanted(share.groups, share.within), share.rows, share.started.pop(name, [])
        if (bypassing := share.buffered.get(name)) is not None:
            is_read = self._read_buffer(name, located, out, rows[bypassing])
            if not (is_read or own.in_place.read_bypassing(wanted.part(bypassing), out, rows[bypassing])):
                return False
            wanted, rows = wanted.part(~bypassing), rows[~bypassing]
        return not len(rows) or own.in_place.read(wanted, out, rows, started)

    def _read_buffer(self, name: str, located: Located, out: np.ndarray, rows: np.ndarray) -> bool:
        buffer, indices, load = self._buffers[name], located.indices[rows], partial(self._load_blocks, name)
        if not buffer.is_worth_loading(located.epoch, indices, located.samples_left):
            return False
        with suppress(*FAILURES):
            return buffer.read(located.epoch, indices, out, rows, located.buffer_places[name], load)
        return False

    def _load_blocks(self, name: str, indices: np.ndarray, out: np.ndarray, rows: np.ndarray) -> bool:
        return all(
            isinstance(own := share.fields[name], FieldReader)
            and _stored(share, name) == self._buffers[name].layout
            and own.in_place.read_bypassing(own.wanted(share.groups, share.within), out, rows[share.rows])
            for share in self.locate(indices).shares
        )

    def _read_values(self, name: str, located: Located, may_lend: bool) -> dict[str, list[Any]]:
        values: list[Any] = [None] * len(located.indices)
        masks = values.copy()
        for share in located.shares:
            if isinstance(own := share.fields[name], Column):
                for row, value in zip(share.rows.tolist(), own.take(share.groups), strict=True):
                    values[row] = delivered(value)
            else:
                rows, picks = located.picks(share, own)
                read = own.one_by_one.read(picks, share.snapshots.pop(name, {}), may_lend=may_lend)
                for row, (value, mask) in zip(rows, read, strict=True):
                    values[row], masks[row] = value, mask
        return {name: values} if masks[0] is None else {name: values, f"{name}_mask": masks}


def _stored(share: _PartSamples, name: str) -> Layout | None:
    return own.in_place.form(share.groups) if isinstance(own := share.fields[name], FieldReader) else None


def _common_form(name: str, located: Located) -> _Form | None:
    forms = {_form(share.fields[name], share.groups) for share in located.shares}
    return forms.pop() if len(forms) == 1 else None


def _form(of: FieldReader | Column, groups: np.ndarray) -> _Form | None:
    if isinstance(of, Column):
        values = of.values
        return _Form(values.dtype, values.dtype, values.shape[1:]) if isinstance(values, np.ndarray) else None
    layout, wanted = of.in_place.form(groups), of.one_by_one.dtype
    if layout is None or layout.dtype is None or (wanted is not None and wanted.kind in "SU"):
        return None
    return _Form(layout.dtype, native(layout.dtype) if wanted is None else wanted, layout.shape)
