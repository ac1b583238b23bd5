"""Divide a node's memory among its ranks, and a rank's among the private daemons of its loaders."""

from __future__ import annotations

import os
from typing import NamedTuple

from loaderd.protocol.machine import available_memory
from loaderd.protocol.ranks import local_ranks

_reserved: dict[int, int] = {}  # bytes, by the id of their owner. Most are not yet allocated, so they seem available
os.register_at_fork(after_in_child=_reserved.clear)


class Allowance(NamedTuple):
    """What a private daemon is given."""

    workers: int
    local_ranks: int
    share_bytes: int


def allowance(workers: int, world_size: int) -> Allowance:
    ranks = local_ranks(world_size)
    return Allowance(workers, ranks, max(0, available_memory() // ranks - sum(_reserved.copy().values())))


def reserve(owner: object, size: int) -> None:
    """Keep so many bytes out of later allowances, until `release`."""
    _reserved[id(owner)] = size


def release(owner: object) -> None:
    _reserved.pop(id(owner), None)
