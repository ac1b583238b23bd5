"""Arrow IPC files, which Feather 2 is too, and streams, as `datasets` writes them. Only the wanted buffers are read."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from loaderd.formats.columnar.arrow_batches import (
    FieldNode,
    SchemaField,
    SchemaFields,
    decoded_size,
    read_array,
    read_buffer,
    read_validity,
)
from loaderd.formats.columnar.arrow_messages import DICTIONARY_BATCH, RECORD_BATCH, IpcMessage, read_contents
from loaderd.formats.columnar.buffers import is_null, member, offsets
from loaderd.formats.columnar.column import SLICE_ROWS, Spans, StoredColumn
from loaderd.formats.columnar.source import ColumnSource
from loaderd.formats.columnar.types import (
    dtype_of,
    has_large_offsets,
    is_binary,
    is_permuted,
    is_text,
    is_view,
    member_type,
    storage_type,
)
from loaderd.formats.records import NULL

_VIEW = np.dtype([("size", "<i4"), ("prefix", "V4"), ("buffer", "<i4"), ("offset", "<i4")])
_INLINE_BYTES = 12  # up to this size, a view holds its value after the size


class ArrowSource(ColumnSource):
    """An Arrow IPC file or stream."""

    def open(self) -> None:
        self.file.expect_random_reads()  # the kernel's read-ahead would bring in the bodies
        schema, tables, self._messages = read_contents(self.file)
        self.schema = pa.struct(schema)
        self._fields = SchemaFields(
            [SchemaField.of(type, table) for type, table in zip(schema.types, tables, strict=True)]
        )
        self._batches = [number for number, message in enumerate(self._messages) if message.kind == RECORD_BATCH]
        self._versions = _dictionary_versions(self._messages)
        self._dictionaries: dict[int, tuple[int, pa.Array]] = {}  # the latest of each id, after its version
        self._latest: dict[tuple[int, int], FieldNode] = {}  # one node, by its batch and column
        self.rows = [self._messages[number].header.number(0, "q") for number in self._batches]
        if min(self.rows, default=0) < 0:
            raise ValueError("a batch has a negative length")
        for group in (group for group, rows in enumerate(self.rows) if not rows and tables):
            self.node(group, 0)  # nothing else would notice that it has lost its length

    def column_at(self, path: Sequence[int]) -> StoredColumn:
        return ArrowColumn(self, path)

    def node(self, group: int, column: int) -> FieldNode:
        """Describe a column of a record batch."""
        if (group, column) not in self._latest:
            message = self._messages[self._batches[group]]
            self._latest = {(group, column): self._fields.node(column, message.header, message)}
        return self._latest[group, column]

    def array(self, group: int, node: FieldNode) -> pa.Array:
        """Read and validate a node of a record batch, or of one of its dictionaries."""
        size = decoded_size(self.file, node)
        self.check_decoded_size(size)
        for own in node.walk():
            if own.field.dictionary and len(values := self._dictionary(group, *own.field.dictionary)):
                self.check_decoded_size(size := size + own.length * values.get_total_buffer_size() // len(values))
        array = read_array(self.file, node, partial(self._dictionary, group))
        array.validate(full=True)
        return array

    def _dictionary(self, group: int, id: int, field: SchemaField) -> pa.Array:
        """Return a dictionary for a record batch. It includes later deltas, which leave its codes as they are."""
        versions = self._versions.get(id, [])
        if (version := bisect_left(versions, self._batches[group], key=lambda numbers: numbers[0]) - 1) < 0:
            raise ValueError("a batch comes before its dictionary")
        if id not in self._dictionaries or self._dictionaries[id][0] != version:
            arrays = []
            for message in (self._messages[number] for number in versions[version]):
                if (batch := message.header.table(1)) is None:
                    raise ValueError("a dictionary has no values")
                arrays.append(self.array(group, SchemaFields([field]).node(0, batch, message)))
            self._dictionaries[id] = version, pa.concat_arrays(arrays)
        return self._dictionaries[id][1]


class ArrowColumn(StoredColumn):
    """A column of an Arrow IPC file or stream."""

    def __init__(self, source: ArrowSource, path: Sequence[int]) -> None:
        self._source, self._file, self._path = source, source.file, path
        self.type, self.rows = member_type(source.schema, path), source.rows

    def decode(self, group: int) -> Iterator[pa.Array]:
        *structs, node = self._nodes(group)
        return _slices(self._below(structs, self._source.array(group, node)))

    def outline(self, group: int) -> Iterator[pa.Array]:
        return _slices(self._skeleton(group)) if _plain_leaf(self._nodes(group)[-1]) else self.decode(group)

    def is_complete(self, group: int, count: int) -> bool:
        *structs, node = self._nodes(group)
        are_encoded = (own.field.dictionary or pa.types.is_run_end_encoded(own.field.type) for own in node.walk())
        return not any(are_encoded) and not any(own.null_count for own in (*structs, *node.walk()))

    def spans(self, group: int) -> Spans | None:
        *structs, node = self._nodes(group)
        if is_view(storage_type(node.field.type)) and node.codec is None:
            return self._view_spans(structs, node)
        if (leaf := _plain_leaf(node)) is None:
            return None
        skeleton = self._skeleton(group)
        bounds = _byte_bounds(leaf, skeleton, np.arange(node.length + 1))
        return Spans(bounds[:-1], np.where(is_null(skeleton), NULL, np.diff(bounds)))

    def run_start(self, group: int) -> int | None:
        if (leaf := _plain_leaf(self._nodes(group)[-1])) is None:
            return None
        return int(_byte_bounds(leaf, self._skeleton(group), np.array([0, self.rows[group]]))[0])

    def ranges(self, group: int) -> list[tuple[int, int]]:
        return [(place.start, len(place)) for own in self._nodes(group)[-1].walk() for place in own.buffers if place]

    def _nodes(self, group: int) -> list[FieldNode]:
        """List the nodes of the structs above the column, and then its own."""
        nodes = [self._source.node(group, self._path[0])]
        for number in self._path[1:]:
            nodes.append(nodes[-1].children[number])
        return nodes

    def _below(self, structs: list[FieldNode], array: pa.Array) -> pa.Array:
        """Make a member null wherever one of the structs above it is."""
        for node in reversed(structs):
            self._source.check_decoded_size(decoded_size(self._file, node._replace(children=[])))
            type, validity = pa.struct([("member", array.type)]), read_validity(self._file, node)
            struct = pa.Array.from_buffers(type, node.length, [validity], node.null_count, children=[array])
            struct.validate(full=True)
            array = member(struct, ["member"])
        return array

    def _skeleton(self, group: int) -> pa.Array:
        """Read a plain column's nulls and offsets. Its numbers or bytes stay unread: empty structs stand for them."""

        def skeleton(node: FieldNode) -> pa.Array:
            type, buffers = storage_type(node.field.type), [read_validity(self._file, node)]
            if node.children:
                items = skeleton(node.children[0])
            elif dtype_of(type) is None:
                items = pa.Array.from_buffers(pa.struct([]), len(node.buffers[-1]), [None])
            else:
                return pa.Array.from_buffers(pa.struct([]), node.length, buffers, node.null_count)
            if pa.types.is_fixed_size_list(type) or pa.types.is_fixed_size_binary(type):
                lists = pa.list_(items.type, type.list_size if node.children else type.byte_width)
            else:
                lists = pa.large_list(items.type) if has_large_offsets(type) else pa.list_(items.type)
                buffers.append(read_buffer(self._file, node, node.buffers[1]))
            return pa.Array.from_buffers(lists, node.length, buffers, node.null_count, children=[items])

        *structs, node = self._nodes(group)
        (array := skeleton(node)).validate(full=True)
        return self._below(structs, array)

    def _view_spans(self, structs: list[FieldNode], node: FieldNode) -> Spans:
        """Locate strings or binary values that are stored as views, as Polars writes them."""
        own = pa.Array.from_buffers(pa.struct([]), node.length, [read_validity(self._file, node)], node.null_count)
        own.validate(full=True)
        nulls, (_, place, *buffers) = is_null(self._below(structs, own)), node.buffers
        views = np.frombuffer(read_buffer(self._file, node, place), _VIEW, node.length)
        starts = place.start + np.arange(node.length) * _VIEW.itemsize + _VIEW.itemsize - _INLINE_BYTES
        sizes = np.where(nulls, 0, views["size"].astype(np.int64))
        apart = np.flatnonzero(sizes > _INLINE_BYTES)
        numbers, within = views["buffer"][apart], views["offset"][apart]
        if (sizes < 0).any() or (within < 0).any() or ((numbers < 0) | (numbers >= len(buffers))).any():
            raise ValueError("a view leads nowhere")
        firsts, lengths = np.array([(buffer.start, len(buffer)) for buffer in buffers], np.int64).reshape(-1, 2).T
        if (within + sizes[apart] > lengths[numbers]).any():
            raise ValueError("a view ends beyond its buffer")
        starts[apart] = firsts[numbers] + within
        return Spans(starts, np.where(nulls, NULL, sizes))


def _dictionary_versions(messages: Sequence[IpcMessage]) -> dict[int, list[list[int]]]:
    """For each id, list the dictionaries that replace one another, each as the numbers of it and of its deltas."""
    found: dict[int, list[list[int]]] = {}
    for number, message in enumerate(messages):
        if message.kind == DICTIONARY_BATCH:
            versions, is_delta = found.setdefault(message.header.number(0, "q"), []), message.header.number(2, "?")
            if not (is_delta and versions):
                versions.append([])
            versions[-1].append(number)
    return found


def _plain_leaf(node: FieldNode) -> FieldNode | None:
    """Return the node that holds a column's numbers or bytes, if they lie in the file just as they are delivered."""
    type = storage_type(node.field.type)
    if node.codec or is_permuted(node.field.type) or isinstance(node.field.type, pa.Bool8Type):
        return None
    if pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type):
        return None if node.children[0].null_count else _plain_leaf(node.children[0])
    if (dtype := dtype_of(type)) is not None:
        return node if type.bit_width == 8 * dtype.itemsize else None
    return node if (is_text(type) or is_binary(type)) and not is_view(type) else None


def _byte_bounds(leaf: FieldNode, skeleton: pa.Array, rows: np.ndarray) -> np.ndarray:
    """Return the offsets in the file at which these rows begin. They must rise."""
    while not pa.types.is_struct(skeleton.type):
        rows = rows * skeleton.type.list_size if pa.types.is_fixed_size_list(skeleton.type) else offsets(skeleton)[rows]
        skeleton = skeleton.values
    dtype, data = dtype_of(storage_type(leaf.field.type)), leaf.buffers[-1]
    itemsize = 1 if dtype is None else dtype.itemsize
    if int(rows[-1]) * itemsize > len(data):
        raise ValueError(f"its buffer at byte {data.start:,} is too short for its rows")
    return np.asarray(data.start + rows * itemsize)


def _slices(array: pa.Array) -> Iterator[pa.Array]:
    return (array.slice(start, SLICE_ROWS) for start in range(0, len(array), SLICE_ROWS))
