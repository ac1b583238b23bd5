"""A keyed permutation that is computed, never stored: any position of a billion costs the same.

It uses only integer arithmetic, so it does not change with NumPy's generators.
"""

from __future__ import annotations

import numpy as np

ROUNDS = 8
MIN_SIDE = 4  # narrower halves mix too slowly for ROUNDS
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: each input bit flips half of the output bits."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: np.ndarray = values ^ (values >> np.uint64(31))
    return mixed


def derive(*parts: int | np.ndarray) -> np.ndarray:
    """64-bit keys, one for each element of the parts broadcast together."""
    key = np.zeros(1, np.uint64)
    for part in parts:
        word = part.astype(np.uint64) if isinstance(part, np.ndarray) else np.uint64(int(part) % 2**64)
        key = mix(key + _GOLDEN + word)
    return key


def permute(positions: np.ndarray, count: int | np.ndarray, key: np.ndarray) -> np.ndarray:
    """Where `positions` go under the permutation of range(count) that `key` selects. All three broadcast.

    A Feistel network permutes a grid of just over `count` cells. What lands beyond `count` goes through it again.
    """
    counts = np.atleast_1d(count).astype(np.uint64)
    result = _feistel(positions.astype(np.uint64), counts, key)
    while (outside := np.flatnonzero(result >= counts)).size:
        result[outside] = _feistel(result[outside], *(a[outside] if a.size > 1 else a for a in (counts, key)))
    return result.astype(np.int64)


def _feistel(cells: np.ndarray, counts: np.ndarray, key: np.ndarray) -> np.ndarray:
    side = np.maximum(np.sqrt(counts).astype(np.uint64) + np.uint64(1), np.uint64(MIN_SIDE))
    left, right = np.divmod(cells, side)
    for _ in range(ROUNDS):
        key = key + _GOLDEN
        total = left + ((mix(right + key) >> _HALF) * side >> _HALF)
        left, right = right, np.minimum(total, total - side)  # the sum modulo `side`: a wrapped difference is huge
    grid: np.ndarray = left * side + right
    return grid
