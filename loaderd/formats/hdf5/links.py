"""Check the other files that an HDF5 file depends on, since HDF5 reads zeros where one is missing or short."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h5py
from h5py import h5f, h5i, h5l, h5o, h5s

from loaderd.errors import DataError, ShortageError, printable
from loaderd.formats.source import Source, truncated
from loaderd.protocol.declaration import Key
from loaderd.storage.registry import LOCAL
from loaderd.system.shortage import NO_LOCKS

LINK_DEPTH = 16  # HDF5's own limit
# Such an HDF5 locks a virtual dataset's sources however its file was opened, and reads zeros if it cannot.
LOCKS_SOURCES = h5py.version.hdf5_version_tuple < (1, 14, 4)
_RESTORE = "Put it back, or write the HDF5 file again with the right name"


class BeingWritten(OSError):
    """Another process has the file open for writing."""


def open_hdf5(path: str, *, needs_lock: bool = False) -> h5py.File:
    """Open a file for reading, under HDF5's lock wherever that can be had."""
    with suppress(BlockingIOError):  # as a cause it would read as a shortage, but this file is unfinished
        try:
            return h5py.File(path, "r")
        except OSError as error:
            if error.errno in NO_LOCKS and needs_lock:
                raise ShortageError(printable(f"{path} cannot be locked. Set HDF5_USE_FILE_LOCKING=FALSE.")) from None
            # HDF5 insists on the way in which this process already has the file open.
            if error.errno not in NO_LOCKS and "locking flag" not in str(error):
                raise
        return h5py.File(path, "r", locking=False)
    raise BeingWritten("another process has it open for writing")


def follow_link(source: Source, parent: Any, name: bytes, key: Key, depth: int = 0) -> Any:
    """The object behind a link. Each hop is taken by hand, so that every file on the way is checked."""
    kind = parent.links.get_info(name).type
    if kind == h5l.TYPE_HARD:
        return h5o.open(parent, name)
    if depth > LINK_DEPTH:
        raise source.error("its links form a cycle", "Write the file again without them", key)
    if kind == h5l.TYPE_SOFT:
        return _descend(source, parent, parent.links.get_val(name), key, depth + 1)
    _require_local(source, key)
    file_name, inner = parent.links.get_val(name)
    role = "its external link's target"
    path = _find(source, os.fsdecode(file_name), _file_of(parent), "HDF5_EXT_PREFIX", role, key)
    return _descend(source, _open_other(source, path, role, key).id, inner, key, depth + 1)


def stored_sources(source: Source, dataset: h5py.Dataset, key: Key, depth: int = 0) -> Iterator[h5py.Dataset]:
    """Check all that a virtual or externally stored dataset draws on, and yield the datasets among that."""
    if depth > LINK_DEPTH:
        raise source.error("its virtual sources form a cycle", "Write the file again without them", key)
    _require_local(source, key)
    _check_external_storage(source, dataset, key)
    for mapping in dataset.virtual_sources() if dataset.is_virtual else ():
        if "%b" in mapping.file_name + mapping.dset_name:
            raise source.error(
                "it is a virtual dataset of numbered sources, so a missing one cannot be told from zeros",
                "Declare the source files themselves, with a pattern",
                key,
            )
        file_name, inner = mapping.file_name.replace("%%", "%"), mapping.dset_name.replace("%%", "%")
        path = referrer = _file_of(dataset.id)
        if file_name != ".":
            path = _find(source, file_name, referrer, "HDF5_VDS_PREFIX", "its virtual source", key)
        file = _open_other(source, path, "its virtual source", key, needs_lock=LOCKS_SOURCES)
        origin = h5py.Dataset(_descend(source, file.id, inner.encode(), key, depth))
        if not _covers(origin, mapping):
            raise source.error(f"its virtual source {path} holds too little of '{inner}'", _RESTORE, key)
        yield origin
        yield from stored_sources(source, origin, key, depth + 1)


def _require_local(source: Source, key: Key) -> None:
    if source.file.fd is None:
        cause = "it is a link, a virtual dataset or stored externally, and HDF5 follows those only in local files"
        raise source.error(cause, "Declare the files that hold the data themselves", key)


def _size_of(path: str) -> int | None:
    """Return the size of the regular file at `path`, or None if there is none."""
    with suppress(DataError):
        return stat.size if (stat := LOCAL.stat(path)) else None
    return None


def _open_other(source: Source, path: str, role: str, key: Key, *, needs_lock: bool = False) -> h5py.File:
    try:
        return open_hdf5(path, needs_lock=needs_lock)
    except OSError as error:
        raise source.error(f"{role} {path} cannot be read ({error})", _RESTORE, key) from None


def _descend(source: Source, start: Any, inner: bytes, key: Key, depth: int) -> Any:
    found = h5o.open(start, b"/" if inner.startswith(b"/") else b".")
    for name in (name for name in inner.split(b"/") if name not in (b"", b".")):
        if not isinstance(found, h5py.h5g.GroupID) or not found.links.exists(name):
            target = f"'{inner.decode(errors='replace')}' in {_file_of(start)}"
            raise source.error(f"it refers to {target}, which is missing", _RESTORE, key)
        found = follow_link(source, found, name, key, depth)
    return found


def _covers(origin: h5py.Dataset, mapping: Any) -> bool:
    wanted, space = mapping.vspace, mapping.src_space
    if wanted.get_select_type() == h5s.SEL_HYPERSLABS and _is_unlimited(wanted):
        return True  # the virtual dataset is only as long as its source
    if space.get_select_type() == h5s.SEL_ALL:
        return bool(origin.size >= wanted.get_select_npoints())
    bounds = space.get_select_bounds()
    return bounds is None or all(last < n for last, n in zip(bounds[1], origin.shape, strict=True))


def _is_unlimited(space: Any) -> bool:
    return bool(space.is_regular_hyperslab()) and any(h5s.UNLIMITED in part for part in space.get_regular_hyperslab())


def _check_external_storage(source: Source, dataset: h5py.Dataset, key: Key) -> None:
    remaining = dataset.nbytes
    for name, offset, size in dataset.external or ():
        prefix = _prefix("HDF5_EXTFILE_PREFIX", _file_of(dataset.id))
        path = os.path.abspath(os.path.join(prefix, name))
        LOCAL.check_allowed(path)
        if (stored := _size_of(path)) is None:
            remedy = "Put it back, or set HDF5_EXTFILE_PREFIX to its folder"
            raise source.error(f"its external storage {path} is missing", remedy, key)
        used = min(size, remaining)
        if used and stored < offset + used:
            raise truncated(path, stored, offset + used, key)
        remaining -= used


def _find(source: Source, name: str, referrer: str, prefix_variable: str, role: str, key: Key) -> str:
    """The file that HDF5 takes `name` to mean, by its own order of search."""
    relative = os.path.basename(name) if os.path.isabs(name) else name
    prefixes = filter(None, _prefix(prefix_variable, referrer).split(":"))
    folders = (*prefixes, os.path.dirname(referrer), "", os.path.dirname(LOCAL.resolve(referrer)))
    candidates = [name] * os.path.isabs(name) + [os.path.join(folder, relative) for folder in folders]
    for candidate in (path for path in candidates if _size_of(path) is not None):
        LOCAL.check_allowed(candidate)
        return os.path.abspath(candidate)
    raise source.error(f"{role} {name} is missing", _RESTORE, key)


def _prefix(variable: str, referrer: str) -> str:
    return os.environ.get(variable, "").replace("${ORIGIN}", os.path.dirname(referrer))


def _file_of(identifier: Any) -> str:
    return os.fsdecode(h5f.get_name(h5i.get_file_id(identifier)))
