"""The end of the report: the first snippet that works and how far it was checked, or why none does."""

import warnings
from collections.abc import Iterable, Iterator, Sequence

from loaderd.cli._inspection.grouping.series import Series
from loaderd.cli._inspection.snippet import Doubt, FieldCall, Snippet
from loaderd.cli._inspection.surveying.survey import Survey
from loaderd.cli._inspection.trial import Trial, try_out
from loaderd.cli._inspection.wording import counted
from loaderd.errors import examples

_DENSIFY = "To read its rows, store it as a dense array, as from .toarray(), or use a Dataset class of your own."


def verdict(snippets: Iterable[Snippet], found: Survey, series: Sequence[Series]) -> Iterator[str]:
    """Yield the lines of the first snippet that works, or else say why the best one fails."""
    failures: list[Trial] = []
    matrices = [each.place for each in series if each.is_sparse]
    sparse = f"{examples(matrices, len(matrices))}: a sparse matrix, whose stored non-zeros are no samples. {_DENSIFY}"
    for snippet in snippets:
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as warned:
            trial = try_out(snippet, found)
        if trial.fault:
            failures.append(trial)
            continue
        unused = {failed.snippet.optional: failed.fault for failed in failures}
        yield from (f"{name} is not used: {why}" for name, why in unused.items() if name not in ("", snippet.optional))
        yield from dict.fromkeys(f"Warning: {warning.message}" for warning in warned or ())
        doubts = [*map(Doubt, found.doubts), *snippet.doubts]
        for doubt in doubts + [Doubt(f"the main data may be in {sparse}")] * bool(matrices):
            yield from _describe_doubt(doubt)
        yield from (trial.outcome, f"This declaration was indexed, and has {counted(trial.samples, 'sample')}:", "")
        yield from trial.snippet.lines()
        return
    if failures:
        yield from ("No sound declaration was found. The closest has these fields:", "")
        yield from _fields(failures[0].snippet.parts[0].items())
        yield from ("", f"It fails: {failures[0].fault}")
    elif matrices:
        yield f"No sound declaration was found. The data is in {sparse}"
    else:
        remedy = "Install what is missing" if found.lacking else "For files without a header, see ld.raw"
        yield f"No sound declaration was found: no data file here can be read. {remedy}."
        if found.tables:
            example = 'ld.dataset("table.csv", x=ld.column("x", dtype="float32"))'
            yield f"If a table's own cells are the data, declare each column, as in {example}."


def _describe_doubt(doubt: Doubt) -> Iterator[str]:
    yield f"Unsure: {doubt.reason}"
    if doubt.fields:
        yield f"  The other reading, which was not checked, has {counted(doubt.samples, 'sample')} and these fields:"
        yield from _fields(doubt.fields.items())
    yield ""


def _fields(fields: Iterable[tuple[str, FieldCall]]) -> Iterator[str]:
    return (f"    {name}={call}," for name, call in fields)
