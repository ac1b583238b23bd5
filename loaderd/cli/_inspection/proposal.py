"""Choose the series that make a sample, and write them as fields."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from loaderd.cli._inspection.fields import call_of, identifiers, name_of_sidecar, names_of, unexpanded
from loaderd.cli._inspection.name_patterns import HELD_OUT, TRAINING, overlap, words
from loaderd.cli._inspection.pictures import Pictures
from loaderd.cli._inspection.rows import TEXT
from loaderd.cli._inspection.series import CLASS, MEDIA, Series
from loaderd.cli._inspection.snippet import FieldCall, MethodCall, Snippet
from loaderd.cli._inspection.tables import FoundTable
from loaderd.errors import examples
from loaderd.storage.archives.names import INTO_ARCHIVE

SAMPLE_BYTES_LIMIT = 64 * 2**20  # a larger value is taken for many samples

_COLLECTIONS = {"shard", "shards", "batch", "batches", "chunk", "part"}
_ACTIONS = {"action", "actions"}
_NAMES = MEDIA | {"text": "text"}
_LINES_NOTES = {
    True: "Each line is a sample. Remove .rows() if each whole file is one.",
    False: "Each whole file is a sample. Add .rows() if its lines are.",
}
_TIMES = {"time", "valid_time", "date"}


def propose(
    root: str, found: Sequence[Series], table: FoundTable | None = None, annotations: Sequence[str] = ()
) -> Iterator[Snippet]:
    """Yield declarations to try, the best first."""
    samples = [series for series in found if not series.files.are_sidecars]
    if any(map(_may_be_a_field, samples)):
        yield from Proposal(root, samples, table, annotations, [s for s in found if s.files.are_sidecars]).snippets()


@dataclass(frozen=True)
class Proposal:
    """A guess at a dataset: the largest series, those that pair with it, and whether its rows are the samples."""

    root: str
    found: Sequence[Series]
    table: FoundTable | None
    annotations: Sequence[str]  # the texts that may hold boxes
    sidecars: Sequence[Series]

    def snippets(self) -> Iterator[Snippet]:
        count = sum(self._lead.lengths.values()) if self._cuts_rows else len(self._lead.values)
        table = self.table.argument(unexpanded(self.table.path)) if self.table else None
        extensions = self._lead.files.extensions
        for sidecars in (self._own_sidecars, []) if self._own_sidecars else ([],):
            notes = list(self._notes(sidecars))
            optional = str(table or " or ".join(sorted({series.files.pattern for series in sidecars})))
            yield Snippet(self.root, table, [self._fields(None, sidecars)], count, notes, optional)
            if len(extensions) > 1:  # ".*" may match too much
                yield Snippet(self.root, table, [self._fields(e, sidecars) for e in extensions], count, notes, optional)

    @cached_property
    def _eligible(self) -> list[Series]:
        """The series that may become fields. Held-out data is never mixed into training data."""
        able = list(filter(_may_be_a_field, self.found))
        if not any(series.words & TRAINING for series in able):
            return able
        return [series for series in able if series.words & TRAINING or not series.words & HELD_OUT]

    @cached_property
    def _lead(self) -> Series:
        """The largest series, which the other fields must pair with."""
        return max(self._eligible, key=lambda series: series.nbytes)

    @cached_property
    def _partners(self) -> list[Series]:
        """The lead, and the series that have a value for each of its. A copy of its columns is none."""
        files = self._lead.files
        columns = {series.key for series in self._eligible if series.files is files and files.has_rows}
        originals = [series for series in self._eligible if series.files is files or series.key not in columns]
        return [s for s in originals if self._pairs(s) and (not s.files.has_rows or self._is_aligned(s))]

    def _pairs(self, series: Series) -> bool:
        lead = self._lead
        are_alike = series.placeholders == lead.placeholders and series.files.is_in_archive == lead.files.is_in_archive
        return are_alike and overlap(series.values, lead.values)

    @cached_property
    def _aligned(self) -> list[Series]:
        """The partners that mostly have as many rows as the lead. Indexing reports the exceptions."""
        return list(filter(self._is_aligned, self._partners))

    def _is_aligned(self, series: Series) -> bool:
        rows = self._lead.lengths
        matches = sum(rows.get(ids) == length for ids, length in series.lengths.items())
        return 2 * matches > len(rows) and series.first_axis == self._lead.first_axis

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
        if lead.files.has_rows or lead.first_axis in _TIMES:
            return True
        labels = [series for series in self.sidecars if series.files.format == "text" and self._pairs(series)]
        if self.table or any(series.is_number for series in self._partners + labels):
            return False  # a label for the whole value
        axes = len(lead.layouts[0].shape)
        has_row_labels = any(len(s.layouts[0].shape) == 1 for s in self._aligned if s is not lead)
        are_few = sum(lead.lengths.values()) / count > count
        return (
            bool(words(INTO_ARCHIVE.split(lead.literal_text)[-1]) & _COLLECTIONS)  # a shard's members are no shards
            or (has_row_labels and (are_few or axes > 2))
            or (are_few and axes > 3 and not self._classes)
        )

    @cached_property
    def _chosen(self) -> list[Series]:
        if not self._cuts_rows:
            return [series for series in self._partners if not series.files.has_rows]
        aligned = set(map(id, self._aligned))
        return [series for series in self._partners if id(series) in aligned or not series.lengths]

    @cached_property
    def _own_sidecars(self) -> list[Series]:
        """The sidecars of the samples. A key that only some of their documents have is left out."""
        return [] if self._cuts_rows else [s for s in self.sidecars if self._pairs(s) and _is_in_every_file(s)]

    @cached_property
    def _classes(self) -> list[str]:
        """The folders that label the samples, if nothing else does."""
        if len(self._partners) > 1 or self._lead.files.has_rows or not {CLASS, "folder"} & {*self._lead.placeholders}:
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
        samples = [series.rows or series for series in self._chosen]
        images = [series for series in samples if series.files.format == "image"]
        others = [series for series in samples if series.files.format != "image" and not _is_text_column(series)]
        counts = [series for series in others if series.whole and _is_whole_number(series)]
        # One whole number is a class or a count. Other numbers may be boxes, points or angles.
        numbers = [call.keywords["dtype"] for _, call in self._columns if "dtype" in call.keywords]
        have_coordinates = len(counts) < len(others) or numbers + ["int64"] * len(counts) not in ([], ["int64"])
        return Pictures(
            self.root, images, self._is_held_out, have_coordinates, () if self._columns else self.annotations
        )

    @cached_property
    def _columns(self) -> list[tuple[str, FieldCall]]:
        if self.table:
            return list(self.table.fields())
        return [("label", FieldCall("column", self._lead.placeholders[:1], {"encode": True}))] if self._classes else []

    def _fields(self, extension: str | None, sidecars: Sequence[Series]) -> dict[str, FieldCall]:
        calls = []
        for series in self._chosen:
            files = series.files
            path = files.stem + extension if series is self._lead and extension is not None else files.pattern
            call = call_of(series, path, cuts_rows=self._cuts_rows)
            calls.append(self._pictures.prepared(series.rows or series, call))
        defaults = ["mask" if self._pictures.has_mode(s) else _NAMES.get(s.files.format, "x") for s in self._chosen]
        named = [*zip(names_of(self._chosen, defaults), calls, strict=True), *self._columns]
        named += [(name_of_sidecar(series, self._lead), call_of(series, series.files.pattern)) for series in sidecars]
        return dict(zip(identifiers(name for name, _ in named), (call for _, call in named), strict=True))

    def _notes(self, sidecars: Sequence[Series]) -> Iterator[str]:
        yield from self._notes_on_samples()
        if self.table and not self.table.has_header:
            yield "The table has no header, so its columns are numbered. Rename them at will."
        if self._classes:
            yield f"The label numbers the folders: {examples(self._classes, len(self._classes))}."
        for _, call in self._columns if self._is_held_out else ():
            if call.keywords.get("encode"):
                classes = f"classes=sorted(set(train{MethodCall('column', call.arguments)}))"
                yield f"A class that is missing here shifts the numbers. To keep those of training, pass {classes}."
        yield from self._pictures.notes()
        yield from filter(None, map(self._note_on_shapes, (*self._chosen, *sidecars)))
        if any(series.traits["nulls"] for series in self._chosen):
            yield "missing=None gives None for a null, and makes its batch a list. To keep arrays, give a value."
        if any(series.traits["packed"] for series in self._chosen):
            yield "unpack=True applies scale_factor, add_offset and _FillValue (as NaN), as xarray does."
        chosen = set(map(id, (*self._chosen, *sidecars)))
        if others := [place_of(series) for series in (*self.found, *self.sidecars) if id(series) not in chosen]:
            yield f"Left out: {examples(others, len(others))}."

    def _notes_on_samples(self) -> Iterator[str]:
        if self._are_episodes:
            yield 'Each step is a sample. For the next 8 actions, use .windows(8, stride=1, edge="zero") on that field.'
        elif self._lead.files.has_rows:
            yield "Each row is a sample. Remove the columns that you do not need."
        elif self._lead.files.format == "text":
            yield _LINES_NOTES[self._cuts_rows]
        elif self._cuts_rows and self._lead.first_axis in _TIMES:
            yield "Each step in time is a sample. For runs of 4 steps, use .windows(4, stride=1) in place of .rows()."
        elif self._cuts_rows:
            yield "Each row is a sample. Remove .rows() if each whole array is one."
        elif self._aligned and self._lead.files.format not in MEDIA:
            yield "Each whole array is a sample. Add .rows() if its rows are."

    def _note_on_shapes(self, series: Series) -> str | None:
        sample, first_axis = (series.rows, 0) if series.rows else (series, self._cuts_rows)
        is_image = sample.files.format == "image"
        if (is_image and self._pictures.are_cropped) or len({own.shape[first_axis:] for own in sample.layouts}) == 1:
            return None
        remedy = "ld.image size=(height, width)" if is_image else "the Loader pad=0"
        return f"The shapes in {place_of(series)} differ. To make batches, give {remedy}."


def place_of(series: Series) -> str:
    """Name a series by its path and key patterns."""
    return f"{series.files.pattern}, key {'/'.join(series.key)}" if series.key else series.files.pattern


def _may_be_a_field(series: Series) -> bool:
    """Coordinates only label the axes of others, and a column must be in every shard."""
    return not series.traits["coordinate"] and (not series.files.has_rows or _is_in_every_file(series))


def _is_in_every_file(series: Series) -> bool:
    """A broken file counts as having it, and so does an empty one."""
    return all(ids in series.values or not file.contents for ids, file in series.files.members)


def _is_text_column(series: Series) -> bool:
    return series.whole is not None and all(layout == TEXT.layout for layout in series.layouts)


def _is_whole_number(series: Series) -> bool:
    return all(not own.shape and own.dtype is not None and own.dtype.kind in "biu" for own in series.layouts)
