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
from loaderd.formats.zarr.shards import Sharding
from loaderd.system.extras import require
from loaderd.system.shortage import naming_shortages

zarr = require("zarr", extra="zarr")
_Buffer = require("zarr.buffer", extra="zarr").cpu.Buffer

Codec = dict[str, Any]  # as metadata states it
Decode = Callable[[bytes], np.ndarray]
_Shape = tuple[int, ...]
_VARIABLE_LENGTH = "vlen-utf8", "vlen-bytes"
_BYTE_FILTERS = "shuffle", "crc32", "adler32", "fletcher32", "jenkins_lookup3"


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
    steps, direction = [_v2_step(codec, math.prod(shape)) for codec in codecs], -1 if document["order"] == "F" else 1
    return _transposed(_plain(steps, shape[::direction], dtype), range(len(shape))[::direction])


def v3_decoder(document: dict[str, Any], codecs: Sequence[Codec], shape: _Shape, fill: np.ndarray) -> ChunkDecoder:
    """Chain the codecs of a chunk of the array that `document` describes. Unknown ones are left to zarr-python."""
    inner, steps, dtype = list(codecs), list[Decompress](), fill.dtype
    while step := _v3_step(inner[-1]):
        steps.insert(0, step)
        inner.pop()
    *filters, serializer = inner
    if all(codec["name"] == "transpose" for codec in filters):
        axes, options = list(range(len(shape))), serializer.get("configuration", {})
        for transpose in filters:
            axes = [axes[axis] for axis in transpose["configuration"]["order"]]
        stored_shape = tuple(shape[axis] for axis in axes)
        if serializer["name"] == "bytes":
            stored_dtype = dtype if dtype.names else dtype.newbyteorder(options.get("endian") or "=")
            return _transposed(_plain(steps, stored_shape, stored_dtype), axes)
        if serializer["name"] in _VARIABLE_LENGTH:
            items = _v2_step({"id": serializer["name"]}, math.prod(shape))
            return _transposed(_plain([items, *steps], stored_shape, dtype), axes)
        if sharding := Sharding.of(serializer, stored_shape):
            chunks = v3_decoder(document, options["codecs"], sharding.chunk_shape, fill)
            return _transposed(
                ChunkDecoder(steps, None, partial(_whole_shard, sharding, chunks, stored_shape, fill)), axes
            )
    return ChunkDecoder(steps, None, _zarr_python_decoder(document, inner, shape))


def _plain(steps: Sequence[Decompress], shape: _Shape, dtype: np.dtype) -> ChunkDecoder:
    size = None if dtype.hasobject else math.prod(shape) * dtype.itemsize
    return ChunkDecoder(steps, size, partial(_as_array, shape, dtype), Layout(dtype, shape))


def _transposed(stored: ChunkDecoder, axes: Sequence[int]) -> ChunkDecoder:
    """Adapt a decoder to chunks whose axes are stored in this order."""
    if (back := np.argsort(axes).tolist()) == sorted(back):
        return stored
    return stored._replace(finish=lambda data: stored.finish(data).transpose(back), plain=None)


def _whole_shard(sharding: Sharding, chunks: ChunkDecoder, shape: _Shape, fill: np.ndarray, data: bytes) -> np.ndarray:
    out = np.full(shape, fill)
    for place, chunk in sharding.chunks_in(bytes(data)):
        out[place] = chunks.decode(chunk)
    return out


def _v3_step(codec: Codec) -> Decompress | None:
    """Return the function for a codec that turns bytes into bytes, if it is known."""
    name, options = codec_name(codec["name"]), codec.get("configuration", {})
    return _v2_step(options | {"id": name}, 0) if name in _BYTE_FILTERS else decompressor(name, options)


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
