"""Turn a filled slot into the batch that the user gets, in host memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from loaderd.protocol.dtypes import TENSOR_ONLY
from loaderd.protocol.parcel import array_at, parcel_size, read_parcel
from loaderd.protocol.requests import Report
from loaderd_client.transport.ring import Ring, Slot

COPY_BYTES = 64 * 2**10  # a smaller array is copied, so that a kept label does not hold a whole slot


class Delivery(Protocol):
    """Gives batches the form that the user asked for: arrays, or tensors on some device."""

    def receive(self, ring: Ring, slot: Slot) -> tuple[Any, Report]:
        """Return the batch in a slot that was taken from the ring, and release or lend the slot."""

    def wrap(self, array: np.ndarray) -> Any:
        """Return the user's kind of array on the same memory, for a batch that is made or sliced in this process."""

    def to_device(self, batch: Any) -> Any:
        """Move such a batch to the user's device, or pin it."""


class NumpyDelivery:
    """Delivers NumPy arrays. Large ones are views of the slot, if it can be lent, and all others are copies."""

    def receive(self, ring: Ring, slot: Slot) -> tuple[Any, Report]:
        assert slot.memory is not None
        memory, lent = slot.memory, list[np.ndarray]()

        def make(offset: int, dtype: str, shape: list[int], stays_numpy: bool) -> Any:
            stored = dtype if stays_numpy else self.stored_as(dtype)
            array = array_at(memory, offset, stored, shape)
            if array.nbytes > COPY_BYTES and not lent and (lease := ring.lend(slot, parcel_size(memory))):
                lent.append(np.asarray(lease))
            array = array_at(lent[0], offset, stored, shape) if array.nbytes > COPY_BYTES and lent else array.copy()
            return array if stays_numpy else self.convert(array, dtype)

        try:
            batch, report = read_parcel(memory, make)
        finally:
            if not lent:
                ring.release(slot, parcel_size(memory))
            lent.clear()
        return batch, Report(*report)

    def stored_as(self, dtype: str) -> str:
        """Return the NumPy type in which to read an array of this type from a slot."""
        return dtype

    def convert(self, array: np.ndarray, dtype: str) -> Any:
        """Return what the user gets for an array that was read from a slot."""
        return array

    def wrap(self, array: np.ndarray) -> Any:
        return array

    def to_device(self, batch: Any) -> Any:
        return batch


class TorchDelivery(NumpyDelivery):
    """Delivers tensors on those arrays' memory.

    `finish` is applied to each tensor: it pins it, or moves it to a device that has no streams.
    """

    def __init__(self, torch: Any, finish: Callable[[Any], Any] | None = None) -> None:
        self._torch, self._finish = torch, finish

    def stored_as(self, dtype: str) -> str:
        return TENSOR_ONLY.get(dtype, dtype)

    def convert(self, array: np.ndarray, dtype: str) -> Any:
        tensor = self.as_tensor(array, dtype)
        return tensor if self._finish is None or tensor is array else self._finish(tensor)

    def as_tensor(self, array: np.ndarray, dtype: str) -> Any:
        """Return a tensor on the array's memory, or the array itself if torch has no such type."""
        if array.dtype.char in "mMgG":  # torch has no times and no long doubles
            return array
        tensor = self._torch.from_numpy(array)
        return tensor.view(getattr(self._torch, dtype)) if dtype in TENSOR_ONLY else tensor

    def wrap(self, array: np.ndarray) -> Any:
        name = array.dtype.name if array.dtype.isbuiltin == 2 else ""  # 2: a type that another package added
        return self.as_tensor(array.view(TENSOR_ONLY[name]) if name else array, name)

    def to_device(self, batch: Any) -> Any:
        if self._finish is None:
            return batch
        from loaderd_client.devices.map_tensors import map_tensors

        return map_tensors(self._finish, batch)
