"""Follow a key through nested containers, and say or build what lies at its end."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from loaderd.arrays.layout import Layout, Region, all_of
from loaderd.formats.containers.blobs import Blob
from loaderd.formats.source import Source, Stored
from loaderd.formats.unpickling import known_calls, tensors
from loaderd.formats.unpickling.list_to_array import is_scalar_type, packed
from loaderd.formats.unpickling.nodes import Array, DictNode, Encoded, Grid, NeedsTrust, SetNode, Unsupported, objects
from loaderd.protocol.declaration import Key

ITEM_BYTES = 64  # roughly what an item of a container takes, beside its data

_INDEX = re.compile(r"0|-?[1-9][0-9]{0,18}")
_SEQUENCES = (list, tuple, Grid)
_ABSENT, _AMBIGUOUS = object(), object()


@dataclass
class _Names:
    """A dict's values by the text of their keys."""

    values: dict[str, Any]
    unnamed: NeedsTrust | None = None  # why some key has no text


class Walker:
    """Looks up keys in a recorded pickle, and builds the values there. Nodes whose ids are `exposed` need trust."""

    def __init__(self, source: Source, root: Any, exposed: set[int]) -> None:
        self._source, self._root, self._exposed = source, root, exposed
        self._names: dict[DictNode, _Names] = {}
        self._arrays: dict[Key, np.ndarray | None] = {}

    def children(self, group: Key) -> Iterable[str]:
        """List the keys of the dict, or the indices of the sequence, at `group`."""
        node = self._find(group)
        if isinstance(node, DictNode):
            if (names := self._names_of(node)).unnamed:
                raise names.unnamed
            return list(names.values)
        return map(str, range(len(node))) if isinstance(node, _SEQUENCES) else ()

    def locate(self, key: Key) -> Stored | None:
        """Describe the value at `key`, with its offset if it lies in the file as plain bytes. None if there is none."""
        node = self._find(key)
        if node is _ABSENT:
            return None
        if isinstance(node, Array):
            if node.blob.offset is not None and not node.pending and node.dtype is None:
                return self._source.plain(node.layout, node.blob.offset, key)
            self._source.check_decoded_size(node.layout.nbytes, key)
            return Stored(Layout(node.layout.dtype if node.dtype is None else node.dtype, node.layout.shape))
        if type(node) is np.ndarray:
            return Stored(Layout(node.dtype, node.shape))
        if (array := self._packed(node)) is not None:
            return Stored(Layout(array.dtype, array.shape), inlined=array)
        return Stored(Layout(None, (len(node),) if isinstance(node, _SEQUENCES) else ()))

    def check_absent(self, key: Key) -> None:
        """Raise if `key` leads nowhere because data of another kind stands in its way, and so may well hold the value.

        None, an empty container and a scalar inside a container are what writers leave for an absent value.
        """
        depth = next(depth for depth in reversed(range(len(key))) if self._find(key[:depth]) is not _ABSENT)
        node, name = self._find(key[:depth]), key[depth]
        if node is None or isinstance(node, DictNode):
            return
        if isinstance(node, _SEQUENCES):
            kind, is_blank = "a list", not len(node) or bool(_INDEX.fullmatch(name))
        elif isinstance(node, Array | np.ndarray):
            shape = node.layout.shape if isinstance(node, Array) else node.shape
            kind, is_blank = "an array", 0 in shape or bool(depth and not shape)
        else:
            kind, is_blank = "a value", depth > 0 and (is_scalar_type(type(node)) or isinstance(node, Blob | Encoded))
        if not is_blank:
            place = f"at '{'/'.join(key[:depth])}' " if depth else ""
            raise Unsupported(
                f"it holds {kind} {place}where a dict with the key {name!r} is expected",
                "Check the key, or declare such files apart. To take a part of an array, index the field",
            )

    def read(self, key: Key, region: Region) -> Any:
        """Read `region` of the array at `key`, or the whole value if it is no array."""
        node = self._find(key)
        if node is _ABSENT:
            raise Unsupported("there is no such key", "If the file has changed, declare the dataset again")
        if isinstance(node, Array):
            return node.read(region)
        array = node if type(node) is np.ndarray else self._packed_once(key, node)
        return self._value(node) if array is None else array[region or ...]

    def whole(self) -> Any:
        return self._value(self._root)

    def _resolve(self, node: Any) -> Any:
        return known_calls.resolve(node, self._exposed)

    def _find(self, key: Key) -> Any:
        node = self._resolve(self._root)
        for segment in key:
            if isinstance(node, DictNode):
                node = self._entry(node, segment)
            elif isinstance(node, _SEQUENCES) and _INDEX.fullmatch(segment) and -len(node) <= int(segment) < len(node):
                node = node[int(segment) % len(node)]
            else:
                return _ABSENT
            if node is _ABSENT:
                break
            node = self._resolve(node)
        return node

    def _entry(self, table: DictNode, name: str) -> Any:
        names = self._names_of(table)
        node = names.values.get(name, _ABSENT)
        if node is _AMBIGUOUS:
            raise Unsupported(f"several keys of one dict are spelled {name!r}", "Rename one, or read the whole dict")
        if node is _ABSENT and names.unnamed:
            raise names.unnamed
        return node

    def _names_of(self, table: DictNode) -> _Names:
        if table not in self._names:
            names = _Names({})
            for key, value in table.pairs:
                try:
                    name = key if type(key) is str else _spelling(self._value(key))
                except NeedsTrust as refusal:
                    names.unnamed = refusal
                else:
                    names.values[name] = _AMBIGUOUS if name in names.values else value
            self._names[table] = names
        return self._names[table]

    def _packed(self, node: Any) -> np.ndarray | None:
        """Convert a scalar, or a sequence of them, to an array. Returns None for anything else, or if that is lossy."""
        if is_scalar_type(type(node)):
            array = packed([node])
            return None if array is None else array.reshape(())
        if not isinstance(node, _SEQUENCES):
            return None
        if not isinstance(node, Grid) and all(map(is_scalar_type, set(map(type, node)))):
            return packed(node)
        scalars = []
        for item in node:
            try:
                scalars.append(self._resolve(item))
            except Unsupported as refusal:
                if isinstance(refusal, NeedsTrust) and self._source.options.get("trust"):
                    raise
                return None
            if not is_scalar_type(type(scalars[-1])):
                return None
        return packed(scalars)

    def _packed_once(self, key: Key, node: Any) -> np.ndarray | None:
        """Like `_packed`, but cached, so that a list is packed once however many of its regions are read."""
        if not isinstance(node, _SEQUENCES):
            return self._packed(node)
        if key not in self._arrays:
            array = self._arrays[key] = self._packed(node)
            if array is not None:
                array.flags.writeable = False
                self._source.retained_bytes += array.nbytes
        return self._arrays[key]

    def _value(self, node: Any) -> Any:
        """Build a node's value as fresh containers with real arrays in them, after checking its size."""
        self._measure(node, {})
        return self._build(node, {})

    def _measure(self, node: Any, sizes: dict[int, tuple[Any, int | None]]) -> int:
        """Estimate a value's bytes with every shared part copied out, and raise if it is too large or cyclic.

        A short pickle can double that size at each level.
        """
        node = self._resolve(node)
        if not isinstance(node, (DictNode, SetNode, *_SEQUENCES)):
            size = ITEM_BYTES + _data_bytes(node)
        elif id(node) in sizes:
            if (known := sizes[id(node)][1]) is None:
                raise Unsupported("it contains itself", "Choose a key further in")
            size = known
        else:
            sizes[id(node)] = node, None  # holding the node keeps its id from being reused
            size = ITEM_BYTES + sum(self._measure(part, sizes) for part in _parts(node))
            sizes[id(node)] = node, size
        self._source.check_decoded_size(size)
        return size

    def _build(self, node: Any, built: dict[int, tuple[Any, Any]]) -> Any:
        if type(node) in (int, float, str):
            return node
        node = self._resolve(node)
        if id(node) not in built:
            built[id(node)] = node, self._build_new(node, built)
        return built[id(node)][1]

    def _build_new(self, node: Any, built: dict[int, tuple[Any, Any]]) -> Any:
        match node:
            case DictNode():
                return {self._build(key, built): self._build(value, built) for key, value in node.pairs}
            case SetNode():
                return node.kind(self._build(item, built) for item in node.items)
            case tuple():
                return tuple(self._build(item, built) for item in node)
            case list() | Grid():
                return [self._build(item, built) for item in node]
            case Array():
                return node.read(all_of(node.layout.shape))
            case Blob() | Encoded():
                return node.load()
        return node if type(node) is np.ndarray else copy.deepcopy(node)


class LiveWalker(Walker):
    """Looks up keys in the objects that the real library loaded, under trust=True."""

    def __init__(self, source: Source, root: Any) -> None:
        super().__init__(source, root, set())
        self._converted: dict[int, tuple[Any, Any]] = {}

    def _resolve(self, node: Any) -> Any:
        if not isinstance(node, Mapping | np.ndarray) and not tensors.is_live_tensor(node):
            return node
        if id(node) not in self._converted:
            self._converted[id(node)] = node, self._convert(node)
        return self._converted[id(node)][1]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return DictNode(list(value.items()))
        if isinstance(value, np.ma.MaskedArray):
            raise Unsupported("it holds a masked array", "Save array.filled() and array.mask instead")
        array = np.asarray(value).view() if isinstance(value, np.ndarray) else tensors.live_array(value)
        if array.dtype.hasobject:
            return self._resolve(objects(array.ravel().tolist(), array.shape, array.dtype.names))
        array.flags.writeable = False
        return array


def _spelling(key: Any) -> str:
    return key.decode(errors="surrogateescape") if isinstance(key, bytes) else str(key)


def _parts(node: Any) -> Iterator[Any]:
    if isinstance(node, DictNode):
        return chain.from_iterable(node.pairs)
    return iter(node.items if isinstance(node, SetNode) else node)


def _data_bytes(node: Any) -> int:
    match node:
        case str() | bytes():
            return len(node)
        case int():
            return node.bit_length() // 8
        case Blob(size=size) | Encoded(Blob(size=size)):
            return size
        case Array():
            return node.layout.nbytes
    return 0
