"""Parse JSON, follow a key into it, and make arrays of its lists of numbers."""

import json
from typing import Any

from loaderd.arrays.casting import array_of_numbers
from loaderd.errors import examples
from loaderd.formats.records import Absent, BadValue, not_utf8
from loaderd.protocol.declaration import Key


def parse(content: bytes) -> Any:
    """Parse one value. Python's own parser is the one that takes both NaN and integers beyond 64 bits."""
    try:
        return json.loads(content)
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadValue("it holds an integer with more digits than Python parses", "Write it as a string") from None
    except RecursionError:
        raise BadValue("it is nested too deeply to be parsed", "Flatten it") from None


def value_at(value: Any, key: Key) -> Any:
    """Follow a key through dicts and lists. Raises Absent where it ends, and BadValue where it does not apply."""
    for name in key:
        if isinstance(value, dict):
            if name not in value:
                raise Absent(f"it has no key {name!r}; its keys are {examples(value, len(value)) or 'none'}")
            value = value[name]
        elif isinstance(value, list) and name.removeprefix("-").isdecimal():
            if not -len(value) <= int(name) < len(value):
                raise Absent(f"its list has no item {name}")
            value = value[int(name)]
        elif value is None:
            raise Absent(f"it holds null where a value with the key {name!r} is expected")
        else:
            cause = f"it holds a {type(value).__name__} where a value with the key {name!r} is expected"
            raise BadValue(cause, "Check the key")
    return value


def with_arrays(value: Any) -> Any:
    """Return a copy in which each list of numbers, or of such lists of one length, is an array."""
    if isinstance(value, dict):
        return {name: with_arrays(item) for name, item in value.items()}
    if not isinstance(value, list):
        return value
    return list(map(with_arrays, value)) if (array := array_of_numbers(value)) is None else array
