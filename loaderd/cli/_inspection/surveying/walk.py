"""Find the files and stores below a folder, and tell their formats by their names."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from loaderd.errors import DataError, LoaderError
from loaderd.formats.registry import (
    FORMATS,
    MAGIC_BYTES,
    format_beginning_with,
    format_with_extension,
    is_folder_format,
)
from loaderd.storage.archives.names import INTO_ARCHIVE, is_archive_name
from loaderd.storage.registry import open_file, store_for
from loaderd.storage.store import is_hidden

TABLE, ARCHIVE = "table", "archive"  # stand where a file has no format's name

LINE_BYTES = (2**16, 2**24)  # how far the end of a first line is looked for, at first and at most

_TABLES = (".csv", ".tsv")
_COMPRESSED = (".gz", ".bz2", ".xz", ".z")
_READ_COMPRESSED = ("pickle", "jsonl")  # pickles are read through it, and JSON Lines get the remedy
_USUAL_SPELLINGS = {".jfif": ".jpg", ".jpe": ".jpg", ".nc4": ".nc", ".wave": ".wav"}

Entry = tuple[str, str | None]  # a path relative to the root, and its format if it has one


def walk(root: str, start: str, note: Callable[[LoaderError], None]) -> Iterator[Entry]:
    """Yield every visible file or store in the folder or archive at `start`. An archive in an archive is entered.

    Links are followed as patterns do, but never in a cycle.
    """
    pending: list[tuple[str, tuple[str, ...]]] = [(start and f"{start}/", ())]
    while pending:
        prefix, above = pending.pop()
        store = store_for(folder := os.path.join(root, prefix))
        if (resolved := store.resolve(folder)) in above:
            continue
        try:
            folders, files, links = store.list(folder) or ((), (), ())
        except LoaderError as problem:
            note(problem)
            continue
        if prefix and (format := _format_of_folder(prefix[:-1], {*files, *links}.__contains__)):
            yield prefix[:-1], format
            continue
        kinds = dict.fromkeys(folders, True) | dict.fromkeys(files, False)
        kinds |= {name: store.is_reachable_folder(folder + name) for name in links}
        kinds |= dict.fromkeys(filter(is_archive_name, kinds) if is_in_archive(prefix) else (), True)
        entries = sorted(entry for entry in kinds.items() if not is_hidden(entry[0]))
        yield from (entry_of(root, prefix + name) for name, is_folder in entries if not is_folder)
        pending += [(f"{prefix}{name}/", (*above, resolved)) for name, is_folder in reversed(entries) if is_folder]


def is_in_archive(path: str) -> bool:
    """Whether a path or a pattern leads into an archive."""
    return INTO_ARCHIVE.search(path) is not None


def format_of_store(folder: str) -> str | None:
    """Name the format of a folder that is one whole, such as a Zarr store."""
    with suppress(DataError):
        return _format_of_folder(folder, lambda name: store_for(folder).exists(f"{folder}/{name}"))
    return None


def entry_of(root: str, path: str) -> Entry:
    """Tell a file's format by its extension. Only a file without one is asked for its first bytes."""
    if is_archive_name(path):
        return path, ARCHIVE
    stem, extension = os.path.splitext(path.lower())
    if extension in _COMPRESSED:
        inner = format_with_extension(os.path.splitext(stem)[1])
        return path, inner if inner in _READ_COMPRESSED else None
    if extension := _USUAL_SPELLINGS.get(extension, extension):
        return path, TABLE if extension in _TABLES else format_with_extension(extension)
    with suppress(DataError, OSError), open_file(os.path.join(root, path)) as file:
        return path, format_beginning_with(file.read(0, MAGIC_BYTES))
    return path, None


def holds_json_lines(path: str) -> bool:
    """Whether a file's first line is a whole JSON value and more follows, as in JSON Lines and in no document."""
    with suppress(DataError, OSError, ValueError, RecursionError), open_file(path) as file:
        for size in LINE_BYTES:
            first, _, rest = file.read(0, size).lstrip().partition(b"\n")
            if rest.strip():
                return isinstance(json.loads(first), dict | list | str)
    return False


def _format_of_folder(path: str, holds: Callable[[str], bool]) -> str | None:
    """Go by a folder's metadata, or else by its extension: a copy may have lost the hidden files."""
    by_metadata = (name for name, format in FORMATS.items() if any(map(holds, format.metadata_files)))
    by_name = format_with_extension(os.path.splitext(path)[1].lower())
    return next(by_metadata, by_name if by_name and is_folder_format(by_name) else None)
