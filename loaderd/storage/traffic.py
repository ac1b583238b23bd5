"""Count what reading takes from the network and from the disk cache."""

from dataclasses import dataclass


@dataclass
class Traffic:
    """Running totals for one dataset in one process."""

    requests: int = 0  # to object stores, with the retries
    retries: int = 0
    network_bytes: int = 0
    network_s: float = 0.0  # spent waiting for answers
    cache_hits: int = 0  # reads that the disk cache has served
    cache_bytes: int = 0
