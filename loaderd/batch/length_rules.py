"""Decide what `pad`, `pad_multiple` and `ragged` ask of each field."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from loaderd.protocol.requests import Settings, for_field

Shape = tuple[int, ...]


class Rule(NamedTuple):
    """How one field's samples, and the members of dicts in them, become one array. By default they are stacked."""

    joins: bool = False  # end to end, along the first axis
    fill: Any = None  # to pad with
    multiple: int | Shape | None = None  # for the axes that vary, or one for each axis
    varying: Shape | None = None  # those axes, if the index knows them
    is_named: bool = False  # the user has singled it out for padding
    has_length: bool = True  # padding adds a `<field>_length`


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
        self._options = {"pad": settings.pad, "pad_multiple": settings.pad_multiple, "ragged": settings.ragged}
        self._settings, self.masks, self._transformed = settings, masks, transformed
        self._varying_axes = {**varying_axes, **dict.fromkeys(masks, ())}

    def of(self, name: Any) -> Rule:
        """Return a field's rule. An option that names the field goes before one that is for all."""
        settings = self._settings
        if settings.pad is None and settings.ragged is None:
            return STACK
        fill, multiple, ragged = (for_field(option, name) for option in self._options.values())
        varying, is_named = self._varying_axes.get(name), isinstance(settings.pad, dict)
        if ragged and isinstance(settings.ragged, dict):
            return Rule(joins=True)
        if fill is None:
            return Rule(joins=bool(ragged) and (varying is None or 0 in varying))
        if name in self.masks and not is_named:
            return Rule(fill=False, varying=(), has_length=False)
        if varying and (self._transformed is None or name in self._transformed):
            varying = None  # it may have been cropped, or its axes moved
        return Rule(False, fill, multiple, varying, is_named or isinstance(settings.pad_multiple, dict))

    def check_sample(self, sample: Any) -> None:
        """Raise unless user code's sample has the fields that the options go by."""
        for keyword, option in self._options.items():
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
