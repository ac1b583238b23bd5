"""Keep decoded pictures in the decoded cache, although the index has not opened their files and knows no sizes.

    │ directory: a record's offset for each file and reduction, or 0 │ ... │ heap: bytes used │ record │ record │ ... │
    record: │ mark, size of the header │ header │ pixels │

A record is appended to the heap, and its offset is published last. It is never changed, so readers need no lock.
"""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

import msgpack
import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.formats.source import REDUCTIONS
from loaderd.index.decoded_cache_layout import DIRECTORY_ENTRY
from loaderd.index.model import PictureSpace
from loaderd.protocol.parcel import ALIGNMENT, aligned
from loaderd.read.cache.decoded import DecodedCache
from loaderd.system.locks import try_lock, unlock
from loaderd.system.mapping import allocate_pages

_OFFSET = struct.Struct("q")
_RECORD = struct.Struct("qq")


class Header(NamedTuple):
    """What opening a picture's file would tell."""

    layout: Layout  # at its full size
    max_reduction: int
    warnings: dict[str, str]


class CachedPicture(NamedTuple):
    """One file's picture, at each reduction that has been kept."""

    header: Header
    by_reduction: dict[int, np.ndarray]  # read-only views


class PictureCache:
    """One field's part of the decoded cache. A `mark` names the very file that a picture came from."""

    def __init__(self, cache: DecodedCache, space: PictureSpace) -> None:
        self._cache, self._space = cache, space

    def seems_to_hold(self, file: int) -> bool:
        """Guess whether the file is cached, without asking the file system. That is enough to skip a prefetch."""
        return any(self._offsets(file))

    def get(self, file: int, mark: int) -> CachedPicture | None:
        memory, header, by_reduction = self._cache.memory, None, {}
        for reduction, offset in zip(REDUCTIONS, self._offsets(file), strict=True):
            if size := self._header_size(offset, mark):
                start = offset + _RECORD.size
                dtype, shape, full_shape, *rest = msgpack.unpackb(
                    memory.data[start : start + size], use_list=False, unicode_errors="surrogatepass"
                )
                pixels = by_reduction[reduction] = np.ndarray(shape, dtype, memory, aligned(start + size))
                pixels.flags.writeable = False
                header = Header(Layout(pixels.dtype, full_shape), *rest)
        return header and CachedPicture(header, by_reduction)

    def put(self, file: int, mark: int, header: Header, reduction: int, pixels: np.ndarray) -> None:
        """Keep a picture, if there is room and no other worker is doing so."""
        level = REDUCTIONS.index(reduction)
        entry = self._entry(file) + level * _OFFSET.size
        try:
            if not self._cache.is_full and try_lock(self._cache.fd, entry):
                try:
                    is_absent = not self._header_size(self._offsets(file)[level], mark)
                    if is_absent and (offset := self._append(mark, header, pixels)):
                        # A system call, so that no processor sees the offset before the record.
                        os.pwrite(self._cache.fd, _OFFSET.pack(offset), entry)
                finally:
                    unlock(self._cache.fd, entry)
        except OSError:  # memory has run out
            self._cache.lacks_memory = True

    def _entry(self, file: int) -> int:
        return self._space.directory + file * DIRECTORY_ENTRY.size

    def _offsets(self, file: int) -> tuple[int, ...]:
        """Read a file's entry. A look through the map would allocate its page, even in a full cache."""
        return DIRECTORY_ENTRY.unpack(os.pread(self._cache.fd, DIRECTORY_ENTRY.size, self._entry(file)))

    def _header_size(self, offset: int, mark: int) -> int:
        """Return the size of a record's header, or 0 if there is no record or it came from another file."""
        found, size = _RECORD.unpack_from(self._cache.memory.data, offset) if offset else (0, 0)
        return size if found == mark else 0

    def _append(self, mark: int, header: Header, pixels: np.ndarray) -> int | None:
        """Write a record, and return its offset, or None if there is no room."""
        content = pixels.dtype.str, pixels.shape, header.layout.shape, header.max_reduction, header.warnings
        packed = msgpack.packb(content, unicode_errors="surrogatepass")
        head = _RECORD.pack(mark, len(packed)) + packed
        size = aligned(len(head)) + aligned(pixels.nbytes)
        if offset := self._allocate(size):
            allocate_pages(record := self._cache.memory[offset : offset + size])
            record.data[: len(head)] = head
            np.ndarray(pixels.shape, pixels.dtype, record, aligned(len(head)))[...] = pixels
        return offset

    def _allocate(self, size: int) -> int | None:
        fd, heap = self._cache.fd, self._space.heap
        if not (self._cache.make_room(size) and self._cache.locks.acquire(heap)):
            return None
        try:
            used: int = _OFFSET.unpack(os.pread(fd, _OFFSET.size, heap))[0] or ALIGNMENT
            if used + size > self._space.heap_bytes:
                return None
            os.pwrite(fd, _OFFSET.pack(used + size), heap)
            return heap + used
        finally:
            unlock(fd, heap)
