"""Find the buckets that a declaration reads."""

from collections.abc import Iterator, Sequence

from loaderd.errors import DaemonError
from loaderd.protocol.declaration import NO_OPTIONS_WHEN_SHARED, CsvTable, Part
from loaderd.protocol.urls import OBJECT_SCHEMES, bucket_of, url_scheme
from loaderd.storage.confinement import is_confined
from loaderd.storage.objects.store import Bucket
from loaderd.storage.registry import active_stores


def buckets_of(parts: Sequence[Part]) -> list[Bucket]:
    """List the buckets of the parts' roots and tables. A table on another server gets no options."""
    buckets: dict[str, Bucket] = {}
    for part in parts:
        if part.storage_options and is_confined():
            raise DaemonError(NO_OPTIONS_WHEN_SHARED)
        table = part.table.path if isinstance(part.table, CsvTable) else part.table
        for path in part.root, table:
            if isinstance(path, str) and url_scheme(path) in OBJECT_SCHEMES:
                options = part.storage_options if _server_of(part.root) in (_server_of(path), "") else None
                bucket = Bucket(bucket_of(path), options or {})
                if buckets.setdefault(bucket.url, bucket) != bucket:
                    raise ValueError(f"the parts of a dataset that lie in {bucket.url} need the same storage_options")
    return list(buckets.values())


def unversioned_buckets() -> Iterator[str]:
    """Yield a warning for each of the active stores that has been seen to name no version of an object."""
    for url, store in active_stores().buckets.items():
        if store.catalog.has_unversioned:
            yield (
                f"{url} sends neither ETag nor Last-Modified, so a file that is rewritten at the same size would go "
                "unnoticed. Have it send one of them"
            )


def _server_of(path: str) -> str:
    """Return what options are for: a web server, or all buckets of one kind. It is "" for a local path."""
    return bucket_of(path) if path.startswith("http") else url_scheme(path)
