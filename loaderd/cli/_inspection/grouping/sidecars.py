"""Find the texts and JSON documents that go with the samples by name, such as 0001.cls beside 0001.jpg."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from loaderd.arrays.layout import Layout, all_of
from loaderd.cli._inspection.grouping.file_sets import FileSet, name_of
from loaderd.cli._inspection.grouping.name_patterns import Family, Name, Sorter
from loaderd.cli._inspection.grouping.tables import number_type
from loaderd.cli._inspection.surveying.rows import TEXT, members
from loaderd.cli._inspection.surveying.survey import TEXTS, Survey
from loaderd.cli._inspection.surveying.values import FoundValue, Note, Values
from loaderd.cli._inspection.surveying.walk import is_in_archive
from loaderd.formats.source import Source


def sidecar_sets(found: Survey, sets: Sequence[FileSet]) -> Iterator[FileSet]:
    """Read the texts that most files of one of these sets have. All others, such as a README, stay unread."""
    samples = [
        (files, {ids for ids, _ in files.members}) for files in sets if files.placeholders and not files.has_rows
    ]
    for family in _families(found.ignored_of(*TEXTS)):
        paths = ["/".join(name[:-1]) + name[-1] for name in family.names]
        ways = (
            (files, spelled)
            for files, ids in samples
            if files.is_in_archive == is_in_archive(paths[0])
            for spelled in (family, *family.with_whole_names())
            if 2 * len(ids.intersection(spelled.ids(len(family.segments) - 1))) > max(len(ids), 2)
        )
        if way := next(ways, None):
            yield FileSet.of(way[1], way[0].placeholders, found.read(paths, _whole), are_sidecars=True)


def _families(paths: Sequence[str]) -> Iterator[Family]:
    alike: dict[tuple[str, int, bool], list[Name]] = defaultdict(list)
    for path in paths:
        alike[os.path.splitext(path)[1], path.count("/"), is_in_archive(path)].append(name_of(path))
    for names in alike.values():
        yield from Sorter(dict.fromkeys(names), "files").families(names)


def _whole(source: Source, format: str, note: Note) -> Values:
    """Describe a document by its members, and a text as the number that it spells, if it does."""
    content = source.read((), all_of(source.locate_existing(()).layout.shape))
    if format == "json":
        yield from members(content).items()
    else:
        yield (), FoundValue(Layout(np.dtype(dtype))) if (dtype := number_type([content])) else TEXT
