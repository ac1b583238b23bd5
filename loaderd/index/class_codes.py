"""Number the classes of encoded fields. The codes span all parts, so they shift when a dataset with others is added."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from loaderd.index.join.columns import class_numbers, column_field
from loaderd.index.match.table import Table
from loaderd.index.model import Column, PartIndex
from loaderd.protocol.declaration import ColumnField, Part


def encoded_fields(part: Part) -> dict[str, ColumnField]:
    return {name: spec for name, spec in part.fields.items() if isinstance(spec, ColumnField) and spec.encode}


def class_codes(
    declared: Sequence[Part], parts: Sequence[PartIndex], warn: Callable[[str], None]
) -> dict[str, dict[Any, int]]:
    """Map each encoded field's classes to their codes, over all of these parts."""
    uses: dict[str, list[tuple[ColumnField, Column]]] = {}
    for part, indexed in zip(declared, parts, strict=True):
        for name, spec in encoded_fields(part).items():
            uses.setdefault(name, []).append((spec, indexed.columns[spec.name]))
    return {name: class_numbers(name, own, warn) for name, own in uses.items()}


def encoded_alone(declared: Sequence[Part], parts: Sequence[PartIndex]) -> list[PartIndex]:
    """Return some of a dataset's parts with the codes that they would have without its other parts."""
    codes = class_codes(declared, parts, lambda _: None)  # the whole dataset has given the warnings

    def encoded(part: Part, indexed: PartIndex) -> PartIndex:
        table = Table(part.root, {})  # only errors need it, and those too would have come by now
        specs = encoded_fields(part).items()
        fields = {name: column_field(spec, indexed.columns[spec.name], codes[name], table) for name, spec in specs}
        return replace(indexed, fields=indexed.fields | fields)

    return list(map(encoded, declared, parts))
