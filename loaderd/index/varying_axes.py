"""Find the axes along which a field's samples differ, so that every batch can treat the field alike."""

from collections.abc import Collection, Sequence

from loaderd.index.lengths import FieldShapes
from loaderd.index.model import FileTable, PartIndex
from loaderd.protocol.declaration import PACKING_FIELDS

Axes = tuple[int, ...]


def varying_axes(parts: Sequence[PartIndex], measured: Collection[str], *, is_packed: bool) -> dict[str, Axes]:
    """Return the axes that vary, for the fields that have been measured or whose size the declaration fixes."""
    names = parts[0].fields
    if is_packed:
        return dict.fromkeys([*names, *PACKING_FIELDS], ())
    found = {name: _of_measured(parts, name) if name in measured else _of_pictures(parts, name) for name in names}
    return {name: axes for name, axes in found.items() if axes is not None}


def _of_pictures(parts: Sequence[PartIndex], name: str) -> Axes | None:
    fields = (part.fields[name] for part in parts)
    return () if all(isinstance(field, FileTable) and field.spec.has_picture_size for field in fields) else None


def _of_measured(parts: Sequence[PartIndex], name: str) -> Axes | None:
    """Find the axes in which a field's shapes differ. Returns None if the index does not know them, as for dicts."""
    layouts = (measured := FieldShapes(parts, name)).layouts
    if all(layout.dtype is None for layout in layouts):
        if not any(layout.shape for layout in layouts):
            return None
        if all(isinstance(field := part.fields[name], FileTable) and field.records for part in parts):
            return ()  # records' lists of numbers are arrays, so these hold text or the like
    shapes = {layout.shape for layout in layouts}
    if measured.axis:  # sounds: a mix of mono and stereo is no reason to round or join their channels
        shapes = {(1, shape[1]) if len(shape) == 2 else shape for shape in shapes}
    filled = shapes - {(0,)}  # [] does not say along which axis it is empty
    axes = tuple(axis for axis, sizes in enumerate(zip(*filled, strict=False)) if len(set(sizes)) > 1)
    return axes or (0,) * (len(shapes) > 1)
