"""A model of the page cache, driven by the calls that forked workers make.

The real one cannot be asserted on: the kernel drops pages when it likes, and on a tmpfs never.
"""

import fcntl
import mmap
import os

import numpy as np

from loaderd.storage.local import aio, mapped

PAGE = mmap.PAGESIZE
FOLIO_PAGES = 2 * 2**20 // PAGE
ABSENT, ALONE, IN_FOLIO, MAPPED = range(4)  # what a page can be


class PageCache:
    """The pages of these files that Linux would hold if it never ran short. It starts empty."""

    def __init__(self, monkeypatch, paths):
        self._files = {_identity(path): _shared_bytes(-(-path.stat().st_size // PAGE)) for path in paths}
        self._maps = {}
        for owner, name, note in (
            (os, "pread", lambda fd, size, offset: self._read(fd, offset, size)),
            (os, "preadv", lambda fd, buffers, offset: self._read(fd, offset, sum(map(len, buffers)))),
            (os, "posix_fadvise", self._advise),
            (aio.ReadQueue, "submit", self._submit),
            (mapped.MappedFiles, "add", self._map),
            (mapped.MappedFiles, "gather", self._gather),
        ):
            monkeypatch.setattr(owner, name, _noting(getattr(owner, name), note))

    def fill(self):
        """Cache everything in large folios, as another program does that reads the files from start to end."""
        for pages in self._files.values():
            pages[:] = IN_FOLIO

    def cached_bytes(self, stripe_bytes):
        """Count what is cached of each stripe of each file."""
        step, files = stripe_bytes // PAGE, self._files.values()
        return [PAGE * np.count_nonzero(pages[at : at + step]) for pages in files for at in range(0, len(pages), step)]

    def _pages(self, fd):
        return self._files.get(_identity(fd), np.zeros(0, np.uint8))

    def _read(self, fd, offset, size):
        if not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            _load(_touched(self._pages(fd), offset, size))

    def _submit(self, _queue, _submission, fds, offsets, _places, sizes, _needed):
        for read in zip(fds.tolist(), offsets.tolist(), sizes.tolist(), strict=True):
            self._read(*read)

    def _advise(self, fd, offset, size, advice):
        pages = self._pages(fd)
        size = size or len(pages) * PAGE
        if advice == os.POSIX_FADV_WILLNEED:
            _load(_touched(pages, offset, size))
        elif advice == os.POSIX_FADV_DONTNEED:
            _drop(pages, -(-offset // PAGE), (offset + size) // PAGE)

    def _map(self, maps, file, fd):
        self._maps[maps, file] = self._pages(fd)

    def _gather(self, maps, files, offsets, _out, _places, sizes):
        for file, offset, size in zip(files.tolist(), offsets.tolist(), sizes.tolist(), strict=True):
            _touched(self._maps[maps, file], offset, size)[:] = MAPPED


def _touched(pages, offset, size):
    return pages[offset // PAGE : -(-(offset + size) // PAGE)]


def _load(pages):
    pages[pages == ABSENT] = ALONE


def _drop(pages, first, stop):
    """The kernel keeps a page that is mapped, and a folio that reaches beyond the range."""
    inside = pages[first:stop]
    inside[inside == ALONE] = ABSENT
    for start in range(-(-first // FOLIO_PAGES) * FOLIO_PAGES, min(stop, len(pages)), FOLIO_PAGES):
        folio = pages[start : start + FOLIO_PAGES]
        if start + len(folio) <= stop and MAPPED not in folio:
            folio[:] = ABSENT


def _identity(path_or_fd):
    status = os.stat(path_or_fd)
    return status.st_dev, status.st_ino


def _shared_bytes(count):
    return np.frombuffer(mmap.mmap(-1, count), np.uint8)


def _noting(real, note):
    def call(*arguments):
        result = real(*arguments)
        note(*arguments)
        return result

    return call
