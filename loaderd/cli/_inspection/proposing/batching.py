"""Choose the Loader's arguments so that any of a dataset's samples make a batch, and estimate what one costs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import distributions

from loaderd.arrays.layout import all_of
from loaderd.cli._inspection.grouping.file_sets import MEDIA
from loaderd.cli._inspection.grouping.series import Series
from loaderd.cli._inspection.proposing.readings import Reading
from loaderd.cli._inspection.snippet import BATCH_SIZE, LoaderCall
from loaderd.cli._inspection.surveying.rows import OBJECTS
from loaderd.cli._inspection.surveying.values import FoundValue
from loaderd.errors import examples

BATCH_BYTES = 256 * 2**20  # larger samples make smaller batches, since a Loader holds several


@dataclass(frozen=True)
class Batching:
    """How the samples of a reading and their sidecars become batches.

    Attributes:
        are_cropped: All pictures come in one size.
        are_sampled: Some files were not opened.
        has_broken: Some samples are known to be unreadable.
    """

    reading: Reading
    sidecars: Sequence[Series]
    are_cropped: bool
    are_held_out: bool
    are_sampled: bool
    has_broken: bool

    @property
    def loader(self) -> LoaderCall:
        size = sum(series.nbytes for series in self._stored) // max(1, self.reading.samples)
        batch_size = BATCH_SIZE
        while batch_size > 1 and batch_size * size > BATCH_BYTES:
            batch_size //= 2
        return LoaderCall(
            batch_size=None if self._unstackable else batch_size,
            shuffle=not self.are_held_out,
            pads=bool(self._ragged or self._unseen),
            skips=self.has_broken,
            has_torch=any(distributions(name="torch")),
        )

    @property
    def read_bytes(self) -> int:
        """About the most that one sample takes to read and decode."""
        axes = self.reading.axes
        return sum(max(_read_bytes(value, axes.get(id(s))) for value in s.kinds) for s in self.reading.series)

    def notes(self) -> Iterator[str]:
        if self._unstackable:
            yield f"The values in {_places(self._unstackable)} differ in kind or in their axes, so samples come singly."
        elif self._ragged:
            yield f"The shapes in {_places(self._ragged)} differ. To make batches, give the Loader pad=0, as below."
        elif self._unseen:
            yield f"Not all shapes in {_places(self._unseen)} were seen, so the Loader pads in case they differ."
        if self.has_broken:
            yield 'on_error="skip" passes over the broken values. Remove it once they are mended.'

    @cached_property
    def _stored(self) -> list[Series]:
        """The series whose samples keep their stored shapes."""
        series = (*self.reading.series, *self.sidecars)
        return [each for each in series if not (self.are_cropped and (each.rows or each).files.format == "image")]

    @cached_property
    def _ragged(self) -> list[Series]:
        return [series for series in self._stored if len(self._shapes(series)) > 1]

    @cached_property
    def _unseen(self) -> list[Series]:
        """The series that may differ where nobody has looked: in other rows or files, or inside dicts."""

        def is_unseen(series: Series) -> bool:
            sample = series.rows or series
            is_partial = series.traits["sampled"] or (self.are_sampled and sample.files.format in MEDIA)
            holds_dicts = (series.rows or series.files.are_sidecars) and OBJECTS in sample.kinds
            return bool(holds_dicts or (is_partial and any(self._shapes(series))))

        return list(filter(is_unseen, self._stored))

    @cached_property
    def _unstackable(self) -> list[Series]:
        """The series that no padding makes alike: of several numbers of axes, or of numbers and other things."""

        def differs(series: Series) -> bool:
            types = [layout.dtype for layout in (series.rows or series).layouts if 0 not in layout.shape]
            are_numbers = {dtype is not None and dtype.kind in "biufc" for dtype in types}
            ranks = {len(shape) for shape in self._shapes(series) if 0 not in shape}
            return (len(are_numbers) > 1 and series.files.format != "text") or (len(ranks) > 1 and True in are_numbers)

        return list(filter(differs, self._stored))

    def _shapes(self, series: Series) -> set[tuple[int, ...]]:
        shapes = self.reading.shapes(series)
        match (series.rows or series).files.format:  # their fields make the channels alike
            case "image":
                return {shape[:2] for shape in shapes}
            case "audio":
                return {(*layout.shape[1:], layout.rate or 0) for layout in (series.rows or series).layouts}
        return shapes


def _places(series: Sequence[Series]) -> str:
    return examples((each.place for each in series), len(series))


def _read_bytes(value: FoundValue, axis: int | None) -> int:
    layout = value.layout
    if value.rows:
        return value.chunk_bytes or value.size // max(1, layout.shape[0])
    if axis is None or not layout.nbytes or not layout.shape:
        return layout.nbytes
    if value.is_plain:
        return layout.nbytes // layout.shape[axis]
    region = list(all_of(layout.shape))
    region[axis] = slice(0, 1)
    return layout.decoded_bytes(tuple(region))
