"""Decide what `pad`, `pad_multiple` and `ragged` ask of each field."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from loaderd.protocol.requests import Settings, for_field

Shape = tuple[int, ...]


class Rule(NamedTuple):
    """How one field's samples, and the members of dicts in them, become one array. By default they are stacked."""

    joins: bool = False  # end to end, along the first axis
    fill: Any = None  # to pad with
    has_length: bool = True  # padding adds a `<field>_length`
    multiple: int = 1  # to round up to
    varying: Shape | None = None  # the axes along which the dataset's samples differ, if the index knows them

    def padded_shape(self, shapes: np.ndarray) -> Shape:
        """Return the shape that samples of these `shapes`, one to a row, are padded to."""
        longest = shapes.max(axis=0)
        if self.multiple > 1:
            axes = self._rounded_axes(shapes)
            longest[axes] += -longest[axes] % self.multiple
        return tuple(longest.tolist())

    def _rounded_axes(self, shapes: np.ndarray) -> list[int]:
        if shapes.shape[1] == 1:
            return [0]
        if self.varying is not None:
            return [axis for axis in self.varying if axis < shapes.shape[1]]
        shapes = shapes[shapes.any(axis=1)]  # [] does not say along which axis it is empty
        return list(np.flatnonzero((shapes != shapes[:1]).any(axis=0)))


STACK = Rule()


class LengthRules:
    """Gives each field its `Rule`. That never depends on a batch, so all batches have the same structure.

    Args:
        settings: The loader's settings.
        varying_axes: The axes along which a field's stored samples differ, for the fields that the index knows.
        masks: The fields that go with windows. Padding adds no length for them, unless `pad` names them.
        transformed: The fields that user code may have changed, or None for all.
    """

    def __init__(
        self,
        settings: Settings,
        varying_axes: Mapping[str, Shape],
        masks: Collection[str],
        transformed: Collection[Any] | None,
    ) -> None:
        self._settings, self._varying_axes, self._masks, self._transformed = settings, varying_axes, masks, transformed

    def of(self, name: Any) -> Rule:
        """Return a field's rule. An option that names the field goes before one that is for all."""
        pad, ragged = self._settings.pad, self._settings.ragged
        if isinstance(ragged, dict) and name in ragged:
            return Rule(joins=True)
        if (fill := for_field(pad, name)) is None:
            if not isinstance(ragged, str) or name in self._masks:
                return STACK
            return Rule(joins=0 in self._varying_axes.get(name, (0,)))
        if name in self._masks:
            return Rule(fill=fill) if isinstance(pad, dict) else Rule(fill=False, has_length=False)
        is_as_stored = self._transformed is not None and name not in self._transformed
        varying = self._varying_axes.get(name) if is_as_stored else None
        # Such as a one-hot label, which `pad` covers only because other fields need it.
        is_bystander = varying == () and not isinstance(pad, dict) and any(self._varying_axes.values())
        if is_bystander or f"{name}_mask" in self._masks:  # windows stay as long as their mask
            return Rule(fill=fill)
        return Rule(fill=fill, multiple=self._settings.pad_multiple or 1, varying=varying)

    def check_sample(self, sample: Any) -> None:
        """Raise unless user code's sample has the fields that the options go by."""
        for keyword, option in ("pad", self._settings.pad), ("ragged", self._settings.ragged):
            if option is not None and not isinstance(sample, Mapping):
                added, verb = ("offsets", "join them") if keyword == "ragged" else ("lengths", "pad")
                raise TypeError(
                    f"{keyword} needs samples that are dicts, to name their {added}; got {type(sample).__name__}. "
                    f"Return a dict, or {verb} in a collate_fn."
                )
            if isinstance(option, dict) and (unknown := option.keys() - sample.keys()):
                raise ValueError(f"{keyword} names {sorted(unknown)}, but the samples have {list(sample)}")

    def check_joined(self, batch: Mapping[Any, Any]) -> None:
        """Raise if a field that `ragged` names has not been joined."""
        for name in self._settings.ragged if isinstance(self._settings.ragged, dict) else ():
            if name in batch and f"{name}_offsets" not in batch and not isinstance(batch[name], Mapping):
                raise ValueError(
                    f"ragged names {name!r}, which has no axis to be joined along: its samples are single numbers or "
                    "text, or may be None. For arrays that may be absent, give missing= an empty one."
                )

    def shape_remedy(self, name: str, usual: str) -> str:
        """Say what to do about samples of a stacked field that differ in shape."""
        if self._settings.ragged is None:
            return usual
        if (varying := self._varying_axes.get(name)) and 0 not in varying:
            return (
                f"Only a first axis can be joined. Pad the field, as in pad={{{name!r}: 0}}, or have a transform move "
                f"axis {varying[0]} to the front and pass ragged={{{name!r}: 'concat'}}"
            )
        return (
            f"Correct the sample. To join the field along its first axis, name it as in ragged={{{name!r}: 'concat'}}; "
            f"to pad it, as in pad={{{name!r}: 0}}"
        )
