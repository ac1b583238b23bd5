"""Read a Parquet, Arrow or JSON Lines file as a dataset's table, whose cells keep their types."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from loaderd.storage.file import File

# A column that no field uses is loaded all the same, for `split(by=)` and `column`, unless a text in it is longer.
SPARE_TEXT_BYTES = 1024
_HEAD_BYTES = 2**12
# No CSV file begins like the first two, and a title above its header may be JSON, so that needs its extension too.
_BEGINNINGS = {
    "parquet": (rb"PAR[1E](?:\x15|.*\0)", ("",)),
    "arrow": (rb"ARROW1\0|FEA1\0|\xff{4}", ("",)),
    "jsonl": (rb"(?:\xef\xbb\xbf)?\s*[\[{]", (".jsonl", ".ndjson", ".json")),
}


class TypedTable(NamedTuple):
    """The columns that were loaded from a table's file."""

    names: list[str]  # of all its columns
    columns: dict[str, Any]  # each is an array, or a list with None for nulls
    lines: Sequence[int] = ()  # on which each row stands, if it is a text file


def table_format(file: File) -> str | None:
    """Name the format of a table's file. Returns None if it is to be read as CSV."""
    head = file.read(0, _HEAD_BYTES)
    for format, (beginning, extensions) in _BEGINNINGS.items():
        if re.match(beginning, head, re.DOTALL) and file.path.lower().endswith(extensions):
            return format
    return None
