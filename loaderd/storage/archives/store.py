"""Follow paths into the tar and zip files of another store."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from loaderd.errors import DataError
from loaderd.storage.archives.decompression import REPACK
from loaderd.storage.archives.directory import Directory, Entry, Method
from loaderd.storage.archives.file import member_stat, open_member
from loaderd.storage.archives.listing import DIRECTORIES
from loaderd.storage.archives.names import INTO_ARCHIVE
from loaderd.storage.file import File, Stat
from loaderd.storage.store import FolderEntries, Store, irregular, no_such_file


class Place(NamedTuple):
    """Where a path leads to inside an archive. Nothing need lie there."""

    directory: Directory
    name: str  # with its links followed; "" for the archive itself

    @property
    def entry(self) -> Entry | None:
        return None if (number := self.directory.find(self.name)) is None else self.directory.entry(number)

    @property
    def is_folder(self) -> bool:
        return self.directory.is_folder(self.name)

    @property
    def path(self) -> str:
        return posixpath.join(self.directory.path, self.name)


class ArchiveStore(Store):
    """Adds the members of archives to the files of `base`.

    "a.tar" is a file, and "a.tar/" is the folder of its members. `list` takes either for the folder.
    """

    def __init__(self, base: Store) -> None:
        self.base, self.range_reader = base, base.range_reader  # a field with members gets a MemberRangeReader
        self.is_remote, self.can_list = base.is_remote, base.can_list

    def list(self, folder: str) -> FolderEntries | None:
        if place := self.locate(folder + "/"):
            self.base.check_allowed(place.directory.file)
            return place.directory.list(place.name)
        return self.base.list(folder)

    def stat(self, path: str) -> Stat | None:
        if not (place := self.locate(path)):
            return self.base.stat(path)
        return member_stat(entry, Stat(*place.directory.stamp[:-1])) if (entry := place.entry) else None

    def open(self, path: str) -> File:
        if not (place := self.locate(path)):
            return self.base.open(path)
        if entry := place.entry:
            return self._open(path, place.directory, entry)
        if place.is_folder:
            raise irregular(path)
        raise no_such_file(path)

    def read_start(self, path: str, buffers: Sequence[memoryview | bytearray]) -> int:
        return super().read_start(path, buffers) if INTO_ARCHIVE.search(path) else self.base.read_start(path, buffers)

    def is_folder(self, path: str) -> bool:
        return place.is_folder if (place := self.locate(path)) else self.base.is_folder(path)

    def exists(self, path: str) -> bool:
        return bool(place.entry or place.is_folder) if (place := self.locate(path)) else self.base.exists(path)

    def resolve(self, path: str) -> str:
        with suppress(DataError):  # reading will report it
            if place := self.locate(path):
                return self.base.resolve(place.path)
        return self.base.resolve(path)

    def check_allowed(self, path: str) -> None:
        self.base.check_allowed(path)

    def locate(self, path: str) -> Place | None:
        """Find the innermost archive that a path enters, and list it if it is new. Returns None if it enters none."""
        for end in (match.end() for match in INTO_ARCHIVE.finditer(path)):
            if stat := self._stat_unless_folder(archive := path[: end - 1]):
                return self._descend(DIRECTORIES.get(archive, stat, partial(self.base.open, archive)), path[end:])
        return None

    def _descend(self, directory: Directory, path: str) -> Place:
        for end in (match.end() for match in INTO_ARCHIVE.finditer(path)):
            if entry := (inner := Place(directory, directory.resolve(path[:end]))).entry:
                if entry.method > Method.STORED:
                    cause = "this archive is compressed inside another, so its members cannot be read where they lie"
                    raise DataError(inner.path, cause, REPACK.replace("the archive", "the outer one"))
                open_inner = partial(self._open, inner.path, directory, entry)
                return self._descend(DIRECTORIES.get(inner.path, Stat(*directory.stamp[:-1]), open_inner), path[end:])
        return Place(directory, directory.resolve(path))

    def _stat_unless_folder(self, path: str) -> Stat | None:
        try:
            return self.base.stat(path)
        except DataError:
            if self.base.is_reachable_folder(path):
                return None
            self.base.check_allowed(path)
            raise

    def _open(self, path: str, directory: Directory, entry: Entry) -> File:
        archive = self.base.open(directory.file)
        return open_member(path, entry, archive, directory.stamp, archive.close)
