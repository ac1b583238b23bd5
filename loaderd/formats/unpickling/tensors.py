"""Interpret the calls with which PyTorch pickles tensors, without PyTorch. A tensor is a strided view of a storage."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loaderd.arrays.layout import Layout, c_strides, span
from loaderd.formats.containers.blobs import Blob
from loaderd.formats.unpickling.nodes import (
    Array,
    Call,
    Global,
    NeedsTrust,
    Unsupported,
    as_blob,
    as_fields,
    as_size,
    as_sizes,
    as_text,
)
from loaderd.formats.unpickling.recorder import PERSISTENT, Recorder
from loaderd.protocol.dtypes import TENSOR_ONLY, dtype_from_text, native

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first of the five pickles in a file from before PyTorch 1.6

_STORAGE_TYPES = {
    "Untyped": "uint8",
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QUInt8": "uint8",
    "QInt8": "int8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_DTYPES = {*_STORAGE_TYPES.values(), *TENSOR_ONLY, "uint16", "uint32", "uint64"}
_PENDING = {"conj": np.conjugate, "neg": np.negative}
_SPARSE = "it holds a sparse tensor", "Save tensor.to_dense() instead"
_QUANTIZED = "it holds a quantized tensor", "Save tensor.dequantize() instead"
_NESTED = "it holds a nested tensor", "Save tensor.unbind() instead"
_META = "it holds a tensor on the meta device, which has no values", "Save it again from a real device"
_WRAPPER = "it holds a tensor subclass that wraps others, such as a DTensor", "Save the plain tensors in it instead"
# The tensors that no array can stand for, trusted or not: a cause and a remedy, by the function that rebuilds them.
NOT_ARRAYS = {
    "torch._utils._rebuild_sparse_tensor": _SPARSE,
    "torch._utils._rebuild_sparse_csr_tensor": _SPARSE,
    "torch._utils._rebuild_qtensor": _QUANTIZED,
    "torch._utils._rebuild_nested_tensor": _NESTED,
    "torch._utils._rebuild_meta_tensor_no_storage": _META,
    "torch._utils._rebuild_wrapper_subclass": _WRAPPER,
}


@dataclass(slots=True, eq=False, repr=False)
class Storage:
    """The bytes of a tensor storage. It becomes the state of a persistent id once the file's reader has found them."""

    blob: Blob
    big_endian: bool


def attach_storages(calls: Iterable[Call], find: Callable[[str], Blob], big_endian: bool = False) -> None:
    """Give each persistent id that names a storage its bytes, which `find` looks up by the storage's key."""
    for call in calls:
        if call.name == PERSISTENT and (key := _storage_key(call)) is not None:
            call.state = Storage(find(key), big_endian)


def read_legacy(file: Blob) -> tuple[Any, list[Call]]:
    """Record a file in torch.save's format from before PyTorch 1.6. Returns its root node and its calls.

    It holds five pickles, of which the fourth is the value and the fifth lists the storages that follow.
    """
    recorder = Recorder(file)
    if recorder.load() != LEGACY_MAGIC:
        raise file.source.error("it is a pickle that torch.save did not write", "Read it with ld.pickle")
    _version, _platform, value, keys = (recorder.load() for _ in range(4))
    types = {_storage_key(call): call.args[0] for call in recorder.calls if call.name == PERSISTENT}
    rest, blobs = recorder.rest, {}
    for key in map(as_text, keys):
        size = int.from_bytes(rest.part(0, 8).load(), "little") * _itemsize(_storage_type(types[key][1]))
        blobs[key], rest = rest.part(8, size), rest.part(8 + size, max(rest.size - 8 - size, 0))
    if rest.size:
        raise file.source.error(
            f"{rest.size:,} more bytes follow its first value, as after several calls of torch.save",
            "Save the values as one list, or to a file each",
        )
    attach_storages(recorder.calls, blobs.__getitem__)
    return value, recorder.calls


def storage(call: Call) -> Array:
    """Interpret a persistent id as a flat array: its whole storage, or the part that a file from before 0.4 names."""
    if not isinstance(call.state, Storage):
        raise Unsupported("it refers to data outside the pickle", "If torch.save wrote it, read it with ld.pt")
    _, kind, _key, _device, count, *view = call.args[0]
    first, count = view[0][1:] if view and view[0] else (0, count)
    dtype = _dtype(_storage_type(kind), call.state.big_endian)
    layout = Layout(dtype, (as_size(count),))
    return Array(layout, call.state.blob.part(as_size(first) * dtype.itemsize, layout.nbytes))


def embedded_storage(call: Call) -> Array:
    """Interpret a storage that pickle.dump wrote, which it does as the bytes of a whole legacy file."""
    value, _ = read_legacy(as_blob(*call.args))
    return storage(value)


def tensor(call: Call, resolve: Callable[[Any], Any]) -> Array:
    """Interpret a `_rebuild_tensor` call as a strided view of its storage."""
    flat, first = resolve(call.args[0]), as_size(call.args[1])
    shape, steps = map(as_sizes, call.args[2:4])
    dtype, extras = flat.layout.dtype, list(call.args[6:])
    if call.name.endswith("v3"):
        big_endian = isinstance(call.args[0].state, Storage) and call.args[0].state.big_endian
        dtype = _dtype(extras.pop(0).name.removeprefix("torch."), big_endian)
    bits = as_fields(extras[0]) if extras and extras[0] else {}
    pending = tuple(_PENDING[name] for name, is_set in bits.items() if is_set)
    strides = tuple(step * dtype.itemsize for step in steps)
    size = span(shape, strides, dtype.itemsize)
    blob = flat.blob.part(first * dtype.itemsize if size else 0, size)
    in_c_order = not size or strides == c_strides(shape, dtype.itemsize)
    return Array(Layout(dtype, shape, None if in_c_order else strides), blob, pending)


def device_tensor(call: Call, resolve: Callable[[Any], Any]) -> Any:
    """Interpret a tensor from a device without storages, such as a TPU, which is saved as a copy from the CPU.

    Older versions saved a NumPy array, and so widened bfloat16.
    """
    data, kind, _device, _requires_grad = call.args
    array, dtype = resolve(data), _dtype(kind.name.removeprefix("torch."))
    return data if native(array.layout.dtype) == dtype else replace(array, dtype=dtype)


def with_attributes(call: Call) -> Call:
    """Unwrap a tensor that was saved with its class and Python attributes, which are no part of its values.

    Any class but Tensor and Parameter needs trust.
    """
    rebuild, subclass, args, _attributes = call.args
    if subclass.name not in ("torch.Tensor", "torch.nn.parameter.Parameter") and rebuild.name not in NOT_ARRAYS:
        raise NeedsTrust(subclass.name)
    return Call(rebuild.name, args)


def is_live_tensor(value: Any) -> bool:
    """Whether `value` is a real torch.Tensor. It does not import torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def live_array(value: Any) -> np.ndarray:
    """Convert a tensor that PyTorch itself loaded to a NumPy array. Raises Unsupported if no array can hold it."""
    torch = sys.modules["torch"]
    for found, refusal in (
        (value.is_nested, _NESTED),
        (value.layout != torch.strided, _SPARSE),
        (value.is_quantized, _QUANTIZED),
        (value.is_meta, _META),
        (type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__, _WRAPPER),
    ):
        if found:
            raise Unsupported(*refusal)
    name = str(value.dtype).removeprefix("torch.")
    dtype = _dtype(name)
    value = value.detach().cpu().resolve_conj().resolve_neg()
    array: np.ndarray = value.view(getattr(torch, TENSOR_ONLY.get(name, name))).numpy().view(dtype)
    return array


def _storage_key(call: Call) -> str | None:
    match call.args[0]:
        case (tag, Global(), key, *_) if as_text(tag) == "storage":
            return as_text(key)
    return None


def _storage_type(kind: Global) -> str:
    name = kind.name.rpartition(".")[2].removesuffix("Storage")
    return _STORAGE_TYPES.get(name, kind.name)


def _itemsize(name: str) -> int:
    """Return a type's size without ml_dtypes, so that one tensor's type does not keep others from being read."""
    return _dtype(TENSOR_ONLY.get(name, name)).itemsize


def _dtype(name: str, big_endian: bool = False) -> np.dtype:
    if name not in _DTYPES or (big_endian and name in TENSOR_ONLY):
        raise Unsupported(f"it holds a tensor of type {name}, which NumPy lacks", "Cast it before saving it")
    return dtype_from_text(name).newbyteorder(">") if big_endian else dtype_from_text(name)
