"""Make a placeholder of the numbers of a value's rows, so that fields and the table can pair on them."""

import numpy as np

from loaderd.index.match.entries import TABLE_ROW, Entries
from loaderd.index.match.query import MatchContext
from loaderd.index.model import NONE
from loaderd.index.runs import expand


def named_rows(
    entries: Entries, counts: np.ndarray, name: str, context: MatchContext
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """List the entries' rows, or those that the table lists: each one's entry, its number, and its codes for `name`."""
    if name in entries.codes:
        raise ValueError(f"the field '{entries.name}' uses {name!r} both in a pattern and for its rows")
    if name in context.table.columns:
        return np.arange(len(counts)), _listed_rows(entries, counts, name, context), {}
    owner, row = expand(counts)
    return owner, row, {name: context.vocabulary.encode(name, map(str, range(counts.max(initial=0))))[row]}


def _listed_rows(entries: Entries, counts: np.ndarray, name: str, context: MatchContext) -> np.ndarray:
    cells = context.table.texts(name)
    numbers = np.array([int(cell) if cell.isdecimal() and len(cell) < 19 else NONE for cell in cells])
    rows: np.ndarray = numbers[entries.codes[TABLE_ROW]]
    for entry in np.flatnonzero((rows == NONE) | (rows >= counts))[:1]:
        at = entries.codes[TABLE_ROW].item(entry)
        context.table.check_filled(at, [name], f"'{entries.name}' has no row there", "Fill it in, or drop the row")
        cause = f"table {context.table.place(at)} asks for its row {cells[at]!r}, but it has {counts[entry]:,} rows"
        raise entries.error(entry, cause, f"Correct the column '{name}'")
    return rows
