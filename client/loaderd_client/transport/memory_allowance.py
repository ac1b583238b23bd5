"""Divide a node's memory among its ranks, and a rank's among the private daemons of its loaders."""

import os
from typing import NamedTuple

from loaderd.system import memfd
from loaderd.system.limits import available_memory
from loaderd.system.ranks import local_ranks


class _Reservation(NamedTuple):
    """The most that a private daemon takes."""

    pid: int
    own_bytes: int
    cache_bytes: int
    is_pooled: bool  # the node's other ranks bring their parts of `cache_bytes`

    def promised_bytes(self, ranks: int) -> int:
        """This rank's part of what has not been allocated yet, and so still seems available."""
        cached = memfd.allocated_by(self.pid, memfd.NODE_CACHE)
        own = memfd.allocated_by(self.pid) - cached
        return max(0, self.own_bytes - own) + max(0, self.cache_bytes - cached) // (ranks if self.is_pooled else 1)


_reserved: dict[int, _Reservation] = {}  # by the id of their owner
os.register_at_fork(after_in_child=_reserved.clear)


class Allowance(NamedTuple):
    """The workers and the memory that a private daemon is given."""

    workers: int
    decoding_workers: int
    local_ranks: int
    share_bytes: int


def allowance(workers: int, decoding_workers: int, world_size: int) -> Allowance:
    """Work out a new private daemon's allowance: this rank's memory, less what its other daemons may yet take."""
    ranks = local_ranks(world_size)
    promised = sum(reservation.promised_bytes(ranks) for reservation in _reserved.copy().values())
    return Allowance(workers, decoding_workers, ranks, max(0, available_memory() // ranks - promised))


def reserve(owner: object, daemon_pid: int, own_bytes: int, cache_bytes: int, is_pooled: bool) -> None:
    """Reserve memory for a daemon and its decoded cache, so that later allowances leave it out, until `release`."""
    _reserved[id(owner)] = _Reservation(daemon_pid, own_bytes, cache_bytes, is_pooled)


def release(owner: object) -> None:
    _reserved.pop(id(owner), None)
