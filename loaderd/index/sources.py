"""Index the sources of a mixture, and check that their samples can share a batch."""

from collections.abc import Sequence

from loaderd.index.model import Column, FileTable, PartIndex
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


def _kind(field: FileTable | Column) -> str:
    """Name the type of a field's numbers. Returns "" if it has none, or only reading tells."""
    dtype = field.delivered.dtype if isinstance(field, FileTable) else getattr(field.values, "dtype", None)
    return native(dtype).name if dtype is not None and is_number(dtype) else ""


def _origin(field: FileTable | Column) -> str:
    return f" in {field.files[0]!r}" if isinstance(field, FileTable) else " in a table"
