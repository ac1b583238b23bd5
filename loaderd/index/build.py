"""Build a declaration's index."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from loaderd.formats.records import NULL, RecordForm
from loaderd.index.archives import with_members
from loaderd.index.buckets import buckets_of, unversioned_buckets
from loaderd.index.build_part import index_part, table_of
from loaderd.index.class_codes import class_codes
from loaderd.index.decoded_cache_layout import plan_decoding
from loaderd.index.join.columns import column_field
from loaderd.index.lengths import FieldShapes
from loaderd.index.match.near_misses import near_miss_warnings
from loaderd.index.match.query import MatchContext
from loaderd.index.model import NONE, FileTable, Index, PartIndex, RecordTable, runs_of_parts
from loaderd.index.scan.scanner import Executor
from loaderd.index.select.labels import Labels, ReadField
from loaderd.index.select.sources import rate_mismatches
from loaderd.index.select.steps import select
from loaderd.index.summary import summarise
from loaderd.index.varying_axes import varying_axes
from loaderd.protocol.declaration import (
    ColumnField,
    Declaration,
    Mix,
    Null,
    Pack,
    Part,
    WithLengths,
    parts_of,
    steps_of,
)
from loaderd.protocol.requests import Outline
from loaderd.storage.archives.listing import DIRECTORIES
from loaderd.storage.registry import using


def build_index(declaration: Declaration, executor: Executor, read: ReadField) -> Index:
    """Index each part, select the dataset's samples and summarise them.

    `executor` runs the scans of files, and `read` reads a field that the samples are split by.
    """
    with using(buckets_of(parts_of(declaration))) as stores:
        index = _build_index(declaration, executor, read)
        return dataclasses.replace(index, buckets=[store.indexed() for store in stores.buckets.values()])


def _build_index(declaration: Declaration, executor: Executor, read: ReadField) -> Index:
    declared, measured = parts_of(declaration), _measured_fields(declaration)
    warnings: list[str] = []
    with DIRECTORIES.indexing():
        parts, archives = with_members(list(_index_parts(declared, measured, executor, warnings)), warnings)
    warnings += unversioned_buckets()
    labels = Labels(declaration, parts, read)
    steps, selection = steps_of(declaration), select(declaration, parts, labels)
    mix = next((step for step in steps if isinstance(step, Mix)), None)
    for mismatch in rate_mismatches(parts):
        if mix or selection.packing:
            raise ValueError(mismatch)
        warnings.append(mismatch)  # released programs may add such datasets on purpose
    pairs = zip(declared, parts, strict=True)
    optional = sorted({name for part, indexed in pairs for name in _giving_none(part, indexed)})
    return Index(
        parts,
        runs_of_parts(parts),
        selection.samples,
        summarise(declared, parts, selection, mix.size if mix else None, warnings),
        plan_decoding(parts),
        optional,
        archives,
        varying_axes(parts, measured, is_packed=selection.packing is not None),
        labels.groupings(),
        selection.packing,
        selection.mixture,
        has_source_field=bool(mix and mix.has_source_field),
    )


def outline_of(declaration: Declaration, index: Index) -> Outline | None:
    """Return what the declaration's loader needs to work out its order, or None if the Summary is enough."""
    reported = next((step.reported for step in steps_of(declaration) if isinstance(step, WithLengths)), None)
    if reported is None and index.mixture is None:
        return None
    lengths = None if reported is None else _bucket_lengths(index, reported)
    return Outline(np.diff(index.mixture.bounds) if index.mixture else None, lengths)


def _bucket_lengths(index: Index, name: str) -> np.ndarray:
    """Return the lengths to bucket by. Raises ValueError if the field has none, or varies only along other axes."""
    shapes, varying = FieldShapes(index.parts, name), index.varying_axes.get(name)
    if varying and shapes.axis not in (*varying, -1):
        raise ValueError(
            f"bucket_by goes by the first axis, but '{name}' varies only along axis {varying[0]}. "
            "Give it an array of those lengths, or index the other axes away, as with [0]."
        )
    try:
        return shapes.lengths(shapes.numbers(index.selection))
    except ValueError as error:
        raise ValueError(f"{error} Give bucket_by an array of lengths, such as ds.column(name) gives.") from None


def _measured_fields(declaration: Declaration) -> set[str]:
    """Name the fields whose files must all be scanned, since some step needs to know each of their samples."""
    names: set[str] = set()
    fields = parts_of(declaration)[0].fields
    for step in steps_of(declaration):
        if isinstance(step, Pack):
            names.update(fields)
        elif isinstance(step, WithLengths):
            names.update(step.fields)
    return names


def _index_parts(
    declared: Sequence[Part], measured: set[str], executor: Executor, warnings: list[str]
) -> Iterator[PartIndex]:
    """Index every part, then finish the column fields, whose class numbers span all parts."""
    contexts = [MatchContext(part.root, table_of(part), executor, measured) for part in declared]
    parts = list(map(index_part, declared, contexts))
    warnings += (text for context in contexts for text in (*context.table.warnings, *context.warnings))
    near_misses = {path: pattern for context in contexts for path, pattern in context.near_misses.items()}
    warnings += near_miss_warnings(near_misses, (table.files for part in parts for table in part.tables.values()))
    classes = class_codes(declared, parts, warnings.append)
    for part, context, indexed in zip(declared, contexts, parts, strict=True):
        finished = {
            name: column_field(spec, indexed.columns[spec.name], classes[name] if spec.encode else None, context.table)
            for name, spec in part.fields.items()
            if isinstance(spec, ColumnField)
        }
        yield dataclasses.replace(indexed, fields=indexed.fields | finished)


def _giving_none(part: Part, indexed: PartIndex) -> Iterator[str]:
    """Yield the fields whose `missing=None` stands in for some value."""
    for name, field in indexed.fields.items():
        if not isinstance(getattr(part.fields[name], "missing", None), Null):
            continue
        if isinstance(field, FileTable):
            if NONE in field.file or (field.records and _may_be_absent(field.records)):
                yield name
        elif isinstance(field.values, list) and any(value is None for value in field.values):
            yield name


def _may_be_absent(records: RecordTable) -> bool:
    """Whether some record is null, or may prove to be once it is parsed."""
    return any(RecordForm(*form).kind == "parsed" for form in records.forms) or NULL in records.sizes
