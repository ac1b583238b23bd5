"""Find runs of neighbours in sorted arrays, and copy many runs of bytes with few calls."""

from collections.abc import Iterator, Sequence

import numpy as np


def run_begins(continues: np.ndarray) -> np.ndarray:
    """Return where each run begins. `continues[i]` says whether item i + 1 belongs with item i."""
    return np.concatenate([[True], ~continues]).nonzero()[0]


def run_slices(continues: np.ndarray) -> list[slice]:
    """Like `run_begins`, with a slice for each run."""
    begins = run_begins(continues).tolist()
    return list(map(slice, begins, [*begins[1:], len(continues) + 1]))


def by_value(numbers: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Yield each value of a sorted array, with the slice that holds it."""
    return ((numbers.item(run.start), run) for run in run_slices(numbers[1:] == numbers[:-1]))


def end_to_end(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return where runs of these sizes begin if they follow one another, and then where the last one ends."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=bounds[1:])
    return bounds


RUN_BYTES = 16 * 2**10  # from this size on, a copy of its own beats NumPy's gather
_SLAB_BYTES = 256 * 2**10  # NumPy gathers through a buffer, which should stay in the processor's cache
_PIECE_BYTES = 256  # copying in smaller pieces is slower than going through that buffer


def copy_runs(source: np.ndarray, offsets: np.ndarray, out: np.ndarray, places: np.ndarray, size: int) -> None:
    """Copy `size` bytes from each offset of `source` to the matching place of `out`."""
    if not size or not len(offsets):
        return
    is_joined = len(offsets) > 1 and offsets[1] - offsets[0] == size == places[1] - places[0]
    if size >= RUN_BYTES or is_joined:
        begins = run_begins((offsets[1:] == offsets[:-1] + size) & (places[1:] == places[:-1] + size))
        if len(begins) * RUN_BYTES <= len(offsets) * size:
            into, given, stops = out.data, source.data, [*begins[1:].tolist(), len(offsets)]
            runs = zip(offsets[begins].tolist(), places[begins].tolist(), begins.tolist(), stops, strict=True)
            for offset, place, begin, stop in runs:
                length = (stop - begin) * size
                into[place : place + length] = given[offset : offset + length]
            return
    if _take(source, offsets, out, places, size):
        return
    source, out, step = _runs_of(source, size), _runs_of(out, size), max(1, _SLAB_BYTES // size)
    for first in range(0, len(offsets), step):
        out[places[first : first + step]] = source[offsets[first : first + step]]


def copy_pieces(
    source: np.ndarray, offsets: np.ndarray, out: np.ndarray, places: np.ndarray, sizes: np.ndarray
) -> None:
    """Like `copy_runs`, for runs that each have their own size."""
    if len(sizes) and (sizes == sizes[0]).all():
        copy_runs(source, offsets, out, places, sizes.item(0))
        return
    into, given = out.data, source.data
    for offset, place, size in zip(offsets.tolist(), places.tolist(), sizes.tolist(), strict=True):
        into[place : place + size] = given[offset : offset + size]


def _take(source: np.ndarray, offsets: np.ndarray, out: np.ndarray, places: np.ndarray, size: int) -> bool:
    """Copy with no buffer in between, if the places follow one another and the runs lie on a grid of equal pieces."""
    begin, end = int(offsets.min()), int(offsets.max()) + size
    if begin < 0 or end > len(source) or (places[1:] - places[:-1] != size).any():
        return False
    offsets = offsets - begin
    if (piece := int(np.gcd.reduce(offsets, initial=size))) < min(size, _PIECE_BYTES):
        return False
    pieces = offsets // piece if piece == size else (offsets // piece)[:, None] + np.arange(size // piece)
    into = out[places[0] : places[-1] + size].reshape(*pieces.shape, piece)
    source[begin:end].reshape(-1, piece).take(pieces, 0, into, "clip")  # the default mode would use a buffer
    return True


def _runs_of(memory: np.ndarray, size: int) -> np.ndarray:
    """View memory as an array whose element i is the `size` bytes from byte i on."""
    return np.ndarray(len(memory) - size + 1, f"V{size}", memory, strides=(1,))
