"""Read and interpret the metadata of a store's arrays and groups. Consolidated copies may be stale, and are ignored."""

import base64
import json
import math
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from loaderd.arrays.cf_packing import ATTRIBUTES
from loaderd.formats.diagnosis import impostor
from loaderd.formats.unpacking import with_parsed_fills
from loaderd.formats.zarr.codecs import ChunkDecoder, codec_name, v2_decoder, v3_decoder, zarr
from loaderd.formats.zarr.shards import Sharding
from loaderd.storage.file import Stat
from loaderd.storage.registry import open_file, store_for

METADATA_LIMIT = 256 * 2**20
SIZE_LIMIT = 2**62  # of an array's bytes, which the index counts in int64
_OBJECT_CODECS = {"pickle", "json2", "msgpack2", "vlen-array"}


class Node(NamedTuple):
    """The metadata files of an array or a group."""

    texts: tuple[bytes, ...]  # zarr.json, .zgroup, or .zarray and perhaps .zattrs
    stats: dict[str, Stat]  # by path
    is_array: bool

    @property
    def checksum(self) -> int:
        """Condense what the files hold, and when they were written."""
        return zlib.crc32(repr([stat.mtime_ns for stat in self.stats.values()]).encode() + b"".join(self.texts))


class Metadata(NamedTuple):
    """All that it takes to read one array."""

    shape: tuple[int, ...]
    dtype: np.dtype  # text and bytes of variable length are objects
    fill: np.ndarray
    chunk_shape: tuple[int, ...]  # what is decoded at a time
    file_shape: tuple[int, ...]  # what one file holds: a shard, or else a chunk
    sharding: Sharding | None
    decoder: ChunkDecoder
    key_prefix: tuple[str, ...]  # what a file's name has before its numbers
    separator: str
    packing: dict[str, Any]  # the CF attributes, as xarray understands them


def dimensions_and_coordinates(node: Node) -> tuple[list[str], list[str]]:
    """Return the names of an array's axes, and of the other arrays that xarray takes for its coordinates."""
    document, *others = map(_document, node.texts)
    attributes = others[0] if others else document.get("attributes") or {}
    names = document.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS") or []
    return [str(name or "") for name in names], str(attributes.get("coordinates", "")).split()


def read_node(folder: str) -> Node | None:
    """Read a folder's metadata. Returns None if it has none, and raises ValueError if it is no JSON object."""
    store = store_for(f"{folder}/zarr.json")
    for name in "zarr.json", ".zarray", ".zgroup":
        if store.stat(path := f"{folder}/{name}"):
            has_attributes = name == ".zarray" and store.stat(f"{folder}/.zattrs")
            paths = [path, f"{folder}/.zattrs"] if has_attributes else [path]
            texts, stats = zip(*map(_read_file, paths), strict=True)
            is_array = _is_array(texts[0]) if name == "zarr.json" else name == ".zarray"
            return Node(texts, dict(zip(paths, stats, strict=True)), is_array)
    return None


@lru_cache(maxsize=256)  # a store is opened again and again if a field has many, and their arrays are often alike
def parse_array(texts: tuple[bytes, ...]) -> Metadata:
    """Interpret an array's metadata as zarr-python does. Whatever that raises for bad metadata passes through."""
    document, *others = map(_document, texts)
    _refuse_objects([document.get(name) for name in ("codecs", "filters", "compressor")])
    with warnings.catch_warnings(action="ignore"):  # of what other implementations may not support
        array = zarr.AsyncArray.from_dict(zarr.storage.StorePath(zarr.storage.MemoryStore()), document)
        checked = array.metadata.to_dict()
    dtype = np.dtype(object) if array.dtype.kind in "OT" else array.dtype
    file_shape = chunk_shape = array.shards or array.chunks
    if math.prod(max(1, length) for length in array.shape) * dtype.itemsize >= SIZE_LIMIT:
        raise ValueError(f"its shape {array.shape} is too large")
    if 0 in (*file_shape, *array.chunks) and 0 not in array.shape:
        raise ValueError("its chunks are empty")
    fill, given = np.zeros((), dtype), array.metadata.fill_value
    fill[()] = array.metadata.dtype.default_scalar() if given is None else given
    prefix: tuple[str, ...]
    if checked["zarr_format"] == 2:
        sharding, decoder = None, v2_decoder(checked, chunk_shape, dtype)
        prefix, separator = (), checked["dimension_separator"]
        packing = _v2_packing(others[0] if others else {}, given)
    else:
        codecs = checked["codecs"]
        if sharding := Sharding.of(codecs[0], file_shape) if len(codecs) == 1 else None:
            codecs, chunk_shape = codecs[0]["configuration"]["codecs"], sharding.chunk_shape
        decoder = v3_decoder(document, codecs, chunk_shape, fill)
        prefix, separator = _key_encoding(checked["chunk_key_encoding"])
        packing = _v3_packing(checked["attributes"], dtype)
    return Metadata(array.shape, dtype, fill, chunk_shape, file_shape, sharding, decoder, prefix, separator, packing)


def _read_file(path: str) -> tuple[bytes, Stat]:
    with open_file(path) as file:
        if file.stat.size > METADATA_LIMIT:
            raise ValueError(f"{path} is too large to be metadata")
        return file.read(0, file.stat.size), file.stat


def _document(text: bytes) -> dict[str, Any]:
    if not text:
        raise ValueError("its metadata file is empty")
    if found := impostor(text):
        raise ValueError(f"its metadata cannot be read: {found.cause}")
    try:
        document = json.loads(text)
    except ValueError as error:
        raise ValueError(f"its metadata is no JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError("its metadata is no JSON object")
    return document


@lru_cache(maxsize=16)  # with consolidated metadata, a group's can be long
def _is_array(text: bytes) -> bool:
    if (kind := _document(text).get("node_type")) not in ("array", "group"):
        raise ValueError(f"its node_type is {kind!r}")
    return bool(kind == "array")


def _refuse_objects(codecs: Any) -> None:
    """Raise for a codec that makes Python objects, wherever it is nested. Unpickling would run code from the file."""
    if refused := _OBJECT_CODECS.intersection(map(codec_name, _texts_in(codecs))):
        raise ValueError(f"it holds Python objects, with the codec '{min(refused)}', which loaderd never runs")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _key_encoding(encoding: dict[str, Any]) -> tuple[tuple[str, ...], str]:
    if encoding["name"] not in ("default", "v2"):
        raise ValueError(f"its chunk key encoding '{encoding['name']}' is unknown")
    return ("c",) if encoding["name"] == "default" else (), encoding["configuration"]["separator"]


def _v2_packing(attributes: dict[str, Any], fill_value: Any) -> dict[str, Any]:
    """Collect an array's CF attributes in version 2.

    xarray keeps `_FillValue` as the array's fill value. To other writers that marks nothing.
    """
    stated = {name: attributes[name] for name in ATTRIBUTES if name in attributes}
    if "_ARRAY_DIMENSIONS" in attributes and fill_value is not None:
        stated["_FillValue"] = fill_value
    return with_parsed_fills(stated)


def _v3_packing(attributes: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """Collect an array's CF attributes in version 3, where xarray writes a float `_FillValue` in Base64."""
    stated = {name: attributes[name] for name in ATTRIBUTES if name in attributes}
    if dtype.kind == "f" and isinstance(text := stated.get("_FillValue"), str) and text.endswith("="):
        with suppress(ValueError, struct.error):
            [stated["_FillValue"]] = struct.unpack("<d", base64.b64decode(text, validate=True))
    return with_parsed_fills(stated)
