"""Where a field's files lie in their archives. The index finds that once, and workers open the files by number."""

from __future__ import annotations

import mmap
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np

from loaderd.errors import DataError
from loaderd.protocol.parcel import portable
from loaderd.storage.archives.directory import ENTRY, Directory, Entry, Method
from loaderd.storage.archives.file import changed_archive, open_member
from loaderd.storage.archives.store import ArchiveStore
from loaderd.storage.file import STAMP_LENGTH, File
from loaderd.storage.open_files import OpenFiles
from loaderd.storage.ranges.file_list import FileList, Paths


@portable
@dataclass(frozen=True)
class Members:
    """A field's files as ranges of the files that hold them."""

    archives: list[str]
    stamps: np.ndarray  # for each archive
    # For each of the field's files:
    archive: np.ndarray  # its number
    entries: np.ndarray  # of the dtype ENTRY

    @property
    def cached_bytes(self) -> int:
        """Estimate the page cache that they fill. Each shares a page with its neighbours."""
        sizes = self.entries["packed_size"]
        return min(int(sizes.sum()) + len(sizes) * mmap.PAGESIZE, int(self.stamps[:, 0].sum()))


class MemberFinder:
    """Finds fields' files in the directories of their archives, and collects those directories."""

    def __init__(self) -> None:
        self.directories: dict[str, Directory] = {}
        self.repeated: list[str] = []  # the files that replace an earlier member of their name

    def enter(self, store: ArchiveStore, folders: Paths) -> None:
        """Collect the directories of the archives that these folders are, or lie in."""
        for number in range(len(folders)):
            if place := store.locate(folders[number] + "/"):
                self.directories.setdefault(place.directory.path, place.directory)

    def find(self, store: ArchiveStore, paths: Paths) -> Members | None:
        """Return where these files lie, or None if none is in an archive."""
        by_folder: defaultdict[str, list[int]] = defaultdict(list)
        for file in range(len(paths)):
            by_folder[paths[file].rpartition("/")[0]].append(file)
        archive, entries = np.zeros(len(paths), np.int32), np.zeros(len(paths), ENTRY)
        entries["method"] = Method.ELSEWHERE
        holders: dict[str, tuple[int, Directory]] = {}
        for folder, files in by_folder.items():
            if not (place := store.locate(folder + "/")):
                continue
            directory = self.directories.setdefault(place.directory.path, place.directory)
            archive[files], holder = holders.setdefault(directory.file, (len(holders), directory))
            if not holder.stamp == directory.stamp == place.directory.stamp:
                raise changed_archive(paths[files[0]])
            numbers = _numbers(directory, place.name, [paths[file][len(folder) + 1 :] for file in files])
            found, numbers = np.array(files)[numbers >= 0], numbers[numbers >= 0]
            entries[found] = directory.entries[numbers]
            if len(directory.repeated):
                self.repeated += (paths[file] for file in found[np.isin(numbers, directory.repeated)].tolist())
        stamps = np.array([directory.stamp for _, directory in holders.values()], np.int64).reshape(-1, STAMP_LENGTH)
        return Members(list(holders), stamps, archive, entries) if holders else None


def _numbers(directory: Directory, folder: str, names: list[str]) -> np.ndarray:
    """Number the members with these names in a folder. What is no file gets -1, and is left to be opened by path."""
    below = directory.numbers_below(folder)
    numbers = np.array([below.get(name, -1) for name in names], np.int64)
    for at, name in enumerate(names) if directory.links else ():
        numbers[at] = -1
        with suppress(DataError):
            numbers[at] = -1 if (number := directory.find(directory.resolve(f"{folder}/{name}"))) is None else number
    return numbers


class MemberList(FileList):
    """Opens a field's members for one use each, through archives that stay open."""

    def __init__(
        self, store: ArchiveStore, paths: Paths, stamps: np.ndarray, open_files: OpenFiles, members: Members
    ) -> None:
        super().__init__(store, paths, stamps, open_files)
        self.members, self.archives = members, FileList(store.base, members.archives, members.stamps, open_files)

    def open(self, number: int) -> File:
        if (entry := Entry(*self.members.entries.item(number))).method == Method.ELSEWHERE:
            return super().open(number)
        archive, borrowed = self.members.archive.item(number), ExitStack()
        file = borrowed.enter_context(self.archives.borrow(archive))
        return open_member(self.paths[number], entry, file, self.archives.key(archive).stamp, borrowed.close)

    def take(self, number: int) -> File:
        return self.open(number)

    def discard(self, numbers: object) -> None:
        """Do nothing, since no member is opened ahead."""
