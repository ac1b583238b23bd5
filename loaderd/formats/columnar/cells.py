"""Load a whole column, as the cells of a dataset's table."""

from typing import Any

import numpy as np
import pyarrow as pa

from loaderd.formats.columnar.buffers import byte_strings, expanded, numbers
from loaderd.formats.columnar.column import StoredColumn
from loaderd.formats.columnar.objects import python_values
from loaderd.formats.columnar.types import is_text, numbers_of, value_type
from loaderd.formats.tables import SPARE_TEXT_BYTES


def all_cells(column: StoredColumn) -> np.ndarray | list[Any]:
    """Return numbers and times as an array, unless it would have no value for a null. The rest is a list."""
    if (form := numbers_of(column.type)) and not form.shape:
        slices = list(map(expanded, column.slices()))
        if form.dtype.kind in "fmM" or not any(values.null_count for values in slices):
            return np.concatenate([np.empty(0, form.dtype), *map(numbers, slices)])
    return [cell for values in column.slices() for cell in python_values(values)]


def is_light(column: StoredColumn) -> bool:
    """Whether a column holds only numbers, times or short texts."""
    if is_text(type := value_type(column.type)):
        return all(byte_strings(values)[0].max() <= SPARE_TEXT_BYTES for values in column.slices())
    return pa.types.is_decimal(type) or ((form := numbers_of(column.type)) is not None and not form.shape)
