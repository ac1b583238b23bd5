"""One JSON document, whose dicts and lists are reached by keys."""

from collections.abc import Iterable
from json import JSONDecodeError
from typing import Any

import numpy as np

from loaderd.arrays.casting import array_of_numbers
from loaderd.arrays.layout import Layout, Region, last_axes
from loaderd.formats.records import Absent, BadValue
from loaderd.formats.source import Source, Stored
from loaderd.formats.text.json_values import parse, value_at, with_arrays
from loaderd.protocol.declaration import Key

PARSED_FACTOR = 6  # about what Python's objects take, against their text


class JsonSource(Source):
    """A document, which is parsed whole and kept. A number is an array without axes."""

    def open(self) -> None:
        try:
            self._root = parse(self.content())
        except JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            cause = f"it holds more than one JSON value: another begins on line {error.lineno:,}"
            raise self.error(cause, "If each line holds one, read it with ld.jsonl") from None
        self._arrays: dict[Key, np.ndarray | None] = {}
        self._listed: set[Key] = set()  # the containers in which a wildcard has looked
        self.retained_bytes = PARSED_FACTOR * self.file.stat.size

    def children(self, group: Key) -> Iterable[str]:
        self._listed.add(group)
        try:
            value = value_at(self._root, group)
        except BadValue:
            return ()
        return map(str, range(len(value))) if isinstance(value, list) else value if isinstance(value, dict) else ()

    def locate(self, key: Key) -> Stored | None:
        try:
            value = value_at(self._root, key)
        except BadValue as error:  # only a wildcard may pass over a value that cannot hold the rest of the key
            if isinstance(error, Absent) or any(key[:depth] in self._listed for depth in range(len(key))):
                return None
            raise
        if (array := _as_array(value)) is not None:
            return Stored(Layout(array.dtype, array.shape))
        return Stored(Layout(None, (len(value),) if isinstance(value, list) else ()))

    def read(self, key: Key, region: Region) -> Any:
        value = value_at(self._root, key)
        if key not in self._arrays:
            self._arrays[key] = _as_array(value)
        return with_arrays(value) if (array := self._arrays[key]) is None else last_axes(array, region).copy()


def _as_array(value: Any) -> np.ndarray | None:
    return None if (array := array_of_numbers([value])) is None else array[0, ...]
