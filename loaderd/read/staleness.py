"""Notice that a table or a file of labels has changed. Their values come from the index, so no read would show it."""

import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from loaderd.errors import DataError, ShortageError, printable
from loaderd.formats.opening import open_stamped, opened
from loaderd.formats.registry import is_folder_format
from loaderd.index.model import NONE, FileTable, PartIndex, key_from_text
from loaderd.storage.file import Stamp

FILES_CHECKED = 4  # at each look, since a field may have a file for each sample
INTERVAL_S = 1.0
_REMEDY = "keeps the values that were indexed. To get the new ones, declare the dataset again and make a new Loader."


class StalenessWatch:
    """Says when to look at such files: as an epoch begins, and once a second."""

    def __init__(self) -> None:
        self._epoch, self._next_look = NONE, 0.0

    def is_due(self, epoch: int) -> bool:
        if (now := time.monotonic()) < self._next_look and epoch == self._epoch:
            return False
        self._epoch, self._next_look = epoch, now + INTERVAL_S
        return True


def stale_labels(name: str, table: FileTable, groups: np.ndarray) -> Iterator[tuple[str, str]]:
    """Yield a topic and a warning for each changed file among a few that these groups' inlined values came from."""
    groups = groups[table.is_inlined[groups] & (table.file[groups] != NONE)]
    for group in groups[np.unique(table.file[groups], return_index=True)[1][:FILES_CHECKED]].tolist():
        path, stamp = table.files[number := table.file.item(group)], tuple(table.stamps[number].tolist())
        if _has_changed(table.spec.format, path, stamp) or _has_changed_in_folder(table, path, group):
            yield f"stale {name}", printable(f"{path} has changed, but '{name}' {_REMEDY}")


def stale_table(part: PartIndex) -> Iterator[tuple[str, str]]:
    """Yield a topic and a warning if the part's table is a file that has changed."""
    for path, stamp in part.table_stamps.items():
        if _has_changed("csv", path, tuple(stamp)):
            yield "stale table", printable(f"{path} has changed, but the dataset {_REMEDY}")


def _has_changed_in_folder(table: FileTable, path: str, group: int) -> bool:
    if is_folder_format(table.spec.format):
        with suppress(DataError, ShortageError), opened(table.spec.format, path, table.spec.options) as source:
            source.indexed = table.dependencies.get(path, {})
            return source.has_changed(key_from_text(table.keys[table.key.item(group)]))
    return False


def _has_changed(format: str, path: str, stamp: Stamp) -> bool:
    with suppress(DataError, ShortageError, OSError, EOFError), open_stamped(format, path) as file:
        try:
            file.check_unchanged(stamp)
        except DataError:
            return True
    return False
