"""Which of the parts' samples a dataset holds after `+`, `subset` and `split`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loaderd.index.fingerprint import digest
from loaderd.index.model import Column, FileTable, PartIndex
from loaderd.index.runs import Runs
from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive, permute
from loaderd.protocol.declaration import ColumnField, Concat, Declaration, Part, Split, Subset, parts_of, steps_of
from loaderd.protocol.parcel import parcel_bytes

# A field of these looks like a column, so nobody who names one means its paths.
CELL_FORMATS = ("parquet", "arrow", "jsonl", "json", "text")
SPLIT_UNITS = 2**22  # a longer dataset is split in runs of neighbours, so that a split's size stays bounded


class Selector:
    """Evaluates `+`, `subset` and `split` to runs of sample numbers.

    Samples are numbered through the parts laid end to end, and so are groups.
    """

    def __init__(self, parts: Sequence[PartIndex]) -> None:
        self._parts = parts
        self.part_runs = Runs.end_to_end([part.groups.count for part in parts])

    def select(self, declaration: Declaration) -> Runs:
        """Return the samples that a declaration holds, in its order."""
        stack: list[Runs] = []
        whole_parts = zip(self.part_runs.starts, self.part_runs.lengths, strict=True)
        for step in steps_of(declaration):
            if isinstance(step, Part):
                start, count = next(whole_parts)
                stack.append(Runs.of([start], [count]))
            elif isinstance(step, Concat):
                members = stack[-len(step.members) :]
                starts, lengths = zip(*((member.starts, member.lengths) for member in members), strict=True)
                stack[-len(members) :] = [Runs.of(np.concatenate(starts), np.concatenate(lengths))]
            elif isinstance(step, Subset):
                stack[-1] = stack[-1].take(subset_places(step, stack[-1].count)).merged()
            elif isinstance(step, Split):
                stack[-1] = self._split(step, stack[-1]).merged()
        return stack.pop()

    def values(self, selection: Runs, name: str) -> tuple[list[Any], Runs]:
        """Look up the column `name` over `selection`. Returns values, and the run of samples that has each."""
        groups = Runs.end_to_end(np.concatenate([part.groups.lengths for part in self._parts]))
        pieces = groups.take(selection)
        values = [value for part in self._parts for value in _listed(column_named(part, name), part)]
        return [values[group] for group in groups.locate(pieces.starts)[0].tolist()], pieces

    def _split(self, split: Split, whole: Runs) -> Runs:
        """Select one side of a split: random samples, or with `by` whole random groups, to about the fraction."""
        key, wanted = derive(Purpose.SPLIT, split.seed), round(split.fraction * whole.count)
        if not whole.count:
            return whole
        if not split.by:
            unit = -(-whole.count // SPLIT_UNITS)
            starts = np.arange(0, whole.count, unit)
            lengths = np.minimum(unit, whole.count - starts)
            drawn = permute(np.arange(len(starts)), len(starts), key)
            chosen = np.empty_like(lengths)
            chosen[drawn] = np.diff(np.minimum(np.cumsum(lengths[drawn]), wanted), prepend=0)
            return whole.take(Runs.of(starts + chosen, lengths - chosen) if split.rest else Runs.of(starts, chosen))

        columns = [self.values(whole, name) for name in split.by]
        pieces = columns[0][1]
        # As text, so that the same speaker in a CSV and in a file name stays one group.
        labels = ["\0".join(map(str, values)) for values in zip(*(values for values, _ in columns), strict=True)]
        numbers = {label: number for number, label in enumerate(sorted(set(labels)))}
        if len(numbers) < 2:
            raise ValueError(f"all samples have the same {' and '.join(split.by)}, so they cannot be split by it")
        group = permute(np.array([numbers[label] for label in labels]), len(numbers), key)
        sizes = np.cumsum(np.bincount(group, pieces.lengths))[:-1]  # neither side may be empty
        kept = (group <= np.argmin(np.abs(sizes - wanted))) != split.rest
        return Runs.of(pieces.starts[kept], pieces.lengths[kept])


def subset_places(subset: Subset, count: int) -> Runs:
    """Turn a subset into runs of places among `count` samples. Raises IndexError if an index or mask does not fit."""
    if subset.mask_length not in (None, count):
        raise IndexError(f"subset got a mask of {subset.mask_length:,} for a dataset of {count:,} samples")
    starts = np.where(subset.starts < 0, subset.starts + count, subset.starts)
    for run in np.flatnonzero((starts < 0) | (starts + subset.lengths > count))[:1]:
        index = subset.starts[run] if starts[run] < 0 else max(starts[run], count)
        raise IndexError(f"subset got the index {index} for a dataset of {count:,} samples")
    return Runs.of(starts, subset.lengths)


def groupings(declaration: Declaration, parts: Sequence[PartIndex]) -> list[dict[str, str]]:
    """Hash each part's columns that the declaration splits by. Fingerprints leave them out, as they do all labels."""
    names = {name for step in steps_of(declaration) if isinstance(step, Split) for name in step.by}

    def of_part(part: Part, indexed: PartIndex) -> dict[str, str]:
        # A field's own column, since its class numbers depend on the other parts.
        own = (spec.name for name, spec in part.fields.items() if name in names and isinstance(spec, ColumnField))
        return {name: digest([parcel_bytes(indexed.columns[name])]) for name in indexed.columns.keys() & {*names, *own}}

    return list(map(of_part, parts_of(declaration), parts))


def column_named(part: PartIndex, name: str) -> Column:
    """Find a placeholder or table column by name; failing that, a field's values, or its paths if it reads files."""
    found = part.columns.get(name) or part.fields.get(name)
    if found is None:
        raise ValueError(f"there is no column '{name}'; there are: {', '.join({**part.columns, **part.fields})}")
    if isinstance(found, FileTable) and found.spec.format in CELL_FORMATS:
        raise ValueError(
            f"'{name}' is a field, whose values are read only with their samples. To select or split by them, give "
            "ld.dataset a table that has them: the file itself with pair='position', or a DataFrame of files and rows."
        )
    return Column(found.file, found.files) if isinstance(found, FileTable) else found


def _listed(column: Column, part: PartIndex) -> list[Any]:
    return list(column.take(np.arange(len(part.groups.starts))))
