"""Group the surveyed values into series: all that one path pattern and one key pattern match, and so one field."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from loaderd.arrays.layout import Layout
from loaderd.cli._inspection.name_patterns import (
    HELD_OUT,
    TRAINING,
    Family,
    Ids,
    Name,
    NameSegment,
    Sorter,
    overlap,
    words,
)
from loaderd.cli._inspection.survey import FoundFile
from loaderd.cli._inspection.values import FoundValue
from loaderd.cli._inspection.walk import is_in_archive
from loaderd.formats.registry import FORMATS
from loaderd.protocol.declaration import Key

MEDIA = {name: format.medium for name, format in FORMATS.items() if format.medium}  # with the names of their fields
CLASS = "label"  # the placeholder for folders that are classes
SHARD = "shard"  # and for archives, which never are
OF_ROWS = ("parquet", "arrow", "jsonl")  # the formats whose keys are columns

_NOT_LITERAL = re.compile(r"\{\{|\}\}|\{[^{}]*\}")


@dataclass(frozen=True)
class FileSet:
    """Files of one format that one pattern matches."""

    format: str
    stem: str  # the pattern without its extension
    extensions: list[str]
    placeholders: tuple[str, ...]
    members: list[tuple[Ids, FoundFile]]
    are_sidecars: bool = False

    @staticmethod
    def of(
        family: Family, placeholders: tuple[str, ...], files: Sequence[FoundFile], *, are_sidecars: bool = False
    ) -> FileSet:
        stem = "/".join(_patterns(family.segments[:-1], placeholders))
        extensions = sorted(map(escaped, {name[-1] for name in family.names}))
        members = list(zip(_file_ids(family), files, strict=True))
        return FileSet(files[0].format, stem, extensions, placeholders, members, are_sidecars)

    @property
    def has_rows(self) -> bool:
        """Whether its values are columns, which are only ever cut into rows."""
        return self.format in OF_ROWS

    @property
    def is_in_archive(self) -> bool:
        return is_in_archive(self.stem)

    @property
    def pattern(self) -> str:
        return self.stem + (self.extensions[0] if len(self.extensions) == 1 else ".*")


@dataclass(frozen=True)
class Series:
    """The values that one path pattern and one key pattern match, by their placeholders' values."""

    files: FileSet
    key: Key  # a pattern for each segment
    key_placeholders: tuple[str, ...]
    values: Mapping[Ids, FoundValue | None]  # None where one is broken
    whole: Series | None = None  # the one whose `rows` this is

    @property
    def placeholders(self) -> tuple[str, ...]:
        return self.files.placeholders + self.key_placeholders

    @property
    def literal_text(self) -> str:
        """The patterns without their placeholders and the extension."""
        return _NOT_LITERAL.sub(" ", " ".join([self.files.stem, *self.key]))

    @cached_property
    def words(self) -> set[str]:
        return words(self.literal_text)

    @property
    def has_named_key(self) -> bool:
        """Whether its key is a name that the writer gave to a column or to a variable."""
        return self.files.has_rows or (len(self.key) == 1 and self.first_axis is not None)

    @cached_property
    def first_axis(self) -> str | None:
        return next(iter(self.kinds)).first_axis

    @property
    def is_number(self) -> bool:
        """Whether each value is a single number."""
        return all(not each.shape and each.dtype is not None and each.dtype.kind in "biuf" for each in self.layouts)

    @cached_property
    def rows(self) -> Series | None:
        """The rows that were looked at, if the values are lists of them. Where they are files, it has their format."""
        lists = {ids: value.rows for ids, value in self.values.items() if value and value.rows}
        rows = {(*ids, str(number)): row for ids, own in lists.items() for number, row in enumerate(own)}
        if not rows:
            return None
        [(format, _)] = Counter(row.format for row in rows.values()).most_common(1)
        alike = {ids: row for ids, row in rows.items() if row.format == format}
        return replace(self, files=replace(self.files, format=format or self.files.format), values=alike, whole=self)

    @cached_property
    def kinds(self) -> Counter[FoundValue]:
        """How many of the sound values have each layout and way of storage."""
        return Counter(filter(None, self.values.values()))

    @cached_property
    def traits(self) -> Counter[str]:
        """How many of the values have each trait."""
        return Counter(trait for value in self.kinds.elements() for trait in value.traits)

    @property
    def has_palette(self) -> bool:
        """Whether most of the values are a palette's indices."""
        return 2 * self.traits["palette"] > self.kinds.total()

    @cached_property
    def layouts(self) -> list[Layout]:
        """The values' layouts, the commonest first."""
        return [value.layout for value, _ in self.kinds.most_common()]

    @cached_property
    def nbytes(self) -> int:
        return sum((value.size or value.layout.nbytes) * count for value, count in self.kinds.items())

    @cached_property
    def lengths(self) -> dict[Ids, int]:
        """The length of each value's first axis, where it has one."""
        return {ids: value.layout.shape[0] for ids, value in self.values.items() if value and value.layout.shape}


def escaped(text: str) -> str:
    """Escape braces, so that `text` is literal in a pattern."""
    return text.replace("{", "{{").replace("}", "}}")


def name_of(path: str) -> Name:
    stem, extension = os.path.splitext(path)
    return *stem.split("/"), extension


def file_sets(files: Sequence[FoundFile]) -> Iterator[FileSet]:
    """Group files by format and by the pattern that their paths follow. An archive may repeat the files beside it."""
    for are_members in False, True:
        yield from _file_sets(file for file in files if is_in_archive(file.path) == are_members)


def _file_sets(files: Iterable[FoundFile]) -> Iterator[FileSet]:
    by_depth: dict[tuple[str, int], dict[Name, FoundFile]] = defaultdict(dict)
    for file in files:
        name = name_of(file.path)
        by_depth[file.format, len(name)][name] = file
    families: list[tuple[str, Family]] = []
    for (format, _), by_name in by_depth.items():
        sorter = Sorter(
            {name: _form_of(file) for name, file in by_name.items()}, "media" if format in MEDIA else "files"
        )
        families += [(format, family) for family in sorter.families(list(by_name))]
    for format, family in families:
        members = [by_depth[format, len(name)][name] for name in family.names]
        others = [other for _, other in families if other is not family]
        *folders, last = _numbered("folder", family.segments[:-1]) or [""]
        placeholders = (*folders, "id") if last else ()
        if folders and next(own for own in family.segments if own.suffix is not None).names_archives:
            placeholders = (SHARD, *placeholders[1:])
        elif folders and format not in OF_ROWS and _are_classes(family, members, others):
            family, placeholders = _with_whole_names(family, others), (CLASS, *folders[1:], "name")
        yield FileSet.of(family, placeholders, members)


def _file_ids(family: Family) -> Iterator[Ids]:
    return family.ids(len(family.segments) - 1)  # an extension is no part of an id


def _are_classes(family: Family, members: Sequence[FoundFile], others: Sequence[Family]) -> bool:
    """Whether the outermost folders label the files: some hold several, and no other value goes with a file."""
    ids = set(_file_ids(family))
    if len({each[0] for each in ids}) == len(ids) or any(len(file.contents or ()) > 1 for file in members):
        return False
    own = _splits(family)  # another split may repeat the names
    return not any(overlap(ids, set(_file_ids(other))) for other in others if not own or _splits(other) in (own, set()))


def _splits(family: Family) -> set[str]:
    return words(" ".join(f"{prefix} {suffix or ''}" for prefix, suffix in family.segments)) & (TRAINING | HELD_OUT)


def _with_whole_names(family: Family, others: Sequence[Family]) -> Family:
    """Make ids of the classes' whole names, and of the files' too, as far as the pattern then matches no other file."""
    for wider in family.with_whole_names():
        if not any(wider.matches(name) for other in others for name in other.names):
            return wider
    return family


def series_in(files: FileSet) -> Iterator[Series]:
    """Group the values in a set of files by the pattern that their keys follow."""
    families = list(_key_families(files))
    values: list[dict[Ids, FoundValue | None]] = [{} for _ in families]
    places = {
        key: (own, ids)
        for family, own in zip(families, values, strict=True)
        for key, ids in zip(family.names, family.ids(len(family.segments)), strict=True)
    }
    fixed_keys = [(key, None) for key, (_, key_ids) in places.items() if not key_ids]
    for file_ids, file in files.members:
        for key, value in fixed_keys if file.contents is None else file.contents:
            own, key_ids = places[key]
            own[file_ids + key_ids] = value
    for family, own in zip(families, values, strict=True):
        placeholders = _numbered("key", family.segments)
        key = (
            family.names[0] if files.has_rows else _patterns(family.segments, placeholders)
        )  # a column's is no pattern
        if (series := Series(files, key, placeholders, own)).kinds:
            yield series


def _key_families(files: FileSet) -> Iterator[Family]:
    """A column, a member of a sidecar and a variable with named axes are each a field, however alike they are."""
    by_depth: dict[int, dict[Key, FoundValue | None]] = defaultdict(dict)
    for contents in {id(file.contents): file.contents for _, file in files.members}.values():
        for key, value in contents or ():
            by_depth[len(key)][key] = by_depth[len(key)].get(key) or value
    for depth, values in by_depth.items():
        are_variables = depth == 1 and any(value and value.first_axis for value in values.values())
        if files.has_rows or files.are_sidecars or are_variables:
            yield from (Family.of([key]) for key in values)
        else:
            layouts = {key: value.layout if value else None for key, value in values.items()}
            yield from Sorter(layouts, "keys").families(list(layouts))


def _form_of(file: FoundFile) -> Layout | None:
    """What tells this file from those of another field: its first layout, or for a table its columns."""
    if file.format in MEDIA or not file.contents:
        return None
    if file.format in OF_ROWS:
        return Layout(None, (0, hash(frozenset(key for key, _ in file.contents))))
    return next((value.layout for _, value in file.contents if value), None)


def _numbered(name: str, segments: Sequence[NameSegment]) -> tuple[str, ...]:
    """A placeholder for each segment that varies: key, key2, key3."""
    count = sum(segment.suffix is not None for segment in segments)
    return tuple(f"{name}{number}" if number > 1 else name for number in range(1, count + 1))


def _patterns(segments: Sequence[NameSegment], placeholders: Iterable[str]) -> tuple[str, ...]:
    names = iter(placeholders)
    return tuple(
        escaped(prefix) + ("" if suffix is None else f"{{{next(names)}}}{escaped(suffix)}")
        for prefix, suffix in segments
    )
