"""Which samples each side of a `split` holds."""

from collections.abc import Sequence

import numpy as np

from loaderd.index.fingerprint import digest
from loaderd.index.labels import column_values
from loaderd.index.model import PartIndex
from loaderd.index.runs import Runs
from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive, permute
from loaderd.protocol.declaration import ColumnField, Declaration, Part, Split, parts_of, steps_of
from loaderd.protocol.parcel import parcel_bytes

SPLIT_UNITS = 2**22  # a longer dataset is split in runs of neighbours, so that a split's size stays bounded


def split_side(parts: Sequence[PartIndex], split: Split, whole: Runs) -> Runs:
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

    columns = [column_values(parts, whole, name) for name in split.by]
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


def groupings(declaration: Declaration, parts: Sequence[PartIndex]) -> list[dict[str, str]]:
    """Hash each part's columns that the declaration splits by. Fingerprints leave them out, as they do all labels."""
    names = {name for step in steps_of(declaration) if isinstance(step, Split) for name in step.by}

    def of_part(part: Part, indexed: PartIndex) -> dict[str, str]:
        # A field's own column, since its class numbers depend on the other parts.
        own = (spec.name for name, spec in part.fields.items() if name in names and isinstance(spec, ColumnField))
        return {name: digest([parcel_bytes(indexed.columns[name])]) for name in indexed.columns.keys() & {*names, *own}}

    return list(map(of_part, parts_of(declaration), parts))
