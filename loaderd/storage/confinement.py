"""Confine a shared daemon's workers to the folders and buckets that it serves."""

import os
from collections.abc import Iterable

from loaderd.errors import DataError
from loaderd.protocol.urls import url_scheme

_roots: tuple[str, ...] = ()  # each with a trailing slash; none in a process that may read anywhere


def confine(roots: Iterable[str]) -> None:
    """From now on, let this process read only what resolves under one of `roots`."""
    global _roots
    _roots = tuple(os.path.join(root if url_scheme(root) else os.path.realpath(root), "") for root in roots)


def is_confined() -> bool:
    return bool(_roots)


def check_allowed(path: str) -> None:
    """Raise DataError for a local path outside the roots: a folder, or a file that a library opens itself."""
    if _roots:
        check_resolved(path, os.path.realpath(path))


def check_resolved(path: str, resolved: str) -> None:
    """Like `check_allowed`, for a path whose links have been followed or a URL whose dots have."""
    if not (resolved + "/").startswith(_roots):
        raise DataError(
            path,
            f"it lies outside the folders that this daemon serves ({', '.join(_roots)})",
            "Start the daemon with a --root that contains it",
        )
