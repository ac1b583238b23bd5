"""Divide a node's memory among its ranks, and a rank's among the private daemons of its loaders."""

import os
from typing import NamedTuple

from loaderd.system import memfd
from loaderd.system.limits import available_memory
from loaderd.system.ranks import local_ranks

_reserved: dict[int, tuple[int, int]] = {}  # a daemon's pid and its bytes, by the id of their owner
os.register_at_fork(after_in_child=_reserved.clear)


class Allowance(NamedTuple):
    """The workers and the memory that a private daemon is given."""

    workers: int
    local_ranks: int
    share_bytes: int


def allowance(workers: int, world_size: int) -> Allowance:
    """Work out a new private daemon's allowance: this rank's memory, less what its other daemons may yet take."""
    ranks = local_ranks(world_size)
    # What a daemon has not yet allocated still seems available.
    promised = sum(max(0, size - memfd.allocated_by(daemon)) for daemon, size in _reserved.copy().values())
    return Allowance(workers, ranks, max(0, available_memory() // ranks - promised))


def reserve(owner: object, daemon_pid: int, size: int) -> None:
    """Reserve `size` bytes for a daemon, so that later allowances leave them out, until `release`."""
    _reserved[id(owner)] = daemon_pid, size


def release(owner: object) -> None:
    _reserved.pop(id(owner), None)
