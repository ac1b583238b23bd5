"""Get an archive's directory: from this process, from the user's cache folder, or else from the archive itself."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from loaderd.errors import DataError
from loaderd.protocol.parcel import from_parcel_bytes, parcel_bytes
from loaderd.storage.archives.directory import Contents, Directory
from loaderd.storage.archives.file import Member
from loaderd.storage.archives.tar import BLOCK_BYTES, is_tar, list_tar
from loaderd.storage.archives.zip import list_zip
from loaderd.storage.file import FETCH_AGAIN, File, Stat
from loaderd.system.cache_files import CacheFile
from loaderd.system.shortage import shortage_behind

VERSION = 1  # of a cached directory; raise it when a listing changes its answers
RECENT_BYTES = 64 * 2**20  # of directories that stay although no index holds them
SETTLING_POLL_S = 0.005
_DECOMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}


class Directories:
    """The directories that a process knows, by path. One stays for as long as an index holds it, or it is recent."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[str, Directory] = WeakValueDictionary()
        self._recent: list[Directory] = []
        self._keepers: dict[object, list[Directory]] = {}
        self._doubted: set[str] = set()  # those whose checksums are to be compared before their next use
        self._locks: dict[str, threading.Lock] = {}  # for the archives that are being listed
        os.register_at_fork(after_in_child=self._locks.clear)

    def get(self, path: str, stat: Stat, open_archive: Callable[[], File]) -> Directory:
        """Return the directory of the archive at `path`, whose outermost file has this Stat now."""
        if (directory := self._current(path, stat)) is None:
            with self._locks.setdefault(path, threading.Lock()):
                if (directory := self._current(path, stat)) is None:
                    with open_archive() as archive:
                        directory = _load(path, archive, self._known.get(path))
                    self._remember(directory)
            self._locks.pop(path, None)
        return directory

    def adopt(self, directories: Iterable[Directory]) -> None:
        """Learn of an index's directories, so that this process need not list their archives."""
        self._known.update((directory.path, directory) for directory in directories)

    @contextmanager
    def indexing(self) -> Iterator[None]:
        """Forget no directory during this block, and trust no earlier one by its Stat alone."""
        self._keepers[keeper := object()] = kept = list(self._known.values())
        self._doubted.update(directory.path for directory in kept)
        try:
            yield
        finally:
            del self._keepers[keeper]

    def _current(self, path: str, stat: Stat) -> Directory | None:
        directory = self._known.get(path)
        return directory if directory and directory.stamp[:-1] == stat and path not in self._doubted else None

    def _remember(self, directory: Directory) -> None:
        self._known[directory.path] = directory
        self._doubted.discard(directory.path)
        for kept in list(self._keepers.values()):
            kept.append(directory)
        if not self._keepers:
            room = RECENT_BYTES - directory.nbytes
            self._recent = [directory, *(other for other in self._recent if (room := room - other.nbytes) >= 0)]


DIRECTORIES = Directories()


def _load(path: str, archive: File, known: Directory | None) -> Directory:
    file, start = (archive.archive, archive.entry.offset) if isinstance(archive, Member) else (archive, 0)
    while not file.stat.is_settled:  # a write after the listing must show in the Stat
        time.sleep(SETTLING_POLL_S)
    try:
        stamp, cached = file.stamp(), CacheFile("archives", f"{VERSION} {path}")
        if known and known.stamp == stamp:
            return known
        if (saved := cached.load()) and (directory := Directory(*from_parcel_bytes(saved))).stamp == stamp:
            return directory
        try:
            directory = Directory.of(_list(archive), path, file.path, stamp, start)
        finally:
            file.check_unchanged(stamp)
    except (OSError, EOFError) as error:
        unreadable = DataError(path, f"it cannot be read: {error}", "Check its disk and its file system")
        raise shortage_behind(error, f"{path} cannot be listed") or unreadable from None
    cached.save(parcel_bytes(list(vars(directory).values())))
    return directory


def _list(archive: File) -> Contents:
    """List an archive by what it holds, which need not be what its name says."""
    head = archive.read(0, BLOCK_BYTES)
    is_zip = not is_tar(head) or (not any(head) and archive.path.lower().endswith(".zip"))
    if is_zip and (program := next((name for magic, name in _DECOMPRESSORS.items() if head.startswith(magic)), None)):
        raise DataError(
            archive.path,
            f"it is compressed as a whole with {program}, so its members cannot be read where they lie",
            f"Decompress it, as with '{program} -dc < FILE > plain.tar', and name that, without unpacking it",
        )
    try:
        return list_zip(archive) if is_zip else list_tar(archive)
    except ValueError as error:
        if is_zip and not head.startswith(b"PK"):
            found = f"it begins with {head[:40]!r}" if head else "it is empty"
            raise DataError(archive.path, f"it is no sound tar or zip archive: {found}", FETCH_AGAIN) from None
        cause = f"the {'zip' if is_zip else 'tar'} archive is truncated or damaged: {error}"
        raise DataError(archive.path, cause, FETCH_AGAIN) from None
