"""Find chunks in a shard: a file that holds many of them, and an index of their offsets and sizes."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import floordiv

import numpy as np

from loaderd.formats.chunks import ENTRY_BYTES
from loaderd.formats.zarr.codecs import Codec, Decode, v3_decoder
from loaderd.formats.zarr.compression import CRC_BYTES
from loaderd.storage.file import File, Stat

INDEXES_BYTES = 64 * 2**20  # are kept in the whole process: enough for four million chunks
_UNWRITTEN = 2**64 - 1
_ENTRY = np.dtype("u8")

Range = tuple[int, int]  # an offset and a size


@dataclass(frozen=True, eq=False)
class Sharding:
    """How an array's shards keep their index."""

    counts: tuple[int, ...]  # of a shard's chunks, along each axis
    index_bytes: int
    is_index_first: bool
    decode_index: Decode

    @staticmethod
    def of(codecs: Sequence[Codec], shard_shape: tuple[int, ...]) -> Sharding | None:
        """Read an array's codecs. Returns None unless its files are shards from which a chunk can be read alone."""
        if [codec["name"] for codec in codecs] != ["sharding_indexed"] or 0 in shard_shape:
            return None
        options = codecs[0]["configuration"]
        first, *checksums = (codec["name"] for codec in options["index_codecs"])
        if first != "bytes" or set(checksums) - {"crc32c"}:
            return None
        counts = tuple(map(floordiv, shard_shape, options["chunk_shape"]))
        size = math.prod(counts) * 2 * _ENTRY.itemsize + len(checksums) * CRC_BYTES
        decode = v3_decoder({}, options["index_codecs"], (*counts, 2), _ENTRY).decode
        return Sharding(counts, size, options["index_location"] == "start", decode)

    def ranges(self, shard: File, slots: Iterable[int]) -> list[Range | None]:
        """Return the offset and size of these chunks, counted in C order, or None for those that are unwritten."""
        item = self._index(shard).item
        return [None if (offset := item(slot, 0)) == _UNWRITTEN else (offset, item(slot, 1)) for slot in slots]

    def _index(self, shard: File) -> np.ndarray:
        if (index := _indexes.get(name := (self, shard.path, shard.stat))) is None:
            index = self._read_index(shard)
            if shard.stat.is_settled and shard.current_stat() == shard.stat:
                _indexes.add(name, index)
        return index

    def _read_index(self, shard: File) -> np.ndarray:
        if (data_bytes := shard.stat.size - self.index_bytes) < 0:
            raise ValueError(f"it is truncated: it has {shard.stat.size:,} bytes, fewer than its index takes")
        try:
            index = self.decode_index(shard.read(0 if self.is_index_first else data_bytes, self.index_bytes))
        except ValueError as error:
            raise ValueError(f"it is truncated, or its index is damaged: {error}") from None
        first = self.index_bytes if self.is_index_first else 0
        offsets, sizes = index[(index != _UNWRITTEN).any(axis=-1)].astype(float).T
        if ((offsets < first) | (sizes == 0) | (offsets + sizes > first + data_bytes)).any():
            raise ValueError("it is truncated, or its index is damaged: that points outside its data")
        return index.reshape(-1, 2)


class _Indexes:
    """The indexes that were used last. They outlive their source, since a field may have more stores than stay open."""

    def __init__(self) -> None:
        self._indexes: OrderedDict[tuple[Sharding, str, Stat], np.ndarray] = OrderedDict()
        self._bytes = 0

    def get(self, name: tuple[Sharding, str, Stat]) -> np.ndarray | None:
        if (index := self._indexes.pop(name, None)) is not None:
            self._indexes[name] = index
        return index

    def add(self, name: tuple[Sharding, str, Stat], index: np.ndarray) -> None:
        self._indexes[name] = index
        self._bytes += index.nbytes + ENTRY_BYTES
        while self._bytes > INDEXES_BYTES and len(self._indexes) > 1:
            self._bytes -= self._indexes.popitem(last=False)[1].nbytes + ENTRY_BYTES


_indexes = _Indexes()
