"""Read samples of a declared dataset, field by field, each by the fastest route that gives the right values."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from loaderd.formats.values import CastError, cast, delivered
from loaderd.index.model import Column, FileTable, Index
from loaderd.index.runs import Runs
from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive
from loaderd.protocol.dtypes import native
from loaderd.worker.direct import Ranges, direct_reader
from loaderd.worker.files import OpenFiles
from loaderd.worker.sinks import Sink, Stacked
from loaderd.worker.values import ValueReader


class _Field:
    """One field of one part."""

    def __init__(self, table: FileTable, files: OpenFiles) -> None:
        self.table, self.direct, self.single = table, direct_reader(table, files), ValueReader(table, files)

    def samples(self, groups: np.ndarray, within: np.ndarray) -> np.ndarray:
        return np.asarray(self.table.first[groups] + within // self.table.repeat[groups])


class _Share(NamedTuple):
    """The samples of a batch that lie in one part."""

    fields: dict[str, _Field | Column]
    rows: np.ndarray
    groups: np.ndarray
    within: np.ndarray


class Located:
    """Some samples, and where they lie."""

    def __init__(self, indices: np.ndarray, shares: list[_Share], seed: int, epoch: int) -> None:
        self.indices, self.shares = indices, shares
        self._seed, self._epoch = seed, epoch

    def one_by_one(self, share: _Share, field: _Field, chosen: Any = slice(None)) -> Iterator[tuple[int, ...]]:
        """(row, group, sample, draw), in the order of the files so that a decoded chunk serves its neighbours."""
        rows, groups = share.rows[chosen], share.groups[chosen]
        samples = field.samples(groups, share.within[chosen])
        draws = derive(Purpose.WINDOW, self._seed, self._epoch, self.indices[rows])
        order = np.lexsort((samples, groups))
        return zip(*(array[order].tolist() for array in (rows, groups, samples, draws)), strict=True)


class DatasetReader:
    def __init__(self, index: Index, files: OpenFiles, names: Collection[str] | None = None) -> None:
        """`names` limits it to the fields that are wanted, themselves or for their masks and lengths."""
        files.close()  # one that was opened for an earlier index may have been replaced, even keeping its stamp
        self._index = index
        self.names = [
            name
            for name in index.parts[0].fields
            if names is None or {name, f"{name}_mask", f"{name}_length"} & {*names}
        ]
        self._parts = [
            {name: _Field(f, files) if isinstance(f, FileTable) else f for name, f in part.fields.items()}
            for part in index.parts
        ]

    def locate(self, indices: np.ndarray, seed: int, epoch: int) -> Located:
        parts, places = self._index.part_runs.locate(self._index.selection.at(indices))
        shares = []
        for part in np.unique(parts).tolist() if len(self._parts) > 1 else [0]:
            rows = np.flatnonzero(parts == part)
            shares.append(_Share(self._parts[part], rows, *self._index.parts[part].groups.locate(places[rows])))
        return Located(indices, shares, seed, epoch)

    def advise(self, located: Located, *, runs_are_advised: bool = False) -> None:
        """Ask the disk for what `read` will need."""
        for share in located.shares:
            for field in self._file_fields(share.fields):
                if runs_are_advised and isinstance(field.direct, Ranges):
                    others = field.direct.unlocated(share.groups)
                else:
                    others = field.direct.advise(share.groups, field.samples(share.groups, share.within))
                if others.any():
                    field.single.advise(sample[1:] for sample in located.one_by_one(share, field, others))

    def advise_runs(self, runs: Runs) -> None:
        """Ask for whole runs of samples, as far as they are plain ranges."""
        pieces = self._index.part_runs.take(self._index.selection.take(runs))
        parts, starts = self._index.part_runs.locate(pieces.starts)
        for part in np.unique(parts).tolist():
            all_groups = self._index.parts[part].groups
            own = all_groups.take(Runs.of(starts[parts == part], pieces.lengths[parts == part]))
            groups, within = all_groups.locate(own.starts)
            for field in self._file_fields(self._parts[part]):
                if isinstance(field.direct, Ranges):
                    firsts, lasts = field.samples(groups, within), field.samples(groups, within + own.lengths - 1)
                    field.direct.advise_runs(groups, firsts, lasts)

    def read(self, located: Located, sink: Sink) -> dict[str, Stacked | list[Any]]:
        """Each field as one array in `sink` where its samples allow that, and otherwise as their values."""
        columns: dict[str, Stacked | list[Any]] = {}
        for name in self.names:
            stacked = self._read_stacked(name, located, sink)
            columns |= self._read_values(name, located) if stacked is None else {name: stacked}
        return columns

    def sample(self, index: int, seed: int, epoch: int) -> dict[str, Any]:
        located = self.locate(np.array([index]), seed, epoch)
        return {key: values[0] for name in self.names for key, values in self._read_values(name, located).items()}

    def describe(self, index: int, name: str) -> str:
        """Where a sample's field comes from; or all of its fields, if no such one is read from files."""
        [share] = self.locate(np.array([index]), 0, 0).shares
        named = share.fields.get(name)
        places = [
            field.single.describe(share.groups.item(), field.samples(share.groups, share.within).item())
            for field in ([named] if isinstance(named, _Field) else self._file_fields(share.fields))
        ]
        return places[0] if isinstance(named, _Field) else f"sample {index}" + f" ({', '.join(places)})" * bool(places)

    def used_library(self) -> bool:
        """Whether anything was decoded since the last call."""
        readers = [field.single for part in self._parts for field in self._file_fields(part)]
        used = any(reader.used_library for reader in readers)
        for reader in readers:
            reader.used_library = False
        return used

    def _file_fields(self, fields: dict[str, _Field | Column]) -> list[_Field]:
        return [field for name in self.names if isinstance(field := fields[name], _Field)]

    def _read_stacked(self, name: str, located: Located, sink: Sink) -> Stacked | None:
        forms = {_form(share.fields[name], share.groups) for share in located.shares}
        if len(forms) > 1 or (form := forms.pop()) is None:
            return None
        stored_dtype, dtype, shape = form
        stacked, out = sink.allocate(dtype, (len(located.indices), *shape))
        stored = out if stored_dtype == dtype else np.empty(out.shape, stored_dtype)
        try:
            if all(_fill(share.fields[name], share, stored) for share in located.shares):
                if stored is not out:
                    out[...] = cast(stored, dtype)
                return stacked
        except CastError:
            pass  # reading one by one names the file
        sink.take_back(stacked)
        return None

    def _read_values(self, name: str, located: Located) -> dict[str, list[Any]]:
        values: list[Any] = [None] * len(located.indices)
        masks = values.copy()
        for share in located.shares:
            if isinstance(field := share.fields[name], Column):
                for row, value in zip(share.rows.tolist(), field.take(share.groups), strict=True):
                    values[row] = delivered(value)
            else:
                for row, group, sample, draw in located.one_by_one(share, field):
                    values[row], masks[row] = field.single.read(group, sample, draw)
        return {name: values} if masks[0] is None else {name: values, f"{name}_mask": masks}


def _form(field: _Field | Column, groups: np.ndarray) -> tuple[np.dtype, np.dtype, tuple[int, ...]] | None:
    """The stored dtype, the delivered dtype and the shape that these samples share."""
    if isinstance(field, Column):
        values = field.values
        return (values.dtype, values.dtype, values.shape[1:]) if isinstance(values, np.ndarray) else None
    layout, wanted = field.direct.form(groups), field.single.dtype
    if layout is None or layout.dtype is None or (wanted is not None and wanted.kind in "SU"):
        return None
    return layout.dtype, native(layout.dtype) if wanted is None else wanted, layout.shape


def _fill(field: _Field | Column, share: _Share, out: np.ndarray) -> bool:
    if isinstance(field, Column):
        out[share.rows] = field.take(share.groups)
        return True
    return field.direct.read(share.groups, field.samples(share.groups, share.within), out, share.rows)
