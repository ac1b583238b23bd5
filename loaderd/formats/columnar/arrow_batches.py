"""Find one column's buffers in a record batch of an Arrow IPC file, and read them as an array."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from loaderd.formats.columnar.arrow_messages import IpcMessage
from loaderd.formats.columnar.flatbuffers import FlatTable
from loaderd.formats.columnar.types import child_types, is_view, storage_type
from loaderd.storage.file import File

CODECS = {0: "lz4", 1: "zstd"}
_VERSION_5 = 4  # from which unions have no validity bitmap
_LENGTH_BYTES, _NOT_COMPRESSED = 8, -1  # a compressed buffer begins with its decoded length


class SchemaField(NamedTuple):
    """A column, or a child of one, as the schema describes it."""

    type: pa.DataType
    children: list[SchemaField]  # none for a dictionary, whose values come in batches of their own
    dictionary: tuple[int, SchemaField] | None  # its id, and the field of its values

    @staticmethod
    def of(type: pa.DataType, table: FlatTable) -> SchemaField:
        """Combine what pyarrow made of a field with what it does not tell."""
        is_dictionary = pa.types.is_dictionary(storage_type(type))
        values = storage_type(type).value_type if is_dictionary else type
        field = SchemaField(
            values, [SchemaField.of(*pair) for pair in zip(child_types(values), table.tables(5), strict=True)], None
        )
        encoding = table.table(4)
        return SchemaField(type, [], (encoding.number(0, "q"), field)) if is_dictionary and encoding else field


class FieldNode(NamedTuple):
    """A field's share of one batch."""

    field: SchemaField
    length: int
    null_count: int
    buffers: list[range]  # in the file, in the order that pyarrow takes them
    children: list[FieldNode]
    codec: str | None

    def walk(self) -> Iterator[FieldNode]:
        yield self
        for child in self.children:
            yield from child.walk()


class SchemaFields:
    """The columns of a schema. It finds the node of one in a batch, without going through those before it."""

    def __init__(self, fields: list[SchemaField]) -> None:
        self._fields = fields
        self._before = np.cumsum([(0, 0, 0, 0), *map(_usage, fields)], axis=0).tolist()

    def node(self, column: int, batch: FlatTable, message: IpcMessage) -> FieldNode:
        compression = batch.table(3)
        if (codec := CODECS.get(compression.number(0, "b")) if compression else None) is None and compression:
            raise ValueError("it is compressed with an unknown codec")
        counts, places, variadic = map(iter, self._share(column, batch, message))

        def buffer() -> range:
            offset, size = next(places)
            if offset < 0 or not 0 <= size <= len(message.body) - offset:
                raise ValueError(f"a buffer lies outside the batch at byte {message.body.start:,}")
            return message.body[offset : offset + size]

        def node(field: SchemaField) -> FieldNode:
            type, (length, null_count) = storage_type(field.type), next(counts)
            if not 0 <= null_count <= length:
                raise ValueError(f"the batch at byte {message.body.start:,} has an impossible length")
            buffers = [range(0)] * _lacks_bitmap(type, message.version)
            count = type.num_buffers + (next(variadic) if is_view(type) else 0)
            buffers += [buffer() for _ in range(count - len(buffers))]
            return FieldNode(field, length, null_count, buffers, list(map(node, field.children)), codec)

        if (found := node(self._fields[column])).length != batch.number(0, "q"):
            raise _mismatch(message)
        return found

    def _share(self, column: int, batch: FlatTable, message: IpcMessage) -> tuple[list[Any], list[Any], list[Any]]:
        """Return a batch's lengths, buffers and counts of variadic buffers, from those of this column on."""
        counts, places, variadic = batch.structs(1, "qq"), batch.structs(2, "qq"), [n for (n,) in batch.structs(4, "q")]

        def before(column: int) -> tuple[int, int, int]:
            nodes, old_buffers, buffers, views = self._before[column]
            return nodes, (old_buffers if message.version < _VERSION_5 else buffers) + sum(variadic[:views]), views

        if before(-1) != (len(counts), len(places), len(variadic)) or min(variadic, default=0) < 0:
            raise _mismatch(message)
        nodes, buffers, views = before(column)
        return counts[nodes:], places[buffers:], variadic[views:]


def decoded_size(file: File, node: FieldNode) -> int:
    """Count the bytes that `read_array` would allocate. Values that take none, such as nulls, count as one each."""
    return sum(max(own.length, sum(_decoded_length(file, own, place) for place in own.buffers)) for own in node.walk())


def read_array(file: File, node: FieldNode, dictionary: Callable[[int, SchemaField], pa.Array]) -> pa.Array:
    """Read a node's buffers. The caller must validate the array before it looks at a value."""
    type, buffers = storage_type(node.field.type), [read_validity(file, node)]
    buffers += [read_buffer(file, node, place) for place in node.buffers[1:]]
    if node.field.dictionary:
        values = dictionary(*node.field.dictionary)
        indices = pa.Array.from_buffers(type.index_type, node.length, buffers, node.null_count)
        array = pa.DictionaryArray.from_arrays(indices, values, ordered=type.ordered)
    else:
        children = [read_array(file, child, dictionary) for child in node.children]
        array = pa.Array.from_buffers(type, node.length, buffers, node.null_count, children=children)
    return array if type is node.field.type else node.field.type.wrap_array(array)


def read_validity(file: File, node: FieldNode) -> pa.Buffer | None:
    return read_buffer(file, node, node.buffers[0]) if node.null_count and node.buffers[0] else None


def read_buffer(file: File, node: FieldNode, place: range) -> pa.Buffer:
    file.read_into(place.start, (data := np.empty(len(place), np.uint8)).data)
    if node.codec is None or not place:
        return pa.py_buffer(data)
    length, stored = (
        int.from_bytes(data[:_LENGTH_BYTES].data, "little", signed=True),
        pa.py_buffer(data[_LENGTH_BYTES:]),
    )
    if length == _NOT_COMPRESSED:
        return stored
    # Unlike `pa.decompress`, a stream tells how much there really was.
    stream = pa.CompressedInputStream(pa.BufferReader(stored), node.codec)
    if length < 0 or (decoded := stream.read_buffer(length)).size != length or stream.read(1):
        raise ValueError(f"its buffer at byte {place.start:,} does not have the length that it declares")
    return decoded


def _decoded_length(file: File, node: FieldNode, place: range) -> int:
    if node.codec is None or not place:
        return len(place)
    return max(len(place), int.from_bytes(file.read(place.start, _LENGTH_BYTES), "little", signed=True))


def _usage(field: SchemaField) -> tuple[int, ...]:
    """Count a field's nodes, its buffers before and from version 5, and its views, which have further buffers."""
    type = storage_type(field.type)
    buffers = (type.num_buffers - _lacks_bitmap(type, version) for version in (_VERSION_5 - 1, _VERSION_5))
    return tuple(map(sum, zip((1, *buffers, is_view(type)), *map(_usage, field.children), strict=True)))


def _lacks_bitmap(type: pa.DataType, version: int) -> bool:
    """Whether a file leaves out the validity bitmap that pyarrow counts among this type's buffers."""
    is_new_union = pa.types.is_union(type) and version >= _VERSION_5
    return bool(is_new_union or pa.types.is_null(type) or pa.types.is_run_end_encoded(type))


def _mismatch(message: IpcMessage) -> ValueError:
    return ValueError(f"the batch at byte {message.body.start:,} does not match its schema")
