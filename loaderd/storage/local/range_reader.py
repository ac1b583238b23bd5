"""Choose how each range of a local file travels: through the page cache, from a map, past the cache, or on a thread."""

import errno
from collections.abc import Callable
from functools import partial

import numpy as np

from loaderd.storage.file import File
from loaderd.storage.local.aio import ReadQueue
from loaderd.storage.local.direct import SECTOR_BYTES, start_direct_reads
from loaderd.storage.local.mapped import MAPPED_FILES_LIMIT, ROW_BYTES_LIMIT, MappedFiles
from loaderd.storage.local.page_cache import Evictor, is_bypassing, resident_part
from loaderd.storage.ranges.file_list import FileList
from loaderd.storage.ranges.prefetch import Arrival, Prefetch, Prefetcher, Reads, Wait
from loaderd.storage.ranges.reader import ByteRanges, Pieces, RangeReader


class LocalRangeReader(RangeReader):
    """Adds two ways to read: from memory maps for small cached rows, and direct for what does not fit in memory."""

    def __init__(
        self, files: FileList, prefetcher: Prefetcher | None, resident_share: Callable[[], float], *, holds_many: bool
    ) -> None:
        super().__init__(files, prefetcher, resident_share, holds_many=holds_many)
        self._resident_share, self._evictor = resident_share, Evictor()
        self._sectors = list(SECTOR_BYTES)  # none once the file system has refused them all
        self._accepted: set[int] = set()  # the alignments with which a read has worked
        is_mappable = prefetcher is not None and holds_many and len(files.paths) <= MAPPED_FILES_LIMIT
        self._mapped = MappedFiles(files.stamps[:, 0].clip(0)) if is_mappable else None

    def prefetch_blocks(
        self, files: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, sizes: np.ndarray | int, *, is_buffered: bool
    ) -> None:
        if is_buffered:
            firsts, lasts = resident_part(files, firsts, lasts, self.bypass_share())
        if (asked := firsts <= lasts).any():
            super().prefetch_blocks(files[asked], firsts[asked], (lasts + sizes)[asked], 0, is_buffered=is_buffered)

    def bypass_share(self) -> float:
        return 1 - self._resident_share()

    def bypassing(self, files: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return np.asarray(is_bypassing(files, offsets, self.bypass_share()))

    def after_reading(self, file: File, number: int, offset: int, size: int) -> None:
        if file.fd is not None and (share := self.bypass_share()):
            self._evictor.after_reading(file.fd, number, offset, size, share)

    def _start(self, ranges: ByteRanges, own_rows: int) -> list[Prefetch]:
        if self._is_in_blocks or not self.bypass_share():
            return super()._start(ranges, own_rows)
        bypassing, is_own = self.bypassing(ranges.files, ranges.offsets), np.arange(len(ranges.files)) < own_rows
        return [
            *self._on_threads(ranges, np.flatnonzero(~is_own & ~bypassing)),
            *self._on_threads(ranges, np.flatnonzero(~is_own & bypassing), self.after_reading),
            *self._direct(ranges, np.flatnonzero(is_own & bypassing)),
        ]

    def _start_bypassing(self, ranges: ByteRanges) -> list[Prefetch]:
        direct = [] if self.latency.is_high else self._direct(ranges, np.arange(len(ranges.files)))
        return direct or super()._start_bypassing(ranges)

    def _direct(self, ranges: ByteRanges, chosen: np.ndarray) -> list[Prefetch]:
        if not (self._prefetcher and self._sectors and len(chosen)):
            return []
        start = partial(self._start_direct, self._prefetcher)
        files, offsets, size = ranges.files, ranges.offsets, ranges.stored_size
        return [self._prefetcher.start(start, chosen, files, offsets, size, self._sectors[0])]

    def _start_direct(self, prefetcher: Prefetcher, reads: Reads, memory: np.ndarray) -> Wait:
        after = partial(self._evictor.after_bypassing, share=self.bypass_share())
        return start_direct_reads(prefetcher.engine(ReadQueue), self.files, after, reads, memory)

    def _finish(self, started: Prefetch, accept: Callable[[Arrival], bool]) -> bool:
        try:
            is_whole = super()._finish(started, accept)
        except OSError as error:
            if started.alignment in self._sectors and self._is_refusal(error, started.alignment):
                self._sectors.remove(started.alignment)
            return False
        self._accepted.add(started.alignment)
        return is_whole

    def _is_refusal(self, error: OSError, sector: int) -> bool:
        """Whether an error means that direct reads with this sector size will never work.

        Sandboxes refuse with any code, but from the start. A later error is the disk's, and may pass.
        """
        return error.errno != errno.ENODATA and (error.errno == errno.EINVAL or sector not in self._accepted)

    def _read_pieces(self, pieces: Pieces, out: np.ndarray, places: np.ndarray) -> None:
        # A page that is mapped for a single row costs more than reading that row.
        is_worth_mapping = pieces.sizes.max() <= ROW_BYTES_LIMIT and (self._is_in_blocks or self._cache_hits.is_proven)
        if not (self._mapped and is_worth_mapping and self._gather(self._mapped, pieces, out, places)):
            super()._read_pieces(pieces, out, places)

    def _gather(self, mapped: MappedFiles, pieces: Pieces, out: np.ndarray, places: np.ndarray) -> bool:
        touched = np.bincount(pieces.files).nonzero()[0]
        try:
            for number in mapped.lacking(touched):
                self.files.check_unchanged([number])
                fd = self.files.get(number).fd
                assert fd is not None
                mapped.add(number, fd)
        except OSError:  # some file systems cannot map, and address space may be limited
            self._mapped = None
            return False
        mapped.gather(pieces.files, pieces.offsets, out, places, pieces.sizes)
        self.files.check_unchanged(touched.tolist())
        return True
