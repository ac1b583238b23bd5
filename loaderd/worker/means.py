"""What a reader has to work with."""

from __future__ import annotations

from dataclasses import dataclass, field

from loaderd.worker.cache import DecodedCache
from loaderd.worker.fetching import Fetcher
from loaderd.worker.files import OpenFiles


@dataclass(frozen=True)
class Means:
    """In the trainer's own process there are only the files: it may fork, and cannot be replaced if it crashes."""

    files: OpenFiles = field(default_factory=OpenFiles)
    fetcher: Fetcher | None = None
    cache: DecodedCache | None = None
    window_fd: int | None = None  # borrowed while the reader is set up

    def close_files(self) -> None:
        self.files.close()
        if self.fetcher:
            self.fetcher.engines.close()
