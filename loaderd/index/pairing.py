"""Decide which entries of the fields make a sample together, and in which order the samples stand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from loaderd.index.entries import STARS, TABLE_ROW, Vocabulary
from loaderd.index.matching import Context
from loaderd.index.measuring import Measured
from loaderd.index.model import NONE
from loaderd.index.runs import Runs
from loaderd.protocol.errors import DataError, examples

Codes = dict[str, np.ndarray]
_BY_POSITION = "pass pair='position' to pair them in their own order"


@dataclass(frozen=True)
class Groups:
    fields: list[Measured]  # with one entry for each group
    repeats: list[np.ndarray]  # for each field and group, how many samples share one of the field's
    counts: np.ndarray
    codes: Codes


def pair_by_name(fields: Sequence[Measured], context: Context) -> Groups:
    table: list[Codes] = [{TABLE_ROW: np.arange(context.table.length)}] if context.table.columns else []
    relations = _without_needless_stars(fields, table, context.vocabulary)
    names = list(dict.fromkeys(name for codes in (*table, *relations) for name in codes))
    widest = [codes for codes in (*relations, *table) if len(codes) == len(names)]
    _check_related(fields, relations, names, has_widest=bool(widest), has_table=bool(table))

    codes = _union(widest, context.vocabulary)
    count = len(next(iter(codes.values()), [None]))
    paired = []
    for field, own in zip(fields, relations, strict=True):
        entries = _look_up(own, len(field.entries), codes, count)
        _check_partners(field, own, entries, codes, fields, relations, context.vocabulary)
        paired.append(field.taken(entries))
    if table:
        for row in np.setdiff1d(table[0][TABLE_ROW], codes[TABLE_ROW])[:1]:
            raise DataError(context.table.name, f"nothing matches its row {row + 1}", "Drop the row, or add its files")
    _check_window_lengths(paired)
    sizes = _shared_counts(paired, count)
    counts = sizes.prod(axis=1) * _are_long_enough(paired, count)
    return Groups(paired, [sizes[:, field.levels :].prod(axis=1) for field in paired], counts, codes)


def pair_by_position(fields: Sequence[Measured], context: Context) -> Groups:
    ordered = [f.taken(_natural_order(f.entries.codes, len(f.entries), context.vocabulary)) for f in fields]
    runs = [Runs.end_to_end(np.abs(field.counts).prod(axis=1)) for field in ordered]
    totals = {f"'{field.entries.name}'": own.count for field, own in zip(ordered, runs, strict=True)}
    table_stands_alone = context.table.columns and not any(TABLE_ROW in field.entries.codes for field in fields)
    if table_stands_alone:
        totals["the table"] = context.table.length
    if len(set(totals.values())) > 1:
        listed = ", ".join(f"{name} has {total:,}" for name, total in totals.items())
        raise ordered[0].entries.error(0, f"the fields differ in their number of samples: {listed}", "Make them equal")

    # A group ends wherever any field moves on to its next entry.
    bounds = np.arange(context.table.length + 1) if table_stands_alone else reduce(np.union1d, (r.bounds for r in runs))
    bounds = np.unique(bounds)
    paired = [field.taken(*own.locate(bounds[:-1])) for field, own in zip(ordered, runs, strict=True)]
    codes: Codes = {TABLE_ROW: bounds[:-1]} if table_stands_alone else {}
    for field in paired:
        codes = field.entries.codes | codes
    _check_window_lengths(paired)
    counts = np.diff(bounds) * _are_long_enough(paired, len(bounds) - 1)
    return Groups(paired, [np.ones_like(counts)] * len(paired), counts, codes)


def _without_needless_stars(fields: Sequence[Measured], table: list[Codes], vocabulary: Vocabulary) -> list[Codes]:
    """What a star matched tells entries apart only where their placeholders do not."""
    named = [{n: c for n, c in field.entries.codes.items() if not n.startswith(STARS)} for field in fields]
    needed: set[str] = set()
    for field, own in zip(fields, named, strict=True):
        if (twins := _twins(own, len(field.entries))) is None:
            continue
        stars = field.entries.codes.keys() - own.keys()
        needed |= stars
        rivals = [*table, *(other.entries.codes for other in fields if not stars & other.entries.codes.keys())]
        if any(rival and {n for n in rival if not n.startswith(STARS)} == own.keys() for rival in rivals):
            values = vocabulary.describe(own, twins[0])
            raise field.entries.error(
                twins[0],
                f"it and {field.entries.place(twins[1])} both stand for {values or 'the same sample'}, "
                "so their partners cannot be told apart",
                f"Replace the * by a {{placeholder}} that the fields share, or {_BY_POSITION}",
            )
    return [{n: c for n, c in f.entries.codes.items() if n in needed or not n.startswith(STARS)} for f in fields]


def _check_related(
    fields: Sequence[Measured], relations: Sequence[Codes], names: list[str], *, has_widest: bool, has_table: bool
) -> None:
    # Rows without a name pair with other rows. Repeating them over unrelated files would be a cross product.
    widest_levels = max(
        (f.levels for f, own in zip(fields, relations, strict=True) if len(own) == len(names)), default=0
    )
    if has_widest and all(field.levels <= widest_levels for field in fields):
        return

    def listed(own: Codes) -> str:
        shown = ["the table's columns" if name == TABLE_ROW else f"{{{name}}}" for name in own if STARS not in name]
        return ", ".join(shown) or "no placeholder"

    described = [f"'{f.entries.name}' has {listed(own)}" for f, own in zip(fields, relations, strict=True)]
    raise DataError(
        fields[0].entries.place(0),
        f"nothing says how the fields{' and the table' * has_table} pair up: {'; '.join(described)}",
        f"Give them placeholders in common, name the rows with .rows(name=...), or {_BY_POSITION}",
    )


def _union(relations: Sequence[Codes], vocabulary: Vocabulary) -> Codes:
    """Every combination of values that one of the relations has, in natural order."""
    names = sorted(relations[0], key=lambda name: name != TABLE_ROW)
    if not names:
        return {}
    stacked = {name: np.concatenate([codes[name] for codes in relations]) for name in names}
    _, distinct = np.unique(_identify(stacked, len(stacked[names[0]])), return_index=True)
    codes = {name: values[distinct] for name, values in stacked.items()}
    order = _natural_order(codes, len(distinct), vocabulary)
    return {name: values[order] for name, values in codes.items()}


def _natural_order(codes: Codes, count: int, vocabulary: Vocabulary) -> np.ndarray:
    ranks = [vocabulary.natural_rank(name, values) for name, values in codes.items()]
    return np.lexsort(ranks[::-1]) if ranks else np.arange(count)


def _identify(codes: Codes, count: int) -> np.ndarray:
    """A small number for each entry, equal where all of their values are."""
    identity = np.zeros(count, np.int64)
    for at, values in enumerate(codes.values()):
        combined = identity * (values.max(initial=0) + 1) + values
        identity = np.unique(combined, return_inverse=True)[1] if at else combined
    return identity


def _twins(codes: Codes, count: int) -> tuple[int, int] | None:
    identity = _identify(codes, count)
    for repeated in np.flatnonzero(np.bincount(identity) > 1)[:1]:
        first, second = np.flatnonzero(identity == repeated)[:2]
        return int(first), int(second)
    return None


def _look_up(own: Codes, own_count: int, wanted: Codes, wanted_count: int) -> np.ndarray:
    """For each wanted combination, the entry that has its values, or NONE."""
    both = _identify({name: np.concatenate([own[name], wanted[name]]) for name in own}, own_count + wanted_count)
    entry_of = np.full(both.max(initial=0) + 1, NONE)
    entry_of[both[:own_count]] = np.arange(own_count)
    return np.take(entry_of, both[own_count:])


def _check_partners(
    field: Measured,
    own: Codes,
    entries: np.ndarray,
    codes: Codes,
    fields: Sequence[Measured],
    relations: Sequence[Codes],
    vocabulary: Vocabulary,
) -> None:
    spec, name = field.entries.spec, field.entries.name
    lacking = np.flatnonzero(entries == NONE)
    if lacking.size and spec.missing is None:
        values = examples((vocabulary.describe(codes, int(group)) for group in lacking), len(lacking))
        cause = f"it has no partner in '{name}' ({'/'.join([spec.path, *spec.key])}), which lacks {values}"
        remedy = f"Add what is missing, select samples with a table, or give '{name}' a missing= value"
        wanted = {placeholder: values[lacking[:1]] for placeholder, values in codes.items()}
        for other, theirs in zip(fields, relations, strict=True):
            if len(theirs) == len(codes) and (entry := _look_up(theirs, len(other.entries), wanted, 1)[0]) != NONE:
                raise other.entries.error(entry, cause, remedy)
        raise DataError("the table", cause, remedy)
    unused = np.setdiff1d(np.flatnonzero(field.entries.file != NONE), entries)
    if unused.size:
        values = examples((vocabulary.describe(own, entry) for entry in unused), len(unused))
        cause = f"it has no partner in the other fields, which lack {values}"
        raise field.entries.error(unused[0], cause, "Add what is missing, or select samples with a table")


def _shared_counts(fields: Sequence[Measured], groups: int) -> np.ndarray:
    """(groups, levels): the number of rows or windows, on which the fields that have them must agree."""
    sizes = np.ones((groups, max((field.levels for field in fields), default=0)), np.int64)
    for level in range(sizes.shape[1]):
        having = [field for field in fields if field.levels > level]
        agreed = _agree(having, [field.counts[:, level] for field in having], "rows or windows")
        sizes[:, level] = np.abs(agreed)  # where every such field is absent, one sample of missing= values stands
    return sizes


def _check_window_lengths(fields: Sequence[Measured]) -> None:
    lengths = [field.lengths for field in fields]
    for role in {role for own in lengths for role in own}:
        having = [(field, own[role]) for field, own in zip(fields, lengths, strict=True) if role in own]
        _agree([field for field, _ in having], [values for _, values in having], "steps to cut windows from")


def _agree(fields: Sequence[Measured], numbers: Sequence[np.ndarray], unit: str) -> np.ndarray:
    largest: np.ndarray = np.max(numbers, axis=0)
    for field, own in zip(fields, numbers, strict=True):
        differing = np.flatnonzero((own != largest) & (own != NONE))
        for group in differing[:1]:
            other = fields[int(np.argmax([values[group] for values in numbers]))]
            more = f" ({len(differing) - 1:,} more pairs differ)" * (len(differing) > 1)
            cause = f"it has {own[group]} {unit}, but its partner {other.entries.place(group)} has {largest[group]}"
            raise field.entries.error(group, cause + more, "Write them again so that they agree, or trim with [:n]")
    return largest


def _are_long_enough(fields: Sequence[Measured], groups: int) -> np.ndarray:
    return reduce(np.logical_and, (field.is_long_enough for field in fields), np.ones(groups, bool))
