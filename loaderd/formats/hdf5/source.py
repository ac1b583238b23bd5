"""HDF5, with netCDF-4 and MATLAB v7.3. Contiguous numbers are plain bytes; chunks and all else are decoded."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5l, h5o, h5p, h5t, h5z

from loaderd.arrays.layout import Layout, Region, last_axes
from loaderd.formats.hdf5 import links
from loaderd.formats.hdf5.chunk_ranges import chunk_ranges
from loaderd.formats.hdf5.chunks import ChunkReader, Filters, RecentChunks, is_decodable
from loaderd.formats.source import Source, Stored
from loaderd.protocol.declaration import Key
from loaderd.system.shortage import require_descriptors

OPEN_DATASETS = 4  # each has a chunk cache of its own, of up to 8 MiB
METADATA_CACHE_BYTES = 2**20  # HDF5 lets it grow to 32 MiB of file bytes, which take ten times that in memory
SPARE_DESCRIPTORS = 8  # if so many are left after a read, HDF5 has lacked none during it
REFERENCE_DEPTH = 8  # MATLAB nests cells; a longer chain is taken for a cycle


class _Opened(NamedTuple):
    """An open dataset, and how its chunks are read."""

    dataset: h5py.Dataset
    is_local: bool
    filters: Filters
    chunks: ChunkReader | None  # None where h5py does the reading


class Hdf5Source(Source):
    """An HDF5 file. A key is the path of a dataset or, with the `attribute` option, of that attribute's owner."""

    keys_are_paths = opens_path = True

    def open(self) -> None:
        try:
            self._h5 = h5py.File(self.file.stream()) if self.file.fd is None else links.open_hdf5(self.path)
        except links.BeingWritten as error:
            raise self.error(str(error), "Close it there, or set HDF5_USE_FILE_LOCKING=FALSE") from None
        if self._h5.mode != "r":  # HDF5 shared the writer's handle, and the bytes on disk may lag behind it
            self._h5.close()
            raise self.error("this process has it open for writing", "Close it first")
        config = self._h5.id.get_mdc_config()
        config.set_initial_size = True
        config.min_size = config.initial_size = config.max_size = METADATA_CACHE_BYTES
        self._h5.id.set_mdc_config(config)
        self._attribute: str | None = self.options.get("attribute")
        self._datasets: OrderedDict[Key, _Opened] = OrderedDict()
        self._recent = RecentChunks(self)
        self._plain_types: dict[bytes, np.dtype | None] = {}
        self._groups: dict[Key, tuple[Any, bool]] = {}

    def children(self, group: Key) -> Iterable[str]:
        found, _ = self._follow(group)
        names: list[bytes] = []
        if isinstance(found, h5py.h5g.GroupID):
            found.links.iterate(names.append)
        return [name.decode(errors="surrogateescape") for name in names]

    def locate(self, key: Key) -> Stored | None:
        found, is_local = self._follow(key)
        if found is None:
            return None
        if self._attribute is not None:
            return self._locate_attribute(found)
        if not isinstance(found, h5d.DatasetID):
            return None
        shape = found.shape
        if shape is None:  # a null dataspace
            return Stored(Layout(None))
        if is_local and (dtype := self._plain_type(found)) is not None:
            layout, offset = Layout(dtype, shape), found.get_offset()
            # A dataset that was never written may claim an offset all the same.
            if offset is not None and found.get_storage_size() == layout.nbytes and not _has_external_storage(found):
                return self.plain(layout, offset, key)
        return self._locate_for_library(key, h5py.Dataset(found))

    def read(self, key: Key, region: Region) -> Any:
        if self._attribute is not None:
            value = self._read_attribute(self._follow(key)[0])
            return None if value is None else last_axes(value, region)
        dataset, _, _, chunks = self._opened(key)
        if dataset.shape is None:
            return None
        axes = len(dataset.shape)  # h5py keeps the shape, but asks HDF5 for `ndim`
        outer, inner = region[:axes], region[axes:]
        wanted = math.prod(len(range(part.start, part.stop, part.step)) for part in outer)
        self.check_decoded_size(wanted * dataset.dtype.itemsize, key)
        if chunks is not None:
            return chunks.read(region)
        value = _as_array(self._select(dataset, outer), dataset.dtype, bool(outer))
        return self._dereferenced(last_axes(value, inner), dataset.file)

    def stored_ranges(self, key: Key, region: Region) -> Iterable[tuple[int, int]]:
        if self._attribute is not None:
            return ()
        dataset, is_local, filters, _ = self._opened(key)
        if not is_local or not dataset.chunks:
            return ()
        return chunk_ranges(self.file, key, dataset, region[: len(dataset.shape)], is_filtered=bool(filters))

    def is_packed(self, key: Key) -> bool:
        return self._attribute is not None or bool(self._opened(key).filters)

    def close(self) -> None:
        self._datasets.clear()
        self._recent.clear()
        self._groups.clear()
        self._h5.close()
        super().close()

    def _select(self, dataset: h5py.Dataset, selection: Any) -> Any:
        """Read through HDF5, which keeps virtual sources open and silently fills in for those that it cannot open."""
        value = dataset[selection]
        if not self.self_contained:
            require_descriptors(SPARE_DESCRIPTORS)
        return value

    def _follow(self, key: Key) -> tuple[Any, bool]:
        """The object at `key` or None, and whether it is stored in this file."""
        if not key:
            return h5o.open(self._h5.id, b"/"), True
        if key[-1] in ("", "."):
            return self._follow(key[:-1])
        if key[:-1] not in self._groups:
            self._groups = {key[:-1]: self._follow(key[:-1])}  # scans ask for siblings in a row
        parent, is_local = self._groups[key[:-1]]
        name = key[-1].encode(errors="surrogateescape")
        if not isinstance(parent, h5py.h5g.GroupID) or not parent.links.exists(name):
            return None, False
        if parent.links.get_info(name).type == h5l.TYPE_HARD:
            return h5o.open(parent, name), is_local
        target = links.follow_link(self, parent, name, key)
        is_local = target.fileno == self._h5.id.fileno
        self.self_contained &= is_local
        return target, is_local

    def _plain_type(self, dataset: h5d.DatasetID) -> np.dtype | None:
        """The dtype, if h5py would return the stored bytes unconverted."""
        stored = dataset.get_type()
        if (encoded := stored.encode()) not in self._plain_types:
            dtype = stored.dtype
            unconverted = dtype.kind in "biufc" and stored == h5t.py_create(dtype, logical=True)
            self._plain_types[encoded] = np.dtype(dtype.str) if unconverted else None
        return self._plain_types[encoded]

    def _locate_for_library(self, key: Key, dataset: h5py.Dataset) -> Stored:
        self._check_readable(key, dataset)
        dtype, inner = dataset.dtype.subdtype or (dataset.dtype, ())
        chunks = dataset.chunks and dataset.chunks + inner
        return Stored(Layout(dtype, dataset.shape + inner, chunks=chunks))

    def _check_readable(self, key: Key, dataset: h5py.Dataset) -> None:
        if dataset.is_virtual or dataset.external:
            self.self_contained = False
            for source in links.stored_sources(self, dataset, key):
                self._check_filters(key, source)
        self._check_filters(key, dataset)

    def _check_filters(self, key: Key, dataset: h5py.Dataset) -> None:
        if dataset.chunks:
            self.check_decoded_size(math.prod(dataset.chunks) * dataset.dtype.itemsize, key)
        properties = dataset.id.get_create_plist()
        for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
            if not h5z.filter_avail(code) and find_spec("hdf5plugin"):
                import hdf5plugin  # noqa: F401  (importing it registers the filters)
            if not h5z.filter_avail(code):
                raise self.error(
                    f"it is compressed with filter {code} ({name.decode(errors='replace')}), which HDF5 lacks here",
                    "Install the package hdf5plugin, or point HDF5_PLUGIN_PATH at the filter",
                    key,
                )

    def _opened(self, key: Key) -> _Opened:
        if key not in self._datasets:
            self._datasets[key] = self._open_dataset(key)
            if len(self._datasets) > OPEN_DATASETS:
                self._datasets.popitem(last=False)
        self._datasets.move_to_end(key)
        return self._datasets[key]

    def _open_dataset(self, key: Key) -> _Opened:
        found, is_local = self._follow(key)
        dataset = h5py.Dataset(found, readonly=True)
        self._check_readable(key, dataset)
        properties = found.get_create_plist()
        filters = [
            (code, values) for code, _, values, _ in map(properties.get_filter, range(properties.get_nfilters()))
        ]
        if not dataset.chunks or self._plain_type(found) is None or not is_decodable(filters, dataset.dtype.itemsize):
            return _Opened(dataset, is_local, filters, None)
        if is_local and not filters:  # only without its cache does HDF5 read less than a whole chunk
            found.close()
            uncached = h5p.create(h5p.DATASET_ACCESS)
            uncached.set_chunk_cache(0, 0, 0)
            name = "/".join(("", *key)).encode(errors="surrogateescape")
            dataset = h5py.Dataset(h5d.open(self._h5.id, name, uncached), readonly=True)
        return _Opened(dataset, is_local, filters, ChunkReader(self, key, dataset, filters, self._recent))

    def _locate_attribute(self, owner: Any) -> Stored | None:
        if self._attribute not in h5py.HLObject(owner).attrs:
            return None
        value = self._read_attribute(owner)
        if value is None:
            return Stored(Layout(None))
        return Stored(Layout(value.dtype, value.shape), inlined=None if value.dtype.hasobject else value)

    def _read_attribute(self, owner: Any) -> np.ndarray | None:
        holder = h5py.HLObject(owner)
        value = holder.attrs[self._attribute]
        if isinstance(value, h5py.Empty):
            return None
        if isinstance(value, str):
            return np.array(value)
        described = holder.attrs.get_id(self._attribute)
        return self._dereferenced(_as_array(value, described.dtype, bool(described.shape)), holder.file)

    def _dereferenced(self, array: np.ndarray, file: h5py.File, depth: int = 0) -> np.ndarray:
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

    def _referent(self, reference: h5py.Reference, file: h5py.File, depth: int) -> Any:
        if not reference:
            return None
        target = file[reference]
        if not isinstance(target, h5py.Dataset):
            return target.name
        if target.shape is None:
            return None
        self._check_readable((target.name,), target)
        self.check_decoded_size(target.nbytes, (target.name,))
        value = self._select(target, reference if isinstance(reference, h5py.RegionReference) else ())
        return self._dereferenced(_as_array(value, target.dtype, bool(target.shape)), file, depth + 1)


def _has_external_storage(dataset: h5d.DatasetID) -> bool:
    return bool(dataset.get_create_plist().get_external_count())


def _as_array(value: Any, dtype: np.dtype, has_axes: bool) -> np.ndarray:
    """Make an array of what h5py returned. It unwraps scalars, so one of variable length looks like an array itself."""
    if has_axes or dtype.subdtype:
        return np.asarray(value)
    array = np.empty((), dtype)
    array[()] = value
    return array
