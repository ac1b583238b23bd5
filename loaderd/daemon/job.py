"""What the daemon keeps for one loader."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from typing import Any

from loaderd.daemon.peer import Peer
from loaderd.daemon.pool import Pool
from loaderd.protocol.messages import Done, Open


@dataclass
class Slot:
    serial: int = 0  # changes whenever the memory does, so that workers and the client know when to map it again
    fd: int | None = None
    size: int = 0

    def replace(self, borrowed_fd: int | None) -> None:
        if self.fd is not None:
            os.close(self.fd)
        self.serial += 1
        self.fd = None if borrowed_fd is None else os.dup(borrowed_fd)
        self.size = 0 if self.fd is None else os.fstat(self.fd).st_size


@dataclass(eq=False)
class Job:
    number: int
    token: bytes
    peer: Peer
    request: Open
    is_open: bool = False  # indexed and admitted
    index_fd: int | None = None
    own_pool: Pool | None = None  # the fork server that holds its user's code
    slots: dict[int, Slot] = field(default_factory=dict)
    reserved_bytes: int = 0

    began: float = field(default_factory=time.monotonic)
    samples: int = 0
    busy_s: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    restarts: int = 0

    @property
    def ring_bytes(self) -> int:
        return sum(slot.size for slot in self.slots.values())

    @property
    def charged_bytes(self) -> int:
        return max(self.reserved_bytes, self.ring_bytes)

    def count(self, done: Done) -> None:
        self.samples += done.samples
        self.busy_s = [total + more for total, more in zip(self.busy_s, done.busy_s, strict=True)]

    def status(self) -> dict[str, Any]:
        return {
            "id": self.number,
            "label": self.request.label,
            "state": "running" if self.is_open else "indexing",
            "age_s": round(time.monotonic() - self.began, 1),
            "samples": self.samples,
            "ring_bytes": self.ring_bytes,
            "worker_restarts": self.restarts,
        }

    def release(self) -> None:
        for slot in self.slots.values():
            slot.replace(None)
        if self.index_fd is not None:
            os.close(self.index_fd)
            self.index_fd = None
        if (pool := self.own_pool) is not None:
            self.own_pool = None
            pool.close()
