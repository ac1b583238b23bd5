"""Read the tables of a FlatBuffer, in which Arrow writes its metadata. A stray offset raises struct.error."""

from __future__ import annotations

import struct
from typing import Any


class FlatTable:
    """A table, whose fields go by their number in its definition."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        """Open the table that the offset at `pointer` leads to. By default, that is the root."""
        self.data = data
        self.position = self._follow(pointer)
        self._vtable = self.position - self._unpack("i", self.position)

    def number(self, field: int, code: str) -> int:
        """Read a field of this `struct` code. An absent one is 0."""
        return self._unpack(code, at) if (at := self._find(field)) else 0

    def table(self, field: int) -> FlatTable | None:
        return FlatTable(self.data, at) if (at := self._find(field)) else None

    def tables(self, field: int) -> list[FlatTable]:
        return [FlatTable(self.data, at) for at in self._items(field, 4)]

    def structs(self, field: int, codes: str) -> list[Any]:
        """Read a vector of structs, each as a tuple."""
        items = self._items(field, struct.calcsize(f"<{codes}"))
        return list(struct.iter_unpack(f"<{codes}", self.data[items.start : items.stop]))

    def _find(self, field: int) -> int:
        """Return a field's position, or 0 if it is absent."""
        if (entry := 4 + 2 * field) >= self._unpack("H", self._vtable):
            return 0
        return (offset := self._unpack("H", self._vtable + entry)) and self.position + offset

    def _items(self, field: int, size: int) -> range:
        if not (at := self._find(field)):
            return range(0)
        start = self._follow(at) + 4
        if (stop := start + size * self._unpack("I", start - 4)) > len(self.data):
            raise struct.error("a list in its metadata has no end")
        return range(start, stop, size)

    def _follow(self, pointer: int) -> int:
        return pointer + self._unpack("I", pointer)

    def _unpack(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self.data) - struct.calcsize(code):
            raise struct.error("an offset in its metadata leads nowhere")
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])
