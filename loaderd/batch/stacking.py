"""Stack the arrays of a batch's samples into a sink, and say why if they are not alike."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from loaderd.errors import DataError
from loaderd.protocol.dtypes import TENSOR_ONLY, dtype_from_text, native
from loaderd.read.sinks import PrivateSink, Sink, Stacked

HUGE_PAGES_BYTES = 4 * 2**20  # from this size on, NumPy asks the kernel for them
SHAPE_REMEDY = "Correct the sample, or pass pad= to pad each batch to its longest"
Describe = Callable[[int], str]  # names the sample in a row of the batch


def stack_arrays(arrays: Sequence[Any], sink: Sink, describe: Describe) -> Stacked:
    """Stack NumPy arrays or scalars into the sink. They must all have one dtype."""
    first = arrays[0]
    check_shapes([array.shape for array in arrays], describe)
    stacked, out = sink.allocate(native(first.dtype), (len(arrays), *first.shape))
    if first.ndim and first.size:
        np.concatenate(arrays, out=out.reshape(-1, *first.shape[1:]))
    else:
        out[...] = arrays
    return stacked


def stack_tensors(tensors: Sequence[Any], sink: Sink, describe: Describe) -> Any:
    """Stack tensors, and return what stands for them in the batch: the sink's handle, or a tensor of torch's own."""
    torch, first, is_private = sys.modules["torch"], tensors[0], type(sink) is PrivateSink
    try:
        nbytes = first.numel() * first.itemsize * len(tensors)
        # torch's own memory is as good as a private sink's, until NumPy's huge pages save faults.
        if (nbytes >= HUGE_PAGES_BYTES or not is_private) and _can_place(tensors):
            stacked, out = sink.allocate(_numpy_dtypes()[first.dtype], (len(tensors), *first.shape))
            if any(map(torch.Tensor.dim, tensors)):
                torch.stack(tensors, out=torch.from_numpy(out))
            else:
                out[...] = list(map(torch.Tensor.item, tensors))  # torch.stack would first make a view of each
            return stacked.handle
        unplaced = torch.stack(tensors)
    except (RuntimeError, TypeError, AttributeError):
        check_alike(list(map(is_tensor, tensors)), "type", describe)
        check_shapes([tuple(tensor.shape) for tensor in tensors], describe)
        raise
    if is_private:  # in a worker, pickling the batch copies it into the slot and counts it
        sink.nbytes += nbytes
    return unplaced


def _can_place(tensors: Sequence[Any]) -> bool:
    first = tensors[0]
    return first.dtype in _numpy_dtypes() and is_plain_tensor(first) and len({tensor.dtype for tensor in tensors}) == 1


def place(array: np.ndarray, sink: Sink) -> Stacked:
    """Copy an array into the sink, in the machine's byte order."""
    stacked, out = sink.allocate(native(array.dtype), array.shape)
    out[...] = array
    return stacked


def check_shapes(shapes: Sequence[tuple[int, ...]], describe: Describe) -> None:
    """Raise a `DataError` that names the odd sample, unless all shapes are equal."""
    if shapes.count(shapes[0]) != len(shapes):
        odd, usual = odd_one_out(shapes)
        cause = f"its shape is {shapes[odd]}, but that of {describe(usual)} is {shapes[usual]}"
        raise DataError(describe(odd), cause, SHAPE_REMEDY)


def check_dtypes(dtypes: Sequence[np.dtype], describe: Describe) -> None:
    """Raise a `DataError` that names the odd sample, unless all dtypes are equal."""
    if len(set(dtypes)) > 1:
        odd, usual = odd_one_out(dtypes)
        cause = f"its dtype is {dtypes[odd]}, but that of {describe(usual)} is {dtypes[usual]}"
        raise DataError(describe(odd), cause, "Give the field a dtype= that holds both")


def check_alike(alike: list[bool], what: str, describe: Describe) -> None:
    """Raise a `DataError` for the first sample that differs in `what`. `alike` says of each if it is like the first."""
    if not all(alike):
        cause = f"it differs from {describe(0)} in its {what}"
        raise DataError(describe(alike.index(False)), cause, "Make them alike, or pass a collate_fn") from None


def odd_one_out(items: Sequence[Any]) -> tuple[int, int]:
    """Return the place of an item that differs from the most common one, and a place of that one."""
    usual = max(dict.fromkeys(items), key=items.count)
    return next(at for at, item in enumerate(items) if item != usual), items.index(usual)


def is_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_packed_sequence(value: Any) -> bool:
    return (rnn := sys.modules.get("torch.nn.utils.rnn")) is not None and isinstance(value, rnn.PackedSequence)


def is_plain_tensor(value: Any) -> bool:
    """Say whether this is a dense CPU tensor whose shape, dtype and values are all that there is to it."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or value.is_nested:
        return False
    is_known = value.dtype in _numpy_dtypes() or tensor_only_name(value)
    return bool(is_known and value.is_cpu and value.layout == torch.strided and not value.requires_grad)


def tensor_only_name(tensor: Any) -> str:
    """Return the name of a tensor's dtype if NumPy lacks it, as it does bfloat16, and else an empty string."""
    return _tensor_only_name(tensor.dtype)


def tensor_bits(tensor: Any) -> np.ndarray:
    """Return a tensor's values as a NumPy array; as integers of the same width, if NumPy lacks their dtype."""
    if name := tensor_only_name(tensor):
        tensor = tensor.view(getattr(sys.modules["torch"], TENSOR_ONLY[name]))
    array: np.ndarray = tensor.numpy(force=True)
    return array


def tensor_values(tensor: Any) -> np.ndarray:
    """Return a tensor's values as a NumPy array, through ml_dtypes if NumPy lacks their dtype."""
    name = tensor_only_name(tensor)
    return tensor_bits(tensor).view(dtype_from_text(name)) if name else tensor_bits(tensor)


@cache
def _tensor_only_name(dtype: Any) -> str:
    return name if (name := str(dtype).removeprefix("torch.")) in TENSOR_ONLY else ""


@cache
def _numpy_dtypes() -> dict[Any, np.dtype]:
    from_numpy = sys.modules["torch"].from_numpy
    return {from_numpy(np.empty(0, code)).dtype: np.dtype(code) for code in "?bhilBHILefdFD"}
