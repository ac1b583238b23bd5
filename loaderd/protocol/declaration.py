"""A dataset as its user declared it: plain data that names files and has touched none."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from loaderd.protocol.parcel import ADDED, portable

# A place inside a file, one name for each level.
Key = tuple[str, ...]
# Pillow's modes of one byte a channel. "P" gives a palette's indices, which is how segmentation masks hold classes.
IMAGE_CHANNELS = {"L": 1, "P": 1, "LA": 2, "RGB": 3, "YCbCr": 3, "HSV": 3, "RGBA": 4, "CMYK": 4}
NEAREST_MODES = ("P", None)  # whose values are never blended
# How a crop is resized. "premultiplied" is bilinear, with colours weighted by the last channel.
Filter = Literal["nearest", "bilinear", "premultiplied"]
# The option of an image field that has libjpeg-turbo decode its JPEG files. Any of the image operations sets it.
TURBO_OPTION = "turbo"
# The option of a table's field that says what to take from each row: a column and the members below it, or a key.
WITHIN_OPTION = "within"
# Set if the rows are to be decoded as files. Of Hugging Face's {"bytes", "path"} structs, only the bytes are then read.
ENCODED_OPTION = "encoded"


@portable
@dataclass(frozen=True)
class Pick:
    """The operation `field[index]`, which takes a part of each value."""

    index: Any


@portable
@dataclass(frozen=True)
class Rows:
    """The operation `field.rows()`, which makes a sample of each slice along `axis`.

    With a `name`, the row's number becomes a placeholder on which fields and the table can be paired.
    """

    axis: int
    name: str | None


@portable
@dataclass(frozen=True)
class Windows:
    """The operation that cuts windows of `length` along `axis`, one every `stride`, each moved by `shift`.

    `stride` is None for a single window at a random start. `edge` says whether a window that overhangs is dropped, or
    how it is padded.
    """

    length: int
    stride: int | None
    shift: int
    axis: int
    edge: str


@portable
@dataclass(frozen=True)
class RandomResizedCrop:
    """The operation that resizes a random box of an image to `size`."""

    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]
    filter: Filter


@portable
@dataclass(frozen=True)
class CenterCrop:
    """The operation that takes `size` from an image's centre, once its short side has been scaled to `resize`."""

    size: tuple[int, int]
    resize: int | None
    filter: Filter


@portable
@dataclass(frozen=True)
class RandomFlip:
    """The operation that mirrors an image, with the probability `p`."""

    p: float


@portable
@dataclass(frozen=True)
class ChannelsFirst:
    """The operation that turns `(height, width, channels)` into `(channels, height, width)`."""


@portable
@dataclass(frozen=True)
class DecodeAs:
    """The operation that reads a value's bytes as a file of this format, as in `ld.image(field)`."""

    format: str
    options: dict[str, Any]


Crop = RandomResizedCrop | CenterCrop
ImageOperation = Crop | RandomFlip | ChannelsFirst
Operation = Pick | Rows | Windows | DecodeAs | ImageOperation


@portable
@dataclass(frozen=True)
class Null:
    """Stands for `missing=None` in a field, whose own None means that it was given no such value."""


@portable
@dataclass(frozen=True)
class FileField:
    """A field that is read from files: their format, patterns for the path and the key, and operations to apply.

    `options` are the format's. One that is newer than wire protocol 1 is there only if the user has set it.
    """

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

    @property
    def counts_samples(self) -> bool:
        """Whether a value's shape decides how many samples it holds. A random window takes one."""
        return any(isinstance(step, Rows) or (isinstance(step, Windows) and step.stride) for step in self.operations)

    @property
    def is_encoded(self) -> bool:
        """Whether its values are files within its files."""
        return self._decoded_from > 0

    @property
    def has_picture_size(self) -> bool:
        """Whether it brings images to one size."""
        return bool(self.decoding.options.get("size")) or any(isinstance(step, Crop) for step in self.operations)

    @property
    def decoding(self) -> DecodeAs:
        """The format and options that give the field's values: its files', unless those hold encoded files."""
        steps = (step for step in reversed(self.operations) if isinstance(step, DecodeAs))
        return next(steps, DecodeAs(self.format, self.options))

    @property
    def decoded_operations(self) -> tuple[Operation, ...]:
        """The operations that apply to what `decoding` gives."""
        return self.operations[self._decoded_from :]

    def with_decoding_options(self, options: dict[str, Any]) -> FileField:
        """Return the field with these options added to those of `decoding`."""
        merged, at = replace(self.decoding, options=self.decoding.options | options), self._decoded_from
        if not at:
            return replace(self, options=merged.options)
        return replace(self, operations=(*self.operations[: at - 1], merged, *self.operations[at:]))

    @property
    def _decoded_from(self) -> int:
        return max((at + 1 for at, step in enumerate(self.operations) if isinstance(step, DecodeAs)), default=0)


@portable
@dataclass(frozen=True)
class ColumnField:
    """A field from `ld.column`: a placeholder or a column of the table, optionally encoded as class numbers."""

    name: str
    encode: bool
    classes: list[Any] | None
    dtype: str | None
    missing: Any


@portable
@dataclass(frozen=True)
class PathField:
    """A field from `ld.path`: the path of the file from which another field is read."""

    field: str


FieldSpec = FileField | ColumnField | PathField
TableColumns = dict[str, np.ndarray | list[Any]]


@portable
@dataclass(frozen=True)
class CsvTable:
    """A table from `ld.csv`: a file's path, and what is not to be guessed about it."""

    path: str
    columns: tuple[str, ...] | None = None
    separator: str | None = None
    quoted: bool | None = None


@portable
@dataclass(frozen=True)
class Part:
    """One call of `ld.dataset`. A table given as text is the path of a file."""

    root: str
    fields: dict[str, FieldSpec]
    table: TableColumns | CsvTable | str | None
    pair: str
    storage_options: dict[str, Any] | None = field(default=None, repr=False, metadata=ADDED)


@portable
@dataclass(frozen=True)
class Concat:
    """Datasets joined end to end with `+`."""

    members: tuple[Declaration, ...]


@portable
@dataclass(frozen=True)
class Mix(Concat):
    """The sources of `ld.mix`, of which an epoch draws `size` samples. None stands for the sum of their lengths."""

    weights: tuple[float, ...]
    size: int | None
    has_source_field: bool


@portable
@dataclass(frozen=True)
class Subset:
    """The samples that `subset` chose, as runs of consecutive ones. A negative start counts from the end."""

    of: Declaration
    starts: np.ndarray
    lengths: np.ndarray
    mask_length: int | None  # set if the runs came from a mask, which must be as long as the dataset


@portable
@dataclass(frozen=True)
class Split:
    """One part of a seeded random `split`: the first `fraction` of the samples, or with `rest` a later part.

    Samples that agree in the columns `by` stay in one part. Each part keeps the shares of the classes in `stratify`.
    """

    of: Declaration
    fraction: float
    seed: int
    by: tuple[str, ...]
    rest: bool
    stratify: str | None = field(default=None, metadata=ADDED)
    middle: tuple[float, ...] = field(default=(), metadata=ADDED)  # the fractions between the first and the last
    within_rest: int = field(default=0, metadata=ADDED)  # which of the later parts this is

    @property
    def part(self) -> int:
        """This part's number among all of them."""
        return self.rest + self.within_rest


@portable
@dataclass(frozen=True)
class Pack:
    """The rows of `length` that `pack` fills with samples. `pad` is a number, or a dict of one for each field."""

    of: Declaration
    length: int
    split: bool
    seed: int
    pad: Any


@portable
@dataclass(frozen=True)
class WithLengths:
    """A dataset whose index must know the lengths of these `fields`. Those of `reported` go to the loader."""

    of: Declaration
    fields: tuple[str, ...]
    reported: str | None


@portable
@dataclass(frozen=True)
class Postfix:
    """A declaration as a flat list, since reading one that is nested hundreds deep would overflow the stack.

    Each step's operands are left out of it, as `OPERAND`. They are the results of the steps before it.
    """

    steps: tuple[Step, ...]


Step = Part | Concat | Subset | Split | Pack | WithLengths
Declaration = Step | Postfix
OPERAND = Postfix(())
NESTING_LIMIT = 32
SEGMENT_IDS = "segment_ids"
PACKING_FIELDS = SEGMENT_IDS, "positions"
SOURCE_FIELD = "source"
NO_OPTIONS_WHEN_SHARED = (
    "a shared daemon reads buckets with its own endpoint and credentials, so it takes no storage_options. "
    "Leave them out, or leave out address= and LOADERD_ADDRESS to use a private one."
)


def parts_of(declaration: Declaration) -> list[Part]:
    """List every part of a declaration, in the order in which the index numbers them."""
    return [step for step in steps_of(declaration) if isinstance(step, Part)]


def steps_of(declaration: Declaration) -> list[Step]:
    """List a declaration's steps in postfix order."""
    if isinstance(declaration, Postfix):
        return list(declaration.steps)
    if isinstance(declaration, Part):
        return [declaration]
    if isinstance(declaration, Concat):
        steps = [step for member in declaration.members for step in steps_of(member)]
        return [*steps, replace(declaration, members=(OPERAND,) * len(declaration.members))]
    return [*steps_of(declaration.of), replace(declaration, of=OPERAND)]


def shallow(declaration: Declaration) -> Declaration:
    """Return the declaration, as a Postfix if it is nested too deeply."""
    return Postfix(tuple(steps_of(declaration))) if _depth(declaration) > NESTING_LIMIT else declaration


def map_parts(function: Callable[[Part], Part], declaration: Declaration) -> Declaration:
    """Return the declaration with the function applied to each of its parts."""
    if isinstance(declaration, Part):
        return function(declaration)
    if isinstance(declaration, Postfix):
        return Postfix(tuple(function(step) if isinstance(step, Part) else step for step in declaration.steps))
    if isinstance(declaration, Concat):
        return replace(declaration, members=tuple(map_parts(function, member) for member in declaration.members))
    return replace(declaration, of=map_parts(function, declaration.of))


def _depth(declaration: Declaration) -> int:
    if isinstance(declaration, Part | Postfix):
        return 0
    return 1 + max(map(_depth, declaration.members if isinstance(declaration, Concat) else [declaration.of]))
