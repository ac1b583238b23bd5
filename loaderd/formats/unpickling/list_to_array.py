"""Convert a list of Python numbers or strings to one array, where that loses nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# Strings are padded to the longest, so a few long ones among many can make a vast array.
MAX_TEXT_BYTES = 256 * 2**20

_PYTHON_SCALARS = (bool, int, float, complex, str, bytes)


def is_scalar_type(kind: type) -> bool:
    return kind in _PYTHON_SCALARS or issubclass(kind, np.generic)


def packed(scalars: Sequence[Any]) -> np.ndarray | None:
    """Convert scalars to one array.

    Returns None if there are none, a value would change, or text would be too large.
    """
    kinds = set(map(type, scalars))
    if not kinds:
        return None
    if kinds <= {str, np.str_}:
        return _packed_strings(scalars, "\0", 4)
    if kinds <= {bytes, np.bytes_}:
        return _packed_strings(scalars, b"\0", 1)
    if all(issubclass(kind, np.generic) for kind in kinds) and len({scalar.dtype for scalar in scalars}) == 1:
        return np.array(scalars)
    if any(np.dtype(kind).kind not in "biufc" for kind in kinds):
        return None
    array = np.array(scalars)
    # Integers that fit no one type become objects or floats.
    if array.dtype.kind not in ("biu" if all(np.dtype(kind).kind in "biu" for kind in kinds) else "fc"):
        return None
    return array if len(kinds) == 1 or all(map(_is_unchanged, scalars, array.tolist())) else None


def _packed_strings(strings: Sequence[Any], nul: str | bytes, char_bytes: int) -> np.ndarray | None:
    """Convert strings to one array, unless it would be too large or one ends in NUL, which NumPy takes for padding."""
    if len(strings) * max(map(len, strings)) * char_bytes > MAX_TEXT_BYTES or any(s.endswith(nul) for s in strings):
        return None
    return np.array(strings)


def _is_unchanged(before: Any, after: Any) -> bool:
    """Whether an integer kept its value in an array. Python compares integers with floats exactly; NumPy does not."""
    return not isinstance(before, int | np.integer) or int(before) == after
