"""Environment variables. A blank one counts as unset: job scripts and templates leave many."""

import os


def variable(name: str) -> str | None:
    """Return an environment variable's value, or None if it is unset or blank."""
    value = os.environ.get(name, "")
    return value if value.strip() else None


def count_in(name: str) -> int | None:
    """The whole number that a variable holds, or None."""
    value = os.environ.get(name, "").strip()
    return int(value) if value.isdecimal() else None
