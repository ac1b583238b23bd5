"""Convert stored values to what users receive: checked casts, and one form for each kind of value."""

import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from loaderd.protocol.dtypes import EXACT_INTEGERS, exact_array, is_array_type, native

# NumPy reads a spreadsheet's day number, or 20240102, as a year, and two words as the clock's time.
_NO_DATE = re.compile(r"\s*([-+]?\d{5,}|\d{1,3}|now|today)\s*", re.IGNORECASE)


class CastError(ValueError):
    """A value does not fit the dtype that was asked for. The caller knows its path."""


@dataclass(frozen=True, slots=True)
class Verbatim:
    """A value that users receive as it is, with Python's own numbers in it."""

    value: Any


def delivered(value: Any, dtype: np.dtype | None = None) -> Any:
    """Convert a value to the form in which users receive it, cast to `dtype` if one is given.

    Numbers become C-contiguous native arrays or NumPy scalars, arrays of strings lists, and compound types dicts.
    Containers are converted item by item.
    """
    if isinstance(value, Verbatim):
        return value.value
    if isinstance(value, dict):
        return {name: delivered(item, dtype) for name, item in value.items()}
    if isinstance(value, list | tuple):
        if dtype is not None and not any(isinstance(item, list | tuple | dict | np.ndarray) for item in value):
            return _delivered_array(_array_of(value), dtype)
        items = [delivered(item, dtype) if dtype is not None or _is_nested(item) else item for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray | np.generic | bool | int | float | complex):
        return _delivered_array(np.asarray(value), dtype)
    if dtype is not None and isinstance(value, str | bytes):
        return _delivered_array(np.array(value), dtype)
    return value


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast an array to `dtype`, or raise CastError if a value does not fit. Text is parsed.

    It never rescales. Floats may be rounded; nothing may overflow, and no fraction may be dropped.
    """
    if array.dtype.kind in "SU" or dtype.kind in "SU":
        return _cast_text(array, dtype)
    try:
        with np.errstate(all="ignore"):
            if array.dtype == dtype or (np.can_cast(array.dtype, dtype) and array.dtype.kind not in "mM"):
                return array.astype(dtype, copy=False)
            result = (array.real if array.dtype.kind == "c" and dtype.kind != "c" else array).astype(dtype)
            wrong = _misfits(array, result)
    except (TypeError, ValueError, OverflowError) as error:
        raise CastError(f"{array.dtype} cannot be cast to {dtype}: {error}") from None
    if wrong.any():
        raise CastError(f"the value {array[wrong].flat[0]} does not fit {dtype}")
    return result


def array_of_numbers(items: list[Any]) -> np.ndarray | None:
    """Convert a list of numbers, or of such lists of one length. Returns None for others, and rather than round."""
    first: Any = items
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, int | float | np.ndarray | np.generic):
        return None
    try:
        array = np.array(items)
    except ValueError:  # they differ in length
        return None
    if array.dtype == np.float64 and (np.abs(array) >= EXACT_INTEGERS).any():
        exact = exact_array(np.array(items, object).ravel().tolist())
        return None if exact is None else exact.reshape(array.shape)
    return array if is_array_type(array.dtype) else None


def _misfits(array: np.ndarray, result: np.ndarray) -> np.ndarray:
    """Return a mask of the values that the cast from `array` to `result` has changed by more than rounding."""
    if result.dtype.kind in "biu" or array.dtype.kind in "mM":
        wrong = result.astype(array.dtype) != array
        if array.dtype.kind in "mM":
            return np.asarray(wrong & ~np.isnat(array))
        if array.dtype.kind in "iu":  # a round trip hides a change of sign
            return np.asarray(wrong | ((result < 0) != (array < 0)))
        if result.dtype.kind != "b":  # some processors saturate, and the round trip hides that too
            wrong |= array.real.astype(np.float64) >= float(np.iinfo(result.dtype).max + 1)
        return np.asarray(wrong)
    wrong = ~np.isfinite(result)
    if wrong.any():
        wrong &= np.isfinite(array)
    if array.dtype.kind == "c" and result.dtype.kind != "c":
        wrong |= array.imag != 0
    return np.asarray(wrong)


def _cast_text(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    try:
        text = np.char.decode(array) if array.dtype.kind == "S" and dtype.kind != "S" else array
        if dtype.kind in "SU":
            text = np.char.encode(text) if text.dtype.kind == "U" and dtype.kind == "S" else text
            return text.astype(dtype.kind)
        if dtype.kind == "M" and (wrong := next(filter(_NO_DATE.fullmatch, text.ravel().tolist()), None)):
            raise ValueError(f"{wrong!r} is not a date such as 2024-01-31")
        if dtype.kind in "mM":
            return cast(text.astype(dtype.kind + "8"), dtype)
    except ValueError as error:
        raise CastError(f"the text cannot be cast to {dtype}: {error}") from None
    numbers = [_parse_number(cell) for cell in text.ravel().tolist()]
    if dtype.kind not in "iu":
        floats = np.array([float(number) for number in numbers])
        if misfits := [numbers[at] for at in np.flatnonzero(np.isinf(floats)) if numbers[at].is_finite()]:
            raise CastError(f"the value {misfits[0]} does not fit {dtype}")
        return cast(floats, dtype).reshape(array.shape)
    limits = np.iinfo(dtype)
    for number in numbers:
        if not (number.is_finite() and limits.min <= number <= limits.max and number == int(number)):
            raise CastError(f"the value {number} does not fit {dtype}")
    return np.array([int(number) for number in numbers], dtype).reshape(array.shape)


def _parse_number(text: str) -> Decimal:
    """Parse a number, "true" or "false" as a Decimal, since a float would round large integers."""
    if (word := text.strip().lower()) in ("true", "false"):
        return Decimal(word == "true")
    with suppress(InvalidOperation):
        if "_" not in word and not (number := Decimal(word)).is_snan():  # Python would read the name 1_2 as twelve
            return number
    raise CastError(f"the text {text!r} is not a number")


def _delivered_array(array: np.ndarray, dtype: np.dtype | None) -> Any:
    if array.dtype.names:
        return {name: _delivered_array(array[name], dtype) for name in array.dtype.names}
    if array.dtype.hasobject:
        content = array.tolist()
        if isinstance(content, int):  # perhaps too large for NumPy
            return content if dtype is None else _delivered_array(np.array(str(content)), dtype)
        return delivered(content, dtype)
    if dtype is not None:
        array = cast(array, dtype)
    if not is_array_type(array.dtype):
        return array.tolist()
    array = np.require(array, native(array.dtype), ("C", "A", "W"))
    return array if array.ndim else array[()]


def _array_of(items: list[Any] | tuple[Any, ...]) -> np.ndarray:
    """Convert Python values to an array for a cast. Those that no one dtype holds exactly go by way of their text."""
    array = exact_array(items)
    return np.array([str(item) for item in items]) if array is None else array


def _is_nested(item: Any) -> bool:
    return isinstance(item, list | tuple | dict | np.ndarray | Verbatim)
