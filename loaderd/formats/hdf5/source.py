"""HDF5, with netCDF-4 and MATLAB v7.3. Contiguous numbers are plain bytes; chunks and all else are decoded."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d

from loaderd.arrays.cf_packing import CfPacking
from loaderd.arrays.layout import Layout, Region, all_of, last_axes, shape_of
from loaderd.errors import examples
from loaderd.formats.chunks import RecentChunks
from loaderd.formats.hdf5 import conventions
from loaderd.formats.hdf5.chunk_ranges import chunk_ranges
from loaderd.formats.hdf5.chunks import Chunk
from loaderd.formats.hdf5.conventions import Attributes
from loaderd.formats.hdf5.datasets import NUMBERS, OpenDataset, as_array, contiguous_bytes
from loaderd.formats.hdf5.dependencies import Dependencies
from loaderd.formats.hdf5.dimensions import UnlimitedDimensions
from loaderd.formats.hdf5.files import Hdf5File
from loaderd.formats.hdf5.links import Node, follow_link
from loaderd.formats.hdf5.superblock import appended_bytes
from loaderd.formats.source import Source, Stored, without_dots
from loaderd.formats.unpacking import AS_STORED
from loaderd.protocol.declaration import Key

OPEN_DATASETS = 4  # each has a chunk cache of its own, of up to 8 MiB
REFERENCE_DEPTH = 8  # MATLAB nests cells; a longer chain is taken for a cycle
UNPACKED_AT_ONCE_BYTES = 2**20
_CHECK_KEY = "Check the key, or declare such files apart"
_RENAMED = "_nc4_non_coord_"  # netCDF's prefix for a variable that has a dimension's name, but other axes


class _Value(NamedTuple):
    """An open dataset, and what is meant by it."""

    dataset: OpenDataset
    empty: Layout | None
    packing: CfPacking | None


class Hdf5Source(Source):
    """An HDF5 file. A key is the path of a dataset or, with the `attribute` option, of that attribute's owner."""

    keys_are_paths = opens_path = True

    def open(self) -> None:
        self._root = Hdf5File(self.file)
        self._others = Dependencies(self)
        self._attribute: str | None = self.options.get("attribute")
        self._values: OrderedDict[Key, _Value] = OrderedDict()
        self._recent = RecentChunks[Chunk](self)
        self._groups: dict[Key, Node | None] = {}
        self._listed: set[Key] = set()  # the groups in which a wildcard has looked
        self._names: dict[Key, set[bytes]] = {}  # of the groups in which a name was not found
        self._dimensions = UnlimitedDimensions()
        self._is_end_checked = False  # which is left to `locate`, since a file is opened again for reading

    def children(self, group: Key) -> Iterable[str]:
        self._listed.add(without_dots(group))
        if (found := self._follow(group)) is None:
            return []
        with self._watching(found, group):
            return [name.decode(errors="surrogateescape") for name in found.names()]

    def locate(self, key: Key) -> Stored | None:
        if not self._is_end_checked and (size := appended_bytes(self._root)):
            surprise = f"another HDF5 file follows its end, as after cat, and those {size:,} bytes are ignored"
            self.warn("surplus", surprise, "Keep the files apart, and declare them with a pattern")
        self._is_end_checked = True
        if (found := self._follow(key)) is None:
            return None
        with self._watching(found, key):
            if self._attribute is not None:
                return self._locate_attribute(found)
            found, attributes = self._variable(found, key)
            if reason := conventions.why_no_array(attributes):
                self._pass_over(reason, key)
            elif isinstance(found.id, h5d.DatasetID):
                return self._locate_dataset(found, attributes, key)
            elif key and key[:-1] not in self._listed:
                self._pass_over_group(found, key)
        return None

    def read(self, key: Key, region: Region) -> Any:
        if self._attribute is None:
            return self._read(self._opened(key), region)
        with self._watching(found := self._existing(key), key):
            value = self._read_attribute(found)
        return None if value is None else last_axes(value, region)

    def stored_ranges(self, key: Key, region: Region) -> Iterable[tuple[int, int]]:
        if self._attribute is not None or not (dataset := self._opened(key).dataset).is_local:
            return ()
        if dataset.chunks:
            outer = region[: len(dataset.chunks)]
            return chunk_ranges(self.file, key, dataset.h5, outer, is_filtered=bool(dataset.filters))
        extent = dataset.extent(region)
        return [(piece.offset, piece.span) for _, piece in extent.pieces()] if extent else ()

    def is_packed(self, key: Key) -> bool:
        return self._attribute is not None or bool(self._opened(key).dataset.filters)

    def close(self) -> None:
        self._values.clear()
        self._recent.clear()
        self._groups.clear()
        self._others.close()
        self._root.h5.close()
        super().close()

    def _follow(self, key: Key) -> Node | None:
        """Return the object at `key`, or None if there is none."""
        if not key:
            return Node.root(self._root)
        if key[-1] in ("", "."):
            return self._follow(key[:-1])
        if key[:-1] not in self._groups:
            self._groups = {key[:-1]: self._follow(key[:-1])}  # scans ask for siblings in a row
        if (parent := self._groups[key[:-1]]) is None:
            return None
        with self._watching(parent, key):
            if parent.has(name := key[-1].encode(errors="surrogateescape")):
                return follow_link(self._others, parent, name, key)
            if conventions.holds_data(parent.id) and not self._is_below_wildcard(key):
                raise self.error(f"'{'/'.join(key[:-1])}' is an array, not a group", _CHECK_KEY, key)
            if key[:-1] not in self._names:  # HDF5 searches by bisection, which one damaged name leads astray
                self._names[key[:-1]] = set(parent.names())
            if name in self._names[key[:-1]]:
                raise ValueError("its group lists this name, but cannot find it")
        return None

    def _existing(self, key: Key) -> Node:
        if (found := self._follow(key)) is None:
            raise self.error("the key has gone since it was indexed", "Declare the dataset again", key)
        return found

    def _watching(self, node: Node, key: Key) -> AbstractContextManager[None]:
        return nullcontext() if node.file is self._root else self._others.using(node.file, key)

    def _variable(self, found: Node, key: Key) -> tuple[Node, Attributes]:
        """Return an object with its attributes or, for a netCDF dimension, the variable of the same name."""
        attributes = Attributes(found.id)
        may_be_renamed = "NAME" in attributes and key and key[:-1] not in self._listed
        if may_be_renamed and (renamed := self._follow((*key[:-1], _RENAMED + key[-1]))):
            return renamed, Attributes(renamed.id)
        return found, attributes

    def _pass_over(self, reason: conventions.NoArray, key: Key) -> None:
        """Let a wildcard pass over an object. Raises if it was named, since `missing=` would take it for absent."""
        if key[:-1] not in self._listed:
            raise self.error(reason.cause, reason.remedy, key)
        if reason.is_data:
            self.warn("no array", f"it is left out, since {reason.cause}", reason.remedy, key)

    def _pass_over_group(self, found: Node, key: Key) -> None:
        """Raise for a group that stands where an array is named, or warn if a wildcard has led there."""
        names = ["/".join((*key, name.decode(errors="replace"))) for name in found.names()]
        cause = f"it is no array, but a group that holds {examples(names, len(names)) or 'nothing'}"
        if not self._is_below_wildcard(key):
            raise self.error(cause, _CHECK_KEY, key)
        self.warn(
            "no array", f"it is left out, since {cause}", "Check the key, or list the wanted ones in a table", key
        )

    def _is_below_wildcard(self, key: Key) -> bool:
        return any(without_dots(key[:depth]) in self._listed for depth in range(len(key)))

    def _locate_dataset(self, found: Node, attributes: Attributes, key: Key) -> Stored:
        is_as_stored = found.file is self._root and not any(conventions.meaning_of(self, found.id, attributes, key))
        if is_as_stored and (place := contiguous_bytes(found.id)) and np.dtype(place[0].dtype).kind in NUMBERS:
            return self.plain(*place, key)
        dataset, empty, packing = self._value(found, attributes, key)
        self._check_sources(dataset, attributes, key)
        may_be_short = dataset.chunks and attributes.has_dimensions and self.options.get("unpack") is not False
        if may_be_short and (cause := self._dimensions.shortfall(dataset.h5, found.file.path)):
            surprise = f"{cause}, and it ends there, where netCDF would go on with its fill value"
            self.warn("short", surprise, f"Write the rest, or pass {AS_STORED}", key)
        if empty or (shape := dataset.shape) is None:
            return Stored(empty or Layout(None))
        if packing:
            return Stored(Layout(packing.dtype, shape, chunks=dataset.chunks or _slab(shape, packing.dtype)))
        dtype, inner = dataset.dtype.subdtype or (dataset.dtype, ())
        return Stored(Layout(dtype, shape + inner, chunks=dataset.chunks and dataset.chunks + inner))

    def _check_sources(self, dataset: OpenDataset, attributes: Attributes, key: Key) -> None:
        own = attributes.packing() if dataset.virtual else {}
        for origin in dataset.checked_sources():
            conventions.check_source_packing(self, own, origin.node.id, origin.node.file.path, key)

    def _value(
        self, found: Node, attributes: Attributes, key: Key, recent: RecentChunks[Chunk] | None = None
    ) -> _Value:
        meaning = conventions.meaning_of(self, found.id, attributes, key)
        dataset = OpenDataset(self._others, recent, key, found)
        if not meaning.empty:
            return _Value(dataset, None, meaning.packing)
        dimensions = dataset.read(all_of(dataset.shape or ()), dataset.dtype)
        return _Value(dataset, conventions.empty_layout(dimensions, attributes), None)

    def _opened(self, key: Key) -> _Value:
        if key not in self._values:
            with self._watching(found := self._existing(key), key):
                self._values[key] = self._value(*self._variable(found, key), key, self._recent)
            if len(self._values) > OPEN_DATASETS:
                self._values.popitem(last=False)
        self._values.move_to_end(key)
        return self._values[key]

    def _read(self, value: _Value, region: Region, depth: int = 0) -> np.ndarray | None:
        dataset, empty, packing = value
        if empty:
            return np.empty(shape_of(region), empty.dtype)
        if not dataset.virtual and dataset.shape is None:
            return None
        axes = len(region) - dataset.dtype.ndim
        array = dataset.read(region[:axes], dataset.dtype)
        if packing:
            return packing.unpacked(array)
        if dataset.dtype.ndim:
            array = last_axes(array, region[axes:])
        if array.dtype.hasobject:
            with dataset.watched():
                return self._dereferenced(array, dataset.node.file, depth)
        return array

    def _locate_attribute(self, owner: Node) -> Stored | None:
        if self._attribute not in h5py.HLObject(owner.id).attrs:
            return None
        value = self._read_attribute(owner)
        if value is None:
            return Stored(Layout(None))
        return Stored(Layout(value.dtype, value.shape), inlined=None if value.dtype.hasobject else value)

    def _read_attribute(self, owner: Node) -> np.ndarray | None:
        attributes = h5py.HLObject(owner.id).attrs
        value = attributes[self._attribute]
        if isinstance(value, h5py.Empty):
            return None
        if isinstance(value, str):
            return np.array(value)
        described = attributes.get_id(self._attribute)
        return self._dereferenced(as_array(value, described.dtype, bool(described.shape)), owner.file)

    def _dereferenced(self, array: np.ndarray, file: Hdf5File, depth: int = 0) -> np.ndarray:
        """Replace each reference by what it points at, since it means nothing outside its open file."""
        if not array.dtype.hasobject:
            return array
        if depth > REFERENCE_DEPTH:
            raise ValueError("its references form a cycle")
        for name in array.dtype.names or ():
            array[name] = self._dereferenced(array[name], file, depth)
        for at, item in () if array.dtype.names else np.ndenumerate(array):
            if isinstance(item, np.ndarray):
                array[at] = self._dereferenced(item, file, depth)
            elif isinstance(item, h5py.Reference):
                array[at] = self._referent(item, file, depth)
        return array

    def _referent(self, reference: h5py.Reference, file: Hdf5File, depth: int) -> Any:
        if not reference:
            return None
        target = file.h5[reference]
        if not isinstance(target, h5py.Dataset):
            return target.name
        dataset, empty, packing = value = self._value(Node(target.id, file), Attributes(target.id), ())
        if (shape := empty.shape if empty else dataset.shape) is None:
            return None
        if not isinstance(reference, h5py.RegionReference):
            return self._read(value, all_of(shape if empty else shape + dataset.dtype.shape), depth + 1)
        if dataset.virtual or dataset.external:
            cause = f"it refers to a region of '{target.name}', which is virtual or stored externally"
            raise self.error(cause, "Declare that dataset itself, and slice it")
        self.check_decoded_size(target.nbytes)
        array = as_array(target[reference], target.dtype, bool(shape))
        return packing.unpacked(array) if packing else self._dereferenced(array, file, depth + 1)


def _slab(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...] | None:
    """Choose the piece of an array without chunks that is unpacked at a time, so that a row costs little more."""
    if not shape or 0 in shape:
        return None
    count = UNPACKED_AT_ONCE_BYTES // dtype.itemsize
    return 1, *(min(n, max(1, count // math.prod(shape[axis + 1 :]))) for axis, n in enumerate(shape) if axis)
