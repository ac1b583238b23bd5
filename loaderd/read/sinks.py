"""Where a batch's arrays are made: in a slot, or in the private memory of the process that will use them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from loaderd.protocol.parcel import ParcelWriter, Placed


@dataclass(frozen=True)
class Stacked:
    """An array of a batch. `handle` is what stands for it in the batch's tree."""

    handle: Any
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> "Stacked":
        """Return a run of its rows. `rows` must have a start and a stop within them."""
        return Stacked(self.handle[rows], (rows.stop - rows.start, *self.shape[1:]))

    def reshaped(self, shape: tuple[int, ...]) -> "Stacked":
        """Return the same memory in another shape."""
        is_placed = isinstance(self.handle, Placed)
        return Stacked(replace(self.handle, shape=shape) if is_placed else self.handle.reshape(shape), shape)

    def widened(self, dtype: np.dtype) -> "Stacked":
        """Return this array of a slot, marked for the client to cast it to `dtype`."""
        return Stacked(replace(self.handle, widen_to=dtype.name), self.shape)


class Sink(Protocol):
    """Allocates a batch's arrays, so that samples are read straight into their final memory."""

    nbytes: int  # allocated so far
    client_widens: bool  # the batch's receiver can cast an array to a wider type

    def expect(self, size: int) -> None:
        """Announce that arrays of this many bytes will follow, so that a slot need not grow for each of them."""

    def allocate(self, dtype: np.dtype, shape: tuple[int, ...]) -> tuple[Stacked, np.ndarray]:
        """Allocate an array. The caller must fill all of it before allocating another."""

    def take_back(self, stacked: Stacked) -> None:
        """Undo the last allocation."""


class SlotSink:
    """Allocates arrays in a slot, the shared memory through which a worker hands a batch to the trainer."""

    def __init__(self, writer: ParcelWriter, *, client_widens: bool = False) -> None:
        self.writer, self.nbytes, self.client_widens = writer, 0, client_widens

    def expect(self, size: int) -> None:
        self.writer.reserve(size)

    def allocate(self, dtype: np.dtype, shape: tuple[int, ...]) -> tuple[Stacked, np.ndarray]:
        placed = self.writer.place(dtype, shape)
        self.nbytes += placed.nbytes
        return Stacked(placed, shape), self.writer.view(placed)

    def take_back(self, stacked: Stacked) -> None:
        self.writer.end = stacked.handle.offset
        self.nbytes -= stacked.handle.nbytes


class PrivateSink:
    """Allocates arrays in this process's own memory.

    `wrap` makes each array's handle, and must share its memory, as torch.from_numpy does.
    """

    client_widens = False

    def __init__(self, wrap: Callable[[np.ndarray], Any] = np.asarray) -> None:
        self._wrap, self.nbytes = wrap, 0

    def expect(self, size: int) -> None:
        pass

    def allocate(self, dtype: np.dtype, shape: tuple[int, ...]) -> tuple[Stacked, np.ndarray]:
        array = np.empty(shape, dtype)
        self.nbytes += array.nbytes
        return Stacked(self._wrap(array), shape), array

    def take_back(self, stacked: Stacked) -> None:
        self.nbytes -= stacked.handle.nbytes
