"""A file object for libsndfile, which can show it a corrected header in place of the file's own."""

import os
from dataclasses import dataclass
from typing import Any

from loaderd.formats.watched_reads import WatchedReads
from loaderd.storage.file import File


@dataclass
class MendedFile:
    """A file object over `size` bytes from `start` on: zeros past the file's end, and `patch` laid over the header.

    Call the library inside `with mended.reads`, which raises if a read has failed.
    """

    file: File
    start: int
    size: int
    patch: bytes = b""
    patch_offset: int = 0
    position: int = 0

    def __post_init__(self) -> None:
        self.reads = WatchedReads(self.file)

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: max(0, self.size - self.position)]
        stored = max(0, min(len(out), self.file.stat.size - self.start - self.position))
        self.reads.read_into(self.start + self.position, out[:stored])
        out[stored:] = bytes(len(out) - stored)
        for at, byte in enumerate(self.patch, self.patch_offset - self.position):
            if 0 <= at < len(out):
                out[at] = byte
        self.position += len(out)
        return len(out)
