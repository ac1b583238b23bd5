"""Find chunks in a shard: a file that holds many of them, and an index of their offsets and sizes."""

from __future__ import annotations

import math
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import starmap
from operator import mul
from typing import Any

import numpy as np

from loaderd.arrays.layout import Region, all_of
from loaderd.formats.chunks import ENTRY_BYTES, cut_into_pieces
from loaderd.formats.zarr.compression import CRC_BYTES, without_crc32c
from loaderd.storage.file import File, MemoryFile, Stat

INDEXES_BYTES = 64 * 2**20  # are kept in the whole process: enough for four million chunks
_UNWRITTEN = 2**64 - 1

Range = tuple[int, int]  # an offset and a size


@dataclass(frozen=True)
class Sharding:
    """How an array's shards keep their index."""

    chunk_shape: tuple[int, ...]
    counts: tuple[int, ...]  # of a shard's chunks, along each axis
    is_index_first: bool
    index_dtype: np.dtype
    checksums: int  # that follow the index

    @staticmethod
    def of(codec: Mapping[str, Any], shard_shape: tuple[int, ...]) -> Sharding | None:
        """Read a codec's metadata. Returns None unless it makes shards whose index can be read here."""
        if codec["name"] != "sharding_indexed" or 0 in shard_shape:
            return None
        options = codec["configuration"]
        first, *checksums = options["index_codecs"]
        if first["name"] != "bytes" or any(checksum["name"] != "crc32c" for checksum in checksums):
            return None
        chunk_shape = tuple(options["chunk_shape"])
        counts, rests = zip(*starmap(divmod, zip(shard_shape, chunk_shape, strict=True)), strict=True)
        if any(rests):
            raise ValueError(f"its shards of {shard_shape} are no whole number of chunks of {chunk_shape}")
        dtype = np.dtype("u8").newbyteorder(first.get("configuration", {}).get("endian", "little"))
        return Sharding(chunk_shape, counts, options["index_location"] == "start", dtype, len(checksums))

    @property
    def index_bytes(self) -> int:
        return math.prod(self.counts) * 2 * self.index_dtype.itemsize + self.checksums * CRC_BYTES

    def chunks_in(self, content: bytes) -> Iterator[tuple[Region, bytes]]:
        """Yield the place and the bytes of each chunk that is written in a shard which has been read whole."""
        index = self._read_index(MemoryFile("", Stat(len(content), 0, 0, 0), content))
        _, pieces = cut_into_pieces(all_of(tuple(map(mul, self.counts, self.chunk_shape))), self.chunk_shape)
        for piece, (offset, size) in zip(pieces, index.tolist(), strict=True):
            if offset != _UNWRITTEN:
                yield piece.place, content[offset : offset + size]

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
        stored = shard.read(0 if self.is_index_first else data_bytes, self.index_bytes)
        try:
            for _ in range(self.checksums):
                stored = without_crc32c(stored)
            index = np.frombuffer(stored, self.index_dtype).reshape(math.prod(self.counts), 2)
        except ValueError as error:
            raise ValueError(f"it is truncated, or its index is damaged: {error}") from None
        first = self.index_bytes if self.is_index_first else 0
        offsets, sizes = index[(index != _UNWRITTEN).any(axis=-1)].astype(float).T
        if ((offsets < first) | (sizes == 0) | (offsets + sizes > first + data_bytes)).any():
            raise ValueError("it is truncated, or its index is damaged: that points outside its data")
        return index


class _Indexes:
    """The indexes that were used last. They outlive their source, since a field may have more stores than stay open."""

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)  # a thread of the parent may hold the lock

    def _start_afresh(self) -> None:
        self._indexes: OrderedDict[tuple[Sharding, str, Stat], np.ndarray] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, name: tuple[Sharding, str, Stat]) -> np.ndarray | None:
        with self._lock:
            if (index := self._indexes.get(name)) is not None:
                self._indexes.move_to_end(name)
        return index

    def add(self, name: tuple[Sharding, str, Stat], index: np.ndarray) -> None:
        with self._lock:
            if self._indexes.setdefault(name, index) is index:
                self._bytes += index.nbytes + ENTRY_BYTES
            while self._bytes > INDEXES_BYTES and len(self._indexes) > 1:
                self._bytes -= self._indexes.popitem(last=False)[1].nbytes + ENTRY_BYTES


_indexes = _Indexes()
