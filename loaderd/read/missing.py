"""Make what a field's `missing=` puts in the place of an absent sample."""

import os
from typing import Any

import numpy as np

from loaderd.arrays.casting import CastError, cast
from loaderd.arrays.layout import Layout
from loaderd.errors import DataError
from loaderd.index.join.missing_shape import MISSING_REMEDY
from loaderd.index.model import NONE, FileTable, layout_from_text
from loaderd.index.operations import Cut
from loaderd.protocol.declaration import Null
from loaderd.protocol.dtypes import is_array_type


def stand_in(table: FileTable, example: Layout) -> Any:
    """Return the `missing` value in the type of the `example` sample and, if it is a scalar, in its shape."""
    if isinstance(value := table.spec.missing, Null):
        return None
    path = os.path.join(table.files.prefix, table.spec.path)
    if example.dtype is None and table.spec.is_encoded and np.isscalar(value):
        raise DataError(path, "its missing= has no shape to fill, since no early value can be read", MISSING_REMEDY)
    if example.dtype is None or not is_array_type(example.dtype):
        return value
    if table.missing_problem:
        raise DataError(path, table.missing_problem, MISSING_REMEDY)
    try:
        array = cast(np.asarray(value), example.dtype)
    except CastError as error:
        raise DataError(path, f"its missing= is unusable: {error}", "Choose another value or dtype=") from None
    return np.broadcast_to(array, array.shape or example.shape).copy()


def blank_mask(table: FileTable) -> np.ndarray:
    """Return the mask of a padded window in which nothing is real."""
    layout = layout_from_text(table.layouts[table.layout.item(int(np.argmax(table.layout != NONE)))])
    blank = np.broadcast_to(np.zeros((), layout.dtype), layout.shape)
    return np.zeros_like(Cut(blank, table.steps, (), 0).mask())
