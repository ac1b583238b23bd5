"""Choose the series that make a sample, and write them as fields."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from loaderd.cli._inspection.grouping.file_sets import CLASS, MEDIA
from loaderd.cli._inspection.grouping.name_patterns import overlap
from loaderd.cli._inspection.grouping.series import Series, series_in
from loaderd.cli._inspection.grouping.tables import FoundTable, number_type
from loaderd.cli._inspection.lexicon import HELD_OUT, TRAINING, words
from loaderd.cli._inspection.proposing.batching import Batching
from loaderd.cli._inspection.proposing.fields import call_of, identifiers, name_of_sidecar, names_of, unexpanded
from loaderd.cli._inspection.proposing.left_out import left_out
from loaderd.cli._inspection.proposing.pairing_doubts import pairing_doubts
from loaderd.cli._inspection.proposing.pictures import Pictures
from loaderd.cli._inspection.proposing.readings import Reading, Readings
from loaderd.cli._inspection.proposing.sample_axis import mostly_agree
from loaderd.cli._inspection.snippet import Doubt, FieldCall, MethodCall, Snippet
from loaderd.cli._inspection.surveying.rows import TEXT
from loaderd.cli._inspection.surveying.survey import Survey
from loaderd.cli._inspection.surveying.tokens import RAW
from loaderd.errors import examples

_NAMES = MEDIA | {"text": "text"}


def propose(survey: Survey, found: Sequence[Series], table: FoundTable | None) -> Iterator[Snippet]:
    """Yield snippets to try, the best first: for the files that a table names, or else for all that were found."""
    named = [series for files in table.files for series in series_in(files)] if table else found
    proposal = Proposal(survey, found, [series for series in named if not series.files.are_sidecars], table)
    if proposal.has_samples:
        yield from proposal.snippets()


@dataclass(frozen=True)
class Proposal:
    """A guess at a dataset: the largest series, those that pair with it, and how they are cut into samples."""

    survey: Survey
    found: Sequence[Series]
    candidates: Sequence[Series]  # for its fields, beside the sidecars
    table: FoundTable | None

    @property
    def has_samples(self) -> bool:
        """Whether something can be declared. What only annotates a sparse matrix is no dataset without it."""
        if not self._eligible:
            return False
        matrices = [series.nbytes for series in self.candidates if series.is_sparse]
        is_annotation = len(self._lead.layouts[0].shape) < 2 and not self._lead.files.has_rows
        return not matrices or not (is_annotation or max(matrices) > self._lead.nbytes)

    def snippets(self) -> Iterator[Snippet]:
        table = self.table.argument(unexpanded(self.table.path)) if self.table else None
        extensions, reading = self._lead.files.extensions, self._readings.best
        for sidecars in (self._own_sidecars, []) if self._own_sidecars else ([],):
            batching = self._batching(sidecars)
            snippet = Snippet(
                root=self.survey.root,
                table=table,
                parts=[self._fields(reading, None, sidecars)],
                samples=reading.samples,
                notes=list(self._notes(sidecars, batching)),
                optional=str(table or " or ".join(sorted({series.files.pattern for series in sidecars}))),
                loader=batching.loader,
                doubts=list(self._doubts()),
                cuts=reading.kind != "whole",
                read_bytes=batching.read_bytes,
            )
            yield snippet
            if len(extensions) > 1:  # ".*" may match too much
                yield replace(snippet, parts=[self._fields(reading, each, sidecars) for each in extensions])

    @cached_property
    def _eligible(self) -> list[Series]:
        """The series that may become fields. Held-out data is never mixed into training data."""
        able = list(filter(_may_be_a_field, self.candidates))
        able = [series for series in able if series.files.format == RAW] or able  # the rest describes the tokens
        if not any(series.words & TRAINING for series in able):
            return able
        return [series for series in able if series.words & TRAINING or not series.words & HELD_OUT]

    @cached_property
    def _lead(self) -> Series:
        """The largest series, which the other fields must pair with."""
        return max(self._eligible, key=lambda series: series.nbytes)

    @cached_property
    def _partners(self) -> list[Series]:
        """The lead, and the series that have a value for each of its. A table that shares a column with it is none."""
        files = self._lead.files
        columns = {series.key for series in self._eligible if series.files is files and files.has_rows}
        # It is a copy, holds further rows, or has to be joined by that column.
        sharing = {
            id(s.files) for s in self._eligible if s.files is not files and s.files.has_rows and s.key in columns
        }
        others = (
            s for s in self._eligible if s.files is files or (s.key not in columns and id(s.files) not in sharing)
        )
        paired = filter(self._pairs, others)
        return [s for s in paired if not s.files.has_rows or mostly_agree(self._lead.lengths, s.lengths)]

    def _pairs(self, series: Series) -> bool:
        lead = self._lead
        are_alike = series.placeholders == lead.placeholders and series.files.is_in_archive == lead.files.is_in_archive
        return are_alike and overlap(series.values, lead.values)

    @cached_property
    def _paired_sidecars(self) -> list[Series]:
        return [] if self.table else [s for s in self.found if s.files.are_sidecars and self._pairs(s)]

    @cached_property
    def _readings(self) -> Readings:
        has_labels = any(series.files.format == "text" and series.is_number for series in self._paired_sidecars)
        return Readings(self._lead, self._partners, bool(self.table) or has_labels, bool(self._classes))

    @property
    def _chosen(self) -> Sequence[Series]:
        return self._readings.best.series

    @cached_property
    def _own_sidecars(self) -> list[Series]:
        """The sidecars of the samples. A key that only some of their documents have is left out."""
        return list(filter(_is_in_every_file, self._paired_sidecars)) if self._readings.best.kind == "whole" else []

    @cached_property
    def _classes(self) -> list[str]:
        """The folders that label the samples, if nothing else does."""
        if len(self._partners) > 1 or self._lead.files.has_rows or not {CLASS, "folder"} & {*self._lead.placeholders}:
            return []
        folders = sorted({ids[0] for ids in self._lead.values})
        return folders if len(folders) < len(self._lead.values) else []

    @cached_property
    def _is_held_out(self) -> bool:
        said = self._lead.words | {re.sub(r"[\d_-]+$", "", os.path.basename(self.survey.root).lower())}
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
        have_coordinates |= bool(self.table and self.table.numbers_with_na)
        annotations = () if self._columns or self.table else self.survey.annotations
        return Pictures(self.survey.root, images, self._is_held_out, have_coordinates, annotations)

    @cached_property
    def _columns(self) -> list[tuple[str, FieldCall]]:
        if self.table:
            return list(self.table.fields())
        return [("label", FieldCall("column", self._lead.placeholders[:1], {"encode": True}))] if self._classes else []

    @cached_property
    def _partitions(self) -> list[tuple[str, FieldCall]]:
        """A field for each Hive partition, unless the files have that column too."""
        files, fields = self._lead.files, []
        for placeholder, key in files.partitions:
            if all(series.key != (key,) for series in self._chosen):
                at = files.placeholders.index(placeholder)
                dtype = number_type([ids[at] for ids, _ in files.members])
                fields.append((key, FieldCall("column", (placeholder,), {"dtype": dtype} if dtype else {})))
        return fields

    def _fields(self, reading: Reading, extension: str | None, sidecars: Sequence[Series]) -> dict[str, FieldCall]:
        defaults = ["mask" if self._pictures.has_mode(s) else _NAMES.get(s.files.format, "x") for s in reading.series]
        named = []
        for series, name in zip(reading.series, names_of(reading.series, defaults), strict=True):
            files = series.files
            path = files.stem + extension if series is self._lead and extension is not None else files.pattern
            for role, methods in reading.cuts(series).items():
                call = call_of(series, path, methods)
                if reading.kind == "tokens":  # as embeddings and losses take them
                    call = replace(call, keywords={**call.keywords, "dtype": "int64"})
                named.append((role or name, self._pictures.prepared(series.rows or series, call)))
        named += [*self._columns, *self._partitions]
        named += [(name_of_sidecar(series, self._lead), call_of(series, series.files.pattern)) for series in sidecars]
        return dict(zip(identifiers(name for name, _ in named), (call for _, call in named), strict=True))

    def _batching(self, sidecars: Sequence[Series]) -> Batching:
        sets = {id(series.files): series.files for series in (*self._chosen, *sidecars)}.values()
        has_broken = any(None in series.values.values() for series in (*self._chosen, *sidecars))
        if broken := self.survey.broken_paths:  # a bad line leaves its file's values sound
            paths = (file.path for files in sets if files.format == "jsonl" for _, file in files.members)
            has_broken |= any(os.path.join(self.survey.root, path) in broken for path in paths)
        return Batching(
            self._readings.best,
            sidecars,
            are_cropped=self._pictures.are_cropped,
            are_held_out=self._is_held_out,
            are_sampled=bool(self.survey.unopened),
            has_broken=has_broken,
        )

    def _doubts(self) -> Iterator[Doubt]:
        for reason, other in self._readings.doubts():
            yield Doubt(reason, self._fields(other, None, ()), other.samples) if other else Doubt(reason)
        yield from map(Doubt, pairing_doubts(self._chosen, self._eligible, self.table))

    def _notes(self, sidecars: Sequence[Series], batching: Batching) -> Iterator[str]:
        yield from self._readings.notes()
        if self._partitions:
            yield f"Taken from the folders' names, as spelled there: {', '.join(key for key, _ in self._partitions)}."
        if self.table and not self.table.has_header:
            yield "The table has no header, so its columns are numbered. Rename them at will."
        if self._classes:
            yield f"The label numbers the folders: {examples(self._classes, len(self._classes))}."
        for _, call in self._columns if self._is_held_out else ():
            if call.keywords.get("encode"):
                classes = f"classes=sorted(set(train{MethodCall('column', call.arguments)}))"
                yield f"A class that is missing here shifts the numbers. To keep those of training, pass {classes}."
        yield from self._pictures.notes()
        yield from batching.notes()
        has_blanks = any("missing" in call.keywords for _, call in self._columns)
        if has_blanks or any(series.traits["nulls"] for series in self._chosen):
            yield "missing=None gives None for a blank, and makes its batch a list. To keep arrays, give a value."
        if any(series.traits["packed"] for series in self._chosen):
            yield "unpack=True applies scale_factor, add_offset and _FillValue (as NaN), as xarray does."
        tables = [path for path in self.survey.tables if not self.table or path != self.table.path]
        yield from left_out(self.found, [*self._chosen, *sidecars], tables)


def _may_be_a_field(series: Series) -> bool:
    """Coordinates only label axes, no field reads a sparse matrix, and a column must be in every shard."""
    is_array = not (series.traits["coordinate"] or series.is_sparse or series.traits["sparse part"])
    return is_array and (not series.files.has_rows or _is_in_every_file(series))


def _is_in_every_file(series: Series) -> bool:
    """A broken file counts as having it, and so does an empty one."""
    return all(ids in series.values or not file.contents for ids, file in series.files.members)


def _is_text_column(series: Series) -> bool:
    return series.whole is not None and all(layout == TEXT.layout for layout in series.layouts)


def _is_whole_number(series: Series) -> bool:
    return all(not own.shape and own.dtype is not None and own.dtype.kind in "biu" for own in series.layouts)
