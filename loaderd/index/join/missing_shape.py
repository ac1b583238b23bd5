"""Decide whether a scalar `missing=` has a shape to fill. Where samples differ in shape, any would be invented."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from loaderd.errors import DataError
from loaderd.formats.records import RecordForm
from loaderd.index.join.counting import CountedEntries
from loaderd.index.match.entries import Entries
from loaderd.index.match.query import MatchContext
from loaderd.index.model import NONE
from loaderd.protocol.declaration import Pick
from loaderd.storage.concurrent_calls import ConcurrentCalls

FILES_OPENED = 256  # of an unscanned field, spread evenly over it
FEW_SAMPLES = 2
MISSING_REMEDY = "Give missing= a whole array, such as an empty one, or None; or leave those samples out with a table"

Shapes = dict[int, tuple[int, ...]]  # of samples, by group


def check_missing_shape(field: CountedEntries, fields: Sequence[CountedEntries], context: MatchContext) -> str:
    """Return why the field's absent samples have no shape, and warn of that. Returns "" if they have one."""
    entries, is_absent = field.entries, field.entries.file == NONE
    if not (is_absent.any() and _is_scalar(entries.spec.missing)):
        return ""
    own = _shapes(field, _telling(field, np.flatnonzero(~is_absent)))
    others = (other for other in fields if other is not field)
    variation = _variation(field, own)
    if not (problem := variation or _link(own, _spread(np.flatnonzero(is_absent)), others)):
        return ""
    is_refused = variation or len(own) <= FEW_SAMPLES  # more that agree may well have a fixed shape
    verb = "has no shape to fill" if is_refused else "may fill the wrong shape"
    cause = f"its missing= {verb} for the {is_absent.sum():,} absent value(s), since {problem}"
    context.warnings.append(str(entries.error(int(is_absent.argmax()), cause, MISSING_REMEDY)))
    return cause if is_refused else ""


def ragged_problem(entries: Entries) -> str:
    """Return why a null has no shape, among values whose shapes the index has not seen. Returns "" if it has one."""
    records, spec = entries.records, entries.spec
    if spec.is_encoded:
        may_vary = not spec.has_picture_size
    else:
        is_indexed = any(isinstance(step, Pick) and isinstance(step.index, int) for step in spec.operations)
        forms = records.forms if records and not (records.steps or is_indexed) else ()
        may_vary = any(RecordForm(*form).is_ragged for form in forms)
    return "its missing= has no shape to fill, since the rows may differ" * (may_vary and _is_scalar(spec.missing))


def _is_scalar(missing: object) -> bool:
    return np.isscalar(missing) or getattr(missing, "shape", None) == ()


def _variation(field: CountedEntries, shapes: Shapes) -> str:
    """Describe two of the field's samples that differ in shape, if there are any."""
    by_shape = {shape: group for group, shape in reversed(shapes.items())}
    described = [f"{shape} in {field.entries.place(group)}" for shape, group in by_shape.items()]
    return f"the field's samples differ: {described[-1]}, {described[0]}" if len(described) > 1 else ""


def _link(own: Shapes, absent: list[int], others: Iterable[CountedEntries]) -> str:
    """Describe another field's axis that this one matches wherever it is present, but that is different elsewhere."""
    if not (lengths := {length for shape in own.values() for length in shape}):
        return ""
    for other in others:
        present = _shapes(other, list(own))
        for axis in range(min(map(len, present.values()), default=0)):
            if len(shared := {shape[axis] for shape in present.values()}) == 1 and shared <= lengths:
                for shape in _shapes(other, absent).values():
                    if not shared.issuperset(shape[axis : axis + 1]):
                        return f"the field's length seems to follow that of '{other.entries.name}', which varies"
    return ""


def _telling(field: CountedEntries, groups: np.ndarray) -> list[int]:
    """Choose groups that show the field's shapes: some from all over, and one for each layout in the index."""
    _, firsts = np.unique(field.entries.layout[groups], return_index=True)
    return sorted({*_spread(groups), *groups[firsts].tolist()})


def _spread(groups: np.ndarray) -> list[int]:
    return list(groups[np.linspace(0, len(groups) - 1, min(len(groups), FILES_OPENED)).astype(int)].tolist())


def _shapes(field: CountedEntries, groups: list[int]) -> Shapes:
    def shape_of(group: int) -> tuple[int, ...] | None:
        with suppress(DataError):  # reading will report it
            return None if field.entries.file[group] == NONE else field.sample_layout(group).shape
        return None

    found = zip(groups, ConcurrentCalls().map(shape_of, groups), strict=True)
    return {group: shape for group, shape in found if shape is not None}
