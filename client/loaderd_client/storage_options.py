"""Turn `storage_options` into plain data. No message here shows a value, since any may be a credential."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any


def plain_storage_options(options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return a copy of the options that can cross to another process, or None if there are none."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}")
    return _plain("storage_options", options or {}, is_retry=False) or None


def _plain(name: str, value: Any, *, is_retry: bool) -> Any:
    if isinstance(value, Mapping):
        return {
            str(key): _plain(f"{name}[{key!r}]", item, is_retry=is_retry or key == "retry_config")
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, timedelta):
        return value.total_seconds() if is_retry else f"{value // timedelta(milliseconds=1)}ms"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, int | float) or (isinstance(value, str | bytes) and not is_retry):
        return value
    wanted = "a number or a timedelta" if is_retry else "text, a number or a dict, since another process uses it"
    raise TypeError(f"{name} must be {wanted}, not a {type(value).__name__}")
