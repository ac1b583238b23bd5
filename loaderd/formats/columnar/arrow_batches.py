"""Find one column's buffers in a record batch of an Arrow IPC file, and read them as an array."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from loaderd.formats.columnar.arrow_messages import Message
from loaderd.formats.columnar.flatbuffers import Table
from loaderd.formats.columnar.types import child_types, is_view, storage_type
from loaderd.storage.file import File

CODECS = {0: "lz4", 1: "zstd"}
_VERSION_5 = 4  # from which unions have no validity bitmap
_LENGTH_BYTES, _NOT_COMPRESSED = 8, -1  # a compressed buffer begins with its decoded length


class Field(NamedTuple):
    """A column, or a child of one, as the schema describes it."""

    type: pa.DataType
    children: list[Field]  # none for a dictionary, whose values come in batches of their own
    dictionary: tuple[int, Field] | None  # its id, and the field of its values

    @staticmethod
    def of(type: pa.DataType, table: Table) -> Field:
        """Combine what pyarrow made of a field with what it does not tell."""
        is_dictionary = pa.types.is_dictionary(storage_type(type))
        values = storage_type(type).value_type if is_dictionary else type
        field = Field(
            values, [Field.of(*pair) for pair in zip(child_types(values), table.tables(5), strict=True)], None
        )
        encoding = table.table(4)
        return Field(type, [], (encoding.number(0, "q"), field)) if is_dictionary and encoding else field


class Node(NamedTuple):
    """A field's share of one batch."""

    field: Field
    length: int
    null_count: int
    buffers: list[range]  # in the file, in the order that pyarrow takes them
    children: list[Node]
    codec: str | None

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


def read_nodes(fields: list[Field], batch: Table, message: Message) -> list[Node]:
    """Share out the lengths and buffers of a batch among its fields."""
    compression = batch.table(3)
    if (codec := CODECS.get(compression.number(0, "b")) if compression else None) is None and compression:
        raise ValueError("it is compressed with an unknown codec")
    counts, places, variadic = (batch.structs(*vector)[::-1] for vector in ((1, "qq"), (2, "qq"), (4, "q")))

    def buffer() -> range:
        offset, size = places.pop()
        if offset < 0 or not 0 <= size <= len(message.body) - offset:
            raise ValueError(f"a buffer lies outside the batch at byte {message.body.start:,}")
        return message.body[offset : offset + size]

    def node(field: Field) -> Node:
        type, (length, null_count) = storage_type(field.type), counts.pop()
        if not 0 <= null_count <= length:
            raise ValueError(f"the batch at byte {message.body.start:,} has an impossible length")
        has_no_bitmap = pa.types.is_union(type) and message.version >= _VERSION_5
        buffers = [range(0)] * (has_no_bitmap or pa.types.is_null(type) or pa.types.is_run_end_encoded(type))
        count = type.num_buffers + (variadic.pop()[0] if is_view(type) else 0)
        buffers += [buffer() for _ in range(count - len(buffers))]
        return Node(field, length, null_count, buffers, list(map(node, field.children)), codec)

    try:
        nodes = list(map(node, fields))
    except IndexError:
        nodes = []
    if len(nodes) != len(fields) or counts or places or any(node.length != batch.number(0, "q") for node in nodes):
        raise ValueError(f"the batch at byte {message.body.start:,} does not match its schema")
    return nodes


def decoded_size(file: File, node: Node) -> int:
    """Count the bytes that `read_array` would allocate. Values that take none, such as nulls, count as one each."""
    return sum(max(own.length, sum(_decoded_length(file, own, place) for place in own.buffers)) for own in node.walk())


def read_array(file: File, node: Node, dictionary: Callable[[int, Field], pa.Array]) -> pa.Array:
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


def read_validity(file: File, node: Node) -> pa.Buffer | None:
    return read_buffer(file, node, node.buffers[0]) if node.null_count and node.buffers[0] else None


def read_buffer(file: File, node: Node, place: range) -> pa.Buffer:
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


def _decoded_length(file: File, node: Node, place: range) -> int:
    if node.codec is None or not place:
        return len(place)
    return max(len(place), int.from_bytes(file.read(place.start, _LENGTH_BYTES), "little", signed=True))
