"""Read ranges of members as ranges of their archives, so that every quick way of the archives' store applies."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from loaderd.storage.archives.directory import Method
from loaderd.storage.archives.file import Member
from loaderd.storage.archives.members import MemberList
from loaderd.storage.file import SMALL_FILE_BYTES, File
from loaderd.storage.ranges.prefetch import FAILURES, Prefetch, Prefetcher
from loaderd.storage.ranges.reader import ByteRanges, Pieces, RangeReader


class MemberRangeReader(RangeReader):
    """Hands the ranges of stored members to the archives' own RangeReader. Other members are opened one by one."""

    def __init__(self, files: MemberList, prefetcher: Prefetcher | None, resident_share: Callable[[], float]) -> None:
        super().__init__(files, prefetcher, resident_share, holds_many=False)
        self._archives = files.archives.store.range_reader(files.archives, prefetcher, resident_share, holds_many=True)
        self._archive, entries = files.members.archive, files.members.entries
        self._offsets, self._sizes, self._packed_sizes = entries["offset"], entries["size"], entries["packed_size"]
        self._methods = entries["method"]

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
            for number, offset, size, place in zip(*(each.tolist() for each in (*pieces, places)), strict=True):
                with self.files.open(number) as file:
                    file.read_into(offset, out.data[place : place + size])
                    self.after_reading(file, number, offset, size)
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
        header = bytearray(len(ranges.header))
        for number, place in zip(ranges.files.tolist(), places.tolist(), strict=True):
            with self.files.open(number) as file:
                count = file.readv(0, (header, out[place : place + ranges.size]))
                self.after_reading(file, number, 0, count)
                if not count == file.stat.size == ranges.stored_size or header != ranges.header:
                    return False
        return True

    def _are_stored(self, files: np.ndarray) -> bool:
        return not self._methods[files].any()

    def _in_archives(self, ranges: ByteRanges) -> ByteRanges | None:
        """Translate ranges, unless a member is not stored, or does not have the size of a file that is read whole."""
        files = ranges.files
        if not self._are_stored(files) or (ranges.header and (self._sizes[files] != ranges.stored_size).any()):
            return None
        return ranges._replace(files=self._archive[files], offsets=self._offsets[files] + ranges.offsets)
