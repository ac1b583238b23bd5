"""The lines that `loaderd inspect` prints."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice

from loaderd.arrays.layout import Layout, all_of
from loaderd.cli._inspection.grouping.file_sets import MEDIA, FileSet, file_sets
from loaderd.cli._inspection.grouping.series import Series, series_in
from loaderd.cli._inspection.grouping.sidecars import sidecar_sets
from loaderd.cli._inspection.grouping.tables import FoundTable
from loaderd.cli._inspection.lexicon import HELD_OUT, TRAINING, words
from loaderd.cli._inspection.proposing.proposal import propose
from loaderd.cli._inspection.surveying.rows import BYTES, TEXT
from loaderd.cli._inspection.surveying.survey import Survey
from loaderd.cli._inspection.surveying.values import FoundValue
from loaderd.cli._inspection.surveying.walk import ARCHIVE
from loaderd.cli._inspection.verdict import verdict
from loaderd.cli._inspection.wording import counted, either
from loaderd.errors import DataError, LoaderError, examples
from loaderd.formats.registry import is_folder_format
from loaderd.system.sizes import format_bytes

LISTED = 20  # of any one kind of line
# Chunks get a warning if a row costs both this many times its size and this many bytes.
AMPLIFICATION_FACTOR, AMPLIFICATION_BYTES = 4, 64 * 2**10
_TRAITS = {"palette": "with a palette", "exif": "with an EXIF orientation", "depth": "of over 8 bits"}
_REMARKS = {
    "nulls": "with nulls",
    "coordinate": "a coordinate",
    "packed": "packed",
    "sparse part": "part of a sparse matrix",
}
_KINDS = {TEXT.layout: "text", BYTES.layout: "bytes"}


def report(found: Survey) -> Iterator[str]:
    """Yield the report's lines: the files by pattern, the tables, what is broken, and the code to paste."""
    samples = list(file_sets(found.files))
    sets = [(files, list(series_in(files))) for files in (*samples, *sidecar_sets(found, samples))]
    sets.sort(key=lambda entry: -sum(series.nbytes for series in entry[1]))
    tables = list(_read_tables(found))

    yield f"{found.root}: {counted(len(found.files), 'data file')}, {format_bytes(found.size)}"
    for files, inside in sets[:LISTED]:
        yield from ("", *_describe_files(files, inside))
    if len(sets) > LISTED:
        yield from ("", f"and {counted(len(sets) - LISTED, 'more pattern')}")
    for table in tables:
        yield from ("", f"{table.path}: a table of {counted(table.length, 'row')}: {', '.join(table.columns)}")
    ignored = Counter(os.path.splitext(path)[1] for path in found.ignored)
    if ignored := ignored + Counter({".csv or .tsv": len(found.tables) - LISTED}):
        kinds = (f"{count:,} {extension or 'without an extension'}" for extension, count in ignored.most_common())
        yield from ("", f"Not read: {examples(kinds, len(ignored))}")
    if found.ignored_of(ARCHIVE):
        yield "To look into an archive that lies beside so much other data, inspect it alone."
    for (format, reason), count in found.lacking.items():
        yield from ("", f"Not read: {_files(count, format)}, since {reason}")
    if found.unopened:
        yield from (
            "",
            f"Not opened: {counted(found.unopened, 'file')}, taken to be like a sample of those named alike.",
        )
    if found.problems:
        yield from ("", f"Broken ({len(found.problems):,}):", *_describe_problems(found.problems))

    series = [series for _, inside in sets for series in inside]
    snippets = chain.from_iterable(propose(found, series, table) for table in (*tables, None))
    yield from ("", *verdict(snippets, found, series))


def _read_tables(found: Survey) -> Iterator[FoundTable]:
    """Read the first few tables, starting with those that list training data."""
    paths = sorted(found.tables, key=lambda path: (not words(path) & TRAINING, bool(words(path) & HELD_OUT)))
    for path in paths[:LISTED]:
        try:
            yield FoundTable.read(path, found)
        except DataError as problem:
            found.note(problem)


def _describe_files(files: FileSet, inside: Sequence[Series]) -> Iterator[str]:
    yield f"{files.pattern}: {_files(len(files.members), files.format)}"
    for series in inside[:LISTED]:
        key = "/".join(series.key) + (f" ({len(series.values):,})" if series.key_placeholders else "")
        yield f"  {key}{': ' * bool(key)}{_describe_series(series)}"
        yield from islice(filter(None, map(_chunk_warning, series.layouts)), 1)
    if len(inside) > LISTED:
        yield f"  and {counted(len(inside) - LISTED, 'more key')}"


def _describe_series(series: Series) -> str:
    remarks = "".join(f", {text}" for trait, text in _REMARKS.items() if series.traits[trait])
    if series.is_sparse:
        stored = sum(series.lengths.values())
        return f"a sparse matrix of {either(map(_dtype_name, series.layouts))}, with {counted(stored, 'stored value')}"
    if series.rows:
        storage = either(map(_storage, series.kinds))
        return f"{counted(sum(series.lengths.values()), 'row')} of {_describe_values(series.rows)}, {storage}{remarks}"
    if series.files.format in MEDIA or series.files.are_sidecars:
        return _describe_values(series)
    return f"{_describe_values(series)}, {either(map(_storage, series.kinds))}{remarks}"


def _describe_values(series: Series) -> str:
    layouts = series.layouts
    if (series.whole or series.files.are_sidecars) and not any(layout.shape for layout in layouts):
        return either(_KINDS.get(layout, _dtype_name(layout)) for layout in layouts)
    dtypes = either(map(_dtype_name, layouts))
    shapes: dict[int, list[tuple[int, ...]]] = defaultdict(list)
    for layout in layouts:
        shapes[len(layout.shape)].append((*layout.shape[:2], 1) if series.has_palette else layout.shape)
    spans = either(
        f"({', '.join(map(_span, zip(*alike, strict=True)))}{',' * (axes == 1)})" for axes, alike in shapes.items()
    )
    if series.files.format == "audio":
        return f"{dtypes} {spans} at {either(f'{layout.rate:,}' for layout in layouts)} Hz"
    if series.files.format == "image":
        traits = (f", {series.traits[trait]:,} {text}" for trait, text in _TRAITS.items() if series.traits[trait])
        return f"{dtypes} {spans}{''.join(traits)}"
    return f"{dtypes} {spans}"


def _dtype_name(layout: Layout) -> str:
    return "objects" if layout.dtype is None else str(layout.dtype)


def _storage(value: FoundValue) -> str:
    if value.layout.chunks:
        return f"chunks of {value.layout.chunks}"
    if not value.is_plain:
        return "decoded"
    return "plain bytes, not in C order" if value.layout.strides else "plain bytes"


def _chunk_warning(layout: Layout) -> str | None:
    if not layout.chunks or layout.dtype is None or not layout.nbytes:
        return None
    row = layout.nbytes // layout.shape[0]
    touched = layout.decoded_bytes((slice(0, 1), *all_of(layout.shape[1:])))
    if touched < max(AMPLIFICATION_FACTOR * row, AMPLIFICATION_BYTES):
        return None
    return (
        f"    warning: a shuffled row of {format_bytes(row)} costs {format_bytes(touched)} of chunks. "
        f'Use shuffle="blocks", or store it with chunks={(1, *layout.shape[1:])}.'
    )


def _describe_problems(problems: Iterable[LoaderError]) -> Iterator[str]:
    """List problems by cause, so that thousands of one kind do not hide a single one of another."""
    by_cause: dict[str, list[str]] = defaultdict(list)
    for problem in problems:
        by_cause[re.sub(r"[\d,]+", "", getattr(problem, "cause", str(problem)))].append(str(problem))
    for messages in islice(by_cause.values(), LISTED):
        shown = list(dict.fromkeys(messages[:LISTED]))
        yield from (f"  {message}" for message in shown)
        if len(messages) > len(shown):
            yield f"  and {len(messages) - len(shown):,} more like that"
    if len(by_cause) > LISTED:
        yield f"  and {counted(len(by_cause) - LISTED, 'more cause')}"


def _span(lengths: Collection[int]) -> str:
    return f"{min(lengths)}..{max(lengths)}" if len(set(lengths)) > 1 else str(min(lengths))


def _files(count: int, format: str) -> str:
    return counted(count, f"{format} {'store' if is_folder_format(format) else 'file'}")
