"""Raise where one of torchvision's steps would ignore or misread an array, however deep in a transform it is called."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from loaderd.batch.field_transforms import UnfitTransformError
from loaderd.batch.stacking import is_tensor
from loaderd.batch.vision import steps


def guarded(transform: Callable[[Any], Any], channels_first: Collection[str], sample: Any) -> Any:
    """Transform a sample, and check each step's input. `channels_first` names the fields whose channels come first."""
    if steps.PACKAGE not in sys.modules:
        return transform(sample)
    check = partial(_check, {name: sample.get(name) for name in channels_first})
    # The steps are torch modules. The hook is global, so it must be gone before the caller's model runs.
    with sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(check):
        return transform(sample)


def _check(channels_first: Mapping[str, Any], step: Any, inputs: Any) -> None:
    if not steps.is_operation(step):
        return
    name, values = steps.name_of(step), list(_leaves(inputs))
    arrays = [value for value in values if isinstance(value, np.ndarray) and value.ndim > 1]
    if name in steps.TAKE_ARRAYS:
        for field, value in channels_first.items():
            if any(array is value for array in arrays):
                raise UnfitTransformError(
                    f"torchvision's {name} takes an array as (height, width, channels), but the field {field!r} has "
                    "its channels first. Use torch.from_numpy in its place, or leave out .channels_first()."
                )
    elif not any(is_tensor(value) and value.ndim > 1 for value in values):
        _check_without_tensors(step, values, arrays)


def _check_without_tensors(step: Any, values: list[Any], arrays: list[np.ndarray]) -> None:
    has_pillow = any(isinstance(value, sys.modules["PIL.Image"].Image) for value in values)
    if has_pillow and steps.name_of(step) in steps.IGNORE_PILLOW:
        raise UnfitTransformError(
            f"torchvision's {type(step).__name__} does not work on a Pillow image. Put v2.ToImage() before it."
        )
    if arrays and not has_pillow:
        raise UnfitTransformError(
            f"torchvision's {type(step).__name__} does not work on a NumPy array, and got one of shape "
            f"{arrays[0].shape}. Put v2.ToImage() before it if that is (height, width, channels), or torch.from_numpy "
            'if it is (channels, height, width). transform={"name": pipeline} converts an ld.image field for you, '
            "unless its axes are changed by more than slices and a channel's number."
        )


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | tuple | list):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(member)
    else:
        yield value
