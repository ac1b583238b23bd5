"""Read the rows of a packed dataset. Of each sample, only the part that a row holds is read."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loaderd.arrays.casting import CastError, cast
from loaderd.errors import DataError, examples
from loaderd.index.model import Index, Packing, layout_from_text
from loaderd.index.runs import expand
from loaderd.protocol.declaration import PACKING_FIELDS, SEGMENT_IDS
from loaderd.protocol.dtypes import dtype_from_text
from loaderd.protocol.requests import Request
from loaderd.read.dataset_reader import DatasetReader, is_wanted
from loaderd.read.field_reader import FieldReader
from loaderd.read.limit import UNLIMITED, ReadLimit
from loaderd.read.located import Located, PartSamples
from loaderd.read.records.batch import BatchRecords
from loaderd.read.resources import Resources
from loaderd.read.sinks import PrivateSink, Sink, Stacked
from loaderd.storage.byte_runs import copy_pieces, end_to_end
from loaderd.storage.ranges.reader import Pieces

PREFETCHED_ROWS = 16  # the one-by-one route prefetches whole samples, so it leaves out those longer than this
_COUNTER = np.dtype(np.int32)


class Segments(NamedTuple):
    """The stretches of samples that fill a batch's rows, in order. All count steps along the samples' first axis."""

    skipped: np.ndarray  # of the sample, which earlier rows hold
    lengths: np.ndarray
    places: np.ndarray  # in the batch's rows laid end to end
    ids: np.ndarray  # from 1 in each row
    sample_lengths: np.ndarray


@dataclass
class LocatedRows:
    """A batch's rows, looked up in the index. `samples` has an entry for each of the segments."""

    indices: np.ndarray
    segments: Segments
    samples: Located
    ranges: dict[tuple[str, int], BatchRecords | None]  # by field and part: the segments' bytes, if they are known


class PackedReader:
    """Reads batches of packed rows, with the steps and the arguments of a `DatasetReader`."""

    def __init__(self, index: Index, packing: Packing, resources: Resources, names: Collection[str] | None) -> None:
        self._packing, self._samples = packing, DatasetReader(index, resources, names)
        self._steps = {name: layout_from_text(packing.steps[name]) for name in self._samples.names}
        self._counters = [name for name in PACKING_FIELDS if is_wanted(name, names)]
        self.take_warnings, self.used_library = self._samples.take_warnings, self._samples.used_library

    def locate(self, indices: np.ndarray, seed: int = 0, epoch: int = 0, keys: np.ndarray | None = None) -> LocatedRows:
        """Find the segments of these rows. Random windows ignore `keys`, so that the parts of a cut sample agree."""
        packing, length = self._packing, self._packing.length
        row_starts = packing.rows.at(indices) * length
        first = packing.places.searchsorted(row_starts, "right") - 1  # no row begins with padding
        row, nth = expand(packing.places.searchsorted(row_starts + length) - first)
        entries = first[row] + nth
        starts, whole = packing.places[entries] - row_starts[row], packing.lengths[entries].astype(np.int64)
        begins, ends = np.maximum(starts, 0), np.minimum(starts + whole, length)
        segments = Segments(begins - starts, ends - begins, row * length + begins, nth + 1, whole)
        samples = self._samples.locate(packing.samples[entries].astype(np.int64), seed, epoch)
        ranges = {(name, part.number): _ranges(part, name, segments) for name in self._steps for part in samples.parts}
        return LocatedRows(indices, segments, samples, ranges)

    def prefetch(self, located: LocatedRows) -> None:
        for name in self._steps:
            for part in located.samples.parts:
                if ranges := located.ranges[name, part.number]:
                    ranges.prefetch(ranges.pieces)
                elif isinstance(reader := part.fields[name], FieldReader):
                    is_short = located.segments.sample_lengths[part.rows] <= PREFETCHED_ROWS * self._packing.length
                    _, refs = located.samples.sample_refs(part, reader, is_short)
                    part.snapshots[name] = reader.one_by_one.prefetch(refs)

    def read(
        self, located: LocatedRows, sink: Sink, *, may_lend: bool, limit: ReadLimit = UNLIMITED
    ) -> dict[str, Stacked | Sequence[Any]]:
        """Read every field, each as one array in `sink`."""
        self._samples.watch_staleness(located.samples)
        segments, shape = located.segments, (len(located.indices), self._packing.length)
        gaps = _gaps(segments, steps := shape[0] * shape[1])
        step_bytes = sum(step.nbytes for step in self._steps.values()) + len(self._counters) * _COUNTER.itemsize
        limit.add_bytes(size := steps * step_bytes)
        sink.expect(size)
        columns: dict[str, Stacked | Sequence[Any]] = {}
        for name, step in self._steps.items():
            assert step.dtype is not None
            columns[name], out = sink.allocate(step.dtype, (*shape, *step.shape))
            _pad(out := out.reshape(steps, *step.shape), gaps, self._packing.fills[name])
            for part in located.samples.parts:
                self._fill(name, located, part, out, limit)
        for name in self._counters:
            columns[name], out = sink.allocate(_COUNTER, shape)
            out[...] = _spread(segments.ids, segments, shape) if name == SEGMENT_IDS else _positions(segments, shape)
            _pad(out.reshape(steps), gaps, 0)
        return columns

    def sample(self, index: int, seed: int, epoch: int, key: int | None = None) -> dict[str, Any]:
        """Read one row, as a dict of its fields."""
        columns = self.read(self.locate(np.array([index]), seed, epoch), PrivateSink(), may_lend=False)
        return {name: column.handle[0] for name, column in columns.items() if isinstance(column, Stacked)}

    def describe(self, index: int, name: str) -> str:
        """Say which samples a row holds, for an error message."""
        samples = self.locate(np.array([index])).samples.indices.tolist()
        return f"packed row {index} of " + examples((self._samples.describe(n, name) for n in samples), len(samples))

    def amplification_warnings(
        self, located: LocatedRows, request: Request, disk_cache_bytes: int
    ) -> Iterator[tuple[str, str]]:
        return self._samples.amplification_warnings(located.samples, request, disk_cache_bytes)

    def _fill(self, name: str, located: LocatedRows, part: PartSamples, out: np.ndarray, limit: ReadLimit) -> None:
        """Read one part's segments to their places in `out`: all at once by their bytes, or else one by one."""
        skipped, lengths, places, _, _ = located.segments
        if (ranges := located.ranges[name, part.number]) and _gather(ranges, out, places[part.rows]):
            return
        spans = {row: slice(start := skipped.item(row), start + lengths.item(row)) for row in part.rows.tolist()}
        for row, (value, _) in self._samples.read_part(name, located.samples, part, True, limit, spans).items():
            given, into = np.asarray(value), out[places[row] : places[row] + lengths[row]]
            if (given.dtype, given.shape) != (into.dtype, into.shape):
                cause = f"it gives {given.dtype} {given.shape} where {into.dtype} {into.shape} was packed"
                where = self._samples.describe(located.samples.indices.item(row), name)
                raise DataError(where, cause, "If it has changed, make a new Loader")
            into[...] = given


def open_reader(
    index: Index, resources: Resources, names: Collection[str] | None = None
) -> DatasetReader | PackedReader:
    """Return the reader of what the dataset's indices stand for."""
    if index.packing:
        return PackedReader(index, index.packing, resources, names)
    return DatasetReader(index, resources, names)


def _ranges(part: PartSamples, name: str, segments: Segments) -> BatchRecords | None:
    """Return the bytes of a part's segments, or None if the index does not have them."""
    if not isinstance(reader := part.fields[name], FieldReader):
        return None
    if (records := reader.array_records(reader.wanted(part.groups, part.within))) is None:
        return None
    size, (files, offsets, _) = records.form.step.nbytes, records.pieces
    skipped, sizes = segments.skipped[part.rows] * size, segments.lengths[part.rows] * size
    return records._replace(pieces=Pieces(files, offsets + skipped, sizes))


def _gather(records: BatchRecords, out: np.ndarray, places: np.ndarray) -> bool:
    """Copy records to these places along the first axis of `out`, cast to its type. Returns whether that worked."""
    memory, size, pieces = out.reshape(-1).view(np.uint8), out[0].nbytes, records.pieces
    if (step := records.form.step).dtype == out.dtype:
        return records.gather(pieces, memory, places * size)
    bounds = end_to_end(pieces.sizes)
    if records.gather(pieces, stored := np.empty(bounds[-1], np.uint8), bounds[:-1]):
        with suppress(CastError):  # reading one by one names the file
            converted = cast(stored.view(dtype_from_text(records.form.dtype)), out.dtype)
            bounds = bounds // step.nbytes * size
            copy_pieces(converted.view(np.uint8), bounds[:-1], memory, places * size, np.diff(bounds))
            return True
    return False


def _gaps(segments: Segments, steps: int) -> list[slice]:
    """List the stretches of a batch of so many steps that no segment fills."""
    starts, stops = segments.places + segments.lengths, np.append(segments.places[1:], steps)
    return list(map(slice, starts[starts < stops].tolist(), stops[starts < stops].tolist()))


def _pad(out: np.ndarray, gaps: list[slice], fill: Any) -> None:
    for gap in gaps:
        out[gap] = fill


def _spread(values: np.ndarray, segments: Segments, shape: tuple[int, int]) -> np.ndarray:
    """Repeat each segment's value up to the next segment, in the narrowest type that holds a row's length."""
    counts = np.diff(segments.places, append=shape[0] * shape[1])
    return values.astype(np.min_scalar_type(shape[1])).repeat(counts).reshape(shape)


def _positions(segments: Segments, shape: tuple[int, int]) -> np.ndarray:
    starts = _spread(segments.places % shape[1], segments, shape)
    return np.asarray(np.subtract(np.arange(shape[1], dtype=starts.dtype), starts, out=starts))
