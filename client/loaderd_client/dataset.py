"""`ld.dataset` and the Dataset that it returns.

A dataset touches no file until it is used, since a trainer may not see the data that it trains on.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

import numpy as np

from loaderd.errors import DataError, LoaderError
from loaderd.protocol.declaration import (
    PACKING_FIELDS,
    ColumnField,
    Concat,
    Declaration,
    FileField,
    Pack,
    Part,
    PathField,
    Split,
    Subset,
    Windows,
    WithLengths,
    parts_of,
    shallow,
    steps_of,
)
from loaderd.protocol.requests import Summary
from loaderd.protocol.urls import plain_location, url_scheme
from loaderd.system.paths import absolute
from loaderd_client.argument_checks import check_fills, check_named_fields, integer, one_of
from loaderd_client.field_operations import Field
from loaderd_client.fields import PathLike
from loaderd_client.label_arguments import find_encoded, split_fractions
from loaderd_client.storage_options import plain_storage_options
from loaderd_client.table_input import plain_table

if TYPE_CHECKING:
    from loaderd_client.in_process.dataset import IndexedDataset

ROW_LIMIT = 2**31 - 1  # what `positions` can count


@dataclass
class _FirstSight:
    """What a part was like when it was first indexed. Every dataset derived from the part shares it."""

    fingerprint: str | None = None
    groupings: dict[str, str] = field(default_factory=dict)  # a digest of each column that it is split by


class Dataset:
    """Samples that are declared by where their values lie. Make one with `ld.dataset`, and read it with `ld.Loader`.

    `len`, `[]`, `repr`, `column`, `classes` and `lengths` index the data in this process. A dataset can be pickled.
    """

    def __init__(self, declaration: Declaration, sights: Sequence[_FirstSight], *, selects: bool = False) -> None:
        self._declaration, self._sights, self._selects = shallow(declaration), list(sights), selects
        self._view: IndexedDataset | None = None
        self._count: int | None = None  # from a daemon, which may see files that this process cannot

    def __len__(self) -> int:
        return self._count if self._view is None and self._count is not None else self._local().index.summary.count

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        """Read one sample, as a dict of NumPy values. Random windows lie where they do in epoch 0 of seed 0.

        Args:
            index: The sample's number. A negative one counts from the end.
        """
        self._require_numbered("indexed")
        if isinstance(index, slice | list):
            raise TypeError("a dataset takes one index; use subset() for several")
        view = self._local()
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"index {number} is out of range for a dataset of {len(self):,} samples")
        return view.sample(number % len(self))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._require_numbered("iterated without a Loader")
        return map(self.__getitem__, range(self._local().index.summary.count))

    def __repr__(self) -> str:
        """Describe the counts, the shapes and the files of the first samples, as a check of the pairing."""
        try:
            return self._local().describe()
        except (LoaderError, ValueError, IndexError, ImportError) as error:  # debuggers and tracebacks call this
            return f"loaderd.Dataset with the fields {self._names()}, which cannot be indexed here: {error}"

    def __add__(self, other: Dataset) -> Dataset:
        """Return a dataset of these samples and then the other's.

        Args:
            other: A dataset with the same field names.
        """
        if not isinstance(other, Dataset):
            return NotImplemented
        self._check_joinable(other, "added")
        sides = (self._declaration, other._declaration)
        members = tuple(member for side in sides for member in (side.members if isinstance(side, Concat) else (side,)))
        return Dataset(Concat(members), self._sights + other._sights, selects=self._selects or other._selects)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None}

    def column(self, name: str) -> np.ndarray:
        """Return one column's value for every sample, as an array.

        Args:
            name: A placeholder, a column of the table, or an `ld.column` field. A field from Parquet, Arrow, JSON or
                text files is read, and gives its values. Any other field gives the paths of its files.
        """
        self._require_unpacked("asked for a column")
        return self._local().column(name)

    def classes(self, name: str) -> list[Any]:
        """List an encoded column's values in the order of their codes, so that `classes[code]` names a sample's class.

        A subset or a part of a split has all the classes of the dataset that it came from.

        Args:
            name: An `ld.column` field that has `encode=True` or `classes=`, or else the column that it encodes.
        """
        field_name, specs = find_encoded(parts_of(self._declaration), name)
        return self._local().classes(field_name, specs)

    def lengths(self, field: str) -> np.ndarray:
        """Return each sample's size along a field's first axis, without decoding it. An unreadable one has 0.

        Args:
            field: The name of a field of arrays or lists. For audio, the size is in frames.
        """
        self._require_numbered("asked for lengths")
        self._check_measurable(field)
        if packed := self._pack_step():
            return np.full(len(self), packed.length)
        return self._indexed(WithLengths(self._declaration, (field,), field)).lengths(field)

    def pack(self, length: int, *, split: bool = True, seed: int = 0, pad: Any = 0) -> Dataset:
        """Return a dataset of rows of one length, filled with these samples in a shuffled order.

        All fields are packed alike, along their first axes. A row also has `segment_ids`, which number its samples from
        1 and are 0 in its padding, and `positions`, which count from 0 in each segment.

        Args:
            length: The length of a row.
            split: Cut a sample where a row ends. False keeps each whole, and refuses one that is longer than a row.
            seed: Decides which samples share a row.
            pad: What fills the rest of a row: a number, or a dict of them by field, in which 0 is the default.
        """
        self._require_unpacked("packed")
        if taken := {*self._names()} & {*PACKING_FIELDS}:
            raise ValueError(f"pack adds the field '{taken.pop()}', so no field can have that name")
        if (names := self._names()) != list(parts_of(self._declaration)[0].fields):
            raise ValueError("padded windows have one length and a mask, so they cannot be packed. Pack whole arrays.")
        check_fills(pad)
        check_named_fields("pad", pad, names)
        length, seed = integer("length", length, least=1, most=ROW_LIMIT), integer("seed", seed) % 2**64
        packed = Pack(self._declaration, length, bool(split), seed, copy(pad))
        return Dataset(packed, self._sights, selects=self._selects)

    def subset(self, indices: Sequence[int] | np.ndarray) -> Dataset:
        """Return a dataset of the chosen samples.

        Args:
            indices: Sample numbers, in the wanted order; a `range`; or a boolean mask.
        """
        self._require_numbered("subset")
        subset = _subset(self._declaration, indices)
        if self._view is not None:
            self._view.check(subset)
        return Dataset(subset, self._sights, selects=True)

    @overload
    def split(
        self, fraction: float, seed: int = 0, by: str | Sequence[str] | None = None, stratify: str | None = None
    ) -> tuple[Dataset, Dataset]: ...

    @overload
    def split(
        self,
        fraction: Sequence[float] | np.ndarray,
        seed: int = 0,
        by: str | Sequence[str] | None = None,
        stratify: str | None = None,
    ) -> tuple[Dataset, ...]: ...

    def split(
        self,
        fraction: float | Sequence[float] | np.ndarray,
        seed: int = 0,
        by: str | Sequence[str] | None = None,
        stratify: str | None = None,
    ) -> tuple[Dataset, ...]:
        """Split the samples at random into parts, each in its old order.

            train, validation, test = ds.split([0.8, 0.1, 0.1], stratify="label")

        Args:
            fraction: One fraction for each part, which sum to 1. A single number gives that fraction and the rest.
            seed: Decides the split.
            by: One or more placeholders or columns. Samples that agree on them stay in one part, so the fractions are
                met as nearly as whole groups allow. Overlapping windows can be split only this way.
            stratify: A placeholder, a column or a field of labels. Each part keeps the shares of its classes.
        """
        self._require_numbered("split")
        if by is not None or stratify is not None:
            self._require_unpacked("split by a column")
        first, *later = split_fractions(fraction)
        if not isinstance(stratify, str | None):
            raise TypeError(f"stratify takes the name of one column or field, not {stratify!r:.80}")
        names = () if by is None else (by,) if isinstance(by, str) else tuple(by)
        if not names and any(map(_has_overlapping_windows, parts_of(self._declaration))):
            raise ValueError(
                "the windows overlap, so a random split would put the same data on both sides. "
                "Pass by= a placeholder that names their files, or take ranges with subset()."
            )
        seed = integer("seed", seed) % 2**64
        if not later:
            return (self,)
        steps = (
            Split(self._declaration, first, seed, names, part > 0, stratify, tuple(later[:-1]), max(part - 1, 0))
            for part in range(1 + len(later))
        )
        return tuple(Dataset(step, self._sights, selects=True) for step in steps)

    def _names(self) -> list[str]:
        """List the keys of a sample."""
        fields = parts_of(self._declaration)[0].fields
        masks = (f"{name}_mask" for name, spec in fields.items() if isinstance(spec, FileField) and spec.masked)
        return [*fields, *masks, *(PACKING_FIELDS if self._pack_step() else ())]

    def _pack_step(self) -> Pack | None:
        """Return a step that packs the dataset, if one does. Any others have the same `length` and `pad`."""
        return next((step for step in steps_of(self._declaration) if isinstance(step, Pack)), None)

    def _require_numbered(self, action: str) -> None:
        """Raise if the samples have no fixed numbers, as in a mixture."""

    def _require_unpacked(self, action: str) -> None:
        self._require_numbered(action)
        if self._pack_step():
            raise ValueError(f"a packed dataset cannot be {action}, since a row holds several samples. Do that first.")

    def _check_joinable(self, other: Dataset, action: str) -> None:
        """Raise unless the other dataset's samples can stand beside these."""
        for each in self, other:
            each._require_numbered(action)
        if len(packings := {_packing_of(each._pack_step()) for each in (self, other)}) > 1:
            raise ValueError(
                f"{action} datasets must be packed alike, but one is {' and one '.join(sorted(packings))}. "
                "Call pack on each with the same length and pad, even on one whose samples have that length."
            )
        if set(self._names()) != set(other._names()):
            raise ValueError(f"{action} datasets need the same fields, not {self._names()} and {other._names()}")

    def _check_measurable(self, name: str) -> None:
        if name not in (fields := parts_of(self._declaration)[0].fields):
            raise ValueError(f"there is no field {name!r} to take lengths from; there are: {', '.join(fields)}")

    def _confirm(self, summary: Summary, groupings: Sequence[dict[str, str]]) -> None:
        """Note what indexing found, and refuse a selection whose samples have shifted.

        Indices and splits mean other samples once files are added or removed, and validation data would leak.
        """
        parts = parts_of(self._declaration)
        for part, sight, found in zip(parts, self._sights, summary.part_fingerprints, strict=True):
            sight.fingerprint = sight.fingerprint or found
            if self._selects and sight.fingerprint != found:
                raise DataError(
                    part.root,
                    "samples were added or removed after this dataset was first used, so its selection has shifted",
                    "Declare the dataset again, and select from the new one",
                )
        for part, sight, digests in zip(parts, self._sights, groupings, strict=False):  # the first release sends none
            for name, found in digests.items():
                if sight.groupings.setdefault(name, found) != found:
                    cause = f"the column '{name}' has changed since it was first used, so the split by it has shifted"
                    raise DataError(part.root, cause, "Declare the dataset again, and split the new one")
        self._count = summary.count

    def _local(self) -> IndexedDataset:
        self._view = self._view or self._indexed(self._declaration)
        return self._view

    def _indexed(self, declaration: Declaration) -> IndexedDataset:
        from loaderd_client.in_process.dataset import IndexedDataset

        view = IndexedDataset(declaration)
        self._confirm(view.index.summary, view.index.groupings)
        return view


def dataset(
    table: Any = None,
    *,
    root: PathLike = ".",
    pair: Literal["name", "position"] = "name",
    fields: Mapping[str, Field] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **named_fields: Field,
) -> Dataset:
    """Declare a dataset whose samples are made of the given fields. No file is touched yet.

        ld.dataset(x=ld.npy("x_{id}.npy"), y=ld.npy("y_{id}.npy"), root="data")

    Args:
        table: Selects and orders the samples: a dict of columns, a list of dicts, a DataFrame, an `ld.csv`, or the
            path of a CSV, Parquet, Arrow or JSON Lines file. Its columns fill the placeholders of the same name, and
            `ld.column` reads them.
        root: The folder that relative paths start from. It may be a URL: s3://, gs://, az://, http(s):// or file://.
        pair: "name" joins the fields on the text of their shared placeholders. "position" takes each field in its own
            order, and their totals must agree.
        fields: Fields by name, for names that clash with the other keywords.
        storage_options: obstore's options for a root in a bucket, such as `endpoint`, `region` or `skip_signature`.
        **named_fields: The fields, such as `x=ld.npy(...)`. Their names are the keys of a sample.
    """
    if isinstance(storage_options, Field):  # as released programs may have named one
        named_fields, storage_options = {"storage_options": storage_options, **named_fields}, None
    for name, value in (("table", table), ("root", root), ("pair", pair), ("fields", fields)):
        if isinstance(value, Field):
            raise TypeError(f"a field needs a name, and one called {name!r} must be passed as fields={{'{name}': ...}}")
    if twice := named_fields.keys() & (fields or {}):
        raise ValueError(f"the field {twice.pop()!r} is given twice")
    given = {**(fields or {}), **named_fields}
    for name, value in given.items():
        if not isinstance(value, Field) or not isinstance(name, str):
            raise TypeError(f"{name!r} must name a field, such as ld.npy(...), not a {type(value).__name__}")
    specs = {name: value.spec for name, value in given.items()}
    for name, spec in specs.items():
        if isinstance(spec, PathField) and not isinstance(specs.get(spec.field), FileField):
            raise ValueError(f"ld.path({spec.field!r}) must name a field of this dataset that is read from files")
        if isinstance(spec, FileField) and spec.masked and f"{name}_mask" in specs:
            raise ValueError(f"the padded windows of '{name}' add '{name}_mask', so no field can have that name")
    if not specs or (table is None and all(isinstance(spec, ColumnField) for spec in specs.values())):
        raise ValueError("a dataset needs a field that is read from files, such as x=ld.npy('x_{id}.npy')")
    folder = path if url_scheme(path := plain_location(os.fsdecode(root))) else absolute(os.path.expanduser(path))
    pairing, options = one_of("pair", pair, ("name", "position")), plain_storage_options(storage_options)
    return Dataset(Part(folder, specs, plain_table(table, folder), pairing, options), [_FirstSight()])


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


def _packing_of(step: Pack | None) -> str:
    if step is None:
        return "not packed"
    pad = dict(sorted(step.pad.items())) if isinstance(step.pad, dict) else step.pad
    return f"in rows of {step.length:,} with pad={pad}"


def _has_overlapping_windows(part: Part) -> bool:
    operations = (op for spec in part.fields.values() if isinstance(spec, FileField) for op in spec.operations)
    return any(isinstance(op, Windows) and (op.stride or op.length) < op.length for op in operations)
