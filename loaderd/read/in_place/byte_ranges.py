"""Read samples whose bytes the index has located: rows, windows and whole arrays, in files of any format."""

from functools import lru_cache

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.formats.records import ANY_LENGTH, RecordForm
from loaderd.formats.source import Source
from loaderd.index.model import NONE, FileTable, layout_from_text
from loaderd.protocol.dtypes import dtype_to_text, is_array_type
from loaderd.read.in_place.base import FieldSamples, InPlaceReader, Prefetched, bytes_and_places
from loaderd.read.records.batch import BatchRecords
from loaderd.storage.byte_runs import copy_pieces, copy_runs
from loaderd.storage.ranges.prefetch import Prefetch
from loaderd.storage.ranges.reader import ByteRanges, Pieces, RangeReader

LAYOUTS_CACHED = 1024


class ByteRangeReader(InPlaceReader):
    """Turns samples into byte ranges for the store's RangeReader. Inlined values are copied from the index instead."""

    def __init__(self, table: FileTable, storage: RangeReader) -> None:
        self._table, self._storage = table, storage
        self._layout = lru_cache(LAYOUTS_CACHED)(lambda number: layout_from_text(table.layouts[number]))
        # What holds for the whole field need not be looked up for each batch.
        self._has_inlined, self._is_all_inlined = bool(table.is_inlined.any()), bool(table.is_inlined.all())
        self._only_layout = self._array_layout(table.form)

    def prefetch(self, wanted: FieldSamples, *, in_blocks: bool) -> Prefetched:
        if self._only_layout and not self._has_inlined:
            started = self._storage.prefetch(self._ranges(wanted, self._only_layout.nbytes), in_blocks=in_blocks)
            return Prefetched(started, np.zeros(len(wanted.groups), bool))
        if (is_inlined := self._table.is_inlined[wanted.groups]).all():
            return Prefetched([], ~is_inlined)
        others, started = (self._table.form[wanted.groups] == NONE) & ~is_inlined, []
        stored = wanted.select(~left_out) if (left_out := others | is_inlined).any() else wanted
        if layout := self.form(wanted.groups):
            started = self._storage.prefetch(self._ranges(stored, layout.nbytes), in_blocks=in_blocks)
        elif not in_blocks and len(stored.groups):
            self._storage.hint(self._table.file[stored.groups], self._offsets(stored), self._sizes(stored.groups))
        return Prefetched(started, others)

    def prefetch_runs(self, firsts: FieldSamples, lasts: np.ndarray, *, is_buffered: bool) -> None:
        table = self._table
        if (asked := (table.form[firsts.groups] != NONE) & ~table.is_inlined[firsts.groups]).any():
            firsts, groups = firsts.select(asked), firsts.groups[asked]
            offsets = self._offsets(firsts), self._offsets(FieldSamples(groups, lasts[asked]))
            self._storage.prefetch_blocks(table.file[groups], *offsets, self._sizes(groups), is_buffered=is_buffered)

    def form(self, groups: np.ndarray) -> Layout | None:
        return self._only_layout or self._array_layout(self._table.form[groups])

    def bypassing(self, wanted: FieldSamples) -> np.ndarray:
        bypassing = self._storage.bypassing(self._table.file[wanted.groups], self._offsets(wanted))
        return np.asarray(bypassing & ~self._table.is_inlined[wanted.groups])

    def bypass_share(self) -> float:
        return self._storage.bypass_share()

    def read(self, wanted: FieldSamples, out: np.ndarray, rows: np.ndarray, started: list[Prefetch]) -> bool:
        rest = self._copy_inlined(wanted, out, rows)
        return rest is None or self._storage.read(*rest, started)

    def read_bypassing(self, wanted: FieldSamples, out: np.ndarray, rows: np.ndarray) -> bool:
        rest = self._copy_inlined(wanted, out, rows)
        return rest is None or self._storage.read_bypassing(*rest)

    def as_records(self, wanted: FieldSamples) -> BatchRecords | None:
        """Describe arrays that differ at most in length as records. Returns None for any others."""
        table, (forms, form_of) = self._table, np.unique(self._table.form[wanted.groups], return_inverse=True)
        layouts = [] if NONE in forms else list(map(self._layout, forms.tolist()))
        if len(steps := {(layout.dtype, layout.shape[1:]) for layout in layouts}) != 1:
            return None
        (dtype, shape), is_inlined = steps.pop(), table.is_inlined[wanted.groups]

        def gather(pieces: Pieces, out: np.ndarray, places: np.ndarray) -> bool:
            copy_pieces(table.inlined, pieces.offsets[is_inlined], out, places[is_inlined], pieces.sizes[is_inlined])
            return is_inlined.all() or self._storage.read_pieces(pieces.select(~is_inlined), out, places[~is_inlined])

        def prefetch(pieces: Pieces) -> None:
            self._storage.hint(*pieces.select(~is_inlined))

        form = RecordForm("array", dtype_to_text(dtype), (ANY_LENGTH, *shape))
        sizes = np.array([layout.nbytes for layout in layouts])[form_of]
        pieces = Pieces(table.file[wanted.groups], self._offsets(wanted), sizes)
        return BatchRecords(form, Source.parser_of(form, {}), table.spec.dtype, pieces, gather, prefetch=prefetch)

    def _copy_inlined(
        self, wanted: FieldSamples, out: np.ndarray, rows: np.ndarray
    ) -> tuple[ByteRanges, np.ndarray, np.ndarray] | None:
        """Copy the inlined samples into `out`, and return what is left to read, if anything.

        That is the other samples' ranges, the bytes of `out`, and their offsets there.
        """
        if not out.nbytes:
            return None
        memory, places, size = bytes_and_places(out, rows)
        if self._is_all_inlined:
            copy_runs(self._table.inlined, self._offsets(wanted), memory, places, size)
            return None
        ranges = self._ranges(wanted, size)
        if not (self._has_inlined and (inlined := self._table.is_inlined[wanted.groups]).any()):
            return ranges, memory, places
        copy_runs(self._table.inlined, ranges.offsets[inlined], memory, places[inlined], size)
        return None if inlined.all() else (ranges.select(~inlined), memory, places[~inlined])

    def _array_layout(self, forms: np.ndarray) -> Layout | None:
        """Return the layout of these forms, if they are all the same one, and that of an array."""
        if not len(forms) or forms[0] == NONE or (forms != forms[0]).any():
            return None
        layout = self._layout(forms.item(0))
        return layout if layout.dtype is not None and is_array_type(layout.dtype) else None

    def _ranges(self, wanted: FieldSamples, size: int) -> ByteRanges:
        return ByteRanges(self._table.file[wanted.groups], self._offsets(wanted), size)

    def _offsets(self, wanted: FieldSamples) -> np.ndarray:
        return np.asarray(self._table.start[wanted.groups] + wanted.samples * self._table.step[wanted.groups])

    def _sizes(self, groups: np.ndarray) -> np.ndarray | int:
        forms = self._table.form[groups]
        if (forms == forms[0]).all():
            return self._layout(forms.item(0)).nbytes
        return np.array([self._layout(form).nbytes for form in forms.tolist()])
