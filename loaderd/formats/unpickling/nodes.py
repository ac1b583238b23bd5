"""The node types of a parsed pickle. Python's own scalars, lists and tuples stand for themselves.

The file chooses how nodes are linked, cycles included, so nothing hashes or prints one before checking its type.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loaderd.arrays.layout import Layout, Region
from loaderd.formats.containers.blobs import Blob

SHORT_BYTES = 255  # bytes up to this length are read in passing; longer ones stay in the file
MAX_AXES = 64  # as in NumPy


class Unsupported(Exception):
    """A value is not damaged, but cannot be delivered. Whoever catches this adds the path and the key."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause, self.remedy = cause, remedy


class NeedsTrust(Unsupported):
    """Loading a value would run code from the pickle, which only trust=True allows."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"loading it would run code: it uses {name}",
            "If you trust the file's author, pass trust=True. Otherwise choose a key that holds only arrays and "
            "plain containers",
        )


@dataclass(slots=True, eq=False, repr=False)
class Global:
    """A reference to a class or a function, by name. It is never imported."""

    name: str


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """A call that the pickle asks for, recorded and never made, with the state and items that it adds to the result."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    meaning: Any = None  # once it has been worked out

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))


@dataclass(slots=True, eq=False, repr=False)
class Encoded:
    """Text, bytes or a bytearray that is left in its blob until `load` decodes it."""

    blob: Blob
    decode: Callable[[bytes], Any]
    verbatim: bool = True  # whether an array made of this value has the blob's own bytes

    def load(self) -> Any:
        return self.decode(self.blob.load())


@dataclass(slots=True, eq=False, repr=False)
class DictNode:
    """A dict, as a sequence of pairs, so that no key is hashed."""

    pairs: Sequence[tuple[Any, Any]]


@dataclass(slots=True, eq=False, repr=False)
class SetNode:
    """A set or a frozenset, as a sequence of items, so that none is hashed."""

    kind: Callable[[Iterable[Any]], Any]
    items: Sequence[Any]


@dataclass(slots=True, eq=False, repr=False)
class Array:
    """An array or a tensor whose first element begins the blob."""

    layout: Layout
    blob: Blob
    pending: tuple[np.ufunc, ...] = ()  # torch saves a conjugated or negated view without applying that
    dtype: np.dtype | None = None  # of the values, if they are stored in another

    def read(self, region: Region) -> np.ndarray:
        array = self.blob.array(self.layout, region)
        for operation in self.pending:
            array = np.asarray(operation(array))
        return array if self.dtype is None else array.astype(self.dtype)


@dataclass(slots=True, eq=False, repr=False)
class Grid:
    """An array of objects, seen as nested lists. One with named fields has a dict for each element."""

    items: Sequence[Any]
    shape: tuple[int, ...]
    fields: tuple[str, ...] | None
    start: int = 0

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Any:
        inner = self.shape[1:]
        return objects(self.items, inner, self.fields, self.start + index * math.prod(inner))


def objects(items: Sequence[Any], shape: tuple[int, ...], fields: tuple[str, ...] | None, start: int = 0) -> Any:
    """The node for an array of objects, given in C order. Without axes it stands for its one element."""
    if shape:
        return Grid(items, shape, fields, start)
    return DictNode(list(zip(fields, items[start], strict=True))) if fields else items[start]


def as_blob(node: Any, size: int | None = None) -> Blob:
    """Return the bytes that a node stands for. Knowing their `size` lets any decoding wait until they are read."""
    match node:
        case Blob():
            return node
        case Encoded(blob, verbatim=True):
            return blob
        case Encoded(blob) if size is None:
            return Blob.holding(blob.source, node.load())
        case Encoded(blob) if size is not None and size <= blob.size:
            return Blob.decoding(blob.source, size, node.load)
    raise ValueError("it lacks the bytes that it declares")


def as_text(node: Any) -> str:
    return node if isinstance(node, str) else as_blob(node).load().decode()


def as_size(node: Any) -> int:
    if type(node) is not int or not 0 <= node < 2**63:
        raise ValueError("one of its sizes is invalid")
    return node


def as_sizes(node: Any) -> tuple[int, ...]:
    """Check that a node is a valid shape or tuple of strides, and return it."""
    if type(node) is not tuple or len(node) > MAX_AXES:
        raise ValueError("its shape is invalid")
    return tuple(map(as_size, node))


def as_fields(node: Any) -> dict[str, Any]:
    """Convert a recorded dict with text keys, such as an object's state, to a real one. Its values stay nodes."""
    if not isinstance(node, Call):
        raise ValueError("a dict is missing")
    return {as_text(name): value for name, value in node.pairs}
