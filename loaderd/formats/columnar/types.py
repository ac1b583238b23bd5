"""Tell what an Arrow type's values become: arrays of which dtype and shape, text, bytes, or other objects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from loaderd.formats.records import ANY_LENGTH

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType


class Numbers(NamedTuple):
    """A type whose values are numbers, bools or times, or lists of them to any depth."""

    dtype: np.dtype
    shape: tuple[int, ...]  # with ANY_LENGTH where the type leaves it open


def storage_type(type: pa.DataType) -> pa.DataType:
    return type.storage_type if isinstance(type, pa.BaseExtensionType) else type


def value_type(type: pa.DataType) -> pa.DataType:
    """Look through extensions, dictionaries and run-end encoding."""
    type = storage_type(type)
    return value_type(type.value_type) if isinstance(type, pa.DictionaryType | pa.RunEndEncodedType) else type


def child_types(type: pa.DataType) -> list[pa.DataType]:
    type = storage_type(type)
    return [type.field(number).type for number in range(type.num_fields)]


def member_names(type: pa.DataType) -> list[str]:
    """List a struct's members. Any other type has none."""
    return [field.name for field in type] if pa.types.is_struct(type := storage_type(type)) else []


def member_type(type: pa.DataType, path: Sequence[int]) -> pa.DataType:
    """Follow the numbers of members down from a struct."""
    for number in path:
        type = storage_type(type).field(number).type
    return type


def is_list(type: pa.DataType) -> bool:
    return isinstance(type, _LISTS) and not pa.types.is_map(type)


def is_text(type: pa.DataType) -> bool:
    return type in _TEXT


def is_binary(type: pa.DataType) -> bool:
    return type in _BINARY or bool(pa.types.is_fixed_size_binary(type))


def has_large_offsets(type: pa.DataType) -> bool:
    """Whether the offsets of its lists, strings or binary values have 64 bits."""
    return bool(pa.types.is_large_list(type)) or type in (pa.large_string(), pa.large_binary())


def is_view(type: pa.DataType) -> bool:
    return type in (pa.string_view(), pa.binary_view())


def is_permuted(type: pa.DataType) -> bool:
    """Whether this is a tensor whose axes are stored in another order."""
    return isinstance(type, pa.FixedShapeTensorType) and (order := type.permutation or []) != sorted(order)


def numbers_of(type: pa.DataType) -> Numbers | None:
    """Return the dtype and shape of a type's values, or None if they are no arrays."""
    if isinstance(type, pa.Bool8Type):
        return Numbers(np.dtype(bool), ())
    if not is_list(values := value_type(type)):
        return None if (dtype := dtype_of(values)) is None else Numbers(dtype, ())
    if (item := numbers_of(values.value_type)) is None:
        return None
    if isinstance(type, pa.FixedShapeTensorType):
        axes = [type.shape[axis] for axis in type.permutation or range(len(type.shape))]
    else:
        axes = [values.list_size if pa.types.is_fixed_size_list(values) else ANY_LENGTH]
    return Numbers(item.dtype, (*axes, *item.shape))


def dtype_of(type: pa.DataType) -> np.dtype | None:
    """Return the dtype of a number, a bool or a time. Timestamps are in UTC, and times of day count from midnight."""
    if pa.types.is_boolean(type):
        return np.dtype(bool)
    if pa.types.is_integer(type) or pa.types.is_floating(type):
        kind = "f" if pa.types.is_floating(type) else "i" if pa.types.is_signed_integer(type) else "u"
        return np.dtype(f"<{kind}{type.byte_width}")
    if pa.types.is_date(type):
        return np.dtype("<M8[D]" if pa.types.is_date32(type) else "<M8[ms]")
    if pa.types.is_timestamp(type):
        return np.dtype(f"<M8[{type.unit}]")
    return np.dtype(f"<m8[{type.unit}]") if pa.types.is_duration(type) or pa.types.is_time(type) else None
