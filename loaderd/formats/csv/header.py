"""Find a CSV table's separator and its header. The names that a declaration uses show which row that is."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice, pairwise

from loaderd.errors import DataError
from loaderd.formats.csv.quoting import Warn, is_key, share_a_key
from loaderd.formats.csv.rows import Body, first_row, split
from loaderd.protocol.declaration import CsvTable

DELIMITERS = ",;\t|"  # in order of preference
HEADER_SEARCH_ROWS = 100
TITLE_ROWS = 10
_DECLARED_DELIMITER = re.compile(r'"?sep=([^"\r\n])')  # Excel's first line
_QUOTED = re.compile(r'(?<!\w)"[^"]*"')
_NAME_THE_COLUMNS = "If it has no header, pass the table as ld.csv(path, columns=[...])"


@dataclass(frozen=True)
class _Row:
    """One of the first rows, as split by one delimiter."""

    delimiter: str
    start: int  # the number of lines above it
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def count(self, names: Collection[str]) -> int:
        return len({cell.strip().strip('"') for cell in self.cells}.intersection(names))


_Splits = dict[str, list[_Row]]  # the first rows that are not blank, by delimiter


def find_body(table: CsvTable, lines: list[str], wanted: Collection[str], warn: Warn) -> Body:
    """Find where a table's rows begin, what separates their cells, and the names of those.

    The header is the first of the rows that hold the most `wanted` names. Empty `table.columns` numbers the columns.
    """
    declared = _DECLARED_DELIMITER.match("".join(lines[:1]))
    usual = "\t" + DELIMITERS if table.path.lower().endswith(".tsv") else DELIMITERS
    delimiters, start = table.separator or (declared[1] if declared else usual), int(bool(declared))
    quoted = table.quoted is not False
    splits = {each: rows for each in delimiters if (rows := list(_first_rows(lines, start, each, quoted)))}
    if table.columns is not None:  # rows of quoted blanks are rows too, and show their delimiter as plain text
        plain = {each: list(_first_rows(lines, start, each, quoted=False)) for each in delimiters}
        splits = {each: splits.get(each, rows) for each, rows in plain.items() if rows}
    if not splits:
        cause = "it has no header row" if table.columns is None else "it has no rows"
        raise DataError(table.path, cause, "Begin it with a row that names its columns, and add one for each sample")
    if table.columns is not None:
        return _headerless(table, lines, start, splits, warn)
    header = _named_header(table.path, splits, wanted) if wanted else _unnamed_header(splits)
    _check_titles(header, splits[header.delimiter], warn)
    has_spaces = any(map(_has_spaces, header.cells))
    cells, last = first_row(
        table.path, lines, header.start, header.delimiter, quoted=quoted, skipinitialspace=has_spaces
    )
    names = _column_names(table.path, header.start + 1, cells)
    text = "".join(lines[header.start : last]).rstrip("\r\n")
    bare = (_QUOTED.sub("name", text) if quoted else text).split(header.delimiter)[: len(names)]
    is_padded = any(map(_has_spaces, bare))
    if is_padded and not _is_evenly_padded(bare):
        _check_spaces([row for row in splits[header.delimiter] if row.start >= last], warn)
    written = cells if is_padded else header.cells
    return Body(table.path, lines, last, header.delimiter, names, written, is_padded, table.quoted is not None)


def _first_rows(lines: list[str], start: int, delimiter: str, quoted: bool) -> Iterator[_Row]:
    reader, above = split(islice(lines, start, None), delimiter, quoted), start  # not strict: a title quotes at will
    for cells in islice(reader, HEADER_SEARCH_ROWS):
        if any(map(str.strip, cells)):
            yield _Row(delimiter, above, cells)
        above = start + reader.line_num


def _named_header(path: str, splits: _Splits, wanted: Collection[str]) -> _Row:
    rows = (row for rows in splits.values() for row in rows)
    header = max(rows, key=lambda row: (row.count(wanted), -row.start, len(row.cells)))
    if not header.count(wanted):
        raise DataError(
            path,
            f"it has no column named {' or '.join(map(repr, sorted(wanted)))}; "
            f"its first row is {header.delimiter.join(header.cells)[:200]!r}",
            "Give it a header row with the declaration's names, separated by commas, semicolons, tabs or bars, or by "
            f"ld.csv's separator=. {_NAME_THE_COLUMNS}",
        )
    return header


def _unnamed_header(splits: _Splits) -> _Row:
    """Find the header when there are no names to go by, skipping titles.

    A title is a row with a single cell, above rows that agree on having more.
    """
    first = max((rows[0] for rows in splits.values()), key=lambda row: (-row.start, len(row.cells)))
    headers = []
    for rows in splits.values() if first.filled == 1 else ():
        below = list(dropwhile(lambda row: row.filled == 1 and row.start < TITLE_ROWS, rows))
        if len(below) > 1 and below[0].filled > 1 and len({len(row.cells) for row in below}) == 1:
            headers.append(below[0])
    return max(headers, key=lambda row: (-row.start, row.filled), default=first)


def _check_titles(header: _Row, rows: list[_Row], warn: Warn) -> None:
    """Warn if the rows above the header look like data, in which a cell happens to equal a column's name."""
    above = [row for row in rows if row.start < header.start and not row.cells[0].startswith("#")]
    if not above or above[-1].start + 1 < header.start or any(row.filled < header.filled for row in above):
        return
    if len(above) > 2 or share_a_key([above[-1].cells, header.cells]):
        surprise = f"line {header.start + 1:,} was taken for its header, and the rows above it were left out"
        warn(surprise, f"{_NAME_THE_COLUMNS}. If they are titles, put an empty line below them")


def _has_spaces(cell: str) -> bool:
    return cell != cell.strip()


def _is_evenly_padded(header: list[str]) -> bool:
    """Whether every separator has a space beside it, as in `a, b, c`. Spaces round the first name alone are a slip."""
    is_spaced = all(left[-1:].isspace() or right[:1].isspace() for left, right in pairwise(header))
    return is_spaced and any(map(_has_spaces, header[1:]))


def _check_spaces(rows: list[_Row], warn: Warn) -> None:
    """Warn if cells have spaces round them, below a header that leaves it open whether those are layout."""
    if spaced := next((row for row in rows if any(map(_has_spaces, row.cells))), None):
        warn(
            f"its header has stray spaces, so those round its cells, as on line {spaced.start + 1:,}, are removed",
            "If they are text, delete the header's. If they are layout, put a space after each of its separators",
        )


def _column_names(path: str, line: int, cells: list[str]) -> list[str]:
    """Return the names up to the last named column. An earlier one may have none, like the index that pandas writes."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise DataError(path, f"the header on line {line:,} has {count} columns named {name!r}", "Rename them")
    return names


def _headerless(table: CsvTable, lines: list[str], start: int, splits: _Splits, warn: Warn) -> Body:
    delimiter, width = _fitting_delimiter(table, lines, start, splits)
    first, *others = splits[delimiter]
    names = table.columns or [f"column_{number + 1}" for number in range(width)]
    if [cell.strip().casefold() for cell in first.cells[:width]] == [name.casefold() for name in names]:
        raise DataError(table.path, f"line {first.start + 1:,} is a header", "Leave out columns=")
    if len(others) > 1 and not any(map(is_key, first.cells)) and share_a_key(row.cells for row in others):
        surprise = f"line {first.start + 1:,} is read as a row, but looks like a header or a title"
        warn(surprise, "If it is, leave out columns=, or delete the line")
    return Body(table.path, lines, start, delimiter, names, keeps_spaces=table.quoted is not None)


def _fitting_delimiter(table: CsvTable, lines: list[str], start: int, splits: _Splits) -> tuple[str, int]:
    """Choose the delimiter that gives the most rows a cell for each column. Returns it and the number of columns."""
    named = len(table.columns or ())
    ranks, widths = {}, {}
    for delimiter, quoted in splits.items():
        plain = list(_first_rows(lines, start, delimiter, quoted=False))
        widths[delimiter] = width = named or len(quoted[0].cells)
        fit = max(sum(row.filled <= width <= len(row.cells) for row in rows) / len(rows) for rows in (quoted, plain))
        is_prose = delimiter in ",;" and any(cell.startswith(" ") for row in quoted for cell in row.cells[1:])
        # Any absent delimiter fits a single column, and must not hide one that divides every row.
        divides = not is_prose and len({len(row.cells) for row in quoted}) == 1 and quoted[0].filled > 1
        ranks[delimiter] = (named == 1 and divides, fit * (bool(named) or width > 1), not is_prose, delimiter == "\t")
    best, *tied = (delimiter for delimiter, rank in ranks.items() if rank == max(ranks.values()))
    if tied and widths[best] > 1 and ranks[best][1]:
        cause = f"both {best!r} and {tied[0]!r} divide its rows into columns"
        raise DataError(table.path, cause, "Say which is meant, with ld.csv's separator=")
    if not ranks[best][1]:  # none fits, so the error should speak of the likeliest
        best = max(splits, key=lambda delimiter: min(len(row.cells) for row in splits[delimiter]))
    return best, widths[best]
