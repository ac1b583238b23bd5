"""Tell whether a table's quotation marks are quoting or plain text, and warn where it does not show that.

Commas and semicolons always come with quoting. Tabs and bars do when pandas or Excel wrote them, but not in a corpus
of sentences, where a mark that opens in one row and closes in another would swallow the rows between.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from loaderd.formats.csv.rows import QUOTES_AS_TEXT, Body, ParsedRows, RowError

CORPUS_SEPARATORS = "\t|"
CHANCE = 0.1  # so many of the cells of several lines may split like rows, with nothing else to suggest that they are
MOSTLY = 0.75  # with so many of its cells in marks, a table looks like one that quotes them all

_ENCLOSED = re.compile(r'\s*"[^"]*"\s*')
_WORD = re.compile(r'[^\s"]+')
_DIGIT_OR_EXTENSION = re.compile(r"\d|\w\.\w")
_AS_QUOTING = "If they are quoting, pass quoted=True"

Warn = Callable[[str, str], None]  # given the surprise and the remedy


class _Swallowed(NamedTuple):
    """A quoted cell whose lines could each be a row."""

    first: int
    last: int
    is_evident: bool


class _Marks:
    """A table's quotation marks: the cells that they enclose as quoting would, and whether any is left over."""

    def __init__(self, body: Body) -> None:
        self._body, self._text = body, "".join(body.lines[body.start :])
        edges = re.escape(body.separator) + r"\r\n"
        pattern = rf'"(?:(?<![^{edges}{" " * body.is_padded}]")([^"]*(?:""[^"]*)*)"(?![^{edges}]))?'
        found = list(re.finditer(pattern, self._text))
        self.cells = [cell for cell in found if cell[1] is not None]
        self.has_loose = len(self.cells) < len(found)

    def sign_of_quoting(self) -> int | None:
        """Find a line that only a program would write: it escapes marks, has an empty pair, or most cells have them."""
        cells = (cell.start() for cell in self.cells if ('""' in cell[1] or not cell[1]) and "\n" not in cell[1])
        at = next(cells, self._text.find('\\"'))
        width, lines = len(self._body.names), self._body.lines[self._body.start :]
        if at < 0 and width > 1 and len(self.cells) >= MOSTLY * width * sum(not line.isspace() for line in lines):
            at = self.cells[0].start()
        return None if at < 0 else self.line_at(at)

    def are_needed(self) -> bool:
        """Whether a cell could not do without its marks, or else they are just those that Excel puts round commas."""
        if any(not cell[1] or re.search(rf'["\r\n{re.escape(self._body.separator)}]', cell[1]) for cell in self.cells):
            return True
        commas = [cell[1].count(",") for cell in self.cells]
        return all(commas) and sum(commas) == self._text.count(",") and "\r\n" in self._text

    def line_at(self, at: int) -> int:
        return self._body.start + 1 + len(re.findall(r"\r\n?|\n", self._text[:at]))


def read_rows(body: Body, warn: Warn) -> ParsedRows:
    """Read the rows in the way that the table itself suggests."""
    if body.separator in CORPUS_SEPARATORS and not _quotes_its_header(body):
        return _read_either_way(body, warn)
    rows = body.rows(quoted=True)
    _warn_of_swallowed(_swallowed(body, rows), warn)
    return rows


def share_a_key(rows: Iterable[Sequence[str]]) -> bool:
    """Whether one column has a number, an id or a file's name in all of these rows, as data has and prose has not."""
    return any(all(map(is_key, column)) for column in zip(*rows, strict=False))


def is_key(cell: str) -> bool:
    return bool(_WORD.fullmatch(cell) and _DIGIT_OR_EXTENSION.search(cell))


def _quotes_its_header(body: Body) -> bool:
    return bool(body.header) and any(map(_ENCLOSED.fullmatch, body.lines[body.start - 1].split(body.separator)))


def _read_either_way(body: Body, warn: Warn) -> ParsedRows:
    marks = _Marks(body)
    try:
        quoted = body.rows(quoted=True)
    except RowError as fault:
        return _read_as_text(body, marks, fault, warn)
    swallowed = _swallowed(body, quoted)
    if not marks.cells or (not marks.has_loose and not swallowed and marks.are_needed()):
        return quoted
    if len(body.names) > 1 and not marks.has_loose and len(marks.cells) == len(quoted.cells):  # as csv.QUOTE_ALL writes
        _warn_of_swallowed(swallowed, warn)
        return quoted
    try:
        plain = body.rows(quoted=False)
    except RowError:
        plain = quoted
    is_text = (marks.has_loose or any(cell.is_evident for cell in swallowed)) and not marks.sign_of_quoting()
    if plain.cells == quoted.cells:
        _warn_of_swallowed(swallowed, warn)
    elif is_text and len(plain.lines) * (len(body.names) - 1) >= _separators(body, plain):
        if not marks.has_loose:
            first, last, _ = max(swallowed, key=lambda cell: cell.is_evident)
            surprise = f"lines {first:,} to {last:,} were read as rows, but quotation marks could make one row of them"
            warn(surprise, f"{QUOTES_AS_TEXT}. {_AS_QUOTING}")
        return plain
    elif swallowed:
        _warn_of_swallowed(swallowed, warn)
    else:
        line = marks.line_at(marks.cells[0].start())
        surprise = f"the quotation marks round a cell on line {line:,} were removed, but they may be part of its text"
        warn(surprise, f"{QUOTES_AS_TEXT}. {_AS_QUOTING}")
    return quoted


def _read_as_text(body: Body, marks: _Marks, fault: RowError, warn: Warn) -> ParsedRows:
    """Read a table that has this `fault` if it is quoted. If it fails this way too, the later fault is the real one."""
    try:
        plain = body.rows(quoted=False)
    except RowError as other:
        raise max(fault, other, key=lambda error: error.line) from None
    if line := marks.sign_of_quoting():
        warn(
            f"its quotation marks are kept as text, since line {fault.line:,} is not validly quoted, "
            f"but those on line {line:,} look like quoting",
            "Correct the former line, or pass the table as ld.csv(path, quoted=False)",
        )
    return plain


def _separators(body: Body, rows: ParsedRows) -> int:
    """Count the separators in these rows. There are too many if one that is quoted has pushed out an empty cell."""
    spare = len(body.header or body.names) - len(body.names)
    return sum(body.lines[line - 1].count(body.separator) - spare for line in rows.lines)


def _swallowed(body: Body, rows: ParsedRows) -> list[_Swallowed]:
    """List the cells of several lines that may be rows between two stray marks."""
    suspects = list(_suspects(body, rows))
    return [cell for cell in suspects if cell.is_evident or len(suspects) >= CHANCE * len(rows.spans)]


def _suspects(body: Body, rows: ParsedRows) -> Iterator[_Swallowed]:
    width, separator = len(body.names), body.separator
    for first, last in rows.spans:
        if body.lines[first - 1].count(separator) < width - 1 or body.lines[last - 1].count(separator) < width - 1:
            continue
        lines = [line.rstrip("\r\n") for line in body.lines[first - 1 : last] if not line.isspace()]
        full = [line.split(separator) for line in lines if line.count(separator) >= width - 1]
        if 4 * len(full) < 3 * len(lines):  # a few of many swallowed rows may be damaged
            continue
        fit = len(full) == len(lines) and not any(any(cells[width:]) for cells in full)
        is_prose = separator not in CORPUS_SEPARATORS and not body.is_padded and f"{separator} " in "".join(lines)
        if share_a_key(full):
            yield _Swallowed(first, last, fit or len(full) > 2)
        elif fit and not is_prose:
            yield _Swallowed(first, last, False)


def _warn_of_swallowed(swallowed: list[_Swallowed], warn: Warn) -> None:
    if swallowed:
        first, last, _ = max(swallowed, key=lambda cell: cell.is_evident)
        warn(
            f"a quotation mark on line {first:,} closes on line {last:,}, so these lines were read as one row, "
            "although each looks like a row of its own",
            f"{QUOTES_AS_TEXT}. {_AS_QUOTING}",
        )
