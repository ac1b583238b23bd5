"""The index: a few flat arrays that every worker maps and none copies.

A part's samples fall into *groups*. A group is one pairing of stored values, one for each field; it holds a single
sample, or all the rows or windows of those values.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.index.runs import Runs
from loaderd.order.mixing import Mixture
from loaderd.protocol.declaration import FileField, Key, Operation
from loaderd.protocol.dtypes import dtype_from_text, dtype_to_text
from loaderd.protocol.parcel import portable
from loaderd.protocol.requests import Summary
from loaderd.storage.archives.directory import Directory
from loaderd.storage.archives.members import Members
from loaderd.storage.objects.store import Bucket

NONE = -1  # in any array of numbers below: there is no such thing


@portable
@dataclass(frozen=True)
class Texts:
    """Many strings in one byte array, without a Python object for each."""

    blob: np.ndarray
    bounds: np.ndarray
    prefix: str = ""  # a folder for those that are relative paths

    @staticmethod
    def of(texts: Iterable[str]) -> Texts:
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
        bounds = np.cumsum(np.fromiter(map(len, [b"", *encoded]), np.int64))
        return Texts(np.frombuffer(b"".join(encoded), np.uint8), narrowed(bounds))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, number: int) -> str:
        number = int(number)  # a narrowed one would overflow
        text = str(self.blob.data[self.bounds.item(number) : self.bounds.item(number + 1)], "utf-8", "surrogatepass")
        return text if text.startswith("/") else self.prefix + text

    def encoded(self) -> list[bytes]:
        """Return every string as bytes, without the prefix."""
        blob = self.blob.tobytes()
        return [blob[start:end] for start, end in pairwise(self.bounds.tolist())]

    def under(self, folder: str) -> Texts:
        """Return the same paths, with the relative ones below `folder`."""
        return Texts(self.blob, self.bounds, os.path.join(folder, ""))


@portable
@dataclass(frozen=True)
class Column:
    """A value for each group, with each distinct one stored once."""

    codes: np.ndarray
    values: np.ndarray | Texts | list[Any]
    first_rows: np.ndarray | None = None  # of the table, for each value; None if the values are its rows

    def take(self, groups: np.ndarray) -> np.ndarray | list[Any]:
        """Return these groups' values. They are copies, which a transform may overwrite."""
        codes = self.codes[groups]
        if isinstance(self.values, np.ndarray):
            return np.asarray(self.values[codes])
        if isinstance(self.values, list):
            return [deepcopy(self.values[code]) for code in codes.tolist()]
        return [None if code == NONE else self.values[code] for code in codes.tolist()]


@portable
@dataclass(frozen=True)
class Starts:
    """Where the paired windows of an array of length n may start: from `first` up to n - `reach`."""

    first: int
    reach: int


@portable
@dataclass(frozen=True)
class RecordTable:
    """Where the records of a field's files lie, as `formats/records.py` describes them."""

    bounds: np.ndarray  # file f has the records from bounds[f] up to bounds[f + 1]
    starts: np.ndarray
    sizes: np.ndarray
    forms: list[tuple[Any, ...]]  # the distinct RecordForms
    form: np.ndarray  # for each file; NONE: it holds an ordinary array
    streams: Texts  # for each file, the layout of its decoded stream; "" if the records lie in the file
    plans: dict[int, Any]  # by file
    # Where later operations need each record's shape, a group is one record and no longer a whole list.
    row: np.ndarray | None = None  # for each group, its number in its file
    steps: tuple[Operation, ...] = ()  # what has been taken from the start of the field's operations for that
    # For a measured field whose records' sizes do not tell their shapes: the distinct layouts, and each record's.
    shapes: Texts | None = None
    shape: np.ndarray | None = None

    @property
    def mean_bytes(self) -> int:
        return max(0, int(self.sizes.sum(dtype=np.int64)) // max(1, len(self.sizes)))

    def stream_of(self, file: int) -> Layout | None:
        return layout_from_text(text) if (text := self.streams[file]) else None

    def taken(self, groups: np.ndarray) -> RecordTable:
        return self if self.row is None else replace(self, row=self.row[groups])


@portable
@dataclass(frozen=True)
class FileTable:
    """Where one field's values lie."""

    spec: FileField
    starts: tuple[Starts | None, ...]  # one for each operation
    example: str  # the layout of the first sample, before any cast
    missing_problem: str  # why a scalar `missing` cannot take that sample's shape, if so

    files: Texts
    stamps: np.ndarray  # for each file, its `File.stamp` when it was scanned, or NONE if it was broken
    dependencies: dict[str, dict[str, list[int]]]  # by path, the `Source.dependencies` of the files that have any
    keys: Texts
    layouts: Texts
    inlined: np.ndarray  # the bytes of values that are small enough to live in the index

    # The rest has one entry for each group.
    file: np.ndarray  # NONE: absent, so the field's `missing` stands in
    key: np.ndarray
    layout: np.ndarray  # NONE: found out while reading
    offset: np.ndarray  # in the file, or in `inlined`; NONE: only the format's library can read it
    is_inlined: np.ndarray
    # Sample i of a group is this field's sample first + i // repeat.
    first: np.ndarray
    repeat: np.ndarray
    # Where each sample is one run of bytes: sample k has the layout `form` and lies at start + k * step.
    form: np.ndarray
    start: np.ndarray
    step: np.ndarray

    members: Members | None = None  # where the files lie in archives, if any does
    records: RecordTable | None = None

    @property
    def delivered(self) -> Layout:
        """The layout of the first sample, after any cast."""
        example = layout_from_text(self.example)
        return Layout(dtype_from_text(self.spec.dtype) if self.spec.dtype else example.dtype, example.shape)

    @property
    def steps(self) -> list[tuple[Operation, Starts | None]]:
        """Each operation with its starts, as `Cut` and `measure` take them."""
        return list(zip(self.spec.operations, self.starts, strict=True))

    @property
    def holds_many(self) -> bool:
        """Whether a file holds many samples."""
        return bool(self.records or self.step.any() or 0 < len(self.stamps) < np.count_nonzero(self.file != NONE))

    def samples_at(self, groups: np.ndarray, within: np.ndarray) -> np.ndarray:
        """Map samples of the dataset, given by group and number within it, to this field's own rows or windows."""
        return np.asarray(self.first[groups] + within // self.repeat[groups])

    def layout_of(self, group: int) -> Layout:
        """Return the layout of a group's whole value, or of its records' stream. It must have been located."""
        stream = self.records and self.records.stream_of(self.file.item(group))
        return stream or layout_from_text(self.layouts[self.layout.item(group)])


@portable
@dataclass(frozen=True)
class PartIndex:
    """The index of one part, which is one call of `ld.dataset`."""

    fields: dict[str, FileTable | Column]
    columns: dict[str, Column]  # placeholders and the table's columns
    groups: Runs  # group g holds the samples of run g
    table_stamps: dict[str, list[int]]  # the path and `File.stamp` of the table, if that is a file

    @property
    def tables(self) -> dict[str, FileTable]:
        """The fields that are read from files."""
        return {name: field for name, field in self.fields.items() if isinstance(field, FileTable)}


@portable
@dataclass(frozen=True)
class PictureSpace:
    """The offsets in the decoded cache of an unscanned field's directory, and of the heap that holds its pictures."""

    directory: int
    heap: int
    heap_bytes: int
    expected_bytes: int  # a rough estimate of what they take


@portable
@dataclass(frozen=True)
class Decoding:
    """The layout of the decoded cache."""

    places: list[dict[str, np.ndarray]]  # for each part, field and group: where its value lies, or NONE
    pictures: list[dict[str, PictureSpace]]  # for each part, and each field of pictures whose sizes are unknown
    size: int
    digest: bytes  # jobs with the same one can share a cache

    @property
    def spaces(self) -> set[PictureSpace]:
        return {space for by_name in self.pictures for space in by_name.values()}

    @property
    def data_bytes(self) -> int:
        """What all of the values are expected to take, which leaves out the heaps' spare addresses."""
        return self.size - sum(space.heap_bytes - space.expected_bytes for space in self.spaces)


@portable
@dataclass(frozen=True)
class Packing:
    """How the selected samples fill rows of `length`. A place counts through the rows laid end to end."""

    length: int
    rows: Runs  # those that the dataset holds, in its order
    # For each sample that is not empty, in the order of their places:
    samples: np.ndarray
    places: np.ndarray
    lengths: np.ndarray
    # For each field:
    steps: dict[str, str]  # the layout of one step along its first axis
    fills: dict[str, np.ndarray]


@portable
@dataclass(frozen=True)
class Index:
    """A whole dataset's index: its parts, and which of their samples it selects, in order.

    With `packing`, the dataset holds the rows that those fill. A `mixture` divides what it holds into sources.
    """

    parts: list[PartIndex]
    part_runs: Runs  # the parts laid end to end
    selection: Runs  # the dataset's samples among those
    summary: Summary
    decoding: Decoding
    optional: list[str]  # the fields in which `missing=None` stands in for some value
    archives: list[Directory]  # of every archive that holds a field's file
    varying_axes: dict[str, tuple[int, ...]]  # along which a field's samples differ, where that is known
    groupings: list[dict[str, str]]  # for each part, a digest of each column that it is split by
    packing: Packing | None = None
    mixture: Mixture | None = None
    has_source_field: bool = False
    buckets: Sequence[Bucket] = ()  # with the version of each object that indexing has seen

    @property
    def samples(self) -> Runs:
        """What the dataset's indices stand for: selected samples, or packed rows."""
        return self.packing.rows if self.packing else self.selection

    def runs_by_part(self, samples: Runs) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """Cut runs of the dataset's samples where groups end.

        Yields each part's number, and for its runs: the group, the first sample within that group, and the length.
        """
        pieces = self.part_runs.take(self.selection.take(samples))
        parts, starts = self.part_runs.locate(pieces.starts)
        for number in np.unique(parts).tolist():
            groups = self.parts[number].groups
            runs = groups.take(Runs.of(starts[parts == number], pieces.lengths[parts == number]))
            yield number, *groups.locate(runs.starts), runs.lengths


def runs_of_parts(parts: Iterable[PartIndex]) -> Runs:
    """Number the samples of these parts laid end to end, with a run for each part."""
    return Runs.end_to_end([part.groups.count for part in parts])


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """Return the same integers in the smallest signed type. Widen them before doing arithmetic."""
    largest = max(int(numbers.max(initial=0)), -int(numbers.min(initial=0)))
    return numbers.astype(np.min_scalar_type(-largest - 1))


def key_to_text(key: Key) -> str:
    return "".join(name + "\0" for name in key)


def key_from_text(text: str) -> Key:
    return tuple(text.split("\0")[:-1])


@lru_cache(maxsize=4096)
def layout_to_text(layout: Layout) -> str:
    dtype = None if layout.dtype is None else dtype_to_text(layout.dtype)
    return json.dumps([dtype, layout.shape, layout.strides, layout.chunks, layout.rate], separators=(",", ":"))


@lru_cache(maxsize=4096)
def layout_from_text(text: str) -> Layout:
    dtype, shape, strides, chunks, rate = json.loads(text)
    return Layout(
        None if dtype is None else dtype_from_text(dtype),
        tuple(shape),
        tuple(strides) if strides else None,
        tuple(chunks) if chunks else None,
        rate,
    )
