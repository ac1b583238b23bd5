"""Environment variables. A blank one counts as unset: job scripts and templates leave many."""

from __future__ import annotations

import os


def variable(name: str) -> str | None:
    value = os.environ.get(name, "")
    return value if value.strip() else None


def count_in(name: str) -> int | None:
    """The whole number that a variable holds."""
    if (value := variable(name)) is None:
        return None
    if not value.strip().isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(value)
