"""One field of some samples, as `ld.export` writes it. docs/export.md describes the format.

Samples of one shape are the rows of a .npy file. Others lie end to end in a flat one, and row i of the index beside it
holds where sample i starts, then its shape.
"""

import json
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from loaderd.arrays.casting import Verbatim
from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Layout, Region
from loaderd.formats.containers.blobs import Blob
from loaderd.formats.npy import read_header, warn_of_surplus
from loaderd.formats.source import Source, Stored
from loaderd.protocol.declaration import Key
from loaderd.protocol.dtypes import TENSOR_ONLY, dtype_from_text
from loaderd.storage.file import File
from loaderd.storage.registry import open_file

INDEX_DTYPE = np.dtype("<i8")
# The types of field whose samples are stored as bytes.
DECODERS: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "text": lambda data: data.decode(errors="surrogatepass"),
    "json": json.loads,
}


def index_path(shard: str) -> str:
    return shard.removesuffix(".npy") + ".index.npy"


def stored_dtype(type: str) -> np.dtype:
    """Return the .npy header's dtype for a field of this type. A .npy file cannot name bfloat16, so that is opaque."""
    if type in TENSOR_ONLY:
        return np.dtype((np.void, np.dtype(TENSOR_ONLY[type]).itemsize))
    return np.dtype(np.uint8 if type in DECODERS else type)


class ShardSource(Source):
    """One shard of an export. Its options are the field's `type` and `shape`, as the manifest gives them.

    The option `verbatim` keeps the numbers in JSON values Python's own. Without it, they arrive as NumPy scalars.
    """

    def open(self) -> None:
        self._type, self._shape = self.options["type"], tuple(self.options["shape"])
        self._layout, self._offset = _checked_header(self.file, stored_dtype(self._type))
        warn_of_surplus(Blob.of_file(self), self._offset + self._layout.nbytes)
        self._dtype = np.dtype(np.uint8) if self._type in DECODERS else dtype_from_text(self._type)
        self._is_flat = bool(self._shape) and len(self._layout.shape) == 1
        if not self._is_flat:
            self._check_shape(self._layout.shape[1:])

    def children(self, group: Key) -> Iterable[str]:
        return () if group else map(str, range(self._count))

    def locate(self, key: Key) -> Stored:
        if key:
            start, shape = self._place(int(key[0]))
            return self.plain(Layout(self._dtype, shape), self._offset + start * self._dtype.itemsize)
        if self._type in DECODERS:
            return Stored(Layout(np.dtype(object), (self._count,)))
        if None in self._shape:  # as a list, each of whose items the index then locates
            return Stored(Layout(None, (self._count,)))
        return self.plain(Layout(self._dtype, self._layout.shape), self._offset)

    def read(self, key: Key, region: Region) -> np.ndarray:
        rows = range(self._count)[region[0]]
        values = np.empty(len(rows), object)
        for at, row in enumerate(rows):
            start, shape = self._place(row)
            data = Extent(self._offset + start, self._dtype, shape, (1,)).read(self.file)
            value = DECODERS[self._type](data.tobytes())
            values[at] = Verbatim(value) if self.options.get("verbatim") else value
        return values

    def is_packed(self, key: Key) -> bool:
        return False

    def close(self) -> None:
        if "_index" in vars(self):
            self._index[0].close()
        super().close()

    @property
    def _count(self) -> int:
        return (self._index[1] if self._is_flat else self._layout).shape[0]

    @cached_property
    def _index(self) -> tuple[File, Layout, int]:
        file = open_file(index_path(self.path))
        try:
            return file, *_checked_header(file, INDEX_DTYPE)
        except BaseException:
            file.close()
            raise

    def _place(self, row: int) -> tuple[int, tuple[int, ...]]:
        """The number of a sample's first element, and its shape."""
        if not self._is_flat:
            return row * math.prod(self._layout.shape[1:]), self._layout.shape[1:]
        file, layout, offset = self._index
        row_bytes = layout.shape[1] * INDEX_DTYPE.itemsize
        start, *shape = np.frombuffer(file.read(offset + row * row_bytes, row_bytes), INDEX_DTYPE).tolist()
        self._check_shape(tuple(shape))
        if min(start, *shape) < 0 or start + math.prod(shape) > self._layout.shape[0]:
            raise ValueError(f"its index places sample {row} outside of it")
        return start, tuple(shape)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        fits = (expected in (None, length) for expected, length in zip(self._shape, shape, strict=True))
        if len(shape) != len(self._shape) or not all(fits):
            raise ValueError(f"it holds a sample of shape {shape}, but the manifest says {self._shape}")


def _checked_header(file: File, dtype: np.dtype) -> tuple[Layout, int]:
    layout, offset = read_header(lambda size: file.read(0, size))
    if layout.dtype is None or layout.dtype != dtype or layout.strides or not layout.shape:
        raise ValueError(f"it holds {layout.dtype} {layout.shape}, not rows of {dtype} in C order")
    if file.stat.size < offset + layout.nbytes:
        raise ValueError("it or its index is truncated")
    return layout, offset
