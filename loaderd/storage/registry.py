"""Choose the store for a path."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import TypeVar

from loaderd.errors import DataError, LoaderError
from loaderd.protocol.urls import OBJECT_SCHEMES, bucket_of, url_scheme
from loaderd.storage.archives.store import ArchiveStore
from loaderd.storage.cache.disk import DiskCache
from loaderd.storage.cache.store import CachingStore
from loaderd.storage.concurrent_calls import batches
from loaderd.storage.confinement import is_confined
from loaderd.storage.file import File
from loaderd.storage.local.store import LocalStore
from loaderd.storage.objects.file import LEAST_WINDOW_BYTES, WHOLE_BYTES
from loaderd.storage.objects.store import Bucket, ObjectStore
from loaderd.storage.objects.wire import Version
from loaderd.storage.store import Store
from loaderd.storage.traffic import Traffic

PREFETCHED_FILES = 128

T = TypeVar("T")

LOCAL = LocalStore()
STORES: dict[str, Store] = {}  # by the scheme of their URLs; only those that are the same for every dataset
_with_archives = lru_cache(ArchiveStore)  # always the same one, so that fields share their open files


class Stores:
    """One dataset's stores in one process. Two datasets may see a bucket with other credentials, or at other times.

    An outage is waited out for at most `patience_s`. Reads of URLs go through `disk_cache`, and with `caches_local`
    those of local paths too.
    """

    def __init__(
        self,
        buckets: Iterable[Bucket] = (),
        patience_s: float = math.inf,
        disk_cache: DiskCache | None = None,
        *,
        caches_local: bool = False,
    ) -> None:
        self.traffic, self.disk_cache = Traffic(), disk_cache
        self._enter = lru_cache(partial(_cached, disk_cache, self.traffic)) if disk_cache else _with_archives
        self._local = self._enter(LOCAL) if caches_local else _with_archives(LOCAL)
        self.buckets = {bucket.url: ObjectStore(bucket, self.traffic, patience_s) for bucket in buckets}
        self._entered = {
            url: (self._enter if disk_cache else ArchiveStore)(store) for url, store in self.buckets.items()
        }

    def active(self) -> AbstractContextManager[None]:
        """Have `store_for` choose among these stores during a block. What it prefetches is under way by its end."""
        is_usual = not (self.buckets or self.disk_cache) and _active.get() is _NO_BUCKETS
        return nullcontext() if is_usual else self._activated()  # which costs a small batch some percent

    @contextmanager
    def _activated(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
        for store in self.buckets.values():
            store.gateway.flush()

    def close(self) -> None:
        """Close the connections. Each is made again when it is needed."""
        for store in self.buckets.values():
            store.gateway.close()

    def news(self) -> dict[str, dict[str, Version]]:
        """Return the versions seen in each bucket since the last call, for another process to `learn`."""
        return {url: store.catalog.news() for url, store in self.buckets.items()}

    def learn(self, news: dict[str, dict[str, Version]]) -> None:
        for url, versions in news.items():
            for key, version in versions.items():
                self.buckets[url].catalog.note(key, version)

    def for_path(self, path: str) -> ArchiveStore:
        if not (scheme := url_scheme(path)):
            return self._local
        if store := self._entered.get(bucket_of(path)):
            return store
        if scheme in OBJECT_SCHEMES:
            raise DataError(path, "it lies outside its dataset's bucket", "Name that bucket in root=")
        if scheme not in STORES or is_confined():
            known = ", ".join(f"{each}://" for each in OBJECT_SCHEMES)
            raise DataError(path, f"loaderd cannot read {scheme}:// URLs", f"Use one of {known}, or mount the data")
        return self._enter(STORES[scheme])


def _cached(cache: DiskCache, traffic: Traffic, base: Store) -> ArchiveStore:
    return ArchiveStore(CachingStore(base, cache, traffic))


_NO_BUCKETS = Stores()
_active = ContextVar("stores", default=_NO_BUCKETS)


@contextmanager
def using(buckets: Iterable[Bucket]) -> Iterator[Stores]:
    """Read these buckets during a block, and leave nothing open."""
    with closing(Stores(buckets)) as stores, stores.active():
        yield stores


def reaching(location: str) -> AbstractContextManager[Stores]:
    """Like `using`, for the bucket that a path may lie in. Its credentials come from the environment."""
    return using([Bucket(bucket_of(location))] if url_scheme(location) in OBJECT_SCHEMES else [])


def active_stores() -> Stores:
    return _active.get()


def store_for(path: str) -> ArchiveStore:
    """Return the store that a URL names, and the local one for any other path. Its archives can be entered."""
    return _active.get().for_path(path)


def open_file(path: str) -> File:
    """Open a file of any store. The caller closes it."""
    return store_for(path).open(path)


def with_ends_prefetched(items: Iterable[T], path_of: Callable[[T], str]) -> Iterator[T]:
    """Yield the items, whose files are about to be parsed one by one. In a bucket, their ends are fetched together."""
    for some in batches(items, PREFETCHED_FILES):
        for path in filter(url_scheme, map(path_of, some)):
            with suppress(LoaderError), open_file(path) as file:  # parsing will report it
                end_bytes = LEAST_WINDOW_BYTES if file.stat.size > WHOLE_BYTES else file.stat.size
                for start in {0, file.stat.size - end_bytes}:
                    file.prefetch(start, end_bytes)
        yield from some
