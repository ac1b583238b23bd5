"""Check the arguments of `Dataset.split` and `Dataset.classes`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loaderd.protocol.declaration import ColumnField, Part
from loaderd_client.argument_checks import real

SUM_TOLERANCE = 1e-6  # enough for fractions that were worked out in float32


def split_fractions(given: Any) -> list[float]:
    """Return the fraction of each part, from a sequence of them or from the first of two."""
    if not np.ndim(given):
        if not 0 < given < 1:
            raise ValueError(f"fraction must be between 0 and 1, not {given!r}")
        return [float(given), 1 - float(given)]
    fractions = [real("each fraction", fraction) for fraction in given]
    if any(fraction <= 0 for fraction in fractions):
        raise ValueError(f"each fraction must be above 0, not {min(fractions)}")
    if abs((total := math.fsum(fractions)) - 1) > SUM_TOLERANCE or math.fsum(fractions[:-1]) >= 1:
        raise ValueError(
            f"the fractions must sum to 1, but {fractions} sum to {total:.9g}. "
            "List every part, and give fractions of the dataset, not counts or percentages."
        )
    return fractions


def find_encoded(parts: Sequence[Part], name: str) -> tuple[str, list[ColumnField]]:
    """Find an encoded field by its own name, or else by its column's. Returns its name, and its spec in each part."""
    encoded: dict[str, list[ColumnField]] = {}
    for part in parts:
        for field, spec in part.fields.items():
            if isinstance(spec, ColumnField) and spec.encode:
                encoded.setdefault(field, []).append(spec)
    fields = [name] if name in encoded else [field for field, own in encoded.items() if name in (s.name for s in own)]
    if not fields:
        hint = f"These are: {', '.join(encoded)}" if encoded else "Declare one as ld.column(..., encode=True)"
        raise ValueError(f"{name!r} is no encoded field, nor the column of one. {hint}.")
    if len(fields) > 1:
        raise ValueError(f"the column {name!r} is encoded by the fields {' and '.join(fields)}, so name one of those")
    if len(encoded[fields[0]]) < len(parts):
        raise ValueError(f"'{fields[0]}' is encoded in only some of the datasets that were added. Encode it in all.")
    return fields[0], encoded[fields[0]]
