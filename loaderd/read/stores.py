"""Make the stores that a job reads from."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np

from loaderd.formats.registry import is_folder_format
from loaderd.index.model import FileTable, Index
from loaderd.protocol.requests import DiskCacheSettings
from loaderd.protocol.urls import url_scheme
from loaderd.storage.archives.directory import Method
from loaderd.storage.cache.claims import JobFiles
from loaderd.storage.cache.disk import DiskCache
from loaderd.storage.cache.folder import is_worth_copying
from loaderd.storage.registry import Stores
from loaderd.system.cache_files import DIGEST_BYTES

OUTAGE_SHARE = 0.25  # of a batch's timeout. A worker that ran into that would have the outage blamed on a sample


def open_stores(index: Index | None, disk_cache: DiskCacheSettings | None, timeout_s: float = 0) -> Stores:
    """Return a job's stores. `timeout_s` is its limit for one batch, or 0."""
    buckets, patience_s = index.buckets if index else (), timeout_s * OUTAGE_SHARE or math.inf
    if index and disk_cache:
        tables = [table for part in index.parts for table in part.tables.values() if len(table.files)]
        examples = [table.files[0] for table in tables] + [directory.file for directory in index.archives[:1]]
        caches_local = any(is_worth_copying(path, disk_cache.folder) for path in examples if not url_scheme(path))
        if caches_local or any(map(url_scheme, examples)):
            cache = DiskCache(disk_cache, _job_files(tables, sorted({each.file for each in index.archives})))
            return Stores(buckets, patience_s, cache, caches_local=caches_local)
    return Stores(buckets, patience_s)


def _job_files(tables: list[FileTable], archives: list[str]) -> JobFiles:
    """Describe the files that these fields are read from. An archive stands for its members."""

    def paths() -> Iterator[str]:
        yield from archives
        for table in tables:
            is_own = table.members.entries["method"] == Method.ELSEWHERE if table.members else np.ones(len(table.files))
            yield from map(table.files.__getitem__, np.flatnonzero(is_own).tolist())

    digest = hashlib.sha256(ascii([archives, [table.files.prefix for table in tables]]).encode())
    for table in tables:
        digest.update(table.files.bounds.data)
        digest.update(table.files.blob.data)
    folders = [table.files for table in tables if is_folder_format(table.spec.format)]
    named = frozenset(files[number].rstrip("/") for files in folders for number in range(len(files)))
    return JobFiles(digest.digest()[:DIGEST_BYTES], paths, named)
