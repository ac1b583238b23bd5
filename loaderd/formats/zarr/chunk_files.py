"""Know which files an array had when it was indexed, and notice when they are no longer those.

A chunk can be rewritten or lost while the metadata stays as it is, and a lost one looks like an unwritten one.
So indexing takes an inventory. It goes into the index as the array's stamp, and thereby names its decoded cache.
"""

from __future__ import annotations

import math
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress, product
from operator import mul
from typing import NamedTuple

import numpy as np

from loaderd.arrays.layout import c_strides
from loaderd.errors import DataError
from loaderd.formats.zarr.metadata import Metadata, Node
from loaderd.storage.concurrent_calls import ConcurrentCalls, batches
from loaderd.storage.file import File, Stamp, Stat
from loaderd.storage.registry import store_for

FILES_AT_ONCE = 2**14  # bounds the memory that an inventory of millions takes
FILES_SAMPLED = 16  # where a change is looked for without reading
MOST_FILES_ASKED_FOR = 100_000  # of an array on a store that cannot list, which takes about a minute
_FIRST_BOUND = 5  # in a stamp
_UNREADABLE = Stat(0, 0, 0, 0)
# All of them would read as unwritten.
_LACKS_SEPARATOR = 'its chunks lie in folders, but its metadata lacks "dimension_separator": "/"'

Cell = tuple[int, ...]  # a file's place on the array's grid of files

# By an array's folder and stamp, a later ctime up to which its files have proved unchanged.
_vouched: dict[tuple[str, int, int], int] = {}


class Changed(Exception):
    """A file is not the one that was indexed."""


class Inventory(NamedTuple):
    """A summary of an array's files.

    In a stamp, the bounds come before the checksum: in turn, where a run of written files begins and where it ends,
    counted in C order. A sparse array has millions, so they stay there, and `listing` stands for them.
    """

    size: int  # of all together
    mtime_ns: int  # the latest
    ctime_ns: int  # likewise
    metadata: int  # `Node.checksum`
    listing: int  # a checksum of their places, sizes, mtimes and serials
    checksum: int  # of the content of the first and the last, as `File.checksum` samples it

    @staticmethod
    def of(stamp: Sequence[int]) -> Inventory:
        return Inventory._make((*stamp[:_FIRST_BOUND], stamp[-1]))

    def stamp(self, bounds: Sequence[int]) -> Stamp:
        """Make a stamp. Like a file's, it begins with a size and an mtime and ends with a checksum."""
        return *self[:_FIRST_BOUND], *bounds, self.checksum


class ChunkFiles:
    """The files of the array in `folder`. Without a `stamp` from the index, it takes them as they are now."""

    def __init__(self, folder: str, node: Node, metadata: Metadata, stamp: Sequence[int] | None) -> None:
        self._folder, self._node, self._store = folder, node, store_for(f"{folder}/zarr.json")
        self._prefix, self._separator = metadata.key_prefix, metadata.separator
        self._grid = [-(-n // max(1, each)) for n, each in zip(metadata.shape, metadata.file_shape, strict=True)]
        self._strides = c_strides(tuple(self._grid), 1)
        self.stamp = stamp or self._take_inventory()
        self.inventory = Inventory.of(self.stamp)
        if self.inventory.metadata != node.checksum:
            raise Changed

    def name(self, cell: Cell) -> str:
        """Return a file's path below the array's folder."""
        return self._separator.join((*self._prefix, *map(str, cell))) or "0"

    def open(self, cell: Cell) -> File | None:
        """Open a file, or return None if it has never been written. The caller closes it."""
        path = f"{self._folder}/{self.name(cell)}"
        if self._was_written(cell):
            return self._store.open(path)
        if not self._store.is_remote and self._store.stat(path):  # a bucket is read as it was indexed
            raise Changed
        return None

    def check_sample(self) -> None:
        """Raise Changed if any of a few files, from the first to the last, has been added, removed or rewritten."""
        count = math.prod(self._grid)
        for number in {at * (count - 1) // (FILES_SAMPLED - 1) for at in range(FILES_SAMPLED)} if count else ():
            cell = tuple(number // stride % length for stride, length in zip(self._strides, self._grid, strict=True))
            if bool(stat := self._store.stat(f"{self._folder}/{self.name(cell)}")) != self._was_written(cell):
                raise Changed
            if stat:
                self.check_unchanged(stat)

    def check_unchanged(self, stat: Stat) -> None:
        """Raise Changed if a file is newer than all that were indexed. Call it after reading.

        That goes by the file system's own clock. A chmod changes the ctime alone, so a new inventory then decides.
        """
        then = self.inventory
        if stat.mtime_ns > then.mtime_ns:
            raise Changed
        name = self._folder, then.ctime_ns, then.listing
        if stat.ctime_ns > then.ctime_ns and stat.ctime_ns > _vouched.get(name, 0):
            now = Inventory.of(self._take_inventory())
            if (now.listing, now.checksum) != (then.listing, then.checksum):
                raise Changed
            _vouched[name] = now.ctime_ns

    def _was_written(self, cell: Cell) -> bool:
        after = bisect_right(self.stamp, sum(map(mul, cell, self._strides)), _FIRST_BOUND, len(self.stamp) - 1)
        return (after - _FIRST_BOUND) % 2 == 1

    def _take_inventory(self) -> Stamp:
        size = mtime_ns = ctime_ns = listing = 0
        bounds, ends, calls = list[int](), list[str](), ConcurrentCalls()
        for batch in batches(self._written(), FILES_AT_ONCE):
            numbers, paths = zip(*batch, strict=True)
            sizes, mtimes, ctimes, serials = zip(*calls.map(self._stat, paths), strict=True)
            size, mtime_ns, ctime_ns = size + sum(sizes), max(mtime_ns, *mtimes), max(ctime_ns, *ctimes)
            listing = zlib.crc32(np.array([numbers, sizes, mtimes, serials], np.int64).tobytes(), listing)
            ends = [*(ends[:1] or paths[:1]), paths[-1]]
            for number in numbers:
                if bounds and bounds[-1] == number:
                    bounds[-1] += 1
                else:
                    bounds += number, number + 1
        checksum = zlib.crc32(repr(list(map(self._checksum, ends))).encode())
        return Inventory(size, mtime_ns, ctime_ns, self._node.checksum, listing, checksum).stamp(bounds)

    def _checksum(self, path: str) -> int:
        with suppress(DataError, OSError, EOFError), self._store.open(path) as file:  # reading will report it
            return file.checksum()
        return 0

    def _stat(self, path: str) -> Stat:
        with suppress(DataError):  # reading will report it, for that chunk alone
            return self._store.stat(path) or _UNREADABLE
        return _UNREADABLE

    def _written(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the path of each file that lies within the array, in rising order."""
        if not self._grid:
            return iter([(0, path)] if self._store.exists(path := f"{self._folder}/{self.name(())}") else [])
        if not (self._store.can_list or self._store.locate(f"{self._folder}/")):
            return self._written_by_asking()
        return self._written_in_folders() if self._separator == "/" else self._written_side_by_side()

    def _written_by_asking(self) -> Iterator[tuple[int, str]]:
        if (count := math.prod(self._grid)) > MOST_FILES_ASKED_FOR:
            cause = f"it has {count:,} chunk files, and plain HTTP takes a request to find each"
            remedy = f"The limit is {MOST_FILES_ASKED_FOR:,}. Use the URL of its bucket, such as s3://..., or a copy"
            raise DataError(self._folder, cause, remedy)
        names, calls = list(map(self.name, product(*map(range, self._grid)))), ConcurrentCalls()
        found = calls.map(self._store.stat, paths := [f"{self._folder}/{name}" for name in names])
        in_folders = [] if any(found) else [f"{self._folder}/{name.replace('.', '/')}" for name in names]
        if any(calls.map(self._store.stat, in_folders)):
            raise ValueError(_LACKS_SEPARATOR)
        return compress(enumerate(paths), found)

    def _written_side_by_side(self) -> Iterator[tuple[int, str]]:
        found, depth = [], len(self._prefix)
        for name in self._names_in(self._folder):
            parts = name.split(".")
            if len(parts) == depth + len(self._grid) and tuple(parts[:depth]) == self._prefix:
                if all(map(_is_below, parts[depth:], self._grid)):
                    found.append((sum(map(mul, map(int, parts[depth:]), self._strides)), name))
            elif name.isdecimal() and self._store.is_folder(f"{self._folder}/{name}"):
                raise ValueError(_LACKS_SEPARATOR)
        return ((number, f"{self._folder}/{name}") for number, name in sorted(found))

    def _written_in_folders(self) -> Iterator[tuple[int, str]]:
        top = "/".join((self._folder, *self._prefix))
        level: Iterator[tuple[int, str]] = iter([(0, top)] if self._store.exists(top) or not self._prefix else [])
        for length in self._grid:
            level = self._one_level_down(level, length)
        return level

    def _one_level_down(self, folders: Iterator[tuple[int, str]], length: int) -> Iterator[tuple[int, str]]:
        calls = ConcurrentCalls()
        for batch in batches(folders, FILES_AT_ONCE // 16):
            listings = calls.map(self._names_in, [folder for _, folder in batch])
            for (number, folder), names in zip(batch, listings, strict=True):
                for at in sorted(int(name) for name in names if _is_below(name, length)):
                    yield number * length + at, f"{folder}/{at}"

    def _names_in(self, folder: str) -> list[str]:
        if (entries := self._store.list(folder)) is None:
            raise ValueError(f"{folder} should be a folder of chunks")
        return list(chain(*entries))


def _is_below(name: str, length: int) -> bool:
    """Whether a name is a number below `length`, spelled as Zarr spells it."""
    return name.isdecimal() and str(number := int(name)) == name and number < length
