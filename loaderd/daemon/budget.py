"""Who may have how much shared memory. Running out of it ends in the OOM killer, so jobs are refused beforehand."""

from __future__ import annotations

from collections.abc import Mapping

from loaderd.daemon.config import Config
from loaderd.daemon.job import Job
from loaderd.protocol.errors import DaemonError
from loaderd.protocol.machine import available_memory, format_bytes

SMALLEST_RING_SLOTS = 2  # one is filled while the other is copied out
HELD_SLOTS = 5  # beyond those read ahead: the client's current batch, and those that it has lent out
RING_SHARE = 4  # a ring may take up to this fraction of the memory that is left
# Workers make a slot somewhat larger than its batch.
SLOT_FACTOR, SLOT_EXTRA_BYTES = 1.125, 24 * 2**10


class Budget:
    def __init__(self, config: Config, jobs: Mapping[int, Job]) -> None:
        self._config, self._jobs = config, jobs

    @property
    def index_bytes(self) -> int:
        return sum({job.index.digest: job.index.size for job in self._jobs.values() if job.index}.values())

    @property
    def used_bytes(self) -> int:
        return self.index_bytes + sum(max(job.reserved_bytes, job.ring_bytes) for job in self._jobs.values())

    def admit(self, job: Job, batch_bytes: int) -> int:
        """Reserve the job's ring, and return how many bytes of batches it may hold. Its index is already counted."""
        promised = sum(max(0, other.reserved_bytes - other.ring_bytes) for other in self._jobs.values())
        room = min(self._config.memory_bytes - self.used_bytes, available_memory() - promised)
        slot_bytes = int(batch_bytes * SLOT_FACTOR) + SLOT_EXTRA_BYTES
        if (needed := SMALLEST_RING_SLOTS * slot_bytes) > room:
            index_bytes = job.index.size if job.index else 0
            what = f"batches of {format_bytes(batch_bytes)} and an index of {format_bytes(index_bytes)} need"
            raise self._refusal(what, needed + index_bytes, room + index_bytes)
        affordable = max(SMALLEST_RING_SLOTS, room // RING_SHARE // slot_bytes)
        wanted = job.request.prefetch * self._config.workers + HELD_SLOTS
        job.reserved_bytes = min(affordable, wanted) * slot_bytes
        # A ring that has all the slots it wants may use the rest of its share for batches larger than the first.
        return affordable * batch_bytes if affordable <= wanted else int(room / RING_SHARE / SLOT_FACTOR)

    def check_growth(self, job: Job) -> None:
        """Only a job that has outgrown its reservation can be at fault."""
        if job.ring_bytes > job.reserved_bytes and (excess := self.used_bytes - self._config.memory_bytes) > 0:
            raise self._refusal("this job's ring has grown to", job.ring_bytes, job.ring_bytes - excess)

    def _refusal(self, what: str, needed: int, room: int) -> DaemonError:
        remedy = "give the daemon more --memory" if self._config.is_shared else "free some memory"
        return DaemonError(
            f"{what} {format_bytes(needed)}, but only {format_bytes(max(room, 0))} of the daemon's "
            f"{format_bytes(self._config.memory_bytes)} are left. Use a smaller batch_size, or {remedy}."
        )
