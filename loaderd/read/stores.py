"""Make the stores that a job reads from."""

import math

from loaderd.index.model import Index
from loaderd.storage.registry import Stores

OUTAGE_SHARE = 0.25  # of a batch's timeout. A worker that ran into that would have the outage blamed on a sample


def open_stores(index: Index | None, timeout_s: float = 0) -> Stores:
    """Return a job's stores. `timeout_s` is its limit for one batch, or 0."""
    return Stores(index.buckets if index else (), timeout_s * OUTAGE_SHARE or math.inf)
