"""An export's manifest, which alone says what has been committed. Every later release must read every version."""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from loaderd.errors import DataError
from loaderd.formats.export_shard import stored_dtype
from loaderd.protocol.urls import url_scheme
from loaderd.storage.registry import store_for
from loaderd.system.shortage import shortage_behind

NAME = "export.json"
FORMAT = "loaderd-export"
VERSION = 2  # its files are as in 1, but it recognises its dataset better, and its JSON values are read verbatim
STEM_LENGTH = 64
_NOT_IN_STEMS = re.compile(r"[^a-z0-9_]")


@dataclass(frozen=True)
class FieldSchema:
    """How one exported field is stored."""

    stem: str  # of its files' names
    type: str  # a dtype, "text", "bytes" or "json"
    shape: tuple[int | None, ...]  # of a sample; None for an axis whose length varies


@dataclass(frozen=True)
class ExportPosition:
    """How far an export has come, which is where it continues."""

    state: dict[str, Any]  # the loader's
    batches: int = 0
    draws: str = ""  # a digest of what a sampler has drawn so far


@dataclass(frozen=True)
class Manifest:
    """The content of export.json: an export's settings, its fields, and how much is committed."""

    settings: dict[str, str]
    position: ExportPosition
    finished: bool = False
    samples: int = 0
    shards: int = 0
    fields: dict[str, FieldSchema] = field(default_factory=dict)
    version: int = VERSION  # an export is continued in the version that it was begun in

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": self.version, **asdict(self)}, indent=1).encode()

    @staticmethod
    def read(folder: Path | str) -> Manifest:
        """Read a folder's manifest. One that is absent, damaged or too new is a DataError."""
        path = os.path.join(folder, NAME)
        try:
            content = json.loads(_content_of(path))
            if content["format"] != FORMAT:
                raise ValueError(f"its format is {content['format']!r}")
            if content["version"] not in range(1, VERSION + 1):
                cause = f"the export has format version {content['version']}, and this loaderd reads up to {VERSION}"
                raise DataError(path, cause, "Upgrade loaderd")
            return _parsed(content)
        except OSError as error:
            if shortage := shortage_behind(error, f"{path} cannot be read"):
                raise shortage from None
            cause = f"its {NAME} cannot be read: {error.strerror}"
            raise DataError(str(folder), cause, "Name a folder that ld.export wrote") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"it is damaged, or not the manifest of an export ({type(error).__name__}: {error})"
            raise DataError(path, cause, "Restore it, or export to a new folder") from None


def shard_label(number: int) -> str:
    return f"{number:06}"


def shard_name(stem: str, label: str) -> str:
    return f"{stem}-{label}.npy"


def new_stem(name: str, taken: Collection[str]) -> str:
    """Make an unused stem for a field's file names, which is safe in any file system and in a pattern."""
    stem = _NOT_IN_STEMS.sub("_", name.lower())[:STEM_LENGTH] or "_"
    return f"{stem}-{len(taken)}" if stem in taken else stem


def _content_of(path: str) -> bytes:
    if not url_scheme(path):
        return Path(path).read_bytes()
    if (store := store_for(path)).stat(path) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    with store.open(path) as file:
        return file.read(0, file.stat.size)


def _parsed(content: dict[str, Any]) -> Manifest:
    fields = {name: FieldSchema(f["stem"], f["type"], tuple(f["shape"])) for name, f in content["fields"].items()}
    for schema in fields.values():
        if not re.fullmatch(r"[a-z0-9_-]+", schema.stem) or stored_dtype(schema.type).hasobject:
            raise ValueError(f"no field can be {schema}")
    finished, samples, shards = content["finished"], content["samples"], content["shards"]
    if (type(finished), type(samples), type(shards)) != (bool, int, int) or not bool(samples) <= shards <= samples:
        raise ValueError(f"finished={finished!r}, samples={samples!r} and shards={shards!r} do not fit together")
    settings, position = dict(content["settings"]), ExportPosition(**content["position"])
    return Manifest(settings, position, finished, samples, shards, fields, content["version"])
