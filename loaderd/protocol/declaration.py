"""A dataset as its user declared it: plain data that names files and has touched none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from loaderd.protocol.parcel import portable

# A place inside a file, one name for each level.
Key = tuple[str, ...]
# Pillow's modes of one byte a channel. "P" gives a palette's indices, which is how segmentation masks hold classes.
IMAGE_CHANNELS = {"L": 1, "P": 1, "LA": 2, "RGB": 3, "YCbCr": 3, "HSV": 3, "RGBA": 4, "CMYK": 4}


@portable
@dataclass(frozen=True)
class Pick:
    """`field[index]`."""

    index: Any


@portable
@dataclass(frozen=True)
class Rows:
    axis: int
    name: str | None


@portable
@dataclass(frozen=True)
class Windows:
    """`stride` is None for a single window at a random start."""

    length: int
    stride: int | None
    shift: int
    axis: int
    edge: str


Operation = Pick | Rows | Windows


@portable
@dataclass(frozen=True)
class FileField:
    format: str
    path: str
    key: Key
    options: dict[str, Any]
    dtype: str | None
    missing: Any
    operations: tuple[Operation, ...] = ()

    @property
    def masked(self) -> bool:
        """Whether samples come with a `<field>_mask`."""
        return any(isinstance(step, Windows) and step.edge != "drop" for step in self.operations)


@portable
@dataclass(frozen=True)
class ColumnField:
    name: str
    encode: bool
    classes: list[Any] | None
    dtype: str | None
    missing: Any


@portable
@dataclass(frozen=True)
class PathField:
    field: str


FieldSpec = FileField | ColumnField | PathField
TableColumns = dict[str, np.ndarray | list[Any]]


@portable
@dataclass(frozen=True)
class Part:
    """One call of `ld.dataset`. A table given as text is the path of a CSV file."""

    root: str
    fields: dict[str, FieldSpec]
    table: TableColumns | str | None
    pair: str


@portable
@dataclass(frozen=True)
class Concat:
    members: tuple[Declaration, ...]


@portable
@dataclass(frozen=True)
class Subset:
    """Runs of consecutive samples. A negative start counts from the end."""

    of: Declaration
    starts: np.ndarray
    lengths: np.ndarray
    mask_length: int | None  # set if the runs came from a mask, which must be as long as the dataset


@portable
@dataclass(frozen=True)
class Split:
    of: Declaration
    fraction: float
    seed: int
    by: tuple[str, ...]
    rest: bool


Declaration = Part | Concat | Subset | Split


def parts_of(declaration: Declaration) -> list[Part]:
    """Every part, in the order in which the index numbers them."""
    if isinstance(declaration, Part):
        return [declaration]
    if isinstance(declaration, Concat):
        return [part for member in declaration.members for part in parts_of(member)]
    return parts_of(declaration.of)
