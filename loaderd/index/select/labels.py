"""Look up a named column over a dataset's samples: a placeholder, a column of the table, or a field's values."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from loaderd.formats.registry import FORMATS
from loaderd.index.class_codes import encoded_alone, encoded_fields
from loaderd.index.fingerprint import digest
from loaderd.index.model import Column, FileTable, PartIndex, Texts, runs_of_parts
from loaderd.index.runs import Runs, expand
from loaderd.protocol.declaration import ColumnField, Declaration, Split, Windows, parts_of, steps_of
from loaderd.protocol.parcel import parcel_bytes
from loaderd.storage.byte_runs import end_to_end

# A field of these looks like a column, so nobody who names one means its paths.
CELL_FORMATS = ("parquet", "arrow", "jsonl", "json", "text")
MOST_LABELS = 10**8  # of one field, all of which are held in memory
MOST_LABEL_BYTES = 1024  # to judge by the first few
LABELS_JUDGED = 16

Values = np.ndarray | list[Any]
# Reads these samples of a part's only field, as they are delivered. That takes `read/`, which is a later layer.
ReadField = Callable[[PartIndex, np.ndarray], Column]


class Labelled(NamedTuple):
    """Samples in runs that each have one value: run r has `values[codes[r]]`. Every value is in use, and may recur."""

    runs: Runs
    codes: np.ndarray
    values: Values


class Labels:
    """Finds the columns of a declaration's parts by name. It reads a field that lies in files once, and all of it."""

    def __init__(self, declaration: Declaration, parts: Sequence[PartIndex], read: ReadField) -> None:
        self._declaration, self._declared, self._parts, self._read = declaration, parts_of(declaration), parts, read
        self._part_runs = runs_of_parts(parts)
        self._fields_read: list[dict[str, tuple[np.ndarray, Column]]] = [{} for _ in parts]

    def for_split(self, split: Split, operand: slice) -> Self:
        """Return labels in which the `operand`, the parts that are split, has the class codes that it has alone."""
        declared = self._declared[operand]
        if all(encoded_fields(part).keys().isdisjoint(split.by) for part in declared):
            return self
        labels, parts = copy(self), list(self._parts)
        parts[operand] = encoded_alone(declared, parts[operand])
        labels._parts = parts
        return labels

    def over(self, selection: Runs, name: str, *, as_classes: bool = False) -> Labelled:
        """Look up `name` for the selected samples. A placeholder or a table's column comes before a field.

        A field of files gives its paths, unless it looks like a column. With `as_classes` it always gives its values,
        and an encoded field gives what its codes stand for, since those change as datasets are added.
        """
        parts = self._part_runs.locate(self._part_runs.take(selection).starts)[0]
        numbers = np.flatnonzero(np.bincount(parts, minlength=1)).tolist() or [0]
        lengths, columns = zip(*(self._column(number, name, as_classes) for number in numbers), strict=True)
        starts = [end_to_end(own)[:-1] + self._part_runs.starts[at] for at, own in zip(numbers, lengths, strict=True)]
        # The parts in between hold no selected sample, so the run before each such gap may as well cover it.
        stretches = np.concatenate([[0], np.concatenate(starts)[1:], [self._part_runs.count]])
        every = Runs(stretches[:-1], stretches)
        runs = every.take(selection)
        return Labelled(runs, *_in_use(columns, every.locate(runs.starts)[0]))

    def groupings(self) -> list[dict[str, str]]:
        """Hash each part's columns that the selection is split by. Fingerprints leave them out, as they do all labels.

        Call it after selecting, which reads the fields among them.
        """
        splits = [step for step in steps_of(self._declaration) if isinstance(step, Split)]
        names = {name for split in splits for name in (*split.by, split.stratify)}
        found = []
        for declared, part, read in zip(self._declared, self._parts, self._fields_read, strict=True):
            # A field's own column, since its class numbers depend on the other parts.
            specs = declared.fields.items()
            own = (spec.name for name, spec in specs if name in names and isinstance(spec, ColumnField))
            used = sorted(part.columns.keys() & {*names, *own})
            columns = {name: digest([parcel_bytes(part.columns[name])]) for name in used}
            found.append(columns | {name: digest(_contents(column)) for name, (_, column) in read.items()})
        return found

    def _column(self, number: int, name: str, as_classes: bool) -> tuple[np.ndarray, Column]:
        """Divide a part into runs of samples. Returns their lengths, and a Column with a value for each."""
        part, spec, read = self._parts[number], self._declared[number].fields.get(name), self._fields_read[number]
        if as_classes and name not in part.columns and isinstance(spec, ColumnField) and spec.encode:
            name = spec.name
        found = part.columns.get(name) or part.fields.get(name)
        if found is None:
            raise ValueError(f"there is no column '{name}'; there are: {', '.join({**part.columns, **part.fields})}")
        if isinstance(found, Column):
            return part.groups.lengths, found
        if not as_classes and found.spec.format not in CELL_FORMATS:
            return part.groups.lengths, Column(found.file, found.files)
        if name not in read:
            read[name] = self._read_field(replace(part, fields={name: found}))
        return read[name]

    def _read_field(self, part: PartIndex) -> tuple[np.ndarray, Column]:
        """Read each value of a part's only field once, however many samples share it."""
        [(name, table)] = part.tables.items()
        repeat = table.repeat.astype(np.int64)
        counts = -(-part.groups.lengths // repeat)
        if not (problem := _why_no_labels(table, int(counts.sum()))):
            group, nth = expand(counts)
            samples = part.groups.starts[group] + nth * repeat[group]
            first = self._read(part, samples[:LABELS_JUDGED])
            if sum(map(_size, first.take(np.arange(len(first.codes))))) <= MOST_LABEL_BYTES * len(first.codes):
                return np.diff(samples, append=part.groups.count), self._read(part, samples)
            problem = f"its values take over {MOST_LABEL_BYTES:,} bytes each"
        raise ValueError(
            f"the field '{name}' cannot serve as a column, since {problem}. "
            "Name a placeholder, a column of the table, or a field of labels."
        )


def _why_no_labels(table: FileTable, count: int) -> str:
    """Say why a field's values are not to be read as labels, if the index tells."""
    if FORMATS[table.spec.decoding.format].medium:
        return "it holds pictures or sounds"
    if any(isinstance(step, Windows) and step.stride is None for step in table.spec.operations):
        return "its random windows differ from epoch to epoch"
    if table.delivered.nbytes > MOST_LABEL_BYTES:
        return f"its values take over {MOST_LABEL_BYTES:,} bytes each"
    return f"it has {count:,} values, and the limit is {MOST_LABELS:,}" if count > MOST_LABELS else ""


def _size(value: Any) -> int:
    return value.nbytes if isinstance(value, np.ndarray) else len(value if isinstance(value, bytes) else str(value))


def _in_use(columns: Sequence[Column], places: np.ndarray) -> tuple[np.ndarray, Values]:
    """Lay columns end to end and take these places of theirs. Returns codes, and the values that they use."""
    firsts = end_to_end([len(column.values) + 1 for column in columns]) + 1  # each has room for NONE before it
    codes = np.concatenate([own.codes.astype(np.int64) + at for own, at in zip(columns, firsts, strict=False)])[places]
    is_used = np.zeros(firsts[-1], bool)
    is_used[codes] = True
    used = [np.flatnonzero(is_used[start:stop]) - 1 for start, stop in pairwise(firsts - 1)]
    values = [Column(own, column.values).take(np.arange(len(own))) for own, column in zip(used, columns, strict=True)]
    return np.cumsum(is_used)[codes] - 1, joined(values)


def joined(pieces: Sequence[Values]) -> Values:
    """Lay values end to end: in an array if all are in arrays of one kind, or else in a list."""
    kinds = {(piece.dtype, piece.shape[1:]) if isinstance(piece, np.ndarray) else None for piece in pieces}
    return np.concatenate(pieces) if len(kinds) == 1 and None not in kinds else list(chain(*pieces))


def _contents(column: Column) -> Iterator[str | bytes | np.ndarray]:
    yield column.codes
    if isinstance(values := column.values, np.ndarray):
        yield values.tobytes()
    else:
        yield from values.encoded() if isinstance(values, Texts) else (repr(plain(value)) for value in values)


def plain(value: Any) -> Any:
    """Turn NumPy's values into Python's, whose text does not depend on NumPy's version."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
