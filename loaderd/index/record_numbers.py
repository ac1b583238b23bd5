"""Find the record that each of a field's samples is cut from."""

from itertools import pairwise

import numpy as np

from loaderd.index.model import NONE, FileTable, RecordTable
from loaderd.index.operations import row_slice


class RecordNumbers:
    """Numbers one field's records through all of its files, as its RecordTable does."""

    def __init__(self, table: FileTable, records: RecordTable) -> None:
        self._table, self._records = table, records
        sliced = row_slice(records.steps + table.spec.operations)
        self._is_by_rows = sliced is not None
        taken = slice(None) if sliced is None else sliced[0]
        self._step = taken.step or 1
        firsts = [range(*bounds)[taken].start for bounds in pairwise(records.bounds.tolist())]
        self._first = np.array([*firsts, NONE], np.int64)  # the record that is each file's first row

    def of(self, groups: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Return the number of the record that each sample is cut from, or NONE if there is no single one."""
        records, files = self._records, self._table.file[groups]
        rows = samples if records.row is None else records.row[groups]
        are_records = self._is_by_rows & (files != NONE) & (records.form[files] != NONE)
        return np.where(are_records, self._first[files] + self._step * rows.astype(np.int64), NONE)
