"""Find the buckets that a declaration reads."""

from collections.abc import Sequence

from loaderd.errors import DaemonError
from loaderd.protocol.declaration import NO_OPTIONS_WHEN_SHARED, CsvTable, Part
from loaderd.protocol.urls import OBJECT_SCHEMES, bucket_of, url_scheme
from loaderd.storage.local.confinement import is_confined
from loaderd.storage.objects.store import Bucket


def buckets_of(parts: Sequence[Part]) -> list[Bucket]:
    """List the buckets of the parts' roots and tables. A table in another kind of store gets no options."""
    buckets: dict[str, Bucket] = {}
    for part in parts:
        if part.storage_options and is_confined():
            raise DaemonError(NO_OPTIONS_WHEN_SHARED)
        table = part.table.path if isinstance(part.table, CsvTable) else part.table
        for path in part.root, table:
            if isinstance(path, str) and (scheme := url_scheme(path)) in OBJECT_SCHEMES:
                options = part.storage_options if url_scheme(part.root) in (scheme, "") else None
                bucket = Bucket(bucket_of(path), options or {})
                if buckets.setdefault(bucket.url, bucket) != bucket:
                    raise ValueError(f"the parts of a dataset that lie in {bucket.url} need the same storage_options")
    return list(buckets.values())
