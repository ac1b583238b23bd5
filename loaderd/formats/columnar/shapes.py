"""Find out whether a column's lists of numbers are arrays, and of which shape."""

import numpy as np
import pyarrow as pa

from loaderd.formats.columnar.buffers import flattened
from loaderd.formats.records import ANY_LENGTH


class ShapeSurvey:
    """Collects the lengths of lists, a slice of rows at a time. `declared` is the shape that their type gives."""

    def __init__(self, declared: tuple[int, ...]) -> None:
        self._declared, self._has_null_lists = declared, False
        self._lengths: dict[int, set[int]] = {axis: set() for axis, n in enumerate(declared) if n == ANY_LENGTH}
        self._counts = [np.empty(0, np.int64)]
        self.rows = 0

    def add(self, rows: pa.Array) -> pa.Array:
        """Take note of some rows, and return their innermost items."""
        counts, lengths, items, has_null_lists = flattened(rows)
        for seen, own in zip(self._lengths.values(), lengths, strict=True):
            seen.update((int(own.min()), int(own.max())) if len(own) else ())
        self._counts.append(counts)
        self._has_null_lists |= has_null_lists
        self.rows += len(rows)
        return items

    @property
    def counts(self) -> np.ndarray:
        """The number of items in each row, or NULL."""
        return np.concatenate(self._counts)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row, with ANY_LENGTH where lengths differ."""
        found = {axis: ANY_LENGTH if len(seen) > 1 else max(seen, default=0) for axis, seen in self._lengths.items()}
        return tuple(found.get(axis, length) for axis, length in enumerate(self._declared))

    @property
    def is_regular(self) -> bool:
        """Whether the rows are arrays that differ only in their first axis, which their size then tells."""
        shape = self.shape
        return not (self._has_null_lists or ANY_LENGTH in shape[1:] or (ANY_LENGTH in shape and 0 in shape))
