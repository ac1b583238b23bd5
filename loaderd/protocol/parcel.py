"""A tree of plain values and arrays, laid out in one buffer so that readers use the arrays in place.

Batches, declarations, indexes and index caches are all parcels:

    0        64                                      manifest_at
    | header | array | array | ... each 64-aligned | manifest |

The manifest is the tree in msgpack, with each array replaced by its offset, dtype and shape. The header holds
the manifest's offset and length, and is written last. Reading a parcel never runs code: beyond plain values it
builds only the dataclasses marked `portable`.

A slot with several batches has one manifest for each, end to end. A nil in their place repeats the tree before it, with
each array lying right behind that tree's, which spares a small batch most of its cost.
"""

from __future__ import annotations

import dataclasses
import math
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import msgpack
import numpy as np

from loaderd.protocol.dtypes import TENSOR_ONLY, dtype_from_text, dtype_to_text
from loaderd.system.mapping import create_memfd, map_file

ALIGNMENT = 64  # a cache line, and enough for every dtype and vector unit
# Marks a field that a released portable class has gained. It travels only if set, so older peers read the others.
ADDED = {"is_added": True}
_HEADER = struct.Struct("<QQ")
_NIL = msgpack.packb(None)
_PLAIN: tuple[type[Any], ...] = (dict, list, str, bytes, float)  # their subclasses travel as these
_portable: dict[str, type] = {}
_Class = TypeVar("_Class", bound=type)

# Builds a reader's value for the array at (offset, dtype as text, shape, stays_numpy), and widen_to if it has one.
MakeArray = Callable[..., Any]


class _Tag(IntEnum):
    """The msgpack extension types of a manifest."""

    ARRAY = 1
    TUPLE = 2
    DATACLASS = 3
    SCALAR = 4
    SLICE = 5
    ELLIPSIS = 6
    COMPLEX = 7
    BYTE_STRINGS = 8
    LONG_INTEGER = 9


_ARRAY = int(_Tag.ARRAY)  # nearly every tag is this one, and an enum is slow to look up


def portable(cls: _Class) -> _Class:
    """Let a dataclass travel in parcels."""
    _portable[cls.__name__] = cls
    return cls


def is_portable(name: str) -> bool:
    return name in _portable


@dataclasses.dataclass(frozen=True)
class Placed:
    """An array whose bytes are already in the parcel being written."""

    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    stays_numpy: bool = False  # in a batch: user code made it a NumPy array, so it becomes no tensor
    bits_of: str = ""  # the real dtype, where that is one which only tensors have
    widen_to: str = ""  # the dtype to which the client casts it, if that has offered to

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> Placed:
        """Return a run of its rows. `rows` must have a start and a stop within them."""
        row = self.shape[1:]
        offset = self.offset + rows.start * math.prod(row) * self.dtype.itemsize
        return Placed(offset, self.dtype, (rows.stop - rows.start, *row), self.stays_numpy, self.bits_of, self.widen_to)


@dataclasses.dataclass(frozen=True)
class ByteStrings(Sequence[Any]):
    """A list of `bytes` that lie end to end in a placed array. In the manifest, each would be copied several times."""

    content: Placed
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: Any) -> ByteStrings:
        """Return a run of them, given a slice with a start and a stop. A single one cannot be had."""
        start, sizes = int(self.sizes[: rows.start].sum()), self.sizes[rows]
        return ByteStrings(self.content[start : start + int(sizes.sum())], sizes)


class Manifest(NamedTuple):
    """Describes one tree of a parcel."""

    data: bytes | memoryview
    repeat: int = 0  # each array lies so many of its own lengths behind the place that `data` gives


class ParcelWriter:
    """Writes one parcel into `memory`, and moves to `enlarge(size)` if that proves too small."""

    def __init__(self, memory: np.ndarray, enlarge: Callable[[int], np.ndarray]) -> None:
        self.memory = memory
        self.end = ALIGNMENT
        self._enlarge = enlarge
        self._manifests = bytearray()

    def reserve(self, size: int) -> None:
        """Make room for `size` more bytes. Views taken earlier are stale afterwards."""
        if self.end + size > len(self.memory):
            written = self.memory[: self.end]
            self.memory = self._enlarge(self.end + size)
            self.memory[: len(written)] = written

    def place(self, dtype: np.dtype, shape: tuple[int, ...]) -> Placed:
        """Allocate room for an array in the parcel. The caller must fill it through `view`."""
        placed = Placed(self.end, dtype, shape)
        self.reserve(aligned(placed.nbytes))
        self.end += aligned(placed.nbytes)
        return placed

    def view(self, placed: Placed) -> np.ndarray:
        """Return a writable view of a placed array. It is stale once the parcel has moved to larger memory."""
        return np.ndarray(placed.shape, placed.dtype, self.memory, placed.offset)

    def add(self, tree: object, repeats: int = 0) -> None:
        """Copy in a tree's arrays that are not yet placed, and keep its manifest for `close`.

        It stands for `repeats` more trees, whose arrays must already lie behind its own.
        """
        loose: list[tuple[Placed, np.ndarray]] = []
        end = self.end

        def refer(array: np.ndarray) -> Placed:
            nonlocal end
            loose.append((Placed(end, array.dtype, array.shape), array))
            end += aligned(array.nbytes)
            return loose[-1][0]

        manifest = _pack(tree, refer) + _NIL * repeats
        self.reserve(end - self.end + len(self._manifests) + len(manifest))
        for placed, array in loose:
            self.view(placed)[...] = array
        self.end = end
        self._manifests += manifest

    def close(self) -> int:
        """Write the manifests and the header. Returns the parcel's size."""
        self.reserve(length := len(self._manifests))
        self.memory.data[self.end : self.end + length] = self._manifests
        _HEADER.pack_into(self.memory.data, 0, self.end, length)
        return self.end + length

    def finish(self, tree: object) -> int:
        """Write a parcel of this one tree, and return its size."""
        self.add(tree)
        return self.close()


def read_parcel(memory: np.ndarray) -> Any:
    """Decode the tree in `memory`. Its arrays are views of that memory."""
    return read_manifest(Manifest(_manifest_bytes(memory)), partial(array_at, memory))


def list_manifests(memory: np.ndarray, *, is_single: bool = False) -> list[Manifest]:
    """Return the manifest of each tree in `memory`, for `read_manifest`. Knowing that there is one saves parsing."""
    data, manifests = bytes(_manifest_bytes(memory)), list[Manifest]()
    if is_single:
        return [Manifest(data)]
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    while (start := unpacker.tell()) < len(data):
        unpacker.skip()
        own = data[start : unpacker.tell()]
        manifests.append(Manifest(manifests[-1].data, manifests[-1].repeat + 1) if own == _NIL else Manifest(own))
    return manifests


def parcel_size(memory: np.ndarray) -> int:
    return int(sum(_HEADER.unpack_from(memory.data)))


def arrays_end(memory: np.ndarray) -> int:
    """Return the offset at which a parcel's arrays end, which is a multiple of ALIGNMENT."""
    return int(_HEADER.unpack_from(memory.data)[0])


def array_at(
    memory: np.ndarray, offset: int, dtype: str, shape: tuple[int, ...], stays_numpy: bool = True
) -> np.ndarray:
    """Return a view of one of a parcel's arrays. This is the default `MakeArray`."""
    if (parsed := dtype_from_text(dtype)).hasobject:
        raise ValueError("a parcel cannot hold an array of objects")
    return np.ndarray(shape, parsed, memory, offset)


def parcel_bytes(tree: object) -> bytes:
    writer = ParcelWriter(np.zeros(0, np.uint8), lambda size: np.zeros(size, np.uint8))
    size = writer.finish(tree)
    return writer.memory[:size].tobytes()


def from_parcel_bytes(data: bytes) -> Any:
    return read_parcel(np.frombuffer(data, np.uint8))


def parcel_memfd(tree: object) -> int:
    """Write `tree` as a parcel into a new sealed memfd, and return its descriptor. The caller closes it."""
    created: list[int] = []

    def allocate(size: int) -> np.ndarray:
        created.append(create_memfd(size))
        return map_file(created[0], writable=True)

    ParcelWriter(np.zeros(0, np.uint8), allocate).finish(tree)
    return created[0]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _manifest_bytes(memory: np.ndarray) -> memoryview:
    manifest_at, length = _HEADER.unpack_from(memory.data)
    return memory.data[manifest_at : manifest_at + length]


def _pack(tree: object, refer: Callable[[np.ndarray], Placed]) -> bytes:
    def tagged(tag: _Tag, *content: object) -> msgpack.ExtType:
        return msgpack.ExtType(int(tag), _pack(list(content), refer))

    def encode(value: Any) -> object:
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return value.tolist()
            value = refer(value)
        if isinstance(value, Placed):
            fields = value.offset, value.bits_of or dtype_to_text(value.dtype), value.shape, value.stays_numpy
            return msgpack.ExtType(_ARRAY, msgpack.packb((*fields, value.widen_to) if value.widen_to else fields))
        if isinstance(value, ByteStrings):
            return tagged(_Tag.BYTE_STRINGS, dataclasses.replace(value.content, stays_numpy=True), value.sizes.tolist())
        if type(value) in _portable.values():
            return tagged(_Tag.DATACLASS, type(value).__name__, *_content_of(value))
        if isinstance(value, np.str_ | np.bytes_):
            return value.item()
        if isinstance(value, np.generic):
            return tagged(_Tag.SCALAR, dtype_to_text(value.dtype), value.tobytes())
        if isinstance(value, tuple):
            return tagged(_Tag.TUPLE, *value)
        if isinstance(value, slice):
            return tagged(_Tag.SLICE, value.start, value.stop, value.step)
        if isinstance(value, complex):
            return tagged(_Tag.COMPLEX, value.real, value.imag)
        if type(value) is int:  # of over 64 bits
            return tagged(_Tag.LONG_INTEGER, hex(value))
        if value is Ellipsis:
            return tagged(_Tag.ELLIPSIS)
        for plain in _PLAIN:
            if isinstance(value, plain):
                return plain(value)
        raise TypeError(f"this {type(value).__name__} cannot be passed between processes: {value!r:.80}")

    return msgpack.Packer(default=encode, strict_types=True, unicode_errors="surrogatepass").pack(tree)


def _content_of(record: Any) -> list[Any]:
    """List a portable record's values, less the last ones that were ADDED and have their defaults."""
    fields = list(dataclasses.fields(record))
    while fields and fields[-1].metadata == ADDED and getattr(record, fields[-1].name) is fields[-1].default:
        fields.pop()
    return [getattr(record, field.name) for field in fields]


@lru_cache(maxsize=1024)  # slots are laid out alike from one batch to the next
def _unpack_array(packed: bytes) -> tuple[int, int, tuple[Any, ...]]:
    """Return an array's offset, its size, and the other arguments of a `MakeArray`."""
    offset, dtype, shape, *rest = msgpack.unpackb(packed, use_list=False)
    return offset, math.prod(shape) * dtype_from_text(TENSOR_ONLY.get(dtype, dtype)).itemsize, (dtype, shape, *rest)


def read_manifest(manifest: Manifest, make_array: MakeArray) -> Any:
    """Decode one tree, with what `make_array` builds for each of its arrays."""
    data, repeat = manifest

    def decode(tag: int, packed: bytes) -> object:
        if tag == _ARRAY:
            offset, nbytes, rest = _unpack_array(packed)
            return make_array(offset + repeat * nbytes, *rest)
        content = read_manifest(Manifest(packed, repeat), make_array)
        match tag:
            case _Tag.TUPLE:
                return tuple(content)
            case _Tag.DATACLASS:
                return _portable[content[0]](*content[1:])
            case _Tag.SCALAR:
                return np.frombuffer(content[1], dtype_from_text(content[0]))[0]
            case _Tag.SLICE:
                return slice(*content)
            case _Tag.COMPLEX:
                return complex(*content)
            case _Tag.ELLIPSIS:
                return Ellipsis
            case _Tag.LONG_INTEGER:
                return int(content[0], 16)
            case _Tag.BYTE_STRINGS:
                bounds = pairwise(accumulate(content[1], initial=0))
                return [content[0].data[start:stop].tobytes() for start, stop in bounds]
        raise ValueError(f"a parcel holds the unknown tag {tag}")

    return msgpack.unpackb(data, ext_hook=decode, strict_map_key=False, unicode_errors="surrogatepass")
