"""Write NumPy dtypes as text for messages and caches, read them back, and tell their kinds apart."""

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from loaderd.system.extras import require

# The types that tensors may have and NumPy lacks, with the integers that hold their bits.
TENSOR_ONLY = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}
EXACT_INTEGERS = 2**53  # up to here, a float holds every integer
_INTEGERS = int | np.integer
# What torch can cast on a GPU. Not bool, which files may store as bytes other than 0 and 1.
_WIDE = {"int16", "int32", "int64", "bfloat16", "float16", "float32", "float64"}
_NARROW = _WIDE | {"int8", "uint8", "uint16", "uint32"}


@lru_cache(maxsize=256)
def dtype_to_text(dtype: np.dtype) -> str:
    """Spell a dtype so that `dtype_from_text` rebuilds it exactly, with its byte order and field offsets."""
    if dtype.name in TENSOR_ONLY:
        return dtype.name
    return repr(_spell_out(dtype)) if dtype.names else dtype.str


@lru_cache(maxsize=256)
def dtype_from_text(text: str) -> np.dtype:
    """Rebuild a dtype from `dtype_to_text`'s spelling. The TENSOR_ONLY types need ml_dtypes."""
    spelling = getattr(require("ml_dtypes", extra="tensors"), text) if text in TENSOR_ONLY else text
    dtype: np.dtype = np.dtype(ast.literal_eval(text) if text.startswith("{") else spelling)
    return dtype


def native(dtype: np.dtype) -> np.dtype:
    """Return the same dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype.name in TENSOR_ONLY


def is_array_type(dtype: np.dtype) -> bool:
    """Whether values of this type arrive as arrays, and not as lists or dicts."""
    return is_number(dtype) or dtype.kind in "mM"


@lru_cache(maxsize=256)
def is_widening(stored: np.dtype, wanted: np.dtype) -> bool:
    """Whether `wanted` is a larger type that holds every stored value exactly, so that a GPU casts as NumPy does."""
    is_larger = stored.name in _NARROW and wanted.name in _WIDE and stored.itemsize < wanted.itemsize
    return is_larger and np.can_cast(stored, wanted)


def exact_array(numbers: Sequence[Any]) -> np.ndarray | None:
    """Convert Python numbers to one array.

    Returns None if that would round an integer, as np.array([2**63 + 1, 1]) does.
    """
    array = np.array(numbers)
    if array.dtype.kind not in "fc":
        return None if array.dtype.hasobject else array
    integers = [int(number) for number in numbers if isinstance(number, _INTEGERS)]
    if all(abs(integer) <= EXACT_INTEGERS for integer in integers):
        return array
    return np.array(integers, np.uint64) if len(integers) == len(numbers) and min(integers) >= 0 else None


def _spell_out(dtype: np.dtype) -> object:
    """Describe a dtype as plain data from which np.dtype rebuilds it. Unlike `descr`, it keeps any field offsets."""
    if dtype.subdtype:
        return _spell_out(dtype.subdtype[0]), dtype.subdtype[1]
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    return {
        "names": list(dtype.names),
        "formats": [_spell_out(dtype[name]) for name in dtype.names],
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
    }
