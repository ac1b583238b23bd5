"""Check the Loader's `transform`, and turn it into one function of a sample."""

from collections.abc import Callable, Mapping
from typing import Any

from loaderd_client.dataset import Dataset

Function = Callable[[Any], Any]
Transform = Function | Mapping[Any, Function | None] | None


def checked_transform(transform: Transform, dataset: Any) -> Function | dict[Any, Function] | None:
    """Return the function, or the functions by field, or None if there are none."""
    if transform is None or callable(transform):
        return transform
    if not isinstance(transform, Mapping):
        raise TypeError(f"transform must be callable, not a {type(transform).__name__}, or be a dict of such by field")
    for name, function in transform.items():
        if isinstance(dataset, Dataset) and name not in dataset._names():
            raise ValueError(f"transform names {name!r}, but the dataset's fields are {dataset._names()}")
        if function is not None and not callable(function):
            raise TypeError(f"the transform of {name!r} must be callable, not a {type(function).__name__}")
    return {name: function for name, function in transform.items() if function is not None} or None


def functions_in(transform: Transform) -> list[Any]:
    """List the user's functions, for the checks that look into them."""
    return list(transform.values()) if isinstance(transform, Mapping) and not callable(transform) else [transform]


def sample_transform(
    transform: Function | dict[Any, Function] | None, dataset: Any
) -> tuple[Function | None, list[str]]:
    """Return the function that workers call with each sample, and the image fields whose channels come first."""
    if transform is None:
        return None, []
    from loaderd.batch.field_transforms import FieldTransforms
    from loaderd.batch.vision.pictures import pictures_of
    from loaderd.batch.vision.pipelines import for_field, for_sample

    pictures = pictures_of(dataset._declaration) if isinstance(dataset, Dataset) else {}
    channels_first = [name for name, picture in pictures.items() if picture.channels_first]
    if callable(transform):
        return for_sample(transform, pictures), channels_first
    functions = {name: for_field(function, name, pictures.get(name)) for name, function in transform.items()}
    return FieldTransforms(functions), channels_first
