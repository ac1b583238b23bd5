"""Say what the steps of a torchvision pipeline are, and what they take. Steps go by their names in torchvision."""

import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

PACKAGE = "torchvision.transforms"
TAKE_ARRAYS = frozenset({"ToImage", "ToTensor", "ToPILImage"})  # as (height, width, channels)
MAKE_TENSORS = frozenset({"ToImage", "ToTensor", "PILToTensor"})
IGNORE_PILLOW = frozenset({"ToDtype", "ConvertImageDtype"})
NEED_TENSORS = IGNORE_PILLOW | {"ToPILImage", "Normalize", "LinearTransformation", "RandomErasing", "GaussianNoise"}
_CONTAINERS = frozenset({"Compose", "RandomApply", "RandomChoice", "RandomOrder"})
_BASES = frozenset({"Transform", "_RandomApplyTransform"})


def steps_of(pipeline: Any) -> Iterator[Any]:
    """Yield a pipeline's steps in order, from inside its containers. Anything else is a pipeline of one step."""
    nn = sys.modules.get("torch.nn")
    if nn and type(pipeline) is nn.Sequential:
        members = pipeline
    elif (name := name_of(pipeline)) in _CONTAINERS:
        members = pipeline.transforms
    else:
        yield from () if name == "Identity" else (pipeline,)
        return
    for member in members:
        yield from steps_of(member)


def is_pipeline(function: Any) -> bool:
    """Say whether this is one of torchvision's transforms or containers, or holds one."""
    return any(map(name_of, (function, *steps_of(function))))


def is_operation(step: Any) -> bool:
    """Say whether torchvision decides what this step takes. That is not so for a container or the user's function."""
    return name_of(step) not in {"", "Identity", *_CONTAINERS}


def keeps_type(step: Any) -> bool:
    """Say whether a step gives a Pillow image for a Pillow image, and a tensor for a tensor."""
    is_preset = type(step).__module__ == f"{PACKAGE}._presets"  # what a model's weights come with
    return is_operation(step) and not is_preset and name_of(step) not in MAKE_TENSORS | NEED_TENSORS


def scales(step: Any) -> bool:
    """Say whether a step stretches values to the range of another type."""
    name = name_of(step)
    return name in {"ToTensor", "ConvertImageDtype"} or (name == "ToDtype" and step.scale)


def blends(step: Any) -> bool:
    """Say whether a step interpolates between pixels."""
    return is_operation(step) and "nearest" not in str(getattr(step, "interpolation", "nearest")).lower()


def is_version_2(step: Any) -> bool:
    return (v2 := sys.modules.get(f"{PACKAGE}.v2")) is not None and isinstance(step, v2.Transform)


def name_of(step: Any) -> str:
    """Return the name of the torchvision class that a step is or extends, or "" if it may take anything."""
    return _class_name(type(step))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _class_name(kind: type) -> str:
    known = next((base for base in kind.__mro__ if str(base.__module__).startswith(PACKAGE)), None)
    if known is None or known.__name__ == "Lambda":
        return ""
    # A subclass that is called in its own way may be made for arrays. A converter's still says what comes out.
    is_own = any(getattr(kind, method, None) is not getattr(known, method, None) for method in ("forward", "__call__"))
    is_own |= known.__name__ in _BASES and bool({np.ndarray, object} & {*getattr(kind, "_transformed_types", ())})
    return "" if is_own and known.__name__ not in MAKE_TENSORS else known.__name__
