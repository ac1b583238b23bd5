"""Turn samples into a batch: declared fields by loaderd's rules, and whatever user code returns by DataLoader's."""

import copy
import sys
from collections.abc import Callable, Collection, Mapping, MutableMapping, MutableSequence, Sequence
from functools import partial
from typing import Any

import numpy as np

from loaderd.arrays.ragged import Ragged
from loaderd.batch import stacking
from loaderd.errors import DataError
from loaderd.protocol.dtypes import is_array_type
from loaderd.protocol.parcel import ByteStrings
from loaderd.read.sinks import Sink, Stacked

_NUMPY = np.ndarray | np.generic
_USUAL_TYPES = {dict, int, float, str, np.ndarray}
_FOR_PICTURES = (
    "To give pictures one size, add .random_resized_crop(224) or .center_crop(224, resize=256) to the field, "
    "or give ld.image a size="
)


class Collator:
    """Joins one batch's samples, and writes its arrays into a sink.

    Args:
        sink: Where the batch's arrays are allocated.
        pad: None, a fill value, or a dict of them by field.
        describe: `describe(row, field)` names a sample's field for an error message.
        masks: The mask fields that go with windows. Padding adds no length for them, unless `pad` names them.
        optional: The fields that may be None. They are lists, unless a transform has replaced every None.
        images: The fields that hold pictures, whose unequal sizes have further remedies.
        keeps_text_lists: Leave each sample's list of strings whole, where `default_collate` would transpose it.
    """

    def __init__(
        self,
        sink: Sink,
        pad: Any,
        describe: Callable[[int, str], str],
        masks: Collection[str],
        optional: Collection[str],
        images: Collection[str],
        *,
        keeps_text_lists: bool,
    ) -> None:
        self._sink, self._pad, self._describe, self._images = sink, pad, describe, images
        self._masks, self._optional, self._keeps_text_lists = masks, optional, keeps_text_lists

    def fields(self, columns: Mapping[str, Stacked | Sequence[Any]], transformed: Collection[str] = ()) -> Any:
        """Collate a declared dataset's fields. Lists stay lists, and no dtype is promoted.

        Those that user code has `transformed` are collated as by `samples`.
        """
        return self._collate_columns(columns, self._pad, "", self._collate_stored, transformed)

    def samples(self, samples: Sequence[Any]) -> Any:
        """Collate what user code returned, as torch's `default_collate` would, with padding if asked for."""
        if self._pad is not None and not isinstance(samples[0], Mapping):
            raise TypeError(
                f"pad needs samples that are dicts, to name their lengths; got {type(samples[0]).__name__}. "
                "Return a dict, or pad in a collate_fn."
            )
        if isinstance(self._pad, dict) and (unknown := self._pad.keys() - samples[0].keys()):
            raise ValueError(f"pad names {sorted(unknown)}, but the samples have {list(samples[0])}")
        return self._collate_default(list(samples), self._pad, "")

    def single(self, value: Any) -> Any:
        """Copy the arrays of an unbatched sample, or of a list's item, into the sink, and keep its structure."""
        if isinstance(value, _NUMPY):
            return stacking.place(np.asarray(value), self._sink).handle if is_array_type(value.dtype) else value
        if isinstance(value, Mapping):
            return like_mapping(value, {key: self.single(item) for key, item in value.items()})
        if _is_sequence(value):
            return _like_sequence(value, [self.single(item) for item in value])
        return value

    def _collate_columns(
        self,
        columns: Mapping[Any, Any],
        pad: Any,
        field: str,
        usual: Callable[[Sequence[Any], Any, str], Any],
        transformed: Collection[str] = (),
    ) -> dict[Any, Any]:
        """Pad a dict's columns, or collate them in the `usual` way. A padded one gets a `<name>_length` beside it."""
        batch = {}
        for name, column in columns.items():
            collate = self._collate_default if name in transformed else usual
            fill, own = pad.get(name) if isinstance(pad, dict) else pad, field or str(name)
            is_mask = name in self._masks and not field and not isinstance(pad, dict)
            if isinstance(column, ByteStrings):
                batch[name] = column
            elif name in self._optional and not field and (collate == self._collate_stored or _has_none(column)):
                batch[name] = self.single(list(column))
            elif fill is None or (padded := self._padded(column, False if is_mask else fill, own)) is None:
                try:
                    batch[name] = column.handle if isinstance(column, Stacked) else collate(column, fill, own)
                except DataError as error:
                    if own in self._images and error.remedy == stacking.SHAPE_REMEDY:
                        raise DataError(error.path, error.cause, f"{error.remedy}. {_FOR_PICTURES}") from None
                    raise
            elif is_mask:
                batch[name] = padded[0].handle
            elif f"{name}_length" in columns:
                raise ValueError(f"pad adds '{name}_length', which the samples already have. Rename it.")
            else:
                batch[name], batch[f"{name}_length"] = (stacked.handle for stacked in padded)
        return batch

    def _padded(self, column: Stacked | Sequence[Any], fill: Any, field: str) -> tuple[Stacked, Stacked] | None:
        """Return the padded column and its samples' lengths, or None if it holds nothing that can be padded."""
        if isinstance(column, Stacked):
            shapes = np.tile(column.shape[1:], (column.shape[0], 1))
            return (column, stacking.place_lengths(shapes, self._sink)) if column.shape[1:] else None
        if isinstance(column, Ragged):
            return stacking.stack_ragged(column, fill, self._sink), stacking.place_lengths(column.shapes, self._sink)
        arrays = [_as_numbers(value) for value in column]
        if any(array is None for array in arrays) or not any(np.ndim(array) for array in arrays):
            return None
        describe = partial(self._describe_field, field)
        if all(isinstance(value, np.ndarray) for value in column):
            _check_dtypes(arrays, describe)
        return stacking.stack_padded(arrays, fill, self._sink, describe)

    def _collate_stored(self, values: Sequence[Any], pad: Any, field: str) -> Any:
        describe = partial(self._describe_field, field)
        if isinstance(values, Ragged) and not np.ptp(values.lengths):
            return stacking.stack_ragged(values, None, self._sink).handle
        if all(isinstance(value, _NUMPY) for value in values):
            _check_dtypes(values, describe)
            return stacking.stack_arrays(values, self._sink, describe).handle
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            _check_members(members := _columns(values), describe)
            return self._collate_columns(members, pad, field, self._collate_stored)
        if any(isinstance(value, _NUMPY) for value in values):
            kinds = ["numbers" if isinstance(value, _NUMPY) else f"a {type(value).__name__}" for value in values]
            odd, usual = stacking.odd_one_out(kinds)
            cause = f"it holds {kinds[odd]}, but {describe(usual)} holds {kinds[usual]}"
            raise DataError(describe(odd), cause, "Correct the sample, or give the field a dtype=")
        return self.single(list(values))

    def _collate_default(self, values: Sequence[Any], pad: Any, field: str) -> Any:
        first, describe = values[0], partial(self._describe_field, field)
        if (kind := type(first)) is tuple or kind is list:  # by far the most usual sequences, and quick to tell
            if not (self._keeps_text_lists and _is_text_list(first)):
                return self._transposed(values, field, describe)
        elif kind not in _USUAL_TYPES and (torch := sys.modules.get("torch")):
            if kind is not torch.Tensor and _is_registered(kind, torch):
                return torch.utils.data.default_collate(values)
            if isinstance(first, torch.Tensor):
                return stacking.stack_tensors(values, self._sink, describe)
        if isinstance(first, _NUMPY) and is_array_type(first.dtype):
            if len({getattr(value, "dtype", None) for value in values}) > 1:
                return self._promoted(values, describe)
            return stacking.stack_arrays(values, self._sink, describe).handle
        if isinstance(first, int | float):
            if len(set(map(type, values))) > 1:
                return self._promoted(values, describe)
            dtype = bool if isinstance(first, bool) else np.int64 if isinstance(first, int) else np.float64
            return stacking.place(np.array(values, dtype), self._sink).handle
        if kind is not dict and _is_sequence(first) and not (self._keeps_text_lists and _is_text_list(first)):
            return _like_sequence(first, self._transposed(values, field, describe))
        if isinstance(first, Mapping):
            try:
                columns = _columns(values)
            except (KeyError, TypeError):
                alike = [isinstance(value, Mapping) and value.keys() >= first.keys() for value in values]
                stacking.check_alike(alike, "keys", describe)
                raise
            return like_mapping(first, self._collate_columns(columns, pad, field, self._collate_default))
        return [value.tolist() for value in values] if isinstance(first, np.ndarray) else values

    def _transposed(self, sequences: Sequence[Any], field: str, describe: stacking.Describe) -> list[Any]:
        try:
            columns = list(zip(*sequences, strict=True))
        except ValueError:
            stacking.check_alike([len(sequence) == len(sequences[0]) for sequence in sequences], "length", describe)
            raise
        return [self._collate_default(column, None, field) for column in columns]

    def _promoted(self, values: Sequence[Any], describe: stacking.Describe) -> Any:
        """Stack numbers of different types, promoted to a common dtype."""
        are_numbers = [isinstance(value, int | float) or _as_numbers(value) is not None for value in values]
        stacking.check_alike(are_numbers, "type", describe)
        stacking.check_shapes([tuple(np.shape(value)) for value in values], describe)
        if torch := sys.modules.get("torch"):  # its rules of promotion are not NumPy's
            return stacking.place(stacking.tensor_values(torch.utils.data.default_collate(values)), self._sink).handle
        return stacking.place(np.stack(values), self._sink).handle

    def _describe_field(self, field: str, row: int) -> str:
        return self._describe(row, field)


def select_output(batch: Any, output: Any) -> Any:
    """Pick the fields that `output=` names from a batch or a sample, in the structure that it gives."""
    if output is None:
        return batch
    if not isinstance(batch, Mapping):
        raise TypeError(f"output picks fields by name, so samples must be dicts, not {type(batch).__name__}")
    if isinstance(output, str):
        if output not in batch:
            raise ValueError(f"output names {output!r}, but there are only {list(batch)}")
        return batch[output]
    if isinstance(output, dict):
        return {key: select_output(batch, inner) for key, inner in output.items()}
    return type(output)(select_output(batch, inner) for inner in output)


def _columns(mappings: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    return {key: [mapping[key] for mapping in mappings] for key in mappings[0]}


def like_mapping(example: Mapping[Any, Any], content: dict[Any, Any]) -> Any:
    """Return `content` in the type of `example`, or as a dict if that type cannot be built."""
    try:
        if type(example) is dict:
            return content
        if isinstance(example, MutableMapping):  # a copy keeps whatever else the object carries
            clone = copy.copy(example)
            clone.update(content)
            return clone
        return type(example)(content)  # type: ignore[call-arg]
    except TypeError:
        return content


def _like_sequence(example: Any, content: list[Any]) -> Any:
    """Return `content` in the type of `example`, or as a list for a plain tuple or a type that cannot be built."""
    if isinstance(example, tuple) and hasattr(example, "_fields"):
        return type(example)(*content)
    try:
        if isinstance(example, tuple) or type(example) is list:
            return content
        if isinstance(example, MutableSequence):
            clone = copy.copy(example)
            for at, item in enumerate(content):
                clone[at] = item
            return clone
        return type(example)(content)
    except TypeError:
        return content


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list) and (not value or isinstance(value[0], str | bytes) or _is_text_list(value[0]))


def _is_registered(kind: type, torch: Any) -> bool:
    """Say whether the user has told `default_collate` how to collate this type."""
    collate = torch.utils.data._utils.collate
    return any(
        function.__module__ != collate.__name__ and known is not torch.Tensor and issubclass(kind, known)
        for known, function in collate.default_collate_fn_map.items()
    )


def _as_numbers(value: Any) -> Any:
    """Return the value as an array that can be padded, or None."""
    if stacking.is_tensor(value):
        return stacking.tensor_values(value)
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        return np.array(value)
    return value if isinstance(value, _NUMPY) and is_array_type(value.dtype) else None


def _check_dtypes(arrays: Sequence[Any], describe: stacking.Describe) -> None:
    dtypes = [array.dtype for array in arrays]
    if len(set(dtypes)) > 1:
        odd, usual = stacking.odd_one_out(dtypes)
        cause = f"its dtype is {dtypes[odd]}, but that of {describe(usual)} is {dtypes[usual]}"
        raise DataError(describe(odd), cause, "Give the field a dtype= that holds both")


def _check_members(members: Mapping[Any, list[Any]], describe: stacking.Describe) -> None:
    """Raise if a member of some dicts is null where the others have numbers."""
    for name, column in members.items():
        if _has_none(column) and any(isinstance(value, _NUMPY) for value in column):
            raise DataError(
                describe([value is None for value in column].index(True)),
                f"its member {name!r} is null, but other samples have numbers there",
                f"Make that member a field: name it with a tuple, as in (..., {name!r}), and give it a missing= value",
            )


def _has_none(column: Sequence[Any]) -> bool:
    return any(value is None for value in column)
