"""Put regions of one array together from its chunks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from operator import floordiv, mod

import numpy as np

from loaderd.arrays.layout import Region
from loaderd.errors import DataError, ShortageError
from loaderd.formats.chunks import Corner, RecentChunks, pieces_by_chunk, shape_of
from loaderd.formats.diagnosis import HEAD_BYTES, impostor
from loaderd.formats.source import Source
from loaderd.formats.zarr.chunk_files import Cell, Changed, ChunkFiles
from loaderd.formats.zarr.metadata import Metadata
from loaderd.formats.zarr.shards import UNWRITTEN
from loaderd.protocol.declaration import Key
from loaderd.storage.file import File
from loaderd.system.shortage import shortage_behind

DECLARE_AGAIN = "Finish writing it, then declare the dataset again"


class ChunkReader:
    """Reads the stored values of the array at `key`. It opens each file once for a call, and keeps none open."""

    def __init__(
        self, source: Source, key: Key, metadata: Metadata, files: ChunkFiles, recent: RecentChunks[np.ndarray]
    ) -> None:
        self._source, self._key, self._metadata, self._files, self._recent = source, key, metadata, files, recent
        self._chunk_bytes = math.prod(metadata.chunk_shape) * metadata.dtype.itemsize
        source.check_decoded_size(self._chunk_bytes, key)
        source.check_decoded_size(metadata.sharding.index_bytes if metadata.sharding else 0, key)

    def read(self, regions: Sequence[Region]) -> np.ndarray:
        """Read regions that differ only along the first axis, and join them along it."""
        shape, dtype = shape_of(regions[0]), self._metadata.dtype
        if len(regions) > 1:
            shape = sum(shape_of(tuple(region[0] for region in regions))), *shape[1:]
        self._source.check_decoded_size(math.prod(shape) * dtype.itemsize, self._key)
        out = np.empty(shape, dtype)
        wanted = pieces_by_chunk(regions, self._metadata.chunk_shape)
        # Chunks are kept for later reads only if this one leaves some of them unused.
        if are_kept := out.nbytes < len(wanted) * self._chunk_bytes:
            self._recent.make_room(len(wanted), self._chunk_bytes)
        for corner, chunk in self._chunks(wanted, are_kept=are_kept):
            for _, inside, place in wanted[corner]:
                out[place or ...] = self._metadata.fill if chunk is None else chunk[inside or ...]
        return out

    def prefetch(self, regions: Iterable[Region]) -> None:
        """Start reading the chunks that these regions touch."""
        for cell, corners in self._by_file(pieces_by_chunk(regions, self._metadata.chunk_shape)).items():
            with suppress(Changed, DataError, ValueError):  # reading will report it
                if file := self._files.open(cell):
                    with file:
                        for _, offset, size in self._ranges(file, corners):
                            if offset != UNWRITTEN:
                                file.prefetch(offset, size)

    def _chunks(self, corners: Iterable[Corner], *, are_kept: bool) -> Iterator[tuple[Corner, np.ndarray | None]]:
        """Yield each of these chunks, or None for one that was never written."""
        absent = []
        for corner in corners:
            if are_kept and (chunk := self._recent.get(self._files, corner)) is not None:
                yield corner, chunk
            else:
                absent.append(corner)
        for cell, inside in self._by_file(absent).items():
            for corner, chunk in self._read_file(cell, inside):
                if are_kept and chunk is not None:
                    self._recent.add(self._files, corner, chunk)
                yield corner, chunk

    def _by_file(self, corners: Iterable[Corner]) -> dict[Cell, list[Corner]]:
        found: dict[Cell, list[Corner]] = {}
        for corner in corners:
            found.setdefault(tuple(map(floordiv, corner, self._metadata.file_shape)), []).append(corner)
        return found

    def _read_file(self, cell: Cell, corners: list[Corner]) -> Iterator[tuple[Corner, np.ndarray | None]]:
        corner, head = None, b""
        try:
            if (file := self._files.open(cell)) is None:
                yield from ((corner, None) for corner in corners)
                return
            with file:
                try:
                    for corner, offset, size in self._ranges(file, corners):
                        if offset == UNWRITTEN:
                            yield corner, None
                        else:
                            self._source.check_decoded_size(size, self._key)
                            yield corner, self._metadata.decode(file.read(offset, size))
                except Exception:
                    head = file.read(0, HEAD_BYTES)
                    raise
                finally:
                    self._files.check_unchanged(file)
        except (ShortageError, MemoryError):
            raise
        except Exception as error:
            self._recent.clear()
            raise self._explain(error, cell, corner, head) from error

    def _ranges(self, file: File, corners: list[Corner]) -> Iterator[tuple[Corner, int, int]]:
        """Yield the offset and size of each of these chunks, which lie in this file."""
        if not file.stat.size:
            raise ValueError("the file is empty")
        if not (sharding := self._metadata.sharding):
            yield corners[0], 0, file.stat.size
            return
        file.expect_random_reads()
        index, chunk_shape = sharding.index_of(file), self._metadata.chunk_shape
        for corner in corners:
            offset, size = index[tuple(map(mod, map(floordiv, corner, chunk_shape), sharding.counts))].tolist()
            yield corner, offset, size

    def _explain(self, error: Exception, cell: Cell, corner: Corner | None, head: bytes) -> Exception:
        what = f"its {'shard' if self._metadata.sharding else 'chunk'} {self._files.name(cell)}"
        if shortage := shortage_behind(error, f"{self._source.path} cannot be read"):
            return shortage
        if isinstance(error, Changed):
            return self._source.error(f"{what} has changed since it was indexed", DECLARE_AGAIN, self._key)
        if found := error if isinstance(error, DataError) else impostor(head):
            return self._source.error(f"{what} cannot be read: {found.cause}", found.remedy, self._key)
        if isinstance(error, OSError) and error.strerror:
            cause = f"{what} cannot be read: {error.strerror}"
            return self._source.error(cause, "Check its disk and its file system", self._key)
        if self._metadata.sharding and corner is not None:
            what = f"the chunk at {list(corner)} in {what}"
        cause = f"{what} is damaged: {str(error).rstrip('.') or type(error).__name__}"
        return self._source.error(cause, "Copy, download or write it again", self._key)
