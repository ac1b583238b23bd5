"""A declared dataset. It touches no file until it is used, since a trainer may not see the data that it trains on."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np

from loaderd.errors import DataError, LoaderError
from loaderd.protocol.declaration import (
    ColumnField,
    Concat,
    Declaration,
    FileField,
    Part,
    PathField,
    Split,
    Subset,
    Windows,
    parts_of,
)
from loaderd.protocol.job import Summary
from loaderd_client.argument_checks import integer, one_of
from loaderd_client.fields import Field, PathLike
from loaderd_client.tables import plain_table

if TYPE_CHECKING:
    from loaderd_client.in_process.dataset import IndexedDataset


@dataclass
class _FirstSight:
    """A part's fingerprint when it was first indexed. Everything derived from the part shares it."""

    fingerprint: str | None = None


class Dataset:
    """Made by `ld.dataset`. `len`, `[]`, `repr` and `column` index the data in this process, once."""

    def __init__(self, declaration: Declaration, sights: Sequence[_FirstSight], *, selects: bool = False) -> None:
        self._declaration, self._sights, self._selects = declaration, list(sights), selects
        self._view: IndexedDataset | None = None
        self._count: int | None = None  # from a daemon, which may see files that this process cannot

    def __len__(self) -> int:
        return self._count if self._view is None and self._count is not None else self._local().index.summary.count

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        """One sample. Random windows lie where they do in epoch 0 of seed 0."""
        if isinstance(index, slice | list):
            raise TypeError("a dataset takes one index; use subset() for several")
        view = self._local()
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"index {number} is out of range for a dataset of {len(self):,} samples")
        return view.sample(number % len(self))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._local().index.summary.count))

    def __repr__(self) -> str:
        try:
            return self._local().describe()
        except (LoaderError, ValueError, IndexError, ImportError) as error:  # debuggers and tracebacks call this
            return f"loaderd.Dataset with the fields {self._names()}, which cannot be indexed here: {error}"

    def __add__(self, other: Dataset) -> Dataset:
        if not isinstance(other, Dataset):
            return NotImplemented
        if set(self._names()) != set(other._names()):
            raise ValueError(f"added datasets need the same fields, not {self._names()} and {other._names()}")
        sides = (self._declaration, other._declaration)
        members = tuple(member for side in sides for member in (side.members if isinstance(side, Concat) else (side,)))
        return Dataset(Concat(members), self._sights + other._sights, selects=self._selects or other._selects)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None}

    def column(self, name: str) -> np.ndarray:
        """A placeholder or a column of the table, for every sample."""
        return self._local().column(name)

    def subset(self, indices: Sequence[int] | np.ndarray) -> Dataset:
        """These samples, in this order; or those where a boolean mask is True."""
        subset = _subset(self._declaration, indices)
        if self._view is not None:
            self._view.check(subset)
        return Dataset(subset, self._sights, selects=True)

    def split(self, fraction: float, seed: int = 0, by: str | Sequence[str] | None = None) -> tuple[Dataset, Dataset]:
        """That fraction of the samples, and the rest. Samples that agree on `by` stay on one side."""
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must be between 0 and 1, not {fraction!r}")
        names = () if by is None else (by,) if isinstance(by, str) else tuple(by)
        if not names and any(map(_has_overlapping_windows, parts_of(self._declaration))):
            raise ValueError(
                "the windows overlap, so a random split would put the same data on both sides. "
                "Pass by= a placeholder that names their files, or take ranges with subset()."
            )
        seed = integer("seed", seed) % 2**64
        sides = (Split(self._declaration, float(fraction), seed, names, is_rest) for is_rest in (False, True))
        first, rest = (Dataset(side, self._sights, selects=True) for side in sides)
        return first, rest

    def _names(self) -> list[str]:
        """The keys of a sample."""
        fields = parts_of(self._declaration)[0].fields
        masks = (f"{name}_mask" for name, spec in fields.items() if isinstance(spec, FileField) and spec.masked)
        return [*fields, *masks]

    def _confirm(self, summary: Summary) -> None:
        """Indices and splits mean other samples once files are added or removed, and validation data would leak."""
        parts = parts_of(self._declaration)
        for part, sight, found in zip(parts, self._sights, summary.part_fingerprints, strict=True):
            sight.fingerprint = sight.fingerprint or found
            if self._selects and sight.fingerprint != found:
                raise DataError(
                    part.root,
                    "samples were added or removed after this dataset was first used, so its selection has shifted",
                    "Declare the dataset again, and select from the new one",
                )
        self._count = summary.count

    def _local(self) -> IndexedDataset:
        if self._view is None:
            from loaderd_client.in_process.dataset import IndexedDataset

            view = IndexedDataset(self._declaration)
            self._confirm(view.index.summary)
            self._view = view
        return self._view


def dataset(
    table: Any = None,
    *,
    root: PathLike = ".",
    pair: Literal["name", "position"] = "name",
    fields: Mapping[str, Field] | None = None,
    **named_fields: Field,
) -> Dataset:
    """Declare samples that are made of these fields. `fields` takes names that clash with the other keywords."""
    for name, value in (("table", table), ("root", root), ("pair", pair), ("fields", fields)):
        if isinstance(value, Field):
            raise TypeError(f"a field needs a name, and one called {name!r} must be passed as fields={{'{name}': ...}}")
    if twice := named_fields.keys() & (fields or {}):
        raise ValueError(f"the field {twice.pop()!r} is given twice")
    given = {**(fields or {}), **named_fields}
    for name, field in given.items():
        if not isinstance(field, Field) or not isinstance(name, str):
            raise TypeError(f"{name!r} must name a field, such as ld.npy(...), not a {type(field).__name__}")
    specs = {name: field.spec for name, field in given.items()}
    for name, spec in specs.items():
        if isinstance(spec, PathField) and not isinstance(specs.get(spec.field), FileField):
            raise ValueError(f"ld.path({spec.field!r}) must name a field of this dataset that is read from files")
        if isinstance(spec, FileField) and spec.masked and f"{name}_mask" in specs:
            raise ValueError(f"the padded windows of '{name}' add '{name}_mask', so no field can have that name")
    if not specs or (table is None and all(isinstance(spec, ColumnField) for spec in specs.values())):
        raise ValueError("a dataset needs a field that is read from files, such as x=ld.npy('x_{id}.npy')")
    folder = os.path.abspath(os.path.expanduser(root))
    part = Part(folder, specs, plain_table(table, folder), one_of("pair", pair, ("name", "position")))
    return Dataset(part, [_FirstSight()])


def _subset(of: Declaration, indices: Sequence[int] | np.ndarray) -> Subset:
    if isinstance(indices, range) and indices.step == 1 and indices.start >= 0:
        first, length = ([indices.start], [len(indices)]) if indices else ([], [])
        return Subset(of, np.array(first, np.int64), np.array(length, np.int64), None)
    given = np.asarray(indices)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError(f"subset takes a sequence of integers or a boolean mask, not {indices!r:.80}")
    is_mask = given.dtype == bool
    starts = np.flatnonzero(given) if is_mask else given.astype(np.int64)
    return Subset(of, starts, np.ones(len(starts), np.int8), len(given) if is_mask else None)


def _has_overlapping_windows(part: Part) -> bool:
    operations = (op for spec in part.fields.values() if isinstance(spec, FileField) for op in spec.operations)
    return any(isinstance(op, Windows) and (op.stride or op.length) < op.length for op in operations)
