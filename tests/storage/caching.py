"""Jobs that read through a disk cache, and what can be seen of that cache from outside."""

import os
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from loaderd.protocol.requests import DiskCacheSettings
from loaderd.storage.cache.claims import JobFiles
from loaderd.storage.cache.disk import DiskCache
from loaderd.storage.cache.store import CachingStore
from loaderd.storage.traffic import Traffic
from loaderd.system.cache_files import digest
from storage.memory_store import ROOT, MemoryStore


class Source(MemoryStore):
    """A store of random files, which notes the ones that are read."""

    def __init__(self):
        super().__init__(delay_s=0)
        self.contents, self.opened = {}, []

    def add(self, name, count, size):
        """Returns the files' paths. Adding them again gives them other contents."""
        paths = [f"{ROOT}/{name}/{number}" for number in range(count)]
        for path in paths:
            self.contents[path] = np.random.default_rng().bytes(size)
            self.put(path, self.contents[path])
        return paths

    def open(self, path):
        self.opened.append(path)
        return super().open(path)

    def misses(self, store, paths):
        """Read these files through the cache, check their bytes, and return those that came from here."""
        self.opened.clear()
        for path in paths:
            with store.open(path) as file:
                assert file.read(0, file.stat.size) == self.contents[path]
        return {*self.opened}


@contextmanager
def job(base, folder, paths, size=None, traffic=None):
    """A store for one process of a job that reads these paths."""
    files = JobFiles(digest(repr(paths).encode()), lambda: paths)
    with closing(DiskCache(DiskCacheSettings(str(folder), size), files)) as cache:
        yield CachingStore(base, cache, traffic or Traffic())


def entries(folder):
    return sorted(Path(folder).glob("v1-*/?/*"))


def ledger(folder):
    return Path(folder, f"v1-{os.geteuid()}", "ledger")


def on_disk(folder):
    """What `du` would say."""
    return sum(path.stat().st_blocks * 512 for path in Path(folder).rglob("*"))
