"""A CSV table as people and spreadsheets save it. The names that a declaration uses show which row is the header."""

import csv
import io
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, islice
from typing import NamedTuple

from loaderd.errors import DataError
from loaderd.formats.diagnosis import POINTERS, diagnose
from loaderd.storage.registry import open_file

DELIMITERS = ",;\t|"  # in order of preference
HEADER_SEARCH_ROWS = 100
TITLE_ROWS = 10
_DECLARED_DELIMITER = re.compile(r'"?sep=([^"\r\n])')  # Excel's first line
_NOT_A_TABLE = re.compile(rb"\Z|\s*<(!doctype )?html|\x1f\x8b", re.IGNORECASE)
_BINARY_TABLES = {
    b"PK\x03\x04": "a spreadsheet (.xlsx or .ods) or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    b"PAR1\x15": "a Parquet file",
}
_SAVE_AS_CSV = "Save it as 'CSV UTF-8', or read it with pandas and pass the DataFrame"


class CsvTable(NamedTuple):
    """A CSV file's named columns, as text."""

    columns: dict[str, list[str]]
    lines: Sequence[int]  # of the file, on which each row begins


@dataclass(frozen=True)
class _Header:
    """A row that may be the header, as split by one delimiter."""

    delimiter: str
    row: int  # from 0, blank rows included
    cells: list[str]

    @property
    def is_padded(self) -> bool:
        return any(cell != cell.strip() for cell in self.cells)

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def count(self, names: Collection[str]) -> int:
        return len({cell.strip().strip('"') for cell in self.cells}.intersection(names))


def read_csv(path: str, wanted: Collection[str]) -> CsvTable:
    """Read every named column as text. The header is the first of the rows that hold the most `wanted` names."""
    text = _read_text(path)
    lines = io.StringIO(text, newline="")
    declared = _DECLARED_DELIMITER.match(text)
    header = _find_header(path, lines, declared[1] if declared else DELIMITERS, wanted)
    rows = _rows(path, lines, header)
    line, header_cells = next(rows)
    names = _column_names(path, line, header_cells)
    width = len(names)
    cells: list[str] = []  # flat, because a list for each row keeps the garbage collector busy for seconds
    row_lines = array("q")
    for line, row in rows:
        if not any(map(str.strip, row)):
            continue
        if len(row) != width and (len(row) < width or any(map(str.strip, row[width:]))):
            raise DataError(
                path,
                f"line {line:,} has {len(row)} cells, but the header has {width} ({', '.join(names)})",
                f"Name every column, give each row a cell for each, and quote cells that hold {header.delimiter!r}",
            )
        if row == header_cells and width > 1:
            raise DataError(path, f"line {line:,} repeats the header", "Delete that line")
        cells += row[:width]
        row_lines.append(line)
    if not cells:
        raise DataError(path, "it has a header but no rows", "Add a row for each sample")
    if header.is_padded:  # spaces round the names are layout, so those round the cells are too
        cells = [cell.strip() for cell in cells]
    return CsvTable({name: cells[column::width] for column, name in enumerate(names) if name}, row_lines)


def _read_text(path: str) -> str:
    with open_file(path) as file:
        data = file.stream().read()
    if data.startswith(POINTERS) or _NOT_A_TABLE.match(data):
        raise diagnose(path, "", "a CSV table", ValueError("it is not text"))
    for signature, kind in _BINARY_TABLES.items():
        if data.startswith(signature):
            raise DataError(path, f"it is {kind}, not CSV", _SAVE_AS_CSV)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error.object, error.start) from None
    if "\0" in text:  # valid UTF-8, but only UTF-16 and binary files hold it
        raise _not_utf8(path, data, data.index(0))
    return text


def _not_utf8(path: str, data: bytes, at: int) -> DataError:
    line = len(data[: at + 1].splitlines())
    return DataError(path, f"it is not UTF-8 text: line {line:,} holds the byte 0x{data[at]:02x}", _SAVE_AS_CSV)


def _find_header(path: str, lines: io.StringIO, delimiters: str, wanted: Collection[str]) -> _Header:
    candidates = []
    for delimiter in delimiters:
        lines.seek(0)
        with suppress(csv.Error):  # the wrong delimiter can make one endless cell; a real fault is met again later
            for row, cells in enumerate(islice(csv.reader(lines, delimiter=delimiter), HEADER_SEARCH_ROWS)):
                if any(map(str.strip, cells)):
                    candidates.append(_Header(delimiter, row, cells))
    if not candidates:
        raise DataError(path, "it has no header row", "Begin it with a row that names its columns")
    header = max(candidates, key=lambda found: (found.count(wanted), -found.row, len(found.cells)))
    if not wanted:
        return _below_titles(header, candidates)
    if not header.count(wanted):
        raise DataError(
            path,
            f"it has no column named {' or '.join(map(repr, sorted(wanted)))}; "
            f"its first row is {header.delimiter.join(header.cells)[:200]!r}",
            "Give it a header row with the declaration's names, separated by commas, semicolons or tabs",
        )
    return header


def _below_titles(first: _Header, candidates: list[_Header]) -> _Header:
    """Find the header when there are no names to go by, skipping titles.

    A title is a row with a single cell, above rows that agree on having more.
    """
    by_delimiter = [
        [row for row in candidates if row.delimiter == delimiter] for delimiter in DELIMITERS + first.delimiter
    ]
    headers = []
    for rows in by_delimiter if first.filled == 1 else ():
        below = list(dropwhile(lambda row: row.filled == 1 and row.row < TITLE_ROWS, rows))
        if len(below) > 1 and below[0].filled > 1 and len({len(row.cells) for row in below}) == 1:
            headers.append(below[0])
    return max(headers, key=lambda found: (-found.row, found.filled), default=first)


def _rows(path: str, lines: io.StringIO, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it, each with the number of its first line."""
    lines.seek(0)
    above = csv.reader(lines, delimiter=header.delimiter)  # not strict: a title may quote as it likes
    for _ in range(header.row):
        next(above)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True)
    line = header_line = above.line_num + 1
    try:
        for row in reader:
            yield line, row
            line = header_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            path,
            f"the row on line {line:,} has an unclosed or stray quote, or an oversized cell ({error})",
            "Put quotes round the whole cell, and double each quote inside it",
        ) from None


def _column_names(path: str, line: int, cells: list[str]) -> list[str]:
    """Return the names up to the last named column. An earlier one may have none, like the index that pandas writes."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise DataError(path, f"the header on line {line:,} has {count} columns named {name!r}", "Rename them")
    return names
