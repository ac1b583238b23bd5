"""Read arrays that lie in a file as plain bytes, touching only the ranges that they need."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loaderd.arrays.layout import Layout, Region, all_of, c_strides, shape_of, span
from loaderd.storage.file import File

# A gap below this is cheaper to read through than to skip with another call.
GAP_BYTES = 8 * 2**10
# Reading through gaps needs a buffer for the whole span, which this bounds.
SPAN_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Extent:
    """A strided array at an offset of a file."""

    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(layout: Layout, offset: int, region: Region) -> Extent:
        """Locate a region of the array that lies at `offset`."""
        assert layout.dtype is not None
        axes = list(zip(region, layout.byte_strides, strict=True))
        return Extent(
            offset + sum(part.start * stride for part, stride in axes),
            layout.dtype,
            shape_of(region),
            tuple(part.step * stride for part, stride in axes),
        )

    @property
    def span(self) -> int:
        return span(self.shape, self.strides, self.dtype.itemsize)

    @property
    def is_contiguous(self) -> bool:
        wanted = c_strides(self.shape, self.dtype.itemsize)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def pieces(self, at: tuple[slice, ...] | None = None) -> Iterator[tuple[tuple[slice, ...], Extent]]:
        """Yield the parts that are each worth a single read, with their places in the whole."""
        at = at or all_of(self.shape)
        if self.span <= GAP_BYTES or self.is_contiguous:
            yield at, self
            return
        _, axis = max((stride, axis) for axis, stride in enumerate(self.strides) if self.shape[axis] > 1)
        length, stride = self.shape[axis], self.strides[axis]
        inner = self._cut(axis, 0, 1)
        dense = stride - inner.span < GAP_BYTES and next(inner.pieces())[1] is inner
        if dense and self.span <= SPAN_BYTES:
            yield at, self
            return
        step = max(1, min(length // 2, SPAN_BYTES // stride)) if dense else 1
        for first in range(0, length, step):
            count = min(step, length - first)
            place = slice(at[axis].start + first, at[axis].start + first + count)
            yield from self._cut(axis, first, count).pieces((*at[:axis], place, *at[axis + 1 :]))

    def read(self, file: File) -> np.ndarray:
        """Read it into a new array in C order."""
        array = np.ndarray(self.shape, self.dtype)  # np.empty would widen strings of length 0
        if self.is_contiguous:
            file.read_into(self.offset, bytes_of(array))
        elif array.size:
            for place, piece in self.pieces():
                buffer = np.empty(piece.span, np.uint8)
                file.read_into(piece.offset, buffer.data)
                array[place] = np.ndarray(piece.shape, self.dtype, buffer, strides=piece.strides)
        return array

    def _cut(self, axis: int, first: int, count: int) -> Extent:
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return Extent(self.offset + first * self.strides[axis], self.dtype, shape, self.strides)


def bytes_of(array: np.ndarray) -> memoryview:
    """View the memory of a C-contiguous array of any dtype."""
    return array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(bytearray())
