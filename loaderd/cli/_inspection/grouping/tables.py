"""Find the columns of a CSV table that name files, and say how to read the others."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from loaderd.cli._inspection.grouping.file_sets import FileSet, escaped
from loaderd.cli._inspection.snippet import FieldCall
from loaderd.cli._inspection.surveying.survey import TEXTS, FoundFile, Survey
from loaderd.errors import DataError
from loaderd.formats.csv.table import read_csv
from loaderd.index.join.columns import BLANK_SPELLINGS
from loaderd.protocol.declaration import CsvTable

CELLS_TRIED = 3  # the first rows' files may be missing
PLACES_TRIED = 64  # for each of those cells; "1" is part of many paths
CELLS_CHECKED = 200
FLOAT32_WHOLE_LIMIT = 2**24  # beyond it float32 rounds whole numbers, such as ids and times

_PLACEHOLDER = re.compile(r"[^{}:/]+")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?((0|[1-9][0-9]{0,17})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")  # "007" is a name

Affixes = tuple[str, str]  # what stands before and after a cell in a path


@dataclass(frozen=True)
class FoundTable:
    """A CSV table that the survey found, and the files that its columns name."""

    path: str
    columns: dict[str, list[str]]
    files: list[FileSet]  # those that its cells name
    naming: set[str]  # the columns that name them
    has_header: bool

    @staticmethod
    def read(path: str, found: Survey) -> FoundTable:
        """Read a table. It has no header if its first row names a file, as the others do."""
        with suppress(DataError):
            bare = FoundTable._linked(path, found, has_header=False)
            if bare._begins_with_a_file():
                return bare
        return FoundTable._linked(path, found, has_header=True)

    @staticmethod
    def _linked(path: str, found: Survey, has_header: bool) -> FoundTable:
        """Read a table, and work out which of its columns name surveyed files."""
        columns = read_csv(CsvTable(os.path.join(found.root, path), None if has_header else ()), ()).columns
        files = {file.path: file for file in found.files if file.format not in TEXTS}
        links = [
            (name, affixes, share)
            for name, cells in columns.items()
            if _PLACEHOLDER.fullmatch(name) and 2 * len(set(cells)) > len(cells)  # a class names no single file
            for affixes, share in _ways_to_name(cells, files)
        ]
        # Numbers fit numbered files by chance too, so whole names go first, and each file is named only once.
        links.sort(key=lambda link: (_are_numbers(columns[link[0]]), not link[0].lower().endswith("id"), -link[2]))
        sets, naming, taken = [], set[str](), set[str]()
        for name, (before, after), _ in links:
            paths = [before + cell + after for cell in columns[name]]
            is_chance = naming and name not in naming and _are_numbers(columns[name])
            if not is_chance and taken.isdisjoint(paths):
                members = [((str(row),), files[path]) for row, path in enumerate(paths) if path in files]
                pattern = f"{escaped(before)}{{{name}}}{escaped(after)}"
                sets.append(FileSet(members[0][1].format, pattern, [""], ("row",), list(members)))
                naming.add(name)
                taken.update(paths)
        return FoundTable(path, columns, sets, naming, has_header)

    def _begins_with_a_file(self) -> bool:
        """Whether the first row names a file of its own. The 0 with which pandas heads a column may name another's."""
        return any(
            files.members[0][0] == ("0",) and all(file is not files.members[0][1] for _, file in files.members[1:])
            for files in self.files
        )

    @property
    def length(self) -> int:
        return len(next(iter(self.columns.values())))

    def argument(self, path: str) -> str | FieldCall:
        """Return what declares this table, which lies at `path`."""
        return path if self.has_header else FieldCall("csv", (path,), {"columns": list(self.columns)})

    def fields(self) -> Iterator[tuple[str, FieldCall]]:
        """Propose an `ld.column` field for each column that names no files."""
        for name, cells in self.columns.items():
            if name not in self.naming:
                yield name, FieldCall("column", (name,), {} if name in self.numbers_with_na else _reading_of(cells))

    @cached_property
    def numbers_with_na(self) -> list[str]:
        """The columns of numbers that spell a blank as NA, NULL or the like, and so cannot be parsed."""
        distinct = ((name, set(_filled(cells))) for name, cells in self.columns.items())
        numbers = ((name, list(cells - BLANK_SPELLINGS)) for name, cells in distinct if cells & BLANK_SPELLINGS)
        return [name for name, cells in numbers if cells and number_type(cells)]


def number_type(texts: Sequence[str]) -> str | None:
    """Name the dtype to parse these texts as, if all of them are numbers."""
    if all(map(_INTEGER.fullmatch, texts)):
        return "int64"
    if not all(map(_DECIMAL.fullmatch, texts)):
        return None
    return "float32" if all(abs(float(text)) <= FLOAT32_WHOLE_LIMIT for text in texts) else "float64"


def _ways_to_name(cells: Sequence[str], files: Mapping[str, FoundFile]) -> Iterator[tuple[Affixes, float]]:
    """Yield the affixes that turn most of the cells into paths of files, and for what share of them."""
    checked = cells[:: len(cells) // CELLS_CHECKED + 1]
    ways: dict[Affixes, None] = {}
    for cell in filter(None, cells[:CELLS_TRIED]):
        whole = re.compile(rf"(?<![0-9]){re.escape(cell)}(?![^\W_])")
        matches = (match for path in files if cell in path for match in whole.finditer(path))
        ways |= dict.fromkeys((m.string[: m.start()], m.string[m.end() :]) for m in islice(matches, PLACES_TRIED))
    for before, after in ways:
        if (share := sum(before + cell + after in files for cell in checked) / len(checked)) > 0.5:
            yield (before, after), share


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(map(str.isdigit, cells))


def _filled(cells: Sequence[str]) -> list[str]:
    """Leave out the cells that `missing=` fills in a column of numbers."""
    return [cell for cell in cells if cell.strip().lower() not in ("", "nan")]


def _reading_of(cells: Sequence[str]) -> dict[str, object]:
    """Choose the arguments of `ld.column` for these cells: a dtype for numbers, or encoding for repeated labels."""
    if (filled := _filled(cells)) and (dtype := number_type(filled)):
        return {"dtype": dtype} if len(filled) == len(cells) else {"dtype": dtype, "missing": None}
    return {"encode": True} if all(cells) and 2 * len(set(cells)) <= len(cells) else {}
