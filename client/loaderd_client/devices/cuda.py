"""Copy batches from pinned slots to a GPU, on a side stream and ahead of their use.

Two orderings keep this right. The GPU's compute stream waits for a copy's event before it uses the batch. And the
*host* sees that event complete before the slot is refilled: workers know nothing of streams.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderd.protocol.parcel import Manifest, array_at, list_manifests, read_manifest
from loaderd.system.mapping import address_of
from loaderd_client.devices.host import TorchDelivery
from loaderd_client.transport.ring import Fence, Ring, Slot

UPLOADS_AHEAD = 2
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every context, not only the current one


class Gpu:
    """Makes every call into CUDA, so that the ordering around them can be tested without a GPU."""

    def __init__(self, device: torch.device) -> None:
        if not torch.cuda.is_available():
            raise ValueError(f"device={str(device)!r} needs a GPU, and torch finds none")
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise ValueError(f"device={str(device)!r} does not exist: torch finds {count} GPU(s)")
        self._index = device.index

    @cached_property
    def device(self) -> torch.device:
        """The GPU to copy to. It is chosen at the first batch, so a script may build loaders before `set_device`."""
        return torch.device("cuda", torch.cuda.current_device() if self._index is None else self._index)

    @cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def pin(self, memory: np.ndarray) -> bool:
        """Pin a slot's memory where it is, and return whether CUDA allowed that."""
        with torch.cuda.device(self.device):
            if not int(_runtime().cudaHostRegister(address_of(memory), memory.nbytes, _PORTABLE)):
                return True
            with suppress(RuntimeError):  # the failure would otherwise be raised by the user's next kernel
                torch.zeros(1, device=self.device).add_(1)
        return False

    def unpin(self, memory: np.ndarray) -> None:
        with torch.cuda.device(self.device):
            _runtime().cudaHostUnregister(address_of(memory))

    def stage(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor to torch's own pinned memory, which torch guards until it has been read."""
        with torch.cuda.device(self.device):
            return tensor.pin_memory()

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Start copying a pinned tensor to the GPU, on the side stream."""
        # The device first, or leaving the stream would select the default GPU and start a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return tensor.to(self.device, non_blocking=True)

    def fence(self) -> Fence:
        """Return an event that completes when every upload so far has."""
        event: Fence = self._stream.record_event()
        return event

    def hand_over(self, tensors: list[torch.Tensor], fence: Any) -> None:
        """Make the user's stream wait for `fence` before it uses these tensors."""
        compute = torch.cuda.current_stream(self.device)
        compute.wait_event(fence)
        for tensor in tensors:
            tensor.record_stream(compute)  # or the allocator would reuse it while the user's kernels still run


class _Upload(NamedTuple):
    """A slot's trees, by their manifests, whose copies to the GPU have been started."""

    trees: dict[Manifest, Any]
    tensors: list[torch.Tensor]


class CudaDelivery(TorchDelivery):
    """Delivers tensors on a GPU, and starts the copies of the next filled slots early."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(torch, lambda tensor: tensor.to(gpu.device))
        self._gpu = gpu
        self._can_pin = True

    def unpack(self, ring: Ring, slot: Slot, manifest: Manifest) -> Any:
        upload = slot.upload = slot.upload or self._start(slot)
        with suppress(torch.cuda.OutOfMemoryError):  # a later batch's fault; it is tried again in its turn
            for ready in ring.filled_ahead(UPLOADS_AHEAD):
                ready.upload = ready.upload or self._start(ready)
        self._gpu.hand_over(upload.tensors, slot.fence)
        return upload.trees[manifest]

    def _start(self, slot: Slot) -> _Upload:
        assert slot.memory is not None
        memory, is_pinned, tensors = slot.memory, self._ensure_pinned(slot, slot.memory), []

        def make(offset: int, dtype: str, shape: list[int], stays_numpy: bool) -> Any:
            array = array_at(memory, offset, dtype if stays_numpy else self.stored_as(dtype), shape)
            if stays_numpy or (tensor := self.as_tensor(array, dtype)) is array:
                return array.copy()
            tensors.append(self._gpu.upload(tensor if is_pinned else self._gpu.stage(tensor)))
            return tensors[-1]

        try:
            trees = {manifest: read_manifest(manifest, make) for manifest in list_manifests(memory)}
        finally:
            slot.fence = self._gpu.fence()  # also after running out of GPU memory: earlier copies are under way
        return _Upload(trees, tensors)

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


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]
