"""Find the files that a field's path names, without opening any."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import islice
from operator import itemgetter

import numpy as np

from loaderd.formats.access import check_allowed
from loaderd.index.entries import TABLE_ROW, Entries, natural_key
from loaderd.index.model import NONE, Texts
from loaderd.index.patterns import Walker
from loaderd.index.sought import Context, Sought
from loaderd.index.trees import Folders
from loaderd.protocol.errors import DataError, examples

NAMES_SORTED = 1000  # of a folder's names, to show the first few where a pattern matches none


def find_files(sought: Sought, context: Context) -> Entries:
    """One entry for each match. With a table, several entries may share a file."""
    rows, paths, values = _matches(sought, context)
    if sought.cells:
        numbers: dict[str, int] = {}
        files = np.array([NONE if path is None else numbers.setdefault(path, len(numbers)) for path in paths], np.int64)
        distinct = list(numbers)
    else:
        distinct = [path for path in paths if path is not None]
        files = np.arange(len(distinct))
    if not distinct:
        raise _no_match(os.path.join(context.root, sought.spec.path))
    codes = {TABLE_ROW: np.array(rows)} if sought.cells else {}
    for at, name in enumerate(sought.free_in_path):
        codes[name] = context.vocabulary.encode(name, map(itemgetter(at), values))
    unknown, zeros = np.broadcast_to(NONE, len(files)), np.broadcast_to(0, len(files))
    return Entries(
        sought.name,
        sought.spec,
        files=Texts.of(distinct).under(context.root),
        stamps=np.zeros((0, 2), np.int64),
        keys=Texts.of([""]),
        layouts=[],
        held=np.zeros(0, np.uint8),
        codes=codes,
        file=files,
        key=zeros,
        layout=unknown,
        offset=unknown,
        is_held=np.broadcast_to(False, len(files)),
        first=zeros,
    )


def _matches(sought: Sought, context: Context) -> tuple[list[int], list[str | None], list[tuple[str, ...]]]:
    """For each match: its row of the table, its path (None if absent) and the free placeholders' values."""
    walker, exists, absent = Walker(Folders(context.root)), _existence_test(context.root), []
    has_free = bool(sought.free_in_path)
    rows: list[int] = []
    paths: list[str | None] = []
    values: list[tuple[str, ...]] = []
    for row in range(context.table.length if sought.cells else 1):
        cells = sought.cells_of(row)
        if has_free or sought.path.has_stars:
            for matches in walker.walk(sought.path.filled(cells)):
                found = matches.paths()
                if matches.were_listed or exists(found[0]):
                    paths += found
                    values += matches.values
        elif exists(path := sought.path.text(cells)):
            paths.append(path)
        if len(paths) == len(rows) and sought.spec.missing is None:
            absent.append(sought.path.text(cells))
        elif len(paths) == len(rows) and not has_free:
            paths.append(None)
        rows += [row] * (len(paths) - len(rows))
    if absent and sought.cells:
        raise DataError(
            os.path.join(context.root, absent[0]),
            f"the table lists {len(absent):,} file(s) for '{sought.name}' that do not exist: "
            + examples(map(repr, absent), len(absent)),
            "Check root= and the pattern, drop those rows, or give the field a missing= value",
        )
    return rows, paths, values


def _existence_test(root: str) -> Callable[[str], bool]:
    @cache
    def allowed(folder: str) -> str:
        """Resolving a path is slow, and each file is checked anyway when it is opened."""
        check_allowed(folder := os.path.join(root, folder))
        return folder

    @lru_cache(maxsize=1024)  # a table that lists rows or keys names the same few files over and over
    def exists(path: str) -> bool:
        folder, slash, name = path.rpartition("/")
        return bool(name) and os.path.lexists(allowed(folder + slash) + name)  # an empty cell names no file

    return exists


def _no_match(pattern: str) -> DataError:
    folder = os.path.dirname(pattern)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    check_allowed(folder)
    with os.scandir(folder) as listing:
        names = sorted((entry.name for entry in islice(listing, NAMES_SORTED)), key=natural_key)
    return DataError(
        pattern,
        f"no file matches this; {folder} holds {examples(names, len(names)) or 'nothing'}",
        "Check the pattern, and root= if the pattern is relative",
    )
