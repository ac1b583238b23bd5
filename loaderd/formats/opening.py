"""Open a file as a Source, and turn whatever goes wrong while it is read into an error that names it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any

from loaderd.arrays.layout import Layout
from loaderd.errors import DaemonError, DataError, LoaderError, examples
from loaderd.formats.diagnosis import diagnose
from loaderd.formats.records import BadValue
from loaderd.formats.registry import FORMATS, is_folder_format, source_type
from loaderd.formats.source import Source
from loaderd.protocol.declaration import Key
from loaderd.storage.confinement import is_confined
from loaderd.storage.file import File, MemoryFile
from loaderd.storage.registry import open_file, store_for
from loaderd.storage.store import no_such_file
from loaderd.system.shortage import ExcessiveRequest, can_allocate, shortage_behind


@contextmanager
def reading(format: str, path: str, key: Key = (), content: MemoryFile | None = None) -> Iterator[None]:
    """Turn whatever a parser or a library raises inside into a DataError that names the file, or a ShortageError.

    `content` is the file, if it has been read already.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) and can_allocate():
            error = ExcessiveRequest("it asks for more memory than this machine has")
        if (shortage := shortage_behind(error, f"{path} cannot be read")) and shortage is not error:
            raise type(shortage)(*shortage.args) from error
        if isinstance(error, LoaderError):
            raise
        if isinstance(error, BadValue):
            raise DataError(path, str(error), error.remedy, "/".join(key)) from error
        raise diagnose(path, "/".join(key), format, error, content) from error


def open_source(format: str, path: str, options: Mapping[str, Any], file: File | None = None) -> Source:
    """Open a path, or take over `file`. The caller closes the source, and uses it inside `reading`."""
    if options.get("trust") and is_confined():
        raise DaemonError("a shared daemon runs no code from files, so it refuses trust=True. Use a private daemon.")
    with reading(format, path, content=file if isinstance(file, MemoryFile) else None):
        kind = source_type(format)
        if file is None or ((kind.opens_path or is_folder_format(format)) and isinstance(file, MemoryFile)):
            file = open_stamped(format, path)
        return kind(file, options)


@contextmanager
def opened(format: str, path: str, options: Mapping[str, Any]) -> Iterator[Source]:
    """Open a source for one block, which runs inside `reading`."""
    with closing(open_source(format, path, options)) as source, reading(format, path):
        yield source


def stored_layout(format: str, path: str, options: Mapping[str, Any], key: Key = ()) -> Layout:
    """Open a file to find the layout of one value."""
    with opened(format, path, options) as source:
        return source.locate_existing(key).layout


def open_stamped(format: str, path: str) -> File:
    """Open the file whose stamp the index keeps for a path: that file itself, or the one that stands for a folder."""
    if not is_folder_format(format):
        return open_file(path)
    names, store = FORMATS[format].metadata_files, store_for(path)
    store.check_allowed(path)
    for name in names:
        if store.stat(metadata := os.path.join(path, name)):
            return store.open(metadata)
    if not store.exists(path):
        raise no_such_file(path)
    cause = f"it is not {FORMATS[format].description}, which is a folder with one of {', '.join(names)}"
    if found := sorted(chain(*store.list(path) or ())):
        cause += f"; it holds {examples(found, len(found))}"
    raise DataError(path, cause, "Name the folder that has it. A copy must include the hidden files")
