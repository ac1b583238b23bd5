"""Check the user's arguments, with messages that name the argument."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from loaderd.system.sizes import parse_bytes

_Choice = TypeVar("_Choice")


def integer(name: str, value: Any, *, least: int | None = None, most: int | None = None) -> int:
    """Return the value as an int. A bool or a float is refused, and so is a number below `least` or above `most`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}")
    return number


def real(name: str, value: Any) -> float:
    """Return the value as a float, which must be finite."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def size(name: str, value: Any) -> int:
    """Return a number of bytes, from a number or from text such as "2GB"."""
    try:
        return parse_bytes(f"{value:f}" if isinstance(value, float) else str(value))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def one_of(name: str, value: _Choice, choices: Collection[_Choice]) -> _Choice:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def shares(name: str, values: Any) -> np.ndarray:
    """Return a copy of the values as floats, which must be finite, not negative, and not all zero."""
    if (given := np.asarray(values)).ndim != 1 or given.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a sequence of numbers, not {values!r:.80}")
    numbers = given.astype(np.float64)
    for at in np.flatnonzero(~np.isfinite(numbers) | (numbers < 0))[:1]:
        raise ValueError(f"{name} must be finite and not negative, but {name}[{at}] is {numbers[at]}")
    if not numbers.any():
        raise ValueError(f"{name} are all zero, so nothing can be drawn")
    return numbers


def check_fills(pad: Any) -> None:
    """Raise unless `pad` is a number, or a dict of numbers by field."""
    for fill in pad.values() if isinstance(pad, dict) else (pad,):
        if not isinstance(fill, int | float | complex | np.number | np.bool_):
            raise TypeError(f"pad must be a number, or a dict of numbers by field, not {pad!r}")


def check_named_fields(keyword: str, option: Any, names: list[str]) -> None:
    """Raise if an option is a dict by field, and names one that is not among `names`."""
    if isinstance(option, dict) and (unknown := option.keys() - {*names}):
        raise ValueError(f"{keyword} names {sorted(unknown)}, but the dataset's fields are {names}")
