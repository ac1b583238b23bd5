"""The open files, caches and I/O engines that one process's readers share."""

from __future__ import annotations

from dataclasses import dataclass, field

from loaderd.read.cache.decoded import DecodedCache
from loaderd.read.open_sources import OpenSources
from loaderd.storage.open_files import OpenFiles
from loaderd.storage.ranges.prefetch import Prefetcher
from loaderd.storage.registry import Stores


@dataclass(frozen=True)
class Resources:
    """What a process's readers share.

    The default has only open files, as suits the trainer's process: it may fork, and cannot be replaced if it crashes.
    """

    files: OpenFiles = field(default_factory=OpenFiles)
    sources: OpenSources = field(default_factory=OpenSources)
    stores: Stores = field(default_factory=Stores)  # each job has its own, which must be active while it reads
    prefetcher: Prefetcher | None = None
    cache: DecodedCache | None = None
    shuffle_buffer_fd: int | None = None  # borrowed while the reader is set up
    warnings: dict[str, str] = field(default_factory=dict)  # by topic; each dataset's reader has its own

    @staticmethod
    def for_worker() -> Resources:
        return Resources(prefetcher=Prefetcher())

    def close_files(self) -> None:
        """Let the reads that are under way end, and close every file. Each is opened again when it is needed."""
        if self.prefetcher:
            self.prefetcher.drain()
        self.files.close()
        self.sources.close()
        self.stores.close()
