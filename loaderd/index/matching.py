"""Find the files and keys that one field's patterns name."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from loaderd.formats import source_type
from loaderd.formats.access import check_allowed
from loaderd.index.cache import ScanCache
from loaderd.index.entries import STARS, TABLE_ROW, Entries, Vocabulary, natural_key
from loaderd.index.model import NONE, Texts
from loaderd.index.patterns import Pattern, Walker
from loaderd.index.scan import HELD_FIELD_BYTES, Executor, Item, Scan, ScanRequest, scan_files
from loaderd.index.table import Table
from loaderd.index.trees import Folders
from loaderd.protocol.declaration import FileField, Pick, Rows
from loaderd.protocol.errors import DataError, error_from_wire, examples
from loaderd.protocol.parcel import ALIGNMENT


@dataclass
class Context:
    """What the fields of one part share while they are matched."""

    root: str
    table: Table
    executor: Executor
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    warnings: list[str] = field(default_factory=list)


def patterns_of(spec: FileField) -> tuple[Pattern, Pattern]:
    key_splits = source_type(spec.format).keys_are_paths
    return Pattern.parse(spec.path.split("/"), splits=True), Pattern.parse(spec.key, splits=key_splits)


def names_in(spec: FileField) -> list[str]:
    """The placeholders of a field, named rows included."""
    path, key = patterns_of(spec)
    rows = [step.name for step in spec.operations if isinstance(step, Rows) and step.name]
    return list(dict.fromkeys([*path.names, *key.names, *rows]))


class Matcher:
    def __init__(self, name: str, spec: FileField, context: Context) -> None:
        self._name, self._spec, self._context = name, spec, context
        self._path, self._key = patterns_of(spec)
        self._cells = {name: context.table.texts(name) for name in names_in(spec) if name in context.table.columns}
        self._free = [name for name in self._path.names if name not in self._cells]
        self._needs_shapes = not all(isinstance(step, Pick) for step in spec.operations)
        self._files: dict[str, int] = {}

    def entries(self) -> Entries:
        found = self._find_files()
        if source_type(self._spec.format).scanned or self._needs_shapes:
            found = self._look_inside(found)
        for pattern, texts, numbers in ((self._path, found.files, found.file), (self._key, found.keys, found.key)):
            if pattern.has_stars:
                name = STARS + pattern.text({})
                names = (texts[number].removeprefix(texts.prefix).replace("\0", "/") for number in range(len(texts)))
                found.codes[name] = self._context.vocabulary.encode(name, names)[numbers]
        return found

    def _find_files(self) -> Entries:
        rows, files = array("q"), array("q")
        codes = [(array("q"), self._context.vocabulary.codes(name)) for name in self._free]
        for row, path, values in self._paths():
            rows.append(row)
            files.append(NONE if path is None else self._files.setdefault(path, len(self._files)))
            for (column, known), value in zip(codes, values, strict=True):
                column.append(known.setdefault(value, len(known)))
        if not self._files:
            raise self._no_match()
        named = {TABLE_ROW: rows} if self._cells else {}
        named |= {name: column for name, (column, _) in zip(self._free, codes, strict=True)}
        unknown, zeros = np.broadcast_to(NONE, len(files)), np.broadcast_to(0, len(files))
        return Entries(
            self._name,
            self._spec,
            files=Texts.of(self._files).under(self._context.root),
            stamps=np.zeros((0, 2), np.int64),
            keys=Texts.of([""]),
            layouts=[],
            held=np.zeros(0, np.uint8),
            codes={name: np.asarray(column) for name, column in named.items()},
            file=np.asarray(files),
            key=zeros,
            layout=unknown,
            offset=unknown,
            is_held=np.broadcast_to(False, len(files)),
            first=zeros,
        )

    def _paths(self) -> Iterator[tuple[int, str | None, tuple[str, ...]]]:
        """The table row, the path (None if absent) and the other placeholders' values of each match."""
        walker, absent = Walker(Folders(self._context.root)), []
        is_walked = self._free or self._path.has_stars
        for row in range(self._context.table.length if self._cells else 1):
            cells, matched = self._cells_of(row), False
            matches = walker.walk(self._path.filled(cells)) if is_walked else [((self._path.text(cells),), (), False)]
            for segments, values, was_listed in matches:
                path = "/".join(segments)
                if was_listed or path in self._files or self._exists(path):
                    matched = True
                    yield row, path, values
            if not matched and self._spec.missing is None:
                absent.append(self._path.text(cells))
            elif not matched and not self._free:
                yield row, None, ()
        if absent and self._cells:
            raise DataError(
                os.path.join(self._context.root, absent[0]),
                f"the table lists {len(absent):,} file(s) for '{self._name}' that do not exist: "
                + examples(absent, len(absent)),
                "Check root= and the pattern, drop those rows, or give the field a missing= value",
            )

    def _exists(self, path: str) -> bool:
        check_allowed(path := os.path.join(self._context.root, path))
        return os.path.lexists(path)

    def _cells_of(self, row: int) -> dict[str, str]:
        return {name: cells[row] for name, cells in self._cells.items()}

    def _no_match(self) -> DataError:
        pattern = os.path.join(self._context.root, self._spec.path)
        folder = os.path.dirname(pattern)
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        check_allowed(folder)
        with os.scandir(folder) as listing:
            names = sorted((entry.name for entry in islice(listing, 1000)), key=natural_key)
        return DataError(
            pattern,
            f"no file matches this; {folder} holds {examples(names, len(names)) or 'nothing'}",
            "Check the pattern, and root= if the pattern is relative",
        )

    def _look_inside(self, found: Entries) -> Entries:
        """Replace each file by the values in it that match the key."""
        vocabulary = self._context.vocabulary
        key_names = [name for name in self._key.names if name not in self._cells and name not in self._free]
        known = {name: list(vocabulary.codes(name)) for name in self._free if name in self._key.names}
        asked: list[dict[Pattern, int]] = [{} for _ in self._files]
        questions = []
        for entry, file in enumerate(found.file.tolist()):
            values = {name: texts[found.codes[name][entry]] for name, texts in known.items()}
            values |= self._cells_of(found.codes[TABLE_ROW][entry]) if self._cells and self._key.names else {}
            pattern = self._key.filled(values) if values else self._key
            questions.append((pattern, NONE if file == NONE else asked[file].setdefault(pattern, len(asked[file]))))
        scans = self._scan(found.files, asked)

        inside = _Inside(key_names)
        for entry, (file, (pattern, question)) in enumerate(zip(found.file.tolist(), questions, strict=True)):
            items = [] if file == NONE else self._items(found.files[file], scans[file], pattern, question)
            for item in items:
                inside.add(entry, file, item)
            if not items and pattern.literal is not None:
                inside.add(entry, NONE, Item("", [], None, NONE, None, None))
        self._report(inside, found)
        codes = {name: values[inside.entry] for name, values in found.codes.items()}
        codes |= {name: vocabulary.encode(name, texts) for name, texts in inside.values.items()}
        return Entries(
            self._name,
            self._spec,
            files=found.files,
            stamps=np.array([scan.stamp for scan in scans], np.int64),
            keys=Texts.of(inside.keys),
            layouts=list(inside.layouts),
            held=np.frombuffer(inside.held, np.uint8),
            codes=codes,
            file=np.asarray(inside.file),
            key=np.asarray(inside.key),
            layout=np.asarray(inside.layout),
            offset=np.asarray(inside.offset),
            is_held=np.asarray(inside.is_held, bool),
            first=np.broadcast_to(0, len(inside.file)),
        )

    def _scan(self, files: Texts, asked: Sequence[dict[Pattern, int]]) -> list[Scan]:
        spec, share = self._spec, max(HELD_FIELD_BYTES // len(files), ALIGNMENT)
        requests = [ScanRequest(spec, files[file], tuple(patterns), share) for file, patterns in enumerate(asked)]
        identity = repr((self._context.root, spec.format, spec.path, spec.key, spec.options, spec.operations[:1]))
        return list(scan_files(requests, ScanCache(identity, partial=bool(self._cells)), self._context.executor))

    def _items(self, path: str, scan: Scan, pattern: Pattern, question: int) -> list[Item]:
        if scan.problem:
            if pattern.literal is None:
                raise error_from_wire(scan.problem)
            return [Item.broken(pattern.literal, scan.problem)]
        if not scan.items[question] and self._spec.missing is None:
            attribute = self._spec.options.get("attribute")
            sought = "array" if attribute is None else f"attribute '{attribute}'"
            raise DataError(
                path,
                f"there is no {sought} at this key; the file's keys include {scan.hint or 'none'}",
                "Check the key, or give the field a missing= value",
                pattern.text({}),
            )
        return [Item(*item) for item in scan.items[question]]

    def _report(self, inside: _Inside, found: Entries) -> None:
        """A broken value fails when it is read, so that it can be skipped. That needs its samples to be countable."""
        if inside.problems and (self._needs_shapes or not inside.layouts):
            raise error_from_wire(inside.problems[0])
        if not inside.layouts:
            raise DataError(found.files[0], "no file has an array at this key", "Check the key", self._key.text({}))
        if inside.problems:
            first = error_from_wire(inside.problems[0])
            self._context.warnings.append(f"{len(inside.problems):,} of '{self._name}' cannot be read; first: {first}")


class _Inside:
    """Collects scanned items into flat arrays."""

    def __init__(self, names: Sequence[str]) -> None:
        self.entry, self.file, self.key, self.layout, self.offset, self.is_held = (array("q") for _ in range(6))
        self.values: dict[str, list[str]] = {name: [] for name in names}
        self.keys: dict[str, int] = {}
        self.layouts: dict[str, int] = {}
        self.held = bytearray()
        self.problems: list[list[str]] = []
        self._held_at: dict[tuple[int, str], int] = {}  # many rows of a table may name one value

    def add(self, entry: int, file: int, item: Item) -> None:
        self.entry.append(entry)
        self.file.append(file)
        self.key.append(self.keys.setdefault(item.key, len(self.keys)))
        self.layout.append(NONE if item.layout is None else self.layouts.setdefault(item.layout, len(self.layouts)))
        self.is_held.append(item.held is not None)
        if item.held is not None and (file, item.key) not in self._held_at:
            self._held_at[file, item.key] = len(self.held)
            self.held += item.held
        self.offset.append(item.offset if item.held is None else self._held_at[file, item.key])
        for texts, value in zip(self.values.values(), item.values, strict=True):
            texts.append(value)
        if item.problem:
            self.problems.append(item.problem)
