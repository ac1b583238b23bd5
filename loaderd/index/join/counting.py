"""Count the samples that each of a field's entries holds, once its operations are applied."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.formats.opening import stored_layout
from loaderd.index.match.entries import Entries
from loaderd.index.match.named_rows import named_rows
from loaderd.index.match.query import MatchContext
from loaderd.index.model import NONE, Starts, key_from_text
from loaderd.index.operations import CutError, Measure, measure, window_roles
from loaderd.protocol.declaration import Rows, Windows


@dataclass(frozen=True)
class CountedEntries:
    """A field's entries, with a Measure for each of their layouts. Named rows have become entries of their own."""

    entries: Entries
    starts: tuple[Starts | None, ...]
    measures: list[Measure]
    named_levels: int = 0

    @staticmethod
    def of(entries: Entries, starts: tuple[Starts | None, ...], context: MatchContext) -> CountedEntries:
        """Measure a field's entries. Raises DataError if an operation does not apply, or sample rates differ."""
        steps, measures = list(zip(entries.spec.operations, starts, strict=True)), []
        _check_rates(entries)
        for number, layout in enumerate(entries.layouts.values()):
            try:
                measures.append(measure(layout, steps))
            except CutError as error:
                raise entries.error(_first_with(entries, number), str(error), "Check the field's operations") from None
        counted = CountedEntries(entries, starts, measures)
        for step in entries.spec.operations:
            if isinstance(step, Rows) and step.name:
                counted = counted._with_rows_named(step.name, context)
        return counted

    @property
    def levels(self) -> int:
        """How many operations still multiply an entry's samples."""
        steps = [step for step in self.entries.spec.operations if isinstance(step, Rows | Windows)]
        return sum(isinstance(step, Rows) or step.stride is not None for step in steps) - self.named_levels

    @property
    def counts(self) -> np.ndarray:
        """The rows or windows of each entry at each level, of shape (entries, levels). NONE for an absent entry."""
        rows = [measure.counts[self.named_levels :] for measure in self.measures]
        return self._by_entry(rows, self.levels)

    @property
    def lengths(self) -> dict[tuple[bool, int], np.ndarray]:
        """For each kind of window, the length of the array that each entry cuts it from."""
        roles = [role for role, _ in window_roles(self.entries.spec)]
        return dict(zip(roles, self._by_entry([m.lengths for m in self.measures], len(roles)).T, strict=True))

    @property
    def is_long_enough(self) -> np.ndarray:
        """A mask that is False for entries that are dropped as too short for their random window."""
        return np.asarray(self._by_entry([(measure.is_long_enough,) for measure in self.measures], 1)[:, 0] != 0)

    def sample_layout(self, entry: int) -> Layout:
        """Return the layout of an entry's samples. For an unscanned or broken one, that opens its file."""
        entries, spec = self.entries, self.entries.spec
        if entries.layout[entry] != NONE:
            return self.measures[int(entries.layout[entry])].sample
        key = key_from_text(entries.keys[entries.key.item(entry)])
        layout = stored_layout(spec.format, entries.files[entries.file.item(entry)], spec.options, key)
        try:
            return measure(layout, list(zip(spec.operations, self.starts, strict=True))).sample
        except CutError as error:
            raise entries.error(entry, str(error), "Check the field's operations") from None

    def taken(self, entries: np.ndarray, skipped: np.ndarray | int = 0) -> CountedEntries:
        """Select these entries, each beginning `skipped` samples further on."""
        taken = self.entries.taken(entries)
        return dataclasses.replace(self, entries=dataclasses.replace(taken, first=taken.first + skipped))

    def _by_entry(self, by_layout: list[tuple[int, ...]], width: int) -> np.ndarray:
        table = np.array([*by_layout, (NONE,) * width], np.int64).reshape(len(by_layout) + 1, width)
        return np.asarray(table[self.entries.layout])

    def _with_rows_named(self, name: str, context: MatchContext) -> CountedEntries:
        """Make an entry of each row, or of each that the table lists, with its number as the placeholder `name`."""
        present = self.taken(np.flatnonzero(self.entries.file != NONE))
        counts = present.counts
        owner, row, codes = named_rows(present.entries, counts[:, 0], name, context)
        named = present.taken(owner, row * counts[owner, 1:].prod(axis=1))
        named.entries.codes.update(codes)
        return dataclasses.replace(named, named_levels=self.named_levels + 1)


def _check_rates(entries: Entries) -> None:
    rates = [layout.rate for layout in entries.layouts.values()]
    for number, rate in enumerate(rates):
        if rate != rates[0]:
            raise entries.error(
                _first_with(entries, number),
                f"its sample rate is {rate} Hz, but that of {entries.place(_first_with(entries, 0))} is {rates[0]} Hz",
                "Pass rate= to resample them all",
            )


def _first_with(entries: Entries, layout: int) -> int:
    return int(np.argmax(entries.layout == layout))
