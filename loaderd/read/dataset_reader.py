"""Read samples of a declared dataset, field by field, each by the fastest route that gives the right values."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from loaderd.arrays.casting import CastError, cast, delivered
from loaderd.index.model import Column, Index
from loaderd.index.runs import Runs
from loaderd.protocol.requests import Request
from loaderd.read.amplification import BlockOrder, amplification_warning
from loaderd.read.cache.block_cache import ReadBlocks
from loaderd.read.cache.shuffle_buffer import open_shuffle_buffers, samples_per_load
from loaderd.read.field_reader import FieldReader, open_fields
from loaderd.read.limit import UNLIMITED, ReadLimit
from loaderd.read.located import Located, PartSamples, SampleForm, common_form, stored_form
from loaderd.read.records.batch import read_records
from loaderd.read.resources import Resources
from loaderd.read.sinks import Sink, Stacked
from loaderd.read.staleness import StalenessWatch, stale_labels, stale_table
from loaderd.read.value_reader import Value
from loaderd.storage.ranges.prefetch import FAILURES


class DatasetReader:
    """Reads batches of one indexed dataset: `locate` the samples, optionally `prefetch` them, then `read`.

    `names` limits it to the fields that are wanted, themselves or for their masks, lengths and offsets.
    """

    def __init__(self, index: Index, resources: Resources, names: Collection[str] | None = None) -> None:
        resources.close_files()  # a file that an earlier index saw may have been replaced, even keeping its stamp
        self._index = index
        self.names = [name for name in index.parts[0].fields if is_wanted(name, names)]
        self._stackable = [name for name in self.names if name not in index.optional]
        self._warnings: dict[str, str] = {}
        self._staleness_watch = StalenessWatch()
        self._parts = open_fields(index, replace(resources, warnings=self._warnings), self.names)
        self._decoders = [reader.decoder for fields in self._parts for _, reader in self._file_fields(fields)]
        self._group_lengths = [part.groups.usual_length for part in index.parts]
        self._buffers = (
            {} if resources.shuffle_buffer_fd is None else open_shuffle_buffers(index, resources.shuffle_buffer_fd)
        )

    def locate(self, indices: np.ndarray, seed: int = 0, epoch: int = 0, keys: np.ndarray | None = None) -> Located:
        """Find each sample's part and group, without any I/O.

        Its random operations follow from `seed`, `epoch` and its key, which by default is its index.
        """
        places, draws = self._index.selection.at(indices), (seed, epoch, indices if keys is None else keys)
        if len(self._parts) == 1:
            return Located(indices, [self._in_part(0, np.arange(len(places)), places)], *draws)
        parts, places = self._index.part_runs.locate(places)
        rows = {number: np.flatnonzero(parts == number) for number in np.unique(parts).tolist()}
        return Located(indices, [self._in_part(number, own, places[own]) for number, own in rows.items()], *draws)

    def prefetch(self, located: Located, *, in_blocks: bool = False) -> None:
        """Start bringing in what `read` will need."""
        # Fields whose parts differ in shape or stored type are read one by one, and would never use a fetch.
        mixed = {name for name in self.names if len(located.parts) > 1 and not common_form(name, located)}
        mixed.update(self._index.optional)
        for part in located.parts:
            for name, reader in self._file_fields(part.fields):
                if name in mixed and not (in_blocks or reader.has_records):
                    part.snapshots[name] = reader.one_by_one.prefetch(located.sample_refs(part, reader)[1])
                    continue
                wanted = reader.wanted(part.groups, part.within)
                if name in located.buffer_places and (bypassing := reader.in_place.bypassing(wanted)).any():
                    part.buffered[name] = bypassing
                    if not bypassing.all():
                        part.started[name] = reader.in_place.prefetch(wanted.select(~bypassing), in_blocks=True).started
                    continue
                prefetched = reader.in_place.prefetch(wanted, in_blocks=in_blocks)
                part.started[name] = prefetched.started
                if prefetched.others.any():
                    _, refs = located.sample_refs(part, reader, prefetched.others)
                    part.snapshots[name] = reader.one_by_one.prefetch(refs)

    def prefetch_blocks(self, located: Located, new_blocks: Runs, request: Request) -> None:
        """Start reading `new_blocks`, the blocks that this request brings into the shuffle, and then its own samples.

        This replaces `prefetch` in block order. It also decides which fields go through their shuffle buffers.
        """
        located.samples_left = request.order.size - request.start
        for name in self._buffers.keys() & {*self.names}:
            fields = (part.fields[name] for part in located.parts)
            bypass_share = max(each.in_place.bypass_share() if isinstance(each, FieldReader) else 0 for each in fields)
            if places := self._buffer_places(name, located, request.step, bypass_share):
                located.buffer_places[name] = places
        for number, groups, within, lengths in self._index.runs_by_part(new_blocks) if new_blocks.count else ():
            for name, reader in self._file_fields(self._parts[number]):
                firsts, lasts = reader.wanted(groups, within), reader.wanted(groups, within + lengths - 1)
                reader.in_place.prefetch_runs(firsts, lasts.samples, is_buffered=name in located.buffer_places)
        self.prefetch(located, in_blocks=True)

    def read(
        self, located: Located, sink: Sink, *, may_lend: bool, limit: ReadLimit = UNLIMITED
    ) -> dict[str, Stacked | Sequence[Any]]:
        """Read every field: as one stacked array in `sink` where its samples allow that, otherwise as a list.

        With `may_lend`, the result is only for collating. Arrays in a list may be read-only views of the decoded cache,
        and records may come as `Ragged` or `ByteStrings`.
        """
        self.watch_staleness(located)
        columns: dict[str, Stacked | Sequence[Any]] = {}
        forms = {name: form for name in self._stackable if (form := common_form(name, located))}
        rows = len(located.indices)
        sizes = {name: rows * math.prod(form.shape) * form.dtype_in(sink).itemsize for name, form in forms.items()}
        limit.add_bytes(sum(sizes.values()))
        sink.expect(sum(sizes.values()))
        for name in self.names:
            if name in forms and (stacked := self._read_stacked(name, forms[name], located, sink, limit)):
                columns[name] = stacked
            elif name not in forms and (
                records := self._read_records(name, located, sink if may_lend else None, limit)
            ):
                columns[name] = records
            else:
                limit.add_bytes(-sizes.get(name, 0))  # its values are counted instead
                columns |= self._read_values(name, located, may_lend, limit)
        return columns

    def sample(self, index: int, seed: int, epoch: int, key: int | None = None) -> dict[str, Any]:
        """Read one sample, as a dict of its fields and their masks."""
        located = self.locate(np.array([index]), seed, epoch, None if key is None else np.array([key]))
        self.watch_staleness(located)
        columns = (self._read_values(name, located, may_lend=False) for name in self.names)
        return {name: values[0] for column in columns for name, values in column.items()}

    def read_part(
        self,
        name: str,
        located: Located,
        part: PartSamples,
        may_lend: bool,
        limit: ReadLimit,
        spans: dict[int, slice] | None = None,
    ) -> dict[int, Value]:
        """Read a field of one part's samples one by one: all of each, or its span along the first axis.

        Returns their values and masks. Those and `spans` go by the samples' rows in the batch.
        """
        if isinstance(reader := part.fields[name], Column):
            cells = zip(part.rows.tolist(), reader.take(part.groups), strict=True)
            return {row: (delivered(cell[spans[row]] if spans else cell), None) for row, cell in cells}
        rows, refs = located.sample_refs(part, reader)
        snapshots, own = part.snapshots.pop(name, {}), [spans[row] for row in rows] if spans else None
        with reader.holding(reader.wanted(part.groups, part.within), self._chunk_buffer(name, located, part)):
            read = reader.one_by_one.read(refs, snapshots, may_lend=may_lend, limit=limit, spans=own)
        return dict(zip(rows, read, strict=True))

    def describe(self, index: int, name: str) -> str:
        """Say which file a sample's field comes from, for an error message.

        If `name` is no field that is read from files, all of the sample's files are listed.
        """
        [part] = self.locate(np.array([index])).parts

        def place(reader: FieldReader) -> str:
            sample = reader.wanted(part.groups, part.within).samples.item()
            return reader.one_by_one.describe(part.groups.item(), sample)

        if isinstance(named := part.fields.get(name), FieldReader):
            return place(named)
        places = [place(reader) for _, reader in self._file_fields(part.fields)]
        return f"sample {index}" + f" ({', '.join(places)})" * bool(places)

    def amplification_warnings(
        self, located: Located, request: Request, disk_cache_bytes: int
    ) -> Iterator[tuple[str, str]]:
        """Yield a topic and a warning for each field where scattered samples like these cost many times their size."""
        part, count = located.parts[0], self._index.selection.count
        for name, reader in self._file_fields(part.fields):
            _, [ref] = located.sample_refs(part, reader, slice(1))
            per_load = samples_per_load(self._index, name, stored_form(part, name))
            places = partial(self._buffer_places, name, located, request.step)
            is_possible = request.indices is None and not self._index.packing
            blocks = BlockOrder(request.is_in_blocks, is_possible, per_load, places)
            if text := amplification_warning(name, reader, ref, count, blocks, disk_cache_bytes):
                yield f"amplification {name}", text

    def watch_staleness(self, located: Located) -> None:
        """Now and then, warn if the table or the labels of these samples have changed since they were indexed."""
        if not self._staleness_watch.is_due(located.epoch):
            return
        for part in located.parts:
            self._warnings.update(stale_table(part.indexed))
            for name, reader in self._file_fields(part.fields):
                self._warnings.update(stale_labels(name, reader.table, part.groups))

    def take_warnings(self) -> list[tuple[str, str]]:
        """Return each topic and warning that reading has raised since the last call."""
        taken = list(self._warnings.items())
        self._warnings.clear()
        return taken

    def used_library(self) -> bool:
        """Return whether a format's library has decoded anything since the last call."""
        used = [decoder for decoder in self._decoders if decoder.was_used]
        for decoder in used:
            decoder.was_used = False
        return bool(used)

    def _in_part(self, number: int, rows: np.ndarray, places: np.ndarray) -> PartSamples:
        indexed = self._index.parts[number]
        make = partial(PartSamples, number, indexed, self._parts[number], rows)
        if length := self._group_lengths[number]:  # a tenth of the cost of a search
            return make(groups := places // length, places - groups * length)
        return make(*indexed.groups.locate(places))

    def _file_fields(self, fields: dict[str, FieldReader | Column]) -> Iterator[tuple[str, FieldReader]]:
        return ((name, reader) for name in self.names if isinstance(reader := fields[name], FieldReader))

    def _buffer_places(self, name: str, located: Located, step: int, bypass_share: float) -> int:
        """Count the shuffle-buffer places that this field needs. Returns 0 if these samples cannot use the buffer."""
        if not bypass_share or (buffer := self._buffers.get(name)) is None:
            return 0
        is_usable = all(stored_form(part, name) == buffer.layout for part in located.parts)
        return buffer.places_needed(step, bypass_share) if is_usable else 0

    def _read_stacked(
        self, name: str, form: SampleForm, located: Located, sink: Sink, limit: ReadLimit
    ) -> Stacked | None:
        """Read a field in place, into one array of `sink`. Returns None if it must be read one by one instead."""
        stored_dtype, dtype, shape = form.stored_dtype, form.dtype_in(sink), form.shape
        stacked, out = sink.allocate(dtype, (len(located.indices), *shape))
        stored = out if stored_dtype == dtype else np.empty(out.shape, stored_dtype)
        try:
            if all(self._fill(name, located, part, stored, limit) for part in located.parts):
                if stored is not out:
                    out[...] = cast(stored, dtype)
                return stacked if dtype == form.dtype else stacked.widened(form.dtype)
        except CastError:
            pass  # reading one by one names the file
        sink.take_back(stacked)
        return None

    def _fill(self, name: str, located: Located, part: PartSamples, out: np.ndarray, limit: ReadLimit) -> bool:
        """Read one part's samples into their rows of `out`, and return whether that worked."""
        if isinstance(reader := part.fields[name], Column):
            out[part.rows] = reader.take(part.groups)
            return True
        if reader.has_fixed_size:
            places, refs = located.sample_refs(part, reader)
            return reader.one_by_one.read_into(refs, part.snapshots.pop(name, {}), out, places, limit)
        wanted, rows, started = reader.wanted(part.groups, part.within), part.rows, part.started.pop(name, [])
        if (bypassing := part.buffered.get(name)) is not None:
            is_read = self._read_buffer(name, located, out, rows[bypassing])
            if not (is_read or reader.in_place.read_bypassing(wanted.select(bypassing), out, rows[bypassing])):
                return False
            wanted, rows = wanted.select(~bypassing), rows[~bypassing]
        return not len(rows) or reader.in_place.read(wanted, out, rows, started)

    def _read_buffer(self, name: str, located: Located, out: np.ndarray, rows: np.ndarray) -> bool:
        buffer, indices, load = self._buffers[name], located.indices[rows], partial(self._load_blocks, name)
        if not buffer.is_worth_loading(located.epoch, indices, located.samples_left):
            return False
        with suppress(*FAILURES):
            return buffer.read(located.epoch, indices, out, rows, located.buffer_places[name], load)
        return False

    def _load_blocks(self, name: str, indices: np.ndarray, out: np.ndarray, rows: np.ndarray) -> bool:
        return all(
            isinstance(reader := part.fields[name], FieldReader)
            and stored_form(part, name) == self._buffers[name].layout
            and reader.in_place.read_bypassing(reader.wanted(part.groups, part.within), out, rows[part.rows])
            for part in self.locate(indices).parts
        )

    def _chunk_buffer(self, name: str, located: Located, part: PartSamples) -> ReadBlocks | None:
        if (places := located.buffer_places.get(name)) and (buffer := self._buffers[name]).layout is None:
            return partial(buffer.read_chunks, located.epoch, places, part.number)
        return None

    def _read_records(self, name: str, located: Located, sink: Sink | None, limit: ReadLimit) -> Sequence[Any] | None:
        """Read a field's records all at once. Returns None if its samples are anything else, or if that fails."""
        parts = []
        for part in located.parts:
            if not isinstance(reader := part.fields[name], FieldReader):
                return None
            wanted, buffer = reader.wanted(part.groups, part.within), self._chunk_buffer(name, located, part)
            if (records := reader.batch_records(wanted, buffer)) is None:
                return None
            parts.append((part.rows, records))
        return read_records(parts, sink, limit)

    def _read_values(
        self, name: str, located: Located, may_lend: bool, limit: ReadLimit = UNLIMITED
    ) -> dict[str, list[Any]]:
        values: list[Any] = [None] * len(located.indices)
        masks = values.copy()
        for part in located.parts:
            for row, read in self.read_part(name, located, part, may_lend, limit).items():
                values[row], masks[row] = read
        return {name: values} if masks[0] is None else {name: values, f"{name}_mask": masks}


def is_wanted(name: str, names: Collection[str] | None) -> bool:
    """Whether a batch of these `names` needs the field, itself or for what is derived from it. None wants all."""
    return names is None or not {name, f"{name}_mask", f"{name}_length", f"{name}_offsets"}.isdisjoint(names)
