"""Interpret the calls with which NumPy pickles dtypes, arrays and scalars.

NumPy's own `__setstate__` methods believe their arguments, to the point of taking raw bytes for object pointers. So
each dtype is described afresh to the public constructor, and no array of objects is ever made.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from loaderd.arrays.layout import Layout, c_strides, fortran_strides
from loaderd.formats.unpickling.nodes import (
    SHORT_BYTES,
    Array,
    Call,
    Global,
    NeedsTrust,
    as_blob,
    as_fields,
    as_size,
    as_sizes,
    as_text,
    objects,
)
from loaderd.protocol.dtypes import TENSOR_ONLY, dtype_from_text

MAX_FIELDS = 2**16  # nested dtypes can share their fields, and so double at each level
MAX_EMPTY_ROWS = 2**20  # an array with an axis of length 0 can claim any number of rows at no cost

_TYPE_CODE = re.compile(r"[biufcmMSUVO]\d+")
_STRING_DTYPE = "numpy._core._internal._convert_to_stringdtype_kwargs"
# The subclasses that add nothing to the stored values.
_PLAIN_CLASSES = ("ndarray", "memmap", "matrix", "recarray", "chararray")


def dtype_of(node: Any) -> np.dtype:
    """Build the dtype that a recorded call describes. Raises NeedsTrust if the call is not NumPy's own."""
    if not isinstance(node, Call):
        raise ValueError("its dtype is missing")
    if node.name == _STRING_DTYPE:
        return np.dtype(object)
    if node.name != "numpy.dtype":
        raise NeedsTrust(node.name)
    if node.meaning is None:
        node.meaning = _described_dtype(node.args[0], node.state)
    dtype: np.dtype = node.meaning
    return dtype


def layout_of(dtype_node: Any, shape_node: Any, order: Any) -> Layout:
    """Build an array's layout from its recorded dtype, shape and memory order."""
    dtype, shape = dtype_of(dtype_node), as_sizes(shape_node)
    if dtype.subdtype:
        raise ValueError("its dtype has a shape")
    fortran = as_text(order) == "F" and len(shape) > 1
    return Layout(dtype, shape, fortran_strides(shape, dtype.itemsize) if fortran else None)


def holds_objects(layout: Layout) -> bool:
    return layout.dtype is not None and layout.dtype.hasobject


def filled(layout: Layout, data: Any) -> Array:
    """Make the Array node for a layout and its bytes. Raises ValueError if their sizes differ or it holds objects."""
    size = layout.nbytes
    if holds_objects(layout):
        raise ValueError("it passes raw bytes off as Python objects")
    if (blob := as_blob(data, size)).size != size:
        raise ValueError(f"it declares {size:,} bytes where it holds {blob.size:,}")
    return Array(layout, blob)


def reconstructed(call: Call) -> Any:
    """Interpret `_reconstruct`, which makes an empty array and then sets its state: every array up to protocol 4."""
    subclass = call.args[0].name
    if not subclass.startswith("numpy.") or subclass.rpartition(".")[2] not in _PLAIN_CLASSES:
        raise NeedsTrust(subclass)
    shape, dtype, fortran, data = call.state[-4:]
    layout = layout_of(dtype, shape, "F" if fortran else "C")
    if not holds_objects(layout) or not isinstance(data, list):
        return filled(layout, data)
    if len(data) != math.prod(shape) or (not data and math.prod(filter(None, shape)) > MAX_EMPTY_ROWS):
        raise ValueError(f"it declares the shape {shape} for {len(data):,} objects")
    return objects(data, shape, dtype_of(dtype).names)


def from_buffer(call: Call) -> Array:
    """Interpret `_frombuffer`, protocol 5's form. Newer NumPy stores any permutation of axes as it lies in memory."""
    data, dtype, shape, order, *permutation = call.args
    layout = layout_of(dtype, shape, order)
    if as_text(order) == "K":
        axes, strides = as_sizes(*permutation), c_strides(shape, dtype_of(dtype).itemsize)
        if sorted(axes) != list(range(len(shape))):
            raise ValueError("its order of axes is invalid")
        layout = replace(layout, shape=tuple(shape[a] for a in axes), strides=tuple(strides[a] for a in axes))
    return filled(layout, data)


def scalar(call: Call) -> Any:
    """Interpret a pickled NumPy scalar. A long one stays in the file, as an Array without axes."""
    dtype, data = call.args
    layout = layout_of(dtype, (), "C")
    array = filled(layout, data)
    if array.blob.size > SHORT_BYTES:
        return array
    return np.ndarray((), layout.dtype, array.blob.load())[()]


def _described_dtype(code: Any, state: Any) -> np.dtype:
    """Build a dtype from its pickled type code and state, through the public constructor."""
    if isinstance(code, Global):
        module, _, name = code.name.rpartition(".")
        if module == "ml_dtypes" and name in TENSOR_ONLY:
            return dtype_from_text(name)
        if code.name != "numpy.record":
            raise NeedsTrust(code.name)
        code = "V0"
    if not _TYPE_CODE.fullmatch(code := as_text(code)):
        raise ValueError("its type code is unknown")
    _, byte_order, subarray, names, fields, itemsize, *_, metadata = state
    if subarray is not None:
        return np.dtype((dtype_of(subarray[0]), as_sizes(subarray[1])))
    if names is not None:
        return _structured([as_text(name) for name in names], as_fields(fields), as_size(itemsize))
    if code[0] in "mM":
        unit, count, *_ = metadata[1]
        code += f"[{as_size(count)}{as_text(unit)}]" if as_text(unit) != "generic" else ""
    if code[0] == "O":
        return np.dtype(object)
    spelled: str = (">" if as_text(byte_order) == ">" else "<") + code
    return np.dtype(spelled)


def _structured(names: list[str], fields: dict[str, Any], itemsize: int) -> np.dtype:
    formats = [dtype_of(fields[name][0]) for name in names]
    offsets = [as_size(fields[name][1]) for name in names]
    dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
    if next(islice(_field_names(dtype), MAX_FIELDS, None), None) is not None:
        raise ValueError(f"its dtype has over {MAX_FIELDS:,} fields")
    return dtype


def _field_names(dtype: np.dtype) -> Iterator[str]:
    for name in dtype.base.names or ():
        yield name
        yield from _field_names(dtype.base[name])
