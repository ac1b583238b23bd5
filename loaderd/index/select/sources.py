"""Index the sources of a mixture, and check that the samples of several datasets can share a batch."""

from collections.abc import Iterator, Sequence

from loaderd.index.model import Column, FileTable, PartIndex, layout_from_text
from loaderd.index.runs import Runs
from loaderd.order.mixing import Mixture
from loaderd.protocol.declaration import Mix
from loaderd.protocol.dtypes import is_number, native


def mixture_of(step: Mix, sources: Sequence[Runs], parts: Sequence[PartIndex]) -> Mixture:
    """Lay out these sources. Raises ValueError if one is empty, or if they differ in a field's type."""
    if 0 in (lengths := [source.count for source in sources]):
        raise ValueError(f"source {lengths.index(0)} of the mixture, counted from 0, has no samples. Leave it out.")
    for name in parts[0].fields:
        kinds = {kind: field for part in parts if (kind := _kind(field := part.fields[name]))}
        if len(kinds) > 1:
            found = " and ".join(kind + _origin(field) for kind, field in kinds.items())
            raise ValueError(f"the sources of a mixture must be alike, but '{name}' holds {found}. Give it a dtype=.")
    return Mixture.of(lengths, step.weights)


def rate_mismatches(parts: Sequence[PartIndex]) -> Iterator[str]:
    """Describe each field whose sounds have another sample rate in one part than in another."""
    for name in parts[0].fields:
        rates = {rate: table for part in parts if (table := part.tables.get(name)) and (rate := _rate(table))}
        if len(rates) > 1:
            found = " and ".join(f"{rate} Hz{_origin(table)}" for rate, table in rates.items())
            yield f"'{name}' has the sample rates {found}. Pass rate= to resample them all."


def _rate(table: FileTable) -> int:
    layouts = (table.records and table.records.shapes) or table.layouts
    return layout_from_text(layouts[0]).rate if layouts else 0


def _kind(field: FileTable | Column) -> str:
    """Name the type of a field's numbers. Returns "" if it has none, or only reading tells."""
    dtype = field.delivered.dtype if isinstance(field, FileTable) else getattr(field.values, "dtype", None)
    return native(dtype).name if dtype is not None and is_number(dtype) else ""


def _origin(field: FileTable | Column) -> str:
    return f" in {field.files[0]!r}" if isinstance(field, FileTable) else " in a table"
