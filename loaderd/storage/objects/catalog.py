"""Remember the version in which each object was first seen, so that knowing it again takes no request."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice

import numpy as np

from loaderd.protocol.parcel import portable
from loaderd.storage.file import Stat
from loaderd.storage.objects.wire import Version

ABSENT = Version(-1, 0, "")


@portable
@dataclass(frozen=True)
class Versions:
    """A catalog as flat arrays, for the index. Keys whose hashes collide read as changed, and never as each other."""

    hashes: np.ndarray  # of the keys, sorted
    stats: np.ndarray  # a row for each, since the disk cache asks for them at every hit
    modified_s: np.ndarray
    etags: np.ndarray


class Catalog:
    """The versions of one bucket's objects: those of an index, and those that this process has learned since.

    A folder that has been listed is entered too, by its prefix. Whatever else is asked for in it is absent.
    """

    def __init__(self, indexed: Versions | None) -> None:
        self._indexed, self._hashes = indexed, indexed.hashes.data.cast("B").cast("q") if indexed else ()
        self._learned: dict[str, Version] = {}
        self._told = 0

    @property
    def has_unversioned(self) -> bool:
        """Whether an object has been learned of that only its size tells from another version."""
        return any(size > 0 and not (modified_s or etag) for size, modified_s, etag in self._learned.values())

    def get(self, key: str) -> Version | None:
        """Return an object's version, ABSENT, or None if only a request can tell."""
        return self._find(key) or (self._find(key[: key.rfind("/") + 1]) and ABSENT)

    def indexed_stats(self, keys: Sequence[str]) -> list[Stat] | None:
        """Look up many objects at once. Returns None unless the index has them all."""
        if not (indexed := self._indexed):
            return None
        hashes = np.frombuffer(b"".join(map(_digest, keys)), ">i8").astype(np.int64)
        rows = np.minimum(indexed.hashes.searchsorted(hashes), len(indexed.hashes) - 1)
        stats = indexed.stats[rows]
        is_found = (indexed.hashes[rows] == hashes) & (stats[:, 0] != ABSENT.size)
        return list(map(Stat._make, stats.tolist())) if is_found.all() else None

    def note(self, key: str, version: Version) -> Version:
        """Enter a version unless the key has one, and return the one that holds."""
        return self._learned.setdefault(key, version)

    def news(self) -> dict[str, Version]:
        """Return what has been learned since the last call."""
        count, self._told = len(self._learned) - self._told, len(self._learned)
        return dict(islice(reversed(self._learned.items()), count))

    def versions(self) -> Versions | None:
        """Return what has been learned, if anything."""
        if not self._learned:
            return None
        hashes = np.fromiter(map(_hash, self._learned), np.int64, len(self._learned))
        stats = np.fromiter(map(stat_of, self._learned.values()), (np.int64, len(Stat._fields)), len(hashes))
        _, times, etags = zip(*self._learned.values(), strict=True)
        columns = hashes, stats, np.array(times), np.array([etag.encode() for etag in etags])
        order = hashes.argsort()
        return Versions(*(column[order] for column in columns))

    def _find(self, key: str) -> Version | None:
        if indexed := self._indexed:
            row = bisect_left(self._hashes, hashed := _hash(key))
            if row < len(self._hashes) and self._hashes[row] == hashed:
                size = indexed.stats.item(row, 0)
                return Version(size, indexed.modified_s.item(row), indexed.etags.item(row).decode())
        return self._learned.get(key)


def stat_of(version: Version) -> Stat:
    """Make a Stat that differs for each version. The clock counts whole seconds, so the ETag fills the rest."""
    size, mtime_ns = version.size, version.modified_s * 10**9
    if not version.etag:
        return Stat(size, mtime_ns, mtime_ns, 0)
    mark = _hash(version.etag.strip('"')) % 2**60  # as a ctime it lies years back, so the object counts as settled
    return Stat(size, mtime_ns + mark % 10**9, mark, mark)


def _hash(text: str) -> int:
    return int.from_bytes(_digest(text), signed=True)


def _digest(text: str) -> bytes:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
