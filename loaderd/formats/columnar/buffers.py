"""Turn Arrow arrays into NumPy arrays through their buffers, with no Python object for a row.

pyarrow's `to_numpy` and `array` are avoided, since they import pandas into every worker.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from loaderd.formats.columnar.types import (
    dtype_of,
    has_large_offsets,
    is_binary,
    is_list,
    is_permuted,
    is_text,
    is_view,
)
from loaderd.formats.records import NULL
from loaderd.storage.byte_runs import end_to_end


class NullItem(ValueError):
    """A list of integers or bools holds a null, for which their arrays have no value."""

    def __init__(self, row: int) -> None:
        super().__init__("a list holds a null")
        self.row = row


class Flattened(NamedTuple):
    """Lists of any depth, taken apart."""

    counts: np.ndarray  # of the innermost items in each row, or NULL
    lengths: list[np.ndarray]  # of the lists at each level whose type leaves them open, less the null ones
    items: pa.Array
    has_null_lists: bool  # below the rows themselves


def expanded(array: pa.Array) -> pa.Array:
    """Undo the top level's extension, dictionary, run-end encoding or views. Decimals become text."""
    type = array.type
    if isinstance(type, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    if isinstance(type, pa.BaseExtensionType):
        return expanded(_transposed(array) if is_permuted(type) else array.storage)
    if pa.types.is_dictionary(type):
        return _widened(expanded(array.dictionary)).take(array.indices)
    if pa.types.is_run_end_encoded(type):
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(numbers(array.run_ends), rows, "right")
        return _widened(expanded(array.values)).take(_indices(runs))
    if pa.types.is_decimal(type):
        return array.cast(pa.large_string())
    return _widened(array) if is_view(type) else array


def member(array: pa.Array, names: Sequence[str]) -> pa.Array:
    """Follow names down from a struct. The result is null wherever a struct above it is."""
    for name in names:
        array = expanded(array)
        array = array.flatten()[array.type.get_field_index(name)]
    return array


def is_null(array: pa.Array) -> np.ndarray:
    if array.null_count in (0, len(array)):
        return np.full(len(array), bool(array.null_count))
    return ~_bits(array.buffers()[0], array)


def offsets(array: pa.Array) -> np.ndarray:
    """Return where each of an array's lists or strings begins among their items, and where the last one ends."""
    type = array.type
    if pa.types.is_fixed_size_list(type) or pa.types.is_fixed_size_binary(type):
        width: int = type.list_size if is_list(type) else type.byte_width
        return np.arange(array.offset, array.offset + len(array) + 1) * width
    if not len(array):
        return np.zeros(1, np.int64)
    stored = "<i8" if has_large_offsets(type) else "<i4"
    return _view(array.buffers()[1], stored, array.offset, len(array) + 1).astype(np.int64)


def list_lengths(array: pa.Array) -> np.ndarray:
    """Return the length of each list, which is 0 for a null."""
    if isinstance(array.type, pa.ListViewType | pa.LargeListViewType):
        return np.where(is_null(array), 0, numbers(array.sizes).astype(np.int64))
    return np.where(is_null(array), 0, np.diff(offsets(array)))


def flattened(array: pa.Array) -> Flattened:
    """Take lists apart, down to their innermost items. A row that is no list is one item."""
    array = expanded(array)
    nulls, bounds, lengths, has_null_lists = is_null(array), np.arange(len(array) + 1), [], False
    if not is_list(array.type):
        return Flattened(np.where(nulls, NULL, 1), [], array.drop_null() if nulls.any() else array, False)
    while is_list(array.type):
        own = list_lengths(array)
        if not pa.types.is_fixed_size_list(array.type):
            lengths.append(own[~is_null(array)])
        bounds, array = end_to_end(own)[bounds], expanded(array.flatten())
        has_null_lists |= is_list(array.type) and array.null_count > 0
    if pa.types.is_integer(array.type) or pa.types.is_boolean(array.type):
        for item in np.flatnonzero(is_null(array))[:1] if array.null_count else ():
            raise NullItem(int(np.searchsorted(bounds, item, "right")) - 1)
    return Flattened(np.where(nulls, NULL, np.diff(bounds)), lengths, array, has_null_lists)


def numbers(array: pa.Array) -> np.ndarray:
    """Convert numbers, bools or times. A null becomes NaN or NaT, and is undefined among integers and bools."""
    dtype = dtype_of(array.type)
    assert dtype is not None
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(array.buffers()[1], array)
    stored = dtype if array.type.byte_width == dtype.itemsize else "<i4"  # some dates and times
    values = _view(array.buffers()[1], stored, array.offset, len(array)).astype(dtype, copy=False)
    if array.null_count and dtype.kind in "fmM":
        return np.where(is_null(array), np.array("NaN" if dtype.kind == "f" else "NaT", dtype), values)
    return values


def byte_strings(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the size of each string or binary value, or NULL, and all their bytes end to end."""
    nulls = is_null(array := expanded(array))
    sizes = np.diff(bounds := offsets(array))
    if sizes[nulls].any():  # a null may own bytes
        bounds = offsets(array := array.drop_null())
    data = _view(array.buffers()[-1], "u1", bounds[0], bounds[-1] - bounds[0])
    return np.where(nulls, NULL, sizes), data


def _view(buffer: pa.Buffer, dtype: Any, first: int, count: int) -> np.ndarray:
    return np.frombuffer(buffer, dtype, count, first * np.dtype(dtype).itemsize) if count else np.empty(0, dtype)


def _bits(buffer: pa.Buffer, array: pa.Array) -> np.ndarray:
    first, skipped = divmod(array.offset, 8)
    packed = _view(buffer, "u1", first, (skipped + len(array) + 7) // 8)
    return np.unpackbits(packed, bitorder="little")[skipped : skipped + len(array)].view(bool)


def _indices(values: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), values.size, [None, pa.py_buffer(np.ascontiguousarray(values, np.int64))])


def _widened(array: pa.Array) -> pa.Array:
    """Give strings and binary values plain offsets of 64 bits, so that repeating them cannot overflow."""
    if is_text(array.type):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if is_binary(array.type) else array


def _transposed(tensors: pa.Array) -> pa.Array:
    """Return the storage of permuted tensors, with the items of each in C order."""
    lists, type = tensors.storage, tensors.type
    order = np.arange(lists.type.list_size).reshape(type.shape).transpose(type.permutation).reshape(-1)
    items = lists.values.take(_indices(np.arange(lists.offset + len(lists))[:, None] * len(order) + order))
    return pa.Array.from_buffers(lists.type, len(lists), lists.buffers()[:1], offset=lists.offset, children=[items])
