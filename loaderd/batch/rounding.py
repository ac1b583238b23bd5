"""Choose the shapes to which a batch's fields are padded. `pad_multiple` rounds up only the axes that vary."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from loaderd.batch.length_rules import Rule, Shape
from loaderd.batch.uneven import Arrays
from loaderd.index.operations import MOST_CHANNELS

Warn = Callable[[str, str], None]  # with a topic and a text


class Unpadded(NamedTuple):
    """A column that is about to be padded."""

    arrays: Arrays
    shapes: np.ndarray  # a row for each sample
    rule: Rule
    field: str

    @property
    def longest(self) -> Shape:
        return tuple(self.shapes.max(axis=0).tolist())


def padded_shapes(columns: Mapping[Any, Unpadded], warn: Warn, *, are_all: bool) -> dict[Any, Shape]:
    """Return the shape that each column's samples are padded to. `are_all` says that the batch pads no others."""
    rounded = {name: column for name, column in columns.items() if column.rule.multiple}
    lengths = [column.longest[0] for column in rounded.values() if column.rule.varying != ()]
    if are_all and len(lengths) == 1:  # then pad_multiple can mean no other
        rounded = {name: own._replace(rule=own.rule._replace(is_named=True)) for name, own in rounded.items()}
    return {
        name: _rounded(rounded[name], lengths, warn) if name in rounded else column.longest
        for name, column in columns.items()
    }


def mask_shape(mask: Shape, field: Shape, padded: Shape) -> Shape:
    """Return the shape of a mask that has some of its `field`'s axes, once that field has been `padded`."""
    axes = zip(field, padded, strict=True)
    return tuple(next((after for before, after in axes if before == size), size) for size in mask)


def _rounded(column: Unpadded, lengths: list[int], warn: Warn) -> Shape:
    """Round up a column's longest shape. `lengths` are those of all columns that may be rounded."""
    shape, multiples = column.longest, column.rule.multiple
    if isinstance(multiple := multiples, int):
        axes = {*_differing_axes(column.shapes), *(column.rule.varying or ())}
        if not axes and column.rule.varying is None and any(size % multiple for size in shape):
            axes = _guessed_axes(column, lengths, warn)
        multiples = tuple(multiple if axis in axes else 1 for axis in range(len(shape)))
    assert isinstance(multiples, tuple)
    if len(multiples) != len(shape):
        raise ValueError(
            f"pad_multiple has {multiples} for '{column.field}', whose samples have shapes such as {shape}. "
            "Give one number for each axis, and 1 for an axis that is not to be rounded."
        )
    return tuple(size + -size % multiple for size, multiple in zip(shape, multiples, strict=True))


def _differing_axes(shapes: np.ndarray) -> list[int]:
    if shapes.shape[1] > 1:
        shapes = shapes[shapes.any(axis=1)]  # [] does not say along which axis it is empty
    return list(np.flatnonzero((shapes != shapes[:1]).any(axis=0)).tolist())


def _guessed_axes(column: Unpadded, lengths: list[int], warn: Warn) -> set[int]:
    """Guess for samples that are all alike, and warn unless it is clear. In doubt, they keep their size."""
    shape, field, is_meant = column.longest, column.field, column.rule.is_named
    if is_meant and len(shape) == 1:
        return {0}
    is_sequence = len(shape) == 1 or (len(shape) == 2 and shape[0] > MOST_CHANNELS)
    varies = is_sequence and (is_meant or (len(lengths) > 1 and len(set(lengths)) == 1))
    example = (*[1] * (len(shape) - 1), column.rule.multiple)[:: -1 if varies else 1]
    warn(
        f"pad_multiple {field}",
        f"all of a batch's samples have the shape {shape} in '{field}', so pad_multiple cannot tell which axes vary, "
        f"and rounds up {'the first' if varies else 'none'}. Name only the fields that vary, with a number for each "
        f"axis, as in pad_multiple={{{field!r}: {example}}}.",
    )
    return {0} if varies else set()
