"""The field functions (`ld.npy`, `ld.h5`, ...), which say where one value of each sample lies. None touches a file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import wraps
from typing import Any, Literal, ParamSpec

import numpy as np
from numpy.typing import DTypeLike

from loaderd.protocol.declaration import (
    IMAGE_CHANNELS,
    NEAREST_MODES,
    TURBO_OPTION,
    CenterCrop,
    ChannelsFirst,
    ColumnField,
    Crop,
    FieldSpec,
    FileField,
    Filter,
    ImageOperation,
    Key,
    Null,
    Operation,
    PathField,
    Pick,
    RandomFlip,
    RandomResizedCrop,
    Rows,
    Windows,
)
from loaderd.protocol.dtypes import TENSOR_ONLY, dtype_to_text, is_number, native
from loaderd_client.argument_checks import integer, one_of, real

PathLike = str | os.PathLike[str]
Edge = Literal["drop", "zero", "repeat"]
NestedKey = str | bytes | int | tuple[str | bytes | int, ...] | None
Size = int | tuple[int, int]
_Arguments = ParamSpec("_Arguments")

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
        mode = self.spec.options.get("mode") if isinstance(self.spec, FileField) else None
        if mode in NEAREST_MODES:
            return "nearest"
        may_be_reordered = any(isinstance(step, Pick) for step in self._file.operations)
        return "premultiplied" if mode in ("LA", "RGBA") and not may_be_reordered else "bilinear"

    def _on_image(self, name: str, operation: ImageOperation) -> Field:
        """Add an image operation, before any last ones whose order does not matter to it.

        A random box is as likely as its mirror image, so it goes before flips. Both orders then agree on it.
        """
        if not isinstance(spec := self.spec, FileField) or spec.format != "image":
            raise TypeError(f"{name} is for fields of ld.image. For others, give the Loader a transform=.")
        passed = (ChannelsFirst, RandomFlip) if isinstance(operation, RandomResizedCrop) else ChannelsFirst
        at = len(spec.operations)
        while at and isinstance(spec.operations[at - 1], passed):
            at -= 1
        steps, last = spec.operations[:at], spec.operations[at:]
        if any(isinstance(step, ChannelsFirst | Rows) for step in steps) or (operation,) == last:
            raise ValueError(f"{name} needs (height, width, channels), which an earlier operation has changed")
        if spec.masked and isinstance(operation, Crop):
            raise ValueError(f"put {name} before a padded window, or give that window edge='drop'")
        options = {**spec.options, TURBO_OPTION: True}
        return Field(dataclasses.replace(spec, options=options, operations=(*steps, operation, *last)))

    def _windows(self, length: int, stride: int | None, shift: int, axis: int, edge: Edge) -> Field:
        one_of("edge", edge, ("drop", "zero", "repeat"))
        length = integer("length", length, least=1)
        return self._then(Windows(length, stride, integer("shift", shift), integer("axis", axis), edge))

    def _then(self, operation: Operation) -> Field:
        return Field(dataclasses.replace(self._file, operations=(*self._file.operations, operation)))


def _none_is_a_value(declare: Callable[_Arguments, Field]) -> Callable[_Arguments, Field]:
    """Make a field function tell `missing=None` from no `missing=` at all, and keep its released signature."""

    @wraps(declare)
    def wrapper(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Field:
        if "missing" in keywords and keywords["missing"] is None:
            keywords["missing"] = Null()
        return declare(*arguments, **keywords)

    return wrapper


@_none_is_a_value
def npy(path: PathLike, *, trust: bool = False, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """Declare a field that is the array in a .npy file, as `np.load` returns it.

    Args:
        path: A path or a pattern such as `"x_{id}.npy"`, relative to the dataset's root.
        trust: Load any object in an array of objects, which runs code that the file names. A shared daemon refuses it.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    return _file_field("npy", path, (), dtype, missing, trust=bool(trust))


@_none_is_a_value
def npz(path: PathLike, key: str, *, trust: bool = False, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """Declare a field that is one array of a .npz archive.

    Args:
        path: A path or a pattern such as `"x_{id}.npy"`, relative to the dataset's root.
        key: The array's name, or a pattern.
        trust: Load any object in an array of objects, which runs code that the file names. A shared daemon refuses it.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    return _file_field("npz", path, (_text("key", key),), dtype, missing, trust=bool(trust))


@_none_is_a_value
def h5(
    path: PathLike, key: str, *, unpack: bool | None = None, dtype: DTypeLike | None = None, missing: Any = None
) -> Field:
    """Declare a field that is a dataset or an attribute in an HDF5 file, as h5py returns it.

    Args:
        path: A path or a pattern such as `"x_{id}.npy"`, relative to the dataset's root.
        key: The dataset's path in the file, or a pattern. `"group/data@name"` is an attribute, and `@@` a literal @.
        unpack: True applies netCDF's `scale_factor`, `add_offset` and `_FillValue` (as NaN), as xarray does. False
            gives the stored numbers. Left out, a packed dataset gives them with a warning.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    *groups, last = _text("key", key).replace("@@", "\0").split("/")
    name, at, attribute = last.partition("@")
    names = tuple(name.replace("\0", "@") for name in (*groups, name) if name not in ("", "."))
    if "{" in attribute:
        raise ValueError(f"the name of an attribute cannot hold a placeholder: {key!r}")
    options: dict[str, Any] = {"attribute": attribute.replace("\0", "@") if at else None}
    if one_of("unpack", unpack, (None, False, True)) is not None:
        options["unpack"] = bool(unpack)
    return _file_field("h5", path, names, dtype, missing, **options)


@_none_is_a_value
def pickle(
    path: PathLike, key: NestedKey = None, trust: bool = False, *, dtype: DTypeLike | None = None, missing: Any = None
) -> Field:
    """Declare a field that is a value in a pickle or joblib file.

    Without `trust`, only arrays, tensors and plain containers load.

    Args:
        path: A path or a pattern such as `"x_{id}.npy"`, relative to the dataset's root.
        key: A dict key, an index, or a tuple of them for a nested value. None is the whole content.
        trust: Load any object, which runs code that the file names. A shared daemon refuses it.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    return _file_field("pickle", path, _nested(key), dtype, missing, trust=bool(trust))


@_none_is_a_value
def pt(
    path: PathLike, key: NestedKey = None, trust: bool = False, *, dtype: DTypeLike | None = None, missing: Any = None
) -> Field:
    """Declare a field that is a value in a file that `torch.save` wrote. Tensors are read on the CPU.

    Without `trust`, only arrays, tensors and plain containers load.

    Args:
        path: A path or a pattern such as `"x_{id}.npy"`, relative to the dataset's root.
        key: A dict key, an index, or a tuple of them for a nested value. None is the whole content.
        trust: Load any object, which runs code that the file names. A shared daemon refuses it.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    return _file_field("pt", path, _nested(key), dtype, missing, trust=bool(trust))


@_none_is_a_value
def safetensors(path: PathLike, key: str, *, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """Declare a field that is one tensor of a .safetensors file.

    Args:
        path: A path or a pattern such as `"x_{id}.npy"`, relative to the dataset's root.
        key: The tensor's name, or a pattern.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    return _file_field("safetensors", path, (_text("key", key),), dtype, missing)


@_none_is_a_value
def raw(
    path: PathLike,
    stored_dtype: DTypeLike,
    shape: int | Sequence[int] = (),
    header_bytes: int = 0,
    *,
    dtype: DTypeLike | None = None,
    missing: Any = None,
) -> Field:
    """Declare a field that is a file of plain items, as an array of as many as the file holds.

    Args:
        path: A path or a pattern such as `"x_{id}.npy"`, relative to the dataset's root.
        stored_dtype: The type of the numbers in the file.
        shape: The shape of one item. The array's is `(items, *shape)`.
        header_bytes: The bytes to skip at the file's start.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    lengths = tuple(integer("shape", n, least=1) for n in (shape if isinstance(shape, Iterable) else (shape,)))
    if not (name := _tensor_only(stored_dtype)):
        stored = np.dtype(stored_dtype)
        if stored.hasobject or not stored.itemsize or stored.subdtype:
            raise ValueError(f"stored_dtype must have a fixed size and no shape of its own, unlike {stored}")
        name = dtype_to_text(stored)
    header_bytes = integer("header_bytes", header_bytes, least=0)
    return _file_field("raw", path, (), dtype, missing, stored_dtype=name, shape=lengths, header_bytes=header_bytes)


@_none_is_a_value
def audio(
    path: PathLike, rate: int | None = None, mono: bool = False, *, dtype: DTypeLike | None = None, missing: Any = None
) -> Field:
    """Declare a field that is an audio file, decoded to float32 `(channels, frames)`.

    Args:
        path: A path or a pattern such as `"x_{id}.npy"`, relative to the dataset's root.
        rate: The sample rate to resample to. Without it, files of mixed rates are an error.
        mono: Take the mean of the channels, which gives `(frames,)`.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    rate = None if rate is None else integer("rate", rate, least=1)
    return _file_field("audio", path, (), dtype, missing, rate=rate, mono=bool(mono))


@_none_is_a_value
def image(
    path: PathLike,
    mode: str | None = "RGB",
    size: tuple[int, int] | None = None,
    *,
    exif: bool | None = None,
    dtype: DTypeLike | None = None,
    missing: Any = None,
) -> Field:
    """Declare a field that is an image file, decoded to `(height, width, channels)`.

    Args:
        path: A path or a pattern such as `"x_{id}.npy"`, relative to the dataset's root.
        mode: Pillow's mode: "L", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", or "P" for a palette's indices. All give
            uint8. None gives the stored values in their own type, as 16-bit masks and depth maps need.
        size: The `(height, width)` to stretch each image to.
        exif: True turns each image as its EXIF orientation says, and False turns none. Left out, only TIFF files are
            turned, as by Pillow, and a file that asks to be turned draws a warning.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    if size is not None and not (isinstance(size, Sequence) and len(size) == 2):
        raise TypeError(f"size must be (height, width), not {size!r}")
    lengths = size and tuple(integer("size", n, least=1) for n in size)
    options: dict[str, Any] = {"mode": one_of("mode", mode, (*IMAGE_CHANNELS, None)), "size": lengths}
    if one_of("exif", exif, (None, False, True)) is not None:
        options["exif"] = bool(exif)
    return _file_field("image", path, (), dtype, missing, **options)


@_none_is_a_value
def column(
    name: str,
    encode: bool = False,
    classes: Iterable[Any] | None = None,
    *,
    dtype: DTypeLike | None = None,
    missing: Any = None,
) -> Field:
    """Declare a field that is a placeholder's text or a column of the dataset's table.

    Args:
        name: The placeholder or column.
        encode: Give each value's number among the sorted values, in place of the value.
        classes: Give each value's place in this sequence. Any other value is an error.
        dtype: The type to cast to. Without it, placeholders and CSV cells are text.
        missing: The value for a blank cell, which may be None.
    """
    if isinstance(classes, str | set | frozenset):
        raise TypeError("classes must be a sequence, whose order gives the codes")
    listed = None if classes is None else [item.item() if isinstance(item, np.generic) else item for item in classes]
    if listed is not None and len(set(listed)) != len(listed):
        raise ValueError("classes lists a value twice")
    return Field(ColumnField(_text("name", name), bool(encode) or listed is not None, listed, _cast_to(dtype), missing))


def path(field_name: str) -> Field:
    """Declare a field that is the path of another field's file, or None where that file is absent.

    Args:
        field_name: The name of a field of the same dataset that is read from files.
    """
    return Field(PathField(_text("field_name", field_name)))


def _file_field(format: str, path: PathLike, key: Key, dtype: DTypeLike | None, missing: Any, **options: Any) -> Field:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be one path or pattern, not a {type(path).__name__}; a table can list files")
    if not (pattern := os.path.expanduser(os.fsdecode(path))) or "\0" in pattern:
        raise ValueError(f"{pattern!r} is no path")
    return Field(FileField(format, pattern, key, options, _cast_to(dtype), missing))


def _cast_to(dtype: DTypeLike | None) -> str | None:
    if dtype is None:
        return None
    if name := _tensor_only(dtype):
        return name
    is_torch_dtype = type(dtype).__module__ == "torch"
    wanted = np.dtype(str(dtype).removeprefix("torch.") if is_torch_dtype else dtype)
    if not is_number(wanted) and wanted.kind not in "SUmM":
        raise TypeError(f"dtype must be a type of numbers, times or text, not {wanted}")
    return dtype_to_text(native(wanted))


def _tensor_only(dtype: DTypeLike) -> str:
    name = str(dtype).removeprefix("torch.")
    return name if name in TENSOR_ONLY else ""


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


def _nested(key: NestedKey) -> Key:
    levels = () if key is None else key if isinstance(key, tuple) else (key,)
    return tuple(os.fsdecode(k) if isinstance(k, str | bytes) else str(integer("key", k)) for k in levels)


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


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {value!r}")
    return value
