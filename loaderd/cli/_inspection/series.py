"""Group the surveyed values into series: all that one path pattern and one key pattern match, and so one field."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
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
from loaderd.cli._inspection.survey import FoundFile, FoundValue
from loaderd.formats.registry import FORMATS
from loaderd.protocol.declaration import Key

MEDIA = {name: format.medium for name, format in FORMATS.items() if format.medium}  # with the names of their fields
CLASS = "label"  # the placeholder for folders that are classes

_NOT_LITERAL = re.compile(r"\{\{|\}\}|\{[^{}]*\}")


@dataclass(frozen=True)
class FileSet:
    """Files of one format that one pattern matches."""

    format: str
    stem: str  # the pattern without its extension
    extensions: list[str]
    placeholders: tuple[str, ...]
    members: list[tuple[Ids, FoundFile]]

    @property
    def pattern(self) -> str:
        return self.stem + (self.extensions[0] if len(self.extensions) == 1 else ".*")


@dataclass(frozen=True)
class Series:
    """The values that one path pattern and one key pattern match, by their placeholders' values."""

    files: FileSet
    key: Key  # a pattern for each segment
    key_placeholders: tuple[str, ...]
    values: dict[Ids, FoundValue | None]  # None where one is broken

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
        return sum(value.layout.nbytes * count for value, count in self.kinds.items())

    @cached_property
    def lengths(self) -> dict[Ids, int]:
        """The length of each value's first axis, where it has one."""
        return {ids: value.layout.shape[0] for ids, value in self.values.items() if value and value.layout.shape}


def escaped(text: str) -> str:
    """Escape braces, so that `text` is literal in a pattern."""
    return text.replace("{", "{{").replace("}", "}}")


def file_sets(files: Iterable[FoundFile]) -> Iterator[FileSet]:
    """Group files by format and by the pattern that their paths follow."""
    by_depth: dict[tuple[str, int], dict[Name, FoundFile]] = defaultdict(dict)
    for file in files:
        stem, extension = os.path.splitext(file.path)
        name = (*stem.split("/"), extension)
        by_depth[file.format, len(name)][name] = file
    families: list[tuple[str, Family]] = []
    for (format, _), by_name in by_depth.items():
        layouts = {name: None if format in MEDIA else _first_layout(file) for name, file in by_name.items()}
        sorter = Sorter(layouts, "media" if format in MEDIA else "files")
        families += [(format, family) for family in sorter.families(list(by_name))]
    for format, family in families:
        members = [by_depth[format, len(name)][name] for name in family.names]
        others = [other for _, other in families if other is not family]
        *folders, last = _numbered("folder", family.segments[:-1]) or [""]
        placeholders = (*folders, "id") if last else ()
        if folders and _are_classes(family, members, others):
            family, placeholders = _with_whole_names(family, others), (CLASS, *folders[1:], "name")
        yield FileSet(
            format,
            "/".join(_patterns(family.segments[:-1], placeholders)),
            sorted(map(escaped, {name[-1] for name in family.names})),
            placeholders,
            list(zip(_file_ids(family), members, strict=True)),
        )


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
    places = [at for at, segment in enumerate(family.segments[:-1]) if segment.suffix is not None]
    for wider in map(family.widened, (places, places[:1])):
        if not any(wider.matches(name) for other in others for name in other.names):
            return wider
    return family


def series_in(files: FileSet) -> Iterator[Series]:
    """Group the values in a set of files by the pattern that their keys follow."""
    by_depth: dict[int, dict[Key, Layout | None]] = defaultdict(dict)
    for contents in {id(file.contents): file.contents for _, file in files.members}.values():
        for key, value in contents or ():
            by_depth[len(key)][key] = by_depth[len(key)].get(key) or (value.layout if value else None)
    found: list[Series] = []
    series_of_key: dict[Key, tuple[Series, Ids]] = {}
    for depth, layouts in by_depth.items():
        for family in Sorter(layouts, "keys").families(list(layouts)):
            found.append(series := _empty_series(files, family))
            series_of_key |= {key: (series, ids) for key, ids in zip(family.names, family.ids(depth), strict=True)}
    fixed_keys = [(key, None) for key, (_, key_ids) in series_of_key.items() if not key_ids]
    for file_ids, file in files.members:
        for key, value in fixed_keys if file.contents is None else file.contents:
            series, key_ids = series_of_key[key]
            series.values[file_ids + key_ids] = value
    return (series for series in found if series.kinds)


def _empty_series(files: FileSet, keys: Family) -> Series:
    placeholders = _numbered("key", keys.segments)
    return Series(files, _patterns(keys.segments, placeholders), placeholders, {})


def _first_layout(file: FoundFile) -> Layout | None:
    return next((value.layout for _, value in file.contents or () if value), None)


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
