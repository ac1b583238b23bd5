"""Decode a file that another file holds as a value, such as a JPEG in a column of bytes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from loaderd.arrays.casting import delivered
from loaderd.errors import DataError
from loaderd.formats.opening import open_source, reading
from loaderd.formats.records import Absent, BadValue
from loaderd.protocol.declaration import DecodeAs
from loaderd.storage.file import MemoryFile, Stat

NAME = "its encoded value"  # stands for the path in warnings


class EmbeddedFile:
    """Opens a value as a file. `value` is lazy, and a fault in it is a BadValue, since only the caller can name it."""

    def __init__(self, encoded: Any, how: DecodeAs) -> None:
        content = _content_of(delivered(encoded))
        file = MemoryFile(NAME, Stat(len(content), 0, 0, 0), content)
        call = partial(_call, how.format, file)
        source = call(open_source, how.format, NAME, how.options, file)
        stored = call(source.locate_existing, ())
        self.rate, self.warnings = stored.layout.rate, source.warnings
        self.value = source.lazy_value(stored, partial(call, source.read, ()), partial(call, source.read_picture, ()))


def _call(format: str, file: MemoryFile, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with reading(format, NAME, content=file):
            return function(*arguments)
    except DataError as error:
        raise BadValue(error.cause.replace("the file is", "it is"), error.remedy) from error


def _content_of(value: Any) -> bytes:
    """Return the bytes of a value, or of a Hugging Face struct."""
    if isinstance(value, dict) and "bytes" in value:
        if value["bytes"] is None and (path := value.get("path")):
            remedy = "Embed the files, or give the paths to ld.dataset as a table"
            raise BadValue(f"it holds no bytes, only the path {path!r}", remedy)
        value = value["bytes"]
    if value is None:
        raise Absent("it is null")
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8:
        return value.tobytes()
    if not isinstance(value, bytes | bytearray):
        remedy = "Pass a field of bytes, with .rows() if each row holds a file. For paths, use a table and a pattern"
        raise BadValue(f"it holds a {type(value).__name__}, not the bytes of a file", remedy)
    return bytes(value)
