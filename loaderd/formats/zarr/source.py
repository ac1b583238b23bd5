"""Zarr stores. A key is the path of an array, whose chunks are files below the store's folder."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from loaderd.arrays.cf_packing import CfPacking
from loaderd.arrays.layout import Layout, Region
from loaderd.errors import DataError, examples
from loaderd.formats.chunks import RecentChunks
from loaderd.formats.source import Source, Stored, without_dots
from loaderd.formats.unpacking import packing_to_apply
from loaderd.formats.zarr.arrays import ChunkReader
from loaderd.formats.zarr.chunk_files import Changed, ChunkFiles, Inventory
from loaderd.formats.zarr.metadata import Node, dimensions_and_coordinates, parse_array, read_node
from loaderd.protocol.declaration import Key
from loaderd.storage.file import DECLARE_AGAIN, FETCH_AGAIN
from loaderd.storage.registry import store_for
from loaderd.storage.store import is_hidden

OPEN_ARRAYS = 256  # which hold no descriptors
_CHECK_KEY = "Check the key, or declare such stores apart"


class _Array(NamedTuple):
    """An open array, and what is meant by it."""

    node: Node
    inventory: Inventory
    layout: Layout
    reader: ChunkReader
    packing: CfPacking | None


class ZarrSource(Source):
    """A Zarr store. Its `file` is the metadata at its top, and each array that is located becomes a dependency."""

    keys_are_paths = True

    def open(self) -> None:
        self.path = os.path.dirname(self.file.path)
        self.self_contained = False
        self._store = store_for(self.file.path)
        self._arrays: OrderedDict[Key, _Array] = OrderedDict()
        self._recent = RecentChunks[np.ndarray](self)
        self._listed: set[Key] = set()  # the groups in which a wildcard has looked

    def children(self, group: Key) -> Iterable[str]:
        self._listed.add(group := without_dots(group))
        if (node := self._node(group)) and node.is_array:
            return []
        return self._members(group)

    def locate(self, key: Key) -> Stored | None:
        if (node := self._node(key)) is None:
            self._confirm_absence(key)
        elif node.is_array:
            return Stored(self._open_array(key, node).layout)
        elif not key or key[:-1] not in self._listed:
            names = ["/".join((*key, name)) for name in self._members(key)]
            self._pass_over(f"it is no array, but a group that holds {examples(names, len(names)) or 'nothing'}", key)
        return None

    def read(self, key: Key, region: Region) -> np.ndarray:
        return self._read(key, lambda reader: reader.read(region))

    def read_rows(self, key: Key, rows: np.ndarray, others: Region) -> np.ndarray:
        return self._read(key, lambda reader: reader.read_rows(rows, others))

    def prefetch(self, key: Key, regions: Iterable[Region]) -> None:
        self._array(key).reader.prefetch(regions)

    def has_changed(self, key: Key) -> bool:
        try:
            if (node := self._node(key)) and node.is_array:
                ChunkFiles(self._folder(key), node, parse_array(node.texts), self._stamp(key)).check_sample()
        except Changed:
            return True
        return False

    def dimensions_and_coordinates(self, key: Key) -> tuple[list[str], list[str]]:
        """Return the names of an array's axes, and of the other arrays that xarray takes for its coordinates."""
        return dimensions_and_coordinates(self._array(key).node)

    def close(self) -> None:
        self._arrays.clear()
        self._recent.clear()
        super().close()

    def _read(self, key: Key, read: Callable[[ChunkReader], np.ndarray]) -> np.ndarray:
        array = self._array(key)
        try:
            values = read(array.reader)
        finally:
            self._check_metadata(key, array.node)
        if not array.packing:
            return values
        self.check_decoded_size(values.size * array.packing.dtype.itemsize, key)
        return array.packing.unpacked(values)

    def _folder(self, key: Key) -> str:
        if ".." in key:
            raise self.error("a key cannot lead upwards", "Check the key", key)
        return "/".join((self.path, *key))

    def _node(self, key: Key) -> Node | None:
        try:
            return read_node(self._folder(key))
        except ValueError as error:
            raise self.error(str(error), FETCH_AGAIN, key) from None

    def _members(self, group: Key) -> list[str]:
        entries = self._store.list(self._folder(group))
        return sorted(name for name in (*entries.folders, *entries.links) if not is_hidden(name)) if entries else []

    def _confirm_absence(self, key: Key) -> None:
        """Complain of a key without metadata, unless there is nothing at all: `missing=` would take it for absent."""
        if key and (parent := self._node(key[:-1])) and parent.is_array:
            if not self._is_below_wildcard(key):
                raise self.error(f"'{'/'.join(key[:-1]) or self.path}' is an array, not a group", _CHECK_KEY, key)
        elif self._store.is_folder(self._folder(key)):
            self._pass_over("it is a folder without zarr.json or .zarray, as after a copy without hidden files", key)

    def _pass_over(self, cause: str, key: Key) -> None:
        """Raise for something else that stands where an array is named, or warn if a wildcard has led there."""
        if not self._is_below_wildcard(key):
            raise self.error(cause, _CHECK_KEY, key)
        self.warn("no array", f"it is left out, since {cause}", "Check the key, or list the keys in a table", key)

    def _is_below_wildcard(self, key: Key) -> bool:
        return any(key[:depth] in self._listed for depth in range(len(key)))

    def _array(self, key: Key) -> _Array:
        """Return the array as the present reader's index knows it. A worker's jobs may have different indexes."""
        if (array := self._arrays.get(key)) and (stamp := self._stamp(key)) and array.inventory == Inventory.of(stamp):
            self._arrays.move_to_end(key)
            return array
        if not (node := self._node(key)) or not node.is_array:
            raise self._changed(key, node)
        return self._open_array(key, node)

    def _open_array(self, key: Key, node: Node) -> _Array:
        try:
            metadata = parse_array(node.texts)
            files = ChunkFiles(self._folder(key), node, metadata, self._stamp(key))
        except Changed:
            raise self._changed(key, node) from None
        if not self._stamp(key):
            self.dependencies["/".join(key)] = tuple(files.stamp)
        packing = packing_to_apply(self, metadata.dtype, metadata.packing, key)
        chunks = metadata.chunk_shape if metadata.shape and 0 not in metadata.shape else None
        layout = Layout(packing.dtype if packing else metadata.dtype, metadata.shape, chunks=chunks)
        reader = ChunkReader(self, key, metadata, files, self._recent)
        self._arrays[key] = _Array(node, files.inventory, layout, reader, packing)
        if len(self._arrays) > OPEN_ARRAYS:
            self._arrays.popitem(last=False)
        return self._arrays[key]

    def _stamp(self, key: Key) -> Sequence[int] | None:
        """Return the stamp that an array had when it was indexed, or else when it was first seen."""
        return self.indexed.get(name := "/".join(key)) or self.dependencies.get(name)

    def _check_metadata(self, key: Key, node: Node) -> None:
        """Raise if the array has been resized or replaced, or has gone with its store."""
        if any(self._store.stat(path) != stat for path, stat in node.stats.items()):
            del self._arrays[key]
            self._array(key)  # after a chmod, this finds it as it was

    def _changed(self, key: Key, node: Node | None) -> DataError:
        if node is None:
            return self.error("the array has gone since it was indexed", "Restore or mount it", key)
        return self.error("the array's metadata has changed since it was indexed", DECLARE_AGAIN, key)
