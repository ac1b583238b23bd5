"""Copy batches to torch's pinned memory, in a thread and ahead of their use.

Slots are never handed out pinned: torch guards only its own pinned memory until a `non_blocking` copy has read it.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from loaderd.protocol.parcel import Manifest, array_at, list_manifests, read_manifest
from loaderd_client.devices.cuda_calls import Gpu
from loaderd_client.devices.host import TorchDelivery
from loaderd_client.transport.ring import Ring, Slot

STAGED_AHEAD = 2  # slots


@dataclass(eq=False)
class _Staging:
    """One slot's batches, on their way to pinned memory.

    It needs no fence. If the slot is given back early, nobody sees what was copied, and `memory` keeps it mapped.
    """

    memory: np.ndarray
    manifests: list[Manifest]
    trees: dict[Manifest, Any] = field(default_factory=dict)
    busy: threading.Lock = field(default_factory=threading.Lock)  # Ctrl-C can leave an Event or a Future locked


_Jobs = SimpleQueue[weakref.ref[_Staging] | None]  # weak, so that what has been abandoned is skipped; None ends them


class PinnedDelivery(TorchDelivery):
    """Delivers tensors that each have pinned memory of their own.

    What the thread fails to copy, `next()` copies itself. So an error is raised there, and with its own batch.
    """

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(torch, lambda tensor: tensor.pin_memory())
        self._gpu = gpu
        self._stager: tuple[threading.Thread, _Jobs, int] | None = None  # with the process that it belongs to

    def unpack(self, ring: Ring, slot: Slot, manifest: Manifest) -> Any:
        for each in (slot, *ring.filled_ahead(STAGED_AHEAD)):
            each.staged = each.staged or self._start(each)
        with (staging := slot.staged).busy:
            return staging.trees.pop(manifest, None) or read_manifest(manifest, partial(self._copy, staging.memory))

    def close(self) -> None:
        stager, self._stager = self._stager, None
        if stager and stager[2] == os.getpid():
            thread, jobs, _ = stager
            jobs.put(None)
            if thread.is_alive() and thread is not threading.current_thread():  # the collector may run in any thread
                thread.join()

    def _start(self, slot: Slot) -> _Staging:
        assert slot.memory is not None
        staging = _Staging(slot.memory, list_manifests(slot.memory))
        if jobs := self._jobs():
            staging.busy.acquire()
            jobs.put(weakref.ref(staging))
        return staging

    def _jobs(self) -> _Jobs | None:
        """Return the thread's queue, and start it first if need be. Returns None if there is no thread to be had."""
        if self._stager is None:
            jobs = _Jobs()
            thread = threading.Thread(
                target=self._serve, args=(jobs, self._gpu.device), name="loaderd-pin", daemon=True
            )
            self._stager = thread, jobs, os.getpid()
            try:
                thread.start()
            except RuntimeError:
                self._stager = None
        return self._stager[1] if self._stager else None

    def _serve(self, jobs: _Jobs, device: torch.device) -> None:
        for job in iter(jobs.get, None):
            self._stage(job(), device)

    def _stage(self, staging: _Staging | None, device: torch.device) -> None:
        if staging is None:
            return
        with suppress(Exception):
            torch.cuda.set_device(device)  # a new thread would start a context on the first GPU
            for manifest in staging.manifests:
                staging.trees[manifest] = read_manifest(manifest, partial(self._copy, staging.memory))
        staging.busy.release()

    def _copy(self, memory: np.ndarray, offset: int, dtype: str, shape: tuple[int, ...], stays_numpy: bool) -> Any:
        array = array_at(memory, offset, dtype if stays_numpy else self.stored_as(dtype), shape)
        if stays_numpy or (source := self.as_tensor(array, dtype)) is array:
            return array.copy()
        pinned = torch.empty(shape, dtype=source.dtype, device="cpu", pin_memory=True)
        # torch's own copy would start a team of threads on every core. This one releases the GIL too.
        ctypes.memmove(pinned.data_ptr(), source.data_ptr(), array.nbytes)
        return pinned
