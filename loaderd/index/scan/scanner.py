"""Open a file and find where its values lie. This is the slow part of indexing."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import msgpack
import numpy as np

from loaderd.arrays.extents import Extent, bytes_of
from loaderd.arrays.layout import all_of
from loaderd.errors import DataError, error_to_wire
from loaderd.formats.opening import opened, reading
from loaderd.formats.records import Records
from loaderd.formats.source import Source, Stored, without_dots
from loaderd.index.model import NONE, key_to_text, layout_from_text, layout_to_text
from loaderd.index.operations import row_slice, steps_before_shapes, takes_rows
from loaderd.index.patterns.namespaces import Keys
from loaderd.index.patterns.syntax import Pattern
from loaderd.index.patterns.walker import PatternWalker
from loaderd.index.scan.records import pack_records
from loaderd.protocol.declaration import FileField, Key, Operation
from loaderd.protocol.dtypes import is_number
from loaderd.storage.file import STAMP_LENGTH, File
from loaderd.storage.registry import with_ends_prefetched
from loaderd.system.shortage import wait_out

# A label costs a whole disk page and a system call for its few bytes, so such values are inlined in the index.
INLINED_SAMPLE_BYTES = 64
INLINED_FIELD_BYTES = 32 * 2**20
KEYS_SHOWN = 8

Inlined = dict[str, bytes]  # one file's inlined values in C order, by key


@dataclass(frozen=True)
class ScanRequest:
    """One file to scan, and the key patterns to look for in it."""

    field: FileField
    path: str
    patterns: tuple[Pattern, ...]  # of keys
    inlined_bytes: int  # this file's share of INLINED_FIELD_BYTES
    row_steps: tuple[Operation, ...] | None = None  # if given, each record's shape after them is wanted


class Item(NamedTuple):
    """One value that a key pattern matched: where it lies, or why it is broken."""

    key: str
    values: list[str]  # of the key pattern's placeholders
    layout: str | None  # None if the value is broken
    offset: int
    is_inlined: bool
    problem: list[str] | None
    records: bytes | None = None  # packed ScannedRecords

    @staticmethod
    def broken(key: Key, problem: list[str], values: Sequence[str] = ()) -> Item:
        return Item(key_to_text(key), list(values), None, NONE, False, problem)


class Scan(NamedTuple):
    """Where one file's values lie."""

    stamp: list[int]
    items: list[list[Any]]  # for each pattern, what matched it, as Items
    hint: str  # some keys that the file does have, if a pattern matched none
    problem: list[str] | None  # why the file cannot be opened
    warnings: dict[str, str]  # by topic
    plain: list[Any]  # the key, layout and offset of each inlined value that the file holds as plain bytes
    dependencies: dict[str, list[int]]  # the stamps of other files that hold its values

    @staticmethod
    def unpack(packed: bytes) -> Scan:
        return Scan(*msgpack.unpackb(packed, unicode_errors="surrogatepass"))

    def read_inlined(self, file: File) -> Inlined:
        """Read the inlined values that are plain bytes."""
        places = [(key, _whole_extent(layout), offset) for key, layout, offset in self.plain]
        for _, extent, offset in places[1:]:
            file.prefetch(offset, extent.span)
        return {
            key: file.read(offset, extent.span)
            if extent.is_contiguous
            else replace(extent, offset=offset).read(file).tobytes()
            for key, extent, offset in places
        }


class ScanResult(NamedTuple):
    """A Scan as it leaves its scanner, with the values apart, since those are never cached."""

    packed: bytes
    inlined: Inlined
    is_shareable: bool  # with other ranks: it is sound, and no other file has a part in it
    is_cacheable: bool  # for as long as the file is unchanged


class Overdue(BaseException):
    """A scan passed its deadline. It is not an Exception, since `reading` would blame the file for one."""


# Runs `scan_file` on each request, perhaps in parallel, and yields the results in order. The text names the work.
Executor = Callable[[Sequence[ScanRequest], str], Iterable[ScanResult]]


def scan_each(requests: Iterable[ScanRequest]) -> Iterator[ScanResult]:
    """Scan files one after another."""
    return map(scan_file, with_ends_prefetched(requests, attrgetter("path")))


def scan_file(request: ScanRequest, deadline: float = math.inf) -> ScanResult:
    """Scan one file, and read its inlined values. A broken file gives a Scan that says why."""
    return wait_out(partial(_scan_file, request, deadline))


def _scan_file(request: ScanRequest, deadline: float) -> ScanResult:
    try:
        with opened(request.field.format, request.path, request.field.options) as source:
            scan = (scanner := _Scanner(request, source, deadline)).scan()
            inlined = scan.read_inlined(source.file) | scanner.decoded
            source.file.check_unchanged(tuple(scan.stamp))
            is_sound = not any(item.problem for items in scan.items for item in items)
            is_shareable = is_sound and source.self_contained
    except DataError as error:
        scan, inlined, is_shareable = Scan([NONE] * STAMP_LENGTH, [], "", error_to_wire(error), {}, [], {}), {}, False
    packed = msgpack.packb(scan, unicode_errors="surrogatepass")
    return ScanResult(packed, inlined, is_shareable, is_cacheable=is_shareable and not scanner.decoded)


@lru_cache(maxsize=4096)
def _whole_extent(layout_text: str) -> Extent:
    layout = layout_from_text(layout_text)
    return Extent.of(layout, 0, all_of(layout.shape))


def _candidates(walker: PatternWalker, patterns: Sequence[Pattern]) -> Iterator[tuple[int, Key, tuple[str, ...]]]:
    """Keys that may exist, each with the number of its pattern and its placeholders' values."""
    if (key := patterns[0].literal) is not None and len(patterns) == 1:  # most files, and worth the shortcut
        return iter([(0, key, ())])
    return ((number, *item) for number, matches in walker.walk(patterns) for item in matches.items())


class _Scanner:
    """Locates the values in one open file that match a request's patterns, and chooses those to inline."""

    def __init__(self, request: ScanRequest, source: Source, deadline: float) -> None:
        self._request, self._source, self._room, self._deadline = request, source, request.inlined_bytes, deadline
        self._keys_seen = 0
        self._plain: list[tuple[str, str, int]] = []
        self.decoded: Inlined = {}  # only another scan can tell whether these still hold
        self._by_rows = takes_rows(next(iter(request.field.operations), None))
        self._locate = source.locate_rows if row_slice(request.field.operations) else source.locate

    def scan(self) -> Scan:
        items: list[list[Any]] = [[] for _ in self._request.patterns]
        for number, key, values in _candidates(PatternWalker(Keys(self._source)), self._request.patterns):
            if item := self._item(key, list(values)):
                items[number].append(item)
        hint = "" if all(items) else self._some_keys(self._request.patterns[items.index([])])
        others = {name: list(stamp) for name, stamp in self._source.dependencies.items()}
        return Scan(list(self._source.file.stamp()), items, hint, None, self._source.warnings, self._plain, others)

    def _item(self, key: Key, values: list[str]) -> Item | None:
        self._keys_seen += 1
        if self._keys_seen > 1 and time.monotonic() > self._deadline:  # a file with a single key is as good as done
            raise Overdue
        if self._source.keys_are_paths:
            if key[-1:] == ("",):  # an empty cell of the table must not stand for the group above it
                return None
            key = without_dots(key)
        try:
            with reading(self._request.field.format, self._source.path, key):
                if (stored := self._locate(key)) is None:
                    return None
                records = self._records(stored)
                is_inlined = not records and self._inline(key, stored)
        except DataError as error:
            return Item.broken(key, error_to_wire(error), values)
        offset = NONE if stored.offset is None or records else stored.offset
        layout = replace(stored.layout, strides=None) if is_inlined else stored.layout  # inlined in C order
        return Item(key_to_text(key), values, layout_to_text(layout), offset, is_inlined, None, records)

    def _records(self, stored: Stored) -> bytes | None:
        """Pack a value's records. Where each becomes an entry, an array's rows do too: other shards may be ragged."""
        field, records = self._request.field, stored.records
        if records is None and self._source.has_records and steps_before_shapes(field) is not None:
            records = Records.of_rows(stored.layout, stored.offset)
        return pack_records(records, self._source, field, self._request.row_steps) if records else None

    def _inline(self, key: Key, stored: Stored) -> bool:
        """Decide whether to inline a value. If so, note where it lies, or else decode it."""
        layout, array = stored.layout, stored.inlined
        if array is None:
            samples = max(1, layout.shape[0]) if self._by_rows and layout.shape else 1
            if layout.dtype is None or not is_number(layout.dtype) or layout.nbytes > samples * INLINED_SAMPLE_BYTES:
                return False
            if not 0 < layout.nbytes <= self._room:
                return False
            self._room -= layout.nbytes
            if stored.offset is not None:
                self._plain.append((key_to_text(key), layout_to_text(layout), stored.offset))
                return True
            array = self._source.read(key, all_of(layout.shape))
        self.decoded[key_to_text(key)] = bytes(bytes_of(np.ascontiguousarray(array, layout.dtype)))
        return True

    def _some_keys(self, pattern: Pattern) -> str:
        """List a few keys for an error's hint, from the deepest level that the pattern's literal start reaches."""
        group: Key = ()
        for segment in pattern.segments:
            name = Pattern((segment,), pattern.splits).literal
            if name is None or name == ("",) or not any(True for _ in self._source.children(group + name)):
                break
            group += name
        names = ["/".join((*group, name)) for name in islice(self._source.children(group), KEYS_SHOWN + 1)]
        return ", ".join(names[:KEYS_SHOWN] + ["..."] * (len(names) > KEYS_SHOWN))
