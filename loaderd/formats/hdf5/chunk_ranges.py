"""Where a dataset's chunks lie in its file. This serves prefetching alone, so a wrong answer costs only time.

HDF5 tells one chunk's place no faster than all of them, so they are listed once, and the list outlives the open file.
"""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from operator import floordiv

import h5py
import numpy as np

from loaderd.arrays.layout import Region, c_strides
from loaderd.formats.chunks import ENTRY_BYTES, cut_into_pieces
from loaderd.protocol.declaration import Key
from loaderd.storage.file import File

TABLES_BYTES = 32 * 2**20  # for the whole process
IDLE_S = 60  # a table that was used within this time stays: listing chunks again for each sample would be ruinous


class _Tables:
    """A cache of each dataset's (offset, size) pairs, on its grid of chunks. An unwritten chunk's size is 0."""

    def __init__(self) -> None:
        self._tables: OrderedDict[Hashable, tuple[np.ndarray, float]] = OrderedDict()
        self._bytes = 0

    def get(self, name: Hashable, dataset: h5py.Dataset) -> np.ndarray | None:
        if name in self._tables:
            table, _ = self._tables.pop(name)
        else:
            shape = (*(-(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True)), 2)
            if not self._make_room(8 * math.prod(shape) + ENTRY_BYTES):
                return None
            table = _list_chunks(dataset, shape)
            self._bytes += table.nbytes + ENTRY_BYTES
        self._tables[name] = table, time.monotonic()
        return table

    def _make_room(self, size: int) -> bool:
        while self._bytes + size > TABLES_BYTES:
            if not self._tables or time.monotonic() - next(iter(self._tables.values()))[1] < IDLE_S:
                return False
            self._bytes -= self._tables.popitem(last=False)[1][0].nbytes + ENTRY_BYTES
        return True


_tables = _Tables()


def chunk_ranges(
    file: File, key: Key, dataset: h5py.Dataset, region: Region, *, is_filtered: bool
) -> Iterator[tuple[int, int]]:
    """The offset and size of each written chunk in `region`; without filters, of the span that is wanted from it."""
    chunk_shape = dataset.chunks
    if (table := _tables.get((file.path, file.stat, key, dataset.shape, chunk_shape), dataset)) is None:
        return
    for corner, inside, _ in cut_into_pieces(region, chunk_shape)[1]:
        offset, size = table[tuple(map(floordiv, corner, chunk_shape))].tolist()
        if size and is_filtered:
            yield offset, size
        elif size:
            strides = c_strides(chunk_shape, size // math.prod(chunk_shape))
            first = sum(part.start * stride for part, stride in zip(inside, strides, strict=True))
            last = sum((part.stop - 1) * stride for part, stride in zip(inside, strides, strict=True))
            yield offset + first, last - first + strides[-1]


def _list_chunks(dataset: h5py.Dataset, shape: tuple[int, ...]) -> np.ndarray:
    table, chunk_shape = np.zeros(shape, np.int64), dataset.chunks

    def note(chunk: h5py.h5d.StoreInfo) -> None:
        table[tuple(map(floordiv, chunk.chunk_offset, chunk_shape))] = chunk.byte_offset, chunk.size

    try:
        dataset.id.chunk_iter(note)
    except Exception:  # HDF5 is too old to list them, or their index is damaged, which reading will report
        table[...] = 0
    return table
