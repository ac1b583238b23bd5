"""Get the bytes of many records at once: from their files, or out of the streams that their format decodes."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from loaderd.arrays.extents import bytes_of
from loaderd.arrays.layout import Layout, Region, rows_holding
from loaderd.index.model import NONE, FileTable, RecordTable
from loaderd.index.record_numbers import RecordNumbers
from loaderd.read.cache.block_cache import ReadBlocks
from loaderd.read.cache.decoded import CachedValue
from loaderd.read.decoder import Decoder
from loaderd.read.in_place.base import FieldSamples, InPlaceReader, Prefetched
from loaderd.storage.byte_runs import by_value, copy_pieces
from loaderd.storage.ranges.prefetch import FAILURES
from loaderd.storage.ranges.reader import Pieces, RangeReader


class RecordGatherer(InPlaceReader):
    """Finds, prefetches and copies one field's records. Having no one size, they never fill the rows of an array."""

    def __init__(self, table: FileTable, records: RecordTable, storage: RangeReader, decoder: Decoder) -> None:
        self._table, self._records, self._storage, self._decoder = table, records, storage, decoder
        self._is_decoded = np.diff(records.streams.bounds) > 0  # for each file
        self._group = np.zeros(len(table.files) + 1, np.int64)  # one of each file, since the decoder goes by groups
        self._group[table.file] = np.arange(len(table.file))
        self._numbers = RecordNumbers(table, records)

    def numbers(self, wanted: FieldSamples) -> np.ndarray:
        """Return the number of the record that each sample is cut from, or NONE if there is no single one."""
        return self._numbers.of(*wanted)

    def pieces(self, numbers: np.ndarray) -> Pieces:
        """Say where these records lie, in their files or streams. A null is empty."""
        records = self._records
        files = records.bounds.searchsorted(numbers, "right") - 1
        return Pieces(files, records.starts[numbers].astype(np.int64), records.sizes[numbers].astype(np.int64).clip(0))

    def prefetch(self, wanted: FieldSamples, *, in_blocks: bool) -> Prefetched:
        numbers = self.numbers(wanted)
        if not in_blocks:
            self.prefetch_pieces(self.pieces(numbers[numbers != NONE]))
        return Prefetched([], numbers == NONE)

    def prefetch_pieces(self, pieces: Pieces) -> None:
        self._storage.hint(*self._plain(pieces))
        self._prefetch_streams(pieces)

    def prefetch_runs(self, firsts: FieldSamples, lasts: np.ndarray, *, is_buffered: bool) -> None:
        numbers = self.numbers(firsts), self.numbers(FieldSamples(firsts.groups, lasts))
        first, last = (self.pieces(each[each != NONE]) for each in numbers)
        are_in_order = last.offsets >= first.offsets  # a dictionary's values are not
        runs = first._replace(sizes=last.offsets + last.sizes - first.offsets).select(are_in_order)
        if len((plain := self._plain(runs)).files):
            self._storage.prefetch_blocks(plain.files, plain.offsets, plain.offsets, plain.sizes, is_buffered=False)
        self._prefetch_streams(runs)

    def bypass_share(self) -> float:
        return self._decoder.uncached_share() if self._is_decoded.any() else 0.0

    def gather(self, pieces: Pieces, out: np.ndarray, places: np.ndarray, buffer: ReadBlocks | None = None) -> bool:
        """Copy each piece to its place in `out`, and return whether that worked.

        Decoded chunks that no cache keeps go through the shuffle `buffer`, if there is one.
        """
        is_plain = self._are_plain(pieces)
        if is_plain.any() and not self._storage.read_pieces(pieces.select(is_plain), out, places[is_plain]):
            return False
        with suppress(*FAILURES):
            self._gather_decoded(pieces, out, places, buffer)
            return True
        return False

    def lend(self, pieces: Pieces) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the decoded cache's memory and each piece's offset there, if it holds them all."""
        memory, offsets = None, np.zeros(len(pieces.files), np.int64)
        for group, stream, own in self._by_stream(pieces) if self._is_decoded[pieces.files].all() else ():
            value = self._decoder.cached(group)
            if value is None or not _are_cached(value, stream, pieces.offsets[own]).all():
                return None
            memory, offsets[own] = value.memory, value.offset + pieces.offsets[own]
        return None if memory is None else (memory, offsets)

    def content(self, number: int) -> bytes:
        """Read one record, and raise if that fails."""
        files, starts, sizes = pieces = self.pieces(np.array([number]))
        if self._is_decoded[files[0]]:
            self._gather_decoded(pieces, out := np.empty(sizes[0], np.uint8), np.zeros(1, np.int64), None)
            return out.tobytes()
        file = self._storage.files.get(files.item())
        try:
            file.read_into(starts.item(), memoryview(content := bytearray(sizes.item())))
            return bytes(content)
        finally:
            self._storage.files.check_unchanged(files.tolist())

    def _plain(self, pieces: Pieces) -> Pieces:
        return pieces.select(self._are_plain(pieces))

    def _are_plain(self, pieces: Pieces) -> np.ndarray:
        """Return a mask of the pieces that have bytes, and have them in the file itself."""
        return np.asarray(~self._is_decoded[pieces.files] & (pieces.sizes > 0))

    def _prefetch_streams(self, pieces: Pieces) -> None:
        for group, stream, own in self._by_stream(pieces):
            if not self._decoder.seems_cached(group):
                lacking = own[~_are_cached(self._decoder.cached(group), stream, pieces.offsets[own])]
                self._decoder.prefetch(group, _regions(stream, pieces.select(lacking)))

    def _gather_decoded(self, pieces: Pieces, out: np.ndarray, places: np.ndarray, buffer: ReadBlocks | None) -> None:
        for group, stream, own in self._by_stream(pieces):
            if (value := self._decoder.cached(group)) is not None:
                if not (is_cached := _are_cached(value, stream, pieces.offsets[own])).all():
                    decode = partial(self._decoder.decode_for_cache, group, value.mark)
                    value.fill(_regions(stream, pieces.select(own[~is_cached])), decode)
                    is_cached = _are_cached(value, stream, pieces.offsets[own])
                cached, own = own[is_cached], own[~is_cached]
                copy_pieces(
                    value.memory, value.offset + pieces.offsets[cached], out, places[cached], pieces.sizes[cached]
                )
            rest = group, stream, pieces.select(own), out, places[own]
            if len(own) and not (buffer and self._through_buffer(buffer, *rest)):
                self._decode(*rest)

    def _through_buffer(
        self, buffer: ReadBlocks, group: int, stream: Layout, pieces: Pieces, out: np.ndarray, places: np.ndarray
    ) -> bool:
        files, size = len(self._table.files), stream.chunk_bytes
        chunks, within = np.divmod(pieces.offsets, size)

        def load(blocks: np.ndarray, memory: np.ndarray, starts: np.ndarray) -> bool:
            for begin, start in zip((blocks // files * size).tolist(), starts.tolist(), strict=True):
                chunk = self._decoded(group, rows_holding(stream, begin, min(size, stream.nbytes - begin)))
                memory[start : start + len(chunk)] = chunk
            return True

        def copy(some: slice, memory: np.ndarray, starts: np.ndarray) -> None:
            copy_pieces(memory, starts + within[some], out, places[some], pieces.sizes[some])

        return buffer(chunks * files + pieces.files, load, copy)

    def _decode(self, group: int, stream: Layout, pieces: Pieces, out: np.ndarray, places: np.ndarray) -> None:
        """Decode pieces into `out`, with one call for each chunk. They must be sorted."""
        for _, run in by_value(pieces.offsets // stream.chunk_bytes):
            _, starts, sizes = pieces.select(run)
            first = starts.item(0)
            decoded = self._decoded(group, rows_holding(stream, first, int((starts + sizes).max()) - first))
            copy_pieces(decoded, starts - first, out, places[run], sizes)

    def _decoded(self, group: int, region: Region) -> np.ndarray:
        return np.asarray(bytes_of(np.ascontiguousarray(self._decoder.decode(group, region))))

    def _by_stream(self, pieces: Pieces) -> Iterator[tuple[int, Layout, np.ndarray]]:
        """Yield a group of each file with a stream, that stream, and which of the pieces lie in it, in rising order."""
        chosen = np.flatnonzero(self._is_decoded[pieces.files] & (pieces.sizes > 0))
        chosen = chosen[np.lexsort((pieces.offsets[chosen], pieces.files[chosen]))]
        for file, run in by_value(pieces.files[chosen]) if len(chosen) else ():
            yield (group := self._group.item(file)), self._table.layout_of(group), chosen[run]


def _are_cached(value: CachedValue | None, stream: Layout, starts: np.ndarray) -> np.ndarray:
    if value is None:
        return np.zeros(len(starts), bool)
    return value.holds_rows(starts // (stream.nbytes // stream.shape[0]), 1)


def _regions(stream: Layout, pieces: Pieces) -> Iterator[Region]:
    """Yield the region of one of the pieces in each chunk."""
    _, firsts = np.unique(pieces.offsets // stream.chunk_bytes, return_index=True)
    return map(partial(rows_holding, stream), pieces.offsets[firsts].tolist(), pieces.sizes[firsts].tolist())
