"""Describe a list whose items each are one run of bytes: the lines of a text, or the rows of a ragged column."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from loaderd.arrays.layout import Layout

NULL = -1  # the size of a record that has no value
ANY_LENGTH = -1  # in a record's shape, as for `reshape`


class RecordForm(NamedTuple):
    """How a record's bytes become its value.

    - "bytes" stay as they are, and "text" is UTF-8.
    - An "array" has `dtype` and `shape`, whose first axis may be ANY_LENGTH. The shape () makes it a scalar.
    - "parsed" ones go through their format's `Source.record_parser`.
    """

    kind: Literal["bytes", "text", "array", "parsed"]
    dtype: str = ""  # from `dtype_to_text`
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Records:
    """Where each item of a list lies: in the file itself, or in a `stream` of decoded bytes.

    A stream is an array of uint8 with one axis, whose regions `Source.read` returns. It is decoded and cached a chunk
    at a time. No record spans two chunks, so a chunk may end in unused bytes.
    """

    starts: np.ndarray
    sizes: np.ndarray  # in bytes, or NULL
    form: RecordForm
    stream: Layout | None = None
    plan: Any = None  # plain data that `Source.read` needs and only `locate` finds out; it comes back as `Source.plan`
