"""Apply functions to single fields of a sample, for `transform={"x": function}`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loaderd.batch.structures import like_mapping


class UnfitTransformError(TypeError):
    """A transform does not suit the samples. That is no one sample's fault, so `on_error="skip"` raises it too."""


@dataclass(frozen=True)
class FieldTransforms:
    """A transform that replaces some fields by their functions' results, in order. A tuple's fields are its places."""

    functions: dict[Any, Callable[[Any], Any]]

    def __call__(self, sample: Any) -> Any:
        # A copy, since a dataset may keep the sample that it gave out.
        fields = dict(enumerate(sample) if isinstance(sample, tuple | list) else _items_of(sample))
        for name, function in self.functions.items():
            if name not in fields:
                raise UnfitTransformError(f"transform names {name!r}, but the sample's fields are {list(fields)}")
            try:
                fields[name] = function(fields[name])
            except Exception as error:
                error.add_note(f"Raised by the transform of the field {name!r}.")
                raise
        if isinstance(sample, Mapping):
            return like_mapping(sample, fields)
        return getattr(sample, "_make", tuple if isinstance(sample, tuple) else list)(fields.values())


def _items_of(sample: Any) -> Any:
    if not isinstance(sample, Mapping):
        raise UnfitTransformError(
            f"transform names fields, but a sample is a {type(sample).__name__}, not a dict or a tuple. "
            "Pass the function itself."
        )
    return sample.items()
