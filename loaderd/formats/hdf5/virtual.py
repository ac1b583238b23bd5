"""Read a virtual dataset from its sources, one at a time. HDF5 would keep all open, and fill in for any that fails."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5p, h5s

from loaderd.arrays.layout import Region, shape_of
from loaderd.formats.hdf5.dependencies import RESTORE, VIRTUAL_SOURCE, Dependencies
from loaderd.formats.hdf5.links import Node, descend
from loaderd.formats.hdf5.selections import Selection, copy_selected, unlimited_axis
from loaderd.protocol.declaration import Key

if TYPE_CHECKING:
    from loaderd.formats.hdf5.datasets import OpenDataset

_ENDLESS = np.iinfo(np.int64).max


class _Mapping(NamedTuple):
    """An open source, the elements that are taken from it, and where they go."""

    dataset: "OpenDataset"
    source: Selection
    target: Selection


class VirtualDataset:
    """The mappings of one virtual dataset. `open_dataset` opens a source, which may be virtual itself."""

    def __init__(
        self,
        dependencies: Dependencies,
        node: Node,
        properties: h5p.PropDCID,
        key: Key,
        open_dataset: Callable[[Node], "OpenDataset"],
    ) -> None:
        self._dependencies, self._node, self._properties, self._key = dependencies, node, properties, key
        self._open_dataset, self._name = open_dataset, object()
        count = properties.get_virtual_count()
        self._stored_shape: tuple[int, ...] = (properties.get_virtual_vspace(0) if count else node.id).shape
        self._firsts, self._lasts = np.zeros((2, count, len(self._stored_shape)), np.int64)
        self._is_used = np.ones(count, bool)
        for number in range(count):
            space = properties.get_virtual_vspace(number)
            if space.get_select_type() == h5s.SEL_ALL or unlimited_axis(space) is not None:
                self._lasts[number] = _ENDLESS
            elif space.get_select_npoints():
                self._firsts[number], self._lasts[number] = space.get_select_bounds()
            else:
                self._is_used[number] = False

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Its shape. An axis that is mapped without a limit is as long as the sources make it."""
        used = np.flatnonzero(self._is_used).tolist()
        endless = {unlimited_axis(self._properties.get_virtual_vspace(number)) for number in used} - {None}
        ends = [self._mapping(number).target.ends for number in used] if endless else []
        return tuple(max(end[at] for end in ends) if at in endless else n for at, n in enumerate(self._stored_shape))

    def sources(self) -> Iterator["OpenDataset"]:
        """Open each source in turn. Raises unless it holds what is taken from it."""
        return (self._mapping(number).dataset for number in np.flatnonzero(self._is_used).tolist())

    def read(self, region: Region, dtype: np.dtype) -> np.ndarray:
        out = np.zeros(shape_of(region), dtype)
        if self._properties.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
            out[...] = h5py.Dataset(self._node.id).fillvalue
        elif dtype.kind == "O":
            out.fill(b"" if h5py.check_string_dtype(dtype) else np.empty(0, h5py.check_vlen_dtype(dtype)))
        starts, stops = [part.start for part in region], [part.stop for part in region]
        is_touched = self._is_used & ((self._firsts < stops) & (self._lasts >= starts)).all(axis=1)
        for dataset, source, target in map(self._mapping, np.flatnonzero(is_touched).tolist()):
            copy_selected(partial(dataset.read, dtype=dtype), source, target, region, out)
        return out

    def _mapping(self, number: int) -> _Mapping:
        return self._dependencies.kept((self._name, number), partial(self._open_mapping, number))

    def _open_mapping(self, number: int) -> _Mapping:
        properties, dependencies, key, file = self._properties, self._dependencies, self._key, self._node.file
        names = properties.get_virtual_filename(number), properties.get_virtual_dsetname(number)
        if any("%b" in name.replace("%%", "") for name in names):
            raise dependencies.source.error(
                "it is a virtual dataset of numbered sources, so a missing one cannot be told from zeros",
                "Declare the source files themselves, with a pattern",
                key,
            )
        file_name, inner = (name.replace("%%", "%") for name in names)
        if file_name != ".":
            file = dependencies.open_hdf5(VIRTUAL_SOURCE, file_name, file, key)
        with dependencies.using(file, key):
            node = descend(dependencies, Node.root(file), inner.encode(errors="surrogateescape"), key)
            found = self._fit(number, node, inner)
        if isinstance(found, str):
            raise dependencies.source.error(f"{VIRTUAL_SOURCE.description} {file.path} {found}", RESTORE, key)
        return found

    def _fit(self, number: int, node: Node, name: str) -> _Mapping | str:
        """Apply a mapping to the source's `node`, or say how that falls short."""
        dataset = self._open_dataset(node) if isinstance(node.id, h5d.DatasetID) else None
        if dataset is None or (shape := dataset.shape) is None:
            return f"has no array at '{name}'"
        taken, space = self._properties.get_virtual_srcspace(number), self._properties.get_virtual_vspace(number)
        if taken.get_select_type() != h5s.SEL_ALL and len(taken.shape) != len(shape):
            return f"has another number of axes in '{name}'"
        source, is_limited = Selection.of(taken, shape), unlimited_axis(space) is None
        target = Selection.of(space, space.shape) if is_limited else Selection.of_size(space, source.size)
        if source.size != target.size or not all(map(int.__le__, source.ends, shape)):
            return f"holds too {'much' if source.size > target.size else 'little'} of '{name}'"
        return _Mapping(dataset, source, target)
