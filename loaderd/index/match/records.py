"""Join the records of a field's files into one table, and make an entry of each where their shapes matter."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loaderd.errors import error_from_wire
from loaderd.formats.records import RecordForm
from loaderd.index.match.entries import LIST_ROW, Entries
from loaderd.index.match.named_rows import named_rows
from loaderd.index.match.query import MatchContext
from loaderd.index.model import NONE, RecordTable, Texts, layout_from_text, narrowed
from loaderd.index.operations import row_slice, steps_before_shapes
from loaderd.index.scan.records import ABSENT, ScannedRecords
from loaderd.protocol.declaration import Operation, Rows
from loaderd.storage.byte_runs import end_to_end


def with_records(entries: Entries, packed: dict[int, bytes], context: MatchContext) -> Entries:
    """Add the records that scans have found, by file. Other files hold an array, or nothing."""
    scans = {file: ScannedRecords.unpack(packed[file]) for file in sorted(packed)}
    entries = replace(entries, records=(table := _table(scans, len(entries.files))))
    if steps_before_shapes(entries.spec) is not None:
        return _one_a_record(entries, scans, context)
    if any(len(scan.layout) for scan in scans.values()):
        layouts, layout = _shapes(entries, scans, context)
        return replace(entries, records=replace(table, shapes=Texts.of(layouts), shape=narrowed(layout)))
    return entries


def steps_to_parse(entries: Entries) -> tuple[Operation, ...] | None:
    """If only parsing each record tells its sample's shape, return the operations that make it that sample."""
    records, sliced = entries.records, row_slice(entries.spec.operations)
    if records is None or records.steps or sliced is None:
        return None
    is_parsed = entries.spec.is_encoded or any(RecordForm(*form).kind == "parsed" for form in records.forms)
    return tuple(sliced[1]) if is_parsed else None


def _table(scans: dict[int, ScannedRecords], files: int) -> RecordTable:
    counts, form, forms = np.zeros(files, np.int64), np.full(files, NONE), dict[RecordForm, int]()
    for file, scan in scans.items():
        counts[file], form[file] = len(scan.sizes), forms.setdefault(RecordForm(*scan.form), len(forms))
    bounds = end_to_end(counts)
    starts = np.empty(bounds[-1], np.int64)
    for file, scan in scans.items():
        scan.write_starts(starts[bounds[file] : bounds[file + 1]])
    return RecordTable(
        bounds,
        narrowed(starts),
        np.concatenate([scan.sizes for scan in scans.values()]),
        [(*each,) for each in forms],
        narrowed(form),
        Texts.of(scans[file].stream if file in scans else "" for file in range(files)),
        {file: scan.plan for file, scan in scans.items() if scan.plan is not None},
    )


def _one_a_record(lists: Entries, scans: dict[int, ScannedRecords], context: MatchContext) -> Entries:
    """Replace each list by its records, with their places as a placeholder. An absent list has none."""
    table, (rows, *rest) = lists.records, lists.spec.operations
    steps = steps_before_shapes(lists.spec)
    assert table is not None and steps is not None and isinstance(rows, Rows)
    layouts, layout = _shapes(lists, scans, context)
    lists = lists.taken(np.flatnonzero(lists.file != NONE))
    owner, row, codes = named_rows(lists, np.diff(table.bounds)[lists.file], rows.name or LIST_ROW, context)
    items = lists.taken(owner)
    layout = layout[table.bounds[items.file] + row]
    return replace(
        items,
        spec=replace(lists.spec, operations=tuple(rest[len(steps) :])),
        codes=items.codes | codes,
        layouts={text: layout_from_text(text) for text in layouts},
        file=items.file if lists.spec.missing is None else np.where(layout == ABSENT, NONE, items.file),
        layout=np.maximum(layout, NONE),
        records=replace(table, row=row, steps=(rows, *steps)),
    )


def _shapes(lists: Entries, scans: dict[int, ScannedRecords], context: MatchContext) -> tuple[list[str], np.ndarray]:
    """Return the distinct layouts that the scans found, and the number of each record's."""
    faults = [NONE] if lists.spec.missing is not None else [NONE, ABSENT]
    _report_problems(lists, list(scans.values()), faults, context)
    layouts: dict[str, int] = {}
    numbers = np.concatenate([_renumbered(scan, layouts) for scan in scans.values()])
    return list(layouts), numbers


def _renumbered(scan: ScannedRecords, layouts: dict[str, int]) -> np.ndarray:
    numbers = [layouts.setdefault(text, len(layouts)) for text in scan.layouts]
    return np.take([*numbers, ABSENT, NONE], scan.layout)


def _report_problems(lists: Entries, scans: Sequence[ScannedRecords], faults: list[int], context: MatchContext) -> None:
    """Warn of the records whose layouts are `faults`, or raise if the samples cannot be counted without them."""
    has_values = any(scan.layouts for scan in scans)
    if problems := [scan.problems[fault] for scan in scans for fault in faults if fault in scan.problems]:
        first = error_from_wire(problems[0])
        if not has_values or replace(lists.spec, operations=lists.spec.operations[1:]).counts_samples:
            raise first
        count = sum(np.isin(scan.layout, faults).sum() for scan in scans)
        context.warnings.append(f"{count:,} value(s) of '{lists.name}' cannot be read; first: {first}")
    if not has_values:
        raise lists.error(0, "none of its rows has a value", "Check the column or the key")
