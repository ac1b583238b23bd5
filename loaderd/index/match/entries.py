"""What one field's patterns matched, before it is paired with the other fields."""

from __future__ import annotations

import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.errors import DataError
from loaderd.index.model import NONE, RecordTable, Texts, key_from_text
from loaderd.protocol.declaration import FileField

# Placeholders of our own, marked by a character that no user's name begins with.
OWN = "\0"
TABLE_ROW = OWN + "table"  # the row of the table that an entry was matched for
LIST_ROW = OWN + "row"  # the place of an item in a list, which is paired with other fields' rows
STARS = OWN + "*"  # followed by which pattern: all that its stars matched

_DIGITS = re.compile(r"[0-9]+")


class Vocabulary:
    """Numbers the values of each placeholder, so that fields are paired on integers."""

    def __init__(self) -> None:
        self._codes: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def texts(self, name: str) -> list[str]:
        """Return a placeholder's values, in the order of their codes."""
        return list(self._codes[name])

    def encode(self, name: str, texts: Iterable[str]) -> np.ndarray:
        codes = self._codes[name]
        return np.array([codes.setdefault(text, len(codes)) for text in texts], np.int64)

    def natural_rank(self, name: str, codes: np.ndarray) -> np.ndarray:
        """Rank these codes by the natural order of their texts. A table's rows keep their own order."""
        if name == TABLE_ROW:
            return codes
        order = _natural_order(self.texts(name))
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        return np.take(ranks, codes)

    def describe(self, codes: dict[str, np.ndarray], entry: int) -> str:
        """Spell out one entry's placeholder values, for a message."""

        def one(name: str, code: int) -> str:
            if name == TABLE_ROW:
                return f"table row {code + 1}"
            text = self.texts(name)[code]
            return text if name.startswith(STARS) else f"{name.lstrip(OWN)}={text}"

        return ", ".join(one(name, int(values[entry])) for name, values in codes.items())


@dataclass(frozen=True)
class Entries:
    """One field's matches as parallel arrays. An entry is one stored value, with its placeholders' codes."""

    name: str
    spec: FileField
    files: Texts
    stamps: np.ndarray
    dependencies: dict[str, dict[str, list[int]]]
    keys: Texts
    layouts: dict[str, Layout]  # by their texts; ragged data has one for each file, too many to parse again
    inlined: np.ndarray
    # For each entry, as in FileTable.
    codes: dict[str, np.ndarray]
    file: np.ndarray
    key: np.ndarray
    layout: np.ndarray
    offset: np.ndarray
    is_inlined: np.ndarray
    first: np.ndarray
    records: RecordTable | None = None

    def __len__(self) -> int:
        return len(self.file)

    @property
    def pattern(self) -> str:
        """The field's path and key patterns as one text, for messages."""
        return "/".join([self.spec.path, *self.spec.key]).replace(OWN, "")

    def taken(self, entries: np.ndarray) -> Entries:
        """Select these entries, in this order. NONE stands for an absent one."""
        absent = entries == NONE
        return dataclasses.replace(
            self,
            codes={name: codes[entries] for name, codes in self.codes.items()},
            file=np.where(absent, NONE, self.file[entries]),
            key=self.key[entries],
            layout=np.where(absent, NONE, self.layout[entries]),
            offset=self.offset[entries],
            is_inlined=self.is_inlined[entries],
            first=self.first[entries],
            records=self.records and self.records.taken(entries),
        )

    def place(self, entry: int) -> str:
        """Name an entry's file and key, for a message."""
        path, key = self._location(entry)
        return f"{path}, key '{key}'" if key else path

    def error(self, entry: int, cause: str, remedy: str) -> DataError:
        path, key = self._location(entry)
        return DataError(path, cause, remedy, key)

    def _location(self, entry: int) -> tuple[str, str]:
        if self.file[entry] == NONE:
            return os.path.join(self.files.prefix, self.spec.path), ""
        return self.files[int(self.file[entry])], "/".join(key_from_text(self.keys[int(self.key[entry])]))


def natural_key(text: str) -> str:
    """Return a sort key that puts 2 before 10. Texts that differ only in leading zeros keep a fixed order too."""
    return f"{_DIGITS.sub(lambda digits: _number_key(digits[0]), text)}\0\0{text}"


def _natural_order(texts: list[str]) -> np.ndarray:
    joined = "".join(texts)
    if joined.isascii() and joined.isdigit() and all(texts) and max(map(len, texts)) < 19:
        numbers, order = np.unique(np.fromiter(map(int, texts), np.int64), return_index=True)
        if len(numbers) == len(texts):  # plain numbers, as most names are, sort far faster as such
            return order
    keys = list(map(natural_key, texts))
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)


def _number_key(digits: str) -> str:
    digits = digits.lstrip("0")
    return f"\0{chr(1 + len(digits))}{digits}"
