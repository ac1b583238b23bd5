"""Find Hive partitions: folders called key=value, which hold a column that the files themselves lack."""

import re
from collections.abc import Iterable, Sequence

from loaderd.cli._inspection.grouping.name_patterns import Family, NameSegment, partition_key

_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def with_partitions(family: Family, others: Sequence[Family]) -> tuple[Family, dict[int, str]]:
    """Make an id of each partition's whole value, and return their keys by segment.

    A partition with one value stays literal text if the pattern would otherwise match another family's files.
    """
    keys = {}
    for at in range(len(family.segments) - 2):  # the last two are the stem and the extension
        if key := partition_key(name[at] for name in family.names):
            segments = (*family.segments[:at], NameSegment(f"{key}=", ""), *family.segments[at + 1 :])
            wider = Family(segments, family.names)
            is_varying = family.segments[at].suffix is not None
            if is_varying or not any(wider.matches(name) for other in others for name in other.names):
                family, keys[at] = wider, key
    return family, keys


def placeholders_of(family: Family, keys: dict[int, str]) -> dict[str, str | None]:
    """Name a family's placeholders in their order, each with the key of its partition, if it is one."""
    named: dict[str, str | None] = {}
    for at, segment in enumerate(family.segments[:-1]):
        if segment.suffix is not None:
            usual = "id" if at == len(family.segments) - 2 else "folder"
            key = keys.get(at)
            named[_unused(key if key and _PLAIN_NAME.fullmatch(key) else usual, named)] = key
    return named


def _unused(name: str, taken: Iterable[str]) -> str:
    while name in taken:
        name += "_"
    return name
