"""An array that NumPy indexing narrows without reading it, so that a sample costs only its own bytes."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from loaderd.arrays.layout import Layout, Region, last_axes

ReadRegion = Callable[[Region], np.ndarray]


class _Axis(NamedTuple):
    """The indices that are selected along one axis."""

    picked: range | int  # an int has removed the axis from the shape
    stored: bool = True  # False for an axis that None added


class LazyArray:
    """A view of a stored array that supports NumPy indexing. Only `load` reads, by calling `fetch` with a region."""

    def __init__(self, fetch: ReadRegion, dtype: np.dtype, axes: list[_Axis]) -> None:
        self.fetch, self.dtype, self._axes = fetch, dtype, axes
        self.shape = tuple(len(axis.picked) for axis in axes if isinstance(axis.picked, range))

    @staticmethod
    def whole(fetch: ReadRegion, dtype: np.dtype, shape: tuple[int, ...]) -> LazyArray:
        """Make a view of all of a stored array."""
        return LazyArray(fetch, dtype, [_Axis(range(n)) for n in shape])

    @property
    def region(self) -> Region:
        """The region of the stored array that `load` will ask of `fetch`."""
        return tuple(_as_slice(picked) for picked, stored in self._axes if stored)

    def load(self) -> np.ndarray:
        return np.empty(self.shape, self.dtype) if 0 in self.shape else self.fetch(self.region).reshape(self.shape)

    def __getitem__(self, index: Any) -> LazyArray:
        if isinstance(index, str) or (isinstance(index, list) and index and isinstance(index[0], str)):
            return self._member(index)
        items = self._one_item_an_axis(index)
        if all(_is_plain(item) for item in items):
            return self._narrowed(items)
        return self._gathered(index, items)

    def _one_item_an_axis(self, index: Any) -> list[Any]:
        """Normalise an index to ints, slices, None and arrays of ints, and check it against the shape."""
        given = [np.asarray(i) if isinstance(i, list | tuple) else i for i in _as_tuple(index)]
        spare = len(self.shape) - sum(map(_axes_indexed, given))
        if spare < 0:
            raise IndexError(f"too many indices for an array of shape {self.shape}")
        at = next((at for at, item in enumerate(given) if item is ...), len(given))
        items: list[Any] = []
        lengths = iter(self.shape)
        for item in (*given[:at], *[slice(None)] * spare, *given[at + 1 :]):
            indexed = tuple(islice(lengths, _axes_indexed(item)))
            if item is None or isinstance(item, slice):
                items.append(item)
            elif isinstance(item, np.ndarray) and item.dtype == bool:
                if item.shape != indexed:
                    raise IndexError(f"a mask of shape {item.shape} does not fit an array of shape {self.shape}")
                items += item.nonzero()
            elif _is_outside(item, indexed[0]):
                raise IndexError(f"index {item} is out of bounds for an array of shape {self.shape}")
            else:
                items.append(item.astype(np.intp) if isinstance(item, np.ndarray) else int(item))
        return items

    def _narrowed(self, items: list[Any]) -> LazyArray:
        """Apply ints, forward slices and None, which only narrow the region to read."""
        remaining, axes = iter(self._axes), []
        for item in items:
            if item is None:
                axes.append(_Axis(range(1), stored=False))
                continue
            while isinstance((axis := next(remaining)).picked, int):
                axes.append(axis)
            axes.append(_Axis(axis.picked[item], axis.stored))
        return LazyArray(self.fetch, self.dtype, [*axes, *remaining])

    def _member(self, name: str | list[str]) -> LazyArray:
        """Select fields of a compound type. One that is itself an array adds axes."""
        example, outer = np.empty(0, self.dtype)[name], len(self.shape)

        def fetch(region: Region) -> np.ndarray:
            member: np.ndarray = self[region[:outer]].load()[name]
            return last_axes(member, region[outer:])

        return LazyArray.whole(fetch, example.dtype, self.shape + example.shape[1:])

    def _gathered(self, index: Any, items: list[Any]) -> LazyArray:
        """Apply index arrays and backward slices, by reading the box around what a region needs and indexing that."""
        listed = [at for at, item in enumerate(items) if item is not None and not isinstance(item, slice)]
        block = np.broadcast_shapes(*(np.shape(items[at]) for at in listed))
        # NumPy puts the axes of index arrays where they stood if they are adjacent, and otherwise first.
        block_at = listed[0] if listed and _are_adjacent(index) else 0
        kept = self._narrowed([slice(None) if at in listed else item for at, item in enumerate(items)]).shape
        shape = [length for at, length in enumerate(kept) if at not in listed]
        shape[block_at:block_at] = block

        def fetch(region: Region) -> np.ndarray:
            others = iter(region[:block_at] + region[block_at + len(block) :])
            lengths, box, local = iter(self.shape), [], list[Any]()
            for item in items:
                if item is None:
                    next(others)
                    local.append(None)
                elif isinstance(item, slice):
                    picked = range(next(lengths))[item][next(others)]
                    box.append(_as_slice(picked if picked.step > 0 else picked[::-1]))
                    local.append(slice(None, None, 1 if picked.step > 0 else -1))
                else:
                    chosen = np.broadcast_to(item, block)[region[block_at : block_at + len(block)]] % next(lengths)
                    box.append(slice(int(chosen.min()), int(chosen.max()) + 1))
                    local.append(chosen - chosen.min())
            gathered: np.ndarray = self[tuple(box)].load()[tuple(local)]
            local_at = listed[0] if listed and _are_adjacent(tuple(local)) else 0
            return np.moveaxis(gathered, range(local_at, local_at + len(block)), range(block_at, block_at + len(block)))

        return LazyArray.whole(fetch, self.dtype, tuple(shape))


class LazyImage(LazyArray):
    """A whole picture, which may be cheaper to load at a fraction of its height and width.

    `decode` takes that reduction, a power of two up to `max_reduction`. An indexed one is a plain LazyArray.
    """

    def __init__(self, decode: Callable[[int], np.ndarray], layout: Layout, max_reduction: int) -> None:
        assert layout.dtype is not None
        super().__init__(lambda region: decode(1)[region], layout.dtype, [_Axis(range(n)) for n in layout.shape])
        self._decode, self._max_reduction = decode, max_reduction

    def load_reduced(self, most: float) -> tuple[np.ndarray, int]:
        """Return the pixels at the largest reduction up to `most`, and that reduction."""
        reduction = 2 ** int(math.log2(max(1, min(most, self._max_reduction))))
        return self._decode(reduction), reduction


class LazyList:
    """A view of a stored list. An integer index reads that item, with `fetch`, and `load` all, with `fetch_all`."""

    def __init__(self, fetch: Callable[[int], Any], fetch_all: Callable[[range], Any], numbers: range) -> None:
        self._fetch, self._fetch_all, self._numbers, self.shape = fetch, fetch_all, numbers, (len(numbers),)

    def load(self) -> Any:
        return self._fetch_all(self._numbers)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return LazyList(self._fetch, self._fetch_all, self._numbers[index])
        return self._fetch(self._numbers[index])


def lazily(read: Callable[[Region], Any], layout: Layout) -> Any:
    """Return a stored value: as a LazyArray if it is an array, and otherwise read at once."""
    return read(()) if layout.dtype is None else LazyArray.whole(read, layout.dtype, layout.shape)


def loaded(value: Any) -> Any:
    return value.load() if isinstance(value, LazyArray | LazyList) else value


def _is_plain(item: Any) -> bool:
    return (item.step or 1) > 0 if isinstance(item, slice) else not isinstance(item, np.ndarray)


def _are_adjacent(index: Any) -> bool:
    listed = [at for at, i in enumerate(_as_tuple(index)) if not (i is None or i is ... or isinstance(i, slice))]
    return listed[-1] - listed[0] == len(listed) - 1


def _axes_indexed(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _is_outside(item: Any, length: int) -> bool:
    outside = (item < -length) | (item >= length)
    return bool(outside.any() if isinstance(outside, np.ndarray) else outside)


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _as_slice(picked: range | int) -> slice:
    if isinstance(picked, int):
        return slice(picked, picked + 1, 1)
    return slice(picked[0], picked[-1] + 1, picked.step) if picked else slice(0, 0, 1)
