"""Read a dataset whose bytes lie in other, plain files. HDF5 would read zeros past the end of one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5t

from loaderd.arrays.extents import Extent, bytes_of
from loaderd.arrays.layout import Layout, Region
from loaderd.formats.hdf5.dependencies import Dependencies
from loaderd.formats.hdf5.links import Node
from loaderd.formats.source import truncated
from loaderd.protocol.declaration import Key
from loaderd.storage.file import File, Stat


class _Segment(NamedTuple):
    """The dataset's bytes from `start` to `stop`, which lie at `offset` in the file of that name."""

    name: str
    offset: int
    start: int
    stop: int


class ExternalStorage(File):
    """A dataset's segments of external storage, end to end as one file."""

    def __init__(self, dependencies: Dependencies, node: Node, key: Key) -> None:
        self._dependencies, self._node, self._key = dependencies, node, key
        self._type, dataset = node.id.get_type(), h5py.Dataset(node.id)
        if dataset.dtype.hasobject:
            cause = "it is stored externally, but its items have a variable length or are references"
            raise dependencies.source.error(cause, "Write it again inside the HDF5 file", key)
        self._layout = Layout(np.dtype((np.void, self._type.get_size())), dataset.shape)
        self.path, self.stat = node.file.path, node.file.file.stat
        stops = [min(stop, self._layout.nbytes) for stop in accumulate(size for _, _, size in dataset.external)]
        places = zip(dataset.external, [0, *stops], stops, strict=False)
        self._segments = [_Segment(name, offset, start, stop) for (name, offset, _), start, stop in places]
        self._open, self._opened = ExitStack(), dict[_Segment, File]()  # the latest segment of a read

    def check(self) -> None:
        """Raise unless every segment is whole."""
        for segment in self._segments:
            if segment.start < segment.stop:
                with self._whole(segment):
                    pass

    def read_region(self, region: Region, dtype: np.dtype) -> np.ndarray:
        try:
            with self._open:
                stored = Extent.of(self._layout, 0, region).read(self)
        finally:
            self._opened.clear()
        wanted = h5t.py_create(dtype)
        buffer = np.zeros(stored.size * max(stored.itemsize, dtype.itemsize), np.uint8)  # HDF5 converts in place
        buffer[: stored.nbytes] = bytes_of(stored)
        if stored.size and wanted != self._type:
            h5t.convert(self._type, wanted, stored.size, buffer, np.zeros_like(buffer))
        return np.ndarray(stored.shape, dtype, buffer)

    def readv(self, offset: int, buffers: Sequence[memoryview | bytearray]) -> int:
        if (segment := next((each for each in self._segments if offset < each.stop), None)) is None:
            return 0
        if segment not in self._opened:
            self._open.close()
            self._opened = {segment: self._open.enter_context(self._whole(segment))}
        wanted = memoryview(buffers[0])[: segment.stop - offset]
        return self._opened[segment].readv(segment.offset + offset - segment.start, [wanted])

    def current_stat(self) -> Stat:
        return self._node.file.file.current_stat()

    @contextmanager
    def _whole(self, segment: _Segment) -> Iterator[File]:
        with self._dependencies.open_storage(segment.name, self._node.file, self._key) as file:
            if file.stat.size < (needed := segment.offset + segment.stop - segment.start):
                raise truncated(file.path, file.stat.size, needed)
            yield file
