"""Turn Arrow values into Python objects with lists of numbers as arrays, and those into records and back."""

from itertools import pairwise
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from loaderd.formats.columnar.buffers import expanded, is_null, list_lengths, numbers
from loaderd.formats.columnar.types import Numbers, dtype_of, is_list, member_names, numbers_of
from loaderd.formats.records import ANY_LENGTH, NULL
from loaderd.storage.byte_runs import end_to_end

_ARRAY_TAG = 1


def python_values(array: pa.Array) -> list[Any]:
    """List an array's values. Structs are dicts, maps are lists of [key, value], and nulls are None."""
    form, array = numbers_of(array.type), expanded(array)
    values: list[Any]
    if pa.types.is_struct(array.type):
        if len(set(names := member_names(array.type))) < len(names):
            raise ValueError(f"a struct has two members of the same name: {names}")
        members = [python_values(member) for member in array.flatten()]
        values = [dict(zip(names, row, strict=True)) for _, *row in zip(range(len(array)), *members, strict=True)]
    elif pa.types.is_map(array.type):
        type, own = pa.list_(array.values.type), array.buffers()[:2]
        entries = pa.Array.from_buffers(type, len(array), own, offset=array.offset, children=[array.values])
        values = [row and [list(entry.values()) for entry in row] for row in python_values(entries)]
    elif is_list(array.type):
        values = _lists(array, form)
    elif form:
        values = list(numbers(array)) if form.dtype.kind in "mM" else numbers(array).tolist()
    else:
        return list(array.to_pylist())
    for row in np.flatnonzero(is_null(array)).tolist():
        values[row] = None
    return values


def serialized(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the size of each value's record, or NULL, and all records end to end."""
    pack = msgpack.Packer(default=_encode).pack
    records = [b"" if value is None else pack(value) for value in python_values(array)]
    return np.array([len(record) or NULL for record in records], np.int64), np.frombuffer(b"".join(records), np.uint8)


def parse(record: bytes) -> Any:
    """Rebuild a value from one of `serialized`'s records."""
    return msgpack.unpackb(record, ext_hook=_decode)


def _lists(array: pa.Array, form: Numbers | None) -> list[Any]:
    items, bounds = expanded(array.flatten()), pairwise(end_to_end(list_lengths(array)).tolist())
    is_flat = (dtype := dtype_of(items.type)) is not None and (dtype.kind in "fmM" or not items.null_count)
    values = numbers(items) if is_flat else python_values(array.flatten())
    rows = [values[start:stop] for start, stop in bounds]
    return [_stacked(row, form) for row in rows] if form else rows


def _stacked(items: Any, form: Numbers) -> Any:
    """Make one array of a list's items, unless they differ in shape or hold a null."""
    if not len(items):
        return np.empty([0, *(max(length, 0) for length in form.shape[1:])], form.dtype)
    if isinstance(items, list):
        if any(item is None or isinstance(item, list) for item in items) or len(set(map(np.shape, items))) > 1:
            return items
        items = np.array(items, form.dtype)
    return items if ANY_LENGTH in form.shape else items.reshape(form.shape)  # a tensor is stored flat


def _encode(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return str(value)  # only a union's rarer members come here
    return msgpack.ExtType(_ARRAY_TAG, msgpack.packb((value.dtype.str, value.shape, value.tobytes())))


def _decode(tag: int, packed: bytes) -> Any:
    dtype, shape, data = msgpack.unpackb(packed)
    return np.ndarray(shape, dtype, bytearray(data))[()]
