"""Divide shared memory among jobs. Running out of it ends in the OOM killer, so jobs are refused beforehand."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from loaderd.daemon.config import Config
from loaderd.daemon.job import Job, SharedFile
from loaderd.errors import DaemonError
from loaderd.protocol.messages import CLIENT_SLOTS, SLOT_HEADROOM, Resolved
from loaderd.system import memfd
from loaderd.system.limits import available_memory
from loaderd.system.pooled_limit import TRAILER_BYTES, contribute, set_total
from loaderd.system.rendezvous import Rendezvous
from loaderd.system.sizes import format_bytes

SMALLEST_RING_SLOTS = 2  # one is filled while the other is copied out
RING_SHARE = 4  # a ring may take up to this fraction of the memory that is left
BUNDLE_SHARE = 8  # of that memory, for a ring whose slots hold several batches each
SHUFFLE_BUFFER_SHARE = 2
CACHE_SLACK_BYTES = 32 * 2**20  # workers look for room for a whole unit, some of whose pages may be there already
SLOT_EXTRA_BYTES = 24 * 2**10  # that workers add to a slot, beyond its headroom
SAMPLE_EXTRA_BYTES = 256  # for labels and paths, which a sample's size leaves out


class Budget:
    """Accounts for the rings, indexes, shuffle buffers and decoded caches of `jobs`, and admits or refuses new ones."""

    def __init__(self, config: Config, jobs: Mapping[int, Job]) -> None:
        self._config, self._jobs = config, jobs

    @property
    def index_bytes(self) -> int:
        return sum(file.size for file in _distinct(job.index for job in self._jobs.values()))

    @property
    def caches(self) -> list[SharedFile]:
        """The decoded caches in use. One that several jobs share is listed once."""
        return _distinct(job.cache for job in self._jobs.values())

    @property
    def used_bytes(self) -> int:
        """The bytes taken or reserved for indexes, rings and shuffle buffers. Decoded caches have their own limit."""
        rings = sum(max(job.reserved_bytes, job.ring_bytes) for job in self._jobs.values())
        buffers = sum(job.shuffle_buffer.size for job in self._jobs.values() if job.shuffle_buffer)
        return self.index_bytes + rings + buffers

    @property
    def cache_reserved_bytes(self) -> int:
        return sum(self._cache_reserved_bytes(file.digest) for file in self.caches)

    def admit(self, job: Job, indexed: Resolved | None) -> int:
        """Reserve a job's ring, and create its shuffle buffer and decoded cache. Its index is already counted.

        Returns the bytes that its ring may hold. Raises DaemonError if even the smallest ring does not fit.
        """
        if indexed is None:
            return self._grant_ring(job, 0, 0)
        granted = self._grant_ring(job, indexed.sample_bytes, indexed.samples)
        self._grant_shuffle_buffer(job, indexed.shuffle_buffer_bytes)
        self._grant_cache(job, indexed)
        return granted

    def reserve_bundles(self, job: Job, slots: int, wanted_bytes: int) -> None:
        """Enlarge an admitted job's reservation, for slots that hold several batches each, as far as memory allows."""
        job.bundle_bytes = max(0, min(wanted_bytes, job.epoch_bytes, self._share() // BUNDLE_SHARE // slots))
        if job.bundle_bytes:
            job.reserved_bytes = max(job.reserved_bytes, slots * _slot_bytes(job.bundle_bytes))

    def check_growth(self, job: Job) -> None:
        """Raise DaemonError if the budget is exceeded and this job's ring has outgrown its reservation.

        A job that keeps to its reservation is never at fault.
        """
        if job.ring_bytes > job.reserved_bytes and (excess := self.used_bytes - self._config.memory_bytes) > 0:
            raise self._refusal("this job's ring has grown to", job.ring_bytes, job.ring_bytes - excess)

    def _grant_ring(self, job: Job, sample_bytes: int, samples: int) -> int:
        batch_bytes = sample_bytes * min(job.request.batch_size, samples)
        room, slot_bytes = self._room(), _slot_bytes(batch_bytes)
        if (needed := SMALLEST_RING_SLOTS * slot_bytes) > room:
            index_bytes = job.index.size if job.index else 0
            what = f"batches of {format_bytes(batch_bytes)} and an index of {format_bytes(index_bytes)} need"
            raise self._refusal(what, needed + index_bytes, room + index_bytes)
        share = self._share()
        affordable = max(SMALLEST_RING_SLOTS, share // RING_SHARE // slot_bytes)
        wanted = job.request.prefetch * job.workers + CLIENT_SLOTS
        job.reserved_bytes = min(affordable, wanted) * slot_bytes
        if samples:
            job.epoch_bytes = samples * (sample_bytes + SAMPLE_EXTRA_BYTES)
        # For a client of the first release, which asks in its Open and expects room for a batch at least.
        self.reserve_bundles(job, wanted, job.request.bundle_bytes)
        job.bundle_bytes = max(job.bundle_bytes, batch_bytes)
        # A ring that has all the slots it wants may use the rest of its share for batches larger than the first.
        return affordable * batch_bytes if affordable <= wanted else int(share / RING_SHARE / SLOT_HEADROOM)

    def _grant_shuffle_buffer(self, job: Job, wanted_bytes: int) -> None:
        size = min(wanted_bytes, self._share() // SHUFFLE_BUFFER_SHARE) if job.request.in_blocks else 0
        job.shuffle_buffer = SharedFile.sparse(b"", size, size)

    def _grant_cache(self, job: Job, indexed: Resolved) -> None:
        """Give the job the cache of another job that decodes the same data, or a new one."""
        if job.request.cache_bytes and indexed.decoded_bytes:
            grant = self._grant_common_cache if self._config.is_shared else self._join_node_cache
            with suppress(OSError):  # it does without, as under a limit on the size of files
                grant(job, indexed, indexed.decoded_bytes + TRAILER_BYTES)
            job.cache_claim_bytes = indexed.reachable_bytes

    def _grant_common_cache(self, job: Job, indexed: Resolved, length: int) -> None:
        """Look for the cache among a shared daemon's jobs. A new one gets what is left of the daemon's limit."""
        digest, asked = indexed.decoded_digest, job.request.cache_bytes
        limit = self._config.cache_bytes - self.cache_reserved_bytes
        if known := next((file for file in self.caches if file.digest == digest), None):
            limit += self._cache_reserved_bytes(digest)
            job.cache = known.duplicate()._replace(size=min(known.size, limit))
        else:
            limit = min(limit, asked) if asked > 0 else limit
            job.cache = SharedFile.sparse(digest, length, min(limit, length + CACHE_SLACK_BYTES))
        # A claim for pictures is an estimate, so the other caches are held to theirs once the rest is given away.
        for file in self.caches if job.cache else ():
            allowed = limit if file.digest == digest else self._cache_reserved_bytes(file.digest) + CACHE_SLACK_BYTES
            set_total(file.fd, allowed)

    def _join_node_cache(self, job: Job, indexed: Resolved, length: int) -> None:
        """Look for the cache among this user's private daemons that were asked for the same size.

        By default each brings its rank's part, so ranks that read different data stay within the node's limit too.
        """
        digest, asked, part = indexed.decoded_digest, job.request.cache_bytes, self._config.cache_bytes
        part, limit = (asked, asked) if asked > 0 else (part, part * self._config.local_ranks)
        if part:
            # A smaller subset, as for validation, keeps a cache of its own, from which training cannot crowd it out.
            job.rendezvous = Rendezvous(memfd.NODE_CACHE, (digest, asked, indexed.samples), length)
            contribute(job.rendezvous.fd, os.getppid(), part)  # a private daemon's parent is its trainer
            job.cache = SharedFile(digest, os.dup(job.rendezvous.fd), min(limit, length + CACHE_SLACK_BYTES))

    def _cache_reserved_bytes(self, digest: bytes) -> int:
        """The bytes to set aside for a cache: what it holds, or what its jobs can still fill it to."""
        uses = [(job.cache, job.cache_claim_bytes) for job in self._jobs.values()]
        files, claims = zip(*((file, claim) for file, claim in uses if file and file.digest == digest), strict=True)
        limit = max(file.size for file in files)
        return int(max(files[0].filled_bytes, min(sum(claims), limit, files[0].length)))

    def _room(self) -> int:
        """The bytes left of both the budget and the machine's memory. A job that needs more is refused."""
        promised = sum(max(0, job.reserved_bytes - job.ring_bytes) for job in self._jobs.values())
        return min(self._config.memory_bytes - self.used_bytes, available_memory() - promised)

    def _share(self) -> int:
        """The part of `_room` that a job may spend on more than its minimum, such as deeper read-ahead."""
        if self._config.share_bytes is None:
            return self._room()
        return max(0, min(self._room(), self._config.share_bytes - self.used_bytes))

    def _refusal(self, what: str, needed: int, room: int) -> DaemonError:
        remedy = "give the daemon more --memory" if self._config.is_shared else "free some memory"
        return DaemonError(
            f"{what} {format_bytes(needed)}, but only {format_bytes(max(room, 0))} of the daemon's "
            f"{format_bytes(self._config.memory_bytes)} are left. Use a smaller batch_size, or {remedy}."
        )


def _slot_bytes(batch_bytes: int) -> int:
    return int(batch_bytes * SLOT_HEADROOM) + SLOT_EXTRA_BYTES


def _distinct(files: Iterable[SharedFile | None]) -> list[SharedFile]:
    return list({file.digest: file for file in files if file}.values())
