"""Read Thrift's compact protocol, in which Parquet writes its page headers."""

from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT, _UUID = range(1, 14)
_FIXED_BYTES = {_BYTE: 1, _DOUBLE: 8, _UUID: 16}
_DEPTH_LIMIT = 16

Struct = dict[int, Any]  # values by the numbers of their fields


class CompactReader:
    """Reads from `data`, and raises IndexError where that ends too soon. Only integers, bools and structs are kept."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data, self.position = data, position

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self._byte()) & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a page holds an overlong number")

    def struct(self, depth: int = 0) -> Struct:
        fields, number = {}, 0
        while header := self._byte():
            step, type = divmod(header, 16)
            number = number + step if step else self._integer()
            fields[number] = type == _TRUE if type in (_TRUE, _FALSE) else self._value(type, depth + 1)
        return fields

    def _byte(self) -> int:
        self.position += 1
        return self.data[self.position - 1]

    def _integer(self) -> int:
        return (zigzag := self.varint()) >> 1 ^ -(zigzag & 1)

    def _value(self, type: int, depth: int) -> int | Struct | None:
        if depth > _DEPTH_LIMIT:
            raise ValueError("a page header is nested too deeply")
        if type in (_I16, _I32, _I64):
            return self._integer()
        if type == _STRUCT:
            return self.struct(depth)
        if type != _BINARY and type not in _FIXED_BYTES:  # no page header has lists, sets or maps
            raise ValueError(f"a page header holds a value of the unexpected type {type}")
        size = _FIXED_BYTES.get(type) or self.varint()
        self.position += size
        return None
