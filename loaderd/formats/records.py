"""Describe a list whose items each are one run of bytes: the lines of a text, or the rows of a ragged column."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.protocol.dtypes import dtype_from_text, dtype_to_text

NULL = -1  # the size of a record that has no value
ANY_LENGTH = -1  # in a record's shape, as for `reshape`
SAVE_AS_UTF8 = "Save it as UTF-8"


class BadValue(ValueError):
    """A value cannot be read. The caller knows its path and its row."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


class Absent(BadValue):
    """A record is null, or lacks the key. The field's `missing=` stands in for it."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "Give the field a missing= value, or leave those samples out")


class RecordForm(NamedTuple):
    """How a record's bytes become its value.

    - "bytes" stay as they are, and "text" is UTF-8.
    - An "array" has `dtype` and `shape`, whose first axis may be ANY_LENGTH. The shape () makes it a scalar.
    - "parsed" ones go through their format's `Source.record_parser`.
    """

    kind: Literal["bytes", "text", "array", "parsed"]
    dtype: str = ""  # from `dtype_to_text`
    shape: tuple[int, ...] = ()

    @property
    def is_ragged(self) -> bool:
        return self.shape[:1] == (ANY_LENGTH,)

    @property
    def step(self) -> Layout:
        """The layout of one step along a ragged array's first axis."""
        return Layout(dtype_from_text(self.dtype), self.shape[1:])

    def layout(self, size: int) -> Layout:
        """Return the layout of an array that takes so many bytes, rounded up to whole steps."""
        shape = (-(-size // self.step.nbytes), *self.shape[1:]) if self.is_ragged else self.shape
        return Layout(dtype_from_text(self.dtype), shape)


@dataclass(frozen=True)
class Records:
    """Where each item of a list lies: in the file itself, or in a `stream` of decoded bytes.

    A stream is an array, usually of uint8, whose regions `Source.read` returns. It is decoded and cached a chunk at a
    time. No record spans two chunks, so a chunk may end in unused bytes.
    """

    starts: np.ndarray
    sizes: np.ndarray  # in bytes, or NULL
    form: RecordForm
    stream: Layout | None = None
    plan: Any = None  # plain data that `Source.read` needs and only `locate` finds out; it comes back as `Source.plan`

    @staticmethod
    def of_rows(layout: Layout, offset: int | None) -> "Records":
        """Describe the rows of an array in C order, which lies at `offset` or else must be decoded."""
        assert layout.dtype is not None
        count, row = layout.shape[0], Layout(layout.dtype, layout.shape[1:])
        form = RecordForm("array", dtype_to_text(layout.dtype), row.shape)
        starts = (offset or 0) + row.nbytes * np.arange(count)
        return Records(starts, np.full(count, row.nbytes), form, layout if offset is None else None)


def decoded_text(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None


def not_utf8(error: UnicodeDecodeError) -> BadValue:
    return BadValue(f"it is not UTF-8 text: it holds the byte 0x{error.object[error.start]:02x}", SAVE_AS_UTF8)
