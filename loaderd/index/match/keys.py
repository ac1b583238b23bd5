"""Replace each file that a field matched by the values in it that match the field's key."""

import dataclasses
import sys
from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from loaderd.errors import DataError, error_from_wire
from loaderd.formats.registry import FORMATS
from loaderd.index.match.entries import TABLE_ROW, Entries
from loaderd.index.match.query import FieldQuery, MatchContext
from loaderd.index.match.records import with_records
from loaderd.index.match.table import FILL_OR_MISSING
from loaderd.index.model import NONE, Texts, layout_from_text
from loaderd.index.operations import row_slice, steps_before_shapes
from loaderd.index.patterns.syntax import Pattern
from loaderd.index.scan.cached_scans import ScannedFile, scan_files
from loaderd.index.scan.scanner import INLINED_FIELD_BYTES, Inlined, Item, Scan, ScanRequest
from loaderd.protocol.declaration import WITHIN_OPTION
from loaderd.protocol.parcel import ALIGNMENT

_ABSENT = Item("", [], None, NONE, False, None)


def look_inside(found: Entries, query: FieldQuery, context: MatchContext, *, may_be_empty: bool) -> Entries:
    """Scan the files in `found`, and return an entry for each value that matches the field's key.

    `may_be_empty` says that a file need not have a match for a key with wildcards, because the caller checks.
    """
    files, patterns = found.file.tolist(), list(_key_patterns(found, query, context))
    # Each file is asked for each of its distinct patterns once.
    asked: list[dict[Pattern, int]] = [{} for _ in range(len(found.files))]
    questions = [
        NONE if file == NONE else asked[file].setdefault(pattern, len(asked[file]))
        for file, pattern in zip(files, patterns, strict=True)
    ]
    scans, inlined = zip(*_scan(found.files, asked, query, context), strict=True)

    values, is_literal = _Values(query.free_in_key, inlined), not (query.free_in_key or query.key.has_stars)
    must_match = query.spec.missing is None and (is_literal or not may_be_empty)
    for entry, (file, pattern, question) in enumerate(zip(files, patterns, questions, strict=True)):
        items = [] if file == NONE else _items(scans[file], pattern, question)
        if not items and must_match:
            if TABLE_ROW in found.codes:
                row, consequence = found.codes[TABLE_ROW].item(entry), f"'{query.name}' has no key there"
                context.table.check_filled(row, query.key.names, consequence, FILL_OR_MISSING)
            raise _no_such_key(found.files[file], pattern, scans[file].hint, query)
        for item in items:
            values.add(entry, file, item)
        if not items and is_literal:
            values.add(entry, NONE, _ABSENT)
    _report_problems(values, found, query, context)
    context.warnings += {topic: text for scan in reversed(scans) for topic, text in scan.warnings.items()}.values()

    codes = {name: file_codes[values.entry] for name, file_codes in found.codes.items()}
    codes |= {name: context.vocabulary.encode(name, texts) for name, texts in values.placeholders.items()}
    entries = dataclasses.replace(
        found,
        stamps=np.array([scan.stamp for scan in scans], np.int64),
        dependencies={found.files[file]: scan.dependencies for file, scan in enumerate(scans) if scan.dependencies},
        keys=Texts.of(values.keys),
        layouts={text: layout_from_text(text) for text in values.layouts},
        inlined=np.frombuffer(values.inlined, np.uint8),
        codes=codes,
        file=np.asarray(values.file),
        key=np.asarray(values.key),
        layout=np.asarray(values.layout),
        offset=np.asarray(values.offset),
        is_inlined=np.asarray(values.is_inlined, bool),
        first=np.broadcast_to(0, len(values.file)),
    )
    return with_records(entries, values.records, context) if values.records else entries


class _Values:
    """Collects scanned items into flat arrays."""

    def __init__(self, names: Sequence[str], inlined: Sequence[Inlined]) -> None:
        self._inlined_by_file = inlined
        self.entry, self.file, self.key, self.layout, self.offset, self.is_inlined = (array("q") for _ in range(6))
        self.placeholders: dict[str, list[str]] = {name: [] for name in names}
        self.keys: dict[str, int] = {}
        self.layouts: dict[str, int] = {}
        self.inlined = bytearray()
        self.problems: list[list[str]] = []
        self.records: dict[int, bytes] = {}  # by file
        self._inlined_at: dict[tuple[int, str], int] = {}  # many rows of a table may name one value

    def add(self, entry: int, file: int, item: Item) -> None:
        self.entry.append(entry)
        self.file.append(file)
        self.key.append(self.keys.setdefault(item.key, len(self.keys)))
        self.layout.append(NONE if item.layout is None else self.layouts.setdefault(item.layout, len(self.layouts)))
        self.is_inlined.append(item.is_inlined)
        if item.is_inlined and (file, item.key) not in self._inlined_at:
            self._inlined_at[file, item.key] = len(self.inlined)
            self.inlined += self._inlined_by_file[file][item.key]
        self.offset.append(self._inlined_at[file, item.key] if item.is_inlined else item.offset)
        for texts, value in zip(self.placeholders.values(), item.values, strict=True):
            texts.append(value)
        if item.records:
            self.records[file] = item.records
        if item.problem:
            self.problems.append(item.problem)


def _key_patterns(found: Entries, query: FieldQuery, context: MatchContext) -> Iterator[Pattern]:
    """For each entry, the key with what its file's name and its row of the table say filled in."""
    known = {}
    for name in query.key.names:
        if name in query.cells:
            known[name] = query.cells[name], found.codes[TABLE_ROW].tolist()
        elif name in query.path.names:
            known[name] = context.vocabulary.texts(name), found.codes[name].tolist()
    for entry in range(len(found)):
        values = {name: texts[codes[entry]] for name, (texts, codes) in known.items()}
        yield query.key.filled(values) if values else query.key


def _scan(
    files: Texts, asked: Sequence[dict[Pattern, int]], query: FieldQuery, context: MatchContext
) -> list[ScannedFile]:
    spec, inlined_bytes = query.spec, max(INLINED_FIELD_BYTES // len(files), ALIGNMENT)
    requests = [
        ScanRequest(spec, files[file], tuple(patterns), inlined_bytes, query.row_steps)
        for file, patterns in enumerate(asked)
    ]
    # Tables that name different keys of one file, as for training and validation, must not evict each other.
    listed_keys = [cells for name, cells in query.cells.items() if name in query.key.names]
    format = spec.format, FORMATS[spec.format].version
    steps = spec.operations[:1], bool(row_slice(spec.operations)), steps_before_shapes(spec), query.row_steps
    with np.printoptions(threshold=sys.maxsize):  # or long index arrays that differ in the middle would read the same
        identity = repr((context.root, format, spec.path, spec.key, spec.options, steps, listed_keys))
    return scan_files(requests, identity, context.executor, partial=bool(query.cells))


def _items(scan: Scan, pattern: Pattern, question: int) -> list[Item]:
    if not scan.problem:
        return [Item(*item) for item in scan.items[question]]
    if pattern.literal is None:  # nobody can tell how many samples the file was to hold
        raise error_from_wire(scan.problem)
    return [Item.broken(pattern.literal, scan.problem)]


def _no_such_key(path: str, pattern: Pattern, hint: str, query: FieldQuery) -> DataError:
    if column := query.spec.options.get(WITHIN_OPTION):
        cause = f"there is no such column; the names at that level include {hint or 'none'}"
        return DataError(path, cause, "Check the column, or give the field a missing= value", "/".join(column))
    attribute = query.spec.options.get("attribute")
    wanted = "array" if attribute is None else f"attribute '{attribute}'"
    return DataError(
        path,
        f"there is no {wanted} at this key; the file's keys include {hint or 'none'}",
        "Check the key, or give the field a missing= value",
        pattern.text({}),
    )


def _report_problems(values: _Values, found: Entries, query: FieldQuery, context: MatchContext) -> None:
    """Warn of broken values, or raise if the samples cannot be counted without them.

    Where they can, a broken value fails only when it is read, so that it can be skipped.
    """
    if values.problems and (query.spec.counts_samples or not values.layouts):
        raise error_from_wire(values.problems[0])
    if not values.layouts:
        raise DataError(found.files[0], "no file has an array at this key", "Check the key", query.key.text({}))
    if values.problems:
        first = error_from_wire(values.problems[0])
        context.warnings.append(f"{len(values.problems):,} value(s) of '{query.name}' cannot be read; first: {first}")
