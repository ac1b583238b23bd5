"""Lay samples out in rows of one length. A sample's place counts through the rows laid end to end."""

from bisect import bisect_left, insort
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive, permute

WINDOW_ROWS = 1024  # whole samples are fitted among so many rows' worth. Half a row of each window stays empty
_ROW_BITS = 12  # number a window's rows, of which at most one is under half full
_SHUFFLED_AT_ONCE = 2**14  # which stay in the processor's cache


class Packed(NamedTuple):
    """The samples that are not empty, in the order of their places."""

    samples: np.ndarray
    places: np.ndarray
    rows: int


def pack(lengths: np.ndarray, row_length: int, seed: int, *, split: bool) -> Packed:
    """Shuffle samples of these lengths into rows. Without `split` each stays whole, so it must fit one."""
    samples = np.flatnonzero(lengths)
    samples = samples[_shuffle(len(samples), derive(Purpose.PACKING, seed))]
    lengths = lengths[samples].astype(np.int64)
    places = np.cumsum(lengths) - lengths
    if split:
        return Packed(samples, places, -(-int(lengths.sum()) // row_length))
    begins, rows = np.flatnonzero(np.diff(places // (WINDOW_ROWS * row_length), prepend=-1)), 0
    for begin, end in pairwise([*begins.tolist(), len(samples)]):
        longest_first = begin + (-lengths[begin:end]).argsort(kind="stable")
        row, offsets = _best_fit(lengths[longest_first], row_length)
        count = int(row.max()) + 1
        # Or else the rows would go from the longest samples to the shortest.
        row = permute(row, count, derive(Purpose.PACKING, seed, begin))
        by_place = (own := (rows + row) * row_length + offsets).argsort()
        samples[begin:end], places[begin:end], rows = samples[longest_first[by_place]], own[by_place], rows + count
    return Packed(samples, places, rows)


def _shuffle(count: int, key: np.ndarray) -> np.ndarray:
    chunks = np.split(np.arange(count), range(_SHUFFLED_AT_ONCE, count, _SHUFFLED_AT_ONCE))
    return np.concatenate([permute(chunk, count, key) for chunk in chunks])


def _best_fit(lengths: np.ndarray, row_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Put each sample in turn into the fullest row that has room for it. Returns their rows and offsets."""
    # A row is one integer, its room and then its number, so that sorting finds the best. The last one is always empty.
    rooms, chosen = [row_length << _ROW_BITS], []
    for needed in (lengths << _ROW_BITS).tolist():
        chosen.append(room := rooms.pop(at := bisect_left(rooms, needed)))
        if at == len(rooms):
            rooms.append(room + 1)
        insort(rooms, room - needed, 0, at)
    room_before, rows = np.divmod(np.fromiter(chosen, np.int64, len(chosen)), 1 << _ROW_BITS)
    return rows, row_length - room_before
