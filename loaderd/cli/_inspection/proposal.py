"""Choose the series that make a sample, and write them as fields."""

import keyword
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from loaderd.cli._inspection.name_patterns import HELD_OUT, TRAINING, overlap, words
from loaderd.cli._inspection.pictures import Pictures
from loaderd.cli._inspection.series import CLASS, MEDIA, Series
from loaderd.cli._inspection.snippet import FieldCall, MethodCall, Snippet
from loaderd.cli._inspection.tables import FoundTable
from loaderd.errors import examples

SAMPLE_BYTES_LIMIT = 64 * 2**20  # a larger value is taken for many samples

_COLLECTIONS = {"shard", "shards", "batch", "batches", "chunk", "part"}
_ACTIONS = {"action", "actions"}
_RESERVED = ("table", "root", "pair", "fields", *keyword.kwlist)
_NAME_PART = re.compile(r"[A-Za-z0-9]+")


def propose(
    root: str, found: Sequence[Series], table: FoundTable | None = None, annotations: Sequence[str] = ()
) -> Iterator[Snippet]:
    """Yield declarations to try, the best first."""
    if found:
        yield from Proposal(root, found, table, annotations).snippets()


@dataclass(frozen=True)
class Proposal:
    """A guess at a dataset: the largest series, those that pair with it, and whether its rows are the samples."""

    root: str
    found: Sequence[Series]
    table: FoundTable | None
    annotations: Sequence[str]  # the files that are not read, and may hold some

    def snippets(self) -> Iterator[Snippet]:
        count = sum(self._lead.lengths.values()) if self._cuts_rows else len(self._lead.values)
        table = self.table.argument(_unexpanded(self.table.path)) if self.table else None
        notes = list(self._notes())
        yield Snippet(self.root, table, [self._fields(None)], count, notes)
        if len(extensions := self._lead.files.extensions) > 1:  # ".*" may match too much
            yield Snippet(self.root, table, list(map(self._fields, extensions)), count, notes)

    @cached_property
    def _eligible(self) -> list[Series]:
        """The series that may become fields. Held-out data is never mixed into training data."""
        if not any(series.words & TRAINING for series in self.found):
            return list(self.found)
        return [series for series in self.found if series.words & TRAINING or not series.words & HELD_OUT]

    @cached_property
    def _lead(self) -> Series:
        """The largest series, which the other fields must pair with."""
        return max(self._eligible, key=lambda series: series.nbytes)

    @cached_property
    def _partners(self) -> list[Series]:
        """The lead, and the series that have a value for each of its."""
        lead = self._lead
        return [s for s in self._eligible if s.placeholders == lead.placeholders and overlap(s.values, lead.values)]

    @cached_property
    def _aligned(self) -> list[Series]:
        """The partners that mostly have as many rows as the lead. Indexing reports the exceptions."""
        rows = self._lead.lengths
        return [s for s in self._partners if 2 * sum(rows.get(ids) == n for ids, n in s.lengths.items()) > len(rows)]

    @cached_property
    def _are_episodes(self) -> bool:
        return len(self._aligned) > 1 and any(series.words & _ACTIONS for series in self._aligned)

    @cached_property
    def _cuts_rows(self) -> bool:
        """Whether each row is a sample, rather than each whole value."""
        lead, count = self._lead, len(self._lead.values)
        if lead.files.format in MEDIA or not self._aligned:
            return False
        if count == 1 or self._are_episodes or lead.nbytes / count > SAMPLE_BYTES_LIMIT:
            return True
        if self.table or any(_is_scalar_number(series) for series in self._partners):
            return False  # a label for the whole value
        axes = len(lead.layouts[0].shape)
        has_row_labels = any(len(s.layouts[0].shape) == 1 for s in self._aligned if s is not lead)
        are_few = sum(lead.lengths.values()) / count > count
        return (
            bool(lead.words & _COLLECTIONS)
            or (has_row_labels and (are_few or axes > 2))
            or (are_few and axes > 3 and not self._classes)
        )

    @cached_property
    def _chosen(self) -> list[Series]:
        if not self._cuts_rows:
            return self._partners
        aligned = set(map(id, self._aligned))
        return [series for series in self._partners if id(series) in aligned or not series.lengths]

    @cached_property
    def _classes(self) -> list[str]:
        """The folders that label the samples, if nothing else does."""
        if len(self._partners) > 1 or not {CLASS, "folder"} & {*self._lead.placeholders}:
            return []
        folders = sorted({ids[0] for ids in self._lead.values})
        return folders if len(folders) < len(self._lead.values) else []

    @cached_property
    def _is_held_out(self) -> bool:
        said = self._lead.words | {re.sub(r"[\d_-]+$", "", os.path.basename(self.root).lower())}
        said |= words(self.table.path) if self.table else set()
        return bool(said & HELD_OUT) and not said & TRAINING

    @cached_property
    def _pictures(self) -> Pictures:
        images = [series for series in self._chosen if series.files.format == "image"]
        # One whole number is a class or a count. Other numbers may be boxes, points or angles.
        numbers = [call.keywords["dtype"] for _, call in self._columns if "dtype" in call.keywords]
        have_coordinates = len(images) < len(self._chosen) or numbers not in ([], ["int64"])
        return Pictures(
            self.root, images, self._is_held_out, have_coordinates, () if self._columns else self.annotations
        )

    @cached_property
    def _columns(self) -> list[tuple[str, FieldCall]]:
        if self.table:
            return list(self.table.fields())
        return [("label", FieldCall("column", self._lead.placeholders[:1], {"encode": True}))] if self._classes else []

    def _fields(self, extension: str | None) -> dict[str, FieldCall]:
        calls = []
        for series in self._chosen:
            files = series.files
            path = files.stem + extension if series is self._lead and extension is not None else files.pattern
            rows = (MethodCall("rows"),) if self._cuts_rows and series.lengths else ()
            call = FieldCall(files.format, (_unexpanded(path), *_key_of(series)), _keywords(series), rows)
            calls.append(self._pictures.prepared(series, call))
        defaults = ["mask" if self._pictures.has_mode(s) else MEDIA.get(s.files.format, "x") for s in self._chosen]
        named = [*zip(_names_of(self._chosen, defaults), calls, strict=True), *self._columns]
        return dict(zip(_identifiers(name for name, _ in named), (call for _, call in named), strict=True))

    def _notes(self) -> Iterator[str]:
        if self._are_episodes:
            yield 'Each step is a sample. For the next 8 actions, use .windows(8, stride=1, edge="zero") on that field.'
        elif self._cuts_rows:
            yield "Each row is a sample. Remove .rows() if each whole array is one."
        elif self._aligned and self._lead.files.format not in MEDIA:
            yield "Each whole array is a sample. Add .rows() if its rows are."
        if self.table and not self.table.has_header:
            yield "The table has no header, so its columns are numbered. Rename them at will."
        if self._classes:
            yield f"The label numbers the folders: {examples(self._classes, len(self._classes))}."
        for _, call in self._columns if self._is_held_out else ():
            if call.keywords.get("encode"):
                classes = f"classes=sorted(set(train{MethodCall('column', call.arguments)}))"
                yield f"A class that is missing here shifts the numbers. To keep those of training, pass {classes}."
        yield from self._pictures.notes()
        for series in () if self._pictures.are_cropped else self._chosen:
            if len({layout.shape[self._cuts_rows :] for layout in series.layouts}) > 1:
                remedy = "ld.image size=(height, width)" if series.files.format == "image" else "the Loader pad=0"
                yield f"The shapes in {place_of(series)} differ. To make batches, give {remedy}."
        chosen = set(map(id, self._chosen))
        if others := [place_of(series) for series in self.found if id(series) not in chosen]:
            yield f"Left out: {examples(others, len(others))}."


def place_of(series: Series) -> str:
    """Name a series by its path and key patterns."""
    return f"{series.files.pattern}, key {'/'.join(series.key)}" if series.key else series.files.pattern


def _is_scalar_number(series: Series) -> bool:
    dtype = series.layouts[0].dtype
    return not series.lengths and dtype is not None and dtype.kind in "biuf"


def _unexpanded(path: str) -> str:
    """Protect a leading tilde, which would be taken for a home folder."""
    return f"./{path}" if path.startswith("~") else path


def _key_of(series: Series) -> tuple[object, ...]:
    if series.files.format == "h5":
        return ("/".join(series.key).replace("@", "@@"),)
    return (series.key,) if len(series.key) > 1 else series.key


def _keywords(series: Series) -> dict[str, object]:
    """Choose the field's keyword arguments that let the values of a series stack into a batch."""
    if series.files.format == "audio":
        rates = Counter(value.layout.rate for value in series.kinds.elements())
        channels = {layout.shape[0] for layout in series.layouts}
        resampled: dict[str, object] = {"rate": rates.most_common()[0][0]} if len(rates) > 1 else {}
        return resampled | ({"mono": True} if len(channels) > 1 or channels == {1} else {})
    dtypes = {layout.dtype for layout in series.layouts}
    numbers = [dtype for dtype in dtypes if dtype is not None and dtype.kind in "biufc"]
    return {"dtype": np.result_type(*numbers).name} if len(numbers) == len(dtypes) > 1 else {}


def _names_of(chosen: Sequence[Series], defaults: Sequence[str]) -> Iterator[str]:
    """Name each series by the words that set it apart from the others."""
    spelled = [dict.fromkeys(_NAME_PART.findall(series.literal_text)) for series in chosen]
    for default, its_words in zip(defaults, spelled, strict=True):
        distinct = [word for word in its_words if not all(word in other for other in spelled)]
        yield "_".join(distinct) or default


def _identifiers(names: Iterable[str]) -> Iterator[str]:
    taken = set(_RESERVED)
    for name in names:
        identifier = "_".join(_NAME_PART.findall(name))
        if not identifier.isidentifier():
            identifier = f"field_{identifier}".rstrip("_")
        while identifier in taken:
            identifier += "_"
        taken.add(identifier)
        yield identifier
