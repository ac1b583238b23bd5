"""Turn a chunk's stored bytes into its array, by the codecs that the metadata lists."""

import asyncio
import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.formats.zarr.compression import Decompress, decompress_all, decompressor, numcodecs
from loaderd.system.extras import require
from loaderd.system.shortage import naming_shortages

zarr = require("zarr", extra="zarr")
_Buffer = require("zarr.buffer", extra="zarr").cpu.Buffer

Codec = dict[str, Any]  # as metadata states it
Decode = Callable[[bytes], np.ndarray]
_Shape = tuple[int, ...]
_VARIABLE_LENGTH = "vlen-utf8", "vlen-bytes"


def codec_name(name: str) -> str:
    """Return the name by which numcodecs knows a codec of either version."""
    return name.removeprefix("numcodecs.")


class ChunkDecoder(NamedTuple):
    """An array's codecs. Decoding may raise anything for bad bytes."""

    steps: Sequence[Decompress]  # in the order of writing
    size: int | None  # of the bytes that the first step was given, if that is known
    finish: Decode  # makes the array of those
    plain: Layout | None = None  # set if those bytes are simply the array, in C order

    def decode(self, data: bytes) -> np.ndarray:
        for step in self.steps[:0:-1]:
            data = bytes(step(data, None))
        return self.finish(self.steps[0](data, self.size) if self.steps else data)

    def decode_all(self, chunks: Sequence[bytes]) -> np.ndarray:
        """Decode some chunks, and join them along their first axis."""
        if not (self.plain and self.size and len(self.steps) == 1):
            return np.concatenate(list(map(self.decode, chunks)))
        joined = decompress_all(self.steps[0], chunks, self.size)
        return np.frombuffer(joined, self.plain.dtype).reshape(-1, *self.plain.shape[1:])


def v2_decoder(document: dict[str, Any], shape: _Shape, dtype: np.dtype) -> ChunkDecoder:
    """Chain an array's compressor and filters. In version 2, all of them are numcodecs'."""
    codecs = [codec for codec in (*(document["filters"] or ()), document["compressor"]) if codec]
    steps, axes = [_v2_step(codec, math.prod(shape)) for codec in codecs], range(len(shape))
    return _decoder(steps, shape, dtype, axes[::-1] if document["order"] == "F" else axes)


def v3_decoder(document: dict[str, Any], codecs: Sequence[Codec], shape: _Shape, dtype: np.dtype) -> ChunkDecoder:
    """Chain the codecs of a chunk of the array that `document` describes. Unknown ones are left to zarr-python."""
    inner, steps = list(codecs), list[Decompress]()
    while step := decompressor(codec_name(inner[-1]["name"]), inner[-1].get("configuration", {})):
        steps.insert(0, step)
        inner.pop()
    *filters, serializer = inner
    if any(codec["name"] != "transpose" for codec in filters) or serializer["name"] not in ("bytes", *_VARIABLE_LENGTH):
        return ChunkDecoder(steps, None, _zarr_python_decoder(document, inner, shape))
    axes = list(range(len(shape)))
    for transpose in filters:
        axes = [axes[axis] for axis in transpose["configuration"]["order"]]
    if serializer["name"] != "bytes":
        steps.insert(0, _v2_step({"id": serializer["name"]}, math.prod(shape)))
    elif not dtype.names and (endian := serializer.get("configuration", {}).get("endian")):
        dtype = dtype.newbyteorder(endian)
    return _decoder(steps, shape, dtype, axes)


def _decoder(steps: Sequence[Decompress], shape: _Shape, dtype: np.dtype, axes: Sequence[int]) -> ChunkDecoder:
    """Make the decoder of chunks whose axes are stored in this order."""
    stored = partial(_as_array, tuple(shape[axis] for axis in axes), dtype)
    size, back = None if dtype.hasobject else math.prod(shape) * dtype.itemsize, np.argsort(axes).tolist()
    if back == sorted(back):
        return ChunkDecoder(steps, size, stored, Layout(dtype, shape))
    return ChunkDecoder(steps, size, lambda data: stored(data).transpose(back))


def _v2_step(codec: Codec, count: int) -> Decompress:
    if step := decompressor(codec["id"], codec):
        return step
    decode = numcodecs.get_codec(codec).decode

    def undo(data: bytes, size: int | None) -> Any:
        if codec["id"] in _VARIABLE_LENGTH and (claimed := int.from_bytes(data[:4], "little")) != count:
            raise ValueError(f"it holds {claimed:,} items instead of {count:,}")
        result = numcodecs.compat.ensure_ndarray(decode(data)).ravel("A")
        return result if result.dtype.hasobject else result.view(np.uint8)

    return undo


def _as_array(shape: _Shape, dtype: np.dtype, data: Any) -> np.ndarray:
    if isinstance(data, np.ndarray) and data.dtype.hasobject:
        return data.astype(dtype).reshape(shape)
    if dtype.hasobject:  # NumPy would take the bytes for pointers
        raise ValueError("it has no codec for items of variable length")
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"it holds {len(data):,} bytes instead of {size:,}")
    return np.ndarray(shape, dtype, data)


def _zarr_python_decoder(document: dict[str, Any], codecs: Sequence[Codec], shape: _Shape) -> Decode:
    """Present each chunk to zarr-python as an array of its own, in memory."""
    grid = {"name": "regular", "configuration": {"chunk_shape": shape}}
    alone = document | {"shape": shape, "chunk_grid": grid, "codecs": codecs}
    with warnings.catch_warnings(action="ignore"):
        metadata = zarr.AsyncArray.from_dict(zarr.storage.StorePath(zarr.storage.MemoryStore()), alone).metadata
    name = metadata.encode_chunk_key((0,) * len(shape))

    def decode(data: bytes) -> np.ndarray:
        store = zarr.storage.MemoryStore({name: _Buffer.from_bytes(bytes(data))})
        array = zarr.AsyncArray(metadata, zarr.storage.StorePath(store))
        # Its own event loop would stay, in a process that may fork. And this thread may be running one, as in Jupyter.
        with naming_shortages("zarr-python cannot decode a chunk"), ThreadPoolExecutor(1) as thread:
            return np.asarray(thread.submit(lambda: asyncio.run(array.getitem(...))).result())

    return decode
