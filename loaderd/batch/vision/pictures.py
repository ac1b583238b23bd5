"""Turn an image field's arrays into Pillow images and tensors, and back."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaderd.batch.stacking import is_tensor
from loaderd.protocol.declaration import IMAGE_CHANNELS, ChannelsFirst, Declaration, FileField, Pick, Rows, parts_of

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # for values whose field names none, or has picked channels


@dataclass(frozen=True)
class Picture:
    """What a declaration says of an image field's arrays: Pillow's mode or None, and where the channels are."""

    mode: str | None
    channels_first: bool

    def array(self, value: np.ndarray) -> np.ndarray:
        """Return the value as `(height, width, channels)`."""
        return np.ascontiguousarray(value.transpose(1, 2, 0) if self.channels_first else value)

    def tensor(self, value: np.ndarray) -> Any:
        """Return the value as a tensor of `(channels, height, width)`."""
        planes = value if self.channels_first else value.transpose(2, 0, 1)
        return sys.modules["torch"].from_numpy(np.ascontiguousarray(planes))

    def pillow(self, value: np.ndarray) -> Any:
        """Return the value as a Pillow image, or None if it is not made of bytes."""
        from PIL import Image

        if value.dtype != np.uint8:
            return None
        height, width, channels = (array := self.array(value)).shape
        mode = self.mode if self.mode and IMAGE_CHANNELS[self.mode] == channels else _MODES.get(channels)
        return mode and Image.frombytes(mode, (width, height), array.data)

    def restored(self, result: Any, *, keeps_tensors: bool) -> Any:
        """Turn a pipeline's result into an array with the field's order of axes, or else into a plain tensor."""
        from PIL import Image

        if type(result) is tuple:  # of crops
            return tuple(self.restored(each, keeps_tensors=keeps_tensors) for each in result)
        if isinstance(result, Image.Image):
            array = np.atleast_3d(np.array(result))
            return array.transpose(2, 0, 1) if self.channels_first else array
        if not is_tensor(result):
            return result
        tensor = result.as_subclass(sys.modules["torch"].Tensor)
        return tensor if keeps_tensors else (tensor if self.channels_first else tensor.movedim(-3, -1)).numpy()


def is_picture(value: Any) -> bool:
    """Say whether an image field's value is a picture, and not what stands for a missing one."""
    return isinstance(value, np.ndarray) and value.ndim == 3


def pictures_of(declaration: Declaration) -> Mapping[str, Picture]:
    """Find the image fields whose axes are known, and are the same in all of a declaration's parts."""
    parts = parts_of(declaration)
    found = {name: {_picture(part.fields[name]) for part in parts} for name in parts[0].fields}
    return {name: picture for name, kinds in found.items() if len(kinds) == 1 and (picture := kinds.pop())}


def _picture(spec: Any) -> Picture | None:
    if not isinstance(spec, FileField) or spec.format != "image" or not all(map(_keeps_axes, spec.operations)):
        return None
    return Picture(spec.options["mode"], any(isinstance(step, ChannelsFirst) for step in spec.operations))


def _keeps_axes(operation: Any) -> bool:
    if isinstance(operation, Pick):
        index = operation.index if isinstance(operation.index, tuple | list) else (operation.index,)
        return all(isinstance(each, slice) or each is Ellipsis for each in index)
    return not isinstance(operation, Rows)
