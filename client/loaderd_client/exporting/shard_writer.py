"""Write one field's shard as its batches come. `loaderd.formats.export_shard` reads it."""

import math
import os
from array import array
from pathlib import Path

import numpy as np

from loaderd.arrays.extents import bytes_of
from loaderd.formats.export_shard import DECODERS, INDEX_DTYPE, index_path, stored_dtype
from loaderd.formats.npy import MAGIC
from loaderd_client.exporting.columns import ExportColumn
from loaderd_client.exporting.manifest import FieldSchema

_LONGEST_AXIS = 2**63 - 1
_HEADER_ALIGNMENT = 64


class ShardWriter:
    """Appends one field's samples to a .npy file, and writes an index beside it if they differ in shape.

    Rows and samples laid end to end are the same bytes, so only the header, written last, says which they are. Nothing
    is buffered and no file stays open, so a fork inherits nothing and any number of fields can be written.
    """

    def __init__(self, path: Path, schema: FieldSchema) -> None:
        self._path, self._dtype, self._axes = path, stored_dtype(schema.type), len(schema.shape)
        self._is_encoded = schema.type in DECODERS
        self._lengths, self._count = array("q"), 0
        self._data_start = self._end = len(_header(self._dtype, (_LONGEST_AXIS,) * (1 + self._axes)))

    def append(self, column: ExportColumn) -> None:
        write_at(self._path, bytes_of(column.data), self._end)
        self._end += column.data.nbytes
        self._lengths.frombytes(column.shapes.tobytes())
        self._count += len(column.shapes)

    def finish(self) -> None:
        """Write the header and any index, and return once the shard is on the disk."""
        shapes = np.array(self._lengths, INDEX_DTYPE).reshape(self._count, self._axes)
        shape = (self._count, *shapes[0].tolist())
        if self._is_encoded or (shapes != shapes[0]).any():
            sizes = shapes.prod(axis=1)
            index = np.column_stack([sizes.cumsum() - sizes, shapes]).astype(INDEX_DTYPE)
            content = _header(INDEX_DTYPE, index.shape) + index.tobytes()
            write_at(Path(index_path(str(self._path))), content, 0, sync=True)
            shape = (int(sizes.sum()),)
        write_at(self._path, _header(self._dtype, shape, self._data_start), 0, sync=True)


def write_at(path: Path, data: bytes | memoryview, offset: int, *, sync: bool = False) -> None:
    fd, rest = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), memoryview(data)
    try:
        while rest:
            written = os.pwrite(fd, rest, offset)
            rest, offset = rest[written:], offset + written
        if sync:
            os.fsync(fd)
    finally:
        os.close(fd)


def _header(dtype: np.dtype, shape: tuple[int, ...], size: int = 0) -> bytes:
    """Make a version 1 .npy header, padded to `size` if that is given. NumPy's own writer cannot be told a size."""
    text, start = repr({"descr": dtype.str, "fortran_order": False, "shape": shape}), MAGIC + b"\x01\x00"
    size = size or math.ceil((len(start) + 2 + len(text) + 1) / _HEADER_ALIGNMENT) * _HEADER_ALIGNMENT
    length = size - len(start) - 2
    return start + length.to_bytes(2, "little") + text.ljust(length - 1).encode() + b"\n"
