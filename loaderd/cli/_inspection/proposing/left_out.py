"""Name all that was found and is not in a declaration."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from loaderd.cli._inspection.grouping.series import Series
from loaderd.cli._inspection.wording import counted

KEYS_IN_A_LINE = 8


def left_out(found: Sequence[Series], chosen: Sequence[Series], tables: Iterable[str]) -> Iterator[str]:
    """Yield a note for each pattern of which values are not among the chosen ones, and for each of these tables."""
    own, surveyed = set(map(id, chosen)), set(map(id, found))
    # A table's series are other objects, with patterns of their own.
    listed = [series for series in chosen if id(series) not in surveyed]
    declared = {(file.path, series.key) for series in listed for _, file in series.files.members}
    keys: dict[str, list[str]] = defaultdict(list)
    for series in (series for series in found if id(series) not in own):
        members = series.files.members
        absent = sum((file.path, series.key) not in declared for _, file in members) if declared else len(members)
        if absent == len(members):
            keys[series.files.pattern].append("/".join(series.key))
        elif absent:
            yield f"Left out: {counted(absent, 'file')} of {series.place}, which the table does not list."
    for pattern, names in keys.items():
        for start in range(0, len(names), KEYS_IN_A_LINE):
            line = "; ".join(f"key {name}" for name in names[start : start + KEYS_IN_A_LINE] if name)
            yield f"Left out: {pattern}{', ' * bool(line)}{line}."
    yield from (f"Left out: the table {path}." for path in tables)
