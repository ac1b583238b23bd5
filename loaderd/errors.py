"""The errors that users see, and how they cross a process boundary."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

EXAMPLES_SHOWN = 3


class LoaderError(Exception):
    """The base of every error that loaderd raises about data or daemons."""


class DaemonError(LoaderError):
    """The daemon cannot be reached, or cannot do the job."""


class ShortageError(DaemonError):
    """The machine lacks descriptors, threads, memory or locks. Users see it as a DaemonError."""


class OutageError(ShortageError):
    """A bucket cannot be read, and has been waited for already."""


class DataError(LoaderError):
    """A file cannot be read, or does not hold what the declaration says.

    The message reads "<path>, key '<key>': <cause>. <remedy>.", with unprintable characters escaped.

    Args:
        path: The file, pattern or table at fault.
        cause: What is wrong with it, without a final period.
        remedy: What the user can do about it, without a final period.
        key: The place inside the file, or the table's column, if the fault lies in one.

    Attributes:
        path: As given, not escaped, so that a program can open or exclude the file.
        cause: As given.
        remedy: As given.
        key: As given, or None if it was empty.
    """

    def __init__(self, path: str, cause: str, remedy: str, key: str | None = None) -> None:
        place = f"{path}, key '{key}'" if key else path
        super().__init__(printable(f"{place}: {cause}. {remedy}."))
        self.path, self.cause, self.remedy, self.key = path, cause, remedy, key or None

    def __reduce__(self) -> tuple[Any, ...]:
        return DataError, (self.path, self.cause, self.remedy, self.key), self.__dict__


def printable(text: str) -> str:
    """Escape what a terminal or a log would act on. File names may hold any byte."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def examples(items: Iterable[object], count: int, most: int = EXAMPLES_SHOWN) -> str:
    """Join the first `most` of `count` items for an error message, and say how many more there are."""
    shown = "; ".join(map(str, islice(items, most)))
    return shown if count <= most else f"{shown}; and {count - most:,} more"


_PORTABLE: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (DataError, DaemonError, LoaderError, IndexError, ValueError, TypeError)
}


def error_to_wire(error: Exception) -> list[str]:
    """Encode an error as plain strings, so that reading one from a shared daemon runs no code.

    An error of a type that `error_from_wire` does not know becomes a DaemonError.
    """
    if isinstance(error, DataError):
        return ["DataError", error.path, error.cause, error.remedy, error.key or ""]
    if isinstance(error, DaemonError):
        return ["DaemonError", str(error)]
    if type(error) in _PORTABLE.values():
        return [type(error).__name__, str(error)]
    return ["DaemonError", f"a worker failed with {type(error).__name__}: {error}"]


def error_from_wire(wire: list[str]) -> Exception:
    """Rebuild the exception that `error_to_wire` encoded."""
    return _PORTABLE[wire[0]](*wire[1:])
