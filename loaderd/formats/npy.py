"""NumPy's .npy files: a text header, then the array as plain bytes, or pickled if it holds objects."""

from __future__ import annotations

import ast
import math
import pickle
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from loaderd.arrays.layout import Layout, fortran_strides
from loaderd.formats.containers.blobs import Blob
from loaderd.formats.source import Stored
from loaderd.formats.unpickling.arrays import holds_objects
from loaderd.formats.unpickling.nodes import Array
from loaderd.formats.unpickling.recorder import Recorder
from loaderd.formats.unpickling.source import PickleTree, TreeSource
from loaderd.protocol.declaration import Key

MAGIC = b"\x93NUMPY"
HEADER_LIMIT = 2**20  # far above np.load's own 10,000, and still quick to parse
# By major version: the bytes that hold the header's length, and its encoding.
_VERSIONS = {1: (2, "latin1"), 2: (4, "latin1"), 3: (4, "utf8")}
_PYTHON2_LONG = re.compile(r"""('[^']*'|"[^"]*")|(?<=\d)L""")


class NpySource(TreeSource):
    """A .npy file. Only an array of objects, or a key into the array, needs the pickle tree."""

    scanned, key_depth = False, 0

    def open(self) -> None:
        self._layout, self._offset = read_header(lambda size: self.file.read(0, size))
        if not holds_objects(self._layout):
            warn_of_surplus(Blob.of_file(self), self._offset + self._layout.nbytes)

    def record(self) -> PickleTree:
        return array_tree(Blob.of_file(self), self._layout, self._offset)

    def locate(self, key: Key) -> Stored | None:
        if key or holds_objects(self._layout):
            return super().locate(key)
        return self.plain(self._layout, self._offset)

    def deciding_header(self) -> bytes:
        return b"" if holds_objects(self._layout) or self.warnings else self.file.read(0, self._offset)


def array_tree(file: Blob, layout: Layout, offset: int, within: Key = ()) -> PickleTree:
    """Build the tree of what follows a .npy header: the array's bytes or, if it holds objects, a pickle of it."""
    data = file.part(offset, file.size - offset)

    def load() -> Any:
        return pickle.load(data.stream(), encoding="latin1")

    if not holds_objects(layout):
        warn_of_surplus(file, offset + layout.nbytes, within)
        return PickleTree(file.source, Array(layout, data.part(0, layout.nbytes)), (), load, within)
    recorder = Recorder(data)
    root = recorder.load()
    warn_of_surplus(file, file.size - recorder.rest.size, within)
    return PickleTree(file.source, root, recorder.calls, load, within)


def warn_of_surplus(file: Blob, end: int, key: Key = ()) -> None:
    """Warn if a .npy file goes on after its array's `end`. Only that array is delivered, as by np.load."""
    if (size := file.size - end) <= 0:
        return
    if file.offset is not None and file.part(end, size).head(len(MAGIC)) == MAGIC:
        cause, remedy = "as after several calls of np.save", "Save the arrays as one, or to a file each"
    else:
        cause = "more than its header declares"
        remedy = "If they are further rows, save the whole array again, or read it with ld.raw and header_bytes="
    file.source.warn("surplus", f"{size:,} bytes follow its first array, {cause}, and are ignored", remedy, key)


def read_header(first_bytes: Callable[[int], bytes]) -> tuple[Layout, int]:
    """Parse a .npy header into the data's layout and offset. `first_bytes(n)` returns up to n of the first bytes."""
    head = first_bytes(128)
    if not head.startswith(MAGIC):
        raise ValueError("it does not begin like one")
    if len(head) < 12:
        raise ValueError("it is truncated inside its header")
    if head[6] not in _VERSIONS or head[7]:
        raise ValueError(f"its format version {head[6]}.{head[7]} is unknown")
    width, encoding = _VERSIONS[head[6]]
    end = 8 + width + int.from_bytes(head[8 : 8 + width], "little")
    if end > HEADER_LIMIT:
        raise ValueError(f"its header claims {end:,} bytes, over the limit of {HEADER_LIMIT:,}")
    if end > len(head) and end > len(head := first_bytes(end)):
        raise ValueError("it is truncated inside its header")
    return _parse(head[8 + width : end].decode(encoding)), end


@lru_cache(maxsize=1024)
def _parse(text: str) -> Layout:
    """Parse a header's text. NumPy's public readers will not do: they lack version 3, and warn about Python 2 files."""
    header = ast.literal_eval(_PYTHON2_LONG.sub(lambda found: found[1] or "", text).strip())
    if not isinstance(header, dict) or header.keys() != {"descr", "fortran_order", "shape"}:
        raise ValueError("its header lacks the usual keys")
    shape, fortran = header["shape"], header["fortran_order"]
    if not isinstance(shape, tuple) or not all(type(n) is int and n >= 0 for n in shape) or type(fortran) is not bool:
        raise ValueError(f"its header has the invalid shape {shape!r} or order {fortran!r}")
    dtype = np.lib.format.descr_to_dtype(header["descr"])
    if dtype.subdtype or math.prod(filter(None, (*shape, dtype.itemsize))) >= 2**63:
        raise ValueError(f"no array can have the type {dtype} and the shape {shape} that its header declares")
    return Layout(dtype, shape, fortran_strides(shape, dtype.itemsize) if fortran and len(shape) > 1 else None)
