"""Find, open and watch the other files that an HDF5 file names: link targets, virtual sources and external storage.

Each is opened through the store, which checks that very file against a shared daemon's roots. Such a daemon
does not know its client's working directory, where HDF5 would look too, and never takes its own for that.
"""

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

from loaderd.errors import DataError
from loaderd.formats.hdf5.files import Hdf5File
from loaderd.formats.opening import reading
from loaderd.formats.source import Source
from loaderd.protocol.declaration import Key
from loaderd.storage.confinement import is_confined
from loaderd.storage.file import File, Stamp
from loaderd.storage.open_files import KEPT_LOAD, is_crowded
from loaderd.storage.registry import LOCAL
from loaderd.system.paths import absolute

KEPT_LIMIT = 2048  # open files and datasets together; HDF5 takes half a megabyte for a file
RESTORE = "Put it back, or write the HDF5 file again with the right name"

_Kept = TypeVar("_Kept")


class Role(NamedTuple):
    """One way in which a file depends on another."""

    description: str
    prefix_variable: str


LINK_TARGET = Role("its external link's target", "HDF5_EXT_PREFIX")
VIRTUAL_SOURCE = Role("its virtual source", "HDF5_VDS_PREFIX")
EXTERNAL_STORAGE = Role("its external storage", "HDF5_EXTFILE_PREFIX")


class Dependencies:
    """The files that one source depends on. Each closes once nothing uses it, and may be opened again later.

    `Source.dependencies` has each one's stamp, by its referrer and its name. A change is an error.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._kept: OrderedDict[Hashable, Any] = OrderedDict()
        self._closers: weakref.WeakKeyDictionary[Hdf5File, Callable[[], object]] = weakref.WeakKeyDictionary()

    def open_hdf5(self, role: Role, name: str, referrer: Hdf5File, key: Key) -> Hdf5File:
        """Return the file that `referrer` means by `name`."""

        def open_anew() -> Hdf5File:
            path = self._search(role, name, referrer.path, key)
            with self.blaming(role.description, path, key), ExitStack() as opened:
                file = opened.enter_context(self._open(path, name, referrer))
                other = Hdf5File(file)
                self._closers[other] = weakref.finalize(other, opened.pop_all().close)
            if is_crowded(file, KEPT_LOAD):
                self._kept.clear()
            return other

        self._require_local(key)
        return self.kept((role, name, referrer.path), open_anew)

    @contextmanager
    def open_storage(self, name: str, referrer: Hdf5File, key: Key) -> Iterator[File]:
        """Hold a file of external storage open for a block, and then check that it has not changed."""
        self._require_local(key)
        if not _is_usable(path := os.path.join(_prefix(EXTERNAL_STORAGE, referrer.path), name)):
            raise self._needs_working_directory(EXTERNAL_STORAGE, f"{name} is relative to the working directory", key)
        LOCAL.check_allowed(path := absolute(path))
        with self.blaming(EXTERNAL_STORAGE.description, path, key):
            if not _is_there(path):
                remedy = f"Put it back, or set {EXTERNAL_STORAGE.prefix_variable} to its folder"
                raise self.source.error(f"{EXTERNAL_STORAGE.description} {path} is missing", remedy, key)
            with self._open(path, name, referrer) as file:
                yield file
                file.check_unchanged(self._stamp(file, _reference(referrer, name)))

    @contextmanager
    def using(self, other: Hdf5File, key: Key) -> Iterator[None]:
        """Blame another file for what fails in a block, and then check that it has not changed."""
        with self.blaming("its dependency", other.path, key):
            try:
                yield
            finally:
                other.file.check_unchanged(other.stamp)

    @contextmanager
    def blaming(self, role: str, path: str, key: Key) -> Iterator[None]:
        """Turn a failure of another file into an error of the source's, which names both."""
        try:
            with reading("h5", path):
                yield
        except DataError as error:
            if error.path == self.source.path:
                raise
            raise self.source.error(f"{role} {error.path} cannot be used: {error.cause}", error.remedy, key) from None

    def kept(self, name: Hashable, make: Callable[[], _Kept]) -> _Kept:
        """Return what `make` returns, from a least-recently-used cache for whatever holds another file open."""
        value: _Kept = self._kept.pop(name) if name in self._kept else make()
        self._kept[name] = value
        if len(self._kept) > KEPT_LIMIT:
            self._kept.popitem(last=False)
        return value

    def close(self) -> None:
        self._kept.clear()  # which is quicker than h5py's `close`, since that visits every open object
        for other, close_file in list(self._closers.items()):  # a traceback may still refer to one
            other.h5.close()
            close_file()

    def _require_local(self, key: Key) -> None:
        self.source.self_contained = False
        if not self.source.file.is_local:
            cause = "it is a link, a virtual dataset or stored externally, and those are followed only in local files"
            raise self.source.error(cause, "Declare the files that hold the data themselves", key)

    def _open(self, path: str, name: str, referrer: Hdf5File) -> File:
        with ExitStack() as on_error:
            file = on_error.enter_context(LOCAL.open(path))
            file.check_unchanged(self._stamp(file, _reference(referrer, name)))
            on_error.pop_all()
        return file

    def _stamp(self, file: File, reference: str) -> Stamp:
        """Return the stamp that a file had when it was indexed, or else when it was first seen."""
        if indexed := self.source.indexed.get(reference):
            return tuple(indexed)
        if reference not in self.source.dependencies:
            self.source.dependencies[reference] = file.stamp()
        return self.source.dependencies[reference]

    def _search(self, role: Role, name: str, referrer: str, key: Key) -> str:
        """Find the file that `name` means, by HDF5's order of search. One that cannot be read is not passed over."""
        denied = None
        for path in _candidates(role, name, referrer):
            with self.blaming(role.description, path, key):
                try:
                    if not _is_there(path):
                        continue
                except DataError as error:
                    # A copied folder still names its old place, which may lie in somebody else's home.
                    if path != name or not isinstance(error.__context__, PermissionError):
                        raise
                    denied = error
                    continue
            if denied:
                surprise = f"{role.description} {name} lies in a folder that is closed to you, so {path} is read"
                self.source.warn("closed folder", surprise, "If that is meant, store its relative name", key)
            return path
        if not _is_usable(name):
            where = f"{name} is missing from {os.path.dirname(referrer)}, or else is relative to the working directory"
            raise self._needs_working_directory(role, where, key)
        cause = f"cannot be used: {denied.cause}" if denied else "is missing"
        raise self.source.error(f"{role.description} {name} {cause}", denied.remedy if denied else RESTORE, key)

    def _needs_working_directory(self, role: Role, where: str, key: Key) -> DataError:
        return self.source.error(
            f"{role.description} {where}, and a shared daemon does not know yours",
            f"If it exists, use a private daemon, start the shared one with {role.prefix_variable} set to that "
            "directory, or write the HDF5 file again with an absolute name",
            key,
        )


def _reference(referrer: Hdf5File, name: str) -> str:
    return f"{referrer.path}\0{name}"


def _candidates(role: Role, name: str, referrer: str) -> Iterator[str]:
    if os.path.isabs(name):
        yield name
        name = os.path.basename(name)
    for folder in (*filter(None, _prefix(role, referrer).split(":")), os.path.dirname(referrer), ""):
        if _is_usable(path := os.path.join(folder, name)):
            yield absolute(path)
    yield os.path.join(os.path.dirname(LOCAL.resolve(referrer)), name)


def _is_usable(path: str) -> bool:
    return os.path.isabs(path) or not is_confined()


def _is_there(path: str) -> bool:
    return LOCAL.stat(path) is not None or LOCAL.exists(path)  # a dangling link is there, and opening it says so


def _prefix(role: Role, referrer: str) -> str:
    return os.environ.get(role.prefix_variable, "").replace("${ORIGIN}", os.path.dirname(referrer))
