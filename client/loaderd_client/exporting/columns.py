"""Split a batch of any structure into named columns, each with one unpadded value for each sample."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from loaderd.batch.stacking import is_tensor, tensor_values
from loaderd.protocol.dtypes import dtype_to_text, is_array_type, native
from loaderd.protocol.requests import Settings, output_names
from loaderd_client.dataset import Dataset
from loaderd_client.exporting.manifest import FieldSchema
from loaderd_client.loader import Loader

LONE_FIELD = "value"  # of a batch that is a single array
_PYTHON_NUMBERS: set[type] = {bool, int, float, complex}
_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    "bytes": bytes,
    "text": lambda text: text.encode(errors="surrogatepass"),
    "json": lambda value: json.dumps(value).encode(),
}


@dataclass(frozen=True)
class ExportColumn:
    """One field's samples from one batch, ready to be written."""

    type: str  # as in the manifest
    shapes: np.ndarray  # (samples, axes)
    data: np.ndarray  # the samples end to end, in C order


class ColumnSplitter:
    """Applies `batch_fn` to a loader's batches, and splits the results into columns."""

    def __init__(self, loader: Loader, batch_fn: Callable[[Any], Any] | None) -> None:
        settings, code = loader._state.job.settings, loader._state.job.code
        self._batch_fn, self._is_batched = batch_fn, settings.batched
        self._is_default_collation = loader.collate_fn is None
        # The fields whose lists default collation may have transposed. None stands for all.
        self._nesting = (code.transformed if code else []) if isinstance(loader.dataset, Dataset) else None
        is_untouched = batch_fn is None and self._is_default_collation
        self._output = settings.output if is_untouched else None
        # Where nothing can have padded, a field whose name ends in _length is just a field.
        self._may_be_padded = settings.batched and not (is_untouched and settings.pad is None)
        self._may_be_joined, self._pad_multiple = settings.ragged is not None, settings.pad_multiple or 1
        if self._output is not None:
            _check_output(output_names(self._output), settings)

    def columns(self, batch: Any, count: int, known: Mapping[str, FieldSchema]) -> dict[str, ExportColumn]:
        """Split a batch of `count` samples. `known` holds earlier batches' fields. Empty if no sample is left."""
        result = batch if self._batch_fn is None else self._batch_fn(batch)
        if result is None:
            raise TypeError("batch_fn returned None; it must return what is to be written")
        if self._output is not None:
            result = dict(_by_output(self._output, result))
        is_collated = result is batch and self._is_default_collation
        values: dict[str, Any] = {}
        for name, value in self._leaves(result, "", count, known, is_collated):
            if name in values:
                raise ValueError(f"two fields of a batch are both called {name!r}. Rename one.")
            values[name] = _rows(name, value if self._is_batched else [value])
        if self._may_be_joined:
            values = _unjoined(values, count)
        if not _common_count(values, count, may_be_joined=self._may_be_joined):
            return {}
        for name in list(values) if self._may_be_padded else ():
            if isinstance(padded := values.get(name), np.ndarray) and padded.ndim > 1 and f"{name}_length" in values:
                lengths = np.asarray(values.pop(f"{name}_length"))
                values[name] = _unpadded(name, padded, lengths, self._pad_multiple)
        return {name: _column(name, rows, known[name].type if name in known else None) for name, rows in values.items()}

    def _leaves(
        self, value: Any, path: str, count: int, known: Mapping[str, FieldSchema], is_collated: bool
    ) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            members: Any = value.items()
        elif isinstance(value, tuple | list) and self._holds_fields(value, path, count, known, is_collated):
            members = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
        else:
            yield path or LONE_FIELD, value
            return
        for key, member in members:
            yield from self._leaves(member, f"{path}.{key}" if path else str(key), count, known, is_collated)

    def _holds_fields(
        self, items: Sequence[Any], path: str, count: int, known: Mapping[str, FieldSchema], is_collated: bool
    ) -> bool:
        """Say whether a list or tuple holds fields, and not samples. Default collation makes both kinds."""
        if not self._is_batched:
            return not path or isinstance(items, tuple)
        if all(map(_is_scalar, items)):
            return False
        if isinstance(items, tuple):
            return True
        if known:
            return any(name.startswith(f"{path}.") for name in known) if path else LONE_FIELD not in known
        if not all(_is_batch_of(count, item) for item in items):
            return False
        if len(items) != count:
            return True
        if is_collated:
            may_nest = self._nesting is None or path.partition(".")[0] in self._nesting
            return may_nest and not all(isinstance(item, list) for item in items)
        raise ValueError(
            f"'{path or LONE_FIELD}' is a list of {count} items of length {count}, which could be fields or samples. "
            "Return fields as a tuple or a dict, and samples as one array."
        )


def _check_output(names: list[str], settings: Settings) -> None:
    """Refuse an `output` without the fields that undo padding and joining."""
    if settings.pad is not None and not any(name.endswith("_length") for name in names):
        raise ValueError("output leaves out the `<field>_length` of pad, so the padding would be exported as data")
    if isinstance(settings.ragged, dict):
        is_lost = any(name in names and f"{name}_offsets" not in names for name in settings.ragged)
    else:
        is_lost = settings.ragged is not None and not any(name.endswith("_offsets") for name in names)
    if is_lost:
        raise ValueError("output leaves out the `<field>_offsets` of ragged, so samples could not be told apart")


def _by_output(output: Any, batch: Any) -> Iterator[tuple[str, Any]]:
    """Undo the loader's `output`, so that fields keep their names."""
    if isinstance(output, str):
        yield output, batch
        return
    for key in output if isinstance(output, dict) else range(len(output)):
        yield from _by_output(output[key], batch[key])


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def _is_batch_of(count: int, value: Any) -> bool:
    if _is_scalar(value):
        return False
    if isinstance(value, Mapping):
        return all(_is_batch_of(count, member) for member in value.values())
    is_nest = isinstance(value, list | tuple) and bool(value) and all(_is_batch_of(count, item) for item in value)
    return is_nest or len(value) == count


def _rows(name: str, value: Any) -> np.ndarray | list[Any]:
    if _is_scalar(value) or not (is_tensor(value) or isinstance(value, Sequence) or hasattr(value, "__array__")):
        raise TypeError(
            f"'{name}' is a single {type(value).__name__}, but a field is an array or a list with a row for each sample"
        )
    if isinstance(value, Sequence):
        return list(value)
    array = _as_array(value)
    return array if is_array_type(array.dtype) else list(array.tolist())


def _as_array(value: Any) -> np.ndarray:
    return tensor_values(value.detach()) if is_tensor(value) else np.asarray(value)


def _common_count(values: Mapping[str, np.ndarray | list[Any]], given: int, *, may_be_joined: bool) -> int:
    """Count the samples that all fields hold, which `batch_fn` may have changed.

    A field with one plain value for each sample tells such a change from a wrong first axis.
    """
    counts = {len(rows) for rows in values.values()}
    if counts in ({given}, {0}):
        return counts.pop()
    if len(counts) == 1 and len(values) > 1 and any(_is_scalar(rows[0]) for rows in values.values()):
        return counts.pop()
    found = ", ".join(f"'{name}' has {len(rows)} rows" for name, rows in values.items()) or "there is no field"
    raise ValueError(
        f"the batch has {given} samples, but {found}. The first axis of every field must be the batch's. "
        "To drop or add samples, do so in every field, and include one with a single label or name for each."
        + (" A field that ragged has joined needs its `<field>_offsets` beside it." if may_be_joined else "")
    )


def _unjoined(values: dict[str, Any], count: int) -> dict[str, Any]:
    """Split each field that has a `<field>_offsets` beside it into its samples, and drop the offsets."""
    split = dict(values)
    for name, joined in values.items():
        offsets = values.get(added := f"{name}_offsets")
        if not (isinstance(joined, np.ndarray) and isinstance(offsets, np.ndarray)) or f"{added}_offsets" in values:
            continue
        are_bounds = offsets.ndim == 1 and offsets.dtype.kind in "iu" and offsets[:1].tolist() == [0]
        if are_bounds and offsets[-1] == len(joined) and (offsets[:-1] <= offsets[1:]).all():
            split[name] = [joined[start:stop] for start, stop in pairwise(split.pop(added).tolist())]
        elif len(offsets) != count:  # with a row for each sample, it is a field like any other
            raise ValueError(
                f"'{added}' must be integers that rise from 0 to the {len(joined)} rows of '{name}'. "
                "A batch_fn that changes a field's length must change these to match."
            )
    return split


def _unpadded(name: str, padded: np.ndarray, lengths: np.ndarray, multiple: int) -> np.ndarray | list[Any]:
    room = padded.shape[1:]
    shapes = lengths.reshape(len(lengths), -1)
    if lengths.dtype.kind not in "iu" or shapes.shape[1] not in (1, len(room)):
        raise ValueError(
            f"'{name}_length' is {lengths.dtype} {lengths.shape}, but to unpad '{name}' {padded.shape} it must hold "
            "integers: for each sample its length, or its whole shape. Rename it if it is something else."
        )
    longest = shapes.max(axis=0).tolist()
    if shapes.min() < 0 or any(length > size for length, size in zip(longest, room, strict=False)):
        raise ValueError(
            f"'{name}_length' runs from {shapes.min()} to {shapes.max()}, which does not fit samples of shape {room}. "
            "A batch_fn that changes a field's length must change these to match, and for any axis but the first "
            "give each sample's whole shape."
        )
    rounded = longest[0] + -longest[0] % multiple
    if len(longest) == 1 and room[0] not in (longest[0], rounded) and longest[0] in room[1:] and padded.size:
        raise ValueError(
            f"'{name}_length' would cut the first axis of samples of shape {room}, but its largest, {longest[0]}, "
            "is the length of another. Give each sample's whole shape instead."
        )
    if (shapes == room[: len(longest)]).all():
        return padded
    return [row[tuple(map(slice, shape))] for row, shape in zip(padded, shapes.tolist(), strict=True)]


def _column(name: str, rows: np.ndarray | list[Any], earlier_type: str | None) -> ExportColumn:
    if isinstance(rows, np.ndarray):
        data = np.ascontiguousarray(rows, native(rows.dtype))
        shapes = np.tile(np.array(rows.shape[1:], np.int64), (len(rows), 1))
        return ExportColumn(dtype_to_text(data.dtype), shapes, data)
    if earlier_type == "json":  # even if this batch happens to hold only strings or numbers
        return _encoded(name, "json", rows)
    for type, kind in (("text", str), ("bytes", bytes | bytearray)):
        if all(isinstance(row, kind) for row in rows):
            return _encoded(name, type, rows)
    if all(is_tensor(row) or isinstance(row, np.ndarray | np.generic) for row in rows):
        return _joined(name, list(map(_as_array, rows)))
    if (dtype := _python_dtype(rows, earlier_type)) is None:
        return _encoded(name, "json", rows)
    try:
        return _joined(name, [np.array(row, dtype) for row in rows])
    except OverflowError:
        raise ValueError(f"'{name}' holds an integer that does not fit int64. Return an array, or strings.") from None


def _python_dtype(rows: list[Any], earlier_type: str | None) -> np.dtype | None:
    """Find the type that holds these numbers, or lists of numbers, and those of earlier batches."""
    items = [item for row in rows for item in (row if isinstance(row, list) else [row])]
    kinds = set(map(type, items)) | {kind for kind in _PYTHON_NUMBERS if np.dtype(kind).str == earlier_type}
    return np.result_type(*kinds) if kinds and kinds <= _PYTHON_NUMBERS else None


def _joined(name: str, arrays: list[np.ndarray]) -> ExportColumn:
    if len(forms := {(native(array.dtype), array.ndim) for array in arrays}) > 1 or not is_array_type(arrays[0].dtype):
        found = " and ".join(sorted(f"{dtype} with {axes} axes" for dtype, axes in forms))
        raise ValueError(f"the arrays of '{name}' must be alike and hold numbers, but are {found}")
    data = np.concatenate([array.ravel() for array in arrays], dtype=native(arrays[0].dtype))
    return ExportColumn(dtype_to_text(data.dtype), np.array([array.shape for array in arrays], np.int64), data)


def _encoded(name: str, type: str, rows: list[Any]) -> ExportColumn:
    try:
        encoded = list(map(_ENCODERS[type], rows))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"'{name}' cannot be stored ({error}). A field holds arrays, numbers, strings, bytes or plain JSON values; "
            "turn a list of dicts of arrays into a dict of lists, and a None among numbers into a number."
        ) from None
    shapes = np.array([[len(data)] for data in encoded], np.int64)
    return ExportColumn(type, shapes, np.frombuffer(b"".join(encoded), "u1"))
