"""Make the function that turns one chunk's stored bytes into its array. It may raise anything for bad bytes."""

import asyncio
import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from loaderd.formats.zarr.compression import Decompress, decompressor, numcodecs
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


def v2_decoder(document: dict[str, Any], shape: _Shape, dtype: np.dtype) -> Decode:
    """Chain an array's compressor and filters. In version 2, all of them are numcodecs'."""
    codecs = [codec for codec in (*(document["filters"] or ()), document["compressor"]) if codec]
    steps = [_v2_step(codec, math.prod(shape)) for codec in codecs]
    size = None if dtype.hasobject else math.prod(shape) * dtype.itemsize
    return _chained(steps, size, partial(_as_array, shape, dtype, document["order"]))


def v3_decoder(document: dict[str, Any], codecs: Sequence[Codec], shape: _Shape, dtype: np.dtype) -> Decode:
    """Chain the codecs of a chunk of the array that `document` describes. Unknown ones are left to zarr-python."""
    inner, steps = list(codecs), list[Decompress]()
    while step := decompressor(codec_name(inner[-1]["name"]), inner[-1].get("configuration", {})):
        steps.insert(0, step)
        inner.pop()
    *filters, serializer = inner
    if any(codec["name"] != "transpose" for codec in filters) or serializer["name"] not in ("bytes", *_VARIABLE_LENGTH):
        return _chained(steps, None, _zarr_python_decoder(document, inner, shape))
    axes = list(range(len(shape)))
    for transpose in filters:
        axes = [axes[axis] for axis in transpose["configuration"]["order"]]
    if serializer["name"] != "bytes":
        steps.insert(0, _v2_step({"id": serializer["name"]}, math.prod(shape)))
    elif not dtype.names and serializer.get("configuration", {}).get("endian"):
        dtype = dtype.newbyteorder(serializer["configuration"]["endian"])
    stored = partial(_as_array, tuple(shape[axis] for axis in axes), dtype, "C")
    size, back = None if dtype.hasobject else math.prod(shape) * dtype.itemsize, np.argsort(axes).tolist()
    return _chained(steps, size, (lambda data: stored(data).transpose(back)) if filters else stored)


def _chained(steps: Sequence[Decompress], size: int | None, finish: Decode) -> Decode:
    """Undo `steps`, which are in the order of writing, and then `finish`. The first step was given `size` bytes."""
    if not steps:
        return finish
    first, *others = steps

    def decode(data: bytes) -> np.ndarray:
        for step in reversed(others):
            data = bytes(step(data, None))
        return finish(first(data, size))

    return decode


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


def _as_array(shape: _Shape, dtype: np.dtype, order: Any, data: Any) -> np.ndarray:
    if isinstance(data, np.ndarray) and data.dtype.hasobject:
        return data.astype(dtype).reshape(shape, order=order)
    if dtype.hasobject:  # NumPy would take the bytes for pointers
        raise ValueError("it has no codec for items of variable length")
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"it holds {len(data):,} bytes instead of {size:,}")
    return np.ndarray(shape, dtype, data, order=order)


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
