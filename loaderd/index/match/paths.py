"""Find the files that a field's path names, without opening any."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import chain, compress, islice
from operator import itemgetter

import numpy as np

from loaderd.errors import DataError, examples
from loaderd.formats.registry import is_folder_format, metadata_files
from loaderd.index.match.aliases import find_aliases
from loaderd.index.match.entries import TABLE_ROW, Entries, natural_key
from loaderd.index.match.near_misses import respellings
from loaderd.index.match.query import FieldQuery, MatchContext
from loaderd.index.match.table import FILL_OR_MISSING
from loaderd.index.model import NONE, Texts
from loaderd.index.patterns.namespaces import Folders
from loaderd.index.patterns.syntax import ANY_DEPTH, Pattern, names_archive
from loaderd.index.patterns.walker import PatternWalker
from loaderd.storage.archives.names import is_archive_name
from loaderd.storage.file import STAMP_LENGTH
from loaderd.storage.registry import store_for

NAMES_SORTED = 1000  # of a folder's names, to show the first few where a pattern matches none


def find_files(query: FieldQuery, context: MatchContext) -> Entries:
    """Return an entry for each file that the field's path matches. With a table, several may share a file."""
    rows, paths, values = _matches(query, context)
    if query.cells:
        numbers: dict[str, int] = {}
        files = np.array([NONE if path is None else numbers.setdefault(path, len(numbers)) for path in paths], np.int64)
        distinct = list(numbers)
    else:
        distinct = [path for path in paths if path is not None]
        files = np.arange(len(distinct))
    if not distinct:
        first = {name: cells[0] for name, cells in query.cells.items() if cells[0]}  # shows how cells are spelled
        raise _no_match(os.path.join(context.root, query.path.text(first) if first else query.spec.path))
    codes = {TABLE_ROW: np.array(rows)} if query.cells else {}
    for at, name in enumerate(query.free_in_path):
        codes[name] = context.vocabulary.encode(name, map(itemgetter(at), values))
    unknown, zeros = np.broadcast_to(NONE, len(files)), np.broadcast_to(0, len(files))
    return Entries(
        query.name,
        query.spec,
        files=Texts.of(distinct).under(context.root),
        stamps=np.zeros((0, STAMP_LENGTH), np.int64),
        dependencies={},
        keys=Texts.of([""]),
        layouts={},
        inlined=np.zeros(0, np.uint8),
        codes=codes,
        file=files,
        key=zeros,
        layout=unknown,
        offset=unknown,
        is_inlined=np.broadcast_to(False, len(files)),
        first=zeros,
    )


def _matches(query: FieldQuery, context: MatchContext) -> tuple[list[int], list[str | None], list[tuple[str, ...]]]:
    """For each match: its row of the table, its path (None if absent) and the free placeholders' values."""
    folders = Folders(context.root, _file_suffix(query), metadata_files(query.spec.format))
    count, walker = context.table.length if query.cells else 1, PatternWalker(folders)
    rows, paths, values, unlisted = _candidates(query, query.path, range(count), walker)
    if nowhere := folders.absent(unlisted):
        exists = [path not in nowhere for path in paths]
        rows, paths, values = [*compress(rows, exists)], [*compress(paths, exists)], [*compress(values, exists)]
    lacking = np.flatnonzero(np.bincount(np.array(rows, np.int64), minlength=count) == 0).tolist()
    if lacking and query.cells and query.spec.missing is None:
        raise _not_found(query, context, lacking)
    if passed_over := folders.passed_over:
        if any(map(names_archive, query.path.segments[:-1])) and (lost := [*filter(is_archive_name, passed_over)]):
            raise passed_over[min(lost)]
        first = passed_over[min(passed_over)]
        context.warnings.append(f"{len(passed_over):,} broken link(s) are taken for files, not folders; first: {first}")
    context.aliases[query.name] = find_aliases(folders, rows, paths)
    folders.note_extensions_beside(nowhere)
    for respelled in respellings(query.path, folders.extensions):
        _, others, _, unlisted = _candidates(query, respelled, lacking if query.cells else [0], walker)
        found = {*others} - folders.absent(unlisted)
        if unlisted:  # where names ignore case, a file that was found is found under this spelling too
            found -= {f"{path.rpartition('.')[0]}.{respelled.extension}" for path in paths}
        context.near_misses |= dict.fromkeys((os.path.join(context.root, path) for path in found), query.spec.path)
    absent = [] if query.free_in_path else lacking
    return rows + absent, [*paths, *[None] * len(absent)], values


def _file_suffix(query: FieldQuery) -> str | None:
    """The ending by which a folder is taken for a file: a broken one, which `missing=` would take for absent."""
    if is_folder_format(query.spec.format):
        return ""
    is_filled = query.spec.missing is not None and ANY_DEPTH not in query.path.segments  # `**` looks inside it
    return f".{query.path.extension}" if is_filled and query.path.extension else None


def _candidates(
    query: FieldQuery, pattern: Pattern, table_rows: Sequence[int], walker: PatternWalker
) -> tuple[list[int], list[str], list[tuple[str, ...]], list[str]]:
    """Like `_matches`, but include paths that no listing has shown to exist. The last list repeats those."""
    if not (query.free_in_path or pattern.has_stars):
        paths = [pattern.text(query.cells_of(row)) for row in table_rows]
        return list(table_rows), paths, [], paths
    rows, paths, values, unlisted = [], [], [], []
    for number, matches in walker.walk(pattern.filled(query.cells_of(row)) for row in table_rows):
        paths += (found := matches.paths())
        rows += [table_rows[number]] * len(found)
        values += matches.values
        if not matches.were_listed:
            unlisted += found
    return rows, paths, values, unlisted


def _not_found(query: FieldQuery, context: MatchContext, rows: list[int]) -> DataError:
    context.table.check_filled(rows[0], query.path.names, f"'{query.name}' has no file there", FILL_OR_MISSING)
    absent = (f"{query.path.text(query.cells_of(row))!r} in {context.table.place(row)}" for row in rows)
    return DataError(
        os.path.join(context.root, query.path.text(query.cells_of(rows[0]))),
        f"the table lists {len(rows):,} file(s) for '{query.name}' that do not exist: {examples(absent, len(rows))}",
        "Check root= and the pattern, drop those rows, or give the field a missing= value",
    )


def _no_match(pattern: str) -> DataError:
    store, folder = store_for(pattern), os.path.dirname(pattern)
    while not store.is_reachable_folder(folder + "/") and folder != (above := os.path.dirname(folder)):
        folder = above
    names = sorted(islice(chain(*store.list(folder) or ()), NAMES_SORTED), key=natural_key)
    return DataError(
        pattern,
        f"no file matches this; {folder} holds {examples(names, len(names)) or 'nothing'}",
        "Check the pattern, and root= if the pattern is relative",
    )
