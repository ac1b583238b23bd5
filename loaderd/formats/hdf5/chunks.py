"""Decode chunks of numbers without HDF5's filters.

libdeflate is faster than zlib, and HDF5 pads a short chunk with garbage. HDF5 still finds each chunk, in logarithmic
time, and makes up those that were never written.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import deflate
import h5py
import numpy as np
from h5py import h5z

from loaderd.arrays.extents import GAP_BYTES
from loaderd.arrays.layout import Region
from loaderd.errors import DataError
from loaderd.formats.source import RECENT_BYTES, Source

RECENT_LIMIT = 128 * 2**20  # where one row lies in many chunks, as h5py cuts them by default, up to this much
ENTRY_BYTES = 512  # what keeping a chunk takes besides its data

Corner = tuple[int, ...]  # a chunk's first element in its dataset
Origin = tuple[str, str]  # a file's path, and a dataset's name in it
Filters = list[tuple[int, tuple[int, ...]]]  # the code and the parameters of each, in the order of writing


class Piece(NamedTuple):
    """What a region wants of one chunk."""

    corner: Corner
    inside: Region  # in the chunk
    place: Region  # in the result


class Chunk(NamedTuple):
    """An inflated chunk. HDF5's byte shuffle is undone later, and only for the part that is read."""

    values: np.ndarray  # if shuffled, bytes with a further first axis: each number's first byte, then its second...
    is_shuffled: bool


class RecentChunks:
    """The latest decoded chunks of one source, and of the files that it depends on."""

    def __init__(self, source: Source) -> None:
        self._source, self._limit = source, RECENT_BYTES
        self._chunks: OrderedDict[tuple[Origin, Corner], Chunk] = OrderedDict()

    def make_room(self, count: int, chunk_bytes: int) -> None:
        """Raise the limit so that the `count` chunks of one read all stay, unless that takes over RECENT_LIMIT."""
        if self._limit < (needed := count * (chunk_bytes + ENTRY_BYTES)) <= RECENT_LIMIT:
            self._limit = needed

    def get(self, origin: Origin, corner: Corner) -> Chunk | None:
        if (chunk := self._chunks.get((origin, corner))) is not None:
            self._chunks.move_to_end((origin, corner))
        return chunk

    def add(self, origin: Origin, corner: Corner, chunk: Chunk) -> None:
        self._chunks[origin, corner] = chunk
        self._source.retained_bytes += chunk.values.nbytes + ENTRY_BYTES
        while self._source.retained_bytes > self._limit and len(self._chunks) > 1:
            self._source.retained_bytes -= self._chunks.popitem(last=False)[1].values.nbytes + ENTRY_BYTES

    def clear(self) -> None:
        self._chunks.clear()
        self._source.retained_bytes = 0


class ChunkReader:
    """Reads regions of one dataset, whose filters must pass `is_decodable` and whose numbers need no conversion."""

    def __init__(self, path: str, name: str, dataset: h5py.Dataset, filters: Filters, recent: RecentChunks) -> None:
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


def cut_into_pieces(region: Region, chunk_shape: tuple[int, ...]) -> tuple[int, Iterator[Piece]]:
    """How many chunks hold some of `region`, and what each holds."""
    axes = [list(_cut_axis(part, length)) for part, length in zip(region, chunk_shape, strict=True)]
    return math.prod(map(len, axes)), (Piece(*zip(*cuts, strict=True)) for cuts in product(*axes))


def _cut_axis(part: slice, chunk_length: int) -> Iterator[tuple[int, slice, slice]]:
    position, done = part.start, 0
    while position < part.stop:
        corner = position - position % chunk_length
        count = len(range(position, min(part.stop, corner + chunk_length), part.step))
        first = position - corner
        yield corner, slice(first, first + (count - 1) * part.step + 1, part.step), slice(done, done + count)
        position, done = position + count * part.step, done + count


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(len(range(part.start, part.stop, part.step)) for part in region)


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
