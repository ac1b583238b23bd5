"""Read a field's values for a whole part, as a split by its labels needs before there is an index."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loaderd.index.decoded_cache_layout import plan_decoding
from loaderd.index.model import NONE, Column, Index, PartIndex
from loaderd.index.runs import Runs
from loaderd.index.select.labels import Values, joined
from loaderd.protocol.requests import Summary
from loaderd.read.dataset_reader import DatasetReader
from loaderd.read.field_reader import FieldReader
from loaderd.read.resources import Resources
from loaderd.read.sinks import PrivateSink, Stacked
from loaderd.storage.registry import active_stores

SAMPLES_AT_ONCE, REMOTE_SAMPLES_AT_ONCE = 2**18, 2**12


def read_field(part: PartIndex, samples: np.ndarray) -> Column:
    """Read these samples of a part's only field, as a loader delivers them."""
    [name], whole = part.fields, Runs.end_to_end([part.groups.count])
    summary = Summary(whole.count, "", [], 0, 1, 1, [])
    resources = Resources()
    reader = DatasetReader(Index([part], whole, whole, summary, plan_decoding([part]), [], [], {}, []), resources)
    pieces: list[Values] = []
    codes, count = np.empty(len(samples), np.int64), 0
    is_remote = bool(active_stores().buckets)
    step = REMOTE_SAMPLES_AT_ONCE if is_remote else SAMPLES_AT_ONCE
    try:
        for start in range(0, len(samples), step):
            batch = samples[start : start + step]
            # One gap would have all of a batch read one by one. All gaps have the same value, so the first will do.
            is_gap = _gaps(reader, name, batch)
            for rows, read in ((~is_gap, batch[~is_gap]), (is_gap, batch[is_gap][:1])):
                if len(read):
                    located = reader.locate(read)
                    if is_remote:
                        reader.prefetch(located)
                    found = reader.read(located, PrivateSink(), may_lend=False)[name]
                    pieces.append(found.handle if isinstance(found, Stacked) else _stacked(found))
                    codes[start : start + step][rows] = count + np.arange(len(read))
                    count += len(read)
    finally:
        resources.close_files()
    if isinstance(values := joined(pieces), np.ndarray):
        return Column(codes, values)
    # Equal labels are kept once, so that nothing later has to go through them one by one.
    numbers: dict[Any, int] = {}
    distinct = np.fromiter((numbers.setdefault(key, len(numbers)) for key in map(_key, values)), np.int64, count)
    return Column(distinct[codes], [values[first] for first in np.unique(distinct, return_index=True)[1].tolist()])


def _gaps(reader: DatasetReader, name: str, samples: np.ndarray) -> np.ndarray:
    """Return a mask of the samples whose file is absent or whose record is null."""
    [part] = reader.locate(samples).parts
    field = part.fields[name]
    assert isinstance(field, FieldReader)
    is_gap: np.ndarray = field.table.file[part.groups] == NONE
    return is_gap | field.records.are_null(field.wanted(part.groups, part.within)) if field.records else is_gap


def _stacked(values: Sequence[Any]) -> Values:
    """Stack values that were read one by one if they are alike, so that the route makes no difference."""
    kinds = {(value.dtype, value.shape) if isinstance(value, np.ndarray | np.generic) else None for value in values}
    return np.array(values) if len(kinds) == 1 and None not in kinds else list(values)


def _key(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    return value if isinstance(value, str | bytes | None) else object()
