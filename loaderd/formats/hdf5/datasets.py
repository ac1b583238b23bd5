"""Read the stored values of one dataset, wherever they lie: in its own file, in virtual sources or in plain files."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5i, h5p, h5t, h5z

from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Layout, Region, shape_of
from loaderd.formats.chunks import RecentChunks
from loaderd.formats.hdf5.chunks import Chunk, ChunkReader, Filters, is_decodable
from loaderd.formats.hdf5.dependencies import Dependencies
from loaderd.formats.hdf5.external import ExternalStorage
from loaderd.formats.hdf5.links import LINK_DEPTH, Node
from loaderd.formats.hdf5.virtual import VirtualDataset
from loaderd.protocol.declaration import Key

NUMBERS = "biufc"  # kinds of dtype


class OpenDataset:
    """An open dataset that is read for `key`. Without `recent`, its chunks are left to h5py."""

    def __init__(
        self, dependencies: Dependencies, recent: RecentChunks[Chunk] | None, key: Key, node: Node, depth: int = 0
    ) -> None:
        self._dependencies, self._source, self._recent, self._key = dependencies, dependencies.source, recent, key
        if depth > LINK_DEPTH:
            raise self._source.error("its virtual sources form a cycle", "Write the file again without them", key)
        self.node, self.h5 = node, h5py.Dataset(node.id, readonly=True)
        self.dtype: np.dtype = self.h5.dtype
        self.is_local = node.file.file is self._source.file
        properties = node.id.get_create_plist()
        layout = properties.get_layout()
        self.chunks: tuple[int, ...] | None = properties.get_chunk() if layout == h5d.CHUNKED else None
        self.filters = self._usable_filters(properties)
        self.external = ExternalStorage(dependencies, node, key) if properties.get_external_count() else None
        self.virtual = None
        if layout == h5d.VIRTUAL:
            open_source = partial(OpenDataset, dependencies, recent, key, depth=depth + 1)
            self.virtual = VirtualDataset(dependencies, node, properties, key, open_source)
        if self.chunks:
            self._source.check_decoded_size(math.prod(self.chunks) * self.dtype.itemsize, key)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Its shape, or None for a null dataspace. For a virtual one, h5py would have HDF5 open the sources."""
        return self.virtual.shape if self.virtual else self.h5.shape

    def checked_sources(self) -> Iterator["OpenDataset"]:
        """Check that all which it draws on is whole, and yield the datasets among that."""
        if self.external:
            self.external.check()
        for source in self.virtual.sources() if self.virtual else ():
            yield source
            yield from source.checked_sources()

    def read(self, region: Region, dtype: np.dtype) -> np.ndarray:
        """Read a region of its own axes, as `dtype`. A type that is an array itself adds axes."""
        self._source.check_decoded_size(math.prod(shape_of(region)) * dtype.itemsize, self._key)
        with self.watched():
            if self.virtual:
                return self.virtual.read(region, dtype)
            if self.external:
                return self.external.read_region(region, dtype)
            if dtype != self.dtype:
                return as_array(self.h5.astype(dtype)[region], dtype, bool(region))
            if self._chunk_reader:
                return self._chunk_reader.read(region)
            if extent := self.extent(region):
                return extent.read(self.node.file.file)
            return as_array(self.h5[region], dtype, bool(region))

    def extent(self, region: Region) -> Extent | None:
        """Locate a region in its file, if it lies there in one piece and as h5py would return it."""
        return self._contiguous and Extent.of(*self._contiguous, region)

    def watched(self) -> AbstractContextManager[None]:
        """Guard a block that reads from its file. The source's own file is watched by the source's caller."""
        return nullcontext() if self.is_local else self._dependencies.using(self.node.file, self._key)

    @cached_property
    def _contiguous(self) -> tuple[Layout, int] | None:
        return contiguous_bytes(self.node.id)

    @cached_property
    def _chunk_reader(self) -> ChunkReader | None:
        if not (self._recent and self.chunks and is_decodable(self.filters, self.dtype.itemsize)):
            return None
        if self.dtype.kind not in NUMBERS or _unconverted_type(self.node.id.get_type().encode()) is None:
            return None
        name, file = h5i.get_name(self.node.id), self.node.file
        if not self.filters:  # only without its cache does HDF5 read less than a whole chunk
            self.node.id.close()
            uncached = h5p.create(h5p.DATASET_ACCESS)
            uncached.set_chunk_cache(0, 0, 0)
            self.node = Node(h5d.open(file.h5.id, name, uncached), file)
            self.h5 = h5py.Dataset(self.node.id, readonly=True)
        return ChunkReader(file.path, name.decode(errors="surrogateescape"), self.h5, self.filters, self._recent)

    def _usable_filters(self, properties: h5p.PropDCID) -> Filters:
        filters = [properties.get_filter(number) for number in range(properties.get_nfilters())]
        for code, _, _, name in filters:
            if not h5z.filter_avail(code) and find_spec("hdf5plugin"):
                import hdf5plugin  # noqa: F401  (importing it registers the filters)
            if not h5z.filter_avail(code):
                raise self._source.error(
                    f"it is compressed with filter {code} ({name.decode(errors='replace')}), which HDF5 lacks here",
                    "Install the package hdf5plugin, or point HDF5_PLUGIN_PATH at the filter",
                    self._key,
                )
        return [(code, values) for code, _, values, _ in filters]


def contiguous_bytes(dataset: h5d.DatasetID) -> tuple[Layout, int] | None:
    """Return the layout and offset of a dataset whose file holds it in one piece, as h5py would return it."""
    if (offset := dataset.get_offset()) is None or (shape := dataset.shape) is None:
        return None
    if (dtype := _unconverted_type(dataset.get_type().encode())) is None:
        return None
    layout = Layout(dtype, shape)
    # A dataset that was never written may claim an offset all the same.
    if dataset.get_storage_size() != layout.nbytes or dataset.get_create_plist().get_external_count():
        return None
    return layout, offset


@lru_cache(maxsize=256)
def _unconverted_type(encoded: bytes) -> np.dtype | None:
    """Return the dtype of an encoded HDF5 type, or None if h5py would convert its stored bytes."""
    dtype: np.dtype = (stored := h5t.decode(encoded)).dtype
    if dtype.hasobject or dtype.subdtype or stored != h5t.py_create(dtype, logical=True):
        return None
    return np.dtype(dtype.str) if dtype.kind in NUMBERS else dtype


def as_array(value: Any, dtype: np.dtype, has_axes: bool) -> np.ndarray:
    """Make an array of what h5py returned. It unwraps scalars, so one of variable length looks like an array itself."""
    if has_axes or dtype.subdtype:
        return np.asarray(value)
    array = np.empty((), dtype)
    array[()] = value
    return array
