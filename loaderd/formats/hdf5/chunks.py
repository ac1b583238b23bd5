"""Decode chunks of numbers without HDF5's filters.

libdeflate is faster than zlib, and HDF5 pads a short chunk with garbage. HDF5 still finds each chunk, in logarithmic
time, and makes up those that were never written.
"""

import math
from typing import NamedTuple

import deflate
import h5py
import numpy as np
from h5py import h5z

from loaderd.arrays.extents import GAP_BYTES
from loaderd.arrays.layout import Region, shape_of
from loaderd.errors import DataError
from loaderd.formats.chunks import RECENT_LIMIT, Corner, RecentChunks, cut_into_pieces

Filters = list[tuple[int, tuple[int, ...]]]  # the code and the parameters of each, in the order of writing


class Chunk(NamedTuple):
    """An inflated chunk. HDF5's byte shuffle is undone later, and only for the part that is read."""

    values: np.ndarray  # if shuffled, bytes with a further first axis: each number's first byte, then its second...
    is_shuffled: bool

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


class ChunkReader:
    """Reads regions of one dataset, whose filters must pass `is_decodable` and whose numbers need no conversion."""

    def __init__(
        self, path: str, name: str, dataset: h5py.Dataset, filters: Filters, recent: RecentChunks[Chunk]
    ) -> None:
        self._origin, self._dataset, self._recent = (path, name), dataset, recent
        self._filters = [code for code, _ in filters]
        self._dtype, self._shape, self._chunk_shape = dataset.dtype, dataset.shape, dataset.chunks
        self._chunk_bytes: int = math.prod(self._chunk_shape) * self._dtype.itemsize
        self._next_row = -1

    def read(self, region: Region) -> np.ndarray:
        out = np.empty(shape_of(region), self._dtype)
        count, pieces = cut_into_pieces(region, self._chunk_shape)
        if 2 * out.nbytes <= count * self._chunk_bytes:
            self._recent.make_room(count, self._chunk_bytes)
        # Rows that come in order share their chunks, so one read for each beats many small ones for each row.
        is_scan = region[0].start == self._next_row and count > 1 and count * self._chunk_bytes <= RECENT_LIMIT // 2
        self._next_row = region[0].stop
        for corner, inside, place in pieces:
            chunk = self._recent.get(self._origin, corner)
            if chunk is None and (self._filters or is_scan or not self._is_sparse(inside)):
                chunk = self._decode(corner)
            if chunk is None:
                out[place] = self._dataset[_moved(inside, corner)]
            elif chunk.is_shuffled:
                _unshuffle(chunk.values[:, *inside], out[place])
            else:
                out[place] = chunk.values[inside]
        return out

    def _is_sparse(self, inside: Region) -> bool:
        """Whether a read for each run of these elements costs less than one of their whole chunk."""
        shape = shape_of(inside)
        partial = [axis for axis, length in enumerate(shape) if length < self._chunk_shape[axis]]
        if not partial:
            return False
        runs = math.prod(shape[: partial[-1] + (inside[partial[-1]].step > 1)])
        return bool(runs * GAP_BYTES + math.prod(shape) * self._dtype.itemsize < self._chunk_bytes)

    def _decode(self, corner: Corner) -> Chunk | None:
        """Read and inflate one chunk, and keep it. Returns None for a chunk that is left to HDF5."""
        try:
            skipped, data = self._dataset.id.read_direct_chunk(corner)
        except Exception:  # of any type, for an unwritten chunk; if the cause is damage, HDF5 meets it again
            return None
        applied = [code for position, code in enumerate(self._filters) if not skipped >> position & 1]
        if h5z.FILTER_DEFLATE in applied:
            if len(data) == self._chunk_bytes and self._is_at_edge(corner):
                return None  # a writer may leave these unfiltered, by an option that h5py does not show
            try:
                data = deflate.zlib_decompress(data, self._chunk_bytes)
            except deflate.DeflateError:
                raise self._damaged(corner, "it cannot be inflated") from None
        if len(data) != self._chunk_bytes:
            raise self._damaged(corner, f"it holds {len(data):,} bytes instead of {self._chunk_bytes:,}")
        if h5z.FILTER_SHUFFLE in applied and self._dtype.itemsize > 1:
            chunk = Chunk(np.ndarray((self._dtype.itemsize, *self._chunk_shape), np.uint8, data), True)
        else:
            chunk = Chunk(np.ndarray(self._chunk_shape, self._dtype, data), False)
        self._recent.add(self._origin, corner, chunk)
        return chunk

    def _is_at_edge(self, corner: Corner) -> bool:
        return any(first + n > end for first, n, end in zip(corner, self._chunk_shape, self._shape, strict=True))

    def _damaged(self, corner: Corner, cause: str) -> Exception:
        (path, name), remedy = self._origin, "Copy, download or write the file again"
        return DataError(path, f"its chunk at {list(corner)} is damaged: {cause}", remedy, name.lstrip("/"))


def is_decodable(filters: Filters, itemsize: int) -> bool:
    """Return whether ChunkReader handles these filters: none, gzip, or shuffle and then gzip."""
    codes = [code for code, _ in filters]
    if codes == [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE]:
        return filters[0][1] == (itemsize,)
    return codes in ([], [h5z.FILTER_DEFLATE])


def _moved(region: Region, corner: Corner) -> Region:
    return tuple(slice(at + part.start, at + part.stop, part.step) for part, at in zip(region, corner, strict=True))


def _unshuffle(planes: np.ndarray, out: np.ndarray) -> None:
    if len(planes) in (2, 4) and out.flags.c_contiguous:  # NumPy has SIMD loops for these, but none for strided bytes
        words = out.view(f"<u{len(planes)}")
        words[...] = planes[-1]
        for plane in planes[-2::-1]:
            words <<= 8
            words |= plane
    else:
        numbers = out[..., None].view(np.uint8)
        for position, plane in enumerate(planes):
            numbers[..., position] = plane
