"""Find the axis that counts the samples of arrays: the one along which they agree in length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from loaderd.cli._inspection.grouping.file_sets import MEDIA
from loaderd.cli._inspection.grouping.name_patterns import Ids
from loaderd.cli._inspection.grouping.series import Series
from loaderd.cli._inspection.lexicon import TARGETS

FIRST, LAST = 0, -1


@dataclass(frozen=True)
class SampleAxis:
    """Weighs the first and the last axis of a lead series, by its partners, which include it."""

    lead: Series
    partners: Sequence[Series]

    def aligned(self, axis: int) -> dict[int, int]:
        """Find the axis of each partner that mostly has the lead's length. Indexing reports the exceptions."""
        wanted, axes = lengths_along(self.lead, axis), {}
        for series in self.partners:
            is_vector = rank(series) == 1
            ends = (axis, FIRST if axis else LAST) if is_target(series) and series is not self.lead else (axis,)
            # A vector as long as the last axis is more often a mean or a list of features than a label.
            if series.first_axis == self.lead.first_axis and not (axis and is_vector and not is_target(series)):
                for end in ends[::-1]:
                    if mostly_agree(wanted, lengths_along(series, end)):
                        axes[id(series)] = FIRST if is_vector else end
        return axes

    @cached_property
    def _has_two_ends(self) -> bool:
        return rank(self.lead) > 1 and self.lead.first_axis is None and self.lead.files.format not in MEDIA

    @cached_property
    def _is_longest_last(self) -> bool:
        return sum(lengths_along(self.lead, LAST).values()) > sum(self.lead.lengths.values())

    @cached_property
    def _is_matlab(self) -> bool:
        return self.lead.files.pattern.lower().endswith(".mat")

    @cached_property
    def best(self) -> int:
        """The lead's axis that counts the samples, if it is cut."""
        if not self._has_two_ends:
            return FIRST
        first, last = len(self.aligned(FIRST)), len(self.aligned(LAST))
        if first == 1 and last > 1:  # a narrow last axis is more often a width that unrelated arrays share
            has_targets = any(map(is_target, self.others(LAST)))
            return LAST if self._is_longest_last or has_targets else FIRST
        return LAST if self._is_matlab and last >= first and self._is_longest_last else FIRST

    @cached_property
    def may_be_last(self) -> bool:
        if not self._has_two_ends:
            return False
        first, last = len(self.aligned(FIRST)), len(self.aligned(LAST))
        is_long = self._is_longest_last and (last > 1 or len(self.lead.values) == 1)
        return last >= first and (is_long or self._is_matlab)

    def others(self, axis: int) -> list[Series]:
        """List the partners, other than the lead, that have its length along this axis."""
        axes = self.aligned(axis)
        return [series for series in self.partners if id(series) in axes and series is not self.lead]


def mostly_agree(lengths: Mapping[Ids, int], others: Mapping[Ids, int]) -> bool:
    """Whether most of `lengths` are the same in `others`."""
    return 2 * sum(lengths.get(ids) == length for ids, length in others.items()) > len(lengths)


def lengths_along(series: Series, axis: int) -> Mapping[Ids, int]:
    return series.last_lengths if axis else series.lengths


def rank(series: Series) -> int:
    """Count the axes of a series' commonest layout."""
    return len(series.layouts[0].shape)


def is_target(series: Series) -> bool:
    """Whether a series looks like labels: by its name, or as one integer for each sample."""
    layout = series.layouts[0]
    is_flat = sum(length > 1 for length in layout.shape) == 1
    return bool(series.words & TARGETS) or (is_flat and layout.dtype is not None and layout.dtype.kind in "biu")
