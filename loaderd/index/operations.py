"""A field's operations, applied left to right: to a layout to count its samples, or to a value to get one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Layout, Region, shape_of
from loaderd.arrays.lazy import LazyArray, LazyList, loaded
from loaderd.arrays.resampling import resample
from loaderd.formats.embedded import EmbeddedFile
from loaderd.formats.records import BadValue
from loaderd.index.crops import REDUCING_GAPS, Draws
from loaderd.index.model import Starts
from loaderd.protocol.declaration import (
    ChannelsFirst,
    DecodeAs,
    FileField,
    ImageOperation,
    Operation,
    Pick,
    RandomFlip,
    Rows,
    Windows,
)

Steps = Sequence[tuple[Operation, Starts | None]]
MOST_CHANNELS = 4


class CutError(BadValue):
    """An operation does not apply to a value."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "Check the field's operations")


@dataclass(frozen=True)
class Measure:
    """What a field's operations make of one layout: how many samples, of which layout, and where their bytes lie."""

    counts: tuple[int, ...]  # for each operation that makes samples, how many; `random_window` makes none
    lengths: tuple[int, ...]  # for each kind of window, the length of what it is cut from
    is_long_enough: bool  # False if a random window must be dropped
    sample: Layout
    run: tuple[int, int] | None  # (start, step) if sample k is the bytes from start + k * step on


class Cut:
    """Applies a field's operations to `value`, and leaves the resulting sample in its own `value`.

    `coordinates` choose the row or window at each level. `draw` is a random number that decides random windows, crops
    and flips. With `is_blank`, only the result's shape is wanted.
    """

    def __init__(
        self, value: Any, steps: Steps, coordinates: Sequence[int], draw: int, *, is_blank: bool = False
    ) -> None:
        self.value = value
        self.counts: list[int] = []
        self.lengths: list[int] = []
        self.is_long_enough = True
        self.embedded: EmbeddedFile | None = None
        self._masks: list[np.ndarray] = []  # each as large as the value, but stored along its window's axis only
        self._coordinates: Iterator[int] = iter(coordinates)
        self._draw, self._image_draws, self._is_blank = draw, Draws(draw), is_blank
        self._steps = steps
        for operation, starts in steps:
            if isinstance(operation, Pick):
                self._index(operation.index)
            elif isinstance(operation, Rows):
                self._row(operation)
            elif isinstance(operation, Windows):
                assert starts is not None
                self._window(operation, starts)
            elif isinstance(operation, DecodeAs):
                self._decode(operation)
            elif not isinstance(self.value, _Unknown):
                self._on_image(operation)

    def mask(self) -> np.ndarray:
        """Return the sample's padding mask, which is True along each padded window where the data is real."""
        varying = [any(strides) for strides in zip(*(mask.strides for mask in self._masks), strict=True)]
        index = tuple(slice(None) if varies else 0 for varies in varying)
        return np.array(np.logical_and.reduce([mask[index] for mask in self._masks]))

    def _index(self, index: Any) -> None:
        try:
            if isinstance(self.value, dict) and isinstance(index, str) and index not in self.value:
                index = index.encode() if index.encode() in self.value else index
            self.value = self.value[index]
        except BadValue:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise CutError(f"the index {index!r} does not apply ({error})") from None
        self._masks = [np.asarray(mask[index]) for mask in self._masks]

    def _decode(self, how: DecodeAs) -> None:
        if isinstance(self.value, LazyList):
            raise CutError(f"it is a list, not one file. Put .rows() inside, as in ld.{how.format}(field.rows())")
        if self._is_blank or isinstance(self.value, _Unknown):
            self.value = _Unknown()
        else:
            self.embedded = EmbeddedFile(loaded(self.value), how)
            self.value = self.embedded.value

    def _row(self, rows: Rows) -> None:
        axis, length = self._axis(rows.axis, "rows")
        self.counts.append(length)
        if not length:  # there is no sample, but later operations are still measured
            self._blank(axis, 1)
        self._index(self._along(axis, next(self._coordinates, 0)))

    def _window(self, windows: Windows, starts: Starts) -> None:
        axis, length = self._axis(windows.axis, "windows")
        self.lengths.append(length)
        slack = length - starts.reach - starts.first
        if windows.stride is None:
            self._draw, start = divmod(self._draw, max(slack, 0) + 1)
            self.is_long_enough &= slack >= 0 or windows.edge != "drop"
        else:
            self.counts.append(max(slack // windows.stride + 1, 0))
            start = next(self._coordinates, 0) * windows.stride
        begin = starts.first + start + windows.shift
        if 0 <= begin <= length - windows.length:
            self._index(self._along(axis, slice(begin, begin + windows.length)))
        elif windows.edge == "drop":  # there is no such sample, but later operations are still measured
            self._blank(axis, windows.length)
        else:
            self._pad(axis, np.arange(begin, begin + windows.length), length, windows.edge)
        if windows.edge != "drop":
            places = np.arange(begin, begin + windows.length)
            shape = _shape(self.value)
            strides = [int(at == axis) for at in range(len(shape))]
            self._masks.append(as_strided((places >= 0) & (places < length), shape, strides))

    def _pad(self, axis: int, places: np.ndarray, length: int, edge: str) -> None:
        if not length and not isinstance(self.value, LazyArray | np.ndarray):  # nothing says what it is a list of
            self.value = np.zeros(0, np.int64)
        if not isinstance(self.value, LazyArray | np.ndarray):
            raise CutError("a window of a list cannot be padded")
        if not length:
            self._blank(axis, len(places))
            return
        nearest = places.clip(0, length - 1)
        inside = self.value[self._along(axis, slice(int(nearest[0]), int(nearest[-1]) + 1))]
        padded = loaded(inside).take(nearest - nearest[0], axis)
        if edge == "zero":
            padded[self._along(axis, nearest != places)] = np.zeros((), padded.dtype)
        self.value = padded
        self._masks = [_resized(mask, axis, nearest) for mask in self._masks]

    def _on_image(self, operation: ImageOperation) -> None:
        if len(shape := _shape(self.value)) != 3 or 0 in shape or shape[2] > MOST_CHANNELS:
            raise CutError(f"an earlier index has left the shape {shape}, which is no (height, width, channels)")
        if isinstance(operation, ChannelsFirst):
            self.value, *self._masks = (each.transpose(2, 0, 1) for each in (loaded(self.value), *self._masks))
        elif isinstance(operation, RandomFlip):
            self.value = loaded(self.value)
            if self._image_draws.flips(operation) and not self._is_blank:
                self.value, *self._masks = (each[:, ::-1] for each in (self.value, *self._masks))
                # NumPy is quick to copy this only a channel at a time, as it does anyway for `channels_first`.
                if not any(isinstance(step, ChannelsFirst) for step, _ in self._steps):
                    self.value = np.stack([self.value[..., channel] for channel in range(shape[2])], axis=-1)
        elif self._is_blank:
            self.value = np.broadcast_to(np.zeros((), loaded(self.value).dtype), (*operation.size, shape[2]))
        else:
            rows, columns = self._image_draws.spans(operation, *shape[:2])
            self.value = resample(self.value, rows, columns, operation.filter, REDUCING_GAPS[type(operation)])

    def _blank(self, axis: int, length: int) -> None:
        """Replace the value by a dummy with `length` along `axis`, for where there is no data to cut."""
        shape = _shape(self.value)
        shape = (*shape[:axis], length, *shape[axis + 1 :])
        if isinstance(self.value, LazyList | list | tuple):
            self.value = _unknown_list(length)
        else:
            self.value = np.broadcast_to(np.zeros((), self.value.dtype), shape)
        self._masks = [np.broadcast_to(False, shape) for _ in self._masks]

    def _axis(self, axis: int, what: str) -> tuple[int, int]:
        if isinstance(self.value, _Unknown) and any(isinstance(step, DecodeAs) for step, _ in self._steps):
            raise CutError(f"encoded values have {what} only if they are the .rows() of a Parquet or Arrow column")
        if not isinstance(self.value, LazyArray | LazyList | np.ndarray | list | tuple):
            raise CutError(f"it is neither an array nor a list, so it has no {what}")
        shape = _shape(self.value)
        if not -len(shape) <= axis < len(shape):
            raise CutError(f"its shape is {shape}, so it has no {what} along axis {axis}")
        return axis % len(shape), shape[axis]

    @staticmethod
    def _along(axis: int, index: Any) -> Any:
        return (*[slice(None)] * axis, index) if axis else index


def measure(layout: Layout, steps: Steps) -> Measure:
    """Work out the samples that `steps` make of a value with this layout, without reading it.

    Raises CutError if an operation does not apply.
    """
    try:
        return _measure(layout, steps)
    except CutError:
        if layout.shape[:1] == (0,) and steps and takes_rows(steps[0][0]):
            with suppress(CutError):  # without rows, it may not know their shape, and no sample depends on that
                return _measure(Layout(None, (0,)), steps)
        raise


def _measure(layout: Layout, steps: Steps) -> Measure:
    if layout.dtype is None:
        cut = Cut(_unknown_list(layout.shape[0]) if layout.shape else _Unknown(), steps, (), 0)
        return Measure(tuple(cut.counts), tuple(cut.lengths), cut.is_long_enough, Layout(None), None)
    dtype = layout.dtype
    if not steps and layout.strides is None:  # the usual case, which ragged data meets once a file
        return Measure((), (), True, Layout(dtype, layout.shape), (0, 0))

    def blank(region: Region) -> np.ndarray:
        return np.broadcast_to(np.zeros((), dtype), shape_of(region))

    whole = LazyArray.whole(blank, dtype, layout.shape)
    cut = Cut(whole, steps, (), 0, is_blank=True)
    run = None
    is_fixed = not any(isinstance(step, Windows) and (step.stride is None or step.edge != "drop") for step, _ in steps)
    if is_fixed and len(cut.counts) <= 1 and getattr(cut.value, "fetch", None) is blank:
        first = Extent.of(layout, 0, cut.value.region)
        second = Extent.of(layout, 0, Cut(whole, steps, [1], 0).value.region) if math.prod(cut.counts) > 1 else first
        run = (first.offset, second.offset - first.offset) if first.is_contiguous else None
    sample = Layout(None) if isinstance(cut.value, _Unknown) else Layout(cut.value.dtype, cut.value.shape)
    return Measure(tuple(cut.counts), tuple(cut.lengths), cut.is_long_enough, sample, run)


def takes_rows(step: Operation | None) -> bool:
    """Whether this is `.rows()` along the first axis."""
    return isinstance(step, Rows) and step.axis == 0


def row_slice(operations: Sequence[Operation]) -> tuple[slice, Sequence[Operation]] | None:
    """If operations begin with `.rows()` or `[slice].rows()`, return which rows they take, and what they do to each."""
    match operations:
        case [Rows(axis=0), *rest]:
            return slice(None), rest
        case [Pick(slice() as rows), Rows(axis=0), *rest] if not any(isinstance(step, Rows | Windows) for step in rest):
            return rows, rest
    return None


def steps_before_shapes(field: FileField) -> tuple[Operation, ...] | None:
    """For a field that cuts each of its rows into rows or windows again, return the operations between the two."""
    first, *rest = field.operations or [None]
    cuts = (at for at, step in enumerate(rest) if isinstance(step, Rows | Windows))
    return field.operations[1 : 1 + at] if takes_rows(first) and (at := next(cuts, None)) is not None else None


def shared_starts(fields: Sequence[FileField]) -> list[tuple[Starts | None, ...]]:
    """Work out where windows may start, for each operation of each field. Every field's n-th windows are paired."""
    paired: dict[tuple[bool, int], list[Windows]] = {}
    for field in fields:
        for role, windows in window_roles(field):
            paired.setdefault(role, []).append(windows)
    starts = {role: _starts(group) for role, group in paired.items()}
    result = []
    for field in fields:
        own = (starts[role] for role, _ in window_roles(field))
        result.append(tuple(next(own) if isinstance(step, Windows) else None for step in field.operations))
    return result


def window_roles(field: FileField) -> Iterator[tuple[tuple[bool, int], Windows]]:
    """Yield each of a field's windows after its role: whether it is random, and how many of its kind come before it."""
    seen = {False: 0, True: 0}
    for step in field.operations:
        if isinstance(step, Windows):
            is_random = step.stride is None
            yield (is_random, seen[is_random]), step
            seen[is_random] += 1


def _starts(paired: list[Windows]) -> Starts:
    strides = {windows.stride for windows in paired}
    if len(strides) > 1:
        raise ValueError(f"paired windows share their starts, so they need one stride, not {strides}")
    stride = strides.pop()
    # A random window lies inside its array whenever it can; regular ones that may be padded run on to the end.
    inside = [windows for windows in paired if windows.edge == "drop" or stride is None]
    first = max([0, *(-windows.shift for windows in inside)])
    reach = max([1, *(windows.shift + windows.length for windows in inside)])
    return Starts(-(-first // (stride or 1)) * (stride or 1), reach)


def _resized(mask: np.ndarray, axis: int, places: np.ndarray) -> np.ndarray:
    """`mask.take(places, axis)`, still stored along its own axis only."""
    shape = (*mask.shape[:axis], len(places), *mask.shape[axis + 1 :])
    if not mask.strides[axis]:
        return as_strided(mask, shape)
    line = mask[tuple(slice(None) if at == axis else 0 for at in range(mask.ndim))]
    return as_strided(line[places], shape, [int(at == axis) for at in range(mask.ndim)])


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list | tuple) else tuple(value.shape)


def _unknown_list(length: int) -> LazyList:
    return LazyList(lambda _: _Unknown(), lambda _: _Unknown(), range(length))


class _Unknown:
    """A stand-in for a value that the index has not loaded. It accepts any index: a wrong one shows when it is read."""

    def __getitem__(self, index: Any) -> _Unknown:
        return self
