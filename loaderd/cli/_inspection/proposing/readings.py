"""Decide what a sample is: a whole value, a row along some axis, or a window. Says where that is in doubt."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from loaderd.cli._inspection.grouping.file_sets import MEDIA
from loaderd.cli._inspection.grouping.series import Series
from loaderd.cli._inspection.lexicon import ACTIONS, words
from loaderd.cli._inspection.proposing.sample_axis import (
    FIRST,
    LAST,
    SampleAxis,
    is_target,
    lengths_along,
    mostly_agree,
    rank,
)
from loaderd.cli._inspection.snippet import BATCH_SIZE, MethodCall
from loaderd.cli._inspection.surveying.tokens import RAW
from loaderd.errors import examples
from loaderd.storage.archives.names import INTO_ARCHIVE

SAMPLE_BYTES_LIMIT = 64 * 2**20  # a larger value is taken for many samples
CONTEXT, SMALL_CONTEXT = 1024, 256  # tokens in a window: GPT-2's, and what small models of small corpora take
SMALL_CORPUS_TOKENS = 10**7
HISTORY = 4  # steps from which the next is forecast: a day of six-hourly weather

_COLLECTIONS = {"shard", "shards", "batch", "batches", "chunk", "part"}
_TIMES = {"time", "valid_time", "date"}
_PERIOD = re.compile(r"(?<!\d)(19|20)\d\d([-_]?(0[1-9]|1[0-2]))?(?![-_]?\d)")  # a year or a month
_LINES_NOTES = {
    "rows": "Each line is a sample. Remove .rows() if each whole file is one.",
    "whole": "Each whole file is a sample. Add .rows() if its lines are.",
}


@dataclass(frozen=True)
class Reading:
    """One way to make samples of some series.

    Attributes:
        axes: The axis along which each is cut, by the series' `id`. One that has none is taken whole.
        window: The steps in a window, for tokens and forecasts.
    """

    kind: Literal["whole", "rows", "tokens", "forecast"]
    series: Sequence[Series]
    samples: int
    axes: Mapping[int, int] = field(default_factory=dict)
    window: int = 0

    def cuts(self, series: Series) -> dict[str | None, tuple[MethodCall, ...]]:
        """Give the operations of each field that a series makes, by its name if the reading decides that."""
        if self.kind == "tokens":
            return {"x": _windows(self.window, self.window), "y": _windows(self.window, self.window, shift=1)}
        if self.kind == "forecast":
            return {"past": _windows(self.window, 1), "future": _windows(1, 1, shift=self.window)}
        if (axis := self.axes.get(id(series))) is None:
            return {None: ()}
        return {None: (MethodCall("rows", (), {"axis": axis} if axis else {}),)}

    def shapes(self, series: Series) -> set[tuple[int, ...]]:
        """The shapes that a series' samples were seen to have."""
        shapes = {layout.shape for layout in (series.rows or series).layouts}
        if series.rows or (axis := self.axes.get(id(series))) is None:
            return shapes
        return {(self.window,) * bool(self.window) + (shape[:-1] if axis else shape[1:]) for shape in shapes}


@dataclass(frozen=True)
class Readings:
    """The ways to read a lead series and its partners, which have a value for each of its own.

    Attributes:
        partners: They include the lead.
        is_labelled: A table or a text gives each whole value a label.
        has_classes: The folders do.
    """

    lead: Series
    partners: Sequence[Series]
    is_labelled: bool
    has_classes: bool

    @cached_property
    def best(self) -> Reading:
        if self._are_tokens:
            return self._tokens
        if not self._cuts_rows:
            return self._whole
        if self._is_time_series and len(self.partners) == 1 and min(self.lead.lengths.values()) > HISTORY:
            count = sum(length - HISTORY for length in self.lead.lengths.values())  # its only target is its future
            return Reading("forecast", [self.lead], count, {id(self.lead): FIRST}, HISTORY)
        return self._rows[self._axes.best]

    def notes(self) -> Iterator[str]:
        """Say what a sample is."""
        kind, window, files = self.best.kind, self.best.window, self.lead.files
        if kind == "tokens":
            yield f"Each window of tokens is a sample, and y is one token ahead. The length of {window} is a choice."
        elif kind == "forecast":
            yield f"A sample is {window} steps in time, and the step after them. That number is a choice."
        elif kind == "rows" and self._are_episodes:
            yield 'Each step is a sample. For the next 8 actions, use .windows(8, stride=1, edge="zero") on that field.'
        elif files.has_rows:
            yield "Each row is a sample. Remove the columns that you do not need."
        elif files.format == "text":
            yield _LINES_NOTES[kind]
        elif kind == "rows" and self._is_time_series:
            yield "Each step in time is a sample. For runs of 4 steps, use .windows(4, stride=1) in place of .rows()."
        elif kind == "rows" and any(self.best.axes.values()):
            yield "Where a field says axis=-1, its samples lie along the last axis."
        elif kind == "rows":
            yield "Each row is a sample. Remove .rows() if each whole array is one."
        elif self._has_rows:
            yield "Each whole array is a sample. Add .rows() if its rows are."

    def doubts(self) -> Iterator[tuple[str, Reading | None]]:
        """Yield each reason to doubt the best reading, with the one that it speaks for, if any."""
        best, place = self.best, self.lead.place
        if best.kind == "tokens" and self.lead.files.format != RAW:
            yield f"{place} is taken for tokens, being a long run of integers. Each may be a sample.", self._rows[FIRST]
        elif best.kind == "forecast":
            named = "its first axis" if self.lead.first_axis else "the dates in its files' names"
            reason = f"{place} is taken for a series to forecast, by {named}. Each step may be a sample on its own."
            yield reason, self._rows[FIRST]
        elif best.kind == "rows":
            yield from self._doubts_on_rows()
        elif best.kind == "whole" and self._may_be_shards:
            yield (
                f"{place} has few arrays of many rows, and no label says which are the samples.",
                self._rows[self._axes.best],
            )
        if best.samples == 1:
            yield f"{place} makes only one sample, so it may describe the data and not be the data.", None

    def _doubts_on_rows(self) -> Iterator[tuple[str, Reading | None]]:
        lead = self.lead
        if self._axes.best == LAST and len(self._axes.aligned(LAST)) > 1:
            reason = "the arrays agree in length along their last axis, so that is taken to count the samples."
            yield f"{reason} The agreement may be chance.", self._rows[FIRST]
        elif self._axes.best == LAST:
            reason = f"MATLAB's axes arrive reversed, and the last of {lead.place} is the longer one."
            yield f"{reason} The first may still count the samples.", self._rows[FIRST]
        elif self._axes.may_be_last and not self._are_episodes:
            yield (
                f"the samples of {lead.place} are taken to lie along its first axis. The last fits too.",
                self._rows[LAST],
            )
        elif len(lead.values) > 1 and not self._is_plainly_rows:
            yield (
                f"the arrays of {lead.place} are taken for shards, by their shapes. Each may be one sample.",
                self._whole,
            )
        elif self._may_be_tokens and min(lead.lengths.values()) > SMALL_CONTEXT:
            yield f"each integer of {lead.place} is taken for a sample. They may be tokens.", self._tokens
        chosen = set(map(id, self.best.series))
        if dropped := [series for series in self.partners if id(series) not in chosen]:
            places = examples((series.place for series in dropped), len(dropped))
            reason = f"{places}: left out for having other lengths than {lead.place}."
            pairs = (pair for series in dropped for pair in ((series, lead), (lead, series)))
            if self._axes.best == FIRST and (longer := next((a for a, b in pairs if _is_a_step_longer(a, b)), None)):
                reason += f" {longer.place} is only a step longer, as observations may be. To keep both, cut it with"
                reason += " [:-1] before .rows()."
            yield reason, None

    # The candidates

    @cached_property
    def _axes(self) -> SampleAxis:
        return SampleAxis(self.lead, self.partners)

    @cached_property
    def _whole(self) -> Reading:
        return Reading("whole", [each for each in self.partners if not each.files.has_rows], len(self.lead.values))

    @cached_property
    def _rows(self) -> dict[int, Reading]:
        """The reading by rows along each end of the lead. A partner without axes is repeated over them."""
        readings = {}
        for axis in FIRST, LAST:
            axes = self._axes.aligned(axis)
            series = [each for each in self.partners if id(each) in axes or not each.lengths]
            readings[axis] = Reading("rows", series, sum(lengths_along(self.lead, axis).values()), axes)
        return readings

    @cached_property
    def _tokens(self) -> Reading:
        lengths = self.lead.lengths.values()
        window = SMALL_CONTEXT if sum(lengths) < SMALL_CORPUS_TOKENS else CONTEXT
        while (count := sum((length - 1) // window for length in lengths)) < BATCH_SIZE and window > 1:
            window //= 2  # a tiny corpus still fills a batch
        return Reading("tokens", [self.lead], count, {id(self.lead): FIRST}, window)

    # Whether to cut

    @cached_property
    def _has_rows(self) -> bool:
        return self.lead.files.format not in MEDIA and mostly_agree(self.lead.lengths, self.lead.lengths)

    @cached_property
    def _are_tokens(self) -> bool:
        """Whether the lead is a stream of tokens: a raw file, or long vectors of integers that nothing goes with."""
        if self.lead.files.format == RAW:
            return True
        return self._may_be_tokens and max(self.lead.lengths.values()) > BATCH_SIZE * CONTEXT and self._are_few

    @cached_property
    def _may_be_tokens(self) -> bool:
        types = {str(layout.dtype) for layout in self.lead.layouts}
        is_alone = len(self.partners) == 1 and not (self.is_labelled or self.has_classes)
        return is_alone and self._has_rows and rank(self.lead) == 1 and types <= {"uint16", "uint32", "int32", "int64"}

    @cached_property
    def _are_episodes(self) -> bool:
        others = self._axes.others(FIRST)
        return bool(others) and any(series.words & ACTIONS for series in (self.lead, *others))

    @cached_property
    def _is_time_series(self) -> bool:
        """Whether the first axis is named as time, or else each array is that of a year or a month."""
        if self.lead.first_axis is not None:
            return self.lead.first_axis in _TIMES
        periods = {found[0] for _, file in self.lead.files.members if (found := _PERIOD.search(file.path))}
        are_periods = len(periods) == len(self.lead.values) > 1
        is_numbers = all(layout.dtype is not None for layout in self.lead.layouts)
        return are_periods and is_numbers and self._are_few and self._axes.best == FIRST and not self._has_whole_labels

    @cached_property
    def _has_whole_labels(self) -> bool:
        return self.is_labelled or any(series.is_number for series in self.partners)

    @cached_property
    def _are_few(self) -> bool:
        """Whether a value has more rows than there are values."""
        return self._rows[self._axes.best].samples > len(self.lead.values) ** 2

    @cached_property
    def _are_collections(self) -> bool:
        return bool(words(INTO_ARCHIVE.split(self.lead.literal_text)[-1]) & _COLLECTIONS)  # a shard's members are none

    @cached_property
    def _is_plainly_rows(self) -> bool:
        """Whether names or labels show that the values are cut, and not just their shapes."""
        is_named = self._are_collections or self._are_episodes or self._is_time_series
        # The points of a cloud and the frames of a clip have labels too, but unlike shards those differ in length.
        are_even = len(set(lengths_along(self.lead, self._axes.best).values())) <= 2
        has_labels = any(map(is_target, self._axes.others(self._axes.best)))
        return is_named or self.lead.files.has_rows or (are_even and has_labels)

    @cached_property
    def _may_be_shards(self) -> bool:
        is_labelled = self._has_whole_labels or self.has_classes
        return self._has_rows and self._are_few and rank(self.lead) > 1 and not is_labelled

    @cached_property
    def _cuts_rows(self) -> bool:
        """Whether each row is a sample, rather than each whole value."""
        lead, count = self.lead, len(self.lead.values)
        if not self._has_rows:
            return False
        if count == 1 or self._are_episodes or lead.nbytes / count > SAMPLE_BYTES_LIMIT:
            return True
        if lead.files.has_rows or self._is_time_series:
            return True
        if self._has_whole_labels:
            return False
        if self._are_collections:
            return True
        others = self._axes.others(self._axes.best)
        if self._axes.best == LAST:  # spectrograms and their like end in time, so this takes labels
            return self._are_few and any(map(is_target, others))
        has_row_labels = any(rank(series) == 1 for series in others)
        return (has_row_labels and (self._are_few or rank(lead) > 2)) or (
            self._are_few and rank(lead) > 3 and not self.has_classes
        )


def _is_a_step_longer(series: Series, other: Series) -> bool:
    return mostly_agree(series.lengths, {ids: length + 1 for ids, length in other.lengths.items()})


def _windows(length: int, stride: int, **shift: int) -> tuple[MethodCall, ...]:
    return (MethodCall("windows", (length,), {"stride": stride, **shift}),)
