"""Group the surveyed values into series: all that one path pattern and one key pattern match, and so one field."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from loaderd.arrays.layout import Layout
from loaderd.cli._inspection.grouping.file_sets import FileSet, numbered, patterns
from loaderd.cli._inspection.grouping.name_patterns import Family, Ids, Name, Sorter
from loaderd.cli._inspection.lexicon import ACTIONS, words
from loaderd.cli._inspection.surveying.values import FoundValue
from loaderd.protocol.declaration import Key

MEMBER_LIMIT = 256  # fields that one episode may have under one pattern

_NOT_LITERAL = re.compile(r"\{\{|\}\}|\{[^{}]*\}")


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
    def place(self) -> str:
        """Its path and key patterns, for a message."""
        return f"{self.files.pattern}, key {'/'.join(self.key)}" if self.key else self.files.pattern

    @property
    def is_sparse(self) -> bool:
        return bool(self.traits["sparse"])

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

    @cached_property
    def last_lengths(self) -> dict[Ids, int]:
        """The length of each value's last axis, where it has one."""
        return {ids: value.layout.shape[-1] for ids, value in self.values.items() if value and value.layout.shape}


def series_in(files: FileSet) -> Iterator[Series]:
    """Group the values in a set of files by the pattern that their keys follow."""
    families = list(_key_families(files))
    found = list(_series_of(files, families))
    steps = [series for _, series in found if _has_steps(series)]
    members = [own for family, series in found for own in _members(family, series, steps)]
    if len(members) > len(found):
        found = list(_series_of(files, members))
    return (series for _, series in found)


def _has_steps(series: Series) -> bool:
    """Whether the values' first axes seem to count the steps of episodes: they are actions, or vary in length."""
    return bool(series.words & ACTIONS) or len(set(series.lengths.values())) > 1


def _members(family: Family, series: Series, steps: Sequence[Series]) -> list[Family]:
    """Divide a family whose last placeholders name the parts of an episode, such as its cameras, and no samples.

    That shows in another series, which has one value where this has a few of the same length.
    """
    for other in steps:
        shared = len(other.placeholders)
        if shared >= len(series.placeholders) or not series.lengths:
            continue
        agreeing = sum(other.lengths.get(ids[:shared]) == length for ids, length in series.lengths.items())
        parts: dict[Ids, list[Name]] = defaultdict(list)
        for name, ids in zip(family.names, family.ids(len(family.segments)), strict=True):
            parts[ids[len(other.key_placeholders) :]].append(name)
        if 2 * agreeing > len(series.lengths) and len(parts) <= MEMBER_LIMIT:
            return list(map(Family.of, parts.values()))
    return [family]


def _series_of(files: FileSet, families: Sequence[Family]) -> Iterator[tuple[Family, Series]]:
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
        placeholders = numbered("key", family.segments)
        key = family.names[0] if files.has_rows else patterns(family.segments, placeholders)  # a column's is no pattern
        if (series := Series(files, key, placeholders, own)).kinds:
            yield family, series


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
            matrices = {key for key, value in values.items() if value and "sparse" in value.traits}
            for keys in filter(None, ([key for key in values if key not in matrices], sorted(matrices))):
                layouts = {key: value.layout if (value := values[key]) else None for key in keys}
                yield from Sorter(layouts, "keys").families(keys)
