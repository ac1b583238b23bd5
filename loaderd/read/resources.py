"""What a reader has to work with."""

from __future__ import annotations

from dataclasses import dataclass, field

from loaderd.read.cache.decoded import DecodedCache
from loaderd.storage.open_files import OpenFiles
from loaderd.storage.prefetch import Prefetcher


@dataclass(frozen=True)
class Resources:
    """In the trainer's own process there are only the files: it may fork, and cannot be replaced if it crashes."""

    files: OpenFiles = field(default_factory=OpenFiles)
    fetcher: Prefetcher | None = None
    cache: DecodedCache | None = None
    shuffle_buffer_fd: int | None = None  # borrowed while the reader is set up

    @staticmethod
    def for_worker() -> Resources:
        return Resources(OpenFiles(), Prefetcher())

    def close_files(self) -> None:
        self.files.close()
        if self.fetcher:
            self.fetcher.engines.close()
