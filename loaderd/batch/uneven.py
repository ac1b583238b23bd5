"""Write samples that differ in size into one array of a sink: padded, or joined end to end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loaderd.arrays.casting import CastError, cast
from loaderd.arrays.ragged import Ragged
from loaderd.batch import stacking
from loaderd.batch.stacking import Describe
from loaderd.errors import DataError
from loaderd.protocol.dtypes import dtype_from_text, is_array_type, native
from loaderd.protocol.parcel import Placed
from loaderd.read.sinks import Sink, SlotSink, Stacked
from loaderd.storage.byte_runs import copy_pieces, end_to_end

Arrays = Stacked | Ragged | list[np.ndarray]  # a field's samples, all with the same number of axes
JOIN_REMEDY = (
    "Correct the sample, or choose the fields to join, as in ragged={'x': 'concat'}, and name this one in pad="
)


def as_numbers(value: Any) -> Any:
    """Return the value as an array that can be padded or joined, or None."""
    if stacking.is_tensor(value):
        return stacking.tensor_values(value)
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        return np.array(value)
    return value if isinstance(value, np.ndarray | np.generic) and is_array_type(value.dtype) else None


def to_pad(column: Stacked | Sequence[Any], describe: Describe) -> Arrays | None:
    """Return a column's samples as arrays, or None if it holds nothing that can be padded."""
    if isinstance(column, Stacked | Ragged):
        return column if isinstance(column, Ragged) or column.shape[1:] else None
    arrays = list(map(as_numbers, column))
    if any(array is None for array in arrays) or not any(array.ndim for array in arrays):
        return None
    if all(isinstance(value, np.ndarray) for value in column):
        stacking.check_dtypes([array.dtype for array in arrays], describe)
    first = _first_shaped(arrays)
    ndim = arrays[first].ndim
    arrays = [array.reshape((0,) * ndim) if ndim and array.shape == (0,) else array for array in arrays]
    for row, array in enumerate(arrays):
        if array.ndim != ndim:
            cause = f"its shape is {array.shape}, but that of {describe(first)} is {arrays[first].shape}"
            raise DataError(describe(row), cause, "Padding needs the same number of axes in every sample")
    return arrays


def to_join(column: Stacked | Sequence[Any], describe: Describe) -> Arrays | None:
    """Return a column's samples as arrays that differ only in length, or None if it holds no arrays with an axis."""
    if isinstance(column, Stacked | Ragged):
        return to_pad(column, describe)
    arrays = list(map(as_numbers, column))
    has_axis = [array is not None and array.ndim > 0 for array in arrays]
    if not all(has_axis):
        # [] is at home among lists of strings too.
        arrayed = (row for row, value in enumerate(column) if has_axis[row] and (len(value) or type(value) is not list))
        if (usual := next(arrayed, None)) is None:
            return None
        cause = f"it is no array of numbers with an axis, but {describe(usual)} is one"
        raise DataError(describe(has_axis.index(False)), cause, JOIN_REMEDY)
    shaped = [row for row, array in enumerate(arrays) if array.shape != (0,)] or [0]
    if len(set(steps := [arrays[row].shape[1:] for row in shaped])) > 1:
        odd, usual = (shaped[at] for at in stacking.odd_one_out(steps))
        cause = f"its shape is {arrays[odd].shape}, but that of {describe(usual)} is {arrays[usual].shape}"
        raise DataError(describe(odd), f"{cause}, and only the first axis may differ if they are joined", JOIN_REMEDY)
    typed = [row for row in shaped if not isinstance(column[row], list)]  # Python's numbers are promoted
    stacking.check_dtypes([native(arrays[row].dtype) for row in typed], lambda at: describe(typed[at]))
    return [array.reshape(0, *steps[0]) if array.shape == (0,) else array for array in arrays]


def shapes_of(arrays: Arrays) -> np.ndarray:
    """Return a row for each sample."""
    if isinstance(arrays, Stacked):
        return np.tile(np.array(arrays.shape[1:], np.int64), (arrays.shape[0], 1))
    return arrays.shapes if isinstance(arrays, Ragged) else np.array([array.shape for array in arrays], np.int64)


def pad(arrays: Arrays, shape: tuple[int, ...], fill: Any, sink: Sink) -> Stacked:
    """Stack the samples, each padded to `shape` at the end of its axes."""
    if isinstance(arrays, Stacked):
        return arrays if arrays.shape[1:] == shape else _pad_stacked(arrays, shape, fill, sink)
    if isinstance(arrays, Ragged) and arrays.step.shape == shape[1:]:
        return _pad_ragged(arrays, shape, fill, sink)
    listed = list(arrays)
    stacked, out = sink.allocate(dtype := _common_dtype(listed), (len(listed), *shape))
    filler = _fill_value(fill, dtype) if any(array.shape != shape for array in listed) else np.zeros((), dtype)
    for row, array in zip(out, listed, strict=True):
        _copy_padded(array, row, filler)
    return stacked


def join(arrays: Arrays, sink: Sink) -> tuple[Stacked, Stacked]:
    """Join the samples along their first axis. Returns the result, and where each begins and the last one ends."""
    if isinstance(arrays, Stacked):
        count, length, *step = arrays.shape
        joined, offsets = arrays.reshaped((count * length, *step)), end_to_end(np.full(count, length))
    elif isinstance(arrays, Ragged):
        assert arrays.step.dtype is not None
        offsets = end_to_end(arrays.lengths)
        joined, out = sink.allocate(arrays.step.dtype, (offsets.item(-1), *arrays.step.shape))
        _copy_ragged(arrays, out, offsets[:-1])
    else:
        offsets = end_to_end(list(map(len, arrays)))
        joined, out = sink.allocate(_common_dtype(arrays), (offsets.item(-1), *arrays[0].shape[1:]))
        if out.size:
            np.concatenate([array for array in arrays if array.size], out=out)
    return joined, stacking.place(offsets, sink)


def place_lengths(shapes: np.ndarray, sink: Sink) -> Stacked:
    """Copy the samples' shapes into the sink: one number each if they have one axis, and else one row each."""
    return stacking.place(shapes[:, 0] if shapes.shape[1] == 1 else shapes, sink)


def _first_shaped(arrays: Sequence[np.ndarray]) -> int:
    """Find the first array that is not from [], which has neither a number of axes nor a dtype of its own."""
    return next((row for row, array in enumerate(arrays) if array.shape != (0,)), 0)


def _common_dtype(arrays: Sequence[np.ndarray]) -> np.dtype:
    return np.result_type(*{array.dtype for array in arrays if array.size} or [arrays[0].dtype])  # [] has none


def _pad_stacked(column: Stacked, shape: tuple[int, ...], fill: Any, sink: Sink) -> Stacked:
    def values() -> np.ndarray:
        if isinstance(sink, SlotSink):
            return sink.writer.view(handle)
        return stacking.tensor_values(handle) if stacking.is_tensor(handle) else np.asarray(handle)

    handle = column.handle
    wide = handle.widen_to if isinstance(handle, Placed) else ""  # the fill value may not fit the narrow type
    stacked, out = sink.allocate(dtype_from_text(wide) if wide else values().dtype, (column.shape[0], *shape))
    _copy_padded(values(), out, _fill_value(fill, out.dtype))  # a view from before the allocation could be stale
    return stacked


def _pad_ragged(arrays: Ragged, shape: tuple[int, ...], fill: Any, sink: Sink) -> Stacked:
    assert arrays.step.dtype is not None
    stacked, out = sink.allocate(arrays.step.dtype, (len(arrays), *shape))
    if arrays.lengths.min() < shape[0]:
        out.fill(_fill_value(fill, out.dtype))
    _copy_ragged(arrays, out, np.arange(len(arrays)) * shape[0])
    return stacked


def _copy_ragged(arrays: Ragged, out: np.ndarray, starts: np.ndarray) -> None:
    """Copy each array to its start, which counts steps, without making an object of it."""
    size = arrays.step.nbytes
    copy_pieces(arrays.memory, arrays.offsets, out.reshape(-1).view(np.uint8), starts * size, arrays.lengths * size)


def _copy_padded(array: np.ndarray, out: np.ndarray, filler: np.ndarray) -> None:
    inside: tuple[slice, ...] = ()
    for length in array.shape:  # only the margins, so that no byte is written twice
        out[(*inside, slice(length, None))] = filler
        inside += (slice(length),)
    out[inside] = array


def _fill_value(fill: Any, dtype: np.dtype) -> np.ndarray:
    try:
        return cast(np.asarray(fill), dtype)
    except CastError as error:
        raise ValueError(f"pad cannot be used: {error}. Give each field its own, as in pad={{'x': 0}}.") from None
