"""Fields: where one value of each sample lies. Declaring one touches no file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from loaderd.protocol.declaration import (
    IMAGE_CHANNELS,
    ColumnField,
    FieldSpec,
    FileField,
    Key,
    Operation,
    PathField,
    Pick,
    Rows,
    Windows,
)
from loaderd.protocol.dtypes import TENSOR_ONLY, dtype_to_text, is_number, native
from loaderd_client.argument_checks import integer, one_of

PathLike = str | os.PathLike[str]
Edge = Literal["drop", "zero", "repeat"]
NestedKey = str | bytes | int | tuple[str | bytes | int, ...] | None


@dataclasses.dataclass(frozen=True)
class Field:
    """Operations return new fields, and chain left to right."""

    spec: FieldSpec

    def __getitem__(self, index: Any) -> Field:
        """A fixed NumPy index."""
        plain = tuple(map(_index_item, index)) if isinstance(index, tuple) else _index_item(index)
        items = plain if isinstance(plain, tuple) else (plain,)
        if sum(item is ... for item in items) > 1:
            raise IndexError("an index can have only one ellipsis")
        if self._file.masked and any(isinstance(item, np.ndarray | list | str) for item in items):
            raise ValueError("put an index of names or lists before a padded window, not after it")
        return self._then(Pick(plain))

    def rows(self, axis: int = 0, name: str | None = None) -> Field:
        """Each row of an array or a list is a sample. `name` makes its number a placeholder."""
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"name must be text, not {name!r}")
        earlier = [op for op in self._file.operations if not isinstance(op, Pick)]
        if name and not all(isinstance(op, Rows) and op.name for op in earlier):
            raise ValueError("rows can be named only if all earlier rows are, and not after windows")
        return self._then(Rows(integer("axis", axis), name))

    def windows(self, length: int, *, stride: int, shift: int = 0, axis: int = 0, edge: Edge = "drop") -> Field:
        """Each window is a sample. An `edge` that pads adds the field `<name>_mask`, True where data is real."""
        return self._windows(length, integer("stride", stride, least=1), shift, axis, edge)

    def random_window(self, length: int, shift: int = 0, axis: int = 0, edge: Edge = "zero") -> Field:
        """One window for each sample and epoch, at a start that the sample's fields share."""
        return self._windows(length, None, shift, axis, edge)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("a field is not iterable; pass it to ld.dataset as a keyword")

    @property
    def _file(self) -> FileField:
        if not isinstance(self.spec, FileField):
            raise TypeError("only fields that are read from files can be indexed or cut into rows and windows")
        return self.spec

    def _windows(self, length: int, stride: int | None, shift: int, axis: int, edge: Edge) -> Field:
        one_of("edge", edge, ("drop", "zero", "repeat"))
        length = integer("length", length, least=1)
        return self._then(Windows(length, stride, integer("shift", shift), integer("axis", axis), edge))

    def _then(self, operation: Operation) -> Field:
        return Field(dataclasses.replace(self._file, operations=(*self._file.operations, operation)))


def npy(path: PathLike, *, trust: bool = False, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """What `np.load` returns."""
    return _file_field("npy", path, (), dtype, missing, trust=bool(trust))


def npz(path: PathLike, key: str, *, trust: bool = False, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """One array of a .npz archive."""
    return _file_field("npz", path, (_text("key", key),), dtype, missing, trust=bool(trust))


def h5(path: PathLike, key: str, *, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """What h5py returns for a dataset. `"group/data@name"` is an attribute, and `@@` a literal @."""
    *groups, last = _text("key", key).replace("@@", "\0").split("/")
    name, at, attribute = last.partition("@")
    names = tuple(name.replace("\0", "@") for name in (*groups, name) if name not in ("", "."))
    if "{" in attribute:
        raise ValueError(f"the name of an attribute cannot hold a placeholder: {key!r}")
    return _file_field("h5", path, names, dtype, missing, attribute=attribute.replace("\0", "@") if at else None)


def pickle(
    path: PathLike, key: NestedKey = None, trust: bool = False, *, dtype: DTypeLike | None = None, missing: Any = None
) -> Field:
    """A value in a pickle or joblib file. Without `trust`, only arrays and plain containers load."""
    return _file_field("pickle", path, _nested(key), dtype, missing, trust=bool(trust))


def pt(
    path: PathLike, key: NestedKey = None, trust: bool = False, *, dtype: DTypeLike | None = None, missing: Any = None
) -> Field:
    """A value that `torch.save` wrote, on the CPU."""
    return _file_field("pt", path, _nested(key), dtype, missing, trust=bool(trust))


def safetensors(path: PathLike, key: str, *, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """One tensor of a .safetensors file."""
    return _file_field("safetensors", path, (_text("key", key),), dtype, missing)


def raw(
    path: PathLike,
    stored_dtype: DTypeLike,
    shape: int | Sequence[int] = (),
    header_bytes: int = 0,
    *,
    dtype: DTypeLike | None = None,
    missing: Any = None,
) -> Field:
    """An array of as many `shape`d items as the file holds."""
    lengths = tuple(integer("shape", n, least=1) for n in (shape if isinstance(shape, Iterable) else (shape,)))
    if not (name := _tensor_only(stored_dtype)):
        stored = np.dtype(stored_dtype)
        if stored.hasobject or not stored.itemsize or stored.subdtype:
            raise ValueError(f"stored_dtype must have a fixed size and no shape of its own, unlike {stored}")
        name = dtype_to_text(stored)
    header_bytes = integer("header_bytes", header_bytes, least=0)
    return _file_field("raw", path, (), dtype, missing, stored_dtype=name, shape=lengths, header_bytes=header_bytes)


def audio(
    path: PathLike, rate: int | None = None, mono: bool = False, *, dtype: DTypeLike | None = None, missing: Any = None
) -> Field:
    """float32 samples: `(frames,)` if `mono`, else `(channels, frames)`."""
    rate = None if rate is None else integer("rate", rate, least=1)
    return _file_field("audio", path, (), dtype, missing, rate=rate, mono=bool(mono))


def image(
    path: PathLike,
    mode: str = "RGB",
    size: tuple[int, int] | None = None,
    *,
    dtype: DTypeLike | None = None,
    missing: Any = None,
) -> Field:
    """uint8 `(height, width, channels)`, stretched to `size` if that is given."""
    if size is not None and not (isinstance(size, Sequence) and len(size) == 2):
        raise TypeError(f"size must be (height, width), not {size!r}")
    lengths = size and tuple(integer("size", n, least=1) for n in size)
    return _file_field("image", path, (), dtype, missing, mode=one_of("mode", mode, IMAGE_CHANNELS), size=lengths)


def column(
    name: str,
    encode: bool = False,
    classes: Iterable[Any] | None = None,
    *,
    dtype: DTypeLike | None = None,
    missing: Any = None,
) -> Field:
    """A placeholder or a column of the table. `encode` numbers its values: sorted, or in the order of `classes`."""
    if isinstance(classes, str | set | frozenset):
        raise TypeError("classes must be a sequence, whose order gives the codes")
    listed = None if classes is None else [item.item() if isinstance(item, np.generic) else item for item in classes]
    if listed is not None and len(set(listed)) != len(listed):
        raise ValueError("classes lists a value twice")
    return Field(ColumnField(_text("name", name), bool(encode) or listed is not None, listed, _cast_to(dtype), missing))


def path(field_name: str) -> Field:
    """The path of the file that another field is read from."""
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
