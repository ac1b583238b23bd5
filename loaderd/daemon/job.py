"""The daemon's state for one job, which is one loader: its slots, its shared memory and its statistics."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loaderd.daemon.async_channel import AsyncChannel
from loaderd.daemon.job_stats import JobStats
from loaderd.daemon.pool import Pool
from loaderd.errors import printable
from loaderd.protocol.messages import Open
from loaderd.system import memfd
from loaderd.system.rendezvous import Rendezvous

LABEL_LIMIT = 120  # characters


@dataclass
class SlotMemory:
    """The memfd behind one slot of a job's ring. A slot has none until a worker first fills it."""

    serial: int = 0  # changes whenever the memory does, so that workers and the client know when to map it again
    fd: int | None = None
    size: int = 0

    def replace(self, borrowed_fd: int | None) -> None:
        """Close the slot's memfd and keep a duplicate of `borrowed_fd` instead, or no memory if that is None."""
        old, self.fd = self.fd, None if borrowed_fd is None else os.dup(borrowed_fd)
        self.serial += 1
        self.size = 0 if self.fd is None else os.fstat(self.fd).st_size
        if old is not None:
            os.close(old)


class SharedFile(NamedTuple):
    """A memfd that workers map: an index, a decoded cache or a shuffle buffer.

    Jobs whose indexes or caches have the same digest hold descriptors of one memfd.
    """

    digest: bytes
    fd: int
    size: int  # the most that it takes

    @staticmethod
    def sparse(digest: bytes, length: int, size: int) -> SharedFile | None:
        """Create a sparse memfd of `length` bytes, of which at most `size` may be filled.

        Returns None if `size` is not positive or a file may not be that long.
        """
        if size <= 0:
            return None
        fd = memfd.create("loaderd-cache")
        try:
            os.ftruncate(fd, length)
        except OSError:  # a limit on the size of files applies to these too
            os.close(fd)
            return None
        return SharedFile(digest, fd, size)

    def duplicate(self) -> SharedFile:
        return self._replace(fd=os.dup(self.fd))

    @property
    def length(self) -> int:
        return os.fstat(self.fd).st_size

    @property
    def filled_bytes(self) -> int:
        return memfd.allocated_bytes(os.fstat(self.fd))


@dataclass(eq=False)
class Job:
    """One loader's job, from its Open message until its channel closes. It owns the descriptors that it holds."""

    number: int
    token: bytes
    peer: AsyncChannel
    request: Open
    timeout_s: float
    workers: int  # of the daemon's own, for which it reads ahead
    is_open: bool = False  # indexed and admitted
    index: SharedFile | None = None
    identity: dict[str, Any] | None = None  # of its dataset, for its client
    cache: SharedFile | None = None  # of decoded data
    rendezvous: Rendezvous | None = None  # where other private daemons find that cache
    shuffle_buffer: SharedFile | None = None
    own_pool: Pool | None = None  # the fork server that holds its user's code
    slots: dict[int, SlotMemory] = field(default_factory=dict)
    needs_every_worker: bool = False  # each makes its own part of an iterable
    reserved_bytes: int = 0  # for its ring
    bundle_bytes: int = 0  # what each of its slots may hold, out of that
    epoch_bytes: int = sys.maxsize  # no bundle holds more
    cache_claim_bytes: int = 0  # what its samples can add to its cache
    restarts: int = 0
    began: float = field(default_factory=time.monotonic)
    stats: JobStats = field(default_factory=JobStats)

    @property
    def label(self) -> str:
        """The client's name for the job, shortened and made safe to print."""
        return printable(self.request.label[:LABEL_LIMIT])

    @property
    def ring_bytes(self) -> int:
        return sum(slot.size for slot in self.slots.values())

    def status(self) -> dict[str, Any]:
        return {
            "id": self.number,
            "label": self.label,
            "state": "running" if self.is_open else "indexing",
            "age_s": round(time.monotonic() - self.began, 1),
            "ring_bytes": self.ring_bytes,
            "index_bytes": self.index.size if self.index else 0,
            "cache_bytes": self.cache.filled_bytes if self.cache else 0,
            "worker_restarts": self.restarts,
            **self.stats.status(),
        }

    def release(self) -> None:
        """Close the job's shared memory, and its fork server if it has one."""
        for slot in self.slots.values():
            slot.replace(None)
        for file in filter(None, (self.index, self.cache, self.shuffle_buffer)):
            os.close(file.fd)
        if self.rendezvous:
            self.rendezvous.close()
        self.index = self.cache = self.shuffle_buffer = self.rendezvous = None
        if (pool := self.own_pool) is not None:
            self.own_pool = None
            pool.close()
