"""The calls into CUDA that copying to a GPU, and to pinned memory, are made of."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from loaderd.system.mapping import address_of
from loaderd_client.transport.ring import Fence

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every context, not only the current one


class Gpu:
    """One GPU, with a side stream for the copies to it."""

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

    def hand_over(self, uploaded: torch.Tensor, fence: Any, readers: list[Any]) -> None:
        """Let the user's current stream read an upload, unless it is among those `readers` already."""
        if (compute := torch.cuda.current_stream(self.device)) not in readers:
            compute.wait_event(fence)
            uploaded.record_stream(compute)  # or the allocator would reuse it while that stream still reads it
            readers.append(compute)


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]
