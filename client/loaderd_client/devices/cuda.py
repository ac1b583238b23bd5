"""Copy whole pinned slots to a GPU, on a side stream and ahead of their use, and cut the batches from them there.

Two orderings keep this right. The GPU's compute stream waits for a copy's event before it reads the slot's contents.
And the *host* sees that event complete before the slot is refilled: workers know nothing of streams.
"""

from __future__ import annotations

import math
import warnings
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderd.protocol.dtypes import dtype_from_text
from loaderd.protocol.parcel import Manifest, array_at, arrays_end, read_manifest
from loaderd_client.devices.cuda_calls import Gpu
from loaderd_client.devices.host import TorchDelivery
from loaderd_client.transport.ring import Ring, Slot

UPLOADS_AHEAD = 2  # slots


class _Upload(NamedTuple):
    """A slot's bytes on the GPU, which may still be on their way."""

    contents: torch.Tensor
    views: dict[torch.dtype, torch.Tensor]  # of all of them, as each type that a batch has needed
    readers: list[Any]  # the streams that have waited for them


class CudaDelivery(TorchDelivery):
    """Delivers tensors on a GPU, and starts the copies of the next filled slots early.

    Each tensor is copied out of its slot's bytes, within the GPU. A view would keep all of them alive, be saved with
    them, be poorly aligned, and share autograd's version counter with other batches. The same copy widens it.
    """

    widens = True

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(torch, lambda tensor: tensor.to(gpu.device))
        self._gpu = gpu
        self._can_pin = True

    def unpack(self, ring: Ring, slot: Slot, manifest: Manifest) -> Any:
        contents, views, readers = self._upload(slot)
        self._gpu.hand_over(contents, slot.fence, readers)

        def make(offset: int, dtype: str, shape: tuple[int, ...], stays_numpy: bool, widen_to: str = "") -> Any:
            if stays_numpy or (kind := _tensor_type(dtype)) is None:
                assert slot.memory is not None
                return array_at(slot.memory, offset, dtype, shape).copy()
            if kind not in views:
                views[kind] = contents.view(kind)
            first = offset // kind.itemsize
            view = views[kind][first : first + math.prod(shape)].view(shape)
            return view.to(getattr(torch, widen_to) if widen_to else kind, copy=True)

        tree = read_manifest(manifest, make)
        with suppress(torch.cuda.OutOfMemoryError):  # a later batch's fault; it is tried again in its turn
            for ready in ring.filled_ahead(UPLOADS_AHEAD):
                self._upload(ready)
        return tree

    def _upload(self, slot: Slot) -> _Upload:
        """Return a filled slot's upload, and start it first if need be."""
        if slot.staged is None:
            assert slot.memory is not None
            used = torch.from_numpy(slot.memory[: arrays_end(slot.memory)])
            source = used if self._ensure_pinned(slot, slot.memory) else self._gpu.stage(used)
            try:
                slot.staged = _Upload(self._gpu.upload(source), {}, [])
            finally:
                slot.fence = self._gpu.fence()  # also after Ctrl-C: the copy may be under way
        upload: _Upload = slot.staged
        return upload

    def _ensure_pinned(self, slot: Slot, memory: np.ndarray) -> bool:
        if slot.unpin is None and self._can_pin:
            self._can_pin = self._gpu.pin(memory)
            if self._can_pin:
                slot.unpin = lambda: self._gpu.unpin(memory)
            else:
                warnings.warn(
                    "CUDA refused to pin loaderd's shared memory, so batches take one more copy", stacklevel=2
                )
        return slot.unpin is not None


@cache
def _tensor_type(dtype: str) -> torch.dtype | None:
    """Return torch's type for that of a parcel's array, or None if it has none."""
    host = TorchDelivery(torch)
    example = host.as_tensor(np.empty(0, dtype_from_text(host.stored_as(dtype))), dtype)
    return example.dtype if isinstance(example, torch.Tensor) else None
