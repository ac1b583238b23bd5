"""safetensors files: the length of a JSON header, the header, then every tensor as plain bytes."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from loaderd.arrays.layout import Layout
from loaderd.formats.source import Source, Stored, truncated
from loaderd.protocol.declaration import Key
from loaderd.protocol.dtypes import dtype_from_text

HEADER_LIMIT = 100_000_000  # the format's own
_LENGTH_BYTES = 8
_DTYPES = {
    "BOOL": "|b1",
    "U8": "|u1",
    "I8": "|i1",
    "U16": "<u2",
    "I16": "<i2",
    "U32": "<u4",
    "I32": "<i4",
    "U64": "<u8",
    "I64": "<i8",
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<c8",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


class _Tensor(NamedTuple):
    """An entry of the header. Offsets count from the header's end."""

    start: int
    stop: int
    dtype: str
    shape: tuple[int, ...]


class SafetensorsSource(Source):
    """A safetensors file. A key is the name of one tensor."""

    def open(self) -> None:
        size = self.file.stat.size
        head = self.file.read(0, _LENGTH_BYTES + 1)
        if head[_LENGTH_BYTES:] != b"{":
            raise ValueError("it does not begin like one")
        length = int.from_bytes(head[:_LENGTH_BYTES], "little")
        if length > HEADER_LIMIT:
            raise ValueError(f"its header claims {length:,} bytes, over the limit of {HEADER_LIMIT:,}")
        self._data_offset = _LENGTH_BYTES + length
        if self._data_offset > size:
            raise truncated(self.path, size, self._data_offset)
        header = json.loads(self.file.read(_LENGTH_BYTES, length).decode(), object_pairs_hook=_without_repeats)
        self._tensors = {name: _parse(name, entry) for name, entry in header.items() if name != "__metadata__"}
        end = self._data_offset + _packed_size(self._tensors)
        if end > size:
            raise truncated(self.path, size, end)
        if end < size:
            raise self.error(
                f"it has {size:,} bytes, but its header accounts for only {end:,}",
                "If more was appended to it, save all tensors with one call, or to a file each",
            )

    def children(self, group: Key) -> Iterable[str]:
        return () if group else self._tensors.keys()

    def locate(self, key: Key) -> Stored | None:
        if len(key) != 1 or (tensor := self._tensors.get(key[0])) is None:
            return None
        if tensor.dtype not in _DTYPES:
            raise self.error(
                f"its type {tensor.dtype} is not supported", f"Save it as one of {', '.join(_DTYPES)}", key
            )
        layout = Layout(dtype_from_text(_DTYPES[tensor.dtype]), tensor.shape)
        if layout.nbytes != tensor.stop - tensor.start:
            raise self.error(
                f"{tensor.dtype} of shape {tensor.shape} takes {layout.nbytes:,} bytes, "
                f"but the header gives it {tensor.stop - tensor.start:,}",
                "Copy, download or write the file again",
                key,
            )
        return self.plain(layout, self._data_offset + tensor.start, key)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict of a JSON object. Raises ValueError if it describes one tensor in two ways."""
    entries = dict(pairs)
    for name, entry in pairs if len(entries) < len(pairs) else ():
        if isinstance(entry, dict) and entry != entries[name]:
            raise ValueError(f"its header has two entries named {name!r}")
    return entries


def _parse(name: str, entry: Any) -> _Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]}:
            if all(type(n) is int and n >= 0 for n in (*shape, start, stop)) and start <= stop:
                return _Tensor(start, stop, dtype, tuple(shape))
    raise ValueError(f"its header lacks a valid type, shape or offsets for {name!r}")


def _packed_size(tensors: dict[str, _Tensor]) -> int:
    """Return the size of all tensors, checking that they have no gap and no overlap.

    The format allows neither, which exposes an offset that is wrong but inside the file.
    """
    end = 0
    for tensor, name in sorted(zip(tensors.values(), tensors, strict=True)):
        if tensor.start != end:
            raise ValueError(f"its header starts {name!r} at {tensor.start:,}, but the data before ends at {end:,}")
        end = tensor.stop
    return end
