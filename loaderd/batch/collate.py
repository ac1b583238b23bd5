"""Turn samples into a batch: declared fields by loaderd's rules, and whatever user code returns by DataLoader's."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from loaderd.arrays.ragged import Ragged
from loaderd.batch import stacking, uneven
from loaderd.batch.length_rules import STACK, LengthRules, Rule
from loaderd.batch.structures import is_sequence, like_mapping, like_sequence
from loaderd.errors import DataError
from loaderd.protocol.dtypes import is_array_type
from loaderd.protocol.parcel import ByteStrings
from loaderd.read.sinks import Sink, Stacked

Collate = Callable[[Sequence[Any], Rule, str], Any]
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
        rules: Which fields are padded or joined.
        describe: `describe(row, field)` names a sample's field for an error message.
        optional: The fields that may be None. They are lists, unless a transform has replaced every None.
        images: The fields that hold pictures, whose unequal sizes have further remedies.
        keeps_text_lists: Leave each sample's list of strings whole, where `default_collate` would transpose it.
    """

    def __init__(
        self,
        sink: Sink,
        rules: LengthRules,
        describe: Callable[[int, str], str],
        optional: Collection[str],
        images: Collection[str],
        *,
        keeps_text_lists: bool,
    ) -> None:
        self._sink, self._rules, self._describe, self._images = sink, rules, describe, images
        self._optional, self._keeps_text_lists = optional, keeps_text_lists

    def fields(self, columns: Mapping[str, Stacked | Sequence[Any]], transformed: Collection[str] = ()) -> Any:
        """Collate a declared dataset's fields. Lists stay lists, and no dtype is promoted.

        Those that user code has `transformed` are collated as by `samples`.
        """
        return self._collate_columns(columns, None, "", self._collate_stored, transformed)

    def samples(self, samples: Sequence[Any]) -> Any:
        """Collate what user code returned, as torch's `default_collate` would, but padded or joined if asked for."""
        self._rules.check_sample(samples[0])
        return self._collate_default(list(samples), None, "")

    def single(self, value: Any) -> Any:
        """Copy the arrays of an unbatched sample, or of a list's item, into the sink, and keep its structure."""
        if isinstance(value, _NUMPY):
            return stacking.place(np.asarray(value), self._sink).handle if is_array_type(value.dtype) else value
        if isinstance(value, Mapping):
            return like_mapping(value, {key: self.single(item) for key, item in value.items()})
        if is_sequence(value):
            return like_sequence(value, [self.single(item) for item in value])
        return value

    def _collate_columns(
        self,
        columns: Mapping[Any, Any],
        outer: Rule | None,
        field: str,
        usual: Collate,
        transformed: Collection[str] = (),
    ) -> dict[Any, Any]:
        """Join or pad a dict's columns, or collate them in the `usual` way. A nested dict has its field's rule."""
        batch: dict[Any, Any] = {}
        for name, column in columns.items():
            collate = self._collate_default if name in transformed else usual
            rule, own = outer or self._rules.of(name), field or str(name)
            if isinstance(column, ByteStrings):
                batch[name] = column
            elif name in self._optional and not field and (collate == self._collate_stored or _has_none(column)):
                batch[name] = self.single(list(column))
            elif rule.joins and (arrays := uneven.to_join(column, partial(self._describe_field, own))):
                joined, offsets = uneven.join(arrays, self._sink)
                batch[name], batch[_added("ragged", f"{name}_offsets", columns)] = joined.handle, offsets.handle
            elif rule.fill is not None and (arrays := uneven.to_pad(column, partial(self._describe_field, own))):
                shapes = uneven.shapes_of(arrays)
                batch[name] = uneven.pad(arrays, rule.padded_shape(shapes), rule.fill, self._sink).handle
                if rule.has_length:
                    batch[_added("pad", f"{name}_length", columns)] = uneven.place_lengths(shapes, self._sink).handle
            else:
                batch[name] = column.handle if isinstance(column, Stacked) else self._stack(collate, column, rule, own)
        if outer is None:
            self._rules.check_joined(batch)
        return batch

    def _stack(self, collate: Collate, column: Sequence[Any], rule: Rule, field: str) -> Any:
        try:
            return collate(column, rule, field)
        except DataError as error:
            if error.remedy != stacking.SHAPE_REMEDY:
                raise
            remedy = self._rules.shape_remedy(field, error.remedy) + f". {_FOR_PICTURES}" * (field in self._images)
            raise DataError(error.path, error.cause, remedy) from None

    def _collate_stored(self, values: Sequence[Any], rule: Rule, field: str) -> Any:
        describe = partial(self._describe_field, field)
        if isinstance(values, Ragged) and not np.ptp(values.lengths):
            return uneven.pad(values, values[0].shape, None, self._sink).handle
        if all(isinstance(value, _NUMPY) for value in values):
            stacking.check_dtypes([value.dtype for value in values], describe)
            return stacking.stack_arrays(values, self._sink, describe).handle
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            _check_members(members := _columns(values), describe)
            return self._collate_columns(members, rule, field, self._collate_stored)
        if any(isinstance(value, _NUMPY) for value in values):
            kinds = ["numbers" if isinstance(value, _NUMPY) else f"a {type(value).__name__}" for value in values]
            odd, usual = stacking.odd_one_out(kinds)
            cause = f"it holds {kinds[odd]}, but {describe(usual)} holds {kinds[usual]}"
            raise DataError(describe(odd), cause, "Correct the sample, or give the field a dtype=")
        return self.single(list(values))

    def _collate_default(self, values: Sequence[Any], rule: Rule | None, field: str) -> Any:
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
        if kind is not dict and is_sequence(first) and not (self._keeps_text_lists and _is_text_list(first)):
            return like_sequence(first, self._transposed(values, field, describe))
        if isinstance(first, Mapping):
            try:
                columns = _columns(values)
            except (KeyError, TypeError):
                alike = [isinstance(value, Mapping) and value.keys() >= first.keys() for value in values]
                stacking.check_alike(alike, "keys", describe)
                raise
            return like_mapping(first, self._collate_columns(columns, rule, field, self._collate_default))
        return [value.tolist() for value in values] if isinstance(first, np.ndarray) else values

    def _transposed(self, sequences: Sequence[Any], field: str, describe: stacking.Describe) -> list[Any]:
        try:
            columns = list(zip(*sequences, strict=True))
        except ValueError:
            stacking.check_alike([len(sequence) == len(sequences[0]) for sequence in sequences], "length", describe)
            raise
        return [self._collate_default(column, STACK, field) for column in columns]

    def _promoted(self, values: Sequence[Any], describe: stacking.Describe) -> Any:
        """Stack numbers of different types, promoted to a common dtype."""
        are_numbers = [isinstance(value, int | float) or uneven.as_numbers(value) is not None for value in values]
        stacking.check_alike(are_numbers, "type", describe)
        stacking.check_shapes([tuple(np.shape(value)) for value in values], describe)
        if torch := sys.modules.get("torch"):  # its rules of promotion are not NumPy's
            return stacking.place(stacking.tensor_values(torch.utils.data.default_collate(values)), self._sink).handle
        return stacking.place(np.stack(values), self._sink).handle

    def _describe_field(self, field: str, row: int) -> str:
        return self._describe(row, field)


def _added(keyword: str, name: str, columns: Mapping[Any, Any]) -> str:
    """Return the name of a field that `keyword` adds, if it is free."""
    if name in columns:
        raise ValueError(f"{keyword} adds '{name}', which the samples already have. Rename it.")
    return name


def _columns(mappings: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    return {key: [mapping[key] for mapping in mappings] for key in mappings[0]}


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list) and (not value or isinstance(value[0], str | bytes) or _is_text_list(value[0]))


def _is_registered(kind: type, torch: Any) -> bool:
    """Say whether the user has told `default_collate` how to collate this type."""
    collate = torch.utils.data._utils.collate
    return any(
        function.__module__ != collate.__name__ and known is not torch.Tensor and issubclass(kind, known)
        for known, function in collate.default_collate_fn_map.items()
    )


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
