"""Look up a named column over a dataset's samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loaderd.index.model import Column, FileTable, PartIndex
from loaderd.index.runs import Runs

# A field of these looks like a column, so nobody who names one means its paths.
CELL_FORMATS = ("parquet", "arrow", "jsonl", "json", "text")


def column_values(parts: Sequence[PartIndex], selection: Runs, name: str) -> tuple[list[Any], Runs]:
    """Look up the column `name` over `selection`. Returns values, and the run of samples that has each."""
    groups = Runs.end_to_end(np.concatenate([part.groups.lengths for part in parts]))
    pieces = groups.take(selection)
    values = [value for part in parts for value in _listed(column_named(part, name), part)]
    return [values[group] for group in groups.locate(pieces.starts)[0].tolist()], pieces


def column_named(part: PartIndex, name: str) -> Column:
    """Find a placeholder or table column by name; failing that, a field's values, or its paths if it reads files."""
    found = part.columns.get(name) or part.fields.get(name)
    if found is None:
        raise ValueError(f"there is no column '{name}'; there are: {', '.join({**part.columns, **part.fields})}")
    if isinstance(found, FileTable) and found.spec.format in CELL_FORMATS:
        raise ValueError(
            f"'{name}' is a field, whose values are read only with their samples. To select or split by them, give "
            "ld.dataset a table that has them: the file itself with pair='position', or a DataFrame of files and rows."
        )
    return Column(found.file, found.files) if isinstance(found, FileTable) else found


def _listed(column: Column, part: PartIndex) -> list[Any]:
    return list(column.take(np.arange(len(part.groups.starts))))
