"""The interface of one column in a Parquet or Arrow file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

SLICE_ROWS = 2**16  # the most that are converted at a time


class Spans(NamedTuple):
    """Where the rows of a row group lie in the file."""

    starts: np.ndarray
    sizes: np.ndarray  # in bytes, or NULL


class StoredColumn(ABC):
    """A column, or a member of a struct column. Its methods take the number of a row group that has rows."""

    type: pa.DataType
    rows: Sequence[int]  # in each row group

    @cached_property
    def groups(self) -> list[int]:
        """The row groups that have rows."""
        return [group for group, rows in enumerate(self.rows) if rows]

    @cached_property
    def first_rows(self) -> list[int]:
        """The number of each row group's first row, and then that of all rows."""
        return [0, *accumulate(self.rows)]

    def slices(self) -> Iterator[pa.Array]:
        """Decode the whole column, a slice at a time."""
        return (values for group in self.groups for values in self.decode(group))

    @abstractmethod
    def decode(self, group: int) -> Iterator[pa.Array]:
        """Yield a row group's values, a slice at a time. A row is null if a struct above it is."""

    def outline(self, group: int) -> Iterator[pa.Array]:
        """Like `decode`, for a caller that looks only at the lengths of lists and at which of them are null."""
        return self.decode(group)

    @abstractmethod
    def is_complete(self, group: int, count: int) -> bool:
        """Whether the metadata alone shows that a row group holds `count` numbers, and no null at any level."""

    @abstractmethod
    def spans(self, group: int) -> Spans | None:
        """Find each row's string, bytes or numbers in the file. Returns None unless they lie there plainly."""

    def run_start(self, group: int) -> int | None:
        """Return the offset from which a row group's numbers lie plainly and end to end, if they do."""
        return None

    @abstractmethod
    def ranges(self, group: int) -> list[tuple[int, int]]:
        """List the offset and size of what `decode` reads."""
