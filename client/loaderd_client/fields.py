"""The field functions (`ld.npy`, `ld.h5`, ...), which say where one value of each sample lies. None touches a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec

import numpy as np
from numpy.typing import DTypeLike

from loaderd.protocol.declaration import (
    ENCODED_OPTION,
    IMAGE_CHANNELS,
    WITHIN_OPTION,
    ColumnField,
    DecodeAs,
    FileField,
    Key,
    Null,
    PathField,
    Rows,
)
from loaderd.protocol.dtypes import TENSOR_ONLY, dtype_to_text, is_number, native
from loaderd.protocol.urls import OBJECT_SCHEMES, url_scheme
from loaderd_client.argument_checks import integer, one_of
from loaderd_client.field_operations import Field

PathLike = str | os.PathLike[str]
NestedKey = str | bytes | int | tuple[str | bytes | int, ...] | None
_Arguments = ParamSpec("_Arguments")


def _none_is_a_value(declare: Callable[_Arguments, Field]) -> Callable[_Arguments, Field]:
    """Make a field function tell `missing=None` from no `missing=` at all, and keep its released signature."""

    @wraps(declare)
    def wrapper(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Field:
        if "missing" in keywords and keywords["missing"] is None:
            keywords["missing"] = Null()
        return declare(*arguments, **keywords)

    return wrapper


@_none_is_a_value
def npy(path: PathLike | Field, *, trust: bool = False, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """Declare a field that is the array in a .npy file, as `np.load` returns it.

    Args:
        path: A path or a pattern such as `"x_{id}.npy"`, relative to the dataset's root. Or a field of `bytes`, or
            of Hugging Face's `{"bytes", "path"}` structs, whose values are such files.
        trust: Load any object in an array of objects, which runs code that the file names. A shared daemon refuses it.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file, which may be None. Left out, absence is an error.
    """
    return _file_or_value("npy", path, dtype, missing, trust=bool(trust))


@_none_is_a_value
def npz(path: PathLike, key: str, *, trust: bool = False, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """Declare a field that is one array of a .npz archive.

    Args:
        path: A path or a pattern such as `"x_{id}.npz"`, relative to the dataset's root.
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
        path: A path or a pattern such as `"x_{id}.h5"`, relative to the dataset's root.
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
        path: A path or a pattern such as `"x_{id}.pkl"`, relative to the dataset's root.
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
        path: A path or a pattern such as `"x_{id}.pt"`, relative to the dataset's root.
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
        path: A path or a pattern such as `"x_{id}.safetensors"`, relative to the dataset's root.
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
        path: A path or a pattern such as `"x_{id}.bin"`, relative to the dataset's root.
        stored_dtype: The type of the numbers in the file.
        shape: The shape of one item. The array's is `(items, *shape)`.
        header_bytes: The bytes to skip at the file's start.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file, which may be None. Left out, absence is an error.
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
def zarr(
    path: PathLike, key: str = "", *, unpack: bool | None = None, dtype: DTypeLike | None = None, missing: Any = None
) -> Field:
    """Declare a field that is an array in a Zarr store of version 2 or 3, as zarr-python returns it.

    Args:
        path: A path or a pattern such as `"{year}.zarr"`, relative to the dataset's root.
        key: The array's path in the store, or a pattern. Left out, the store itself is the array.
        unpack: True applies `scale_factor`, `add_offset` and `_FillValue` (as NaN), as xarray does. False gives the
            stored numbers. Left out, a packed array gives them with a warning.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    names = tuple(name for name in _text("key", key).split("/") if name not in ("", "."))
    options = {} if one_of("unpack", unpack, (None, False, True)) is None else {"unpack": bool(unpack)}
    if isinstance(path, str):
        path = path.rstrip("/") or path  # as a shell completes a folder's name
    return _file_field("zarr", path, names, dtype, missing, **options)


@_none_is_a_value
def parquet(
    path: PathLike, column: str | tuple[str, ...], *, dtype: DTypeLike | None = None, missing: Any = None
) -> Field:
    """Declare a field that is a column of a Parquet file. Its `.rows()` are the table's.

    Lists of numbers arrive as arrays, strings as `str`, binary values as `bytes`, and structs as dicts.

    Args:
        path: A path or a pattern such as `"train-{n}.parquet"`, relative to the dataset's root.
        column: The column's name, or a tuple of names that reaches into a struct.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for a null, or for an absent file or column, which may be None. Left out, they are errors.
    """
    return _file_field("parquet", path, (), dtype, missing, **{WITHIN_OPTION: _column_path(column)})


@_none_is_a_value
def arrow(
    path: PathLike, column: str | tuple[str, ...], *, dtype: DTypeLike | None = None, missing: Any = None
) -> Field:
    """Declare a field that is a column of an Arrow IPC file or stream, with the same values as `parquet` gives.

    Args:
        path: A path or a pattern such as `"data-{n}.arrow"`, relative to the dataset's root.
        column: The column's name, or a tuple of names that reaches into a struct.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for a null, or for an absent file or column, which may be None. Left out, they are errors.
    """
    return _file_field("arrow", path, (), dtype, missing, **{WITHIN_OPTION: _column_path(column)})


@_none_is_a_value
def jsonl(path: PathLike, key: NestedKey = None, *, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """Declare a field that is the list of the values on a JSON Lines file's lines. Blank lines do not count.

    Lists of numbers arrive as arrays.

    Args:
        path: A path or a pattern such as `"part-{n}.jsonl"`, relative to the dataset's root.
        key: What to take from each line: a key, an index, or a tuple of them for a nested value. None is all of it.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for a null, or for an absent file or key, which may be None. Left out, absence is an error.
    """
    return _file_field("jsonl", path, (), dtype, missing, **{WITHIN_OPTION: _nested(key)})


@_none_is_a_value
def json(path: PathLike, key: NestedKey = None, *, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """Declare a field that is a value in a JSON document. Lists of numbers arrive as arrays.

    Args:
        path: A path or a pattern such as `"{id}.json"`, relative to the dataset's root.
        key: A key, an index, or a tuple of them for a nested value. None is the whole document.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file or key, which may be None. Left out, absence is an error.
    """
    return _file_field("json", path, _nested(key), dtype, missing)


@_none_is_a_value
def text(path: PathLike, *, dtype: DTypeLike | None = None, missing: Any = None) -> Field:
    """Declare a field that is a UTF-8 file's text, less one final line end. Its `.rows()` are its lines.

    Args:
        path: A path or a pattern such as `"{id}.txt"`, relative to the dataset's root.
        dtype: The type to parse the text as, like a cell of a table.
        missing: The value for an absent file, which may be None. Left out, absence is an error.
    """
    return _file_field("text", path, (), dtype, missing)


@_none_is_a_value
def binary(path: PathLike, *, missing: Any = None) -> Field:
    """Declare a field that is a file's content, as `bytes`.

    Args:
        path: A path or a pattern such as `"{id}.jpg"`, relative to the dataset's root.
        missing: The value for an absent file, which may be None. Left out, absence is an error.
    """
    return _file_field("binary", path, (), None, missing)


@_none_is_a_value
def audio(
    path: PathLike | Field,
    rate: int | None = None,
    mono: bool = False,
    *,
    dtype: DTypeLike | None = None,
    missing: Any = None,
) -> Field:
    """Declare a field that is an audio file, decoded to float32 `(channels, frames)`.

    Args:
        path: A path or a pattern such as `"x_{id}.wav"`, relative to the dataset's root. Or a field of `bytes`, or
            of Hugging Face's `{"bytes", "path"}` structs, whose values are such files.
        rate: The sample rate to resample to. Without it, files of mixed rates are an error.
        mono: Take the mean of the channels, which gives `(frames,)`.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file, which may be None. Left out, absence is an error.
    """
    rate = None if rate is None else integer("rate", rate, least=1)
    return _file_or_value("audio", path, dtype, missing, rate=rate, mono=bool(mono))


@_none_is_a_value
def image(
    path: PathLike | Field,
    mode: str | None = "RGB",
    size: tuple[int, int] | None = None,
    *,
    exif: bool | None = None,
    dtype: DTypeLike | None = None,
    missing: Any = None,
) -> Field:
    """Declare a field that is an image file, decoded to `(height, width, channels)`.

    Args:
        path: A path or a pattern such as `"x_{id}.jpg"`, relative to the dataset's root. Or a field of `bytes`, or
            of Hugging Face's `{"bytes", "path"}` structs, whose values are such files.
        mode: Pillow's mode: "L", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", or "P" for a palette's indices. All give
            uint8. None gives the stored values in their own type, as 16-bit masks and depth maps need.
        size: The `(height, width)` to stretch each image to.
        exif: True turns each image as its EXIF orientation says, and False turns none. Left out, only TIFF files are
            turned, as by Pillow, and a file that asks to be turned draws a warning.
        dtype: The type to cast to. Values are never rescaled, and one that does not fit is an error.
        missing: The value for an absent file, which may be None. Left out, absence is an error.
    """
    if size is not None and not (isinstance(size, Sequence) and len(size) == 2):
        raise TypeError(f"size must be (height, width), not {size!r}")
    lengths = size and tuple(integer("size", n, least=1) for n in size)
    options: dict[str, Any] = {"mode": one_of("mode", mode, (*IMAGE_CHANNELS, None)), "size": lengths}
    if one_of("exif", exif, (None, False, True)) is not None:
        options["exif"] = bool(exif)
    return _file_or_value("image", path, dtype, missing, **options)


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


def _file_or_value(format: str, path: PathLike | Field, dtype: DTypeLike | None, missing: Any, **options: Any) -> Field:
    """Declare a field of whole files, or of the files that another field's values hold."""
    if not isinstance(path, Field):
        return _file_field(format, path, (), dtype, missing, **options)
    if not isinstance(spec := path.spec, FileField):
        raise TypeError(
            f"ld.{format} decodes fields that are read from files. For a column of paths, pass '{{column}}'"
        )
    if spec.dtype or spec.masked:
        raise ValueError(f"ld.{format} needs the stored bytes, so the field cannot have a dtype= or a padded window")
    is_whole_rows = WITHIN_OPTION in spec.options and [type(step) for step in spec.operations] == [Rows]
    decoded = replace(
        spec,
        options=spec.options | {ENCODED_OPTION: True} if is_whole_rows else spec.options,
        dtype=_cast_to(dtype),
        missing=spec.missing if missing is None else missing,
        operations=(*spec.operations, DecodeAs(format, options)),
    )
    return Field(decoded)


def _file_field(format: str, path: PathLike, key: Key, dtype: DTypeLike | None, missing: Any, **options: Any) -> Field:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be one path or pattern, not a {type(path).__name__}; a table can list files")
    if not (pattern := os.path.expanduser(os.fsdecode(path))) or "\0" in pattern:
        raise ValueError(f"{pattern!r} is no path")
    if url_scheme(pattern) in (*OBJECT_SCHEMES, "file"):
        raise ValueError("a field's path cannot be a URL. Give that to ld.dataset as root=, and the rest of it here.")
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


def _column_path(column: str | tuple[str, ...]) -> Key:
    return tuple(_text("column", name) for name in (column if isinstance(column, tuple) and column else (column,)))


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {value!r}")
    return value
