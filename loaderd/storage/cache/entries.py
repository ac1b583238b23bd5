"""Name the cache's entries, and tell from a name alone whose entry it is and how much room it takes."""

from __future__ import annotations

import re
from collections.abc import Set
from hashlib import blake2b
from typing import NamedTuple

from loaderd.storage.file import Stat

STRIPE_BYTES = 2**20
BLOCK_BYTES = 4096
LISTING_BYTES = 256  # of its folder, for each name
FOLDERS = "0123456789abcdef"  # an entry lies in the one that its key ends with, since folders hold only some millions
KEY_DIGITS = 32
TAG_DIGITS = 16  # of a key, which a claim lists
_NAME = re.compile(r"([0-9a-f]{32})_((\d+)_-?\d+_-?\d+)_(\d+)")


class CacheEntry(NamedTuple):
    """What an entry's name says."""

    name: str
    key: str
    version: str
    size: int  # once it is complete

    @staticmethod
    def named(name: str) -> CacheEntry | None:
        """Parse a file's name. Returns None if it is no entry's."""
        if not (parts := _NAME.fullmatch(name)):
            return None
        return CacheEntry(name, parts[1], parts[2], stripe_size(int(parts[3]), int(parts[4])))

    def path_in(self, cache: str) -> str:
        return f"{cache}/{self.key[-1]}/{self.name}"


def key_of(path: str, folders: Set[str] = frozenset()) -> str:
    """Hash a path. A file below one of `folders`, such as a Zarr chunk, gets that folder's tag."""
    key, above = blake2b(path.encode("utf-8", "surrogatepass"), digest_size=KEY_DIGITS // 2).hexdigest(), path
    while folders and (above := above.rpartition("/")[0]):
        if above in folders:
            return key_of(above)[:TAG_DIGITS] + key[TAG_DIGITS:]
    return key


def tag_of(key: str) -> int:
    return int(key[:TAG_DIGITS], 16)


def stem_of(cache: str, key: str, stat: Stat) -> str:
    """Return the path of this version's entries, up to the stripe's number. Some mounts renumber their serials."""
    return f"{cache}/{key[-1]}/{key}_{stat[0]}_{stat[1]}_{stat[2]}_"


def stripe_size(file_size: int, stripe: int) -> int:
    return max(0, min(STRIPE_BYTES, file_size - stripe * STRIPE_BYTES))


def disk_bytes(size: int) -> int:
    """Return what a file of this size takes of the disk."""
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES + LISTING_BYTES
