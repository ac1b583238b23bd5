"""Open every data file below a path, and note what it holds or why it cannot be read."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from loaderd.arrays.layout import Layout
from loaderd.errors import DataError, LoaderError
from loaderd.formats.opening import opened, reading
from loaderd.formats.registry import MAGIC_BYTES, format_beginning_with, format_with_extension
from loaderd.formats.source import Source
from loaderd.protocol.declaration import Key
from loaderd.protocol.messages import Progress
from loaderd.storage.registry import open_file, store_for
from loaderd.storage.store import is_hidden
from loaderd.system.paths import absolute
from loaderd_client.progress import ProgressBar

KEY_DEPTH = 8  # containers may hold themselves
KEY_LIMIT = 2_000_000  # in one file

_TABLES = (".csv", ".tsv")
_COMPRESSED = (".gz", ".bz2", ".xz", ".z")  # only pickles are read through these
_USUAL_SPELLINGS = {".jfif": ".jpg", ".jpe": ".jpg", ".nc4": ".nc", ".wave": ".wav"}
_ANNOTATIONS = (".txt", ".xml", ".json")  # as YOLO, Pascal VOC and COCO keep their boxes


class FoundValue(NamedTuple):
    """One value in a surveyed file."""

    layout: Layout
    is_plain: bool  # whether part of it can be read without decoding
    traits: frozenset[str]  # the topics of its file's warnings, such as "exif", and "palette" if it has one


Contents = tuple[tuple[Key, FoundValue | None], ...]  # None for a value that is broken


class FoundFile(NamedTuple):
    """One data file, with the keys and values in it."""

    path: str  # relative to the root
    format: str
    contents: Contents | None  # None if the whole file is broken


@dataclass
class Survey:
    """All that was found below one folder: data files, tables, ignored files and problems."""

    root: str
    files: list[FoundFile] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)  # by extension
    annotations: list[str] = field(default_factory=list)  # the ignored files that may be such
    problems: list[LoaderError] = field(default_factory=list)
    size: int = 0

    def note(self, problem: LoaderError) -> None:
        problem.__cause__ = problem.__context__ = None  # their frames would keep each file's contents alive
        self.problems.append(problem.with_traceback(None))


def survey(path: str) -> Survey:
    """Survey a folder or one file. A table stands for its folder, where the files that it names lie."""
    path = absolute(path)
    found = Survey(path if store_for(path).is_reachable_folder(path) else os.path.dirname(path))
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
                found.annotations += [relative] * relative.lower().endswith(_ANNOTATIONS)
            elif format == "table":
                found.tables.append(relative)
            else:
                contents = _contents(found, relative, format)
                found.files.append(FoundFile(relative, format, known.setdefault(contents, contents)))
    return found


def _walk(found: Survey) -> Iterator[str]:
    """Yield the relative path of every visible file. Links are followed as patterns do, but never in a cycle."""
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        prefix, above = pending.pop()
        store = store_for(folder := os.path.join(found.root, prefix))
        if (resolved := store.resolve(folder)) in above:
            continue
        try:
            folders, files, links = store.list(folder) or ((), (), ())
        except LoaderError as problem:
            found.note(problem)
            continue
        kinds = dict.fromkeys(folders, True) | dict.fromkeys(files, False)
        kinds |= {name: store.is_reachable_folder(folder + name) for name in links}
        entries = sorted(entry for entry in kinds.items() if not is_hidden(entry[0]))
        yield from (prefix + name for name, is_folder in entries if not is_folder)
        pending += [(f"{prefix}{name}/", (*above, resolved)) for name, is_folder in reversed(entries) if is_folder]


def _format_of(root: str, path: str) -> str | None:
    """Name a file's format, or "table", by its extension. Only a file without one is asked for its first bytes."""
    stem, extension = os.path.splitext(path.lower())
    if extension in _COMPRESSED:
        return "pickle" if format_with_extension(os.path.splitext(stem)[1]) == "pickle" else None
    if extension := _USUAL_SPELLINGS.get(extension, extension):
        return "table" if extension in _TABLES else format_with_extension(extension)
    with suppress(DataError, OSError), open_file(os.path.join(root, path)) as file:
        return format_beginning_with(file.read(0, MAGIC_BYTES))
    return None


def _contents(found: Survey, path: str, format: str) -> Contents | None:
    try:
        with opened(format, os.path.join(found.root, path), {}) as source:
            found.size += source.file.stat.size
            contents = tuple(_values(found, source, format))
    except LoaderError as problem:
        found.note(problem)
        return None
    return None if contents == (((), None),) else contents


def _values(found: Survey, source: Source, format: str) -> Iterator[tuple[Key, FoundValue | None]]:
    pending: deque[Key] = deque([()])
    traits = _traits_of_picture(source) if format == "image" else frozenset()
    for _ in range(KEY_LIMIT):
        key = pending.popleft()
        try:
            with reading(format, source.path, key):
                stored = source.locate(key)
                is_array = stored is not None and stored.layout.dtype is not None
                is_leaf = is_array or len(key) >= (KEY_DEPTH if source.key_depth is None else source.key_depth)
                children = [] if is_leaf else [(*key, name) for name in source.children(key)]
        except DataError as problem:
            found.note(problem)
            yield key, None
        else:
            pending += children
            if stored is not None and not children:
                yield key, FoundValue(stored.layout, stored.offset is not None or stored.inlined is not None, traits)
        if not pending:
            return
    raise source.error(f"it has over {KEY_LIMIT:,} keys, too many to inspect", "Declare its fields yourself")


def _traits_of_picture(source: Source) -> frozenset[str]:
    from loaderd.formats.image.source import ImageSource

    has_palette = isinstance(source, ImageSource) and source.stored_mode == "P"
    return frozenset([*source.warnings, *["palette"] * has_palette])
