"""Count what reading takes from the network and from the disk cache."""

from dataclasses import dataclass


@dataclass
class Traffic:
    """Running totals for one dataset in one process."""

    requests: int = 0  # to object stores, with the retries
    retries: int = 0
    network_bytes: int = 0
    network_s: float = 0.0  # spent waiting for answers
    disk_cache_hits: int = 0  # reads that the disk cache has served
    cache_bytes: int = 0


class TrafficMeter:
    """Tells what has been added to some totals since it was last read."""

    def __init__(self, totals: Traffic, *, is_remote: bool) -> None:
        self._totals, self._last, self._is_remote = vars(totals), vars(Traffic()), is_remote

    def take(self) -> dict[str, float]:
        """Return the additions by name. Only a dataset in a bucket has those that are zero."""
        if self._totals == self._last and not self._is_remote:
            return {}
        last, self._last = self._last, self._totals.copy()
        return {name: now - last[name] for name, now in self._last.items() if self._is_remote or now != last[name]}
