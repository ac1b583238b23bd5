"""Choose a Loader's disk cache from its arguments and the environment, and keep its entries for the Loader's life."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from loaderd.protocol.declaration import Declaration, parts_of
from loaderd.protocol.parcel import parcel_bytes
from loaderd.protocol.requests import DiskCacheSettings
from loaderd.system.cache_files import digest
from loaderd.system.environment import variable
from loaderd_client.argument_checks import size


def choose_disk_cache(
    folder: object, limit: int | str | None, declaration: Declaration | None, address: str | None, workers: int
) -> DiskCacheSettings | None:
    """Return the cache that the loader's own processes are to use, if any. Raises if its folder is unusable."""
    if not (folder is None or folder is False or isinstance(folder, str | os.PathLike)):
        raise TypeError(f"disk_cache must be a folder, or False, not {folder!r:.80}")
    limit = None if limit is None else size("disk_cache_size", limit)
    chosen = variable("LOADERD_DISK_CACHE") if folder is None else folder and os.fsdecode(folder)
    if limit and not chosen and folder is None:
        raise ValueError("disk_cache_size needs a folder: pass disk_cache=, or set LOADERD_DISK_CACHE")
    if not chosen:
        return None
    if address or declaration is None:
        if folder:
            cause = "a shared daemon uses its own, from --disk-cache" if address else "it serves only an ld.dataset"
            warnings.warn(f"disk_cache is ignored: {cause}", stacklevel=3)
        return None
    if limit is None and (text := variable("LOADERD_DISK_CACHE_SIZE")):
        limit = size("LOADERD_DISK_CACHE_SIZE", text)
    if limit == 0:
        return None
    from loaderd.storage.cache.folder import checked_folder

    parts = [replace(part, storage_options=None) for part in parts_of(declaration)]  # not even a hash of credentials
    return DiskCacheSettings(checked_folder(chosen), limit, digest(parcel_bytes(parts)).hex() if workers else "")


def hold_claim(settings: DiskCacheSettings | None) -> Callable[[], None]:
    """Keep the job's entries from being evicted while it has no workers, as between passes. Returns what ends that."""
    if settings is None:
        return lambda: None
    from loaderd.storage.cache.claims import Claim
    from loaderd.storage.cache.folder import make, own_folder

    claim = Claim(folder := own_folder(settings.folder), settings.claim)
    with suppress(OSError):  # the workers will report it
        make(folder)
        claim.hold()
    return claim.release
