"""Runs of bytes that are read, or decoded, only when something needs them."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Layout, Region
from loaderd.formats.source import Source
from loaderd.storage.file import open_stream


@dataclass(slots=True, eq=False, repr=False)
class Blob:
    """A range of the source's file, or of what `decoded` returns."""

    source: Source
    start: int
    size: int
    decoded: Callable[[], bytes] | None = None
    known: bytes | None = None  # the bytes themselves, if they have already been read

    @staticmethod
    def of_file(source: Source) -> Blob:
        return Blob(source, 0, source.file.stat.size)

    @staticmethod
    def holding(source: Source, data: bytes) -> Blob:
        return Blob(source, 0, len(data), lambda: data, data)

    @staticmethod
    def decoding(source: Source, size: int, decode: Callable[[], bytes]) -> Blob:
        """Make a blob of what `decode` returns. It runs on the first read only, and the source retains its result."""
        data: bytes | None = None

        def decoded() -> bytes:
            nonlocal data
            if data is None:
                source.check_decoded_size(size)
                if len(result := decode()) != size:
                    raise ValueError(f"it declares {size:,} bytes where it holds {len(result):,}")
                data = result
                source.retained_bytes += size
            return data

        return Blob(source, 0, size, decoded)

    @property
    def offset(self) -> int | None:
        """Where the file holds these bytes as they are, if it does."""
        return None if self.decoded else self.start

    def part(self, start: int, size: int) -> Blob:
        """Return a range of this blob, unread. Raises ValueError if it does not fit."""
        if start < 0 or not 0 <= size <= self.size - start:
            raise ValueError(f"it is truncated: it declares {size:,} bytes where {max(self.size - start, 0):,} remain")
        return Blob(self.source, self.start + start, size, self.decoded)

    def head(self, size: int) -> bytes:
        """Read up to `size` of the first bytes."""
        return self.part(0, min(size, self.size)).load()

    def load(self) -> bytes:
        if self.known is not None:
            return self.known
        self.source.check_decoded_size(self.size)
        data = bytearray(self.size)
        self.read_into(0, memoryview(data))
        return bytes(data)

    def read_into(self, start: int, buffer: memoryview) -> None:
        start += self.start
        if self.decoded:
            buffer[:] = memoryview(self.decoded())[start : start + len(buffer)]
        else:
            self.source.file.read_into(start, buffer)

    def array(self, layout: Layout, region: Region) -> np.ndarray:
        """A region of the array that begins here: a fresh one, or a read-only view."""
        extent = Extent.of(layout, self.start, region)
        if not self.decoded or not extent.span:
            return extent.read(self.source.file)
        return np.ndarray(extent.shape, extent.dtype, self.decoded(), extent.offset, extent.strides)

    def stream(self) -> io.BufferedReader:
        """Return a Python file object over these bytes."""
        return open_stream(self.read_into, self.size)
