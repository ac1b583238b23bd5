"""What a daemon is told when it starts."""

from __future__ import annotations

from dataclasses import dataclass

from loaderd.protocol.machine import available_memory

JOB_LIMIT = 64


@dataclass(frozen=True)
class Config:
    workers: int
    memory_bytes: int  # for the rings and indexes of all jobs
    roots: tuple[str, ...] = ()  # none for a private daemon, whose only client could read everything itself
    max_jobs: int = JOB_LIMIT

    @property
    def is_shared(self) -> bool:
        return bool(self.roots)


def default_memory_bytes() -> int:
    """The other half is left to workers and the page cache."""
    return available_memory() // 2
