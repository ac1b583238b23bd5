"""Read rows of arrays that a library must decode: from the decoded cache, or else by decoding a run at a time."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import starmap
from typing import NamedTuple

import numpy as np

from loaderd.arrays.extents import bytes_of
from loaderd.arrays.layout import Layout, Region, all_of
from loaderd.index.model import NONE, FileTable, layout_from_text
from loaderd.index.operations import measure
from loaderd.protocol.dtypes import is_number
from loaderd.read.cache.decoded import CachedValue
from loaderd.read.decoder import Decoder
from loaderd.read.in_place.base import FieldSamples, InPlaceReader, Prefetched, bytes_and_places
from loaderd.storage.byte_runs import by_value, copy_runs, run_slices
from loaderd.storage.ranges.cache_probe import CacheHitProbe
from loaderd.storage.ranges.prefetch import FAILURES, Prefetch

DECODED_AT_ONCE_BYTES = 16 * 2**20
JOINED_BYTES = 2**19  # of small runs are decoded in one call, which still fit the processor's cache


class _Rows(NamedTuple):
    """How an array is cut into samples: sample k is its `length` rows from `start + k * step` on."""

    whole: Layout
    sample: Layout
    start: int
    step: int
    length: int

    def region(self, first: int, stop: int) -> Region:
        return slice(first, stop, 1), *all_of(self.whole.shape[1:])


class DecodedRowReader(InPlaceReader):
    """Reads samples that are whole rows of a chunked or compressed array, filling the decoded cache as it goes."""

    def __init__(self, table: FileTable, decoder: Decoder) -> None:
        self._table, self._decoder = table, decoder
        self._rows = lru_cache(1024)(partial(_rows_of, table))
        self._cache_hits = CacheHitProbe()  # of the store's cache

    def prefetch(self, wanted: FieldSamples, *, in_blocks: bool) -> Prefetched:
        if self.form(wanted.groups) is None:
            return Prefetched([], np.ones(len(wanted.groups), bool))
        doubted = wanted.select(np.arange(0 if in_blocks else len(wanted.groups))[self._cache_hits.trusted_rows :])
        for group, _, rows, firsts in self._by_group(doubted) if len(doubted.groups) else ():
            value = self._decoder.cached(group)
            missing = firsts if value is None else firsts[~value.holds_rows(firsts, rows.length)]
            self._prefetch(group, rows, value, missing, missing + rows.length)
        return Prefetched([], np.zeros(len(wanted.groups), bool))

    def prefetch_runs(self, firsts: FieldSamples, lasts: np.ndarray, *, is_buffered: bool) -> None:
        for group, members, rows, starts in self._by_group(firsts) if self.form(firsts.groups) else ():
            value, stops = self._decoder.cached(group), rows.start + lasts[members] * rows.step + rows.length
            missing = slice(None) if value is None else ~value.holds_rows(starts, rows.length)
            self._prefetch(group, rows, value, starts[missing], stops[missing])

    def form(self, groups: np.ndarray) -> Layout | None:
        table = self._table
        if (table.offset[groups] != NONE).any() or table.is_inlined[groups].any():
            return None
        forms = {rows and rows.sample for rows in map(self._rows, set(table.layout[groups].tolist()))}
        return forms.pop() if len(forms) == 1 else None

    def bypassing(self, wanted: FieldSamples) -> np.ndarray:
        bypassing = np.ones(len(wanted.groups), bool)
        for group, members, rows, firsts in self._by_group(wanted):
            if (value := self._decoder.cached(group)) is not None:
                bypassing[members] = ~value.holds_rows(firsts, rows.length)
        return bypassing

    def bypass_share(self) -> float:
        return self._decoder.uncached_share()

    def read(self, wanted: FieldSamples, out: np.ndarray, rows: np.ndarray, started: list[Prefetch]) -> bool:
        memory, places, size = bytes_and_places(out, rows)
        with suppress(*FAILURES), self._cache_hits.watching(len(rows)):
            for group, members, cut, firsts in self._by_group(wanted):
                missing = np.ones(len(members), bool)
                if (value := self._decoder.cached(group)) is not None:
                    missing = ~self._fill_cache(value, group, cut, firsts)
                    starts = value.offset + firsts[~missing] * (size // cut.length)
                    copy_runs(value.memory, starts, memory, places[members[~missing]], size)
                if missing.any():
                    self._decode(group, cut, firsts[missing], memory, places[members[missing]])
            return True
        return False

    def _prefetch(
        self, group: int, cut: _Rows, value: CachedValue | None, starts: np.ndarray, stops: np.ndarray
    ) -> None:
        """Start reading runs of rows or, while the cache grows, the whole units that it will decode for them."""
        if value is not None and not self._decoder.uncached_share():
            unit = value.unit[0]
            starts, stops = starts - starts % unit, np.minimum(stops + -stops % unit, cut.whole.shape[0])
        runs = dict.fromkeys(zip(starts.tolist(), stops.tolist(), strict=True))
        self._decoder.prefetch(group, starmap(cut.region, runs))

    def _fill_cache(self, value: CachedValue, group: int, cut: _Rows, firsts: np.ndarray) -> np.ndarray:
        if (is_cached := value.holds_rows(firsts, cut.length)).all():
            return is_cached
        regions = (cut.region(first, first + cut.length) for first in firsts[~is_cached].tolist())
        value.fill(regions, partial(self._decoder.decode_for_cache, group, value.mark), JOINED_BYTES)
        return value.holds_rows(firsts, cut.length)

    def _decode(self, group: int, cut: _Rows, firsts: np.ndarray, out: np.ndarray, places: np.ndarray) -> None:
        """Decode samples into `out`, with one call for a long run of neighbours or for many short ones."""
        row_bytes, others = cut.sample.nbytes // cut.length, all_of(cut.whole.shape[1:])
        for call in _calls(firsts, cut.length, row_bytes):
            rows = _rows_in(firsts[call], cut.length)
            decoded = np.ascontiguousarray(self._decoder.decode_rows(group, rows, others), cut.sample.dtype)
            offsets = np.searchsorted(rows, firsts[call]) * row_bytes
            copy_runs(np.asarray(bytes_of(decoded)), offsets, out, places[call], cut.sample.nbytes)

    def _by_group(self, wanted: FieldSamples) -> Iterator[tuple[int, np.ndarray, _Rows, np.ndarray]]:
        """Yield each group, its samples' positions in `wanted`, how it is cut, and their first rows in rising order."""
        order = np.lexsort((wanted.samples, wanted.groups))
        for group, run in by_value(wanted.groups[order]):
            rows = self._rows(self._table.layout.item(group))
            assert rows is not None
            yield group, order[run], rows, rows.start + wanted.samples[order[run]] * rows.step


def _calls(firsts: np.ndarray, length: int, row_bytes: int) -> list[slice]:
    """Divide samples of `length` rows, given by their sorted `firsts`, among the calls that decode them."""
    gaps = np.diff(firsts)
    decoded_bytes = np.cumsum(np.minimum(np.append(0, gaps), length)) * row_bytes
    is_joined = (gaps <= length) | (np.diff(decoded_bytes // JOINED_BYTES) == 0)
    return run_slices(is_joined & (np.diff(decoded_bytes // DECODED_AT_ONCE_BYTES) == 0))


def _rows_in(firsts: np.ndarray, length: int) -> np.ndarray:
    """List the distinct rows of samples, given by their sorted `firsts`, however much they overlap."""
    counts = np.minimum(np.append(np.diff(firsts), length), length)
    return np.asarray(np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts))


def _rows_of(table: FileTable, number: int) -> _Rows | None:
    """Work out how arrays of this layout are cut, or return None unless each sample is a run of whole rows."""
    if number == NONE:
        return None
    whole = layout_from_text(table.layouts[number])
    if whole.dtype is None or not is_number(whole.dtype) or not whole.shape or not whole.nbytes or whole.strides:
        return None
    measured = measure(whole, table.steps)
    row_bytes = whole.nbytes // whole.shape[0]
    if measured.run is None or not measured.sample.nbytes:
        return None
    start, step, count = (divmod(size, row_bytes) for size in (*measured.run, measured.sample.nbytes))
    return None if start[1] or step[1] or count[1] else _Rows(whole, measured.sample, start[0], step[0], count[0])
