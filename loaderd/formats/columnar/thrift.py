"""Read Thrift's compact protocol, in which Parquet writes its page headers and its footer."""

from collections.abc import Iterator
from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT, _UUID = range(1, 14)
_FIXED_BYTES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8, _UUID: 16}  # a bool takes its byte only in a list

Struct = dict[int, Any]  # values by the numbers of their fields


class CompactReader:
    """Reads through `data`, and raises IndexError where that ends too soon."""

    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self._byte()) & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("its metadata holds an overlong number")

    def struct(self) -> Struct:
        """Read a struct's integers and structs. A string gives its length, and anything else None."""
        return {number: self._value(type) for number, type in self._fields()}

    def structs_in(self, field: int) -> Iterator[int]:
        """Go through a struct. Yields the index of each struct in the list `field`, for the caller to read or skip."""
        for number, type in self._fields():
            if (number, type) == (field, _LIST):
                yield from range(self._list()[0])
            elif type > _FALSE:
                self._skip(type)

    def skip_struct(self) -> None:
        """Pass over a struct. Most of a footer is skipped, so integers are dealt with in place."""
        data, at = self.data, self.position
        while header := data[at]:
            at += 1
            if header < 16:  # the field's number follows
                while data[at] > 0x7F:
                    at += 1
                at += 1
            if _I16 <= (type := header & 15) <= _I64:
                while data[at] > 0x7F:
                    at += 1
                at += 1
            elif type > _FALSE:
                self.position = at
                self._skip(type)
                at = self.position
        self.position = at + 1

    def _fields(self) -> Iterator[tuple[int, int]]:
        number = 0
        while header := self._byte():
            number = number + (header >> 4) if header >= 16 else self._integer()
            yield number, header & 15

    def _list(self) -> tuple[int, int]:
        """Read a list's length, and the type of its items."""
        count, type = divmod(self._byte(), 16)
        return self.varint() if count == 15 else count, type

    def _value(self, type: int) -> int | Struct | None:
        if _I16 <= type <= _I64:
            return self._integer()
        if type == _STRUCT:
            return self.struct()
        if type == _BINARY:
            size = self.varint()
            self.position += size
            return size
        if type > _FALSE:
            self._skip(type)
        return None

    def _skip(self, type: int) -> None:
        if type == _STRUCT:
            self.skip_struct()
        elif _I16 <= type <= _I64 or type == _BINARY:
            self._value(type)
        elif type in _FIXED_BYTES:
            self.position += _FIXED_BYTES[type] - 1
            self._byte()
        elif type in (_LIST, _SET):
            count, item = self._list()
            for _ in range(count):
                self._skip(item)
        else:  # Parquet has no maps
            raise ValueError(f"its metadata holds a value of the unexpected type {type}")

    def _byte(self) -> int:
        self.position += 1
        return self.data[self.position - 1]

    def _integer(self) -> int:
        return (zigzag := self.varint()) >> 1 ^ -(zigzag & 1)
