"""The `Field` class, whose operations cut a value into rows or windows, or crop and flip an image."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

import numpy as np

from loaderd.protocol.declaration import (
    NEAREST_MODES,
    TURBO_OPTION,
    CenterCrop,
    ChannelsFirst,
    Crop,
    FieldSpec,
    FileField,
    Filter,
    ImageOperation,
    Operation,
    Pick,
    RandomFlip,
    RandomResizedCrop,
    Rows,
    Windows,
)
from loaderd_client.argument_checks import integer, one_of, real

Edge = Literal["drop", "zero", "repeat"]
Size = int | tuple[int, int]

LONGEST_SIDE = 2**14  # of a crop, which then takes at most a few GB


@dataclasses.dataclass(frozen=True)
class Field:
    """One value of each sample: where it lies, and how to cut it. Made by `ld.npy` and the other field functions.

    Its operations return new fields, and chain left to right.
    """

    spec: FieldSpec

    def __getitem__(self, index: Any) -> Field:
        """Take the same part of every value.

        Args:
            index: A NumPy index, a member of a compound type, or a key of a dict.
        """
        plain = tuple(map(_index_item, index)) if isinstance(index, tuple) else _index_item(index)
        items = plain if isinstance(plain, tuple) else (plain,)
        if sum(item is ... for item in items) > 1:
            raise IndexError("an index can have only one ellipsis")
        if self._file.masked and any(isinstance(item, np.ndarray | list | str) for item in items):
            raise ValueError("put an index of names or lists before a padded window, not after it")
        return self._then(Pick(plain))

    def rows(self, axis: int = 0, name: str | None = None) -> Field:
        """Make each row of an array, or each item of a list, a sample.

        Args:
            axis: The axis that counts the rows.
            name: Makes the row's number a placeholder of this name, on which other fields can pair.
        """
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"name must be text, not {name!r}")
        earlier = [op for op in self._file.operations if isinstance(op, Rows | Windows)]
        if name and not all(isinstance(op, Rows) and op.name for op in earlier):
            raise ValueError("rows can be named only if all earlier rows are, and not after windows")
        return self._then(Rows(integer("axis", axis), name))

    def windows(self, length: int, *, stride: int, shift: int = 0, axis: int = 0, edge: Edge = "drop") -> Field:
        """Make each window along an axis a sample.

        Args:
            length: The steps in a window.
            stride: The steps from one start to the next. Paired fields share their starts, so they need the same
                stride.
            shift: How many steps after its start the window lies.
            axis: The axis to cut along.
            edge: "drop" keeps only whole windows. "zero" and "repeat" pad instead, and add the field `<name>_mask`,
                which is True where the data is real.
        """
        return self._windows(length, integer("stride", stride, least=1), shift, axis, edge)

    def random_window(self, length: int, shift: int = 0, axis: int = 0, edge: Edge = "zero") -> Field:
        """Take one window from each sample, at a new random start in each epoch.

        The start follows from the seed, the epoch and the sample, and the sample's fields share it.

        Args:
            length: The steps in the window.
            shift: How many steps after its start the window lies.
            axis: The axis to cut along.
            edge: For arrays that are too short. "zero" and "repeat" pad, and add the field `<name>_mask`, which is True
                where the data is real. "drop" leaves those samples out.
        """
        return self._windows(length, None, shift, axis, edge)

    def random_resized_crop(
        self, size: Size, scale: tuple[float, float] = (0.08, 1.0), ratio: tuple[float, float] = (3 / 4, 4 / 3)
    ) -> Field:
        """Resize a random box of each image to `size`, like torchvision's `RandomResizedCrop`.

        The box follows from the seed, the epoch and the sample, and the sample's fields share it. The filter is
        bilinear and antialiased, or the nearest neighbour for `mode="P"` and `mode=None`.

        Args:
            size: The result's side, or its `(height, width)`.
            scale: The least and the most of the image's area that the box covers.
            ratio: The least and the most of the box's width divided by its height.
        """
        crop = RandomResizedCrop(_sides(size), _bounds("scale", scale), _bounds("ratio", ratio), self._filter)
        if crop.scale[0] > 1 or not crop.scale[1] or not crop.ratio[0]:
            raise ValueError(f"no box has a scale within {scale} and a ratio within {ratio}")
        return self._on_image("random_resized_crop", crop)

    def center_crop(self, size: Size, resize: int | None = None) -> Field:
        """Take the centre of each image, like torchvision's `CenterCrop`. Zeros surround one that is too small.

        Args:
            size: The result's side, or its `(height, width)`.
            resize: The length to which the short side is scaled first, as by torchvision's `Resize`.
        """
        short_side = None if resize is None else integer("resize", resize, least=1, most=LONGEST_SIDE)
        return self._on_image("center_crop", CenterCrop(_sides(size), short_side, self._filter))

    def random_flip(self, p: float = 0.5) -> Field:
        """Mirror some of the images left to right.

        Which ones follows from the seed, the epoch and the sample, and the sample's fields share that.

        Args:
            p: The probability that an image is mirrored.
        """
        if not 0 <= real("p", p) <= 1:
            raise ValueError(f"p must be from 0 to 1, not {p}")
        return self._on_image("random_flip", RandomFlip(float(p)))

    def channels_first(self) -> Field:
        """Give each image as `(channels, height, width)`, as PyTorch's layers take it."""
        return self._on_image("channels_first", ChannelsFirst())

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("a field is not iterable; pass it to ld.dataset as a keyword")

    @property
    def _file(self) -> FileField:
        if not isinstance(self.spec, FileField):
            raise TypeError("only fields that are read from files can be indexed or cut into rows and windows")
        return self.spec

    @property
    def _filter(self) -> Filter:
        mode = self.spec.decoding.options.get("mode") if isinstance(self.spec, FileField) else None
        if mode in NEAREST_MODES:
            return "nearest"
        may_be_reordered = any(isinstance(step, Pick) for step in self._file.decoded_operations)
        return "premultiplied" if mode in ("LA", "RGBA") and not may_be_reordered else "bilinear"

    def _on_image(self, name: str, operation: ImageOperation) -> Field:
        """Add an image operation, before any last ones whose order does not matter to it.

        A random box is as likely as its mirror image, so it goes before flips. Both orders then agree on it.
        """
        if not isinstance(spec := self.spec, FileField) or spec.decoding.format != "image":
            raise TypeError(f"{name} is for fields of ld.image. For others, give the Loader a transform=.")
        passed = (ChannelsFirst, RandomFlip) if isinstance(operation, RandomResizedCrop) else ChannelsFirst
        at = len(spec.operations)
        while at and isinstance(spec.operations[at - 1], passed):
            at -= 1
        steps, last = spec.operations[:at], spec.operations[at:]
        earlier = dataclasses.replace(spec, operations=steps).decoded_operations
        if any(isinstance(step, ChannelsFirst | Rows) for step in earlier) or (operation,) == last:
            raise ValueError(f"{name} needs (height, width, channels), which an earlier operation has changed")
        if spec.masked and isinstance(operation, Crop):
            raise ValueError(f"put {name} before a padded window, or give that window edge='drop'")
        spec = dataclasses.replace(spec, operations=(*steps, operation, *last))
        return Field(spec.with_decoding_options({TURBO_OPTION: True}))

    def _windows(self, length: int, stride: int | None, shift: int, axis: int, edge: Edge) -> Field:
        one_of("edge", edge, ("drop", "zero", "repeat"))
        length = integer("length", length, least=1)
        return self._then(Windows(length, stride, integer("shift", shift), integer("axis", axis), edge))

    def _then(self, operation: Operation) -> Field:
        return Field(dataclasses.replace(self._file, operations=(*self._file.operations, operation)))


def _sides(size: Size) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, Iterable) and not isinstance(size, str) else (size, size)
    if len(sides) != 2:
        raise TypeError(f"size must be a number or (height, width), not {size!r}")
    height, width = (integer("size", side, least=1, most=LONGEST_SIDE) for side in sides)
    return height, width


def _bounds(name: str, pair: tuple[float, float]) -> tuple[float, float]:
    if not (isinstance(pair, Collection) and len(pair) == 2):
        raise TypeError(f"{name} must be (least, most), not {pair!r}")
    least, most = (real(name, bound) for bound in pair)
    if not 0 <= least <= most:
        raise ValueError(f"{name} must be (least, most) with 0 <= least <= most, not {pair!r}")
    return least, most


def _index_item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, str):
        return item
    if isinstance(item, slice):
        if item.step == 0:
            raise ValueError("a slice's step cannot be zero")
        bounds = (None if part is None else integer("a slice", part) for part in (item.start, item.stop, item.step))
        return slice(*bounds)
    if isinstance(item, list) and item and all(isinstance(name, str) for name in item):
        return item
    if not np.ndim(item):
        return integer("an index", item)
    array = np.array(item)
    if array.size and array.dtype.kind not in "biu":
        raise TypeError(f"an index must hold integers or booleans, not {array.dtype}")
    return array if array.size else array.astype(np.int64)
