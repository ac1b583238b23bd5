"""Split the lines below a CSV table's header into rows, with quotation marks as quoting or as plain text."""

import csv
import importlib.util
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from loaderd.errors import DataError

QUOTES_AS_TEXT = "If its quotation marks are plain text, pass the table as ld.csv(path, quoted=False)"


def _unlimited_parser() -> Any:
    """Load another instance of the csv module's parser, whose limit on a cell's size is not the whole process's."""
    spec = importlib.util.find_spec(csv.reader.__module__)
    assert spec and spec.loader
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(sys.maxsize)
    return parser


_PARSER = _unlimited_parser()


def split(lines: Iterable[str], separator: str, quoted: bool, **options: bool) -> Any:
    """Return a `csv.reader` that takes cells of any length."""
    return _PARSER.reader(
        lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, **options
    )


class RowError(DataError):
    """A row cannot be read. `line` tells how far the reading got."""

    def __init__(self, path: str, line: int, cause: str, remedy: str) -> None:
        super().__init__(path, cause, remedy)
        self.line = line


class ParsedRows(NamedTuple):
    """One reading of a table's rows."""

    cells: list[str]  # flat, because a list for each row keeps the garbage collector busy for seconds
    lines: Sequence[int]  # on which each row begins, from 1
    spans: list[tuple[int, int]]  # the first and the last line of each row that has several
    spaces_line: int  # the first line that was skipped although it has a cell of spaces, or 0


@dataclass(frozen=True)
class Body:
    """The lines of a table, of which the first `start` hold its titles and its header."""

    path: str
    lines: list[str]
    start: int
    separator: str
    names: Sequence[str]
    header: list[str] | None = None  # as it is written; None if the names come from columns=
    is_padded: bool = False  # spaces round unquoted names are layout, so those round unquoted cells are too
    keeps_spaces: bool = False  # a row whose cells hold nothing but spaces is not blank

    def rows(self, quoted: bool) -> ParsedRows:
        """Read every row that is not blank. Raises RowError at the first that does not fit the names."""
        below = islice(self.lines, self.start, None)
        reader = split(below, self.separator, quoted, skipinitialspace=self.is_padded, strict=True)
        width, last = len(self.names), self.start
        # Files that were joined repeat the header, and perhaps its byte order mark.
        headers = [self.header, ["\ufeff" + self.header[0], *self.header[1:]]] if self.header and width > 1 else []
        cells: list[str] = []
        lines, spans, spaces_line = array("q"), [], 0
        try:
            for row in reader:
                line, last = last + 1, self.start + reader.line_num
                if not any(map(str.strip, row)) and not self._is_meant(row, line):
                    has_spaces = len(row) == width and any(row) and not self.is_padded
                    if has_spaces and not self.keeps_spaces:
                        spaces_line = spaces_line or line
                    if not (has_spaces and self.keeps_spaces):
                        continue
                if len(row) != width and (len(row) < width or any(map(str.strip, row[width:]))):
                    raise self._misfit(line, len(row), quoted)
                if row in headers:
                    raise RowError(self.path, line, f"line {line:,} repeats the header", "Delete that line")
                cells += self._unpadded(row[:width], line, last, quoted) if self.is_padded else row[:width]
                lines.append(line)
                if last > line:
                    spans.append((line, last))
        except _PARSER.Error as error:
            raise stray_quote(self.path, last + 1, error) from None
        return ParsedRows(cells, lines, spans, spaces_line)

    def _is_meant(self, row: list[str], line: int) -> bool:
        """Whether a row of blank cells has quotation marks that make it a row, or that may be cells themselves."""
        if '"' not in self.lines[line - 1]:
            return False
        return len(row) >= len(self.names) or any(each in "".join(row) for each in (self.separator, "\r", "\n"))

    def _unpadded(self, row: list[str], first: int, last: int, quoted: bool) -> Iterator[str]:
        """Strip the cells that are not in quotes. The parser does not tell which, so follow it in the text."""
        if not quoted or '"' not in self.lines[first - 1]:
            yield from map(str.strip, row)
            return
        rest = "".join(self.lines[first - 1 : last])
        for cell in row:
            rest = rest.lstrip(" ")
            marks = cell.count('"') + 2 if rest.startswith('"') else 0
            yield cell if marks else cell.strip()
            rest = rest[len(cell) + marks + 1 :]

    def _misfit(self, line: int, count: int, quoted: bool) -> RowError:
        namer = "the header" if self.header else "columns="
        cause = f"line {line:,} has {count} cells, but {namer} has {len(self.names)} ({', '.join(self.names)})"
        remedy = f"Name every column, give each row a cell for each, and quote cells that hold {self.separator!r}"
        if quoted and '"' in self.lines[line - 1]:
            remedy += f". {QUOTES_AS_TEXT}"
        elif not self.header or len(self.names) == 1:
            remedy += ". If that is not its separator, pass the table as ld.csv(path, separator=...)"
        return RowError(self.path, line, cause, remedy)


def first_row(path: str, lines: list[str], start: int, separator: str, **options: bool) -> tuple[list[str], int]:
    """Read the row that begins after `start` lines. Returns its cells, and the number of its last line."""
    reader = split(islice(lines, start, None), separator, strict=True, **options)
    try:
        return next(reader), start + reader.line_num
    except _PARSER.Error as error:
        raise stray_quote(path, start + 1, error) from None


def stray_quote(path: str, line: int, error: Exception) -> RowError:
    cause = f"the row on line {line:,} has an unclosed or stray quote ({error})"
    return RowError(
        path, line, cause, f"Put quotes round the whole cell, and double each one inside it. {QUOTES_AS_TEXT}"
    )
