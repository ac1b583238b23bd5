"""Small phrases that the parts of the report share."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, such as "1 file" or "1,024 files"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def either(texts: Iterable[str]) -> str:
    """Join the first few distinct texts with "or"."""
    distinct = list(dict.fromkeys(texts))
    return " or ".join(distinct[:4]) + " or others" * (len(distinct) > 4)
