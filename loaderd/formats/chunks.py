"""What chunked formats share: cutting regions along a grid of chunks, and keeping the chunks that were decoded last."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from itertools import product
from typing import Generic, NamedTuple, Protocol, TypeVar

from loaderd.arrays.layout import Region
from loaderd.formats.source import RECENT_BYTES, Source

RECENT_LIMIT = 128 * 2**20  # where one row lies in many chunks, as h5py and Zarr cut them by default, up to this much
ENTRY_BYTES = 512  # what keeping a chunk takes besides its data

Corner = tuple[int, ...]  # a chunk's first element in its array


class Piece(NamedTuple):
    """What a region wants of one chunk."""

    corner: Corner
    inside: Region  # in the chunk
    place: Region  # in the result


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Chunk = TypeVar("_Chunk", bound=_Sized)


class RecentChunks(Generic[_Chunk]):
    """The latest decoded chunks of one source. An `origin` is whatever tells that source's arrays apart."""

    def __init__(self, source: Source) -> None:
        self._source, self._limit = source, RECENT_BYTES
        self._chunks: OrderedDict[tuple[Hashable, Corner], _Chunk] = OrderedDict()

    def make_room(self, count: int, chunk_bytes: int) -> None:
        """Raise the limit so that the `count` chunks of one read all stay, unless that takes over RECENT_LIMIT."""
        if self._limit < (needed := count * (chunk_bytes + ENTRY_BYTES)) <= RECENT_LIMIT:
            self._limit = needed

    def get(self, origin: Hashable, corner: Corner) -> _Chunk | None:
        if (chunk := self._chunks.get((origin, corner))) is not None:
            self._chunks.move_to_end((origin, corner))
        return chunk

    def add(self, origin: Hashable, corner: Corner, chunk: _Chunk) -> None:
        self._chunks[origin, corner] = chunk
        self._source.retained_bytes += chunk.nbytes + ENTRY_BYTES
        while self._source.retained_bytes > self._limit and len(self._chunks) > 1:
            self._source.retained_bytes -= self._chunks.popitem(last=False)[1].nbytes + ENTRY_BYTES

    def clear(self) -> None:
        self._chunks.clear()
        self._source.retained_bytes = 0


def cut_into_pieces(region: Region, chunk_shape: tuple[int, ...]) -> tuple[int, Iterator[Piece]]:
    """How many chunks hold some of `region`, and what each holds."""
    if not region:
        return 1, iter([Piece((), (), ())])
    axes = [list(_cut_axis(part, length)) for part, length in zip(region, chunk_shape, strict=True)]
    return math.prod(map(len, axes)), (Piece(*zip(*cuts, strict=True)) for cuts in product(*axes))


def pieces_by_chunk(regions: Iterable[Region], chunk_shape: tuple[int, ...]) -> dict[Corner, list[Piece]]:
    """Cut regions that are joined along their first axis, and gather what they want of each chunk."""
    if not chunk_shape:
        return {(): [Piece((), (), ())]}
    found: dict[Corner, list[Piece]] = {}
    done, other_axes, row_pieces = 0, None, []
    for region in regions:
        if region[1:] != other_axes:  # rows are all cut alike
            row_pieces = list(cut_into_pieces(other_axes := region[1:], chunk_shape[1:])[1])
        for first, inside, place in _cut_axis(region[0], chunk_shape[0], done):
            done = place.stop
            for row in row_pieces:
                piece = Piece((first, *row.corner), (inside, *row.inside), (place, *row.place))
                found.setdefault(piece.corner, []).append(piece)
    return found


def _cut_axis(part: slice, chunk_length: int, done: int = 0) -> Iterator[tuple[int, slice, slice]]:
    position = part.start
    while position < part.stop:
        corner = position - position % chunk_length
        count = len(range(position, min(part.stop, corner + chunk_length), part.step))
        first = position - corner
        yield corner, slice(first, first + (count - 1) * part.step + 1, part.step), slice(done, done + count)
        position, done = position + count * part.step, done + count
