"""Put regions of one array together from its chunks."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, starmap
from operator import floordiv, mod, mul

import numpy as np

from loaderd.arrays.layout import Region, c_strides, shape_of
from loaderd.errors import DataError
from loaderd.formats.chunks import Corner, RecentChunks, pieces_by_chunk
from loaderd.formats.diagnosis import HEAD_BYTES, impostor
from loaderd.formats.source import Source, row_runs
from loaderd.formats.zarr.chunk_files import Cell, Changed, ChunkFiles
from loaderd.formats.zarr.metadata import Metadata
from loaderd.formats.zarr.shards import Range
from loaderd.protocol.declaration import Key
from loaderd.storage.byte_runs import by_value
from loaderd.storage.concurrent_calls import ConcurrentCalls
from loaderd.storage.file import DECLARE_AGAIN, FETCH_AGAIN, File
from loaderd.system.shortage import shortage_behind

SMALL_CHUNK_BYTES = 32 * 2**10  # chunks up to this size are decoded together
SMALL_CHUNKS_BYTES = 4 * 2**20  # so much of them at a time


class _NotThisWay(Exception):
    """Chunks could not be decoded together. Decoding them one by one tells which is at fault."""


class ChunkReader:
    """Reads the stored values of the array at `key`. It opens each file once for a call, and keeps none open."""

    def __init__(
        self, source: Source, key: Key, metadata: Metadata, files: ChunkFiles, recent: RecentChunks[np.ndarray]
    ) -> None:
        self._source, self._key, self._metadata, self._files, self._recent = source, key, metadata, files, recent
        shape, chunk_shape, sharding = metadata.shape, metadata.chunk_shape, metadata.sharding
        self._counts = sharding.counts if sharding else (1,) * len(shape)  # of the chunks in a file
        self._slot_strides = c_strides(self._counts, 1)
        self._chunk_bytes = math.prod(chunk_shape) * metadata.dtype.itemsize
        holds_whole_rows = bool(shape) and chunk_shape[1:] == shape[1:]
        self._has_small_row_chunks = holds_whole_rows and self._chunk_bytes <= SMALL_CHUNK_BYTES
        self._calls = ConcurrentCalls()
        source.check_decoded_size(max(self._chunk_bytes, sharding.index_bytes if sharding else 0), key)

    def read(self, region: Region) -> np.ndarray:
        self._check_size(shape := shape_of(region))
        if self._has_small_row_chunks and shape[0] > self._metadata.chunk_shape[0]:
            return self.read_rows(np.arange(region[0].start, region[0].stop, region[0].step), region[1:])
        return self._read_pieces([region], shape)

    def read_rows(self, rows: np.ndarray, others: Region) -> np.ndarray:
        """Read as `Source.read_rows` does."""
        self._check_size(shape := (len(rows), *shape_of(others)))
        if self._has_small_row_chunks:
            count = max(1, SMALL_CHUNKS_BYTES // self._chunk_bytes)
            parts = (self._read_small_chunks(rows[at : at + count], others) for at in range(0, len(rows), count))
            with suppress(_NotThisWay):
                return next(parts) if len(rows) <= count else np.concatenate(list(parts), dtype=self._metadata.dtype)
        return self._read_pieces([(run, *others) for run in row_runs(rows)], shape)

    def prefetch(self, regions: Iterable[Region]) -> None:
        """Start reading the chunks that these regions touch."""
        by_file: Mapping[Cell, Iterable[int]]
        if self._has_small_row_chunks:
            length = self._metadata.chunk_shape[0]
            spans = (range(rows.start // length, -(-rows.stop // length)) for rows, *_ in regions)
            by_file = self._row_chunks_by_file(np.unique(np.fromiter(chain.from_iterable(spans), np.int64)))
        else:
            by_file = self._by_file(pieces_by_chunk(regions, self._metadata.chunk_shape))
        self._calls.map(lambda cell: self._prefetch_file(cell, by_file[cell]), list(by_file))

    def _prefetch_file(self, cell: Cell, slots: Iterable[int]) -> None:
        with suppress(Changed, DataError, ValueError):  # reading will report it
            if file := self._files.open(cell):
                with file:
                    for offset, size in _joined(filter(None, self._ranges(file, slots))):
                        file.prefetch(offset, size)

    def _read_small_chunks(self, rows: np.ndarray, others: Region) -> np.ndarray:
        """A shortcut for `_read_pieces`, which would spend more time on each of these chunks than its codec does."""
        length, dtype = self._metadata.chunk_shape[0], self._metadata.dtype
        numbers, chunk_of = np.unique(rows // length, return_inverse=True) if length > 1 else (rows, None)
        stored = [*chain.from_iterable(starmap(self._stored, self._row_chunks_by_file(numbers).items()))]
        written = list(filter(None, stored))
        try:
            values = self._metadata.decoder.decode_all(written) if written else self._metadata.fill
        except Exception as error:
            raise _NotThisWay from error
        if len(written) < len(stored):
            values, decoded = np.full((len(stored) * length, *self._metadata.shape[1:]), self._metadata.fill), values
            values[np.repeat([data is not None for data in stored], length)] = decoded
        if chunk_of is not None and len(rows) < len(values):
            values = values[chunk_of * length + rows % length]
        return np.ascontiguousarray(values[:, *others], dtype)

    def _read_pieces(self, regions: Sequence[Region], shape: tuple[int, ...]) -> np.ndarray:
        """Read regions that are joined along the first axis, into an array of this shape."""
        out, wanted = np.empty(shape, self._metadata.dtype), pieces_by_chunk(regions, self._metadata.chunk_shape)
        # Chunks are kept for later reads only if this one leaves some of them unused.
        if are_kept := out.nbytes < len(wanted) * self._chunk_bytes:
            self._recent.make_room(len(wanted), self._chunk_bytes)
        for corner, chunk in self._chunks(wanted, are_kept=are_kept):
            for _, inside, place in wanted[corner]:
                out[place or ...] = self._metadata.fill if chunk is None else chunk[inside or ...]
        return out

    def _chunks(self, corners: Iterable[Corner], *, are_kept: bool) -> Iterator[tuple[Corner, np.ndarray | None]]:
        """Yield each of these chunks, or None for one that was never written."""
        absent = []
        for corner in corners:
            if (chunk := self._recent.get(self._files, corner)) is not None:
                yield corner, chunk
            else:
                absent.append(corner)
        for cell, slots in self._by_file(absent).items():
            for corner, data in zip(slots.values(), self._stored(cell, slots), strict=True):
                chunk = None if data is None else self._decode(cell, corner, data)
                if are_kept and chunk is not None:
                    self._recent.add(self._files, corner, chunk)
                yield corner, chunk

    def _by_file(self, corners: Iterable[Corner]) -> dict[Cell, dict[int, Corner]]:
        """Sort chunks by their files, and by their slots in those."""
        found: dict[Cell, dict[int, Corner]] = {}
        for corner in corners:
            place = map(mod, map(floordiv, corner, self._metadata.chunk_shape), self._counts)
            slots = found.setdefault(tuple(map(floordiv, corner, self._metadata.file_shape)), {})
            slots[sum(map(mul, place, self._slot_strides))] = corner
        return found

    def _row_chunks_by_file(self, numbers: np.ndarray) -> dict[Cell, list[int]]:
        """Like `_by_file`, for chunks of whole rows that are given by their rising numbers."""
        files, places = np.divmod(numbers, self._counts[0])
        slots, zeros = (places * self._slot_strides[0]).tolist(), (0,) * (len(self._counts) - 1)
        return {(file, *zeros): slots[run] for file, run in by_value(files)}

    def _stored(self, cell: Cell, slots: Collection[int]) -> list[bytes | None]:
        """Read the bytes of some of a file's chunks. Those that were never written are None."""
        head = b""
        try:
            if (file := self._files.open(cell)) is None:
                return [None] * len(slots)
            with file:
                try:
                    return self._read_ranges(file, self._ranges(file, slots))
                except ValueError:
                    head = file.read(0, HEAD_BYTES)
                    raise
                finally:
                    self._files.check_unchanged(file.current_stat())
        except (Changed, DataError, OSError, EOFError, ValueError) as error:
            raise self._explain(error, self._name(cell), head) from error

    def _ranges(self, file: File, slots: Iterable[int]) -> list[Range | None]:
        if not file.stat.size:
            raise ValueError("the file is empty")
        if not self._metadata.sharding:
            return [(0, file.stat.size)]
        file.expect_random_reads()
        return self._metadata.sharding.ranges(file, slots)

    def _read_ranges(self, file: File, ranges: list[Range | None]) -> list[bytes | None]:
        """Read each range, or all with one call if they are neighbours."""
        written = list(filter(None, ranges))
        self._source.check_decoded_size(total := sum(size for _, size in written), self._key)
        if len(written) < 2 or (span := sum(max(written)) - (start := min(written)[0])) != total:
            return [place and file.read(*place) for place in ranges]
        joined = file.read(start, span)
        return [place and joined[place[0] - start : sum(place) - start] for place in ranges]

    def _decode(self, cell: Cell, corner: Corner, data: bytes) -> np.ndarray:
        try:
            return self._metadata.decoder.decode(data)
        except MemoryError:
            raise
        except Exception as error:
            what = f"the chunk at {list(corner)} in " * bool(self._metadata.sharding) + self._name(cell)
            raise self._explain(error, what, data) from error

    def _check_size(self, shape: tuple[int, ...]) -> None:
        self._source.check_decoded_size(math.prod(shape) * self._metadata.dtype.itemsize, self._key)

    def _name(self, cell: Cell) -> str:
        return f"its {'shard' if self._metadata.sharding else 'chunk'} {self._files.name(cell)}"

    def _explain(self, error: Exception, what: str, head: bytes) -> Exception:
        if shortage := shortage_behind(error, f"{self._source.path} cannot be read"):
            return shortage
        if isinstance(error, Changed):
            return self._source.error(f"{what} has changed since it was indexed", DECLARE_AGAIN, self._key)
        if found := error if isinstance(error, DataError) else impostor(head):
            return self._source.error(f"{what} cannot be read: {found.cause}", found.remedy, self._key)
        if isinstance(error, OSError) and error.strerror:
            cause = f"{what} cannot be read: {error.strerror}"
            return self._source.error(cause, "Check its disk and its file system", self._key)
        cause = f"{what} is damaged: {str(error).rstrip('.') or type(error).__name__}"
        return self._source.error(cause, FETCH_AGAIN, self._key)


def _joined(ranges: Iterable[Range]) -> list[Range]:
    """Merge the ranges that follow one another."""
    sizes: dict[int, int] = {}  # by where they end
    for offset, size in sorted(ranges):
        sizes[offset + size] = sizes.pop(offset, 0) + size
    return [(end - size, size) for end, size in sizes.items()]
