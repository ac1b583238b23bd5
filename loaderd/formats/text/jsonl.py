"""JSON Lines: a value on each line, parsed only when it is read."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from json import JSONDecodeError
from typing import Any

from loaderd.formats.file_kinds import TEXT, kind_of
from loaderd.formats.records import Absent, BadValue, RecordForm, Records
from loaderd.formats.source import Stored
from loaderd.formats.tables import SPARE_TEXT_BYTES, TypedTable
from loaderd.formats.text.json_values import parse, value_at, with_arrays
from loaderd.formats.text.lines import LinesSource
from loaderd.protocol.declaration import WITHIN_OPTION, Key
from loaderd.storage.file import FETCH_AGAIN

LINES_SAMPLED = 256  # spread over the file


class JsonLinesSource(LinesSource):
    """The list of what each line holds at the field's key. Blank lines do not count."""

    key_depth, has_records = 0, True

    def locate(self, key: Key) -> Stored:
        self._warn_of_absent_key(lines := self.checked_lines())
        return self.listed(lines)

    def checked_lines(self) -> Records:
        """Find the lines. The first shows that this is JSON Lines, and the last that the file is whole."""
        lines = self.lines(RecordForm("parsed"), with_blanks=False)
        if not len(lines.starts):
            return lines
        if problem := self._problem(lines, 0):
            if (kind := kind_of(self.file)) and kind is not TEXT and "jsonl" not in kind.readers:
                raise ValueError(problem)  # the diagnosis says what it is
            raise self.error(problem, "Correct the line. If the file is one JSON document, read it with ld.json")
        if lines.starts[-1] + lines.sizes[-1] == self.file.stat.size and (problem := self._problem(lines, -1)):
            raise self.error(f"the file is truncated: {problem}", FETCH_AGAIN)
        return lines

    @classmethod
    def record_parser(cls, options: Mapping[str, Any]) -> Callable[[bytes], Any]:
        return partial(_line_value, options.get(WITHIN_OPTION, ()))

    def table(self, wanted: Collection[str]) -> TypedTable:
        columns: dict[str, list[Any] | None] = {}  # None once a column has proved too heavy to be loaded unasked
        lines: list[int] = []
        for line, row in self._objects():
            for name, cell in row.items():
                if name not in wanted and not _is_light(cell):
                    columns[name] = None
                if (cells := columns.setdefault(name, [])) is not None:
                    cells += [None] * (len(lines) - len(cells)) + [with_arrays(cell)]
            lines.append(line)
        filled = {name: cells + [None] * (len(lines) - len(cells)) for name, cells in columns.items() if cells}
        return TypedTable(list(columns), filled, lines)

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the number of each line that is not blank, and the object on it."""
        lines, stream = self.lines(RecordForm("parsed"), with_blanks=True), self.file.stream()
        for number, (start, size) in enumerate(zip(lines.starts.tolist(), lines.sizes.tolist(), strict=True), 1):
            stream.seek(start)
            if not (line := stream.read(size)).strip():
                continue
            try:
                if not isinstance(row := parse_line(line), dict):
                    raise BadValue(f"it holds a {type(row).__name__}, not an object", "Put one object on each line")
            except BadValue as error:
                remedy = error.remedy + ". If the file is one JSON document, load it and pass its rows" * (number == 1)
                raise self.error(f"in line {number:,}, {error}", remedy) from None
            yield number, row

    def _warn_of_absent_key(self, lines: Records) -> None:
        """Warn if the key may be misspelt, since `missing=` would then stand in for every line."""
        key, count, absence = self.options.get(WITHIN_OPTION, ()), len(lines.starts), None
        numbers = range(0, count, count // LINES_SAMPLED + 1)
        for number in numbers:
            try:
                value_at(parse_line(self.file.read(lines.starts.item(number), lines.sizes.item(number))), key)
                return
            except Absent as error:
                absence = absence or error
            except BadValue:  # reading will report it
                pass
        if absence:
            surprise = f"none of {len(numbers):,} lines that were tried has the key; in the first, {absence}"
            self.warn("absent key", surprise, "Check the key")

    def _problem(self, lines: Records, number: int) -> str:
        start = lines.starts.item(number)
        try:
            parse_line(self.file.read(start, lines.sizes.item(number)))
        except BadValue as error:
            return f"in {self.name_record(number, start)}, {error}"
        return ""


def parse_line(line: bytes) -> Any:
    try:
        return parse(line)
    except JSONDecodeError as error:
        cause = f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno:,})"
        raise BadValue(cause, "Correct or delete the line") from None


def _is_light(cell: Any) -> bool:
    return len(cell) <= SPARE_TEXT_BYTES if isinstance(cell, str) else not isinstance(cell, list | dict)


def _line_value(key: Key, line: bytes) -> Any:
    return with_arrays(value_at(parse_line(line), key))
