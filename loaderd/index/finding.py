"""Find the files that a field's path names, without opening any."""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice

import numpy as np

from loaderd.formats.access import check_allowed
from loaderd.index.entries import TABLE_ROW, Entries, natural_key
from loaderd.index.model import NONE, Texts
from loaderd.index.patterns import Walker
from loaderd.index.sought import Context, Sought
from loaderd.index.trees import Folders
from loaderd.protocol.declaration import Key
from loaderd.protocol.errors import DataError, examples

NAMES_SORTED = 1000  # of a folder's names, to show the first few where a pattern matches none


def find_files(sought: Sought, context: Context) -> Entries:
    """One entry for each match. With a table, several entries may share a file."""
    paths: dict[str, int] = {}
    rows, files = array("q"), array("q")
    columns = {name: array("q") for name in sought.free_in_path}
    vocabularies = [(column, context.vocabulary.codes(name)) for name, column in columns.items()]
    for row, path, values in _matches(sought, context):
        rows.append(row)
        files.append(NONE if path is None else paths.setdefault(path, len(paths)))
        for (column, known), value in zip(vocabularies, values, strict=True):
            column.append(known.setdefault(value, len(known)))
    if not paths:
        raise _no_match(os.path.join(context.root, sought.spec.path))
    codes = ({TABLE_ROW: rows} if sought.cells else {}) | columns
    unknown, zeros = np.broadcast_to(NONE, len(files)), np.broadcast_to(0, len(files))
    return Entries(
        sought.name,
        sought.spec,
        files=Texts.of(paths).under(context.root),
        stamps=np.zeros((0, 2), np.int64),
        keys=Texts.of([""]),
        layouts=[],
        held=np.zeros(0, np.uint8),
        codes={name: np.asarray(column) for name, column in codes.items()},
        file=np.asarray(files),
        key=zeros,
        layout=unknown,
        offset=unknown,
        is_held=np.broadcast_to(False, len(files)),
        first=zeros,
    )


def _matches(sought: Sought, context: Context) -> Iterator[tuple[int, str | None, tuple[str, ...]]]:
    """The table row, the path (None if absent) and the free placeholders' values of each match."""
    walker, exists, absent = Walker(Folders(context.root)), _existence_test(context.root), []
    has_free, has_stars = bool(sought.free_in_path), sought.path.has_stars

    def candidates(cells: dict[str, str]) -> Iterable[tuple[Key, tuple[str, ...], bool]]:
        if has_free or has_stars:
            return walker.walk(sought.path.filled(cells))
        return [((sought.path.text(cells),), (), False)]

    for row in range(context.table.length if sought.cells else 1):
        cells, matched = sought.cells_of(row), False
        for segments, values, was_listed in candidates(cells):
            path = "/".join(segments)
            if was_listed or exists(path):
                matched = True
                yield row, path, values
        if not matched and sought.spec.missing is None:
            absent.append(sought.path.text(cells))
        elif not matched and not has_free:
            yield row, None, ()
    if absent and sought.cells:
        raise DataError(
            os.path.join(context.root, absent[0]),
            f"the table lists {len(absent):,} file(s) for '{sought.name}' that do not exist: "
            + examples(map(repr, absent), len(absent)),
            "Check root= and the pattern, drop those rows, or give the field a missing= value",
        )


def _existence_test(root: str) -> Callable[[str], bool]:
    check_folder = cache(check_allowed)  # resolving a path is slow, and each file is checked again when it is opened

    @cache
    def exists(path: str) -> bool:
        folder, _, name = (path := os.path.join(root, path)).rpartition("/")
        check_folder(folder or "/")
        return bool(name) and os.path.lexists(path)  # an empty cell names no file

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
