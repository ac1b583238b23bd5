"""Open every data file below a path, and note what it holds or why it cannot be read."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import NamedTuple

from loaderd.cli._inspection.lexicon import HELD_OUT, TRAINING, words
from loaderd.cli._inspection.surveying import rows, tokens
from loaderd.cli._inspection.surveying.sampling import split_alike
from loaderd.cli._inspection.surveying.sparse import traits_of_sparse_files, with_sparse_matrices
from loaderd.cli._inspection.surveying.values import Contents, Note, Values, keyed_values, raw_array, variables
from loaderd.cli._inspection.surveying.walk import (
    ARCHIVE,
    TABLE,
    Entry,
    entry_of,
    format_of_store,
    holds_json_lines,
    walk,
)
from loaderd.errors import DataError, LoaderError, ShortageError, examples
from loaderd.formats.opening import opened
from loaderd.formats.registry import FORMATS, is_folder_format
from loaderd.formats.source import Source
from loaderd.protocol.messages import Progress
from loaderd.protocol.urls import url_scheme
from loaderd.storage.registry import store_for, with_ends_prefetched
from loaderd.system.paths import absolute
from loaderd_client.progress import ProgressBar

TEXTS = ("text", "json")  # these are data only beside samples of their names, or where there is nothing else
ARCHIVE_FACTOR = 4  # archives count only if they are this many times as large as the files beside them
DISK_BLOCK_BYTES = 4096  # are added for each file, so that an archive's headers do not tip the balance

_ANNOTATIONS = (".txt", ".xml", ".json")  # as YOLO, Pascal VOC and COCO keep their boxes
_PAPERWORK = {"readme", "license", "licence", "notes", "requirements", "info", "infos", "config", "meta", "metadata"}
_TOKENIZERS = {"vocab", "vocabulary", "tokenizer"}
_CORPORA = {"token", "tokens", "tokenized", "corpus", *TRAINING, *HELD_OUT}
_FILES_PROBED = 4  # of a kind, to tell what they hold

Describe = Callable[[Source, str, Note], Values]
_DESCRIBERS: dict[str, Describe] = {
    "parquet": rows.columns,
    "arrow": rows.columns,
    "zarr": variables,
    "jsonl": rows.keys_of_lines,
    "text": rows.lines_of_text,
    tokens.RAW: raw_array,
}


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
    ignored: dict[str, str | None] = field(default_factory=dict)  # their formats, by path
    annotations: list[str] = field(default_factory=list)  # the files that may be such
    problems: list[LoaderError] = field(default_factory=list)
    lacking: Counter[tuple[str, str]] = field(default_factory=Counter)  # files, by format and the library's absence
    size: int = 0
    unopened: int = 0  # of the files, which have the contents of others
    options: dict[str, dict[str, object]] = field(default_factory=dict)  # to open files with, by format
    doubts: list[str] = field(default_factory=list)  # on what the files hold

    @property
    def broken_paths(self) -> set[str]:
        return {problem.path for problem in self.problems if isinstance(problem, DataError)}

    def note(self, problem: LoaderError) -> None:
        if isinstance(problem, ShortageError):  # such as an outage, which says nothing of the data
            raise problem
        problem.__cause__ = problem.__context__ = None  # their frames would keep each file's contents alive
        self.problems.append(problem.with_traceback(None))

    def add(self, entries: Sequence[Entry]) -> None:
        """Read the data files among these, and list the others."""
        for path, format in entries:
            if format == TABLE:
                self.tables.append(path)
            else:
                self.ignored[path] = format
                self.annotations += [path] * path.lower().endswith(_ANNOTATIONS)
        self.read([path for path, format in entries if format not in (None, TABLE, ARCHIVE, *TEXTS)])

    def read(self, paths: Sequence[str], describe: Describe | None = None) -> list[FoundFile]:
        """Open files that were ignored so far, or in a bucket a sample. Returns those that need no missing library."""
        if not url_scheme(self.root):
            return self._open(paths, describe)
        before, groups = len(self.files), list(split_alike(paths))
        sampled = {file.path: file for file in self._open([path for own, _ in groups for path in own], describe)}
        for sample, rest in groups:
            files = [sampled[path] for path in sample if path in sampled and sampled[path].contents]
            # The sizes of pictures and sounds decide nothing about the number of samples.
            if files and (FORMATS[files[0].format].medium or len({file.contents for file in files}) == 1):
                self._take_for_alike(rest, files)
            else:
                self._open(rest, describe)
        by_path = {file.path: file for file in self.files[before:]}
        self.files[before:] = [by_path[path] for path in paths if path in by_path]
        return self.files[before:]

    def ignored_of(self, *formats: str) -> list[str]:
        return [path for path, format in self.ignored.items() if format in formats]

    def _take_for_alike(self, paths: Sequence[str], examples: Sequence[FoundFile]) -> None:
        for path, example in zip(paths, cycle(examples)):
            del self.ignored[path]
            self.files.append(example._replace(path=path))
        self.size += _disk_bytes(self.root, paths) - DISK_BLOCK_BYTES * len(paths)
        self.unopened += len(paths)

    def _open(self, paths: Sequence[str], describe: Describe | None) -> list[FoundFile]:
        known: dict[Contents | None, Contents | None] = {}  # most files are alike, and then share one description
        before = len(self.files)
        with closing(ProgressBar()) as bar:
            for done, path in enumerate(with_ends_prefetched(paths, partial(os.path.join, self.root))):
                bar.show(Progress(self.root, done, len(paths)))
                format = str(self.ignored.pop(path))
                try:
                    contents = self._contents(path, format, describe or _DESCRIBERS.get(format, keyed_values))
                except LoaderError as problem:
                    if type(problem) is LoaderError:
                        self.lacking[format, str(problem)] += 1
                        continue
                    self.note(problem)
                    contents = None
                self.files.append(FoundFile(path, format, known.setdefault(contents, contents)))
        return self.files[before:]

    def _contents(self, path: str, format: str, describe: Describe) -> Contents | None:
        with opened(format, os.path.join(self.root, path), self.options.get(format, {})) as source:
            self.size += source.file.stat.size
            contents = tuple(describe(source, format, self.note))
        if is_folder_format(format):  # its chunks are not listed
            self.size += sum(value.layout.nbytes for _, value in contents if value)
        if describe in (keyed_values, variables) and len(contents) > 1:
            contents = with_sparse_matrices(contents)
        return None if contents == (((), None),) else contents


def survey(path: str) -> Survey:
    """Survey a folder, or one file or store. A table stands for its folder, where the files that it names lie."""
    path = _checked_url(path) if url_scheme(path) else absolute(path)
    is_folder = store_for(path).is_reachable_folder(path)
    store = format_of_store(path) if is_folder else None
    found = Survey(path if is_folder and not store else os.path.dirname(path))
    name = os.path.basename(path)
    if path == found.root:
        found.add(list(walk(found.root, "", found.note)))
    elif (entry := (name, store) if store else entry_of(found.root, name))[1] == TABLE:
        found.add([entry, *(other for other in walk(found.root, "", found.note) if other[1] != TABLE)])
    else:
        found.add([entry])
        _read_texts(found, found.ignored_of(*TEXTS))
    _enter_archives(found)
    _mark_sparse_files(found)
    _read_tokens(found)
    if not (found.files or found.lacking or found.tables):
        _read_texts(found, [text for text in found.ignored_of(*TEXTS) if not _says(text, _PAPERWORK)])
    return found


def _says(path: str, wanted: set[str]) -> bool:
    return bool(words(os.path.splitext(os.path.basename(path))[0]) & wanted)


def _read_texts(found: Survey, paths: Sequence[str]) -> None:
    """Read texts and documents as data. Files called .json often hold JSON Lines."""
    for sample, rest in split_alike([path for path in paths if found.ignored[path] == "json"]):
        if any(holds_json_lines(os.path.join(found.root, path)) for path in sample[:_FILES_PROBED]):
            found.ignored.update(dict.fromkeys(sample + rest, "jsonl"))
    found.read(paths)


def _mark_sparse_files(found: Survey) -> None:
    traits = traits_of_sparse_files(file.path for file in found.files if file.format == "npy")
    for at, file in enumerate(found.files):
        if file.path in traits and file.contents and (value := file.contents[0][1]):
            found.files[at] = file._replace(contents=(((), value._replace(traits=frozenset([traits[file.path]]))),))


def _read_tokens(found: Survey) -> None:
    """Read files without a header as tokens, if there is no other data or they are named so and outweigh it."""
    paths = [path for path in found.ignored if path.lower().endswith(tokens.EXTENSION)]
    about = _PAPERWORK | _TOKENIZERS
    if paths and (others := [file.path for file in found.files if not _says(file.path, about)]):
        paths = [path for path in paths if _says(path, _CORPORA) or f"{os.path.splitext(path)[0]}.idx" in found.ignored]
        if paths and _disk_bytes(found.root, paths) <= found.size + DISK_BLOCK_BYTES * len(others):
            listed = examples(paths, len(paths))
            found.doubts.append(f"{listed} may hold tokens, and the rest be their source. Inspect such a file alone.")
            return
    if not paths:
        return
    beside = [*((file.path, file.format) for file in found.files), *found.ignored.items()]
    described = [(path, str(format)) for path, format in beside if format in ("pickle", "json") and _says(path, about)]
    vocabulary = tokens.vocabulary_in(found.root, described[:_FILES_PROBED])
    for path in sorted(paths, key=lambda path: not _says(path, TRAINING))[:_FILES_PROBED]:
        with suppress(DataError):  # reading it reports that
            if guess := tokens.token_format(found.root, path, vocabulary):
                found.options[tokens.RAW] = guess.options
                found.doubts += [guess.doubt] * bool(guess.doubt)
                found.ignored.update(dict.fromkeys(paths, tokens.RAW))
                found.read(paths)
                return


def _checked_url(url: str) -> str:
    """Raise DataError if there is nothing to survey, or no way in."""
    store = store_for(url)
    if store.can_list:
        if not store.exists(url):
            raise DataError(url, "there is no such object or folder", "Check the URL, and the endpoint")
    elif not (store.stat(url) and entry_of(*os.path.split(url))[1]):  # a server may answer for a folder with a page
        cause = "it is no data file or archive, and plain HTTP cannot list a folder"
        raise DataError(url, cause, "Give the URL of one file or archive")
    return url


def _enter_archives(found: Survey) -> None:
    """Survey the archives, unless they are likely to be the downloads from which the other files were unpacked."""
    if not (archives := found.ignored_of(ARCHIVE)):
        return
    unread = [path for path, format in found.ignored.items() if format != ARCHIVE]
    beside = found.size + DISK_BLOCK_BYTES * len(found.files) + _disk_bytes(found.root, unread)
    if not found.files or _disk_bytes(found.root, archives) >= ARCHIVE_FACTOR * beside:
        for archive in archives:
            del found.ignored[archive]
        found.add([entry for archive in archives for entry in walk(found.root, archive, found.note)])


def _disk_bytes(root: str, paths: Sequence[str]) -> int:
    total = 0
    for path in (os.path.join(root, path) for path in paths):
        with suppress(DataError):  # a broken link takes none
            total += DISK_BLOCK_BYTES + stat.size if (stat := store_for(path).stat(path)) else 0
    return total
