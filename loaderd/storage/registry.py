"""Choose the store for a path."""

from functools import lru_cache

from loaderd.errors import DataError
from loaderd.protocol.declaration import url_scheme
from loaderd.storage.archives.store import ArchiveStore
from loaderd.storage.file import File
from loaderd.storage.local.confinement import is_confined
from loaderd.storage.local.store import LocalStore
from loaderd.storage.store import Store

LOCAL = LocalStore()
STORES: dict[str, Store] = {}  # by the scheme of their URLs
_with_archives = lru_cache(ArchiveStore)  # always the same one, so that fields share their open files


def store_for(path: str) -> ArchiveStore:
    """Return the store that a URL names, and the local one for any other path. Its archives can be entered."""
    if not (scheme := url_scheme(path)):
        return _with_archives(LOCAL)
    if scheme not in STORES or is_confined():  # a shared daemon's roots are local folders
        raise DataError(path, f"loaderd cannot read {scheme}:// URLs", "Mount or copy the data, and name that folder")
    return _with_archives(STORES[scheme])


def open_file(path: str) -> File:
    """Open a file of any store. The caller closes it."""
    return store_for(path).open(path)
