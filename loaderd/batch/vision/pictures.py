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
    """What a declaration says of an image field's arrays.

    Attributes:
        mode: Pillow's mode, or None.
        channel_axis: 0 or -1, or None if an index has picked one channel and left `(height, width)`.
        is_cast: The field's `dtype` makes other numbers of a mode's bytes.
    """

    mode: str | None
    channel_axis: int | None
    is_cast: bool

    @property
    def channels_first(self) -> bool:
        return self.channel_axis == 0

    def is_present(self, value: Any) -> bool:
        """Say whether a value is a picture, and not what stands for a missing one."""
        return isinstance(value, np.ndarray) and value.ndim == (2 if self.channel_axis is None else 3)

    def array(self, value: np.ndarray) -> np.ndarray:
        """Return the value as `(height, width, channels)`."""
        return np.ascontiguousarray(value.transpose(1, 2, 0) if self.channels_first else np.atleast_3d(value))

    def tensor(self, value: np.ndarray) -> Any:
        """Return the value as a tensor of `(channels, height, width)`."""
        planes = value if self.channels_first else np.atleast_3d(value).transpose(2, 0, 1)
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
            return self._with_own_axes(np.atleast_3d(np.array(result)))
        if not is_tensor(result):
            return result
        tensor = result.as_subclass(sys.modules["torch"].Tensor)
        if keeps_tensors:
            return tensor
        return tensor.numpy() if tensor.ndim == 2 else self._with_own_axes(tensor.movedim(-3, -1).numpy())

    def _with_own_axes(self, array: np.ndarray) -> np.ndarray:
        if self.channel_axis is None and array.shape[-1] == 1:
            return array[..., 0]
        return array.transpose(2, 0, 1) if self.channels_first else array


def pictures_of(declaration: Declaration) -> Mapping[str, Picture]:
    """Find the image fields whose axes are known, and are the same in all of a declaration's parts."""
    parts = parts_of(declaration)
    found = {name: {_picture(part.fields[name]) for part in parts} for name in parts[0].fields}
    return {name: picture for name, kinds in found.items() if len(kinds) == 1 and (picture := kinds.pop())}


def _picture(spec: Any) -> Picture | None:
    if not isinstance(spec, FileField) or spec.decoding.format != "image":
        return None
    axis: int | None = -1
    for operation in spec.decoded_operations:
        if isinstance(operation, ChannelsFirst):
            axis = 0
        elif isinstance(operation, Pick) and _picks_a_channel(operation, axis):
            axis = None
        elif isinstance(operation, Rows) or (isinstance(operation, Pick) and not _keeps_axes(_items(operation))):
            return None
    mode = spec.decoding.options["mode"]
    return Picture(mode, axis, mode is not None and spec.dtype not in (None, np.dtype(np.uint8).str))


def _picks_a_channel(pick: Pick, axis: int | None) -> bool:
    if axis is None or not (items := _items(pick)):
        return False
    is_on_channels = axis == 0 or len(items) == 3 or any(item is Ellipsis for item in items)
    return is_on_channels and isinstance(items.pop(axis), int) and _keeps_axes(items)


def _keeps_axes(items: list[Any]) -> bool:
    return all(isinstance(item, slice) or item is Ellipsis for item in items)


def _items(pick: Pick) -> list[Any]:
    return list(pick.index) if isinstance(pick.index, tuple | list) else [pick.index]
