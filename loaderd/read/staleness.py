"""Notice that a table or a file of labels has changed. Their values come from the index, so no read would show it."""

import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from loaderd.errors import DataError, ShortageError, printable
from loaderd.formats.opening import open_stamped
from loaderd.index.model import NONE, FileTable, PartIndex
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
    files = table.file[groups[table.is_inlined[groups]]]
    for number in np.unique(files[files != NONE])[:FILES_CHECKED].tolist():
        if _has_changed(table.spec.format, path := table.files[number], tuple(table.stamps[number].tolist())):
            yield f"stale {name}", printable(f"{path} has changed, but '{name}' {_REMEDY}")


def stale_table(part: PartIndex) -> Iterator[tuple[str, str]]:
    """Yield a topic and a warning if the part's table is a file that has changed."""
    for path, stamp in part.table_stamps.items():
        if _has_changed("csv", path, tuple(stamp)):
            yield "stale table", printable(f"{path} has changed, but the dataset {_REMEDY}")


def _has_changed(format: str, path: str, stamp: Stamp) -> bool:
    with suppress(DataError, ShortageError, OSError, EOFError), open_stamped(format, path) as file:
        try:
            file.check_unchanged(stamp)
        except DataError:
            return True
    return False
