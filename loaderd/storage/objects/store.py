"""List, identify and open the objects of one bucket."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from loaderd.errors import DataError
from loaderd.protocol.parcel import portable
from loaderd.protocol.urls import url_scheme
from loaderd.storage.confinement import check_resolved, is_confined
from loaderd.storage.file import Stat, ends_early, first_bytes
from loaderd.storage.objects.catalog import ABSENT, Catalog, Versions, stat_of
from loaderd.storage.objects.connection import Gateway
from loaderd.storage.objects.file import ObjectFile
from loaderd.storage.objects.range_reader import ObjectRangeReader
from loaderd.storage.objects.wire import Version
from loaderd.storage.store import Buffers, FolderEntries, Read, Store, no_such_file
from loaderd.storage.traffic import Traffic


@portable
@dataclass(frozen=True)
class Bucket:
    """A bucket or a web server, the way into it, and the versions of its objects once they have been indexed."""

    url: str  # without a path
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    versions: Versions | None = field(default=None, repr=False)


class ObjectStore(Store):
    """A snapshot of a bucket: each folder is listed once, and each object stays as it was first seen or indexed."""

    range_reader, is_remote = ObjectRangeReader, True

    def __init__(self, bucket: Bucket, traffic: Traffic, patience_s: float) -> None:
        self._bucket, self._prefix, self.catalog = bucket, bucket.url + "/", Catalog(bucket.versions)
        self.gateway = Gateway(bucket.url, bucket.options, traffic, patience_s, is_indexed=bool(bucket.versions))
        self.can_list = url_scheme(bucket.url) not in ("http", "https")
        self._listings: dict[str, FolderEntries | None] = {}

    def indexed(self) -> Bucket:
        """Return the bucket with the versions that have been seen."""
        return replace(self._bucket, versions=self.catalog.versions())

    def list(self, folder: str) -> FolderEntries | None:
        key = self._key(folder)
        if not self.can_list:
            remedy = "Name the files in a table whose columns fill the pattern's placeholders"
            raise DataError(folder, "plain HTTP cannot list a folder", remedy)
        if key not in self._listings:
            for listed, entries in self._list(key).items():
                self._listings.setdefault(listed, entries)
        entries = self._listings[key]
        return entries and FolderEntries([*entries.folders], [*entries.files], [])

    def stat(self, path: str) -> Stat | None:
        return None if (version := self._version(self._key(path))) == ABSENT else stat_of(version)

    def stat_all(self, paths: Sequence[str]) -> Sequence[Stat | None]:
        # The catalog has only keys that `_key` has returned, so a path that is spelled otherwise is not found there.
        keys = list(map(self._key, paths)) if is_confined() else [path.removeprefix(self._prefix) for path in paths]
        return self.catalog.indexed_stats(keys) or super().stat_all(paths)

    def open(self, path: str) -> ObjectFile:
        if (version := self._version(key := self._key(path))) == ABSENT:
            raise no_such_file(path)
        return ObjectFile(path, key, version, self.gateway)

    def read_all(self, reads: Sequence[Read]) -> None:
        ranges = []
        for file, offset, out in reads:
            assert isinstance(file, ObjectFile)
            ranges.append(wanted := file.range(offset, len(out)))
            if wanted[3] - wanted[2] < len(out):
                raise ends_early(file.stat.size)
        self.gateway.call("read", ranges, into=lambda _: [out for _, _, out in reads])

    def read_starts(self, paths: Sequence[str], buffers: Sequence[Buffers]) -> Sequence[int]:
        ranges = [self.open(path).range(0, sum(map(len, own))) for path, own in zip(paths, buffers, strict=True)]
        counts = [stop for *_, stop in ranges]
        views = [view for own, count in zip(buffers, counts, strict=True) for view in first_bytes(own, count)]
        self.gateway.call("read", ranges, into=lambda _: views)
        return counts

    def is_folder(self, path: str) -> bool:
        return self.can_list and super().is_folder(path)

    def resolve(self, path: str) -> str:
        return self._prefix + self._key(path)

    def check_allowed(self, path: str) -> None:
        self._key(path)

    def _key(self, path: str) -> str:
        """Return the key that a path names, if this process may read it."""
        if not (path + "/").startswith(self._prefix):
            remedy = "Make the path relative to root=. Files that lie elsewhere need a dataset of their own"
            raise DataError(path, f"it lies outside {self._bucket.url}, where its dataset's root is", remedy)
        key = posixpath.normpath("/" + path[len(self._prefix) :]).lstrip("/")
        if is_confined():
            check_resolved(path, (self._prefix + key).rstrip("/"))
        return key

    def _version(self, key: str) -> Version:
        if not key:
            return ABSENT
        return self.catalog.get(key) or self.catalog.note(key, Version(*self.gateway.call("head", key) or ABSENT))

    def _list(self, folder: str) -> dict[str, FolderEntries | None]:
        """List a folder, and any of those below it that come along."""
        folders, objects = self.gateway.call("list", prefix := folder and folder + "/")
        listings = {folder: FolderEntries([key[len(prefix) :] for key in folders], [], [])}

        def listing_of(key: str) -> FolderEntries:
            if key not in listings:
                parent, _, name = key.rpartition("/")
                listing_of(parent).folders.append(name)
                listings[key] = FolderEntries([], [], [])
            return listings[key]

        for key, version in objects:
            parent, _, name = max(key, prefix, key=len).rpartition("/")
            listing = listing_of(parent)
            if name:  # or else it is the empty object by which consoles mark a folder
                self.catalog.note(key, Version(*version))
                listing.files.append(name)
        for key in listings:
            self.catalog.note(key and key + "/", ABSENT)
        return {**listings} if folders or objects else {folder: None}
