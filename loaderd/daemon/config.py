"""A daemon's settings, and their defaults."""

from dataclasses import dataclass

DEFAULT_MAX_JOBS = 64
CACHE_SHARE = 4  # by default, decoded data may take this fraction of the available memory
DEFAULT_TIMEOUT_S = 600.0
SHORTEST_SHARED_TIMEOUT_S = 1.0  # a timeout ends a worker that other jobs use too


@dataclass(frozen=True)
class Config:
    """The workers and limits of a private or shared daemon, fixed when it starts."""

    workers: int
    memory_bytes: int  # for the rings, indexes and shuffle buffers of all jobs
    roots: tuple[str, ...] = ()  # none for a private daemon, whose only client could read everything itself
    max_jobs: int = DEFAULT_MAX_JOBS
    timeout_s: float = 0  # for one batch of any job; 0 for none
    cache_bytes: int = 0  # for the decoded data of all jobs
    share_bytes: int | None = None  # the part of `memory_bytes` that other ranks and loaders leave a private daemon
    local_ranks: int = 1  # each of which has such a share, and such a `cache_bytes`
    decoding_workers: int = 0  # if more than `workers`, the rest start with the first job that has to decode
    disk_cache: str | None = None  # a shared daemon's folder; a private one's comes with its job
    disk_cache_size: int | None = None  # None: half of the free space

    @property
    def is_shared(self) -> bool:
        return bool(self.roots)

    def workers_for(self, decoded_batches: int) -> int:
        """Return how many workers a job can keep busy, if an epoch of it has so many batches to decode."""
        return max(self.workers, min(self.decoding_workers, decoded_batches))

    def timeout_for(self, wanted_s: float) -> float:
        """Return the batch timeout of a job that asks for `wanted_s`, within the daemon's limits. 0 means none."""
        if wanted_s and self.is_shared:
            wanted_s = max(wanted_s, SHORTEST_SHARED_TIMEOUT_S)
        return min(filter(None, (wanted_s, self.timeout_s)), default=0)
