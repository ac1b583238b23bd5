"""Index the rows of `pack`: check that the samples can be packed, and place them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loaderd.arrays.casting import CastError, cast
from loaderd.arrays.layout import Layout
from loaderd.errors import DataError
from loaderd.index.lengths import FieldShapes
from loaderd.index.model import NONE, FileTable, Packing, PartIndex, layout_to_text, narrowed, runs_of_parts
from loaderd.index.runs import Runs
from loaderd.order.packing import pack
from loaderd.protocol.declaration import Pack
from loaderd.protocol.dtypes import is_number


class _Step(NamedTuple):
    """The layout of one step along a field's first axis, and the place of a sample that has it."""

    layout: Layout
    place: int


class Packer:
    """Packs each operand of `pack` in turn. Their rows are numbered end to end, and so are their samples.

    All of a declaration's steps have the `length` and the `pad` of the `first`.
    """

    def __init__(self, parts: Sequence[PartIndex], first: Pack) -> None:
        self._length, self._pad = first.length, first.pad
        self._parts, self._shapes = parts, {name: FieldShapes(parts, name) for name in parts[0].fields}
        for name, shapes in self._shapes.items():
            _check_packable(name, shapes, parts)
        self._steps: dict[str, _Step] = {}
        self._operands: list[Runs] = []
        self._placed: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # samples, places and lengths
        self._samples = self._rows = 0

    @property
    def selection(self) -> Runs:
        """The samples of all operands, among the parts laid end to end."""
        return Runs.joined(self._operands).merged()

    def add(self, step: Pack, operand: Runs) -> Runs:
        """Pack these samples, and return the numbers of their rows."""
        lengths = self._common_lengths(operand)
        if not step.split and (too_long := np.flatnonzero(lengths > step.length)).size:
            raise ValueError(
                f"{len(too_long):,} sample(s) are longer than a row of {step.length:,}; the first is sample "
                f"{too_long[0]:,} with {lengths[too_long[0]]:,}. Pass split=True, cut the field with [:{step.length}], "
                f"or leave them out with ds.subset(ds.lengths(field) <= {step.length})."
            )
        samples, places, rows = pack(lengths, step.length, step.seed, split=step.split)
        self._placed.append((self._samples + samples, self._rows * step.length + places, lengths[samples]))
        self._operands.append(operand)
        self._samples, self._rows = self._samples + operand.count, self._rows + rows
        return Runs.of([self._rows - rows], [rows])

    def finish(self, rows: Runs) -> Packing:
        """Describe a dataset of these rows."""
        if not self._steps:
            raise ValueError("there is nothing to pack: the dataset has no samples, or only empty ones")
        samples, places, lengths = (narrowed(np.concatenate(each)) for each in zip(*self._placed, strict=True))
        fills = {name: _fill(name, self._pad, own.layout) for name, own in self._steps.items()}
        layouts = {name: layout_to_text(own.layout) for name, own in self._steps.items()}
        # As int64, since a search in narrower numbers would first widen them all.
        return Packing(self._length, rows, samples, places.astype(np.int64), lengths, layouts, fills)

    def _common_lengths(self, operand: Runs) -> np.ndarray:
        """Return the samples' lengths, on which their fields must agree."""
        (first, lengths), *others = ((name, self._lengths(name, operand)) for name in self._shapes)
        for name, own in others:
            for sample in np.flatnonzero(own != lengths)[:1]:
                raise ValueError(
                    f"pack cuts all fields alike, but in sample {sample:,} '{first}' has the length "
                    f"{lengths[sample]:,} and '{name}' has {own[sample]:,}. Declare a dataset without one of them."
                )
        return lengths

    def _lengths(self, name: str, operand: Runs) -> np.ndarray:
        shapes = self._shapes[name]
        numbers = shapes.numbers(operand)
        for sample in np.flatnonzero(numbers == NONE)[:1]:
            cause = f"sample {sample:,} of '{name}' cannot be read, so the rows cannot be laid out"
            remedy = (
                f"Read ds[{sample}] for the reason, or leave such samples out with ds.subset(ds.lengths(field) > 0)"
            )
            raise DataError(self._path(name, operand.at(sample)), cause, remedy)
        lengths = shapes.lengths(numbers)
        sample_with = np.full(len(shapes.layouts), NONE)
        sample_with[numbers] = np.arange(len(numbers))
        used = np.flatnonzero(sample_with != NONE)
        layouts = zip(map(shapes.layouts.__getitem__, used.tolist()), sample_with[used].tolist(), strict=True)
        found = {Layout(layout.dtype, layout.shape[1:]): sample for layout, sample in layouts if layout.shape[0]}
        for layout, sample in found.items():
            self._check_step(name, _Step(layout, int(operand.at(np.array(sample)))))
        return lengths

    def _check_step(self, name: str, step: _Step) -> None:
        """Raise unless this step holds numbers, and is like those of the field's other samples."""
        usual = self._steps.setdefault(name, step)
        if step.layout.dtype is None or not is_number(step.layout.dtype):
            cause = f"'{name}' holds a list or an array of other things than numbers, which cannot be packed"
            raise DataError(self._path(name, step.place), cause, "If it is a list of numbers, give the field a dtype=")
        if step.layout != usual.layout:
            own, other = (f"{each.layout.dtype} {each.layout.shape}" for each in (step, usual))
            cause = f"each step of '{name}' is {own}, but in {self._path(name, usual.place)} it is {other}"
            remedy = "Give the field a dtype= that holds both"
            if step.layout.shape != usual.layout.shape:
                remedy = "Only the first axis may differ. If that is a spare one, take it away with [0]"
            raise DataError(self._path(name, step.place), cause, remedy)

    def _path(self, name: str, place: int | np.ndarray) -> str:
        number, within = runs_of_parts(self._parts).locate(np.array(place))
        part = self._parts[int(number)]
        if isinstance(table := part.fields[name], FileTable):
            file = table.file[part.groups.locate(within)[0]]
            return table.spec.path if file == NONE else table.files[file]
        return "the table"


def _check_packable(name: str, shapes: FieldShapes, parts: Sequence[PartIndex]) -> None:
    """Raise ValueError if the field is declared in a way that gives no sequences."""
    for table in (part.tables[name] for part in parts if name in part.tables):
        if table.records and not table.spec.operations:
            raise ValueError(f"each sample of '{name}' is a whole file's rows. Add .rows() to pack those.")
    if shapes.axis and any(len(layout.shape) > 1 for layout in shapes.layouts):
        raise ValueError(
            f"pack joins samples along their first axis, and that of '{name}' is channels. Pass mono=True."
        )
    if not any(layout.shape for layout in shapes.layouts):
        raise ValueError(
            f"pack needs sequences of numbers, but each sample of '{name}' is one number, a text or an object. "
            "Leave the field out, or tokenise it first. A flat file of tokens is packed without .rows()."
        )


def _fill(name: str, pad: object, step: Layout) -> np.ndarray:
    assert step.dtype is not None
    try:
        return cast(np.asarray(pad.get(name, 0) if isinstance(pad, dict) else pad), step.dtype)
    except CastError as error:
        raise ValueError(
            f"pad cannot be used for '{name}': {error}. Give the field a wider dtype=, or its own pad."
        ) from None
