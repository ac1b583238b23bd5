"""Group the surveyed files into sets: those of one format that one path pattern matches."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from loaderd.arrays.layout import Layout
from loaderd.cli._inspection.grouping.name_patterns import Family, Ids, Name, NameSegment, Sorter, overlap
from loaderd.cli._inspection.grouping.partitions import placeholders_of, with_partitions
from loaderd.cli._inspection.lexicon import HELD_OUT, TRAINING, words
from loaderd.cli._inspection.surveying.survey import FoundFile
from loaderd.cli._inspection.surveying.walk import is_in_archive
from loaderd.formats.registry import FORMATS

MEDIA = {name: format.medium for name, format in FORMATS.items() if format.medium}  # with the names of their fields
CLASS = "label"  # the placeholder for folders that are classes
SHARD = "shard"  # and for archives, which never are
OF_ROWS = ("parquet", "arrow", "jsonl")  # the formats whose keys are columns


@dataclass(frozen=True)
class FileSet:
    """Files of one format that one pattern matches."""

    format: str
    stem: str  # the pattern without its extension
    extensions: list[str]
    placeholders: tuple[str, ...]
    members: list[tuple[Ids, FoundFile]]
    are_sidecars: bool = False
    partitions: tuple[tuple[str, str], ...] = ()  # the placeholder and the key of each folder that is called key=value

    @staticmethod
    def of(
        family: Family, placeholders: tuple[str, ...], files: Sequence[FoundFile], *, are_sidecars: bool = False
    ) -> FileSet:
        stem = "/".join(patterns(family.segments[:-1], placeholders))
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
        forms = {name: _form_of(file) for name, file in by_name.items()}
        sorter = Sorter(forms, "media" if format in MEDIA else "tables" if format in OF_ROWS else "files")
        families += [(format, family) for family in sorter.families(list(by_name))]
    for format, family in families:
        members = [by_depth[format, len(name)][name] for name in family.names]
        others = [other for _, other in families if other is not family]
        if format in OF_ROWS and (partitioned := _partitioned(family, members, others)):
            yield partitioned
            continue
        *folders, last = numbered("folder", family.segments[:-1]) or [""]
        placeholders = (*folders, "id") if last else ()
        if folders and next(own for own in family.segments if own.suffix is not None).names_archives:
            placeholders = (SHARD, *placeholders[1:])
        elif folders and format not in OF_ROWS and _are_classes(family, members, others):
            family, placeholders = _with_whole_names(family, others), (CLASS, *folders[1:], "name")
        yield FileSet.of(family, placeholders, members)


def _partitioned(family: Family, members: Sequence[FoundFile], others: Sequence[Family]) -> FileSet | None:
    """Return the set of a family's files if they lie in Hive partitions."""
    family, keys = with_partitions(family, others)
    if not keys:
        return None
    named = placeholders_of(family, keys)
    partitions = tuple((placeholder, key) for placeholder, key in named.items() if key)
    return replace(FileSet.of(family, tuple(named), members), partitions=partitions)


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


def _form_of(file: FoundFile) -> Layout | None:
    """What tells this file from those of another field: its first layout, or for a table its columns."""
    if file.format in MEDIA or not file.contents:
        return None
    if file.format in OF_ROWS:
        return Layout(None, (0, hash(frozenset(key for key, _ in file.contents))))
    return next((value.layout for _, value in file.contents if value), None)


def numbered(name: str, segments: Sequence[NameSegment]) -> tuple[str, ...]:
    """A placeholder for each segment that varies: key, key2, key3."""
    count = sum(segment.suffix is not None for segment in segments)
    return tuple(f"{name}{number}" if number > 1 else name for number in range(1, count + 1))


def patterns(segments: Sequence[NameSegment], placeholders: Iterable[str]) -> tuple[str, ...]:
    """Write each segment as a pattern, with the next placeholder where it varies."""
    names = iter(placeholders)
    return tuple(
        escaped(prefix) + ("" if suffix is None else f"{{{next(names)}}}{escaped(suffix)}")
        for prefix, suffix in segments
    )
