"""Turn a filled slot into the batch that the user gets, in host memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from loaderd.protocol.dtypes import TENSOR_ONLY
from loaderd.protocol.parcel import Manifest, array_at, read_manifest
from loaderd_client.transport.ring import Ring, Slot

COPY_BYTES = 64 * 2**10  # a smaller array is copied, so that a kept label does not hold a whole slot


class Delivery(Protocol):
    """Gives batches the form that the user asked for: arrays, or tensors on some device."""

    widens: bool  # it casts arrays that workers have left narrow

    def unpack(self, ring: Ring, slot: Slot, manifest: Manifest) -> Any:
        """Return the tree of one manifest in the ring's taken slot. It is called for each of them in turn."""

    def wrap(self, array: np.ndarray) -> Any:
        """Return the user's kind of array on the same memory, for a batch that is made in this process."""

    def to_device(self, batch: Any) -> Any:
        """Move such a batch to the user's device, or pin it."""

    def close(self) -> None:
        """End any thread. The next `unpack` starts over."""


class NumpyDelivery:
    """Delivers NumPy arrays. Large ones are views of the slot, if it can be lent, and all others are copies."""

    widens = False

    def unpack(self, ring: Ring, slot: Slot, manifest: Manifest) -> Any:
        if slot.staged is None:  # all at once, which is several times quicker than between the steps of a loop
            slot.staged = self._unpack_all(ring, slot)
        return slot.staged.popleft()

    def _unpack_all(self, ring: Ring, slot: Slot) -> deque[Any]:
        def make(offset: int, dtype: str, shape: tuple[int, ...], stays_numpy: bool) -> Any:
            assert slot.memory is not None
            stored = dtype if stays_numpy else self.stored_as(dtype)
            array = array_at(slot.memory, offset, stored, shape)
            lent = ring.lend(slot) if array.nbytes > COPY_BYTES else None
            array = array.copy() if lent is None else array_at(lent, offset, stored, shape)
            return array if stays_numpy else self.convert(array, dtype)

        return deque([read_manifest(manifest, make) for manifest in slot.manifests])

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

    def close(self) -> None:
        pass


class TorchDelivery(NumpyDelivery):
    """Delivers tensors on those arrays' memory.

    `finish` is applied to each tensor, to move it to a device or to pin it, and may block.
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
