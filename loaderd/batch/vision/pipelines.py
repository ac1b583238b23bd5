"""Wrap a torchvision pipeline, so that it gets an image field in the form that it was written for."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loaderd.batch.field_transforms import FieldTransforms, UnfitTransformError
from loaderd.batch.stacking import is_tensor
from loaderd.batch.vision import steps
from loaderd.batch.vision.pictures import Picture

Transform = Callable[[Any], Any]


def for_field(function: Transform, name: str, picture: Picture | None) -> Transform:
    """Return a field's function, wrapped if it is a pipeline and the field is an image."""
    if picture is None or not steps.is_pipeline(function):
        return function
    needs = _Needs(function)
    if picture.mode == "P":
        _refuse_changed_indices(function, name, picture, needs)
    _refuse_cast(name, picture)
    return _OnField(function, needs, picture)


def for_sample(function: Transform, pictures: Mapping[str, Picture]) -> Transform:
    """Return a sample's function, wrapped if there are images and it begins with one of torchvision's operations."""
    first = next(steps.steps_of(function), None)
    if not pictures or not steps.is_operation(first):
        return function
    if len(pictures) == 1 and not steps.is_version_2(first):
        return FieldTransforms({name: for_field(function, name, picture) for name, picture in pictures.items()})
    if not steps.is_version_2(first):
        raise UnfitTransformError(
            f"torchvision's {type(first).__name__} takes one image, but a sample has {list(pictures)}. Name the field, "
            f"as in transform={{{next(iter(pictures))!r}: ...}}, or use version 2's, which moves them together."
        )
    needs = _Needs(function)
    for name, picture in () if needs.takes_arrays else pictures.items():  # one that converts arrays itself always ran
        if picture.mode != "P":  # a mask may have any type
            _refuse_cast(name, picture)
        if picture.mode is None and len(pictures) > 1:
            raise UnfitTransformError(
                f"the field {name!r} has mode=None, so torchvision cannot tell whether it is an image or a mask. Give "
                'a mask mode="P", begin with v2.ToImage() for an image, or make tv_tensors in a function of your own.'
            )
    return _OnSample(function, needs, pictures)


def _refuse_cast(name: str, picture: Picture) -> None:
    if picture.is_cast:
        raise UnfitTransformError(
            f"the field {name!r} has a dtype= and values from 0 to 255, but torchvision takes only uint8 for that "
            "range, and floats for 0 to 1. Leave out dtype=, and convert in the pipeline, as with v2.ToImage() and "
            "v2.ToDtype(torch.float32, scale=True)."
        )


def _refuse_changed_indices(pipeline: Transform, name: str, picture: Picture, needs: "_Needs") -> None:
    """Raise if a pipeline would blend or scale a mask's class numbers. Only a Pillow image says that they are such."""
    start = f"the field {name!r} holds a palette's indices, which torchvision"
    blended = (
        f"{start} would blend as a tensor. "
        "Put PILToTensor() after the steps that move pixels, and before those that need a tensor."
    )
    if picture.is_cast:
        raise UnfitTransformError(f"{blended} Leave out the field's dtype=, and convert after that.")
    if needs.tensors and not needs.takes_arrays:
        raise UnfitTransformError(blended)
    is_converted = False
    for step in steps.steps_of(pipeline):
        if steps.scales(step):
            raise UnfitTransformError(
                f"{start}'s {type(step).__name__} would scale as if they were colours. Use PILToTensor(), and for "
                "another type v2.ToDtype without scale=True."
            )
        if is_converted and steps.blends(step):
            raise UnfitTransformError(blended)
        is_converted |= steps.name_of(step) in steps.TAKE_ARRAYS | steps.MAKE_TENSORS


class _Needs:
    """What a pipeline's steps say of its input and its result.

    Attributes:
        has_own_steps: Some are the user's functions.
        takes_arrays: Its first step converts an array.
        tensors: A step needs a tensor, and none before it could have made one.
        gives_tensors: It was written to give tensors, whose channels come first.
    """

    def __init__(self, pipeline: Transform) -> None:
        names = list(map(steps.name_of, steps.steps_of(pipeline)))
        telling = [name for name in names if not name or name in steps.MAKE_TENSORS | steps.NEED_TENSORS]
        self.has_own_steps = not all(names)
        self.takes_arrays = bool(names) and names[0] in steps.TAKE_ARRAYS
        self.tensors = bool(telling) and telling[0] in steps.NEED_TENSORS
        self.gives_tensors = not all(map(steps.keeps_type, steps.steps_of(pipeline)))

    def input(self, picture: Picture, value: np.ndarray) -> Any:
        """Convert a value. By default it becomes a Pillow image, as torchvision's own datasets give."""
        if self.takes_arrays:
            return picture.array(value)
        return (not self.tensors and picture.pillow(value)) or picture.tensor(value)


class _OnField:
    """A pipeline as the function of one image field."""

    def __init__(self, pipeline: Transform, needs: _Needs, picture: Picture) -> None:
        self._pipeline, self._needs, self._picture = pipeline, needs, picture

    def __call__(self, value: Any) -> Any:
        if not self._picture.is_present(value):
            return value
        result = self._pipeline(self._needs.input(self._picture, value))
        return self._picture.restored(result, keeps_tensors=self._needs.gives_tensors)


class _OnSample:
    """A pipeline of version 2 as the function of a whole sample. Its images and masks share their draws."""

    def __init__(self, pipeline: Transform, needs: _Needs, pictures: Mapping[str, Picture]) -> None:
        self._pipeline, self._needs, self._pictures = pipeline, needs, pictures

    def __call__(self, sample: dict[str, Any]) -> Any:
        present = {name: picture for name, picture in self._pictures.items() if picture.is_present(sample[name])}
        if not present and not (self._needs.takes_arrays or self._needs.has_own_steps):
            return sample
        if not self._needs.takes_arrays:
            self._refuse_unknown_masks(sample, present)
        shown = {name: value for name, value in sample.items() if name in present or self._shows(value)}
        result = self._pipeline(shown | {name: self._input(own, sample[name]) for name, own in present.items()})
        for name in present.keys() & result.keys() if isinstance(result, dict) else ():
            if is_tensor(result[name]) or not self._needs.takes_arrays:  # or it has asked for a Pillow image
                result[name] = present[name].restored(result[name], keeps_tensors=self._needs.gives_tensors)
        return result if self._needs.has_own_steps else sample | result

    def _shows(self, value: Any) -> bool:
        """Say whether the pipeline gets a field that is no `ld.image`. ToImage would take any array for an image."""
        is_like_an_image = isinstance(value, np.ndarray) and value.ndim > 1
        return self._needs.has_own_steps or (self._needs.takes_arrays and is_like_an_image)

    def _input(self, picture: Picture, value: np.ndarray) -> Any:
        from torchvision import tv_tensors

        if picture.mode == "P":
            return tv_tensors.Mask(np.ascontiguousarray(value) if value.ndim == 2 else picture.tensor(value))
        converted = self._needs.input(picture, value)
        # Of several plain tensors, torchvision would take only the first for an image.
        return tv_tensors.Image(converted) if is_tensor(converted) else converted

    def _refuse_unknown_masks(self, sample: dict[str, Any], present: Mapping[str, Picture]) -> None:
        """Raise if another field has an image's height and width. The image would move, and leave it behind."""
        sizes = {sample[name].shape[own.channels_first :][:2] for name, own in present.items()}
        for name, value in sample.items():
            if name not in present and isinstance(value, np.ndarray) and sizes & {value.shape[:2], value.shape[-2:]}:
                raise UnfitTransformError(
                    f"the field {name!r} is as large as the image, but is no ld.image with known axes, so torchvision "
                    "would not move it along. Make it a tv_tensors.Mask in a function of your own, or pass "
                    f"transform={{{next(iter(present))!r}: ...}} if it is to stay as it is."
                )
