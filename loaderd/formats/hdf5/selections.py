"""HDF5's selections of elements, and copying between two of them, which pair their elements in C order."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from h5py import h5s

from loaderd.arrays.layout import Region

Indices = range | np.ndarray  # along one axis, rising


class Selection(NamedTuple):
    """The elements at which some indices of each axis cross: all of that grid, or only its `points`."""

    axes: tuple[Indices, ...]
    points: np.ndarray | None = None  # flat positions in the grid, rising

    @staticmethod
    def of(space: h5s.SpaceID, shape: tuple[int, ...]) -> Selection:
        """Convert a dataspace's selection, which is not empty. An unlimited one ends with `shape`."""
        if space.get_select_type() == h5s.SEL_ALL:
            return Selection(tuple(map(range, shape)))
        if space.is_regular_hyperslab():
            return Selection(tuple(map(_indices, _slabs(space), shape)))
        firsts, lasts = np.moveaxis(space.get_select_hyper_blocklist().astype(np.int64), 1, 0)
        axes = [_union(*ends) for ends in zip(firsts.T, lasts.T + 1, strict=True)]
        if math.prod(map(len, axes)) == space.get_select_npoints():
            return Selection(tuple(axes))
        grid = np.zeros([len(axis) for axis in axes], bool)
        for block in zip(firsts, lasts + 1, strict=True):
            grid[tuple(slice(*axis.searchsorted(ends)) for axis, *ends in zip(axes, *block, strict=True))] = True
        return Selection(tuple(axes), np.flatnonzero(grid))

    @staticmethod
    def of_size(space: h5s.SpaceID, size: int) -> Selection:
        """Convert an unlimited selection that ends after `size` elements."""
        slabs, endless = _slabs(space), unlimited_axis(space)
        length = size // math.prod(count * block for at, (_, _, count, block) in enumerate(slabs) if at != endless)
        axes = [_indices(slab, slab[0] + slab[1] * length) for slab in slabs]
        return Selection(tuple(axis[:length] if at == endless else axis for at, axis in enumerate(axes)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.points is None else len(self.points)

    @property
    def ends(self) -> tuple[int, ...]:
        """The smallest shape that holds it."""
        return tuple(int(axis[-1]) + 1 if len(axis) else 0 for axis in self.axes)


def unlimited_axis(space: h5s.SpaceID) -> int | None:
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    return next((axis for axis, slab in enumerate(_slabs(space)) if h5s.UNLIMITED in slab), None)


def copy_selected(
    read: Callable[[Region], np.ndarray], source: Selection, target: Selection, region: Region, out: np.ndarray
) -> None:
    """Fill what `target` selects of a region, which `out` holds, from what `source` selects of the array of `read`."""
    overlaps = [_overlap(axis, part) for axis, part in zip(target.axes, region, strict=True)]
    wanted, places = [overlap[0] for overlap in overlaps], [overlap[1] for overlap in overlaps]
    if not all(map(len, wanted)):
        return
    is_grid = source.points is None and target.points is None
    if is_grid and [n for n in source.shape if n > 1] == [n for n in target.shape if n > 1]:
        paired = (along for along, length in zip(wanted, target.shape, strict=True) if length > 1)
        indices = [_take(axis, next(paired)) if len(axis) > 1 else axis for axis in source.axes]
        boxes = [_box(along) for along in indices]
        values = read(tuple(box for box, _ in boxes))[_crossed([inside for _, inside in boxes])]
        out[_crossed(places)] = values.reshape((*map(len, places), *out.shape[len(places) :]))
        return

    numbers = np.ravel(np.ravel_multi_index(np.ix_(*wanted), target.shape))
    is_selected: Any = slice(None)
    if target.points is not None:
        is_selected = np.isin(numbers, target.points)
        numbers = target.points.searchsorted(numbers[is_selected])
    if len(numbers):
        on_grid = np.unravel_index(numbers if source.points is None else source.points[numbers], source.shape)
        boxes = [_box(_take(axis, along)) for axis, along in zip(source.axes, on_grid, strict=True)]
        values = read(tuple(box for box, _ in boxes))[tuple(inside for _, inside in boxes)]
        out[tuple(along.ravel()[is_selected] for along in np.meshgrid(*places, indexing="ij"))] = values


def _slabs(space: h5s.SpaceID) -> list[tuple[int, ...]]:
    """List the start, stride, count and block of a regular hyperslab along each axis."""
    return list(zip(*space.get_regular_hyperslab(), strict=True))


def _indices(slab: tuple[int, ...], length: int) -> Indices:
    start, stride, count, block = slab
    if block == h5s.UNLIMITED or (count == h5s.UNLIMITED and block in (1, stride)):
        return range(start, length, stride if block == 1 else 1)
    if count == h5s.UNLIMITED:
        indices = np.add.outer(np.arange(start, length, stride), np.arange(block)).ravel()
        return np.asarray(indices[indices < length])
    if block == 1:
        return range(start, start + count * stride, stride)
    if count == 1 or block == stride:
        return range(start, start + count * block)
    return np.asarray(np.add.outer(start + stride * np.arange(count), np.arange(block)).ravel())


def _union(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    return np.unique(np.concatenate([np.arange(*ends) for ends in set(zip(starts, stops, strict=True))]))


def _overlap(axis: Indices, part: slice) -> tuple[Indices, Indices]:
    """Return where the indices that both have stand in `axis`, and in `part`."""
    first, stop = bisect_left(axis, part.start), bisect_left(axis, part.stop)
    if isinstance(inside := axis[first:stop], range) and part.step == 1:
        return range(first, stop), range(inside.start - part.start, inside.stop - part.start, inside.step)
    places, misses = np.divmod(_take(axis, np.arange(first, stop)) - part.start, part.step)
    return first + np.flatnonzero(misses == 0), places[misses == 0]


def _take(axis: Indices, positions: Indices) -> Indices:
    if isinstance(positions, range):
        return axis[positions.start : positions.stop]
    return axis.start + axis.step * positions if isinstance(axis, range) else np.asarray(axis[positions])


def _box(indices: Indices) -> tuple[slice, Indices]:
    """Return the smallest slice that has these indices, and where they stand in it."""
    if isinstance(indices, range):
        return slice(indices[0], indices[-1] + 1, indices.step), range(len(indices))
    first = int(indices.min())
    step = int(np.gcd.reduce(indices - first)) or 1
    return slice(first, int(indices.max()) + 1, step), (indices - first) // step


def _crossed(axes: Sequence[Indices]) -> tuple[Any, ...]:
    """Make the NumPy index of the elements at which these indices cross."""
    slices = [slice(axis.start, axis.stop, axis.step) for axis in axes if isinstance(axis, range)]
    return (*(slices if len(slices) == len(axes) else np.ix_(*axes)), ...)
