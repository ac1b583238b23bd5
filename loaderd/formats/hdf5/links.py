"""Walk from a group to an object. Each link is followed by hand, so that HDF5 opens no file on the way."""

import os
from typing import Any, NamedTuple

from h5py import h5g, h5l, h5o

from loaderd.formats.hdf5.dependencies import LINK_TARGET, RESTORE, Dependencies
from loaderd.formats.hdf5.files import Hdf5File
from loaderd.protocol.declaration import Key

LINK_DEPTH = 16  # HDF5's own limit


class Node(NamedTuple):
    """A group, a dataset or a named type, and the file that holds it."""

    id: Any
    file: Hdf5File

    @staticmethod
    def root(file: Hdf5File) -> "Node":
        return Node(h5o.open(file.h5.id, b"/"), file)

    def has(self, name: bytes) -> bool:
        return isinstance(self.id, h5g.GroupID) and bool(self.id.links.exists(name))

    def names(self) -> list[bytes]:
        names: list[bytes] = []
        if isinstance(self.id, h5g.GroupID):
            self.id.links.iterate(names.append)
        return names


def follow_link(dependencies: Dependencies, parent: Node, name: bytes, key: Key, depth: int = 0) -> Node:
    """Return the object behind one of a group's names. Raises if it leads nowhere."""
    kind = parent.id.links.get_info(name).type
    if kind == h5l.TYPE_HARD:
        return Node(h5o.open(parent.id, name), parent.file)
    if depth > LINK_DEPTH:
        raise dependencies.source.error("its links form a cycle", "Write the file again without them", key)
    if kind == h5l.TYPE_SOFT:
        return descend(dependencies, parent, parent.id.links.get_val(name), key, depth + 1)
    file_name, inner = parent.id.links.get_val(name)
    file = dependencies.open_hdf5(LINK_TARGET, os.fsdecode(file_name), parent.file, key)
    with dependencies.using(file, key):
        return descend(dependencies, Node.root(file), inner, key, depth + 1)


def descend(dependencies: Dependencies, start: Node, inner: bytes, key: Key, depth: int = 0) -> Node:
    """Return the object at a path that a link or a virtual dataset names. Raises if there is none."""
    found = Node.root(start.file) if inner.startswith(b"/") else start
    for name in (name for name in inner.split(b"/") if name not in (b"", b".")):
        if not found.has(name):
            target = f"'{inner.decode(errors='replace')}' in {start.file.path}"
            raise dependencies.source.error(f"it refers to {target}, which is missing", RESTORE, key)
        found = follow_link(dependencies, found, name, key, depth)
    return found
