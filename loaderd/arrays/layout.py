"""Describe a stored array without reading it: its type, shape, strides and chunks."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

# One slice for each axis, with explicit bounds inside the array and a positive step.
Region = tuple[slice, ...]


@dataclass(frozen=True)
class Layout:
    """The type and shape of a stored value."""

    dtype: np.dtype | None  # None for what is no array: a list, a dict, None
    shape: tuple[int, ...] = ()  # (length,) for a list
    strides: tuple[int, ...] | None = None  # in bytes and never negative; None in C order
    chunks: tuple[int, ...] | None = None  # the unit of decoding, where part of a value can be decoded alone
    rate: int = 0  # the frames a second of audio that is not resampled; a field's files must agree on it

    @property
    def nbytes(self) -> int:
        return 0 if self.dtype is None else math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return Layout(self.dtype, self.chunks or self.shape).nbytes

    @property
    def byte_strides(self) -> tuple[int, ...]:
        assert self.dtype is not None
        return self.strides or c_strides(self.shape, self.dtype.itemsize)

    def decoded_bytes(self, region: Region) -> int:
        """Count the bytes of the chunks that a region touches. Without chunks, that is the whole value."""
        assert self.dtype is not None
        chunks = zip(region, self.chunks or self.shape, strict=True)
        return math.prod(((part.stop - 1) // n - part.start // n + 1) * n for part, n in chunks) * self.dtype.itemsize


def all_of(shape: tuple[int, ...]) -> Region:
    """Return the region that is a whole array of this shape."""
    return tuple(slice(0, length, 1) for length in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(len(range(part.start, part.stop, part.step)) for part in region)


def rows_holding(layout: Layout, start: int, size: int) -> Region:
    """Return the region of an array in C order that is these bytes, which must be whole rows."""
    row_bytes = layout.nbytes // layout.shape[0]
    return slice(start // row_bytes, (start + size) // row_bytes, 1), *all_of(layout.shape[1:])


def last_axes(array: np.ndarray, region: Region) -> np.ndarray:
    """Slice a region out of the array's last axes. Even a 0-d result stays an array."""
    index: Any = (..., *region)
    return np.asarray(array[index])


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def fortran_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return c_strides(shape[::-1], itemsize)[::-1]


def span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    """Count the bytes from an array's first element to the end of its last, gaps included."""
    return 0 if 0 in shape else itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
