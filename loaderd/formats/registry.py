"""One module a format, each a `Source`. A format's module and its libraries load when it is first used."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import Any

from loaderd.errors import DaemonError, LoaderError, ShortageError
from loaderd.formats.diagnosis import diagnose
from loaderd.formats.source import Source
from loaderd.protocol.declaration import Key
from loaderd.storage.local.confinement import is_confined
from loaderd.storage.local.store import Opened
from loaderd.system.shortage import ExcessiveRequest, can_allocate, shortage_behind

_SOURCES = {
    "npy": "npy:NpySource",
    "h5": "hdf5.source:Hdf5Source",
    "npz": "npz:NpzSource",
    "pickle": "pickles:PickleSource",
    "pt": "pt:PtSource",
    "safetensors": "safetensors:SafetensorsSource",
    "raw": "raw:RawSource",
    "audio": "audio.source:AudioSource",
    "image": "image:ImageSource",
    "shard": "export_shard:ShardSource",
}


@cache
def source_type(format: str) -> type[Source]:
    if format not in _SOURCES:
        raise DaemonError(f"this daemon does not know the format {format!r}. Upgrade it.")
    found: type[Source] = resolve_name(f"loaderd.formats.{_SOURCES[format]}")
    return found


@contextmanager
def reading(format: str, path: str, key: Key = ()) -> Iterator[None]:
    """Whatever a parser or a library raises inside leaves as a DataError that names the file, or as a shortage."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) and can_allocate():
            error = ExcessiveRequest("it asks for more memory than this machine has")
        if (shortage := shortage_behind(error, f"{path} cannot be read")) and shortage is not error:
            raise ShortageError(*shortage.args) from error
        if isinstance(error, LoaderError):
            raise
        raise diagnose(path, "/".join(key), source_type(format).description, error) from error


def open_source(format: str, path: str, options: Mapping[str, Any], opened: Opened | None = None) -> Source:
    """The caller closes it, and uses it inside `reading`."""
    if options.get("trust") and is_confined():
        raise DaemonError("a shared daemon runs no code from files, so it refuses trust=True. Use a private daemon.")
    with reading(format, path):
        return source_type(format)(path, options, opened)


@contextmanager
def opened(format: str, path: str, options: Mapping[str, Any]) -> Iterator[Source]:
    with closing(open_source(format, path, options)) as source, reading(format, path):
        yield source
