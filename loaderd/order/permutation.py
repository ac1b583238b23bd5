"""A keyed permutation that is computed, never stored: any position of a billion costs the same.

It uses only integer arithmetic, so it does not change with NumPy's generators.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

ROUNDS = 8
MIN_SIDE = 4  # narrower halves mix too slowly for ROUNDS
TABLE_SIDE = 1024  # up to here, working out the rounds for every half is quicker than for every position
_GOLDEN = 0x9E3779B97F4A7C15
_ROUND_STEPS = np.arange(1, ROUNDS + 1, dtype=np.uint64)[:, None] * np.uint64(_GOLDEN)
_Words = TypeVar("_Words", int, np.ndarray)


def derive(*parts: int | np.ndarray) -> np.ndarray:
    """Hash integers into 64-bit keys, one for each element of the parts broadcast together."""
    key: Any = 0  # a Python integer for as long as the parts are: NumPy takes ten times as long over one number
    for part in parts:
        word = part.astype(np.uint64) if isinstance(part, np.ndarray) else _wrapped(int(part))
        key = _mix(_wrapped(_wrapped(key + _GOLDEN) + word))
    return np.array(key, np.uint64, ndmin=1)


def uniforms(key: int, stream: int) -> Iterator[float]:
    """Yield numbers in [0, 1) without end, by SplitMix64. A key has as many unrelated streams as are wanted."""
    state = _mix(_wrapped(key + stream * _GOLDEN))
    while True:
        state = _wrapped(state + _GOLDEN)
        yield (_mix(state) >> 11) / 2**53


def permute(positions: np.ndarray, count: int | np.ndarray, key: np.ndarray) -> np.ndarray:
    """Map `positions` through the permutation of range(count) that `key` selects. All three broadcast.

    A Feistel network permutes a grid of just over `count` cells. What lands beyond `count` goes through it again.
    """
    counts = np.atleast_1d(count).astype(np.uint64)
    sides = np.maximum(np.sqrt(counts).astype(np.uint64) + np.uint64(1), np.uint64(MIN_SIDE))
    keys = key + _ROUND_STEPS
    if counts.size == key.size == 1 and sides[0] <= TABLE_SIDE:
        return _permute_by_table(positions, int(counts[0]), _shifts(np.arange(sides[0], dtype=np.uint64), keys, sides))
    result = _feistel(positions.astype(np.uint64), sides, keys)
    while (outside := np.flatnonzero(result >= counts)).size:
        result[outside] = _feistel(result[outside], *(a[..., outside] if a.shape[-1] > 1 else a for a in (sides, keys)))
    return result.astype(np.int64)


def _feistel(cells: np.ndarray, sides: np.ndarray, keys: np.ndarray) -> np.ndarray:
    left, right = np.divmod(cells, sides)
    for key in keys:
        total = left + _shifts(right, key, sides)
        left, right = right, np.minimum(total, total - sides)  # the sum modulo the side: a wrapped difference is huge
    grid: np.ndarray = left * sides + right
    return grid


def _permute_by_table(positions: np.ndarray, count: int, shifts: np.ndarray) -> np.ndarray:
    """Compute `permute` with each round's shift for every half looked up. It takes a fifth of the NumPy calls."""
    side, shifts = shifts.shape[1], shifts.astype(np.int64)
    modulo = np.arange(2 * side) % side

    def feistel(cells: np.ndarray) -> np.ndarray:
        right = cells - (left := cells // side) * side  # several times as quick as divmod
        for table in shifts:
            left, right = right, modulo.take(left + table.take(right))
        grid: np.ndarray = left * side + right
        return grid

    send: Callable[[np.ndarray], np.ndarray] = feistel
    if side**2 <= 2 * positions.size:  # most of the grid is asked for anyway
        send = feistel(np.arange(side**2)).take
    result = send(positions.astype(np.int64))
    while (outside := np.flatnonzero(result >= count)).size:
        result[outside] = send(result[outside])
    return result


def _shifts(halves: np.ndarray, key: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """The network's round function, whose values are below the side."""
    shifts: np.ndarray = (_mix(halves + key) >> 32) * sides >> 32
    return shifts


def _mix(values: _Words) -> _Words:
    """SplitMix64's finaliser: each input bit flips half of the output bits."""
    values = _wrapped((values ^ (values >> 30)) * 0xBF58476D1CE4E5B9)
    values = _wrapped((values ^ (values >> 27)) * 0x94D049BB133111EB)
    mixed: _Words = values ^ (values >> 31)
    return mixed


def _wrapped(values: _Words) -> _Words:
    return values % 2**64 if isinstance(values, int) else values
