"""Say where it is in doubt that the chosen series belong together, or that they are all of the data."""

from collections.abc import Iterator, Sequence

from loaderd.cli._inspection.grouping.file_sets import MEDIA
from loaderd.cli._inspection.grouping.series import Series
from loaderd.cli._inspection.grouping.tables import FoundTable
from loaderd.cli._inspection.lexicon import HELD_OUT, MASKS, ROLES, TRAINING
from loaderd.cli._inspection.proposing.sample_axis import rank
from loaderd.errors import examples


def pairing_doubts(chosen: Sequence[Series], eligible: Sequence[Series], table: FoundTable | None) -> Iterator[str]:
    yield from _on_tables_of_rows(chosen, eligible)
    if table:
        yield from _on_split_columns(table)
        if names := table.numbers_with_na:
            yield (
                f"the numbers in {_listed(names)} stay text, since some cells say NA, NULL or the like. Empty those "
                "cells, and give ld.column a dtype= and a missing= value."
            )
    else:
        yield from _on_folders(chosen)
        yield from _on_further_samples(chosen, eligible)


def _on_tables_of_rows(chosen: Sequence[Series], eligible: Sequence[Series]) -> Iterator[str]:
    columns = [series for series in chosen if series.files.has_rows]
    if len(joined := sorted({series.files.pattern for series in columns})) > 1:
        yield f"{_listed(joined)} are joined row by row. Nothing shows that their rows are in the same order."
    keys = {series.key for series in columns}
    alike = {series.files.pattern for series in eligible if series.files.has_rows and series.key in keys}
    if others := sorted(alike - {*joined}):
        yield (
            f"{_listed(others)}: left out, though they share a column with {_listed(joined)}. If they hold more "
            "samples, declare them too and add the datasets with +. If they hold more columns, join them by their key "
            "first."
        )


def _on_folders(chosen: Sequence[Series]) -> Iterator[str]:
    """Files of the same names in several folders may be the fields of a sample, or numbered anew in each class."""
    media = [series for series in chosen if series.files.format in MEDIA]
    if len(media) < 2 or len({series.files.pattern.rpartition("/")[0] for series in media}) < len(media):
        return
    shared = set.intersection(*(set(series.words) for series in media))
    roles = [frozenset(series.words - shared) & ROLES for series in media]
    are_alike = len({series.files.format for series in media}) == 1
    if are_alike and not (all(roles) and len(set(roles)) == len(roles)):
        yield (
            f"{_listed([series.files.pattern for series in media])} are taken for the fields of a sample, since their "
            "names repeat. If the folders are classes, declare one field with {label} in place of the folder, and "
            'label=ld.column("label", encode=True).'
        )


def _on_further_samples(chosen: Sequence[Series], eligible: Sequence[Series]) -> Iterator[str]:
    """Values like the declared ones may be samples too, which lie deeper or are named in another way."""
    own, forms = set(map(id, chosen)), {_form(series) for series in chosen if not series.files.has_rows}
    top = min(series.files.pattern.count("/") for series in chosen)
    other_roles = (HELD_OUT | MASKS).difference(*(series.words for series in chosen))

    def is_side_file(series: Series) -> bool:
        """A lone picture above the samples is a preview, and a lone vector lists classes or means."""
        is_media = series.files.format in MEDIA
        return len(series.values) == 1 and (series.files.pattern.count("/") < top if is_media else rank(series) < 2)

    alike = (series for series in eligible if id(series) not in own and _form(series) in forms)
    if others := [each.files.pattern for each in alike if not (each.words & other_roles or is_side_file(each))]:
        yield (
            f"{_listed(sorted(set(others)))}: left out, though they are like the declared values. If they hold more "
            "samples, declare them too and add the datasets with +."
        )


def _form(series: Series) -> tuple[object, ...]:
    """What the values of one field have in common, wherever they lie."""
    layout, files = series.layouts[0], series.files
    return (files.format,) if files.format in MEDIA else (files.format, series.key, layout.dtype, layout.shape[1:])


def _on_split_columns(table: FoundTable) -> Iterator[str]:
    for name, cells in table.columns.items():
        if (values := {cell.lower() for cell in set(cells)}) <= TRAINING | HELD_OUT and len(values) > 1:
            yield (
                f"the column {name!r} seems to divide the rows into {_listed(sorted(values))}, and all are declared. "
                f"Keep the training rows, which ds.column({name!r}) tells, with ds.subset."
            )


def _listed(names: Sequence[str]) -> str:
    return examples(names, len(names))
