"""Open files and find where their values lie. This is the slow part of indexing, so its results are cached."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgpack
import numpy as np

from loaderd.arrays.extents import Extent, bytes_of
from loaderd.errors import DataError, error_to_wire
from loaderd.formats.opening import opened, reading
from loaderd.formats.source import Source, Stored
from loaderd.index.model import NONE, key_to_text, layout_to_text
from loaderd.index.patterns.namespaces import Keys
from loaderd.index.patterns.syntax import Pattern
from loaderd.index.patterns.walker import PatternWalker
from loaderd.index.scan.cache import ScanCache
from loaderd.protocol.declaration import FileField, Key, Rows
from loaderd.protocol.dtypes import is_number
from loaderd.storage.concurrent_calls import ConcurrentCalls
from loaderd.system.shortage import wait_out

# A label costs a whole disk page and a system call for its few bytes, so such values are inlined in the index.
INLINED_SAMPLE_BYTES = 64
INLINED_FIELD_BYTES = 32 * 2**20
KEYS_SHOWN = 8


@dataclass(frozen=True)
class ScanRequest:
    """One file to scan, and the key patterns to look for in it."""

    field: FileField
    path: str
    patterns: tuple[Pattern, ...]  # of keys
    inlined_bytes: int  # this file's share of INLINED_FIELD_BYTES


class Item(NamedTuple):
    """One value that a key pattern matched: where it lies, or why it is broken."""

    key: str
    values: list[str]  # of the key pattern's placeholders
    layout: str | None  # None if the value is broken
    offset: int
    inlined: bytes | None
    problem: list[str] | None

    @staticmethod
    def broken(key: Key, problem: list[str], values: Sequence[str] = ()) -> Item:
        return Item(key_to_text(key), list(values), None, NONE, None, problem)


class Scan(NamedTuple):
    """What scanning one file found."""

    stamp: list[int]  # size and mtime
    items: list[list[Any]]  # for each pattern, what matched it, as Items
    hint: str  # some keys that the file does have, if a pattern matched none
    problem: list[str] | None  # why the file cannot be opened
    warnings: dict[str, str]  # by topic


class Overdue(BaseException):
    """A scan passed its deadline. It is not an Exception, since `reading` would blame the file for one."""


# Runs `scan_file` on each request, perhaps in parallel, and yields the results in order. The text names the work.
Executor = Callable[[Sequence[ScanRequest], str], Iterable[tuple[bytes, bool]]]


def scan_files(requests: Sequence[ScanRequest], cache: ScanCache, executor: Executor) -> Iterable[Scan]:
    """Return a Scan for each request: from the cache where it is still valid, otherwise through `executor`."""
    signatures = ConcurrentCalls().map(lambda request: cache.signature(request.path, repr(request.patterns)), requests)
    results = [cache.get(request.path, signature) for request, signature in zip(requests, signatures, strict=True)]
    if unknown := [at for at, result in enumerate(results) if result is None]:
        try:
            scanned = executor([requests[at] for at in unknown], requests[0].field.path)
            for at, (result, is_cacheable) in zip(unknown, scanned, strict=True):
                results[at] = result
                if is_cacheable:
                    cache.put(requests[at].path, signatures[at], result)
        finally:
            cache.save()  # an interrupted scan continues where it stopped
    return (Scan(*msgpack.unpackb(result or b"", unicode_errors="surrogatepass")) for result in results)


def scan_file(request: ScanRequest, deadline: float = math.inf) -> tuple[bytes, bool]:
    """Scan one file. Returns a packed `Scan`, and whether it may be cached for as long as the file is unchanged."""
    return wait_out(partial(_scan_file, request, deadline))


def _scan_file(request: ScanRequest, deadline: float) -> tuple[bytes, bool]:
    try:
        with opened(request.field.format, request.path, request.field.options) as source:
            scan = _Scanner(request, source, deadline).scan()
            is_cacheable = source.self_contained and not any(item.problem for items in scan.items for item in items)
    except DataError as error:
        scan, is_cacheable = Scan([NONE, NONE], [], "", error_to_wire(error), {}), False
    return msgpack.packb(scan, unicode_errors="surrogatepass"), is_cacheable


def _candidates(walker: PatternWalker, patterns: Sequence[Pattern]) -> Iterator[tuple[int, Key, tuple[str, ...]]]:
    """Keys that may exist, each with the number of its pattern and its placeholders' values."""
    if (key := patterns[0].literal) is not None and len(patterns) == 1:  # most files, and worth the shortcut
        return iter([(0, key, ())])
    return ((number, *item) for number, matches in walker.walk(patterns) for item in matches.items())


class _Scanner:
    """Locates the values in one open file that match a request's patterns, and inlines the small ones."""

    def __init__(self, request: ScanRequest, source: Source, deadline: float) -> None:
        self._request, self._source, self._room, self._deadline = request, source, request.inlined_bytes, deadline
        self._keys_seen = 0
        first = next(iter(request.field.operations), None)
        self._by_rows = isinstance(first, Rows) and first.axis == 0

    def scan(self) -> Scan:
        items: list[list[Any]] = [[] for _ in self._request.patterns]
        for number, key, values in _candidates(PatternWalker(Keys(self._source)), self._request.patterns):
            if item := self._item(key, list(values)):
                items[number].append(item)
        hint = "" if all(items) else self._some_keys(self._request.patterns[items.index([])])
        return Scan(list(self._source.file.stat.stamp), items, hint, None, self._source.warnings)

    def _item(self, key: Key, values: list[str]) -> Item | None:
        self._keys_seen += 1
        if self._keys_seen > 1 and time.monotonic() > self._deadline:  # a file with a single key is as good as done
            raise Overdue
        if self._source.keys_are_paths:
            if key[-1:] == ("",):  # an empty cell of the table must not stand for the group above it
                return None
            key = tuple(name for name in key if name not in ("", "."))
        try:
            with reading(self._request.field.format, self._source.path, key):
                if (stored := self._source.locate(key)) is None:
                    return None
                inlined = self._inlined(key, stored)
        except DataError as error:
            return Item.broken(key, error_to_wire(error), values)
        offset = NONE if stored.offset is None else stored.offset
        layout = stored.layout if inlined is None else replace(stored.layout, strides=None)  # inlined in C order
        return Item(key_to_text(key), values, layout_to_text(layout), offset, inlined, None)

    def _inlined(self, key: Key, stored: Stored) -> bytes | None:
        """Return the value's bytes in C order if it should be inlined, and otherwise None."""
        layout, array = stored.layout, stored.inlined
        if array is None:
            samples = max(1, layout.shape[0]) if self._by_rows and layout.shape else 1
            if layout.dtype is None or not is_number(layout.dtype) or layout.nbytes > samples * INLINED_SAMPLE_BYTES:
                return None
            if not 0 < layout.nbytes <= self._room:
                return None
            self._room -= layout.nbytes
            whole = tuple(slice(0, n, 1) for n in layout.shape)
            if stored.offset is None:
                array = self._source.read(key, whole)
            else:
                array = Extent.of(layout, stored.offset, whole).read(self._source.file)
        return bytes(bytes_of(np.ascontiguousarray(array, layout.dtype)))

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
