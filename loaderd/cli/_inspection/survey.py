"""Open every data file below a path, and note what it holds or why it cannot be read."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from loaderd.arrays.layout import Layout
from loaderd.errors import DataError, LoaderError
from loaderd.formats.registry import opened, reading
from loaderd.formats.source import Source
from loaderd.index.match.trees import is_hidden
from loaderd.protocol.declaration import Key
from loaderd.protocol.messages import Progress
from loaderd.storage.local.store import open_file, unreachable
from loaderd_client.progress import ProgressBar

KEY_DEPTH = 8  # containers may hold themselves
KEY_LIMIT = 2_000_000  # in one file

_EXTENSIONS = {
    "npy": ".npy",
    "npz": ".npz",
    "h5": ".h5 .hdf5 .hdf .he5 .h5ad .nc .mat",
    "pickle": ".pkl .pickle .p .joblib",
    "pt": ".pt .pth",
    "safetensors": ".safetensors",
    "audio": ".wav .flac .ogg .opus .mp3 .aif .aiff",
    "image": ".jpg .jpeg .png .bmp .gif .tif .tiff .webp .ppm .pgm",
    "table": ".csv .tsv",
}
_FORMATS = {extension: format for format, listed in _EXTENSIONS.items() for extension in listed.split()}
_COMPRESSED = (".gz", ".bz2", ".xz", ".z")  # only pickles are read through these
_SIGNATURES = {b"\x93NUMPY": "npy", b"\x89HDF\r\n": "h5"} | {bytes([0x80, n]): "pickle" for n in range(2, 6)}
_OPTIONS: dict[str, dict[str, object]] = {
    "audio": {"rate": None, "mono": False},
    "image": {"mode": "RGB", "size": None},
}
_KEY_DEPTHS = {"npy": 0, "npz": 1}  # their fields take no deeper key


class FoundValue(NamedTuple):
    layout: Layout
    is_plain: bool  # whether part of it can be read without decoding


Contents = tuple[tuple[Key, FoundValue | None], ...]  # None for a value that is broken


class FoundFile(NamedTuple):
    path: str  # relative to the root
    format: str
    contents: Contents | None  # None if the whole file is broken


@dataclass
class Survey:
    root: str
    files: list[FoundFile] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)  # by extension
    problems: list[LoaderError] = field(default_factory=list)
    size: int = 0

    def note(self, problem: LoaderError) -> None:
        problem.__cause__ = problem.__context__ = None  # their frames would keep each file's contents alive
        self.problems.append(problem.with_traceback(None))


def survey(path: str) -> Survey:
    """A table stands for its folder, where the files that it names lie."""
    path = os.path.abspath(path)
    found = Survey(path if os.path.isdir(path) else os.path.dirname(path))
    if path == found.root:
        paths = list(_walk(found))
    elif _format_of(found.root, name := os.path.basename(path)) == "table":
        paths = [name, *(other for other in _walk(found) if _format_of(found.root, other) != "table")]
    else:
        paths = [name]
    known: dict[Contents | None, Contents | None] = {}  # most files are alike, and then share one description
    with closing(ProgressBar()) as bar:
        for done, relative in enumerate(paths):
            bar.show(Progress(found.root, done, len(paths)))
            format = _format_of(found.root, relative)
            if format is None:
                found.ignored[os.path.splitext(relative)[1]] += 1
            elif format == "table":
                found.tables.append(relative)
            else:
                contents = _contents(found, relative, format)
                found.files.append(FoundFile(relative, format, known.setdefault(contents, contents)))
    return found


def _walk(found: Survey) -> Iterator[str]:
    """Follows links as patterns do, but never into a folder that it is already in."""
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        prefix, above = pending.pop()
        folder = os.path.realpath(os.path.join(found.root, prefix))
        if folder in above:
            continue
        try:
            with os.scandir(folder) as listing:
                entries = sorted((entry.name, _is_folder(entry)) for entry in listing if not is_hidden(entry.name))
        except OSError as error:
            found.note(unreachable(os.path.join(found.root, prefix), error))
            continue
        yield from (prefix + name for name, is_folder in entries if not is_folder)
        pending += [(f"{prefix}{name}/", (*above, folder)) for name, is_folder in reversed(entries) if is_folder]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # is_dir raises for a link to itself


def _format_of(root: str, path: str) -> str | None:
    """The extension decides. Only a file without one is asked for its first bytes."""
    stem, extension = os.path.splitext(path.lower())
    if extension in _COMPRESSED:
        return "pickle" if _FORMATS.get(os.path.splitext(stem)[1]) == "pickle" else None
    if extension:
        return _FORMATS.get(extension)
    try:
        fd, _ = open_file(os.path.join(root, path))
        with open(fd, "rb") as file:
            head = file.read(8)
    except (DataError, OSError):
        return None
    return next((format for signature, format in _SIGNATURES.items() if head.startswith(signature)), None)


def _contents(found: Survey, path: str, format: str) -> Contents | None:
    try:
        with opened(format, os.path.join(found.root, path), _OPTIONS.get(format, {})) as source:
            found.size += source.status.st_size
            contents = tuple(_values(found, source, format))
    except LoaderError as problem:
        found.note(problem)
        return None
    return None if contents == (((), None),) else contents


def _values(found: Survey, source: Source, format: str) -> Iterator[tuple[Key, FoundValue | None]]:
    pending: deque[Key] = deque([()])
    for _ in range(KEY_LIMIT):
        key = pending.popleft()
        try:
            with reading(format, source.path, key):
                stored = source.locate(key)
                is_array = stored is not None and stored.layout.dtype is not None
                is_leaf = is_array or len(key) >= _KEY_DEPTHS.get(format, KEY_DEPTH)
                children = [] if is_leaf else [(*key, name) for name in source.children(key)]
        except DataError as problem:
            found.note(problem)
            yield key, None
        else:
            pending += children
            if stored is not None and not children:
                yield key, FoundValue(stored.layout, stored.offset is not None or stored.held is not None)
        if not pending:
            return
    raise source.error(f"it has over {KEY_LIMIT:,} keys, too many to inspect", "Declare its fields yourself")
