"""What one archive holds, as a few flat arrays that can be searched by name."""

from __future__ import annotations

import posixpath
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from loaderd.errors import DataError
from loaderd.protocol.parcel import portable
from loaderd.storage.archives.names import decoded, encoded, member_name
from loaderd.storage.file import Stamp
from loaderd.storage.store import FolderEntries

LINKS_FOLLOWED = 40  # in one path, as by Linux
ENTRY = np.dtype([("offset", "i8"), ("size", "i8"), ("packed_size", "i8"), ("crc", "u4"), ("method", "i4")])


class Method(IntEnum):
    """How a member is stored. Zip's own numbers stand for its compression methods, and negative ones for the rest."""

    STORED, DEFLATE, BZIP2, LZMA = 0, 8, 12, 14
    ENCRYPTED, SPARSE, IRREGULAR, LOST_LINK = -1, -2, -3, -4
    ELSEWHERE = -5  # for a field's file that is no member of an archive


class Entry(NamedTuple):
    """Where a member's bytes lie, and how they are stored. It is one item of the dtype ENTRY."""

    offset: int
    size: int
    packed_size: int
    crc: int
    method: int

    @staticmethod
    def empty(method: int = Method.STORED) -> Entry:
        return Entry(0, 0, 0, 0, method)


class Contents:
    """Collects an archive's members in their order. One replaces an earlier one of its name, as when unpacking."""

    def __init__(self) -> None:
        self.entries: dict[bytes, Entry] = {}  # a folder's name ends with a slash
        self.links: dict[bytes, bytes] = {}
        self.repeated: set[bytes] = set()

    def add(self, name: bytes, entry: Entry) -> bytes:
        if (name := member_name(name)) in self.entries:
            self.repeated.add(name)
            self.links.pop(name, None)
        if name:
            self.entries[name] = entry
        return name

    def add_folder(self, name: bytes) -> None:
        if name := member_name(name.rstrip(b"/") + b"/"):
            self.entries[name] = Entry.empty()

    def add_symbolic_link(self, name: bytes, target: bytes) -> None:
        self.links[self.add(name, Entry.empty(Method.IRREGULAR))] = target

    def add_hard_link(self, name: bytes, target: bytes) -> None:
        if (target := member_name(target)) in self.links:
            self.add_symbolic_link(name, self.links[target])
        elif member_name(name) != target:  # GNU tar records a file that it is given twice as a link to itself
            self.add(name, self.entries.get(target, Entry.empty(Method.LOST_LINK)))


@portable
@dataclass(frozen=True)
class Directory:
    """An archive's members, sorted by name. A member's number is its place in that order."""

    path: str
    file: str  # the path of the file that holds the bytes, which is another for an archive inside an archive
    stamp: Stamp  # of that file
    names: np.ndarray  # end to end, each followed by a zero byte
    bounds: np.ndarray
    entries: np.ndarray  # of the dtype ENTRY, with offsets in `file`
    links: dict[str, str]  # the targets of symbolic links
    repeated: np.ndarray  # the numbers of the members that replace another

    @staticmethod
    def of(contents: Contents, path: str, file: str, stamp: Stamp, start: int) -> Directory:
        """Sort the contents of an archive that begins at `start` in its file."""
        names = sorted(contents.entries)
        entries = np.fromiter(map(contents.entries.__getitem__, names), ENTRY, len(names))
        entries["offset"] += start
        blob = np.frombuffer(b"\0".join([*names, b""]), np.uint8)
        bounds = np.concatenate([[0], np.flatnonzero(blob == 0) + 1])
        links = {decoded(name): decoded(target) for name, target in contents.links.items()}
        repeated = np.array(sorted(bisect_left(names, name) for name in contents.repeated), np.int64)
        return Directory(path, file, stamp, blob, bounds, entries, links, repeated)

    @property
    def nbytes(self) -> int:
        return self.names.nbytes + self.bounds.nbytes + self.entries.nbytes

    def entry(self, number: int) -> Entry:
        return Entry(*self.entries.item(number))

    def find(self, name: str) -> int | None:
        """Return the number of the member with this resolved name, if there is one."""
        number = self._first_from(wanted := encoded(name))
        return number if number < len(self.entries) and self._name(number) == wanted else None

    def is_folder(self, name: str) -> bool:
        """Whether this resolved name is a folder's. Archives need not have entries for those."""
        return not name or bool(self._below(name))

    def numbers_below(self, folder: str) -> dict[str, int]:
        """Number everything at any depth below a folder, by its path from there."""
        numbers, skipped = self._below(folder), len(folder) + bool(folder)
        names = decoded(self.names[self.bounds[numbers.start] : self.bounds[numbers.stop]].tobytes()).split("\0")
        return {name[skipped:]: number for name, number in zip(names, numbers, strict=False)}

    def list(self, folder: str) -> FolderEntries | None:
        if not self.is_folder(folder):
            return None
        below, prefix = self.numbers_below(folder), posixpath.join(folder, "")
        folders = dict.fromkeys(name.partition("/")[0] for name in below if "/" in name)
        files = [name for name in below if name and "/" not in name]
        links = {name for name in files if prefix + name in self.links} if self.links else set()
        return FolderEntries([*folders], [name for name in files if name not in links], [*links])

    def resolve(self, name: str) -> str:
        """Follow the links and dots in a path below the archive. Raises DataError if that leads nowhere."""
        if not self.links and name[:1] not in "./" and "/." not in name and "//" not in name:
            return name.rstrip("/")
        return self._follow("", name, iter(range(LINKS_FOLLOWED)))

    def _follow(self, reached: str, path: str, allowance: Iterator[int]) -> str:
        for part in path.split("/"):
            if part == "..":
                if not reached:
                    raise DataError(self.path, f"the path {path} leads out of it", "Name that file by its own path")
                reached = posixpath.dirname(reached)
            elif part not in ("", "."):
                reached = posixpath.join(reached, part)
                if reached in self.links:
                    reached = self._target(reached, allowance)
        return reached

    def _target(self, link: str, allowance: Iterator[int]) -> str:
        path, folder, target = f"{self.path}/{link}", posixpath.dirname(link), self.links[link]
        if next(allowance, None) is None:
            raise DataError(path, "it is reached through a cycle of links", "Make the archive again without the link")
        if not (posixpath.normpath(posixpath.join(folder, target)) + "/").startswith(("/", "../")):
            reached = self._follow(folder, target, allowance)
            if self.find(reached) is not None or self.is_folder(reached):
                return reached
        cause = f"it is a link to {target}, which is not in the archive"
        raise DataError(path, cause, "Make the archive again with the files that links point to, as with 'tar -h'")

    def _below(self, folder: str) -> range:
        if not folder:
            return range(len(self.entries))
        return range(self._first_from(encoded(folder) + b"/"), self._first_from(encoded(folder) + b"0"))  # "/" + 1

    def _first_from(self, name: bytes) -> int:
        return bisect_left(range(len(self.entries)), name, key=self._name)

    def _name(self, number: int) -> bytes:
        return self.names.data[self.bounds.item(number) : self.bounds.item(number + 1) - 1].tobytes()
