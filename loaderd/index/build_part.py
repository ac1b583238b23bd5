"""Index one call of `ld.dataset`: match its fields, pair them, and lay the result out for reading."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.errors import DataError, printable
from loaderd.formats.records import RecordForm
from loaderd.index.join.columns import group_columns
from loaderd.index.join.counting import CountedEntries
from loaderd.index.join.masks import mask_warnings
from loaderd.index.join.missing_shape import check_missing_shape, ragged_problem
from loaderd.index.join.pairing import pair_by_name, pair_by_position
from loaderd.index.match.fields import match_fields
from loaderd.index.match.query import MatchContext, names_in
from loaderd.index.match.table import Table
from loaderd.index.model import NONE, Column, FileTable, PartIndex, Texts, layout_to_text, narrowed
from loaderd.index.operations import CutError, measure, shared_starts
from loaderd.index.runs import Runs
from loaderd.protocol.declaration import WITHIN_OPTION, ColumnField, FileField, Part, PathField

EXAMPLE_ATTEMPTS = 100  # files tried for a field's first readable sample


def table_of(part: Part) -> Table:
    """Load a part's table. The names that its fields use show which row of a CSV file is the header."""
    columns = (spec.name for spec in part.fields.values() if isinstance(spec, ColumnField))
    placeholders = (name for spec in part.fields.values() if isinstance(spec, FileField) for name in names_in(spec))
    return Table.of(part, {*columns, *placeholders})


def index_part(part: Part, context: MatchContext) -> PartIndex:
    """Match and pair one part's fields. Column fields keep their raw values, since encoding needs every part."""
    specs = {name: spec for name, spec in part.fields.items() if isinstance(spec, FileField)}
    found = match_fields(specs, context, by_name=part.pair == "name")
    starts = shared_starts([entries.spec for entries in found])
    counted = [
        CountedEntries.of(entries, field_starts, context) for entries, field_starts in zip(found, starts, strict=True)
    ]
    groups = (pair_by_name if part.pair == "name" else pair_by_position)(counted, context)
    if not groups.counts.any():
        raise found[0].error(0, "the dataset has no samples", "Check that its arrays have rows, and fit a window")

    columns = group_columns(groups.codes, context)
    tables = {
        field.entries.name: _file_table(field, repeat, check_missing_shape(field, groups.fields, context))
        for field, repeat in zip(groups.fields, groups.repeats, strict=True)
    }
    context.warnings += (*mask_warnings(tables), *_whole_column_warnings(specs))
    fields: dict[str, FileTable | Column] = {}
    for name, spec in part.fields.items():
        if isinstance(spec, PathField):
            fields[name] = Column(tables[spec.field].file, tables[spec.field].files)
        elif isinstance(spec, FileField):
            fields[name] = tables[name]
        elif spec.name in columns:
            fields[name] = columns[spec.name]
        else:
            cause = f"there is no column or placeholder '{spec.name}'; there are: {', '.join(columns) or 'none'}"
            raise DataError(context.table.name, cause, "Check the name that ld.column is given")
    return PartIndex(fields, columns, Runs.end_to_end(groups.counts), context.table.stamps)


def _whole_column_warnings(specs: dict[str, FileField]) -> Iterator[str]:
    """Warn of a column that comes whole with each row of another from the same files."""
    by_rows = {spec.path for spec in specs.values() if spec.counts_samples}
    for name, spec in specs.items():
        if WITHIN_OPTION in spec.options and not spec.operations and spec.path in by_rows:
            yield printable(f"each sample gets a whole column as '{name}'. Add .rows(), or [:] if that is meant.")


def _file_table(field: CountedEntries, repeat: np.ndarray, missing_problem: str) -> FileTable:
    entries = field.entries
    layouts = {text: number for number, text in enumerate(entries.layouts)}
    forms = np.full(len(field.measures) + 1, NONE)
    is_plain = (entries.offset != NONE) & (entries.layout != NONE)  # what must be decoded has no use for a form
    for number in np.unique(entries.layout[is_plain]).tolist():
        if field.measures[number].run:
            forms[number] = layouts.setdefault(layout_to_text(field.measures[number].sample), len(layouts))
    start, step = np.array([*(m.run or (0, 0) for m in field.measures), (0, 0)], np.int64)[entries.layout].T
    return FileTable(
        entries.spec,
        field.starts,
        _example(field),
        missing_problem or ragged_problem(entries),
        entries.files,
        entries.stamps,
        entries.dependencies,
        entries.keys,
        Texts.of(layouts),
        entries.inlined,
        file=narrowed(entries.file),
        key=narrowed(entries.key),
        layout=narrowed(entries.layout),
        offset=narrowed(entries.offset),
        is_inlined=entries.is_inlined,
        first=narrowed(entries.first),
        repeat=narrowed(np.maximum(repeat, 1)),
        form=narrowed(np.where(entries.offset == NONE, NONE, forms[entries.layout])),
        start=narrowed(entries.offset + start),
        step=narrowed(step),
        records=entries.records,
    )


def _example(field: CountedEntries) -> str:
    """Return the layout of the field's first sample, as text. For an unscanned field, that opens a file."""
    entries = field.entries
    if usual := _usual_array(field):
        return layout_to_text(usual)
    if field.measures:
        return layout_to_text(field.measures[entries.layout[np.argmax(entries.layout != NONE)]].sample)
    problems: list[DataError] = []
    for entry in np.flatnonzero(entries.file != NONE)[:EXAMPLE_ATTEMPTS]:
        try:
            return layout_to_text(field.sample_layout(entry))
        except DataError as error:
            problems.append(error)
    raise problems[0]


def _usual_array(field: CountedEntries) -> Layout | None:
    """If the field's lists hold arrays, return the layout of a sample as if each had the mean length."""
    records = field.entries.records
    if records is None or records.steps or (form := RecordForm(*records.forms[0])).kind != "array":
        return None
    item = form.layout(max(1, records.mean_bytes))
    steps = list(zip(field.entries.spec.operations, field.starts, strict=True))
    with suppress(CutError):
        return measure(Layout(item.dtype, (int(np.diff(records.bounds).max()), *item.shape)), steps).sample
    return None
