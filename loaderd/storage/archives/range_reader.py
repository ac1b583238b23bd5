"""Read ranges of members as ranges of their archives, so that every quick way of the archives' store applies."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from loaderd.storage.archives.decompression import check_readable, decompress
from loaderd.storage.archives.directory import Entry, Method
from loaderd.storage.archives.file import Member
from loaderd.storage.archives.members import MemberList
from loaderd.storage.byte_runs import end_to_end
from loaderd.storage.file import SMALL_FILE_BYTES, File
from loaderd.storage.ranges.prefetch import FAILURES, Prefetch, Prefetcher
from loaderd.storage.ranges.reader import ByteRanges, Pieces, RangeReader


class MemberRangeReader(RangeReader):
    """Hands the ranges of stored members to the archives' own RangeReader. Others are decompressed whole."""

    def __init__(self, files: MemberList, prefetcher: Prefetcher | None, resident_share: Callable[[], float]) -> None:
        super().__init__(files, prefetcher, resident_share, holds_many=False)
        self._archives = files.archives.store.range_reader(files.archives, prefetcher, resident_share, holds_many=True)
        self._archive, entries = files.members.archive, files.members.entries
        self._offsets, self._sizes, self._packed_sizes = entries["offset"], entries["size"], entries["packed_size"]
        self._entries, self._methods = entries, entries["method"]

    def prefetch(self, ranges: ByteRanges, *, in_blocks: bool = False) -> list[Prefetch]:
        if in_archives := self._in_archives(ranges):
            return self._archives.prefetch(in_archives, in_blocks=in_blocks)
        self.hint(ranges.files, ranges.offsets, ranges.stored_size)
        return []

    def hint(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray | int) -> None:
        if (methods := self._methods[files]).any():
            # A compressed member is read whole. Where it holds many samples, it is likely to be in memory already.
            is_stored, packed_sizes = methods == Method.STORED, self._packed_sizes[files]
            asked = is_stored | ((methods > Method.STORED) & (2 * np.asarray(sizes, np.int64) >= packed_sizes))
            offsets, sizes = np.where(is_stored, offsets, 0)[asked], np.where(is_stored, sizes, packed_sizes)[asked]
            files = files[asked]
        self._archives.hint(self._archive[files], self._offsets[files] + offsets, sizes)

    def prefetch_blocks(
        self, files: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, sizes: np.ndarray | int, *, is_buffered: bool
    ) -> None:
        if self._are_stored(files):
            archives, starts = self._archive[files], self._offsets[files]
            self._archives.prefetch_blocks(archives, starts + firsts, starts + lasts, sizes, is_buffered=is_buffered)

    def read(self, ranges: ByteRanges, out: np.ndarray, places: np.ndarray, started: list[Prefetch]) -> bool:
        if in_archives := self._in_archives(ranges):
            return self._archives.read(in_archives, out, places, started)
        return super().read(ranges, out, places, [])

    def read_bypassing(self, ranges: ByteRanges, out: np.ndarray, places: np.ndarray) -> bool:
        if in_archives := self._in_archives(ranges):
            return self._archives.read_bypassing(in_archives, out, places)
        return super().read(ranges, out, places, [])

    def read_pieces(self, pieces: Pieces, out: np.ndarray, places: np.ndarray) -> bool:
        files, offsets, sizes = pieces
        if self._are_stored(files):
            in_archives = Pieces(self._archive[files], self._offsets[files] + offsets, sizes)
            is_within = (offsets + sizes <= self._sizes[files]).all()
            return bool(is_within) and self._archives.read_pieces(in_archives, out, places)
        if len(self.files.stamps):
            return super().read_pieces(pieces, out, places)
        with suppress(*FAILURES):
            spans = zip(offsets.tolist(), sizes.tolist(), places.tolist(), strict=True)
            for content, (offset, size, place) in zip(self._contents(files), spans, strict=True):
                if offset + size > len(content):
                    return False
                out.data[place : place + size] = content[offset : offset + size]
            return True
        return False

    def file_sizes(self, files: np.ndarray) -> np.ndarray | None:
        methods, sizes = self._methods[files], self._sizes[files]
        # A compressed member's size is only a claim, for which no caller should allocate much.
        is_known = (methods == Method.STORED) | ((methods > Method.STORED) & (sizes <= SMALL_FILE_BYTES))
        return sizes if is_known.all() else None

    def bypass_share(self) -> float:
        return self._archives.bypass_share()

    def bypassing(self, files: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return self._archives.bypassing(self._archive[files], self._offsets[files] + offsets)

    def after_reading(self, file: File, number: int, offset: int, size: int) -> None:
        if isinstance(file, Member):
            if file.entry.method != Method.STORED:
                offset, size = 0, file.entry.packed_size
            self._archives.after_reading(file.archive, self._archive.item(number), file.entry.offset + offset, size)

    def _read_whole_files(self, ranges: ByteRanges, out: memoryview, places: np.ndarray) -> bool:
        header = ranges.header
        if (self._sizes[ranges.files] != ranges.stored_size).any():
            return False
        for content, place in zip(self._contents(ranges.files), places.tolist(), strict=True):
            if content[: len(header)] != header:
                return False
            out[place : place + ranges.size] = content[len(header) :]
        return True

    def _contents(self, files: np.ndarray) -> Iterator[memoryview]:
        """Read these members' bytes all at once, and decompress each in turn. Raises one of FAILURES."""
        pieces = Pieces(self._archive[files], self._offsets[files], self._packed_sizes[files])
        packed = np.empty((bounds := end_to_end(pieces.sizes))[-1], np.uint8)
        if (self._methods[files] < Method.STORED).any() or not self._archives.read_pieces(pieces, packed, bounds[:-1]):
            raise EOFError("the members cannot be read together")
        for entry, start in zip(map(Entry._make, self._entries[files].tolist()), bounds.tolist(), strict=False):
            content = packed.data[start : start + entry.packed_size]
            if entry.method != Method.STORED:  # errors need no path, since reading one by one repeats them
                check_readable("", entry)
                content = memoryview(decompress("", entry, content))
            yield content

    def _are_stored(self, files: np.ndarray) -> bool:
        return not self._methods[files].any()

    def _in_archives(self, ranges: ByteRanges) -> ByteRanges | None:
        """Translate ranges, unless a member is not stored, or does not have the size of a file that is read whole."""
        files = ranges.files
        if not self._are_stored(files) or (ranges.header and (self._sizes[files] != ranges.stored_size).any()):
            return None
        return ranges._replace(files=self._archive[files], offsets=self._offsets[files] + ranges.offsets)
