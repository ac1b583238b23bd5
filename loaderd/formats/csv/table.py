"""Read a CSV file's named columns, or say why it is no UTF-8 text."""

import io
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from loaderd.errors import DataError
from loaderd.formats.csv.header import find_body
from loaderd.formats.csv.quoting import read_rows
from loaderd.formats.diagnosis import POINTERS, diagnose
from loaderd.protocol.declaration import CsvTable
from loaderd.storage.file import Stamp
from loaderd.storage.registry import open_file

_NOT_A_TABLE = re.compile(rb"\Z|\s*<(!doctype )?html|\x1f\x8b", re.IGNORECASE)
_BINARY_TABLES = {
    b"PK\x03\x04": "a spreadsheet (.xlsx or .ods) or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    b"PAR1\x15": "a Parquet file",
}
_SAVE_AS_CSV = "Save it as 'CSV UTF-8', or read it with pandas and pass the DataFrame"


class CsvContent(NamedTuple):
    """A CSV file's named columns, as text."""

    columns: dict[str, list[str]]
    lines: Sequence[int]  # of the file, on which each row begins
    warnings: list[str]
    stamp: Stamp  # of the file that was read


def read_csv(table: CsvTable | str, wanted: Collection[str]) -> CsvContent:
    """Read every named column as text. The header is the first of the rows that hold the most `wanted` names."""
    table = CsvTable(table) if isinstance(table, str) else table
    warnings = []

    def warn(surprise: str, remedy: str) -> None:
        warnings.append(str(DataError(table.path, surprise, remedy)))

    text, stamp = _read_text(table.path)
    body = find_body(table, io.StringIO(text, newline="").readlines(), wanted, warn)
    del text  # the body has its lines, and a table may be large
    cells, lines, _, spaces_line = read_rows(body, warn) if table.quoted is None else body.rows(table.quoted)
    if not cells:
        cause = "it has a header but no rows" if body.header else "it has no rows"
        raise DataError(table.path, cause, "Add a row for each sample")
    if spaces_line:
        warn(
            f"line {spaces_line:,} was left out, since its cells hold only spaces",
            "If such lines are rows, pass the table as ld.csv(path, quoted=True), or quoted=False. If not, delete them",
        )
    width = len(body.names)
    return CsvContent({name: cells[at::width] for at, name in enumerate(body.names) if name}, lines, warnings, stamp)


def _read_text(path: str) -> tuple[str, Stamp]:
    with open_file(path) as file:
        try:
            stamp, data = file.stamp(), file.stream().read()
        except (OSError, EOFError) as error:
            raise DataError(path, f"it cannot be read: {error}", "Check its disk and its file system") from error
    if data.startswith(POINTERS) or _NOT_A_TABLE.match(data):
        raise diagnose(path, "", "csv", ValueError("it is not text"))
    for signature, kind in _BINARY_TABLES.items():
        if data.startswith(signature):
            raise DataError(path, f"it is {kind}, not CSV", _SAVE_AS_CSV)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error.object, error.start) from None
    if "\0" in text:  # valid UTF-8, but only UTF-16 and binary files hold it
        raise _not_utf8(path, data, data.index(0))
    return text, stamp


def _not_utf8(path: str, data: bytes, at: int) -> DataError:
    line = len(data[: at + 1].splitlines())
    return DataError(path, f"it is not UTF-8 text: line {line:,} holds the byte 0x{data[at]:02x}", _SAVE_AS_CSV)
