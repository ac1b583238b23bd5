"""Decide which entries of the fields make a sample together, and in which order the samples stand."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from loaderd.errors import DataError, examples, printable
from loaderd.index.join.companions import COMPANION_REMEDY, find_companion
from loaderd.index.join.counting import CountedEntries
from loaderd.index.join.relations import Relation
from loaderd.index.match.entries import LIST_ROW, OWN, STARS, TABLE_ROW, Entries, Vocabulary
from loaderd.index.match.query import MatchContext
from loaderd.index.model import NONE
from loaderd.index.runs import Runs

Codes = dict[str, np.ndarray]
Leaders = Sequence[tuple[CountedEntries, Relation]]  # the fields that have every placeholder
_BY_POSITION = "pass pair='position' to pair them in their own order"


@dataclass(frozen=True)
class Groups:
    """The result of pairing. A group has one entry of each field, and holds `counts` samples."""

    fields: list[CountedEntries]  # with one entry for each group
    repeats: list[np.ndarray]  # for each field and group, how many samples share one of the field's
    counts: np.ndarray
    codes: Codes


def pair_by_name(fields: Sequence[CountedEntries], context: MatchContext) -> Groups:
    """Join the fields and the table on the values of their placeholders. Raises DataError if a partner is missing.

    Whatever has every placeholder decides which groups there are. The other fields are looked up in those.
    """
    rows, vocabulary = context.table.length, context.vocabulary
    table = [Relation({TABLE_ROW: np.arange(rows)}, rows)] if rows else []
    relations = _without_needless_stars(fields, table, vocabulary)
    names = {name for relation in (*table, *relations) for name in relation.codes}
    widest = [relation for relation in (*relations, *table) if relation.codes.keys() == names]
    leaders = [(field, own) for field, own in zip(fields, relations, strict=True) if own.codes.keys() == names]
    # Rows without a name pair with other rows. Repeating them over unrelated files would be a cross product.
    levels = max((field.levels for field, _ in leaders), default=0)
    if not widest or any(field.levels > levels for field in fields):
        raise _unrelated(fields, relations, context.table.columns)

    groups, paired = Relation.union(widest, vocabulary), []
    for field, own in zip(fields, relations, strict=True):
        entries = own.look_up(groups)
        if NONE in entries:
            lacking = groups.taken(np.flatnonzero(entries == NONE))
            if any(other.entries.records for other in fields):
                _check_not_shorter(field.entries, own, lacking, leaders)
            _report_lacking(field.entries, lacking, leaders, context)
        _check_all_used(field.entries, own, entries, vocabulary)
        paired.append(field.taken(entries))
    if table and (unmatched := _not_among(groups.codes[TABLE_ROW], rows)).any():
        cause = f"nothing matches its {context.table.place(int(unmatched.argmax()))}"
        raise DataError(context.table.name, cause, "Drop the row, or add its files")
    _check_window_lengths(paired)
    sizes = _shared_counts(paired, groups.length)
    counts = sizes.prod(axis=1) * _are_long_enough(paired, groups.length)
    return Groups(paired, [sizes[:, field.levels :].prod(axis=1) for field in paired], counts, groups.codes)


def pair_by_position(fields: Sequence[CountedEntries], context: MatchContext) -> Groups:
    """Pair the n-th samples of all fields, with each field's samples laid end to end in its own natural order."""
    ordered = [field.taken(_relation(field).natural_order(context.vocabulary)) for field in fields]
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


def _relation(field: CountedEntries) -> Relation:
    return Relation(field.entries.codes, len(field.entries))


def _named(relation: Relation) -> set[str]:
    return {name for name in relation.codes if not name.startswith(STARS)}


def _without_needless_stars(
    fields: Sequence[CountedEntries], table: list[Relation], vocabulary: Vocabulary
) -> list[Relation]:
    """Build each field's relation. What a star matched is kept only where placeholders do not tell entries apart."""
    relations, needed = [_relation(field) for field in fields], set[str]()
    for field, relation in zip(fields, relations, strict=True):
        named = relation.only(_named(relation))
        if not (twins := named.twins()):
            continue
        stars = relation.codes.keys() - named.codes.keys()
        needed |= stars
        # Whatever has the same placeholders and other stars expects one partner for each of its own entries.
        rivals = [other for other in (*table, *relations) if other.codes and stars.isdisjoint(other.codes)]
        if any(_named(rival) == named.codes.keys() for rival in rivals):
            values = vocabulary.describe(named.codes, twins[0]) or "the same sample"
            raise field.entries.error(
                twins[0],
                f"it and {field.entries.place(twins[1])} both stand for {values}, "
                "so their partners cannot be told apart",
                f"Replace the * by a {{placeholder}} that the fields share, or {_BY_POSITION}",
            )
    return [relation.only(_named(relation) | needed) for relation in relations]


def _unrelated(fields: Sequence[CountedEntries], relations: Sequence[Relation], columns: Collection[str]) -> DataError:
    """Build the error for fields whose placeholders do not say how they pair up."""

    def listed(own: Relation) -> str:
        names = [name for name in own.codes if not name.startswith(OWN)]
        shown = ["the table's columns"] * (TABLE_ROW in own.codes) + [f"{{{name}}}" for name in names]
        return ", ".join(shown) or "no placeholder"

    described = [f"'{f.entries.name}' has {listed(own)}" for f, own in zip(fields, relations, strict=True)]
    if columns:
        described.append(f"the table's columns are {', '.join(columns)}")
    return DataError(
        fields[0].entries.place(0),
        f"nothing says how the fields{' and the table' * bool(columns)} pair up: {'; '.join(described)}",
        f"Give them placeholders in common, name the rows with .rows(name=...), or {_BY_POSITION}",
    )


def _check_not_shorter(field: Entries, own: Relation, lacking: Relation, leaders: Leaders) -> None:
    """Raise if a value has fewer rows than its partner. `missing=` stands in for a null record, not for a lost one."""
    if LIST_ROW not in own.codes:
        return
    owners = own.only(own.codes.keys() - {LIST_ROW})
    found = owners.look_up(lacking)
    for group in np.flatnonzero(found != NONE)[:1].tolist():
        rows = np.flatnonzero((identities := owners.identities()) == identities[found[group]])
        partner = _asking(lacking.taken(np.array([group])), leaders, "", "").path
        cause = f"it has {len(rows):,} rows, but its partner {partner} has more"
        raise field.error(rows[field.file[rows].argmax()], cause, "Write them again so that they agree")


def _report_lacking(field: Entries, groups: Relation, leaders: Leaders, context: MatchContext) -> None:
    """Raise for `groups` in which `field` has no value. With a `missing=`, only warn if one seems to be no sample."""
    lack, is_allowed = f"it has no partner in '{field.name}' ({field.pattern})", field.spec.missing is not None
    if companion := find_companion(groups, context.vocabulary):
        group, clue = companion
        error = _asking(groups.taken(np.array([group])), leaders, f"{lack}: {clue}", COMPANION_REMEDY)
        if not is_allowed:
            raise error
        context.warnings.append(printable(str(error)))
    elif not is_allowed:
        values = (context.vocabulary.describe(groups.codes, group) for group in range(groups.length))
        remedy = f"Add what is missing, select samples with a table, or give '{field.name}' a missing= value"
        raise _asking(groups, leaders, f"{lack}, which lacks {examples(values, groups.length)}", remedy)


def _asking(groups: Relation, leaders: Leaders, cause: str, remedy: str) -> DataError:
    """Build an error that names a file which asks for the first of `groups`."""
    for leader, relation in leaders:
        if (entry := relation.look_up(groups)[0]) != NONE:
            return leader.entries.error(entry, cause, remedy)
    return DataError("the table", cause, remedy)


def _check_all_used(field: Entries, own: Relation, used: np.ndarray, vocabulary: Vocabulary) -> None:
    unused = np.flatnonzero(_not_among(used, len(field)) & (field.file != NONE))
    if unused.size:
        values = examples((vocabulary.describe(own.codes, int(entry)) for entry in unused), len(unused))
        cause = f"it has no partner in the other fields, which lack {values}"
        raise field.error(unused[0], cause, "Add what is missing, or select samples with a table")


def _not_among(numbers: np.ndarray, count: int) -> np.ndarray:
    """A mask of the numbers below `count` that do not occur."""
    return np.asarray(np.bincount(numbers[numbers != NONE], minlength=count) == 0)


def _shared_counts(fields: Sequence[CountedEntries], groups: int) -> np.ndarray:
    """Count the rows or windows, of shape (groups, levels). The fields that have them must agree."""
    sizes = np.ones((groups, max((field.levels for field in fields), default=0)), np.int64)
    for level in range(sizes.shape[1]):
        having = [field for field in fields if field.levels > level]
        agreed = _agree(having, [field.counts[:, level] for field in having], "rows or windows")
        sizes[:, level] = np.abs(agreed)  # where every such field is absent, one sample of missing= values stands
    return sizes


def _check_window_lengths(fields: Sequence[CountedEntries]) -> None:
    lengths = [field.lengths for field in fields]
    for role in {role for own in lengths for role in own}:
        having = [(field, own[role]) for field, own in zip(fields, lengths, strict=True) if role in own]
        _agree([field for field, _ in having], [values for _, values in having], "steps to cut windows from")


def _agree(fields: Sequence[CountedEntries], numbers: Sequence[np.ndarray], unit: str) -> np.ndarray:
    """Return the number that the fields share in each group, absent entries aside. Raises DataError if they differ."""
    largest: np.ndarray = np.max(numbers, axis=0)
    for field, own in zip(fields, numbers, strict=True):
        differing = np.flatnonzero((own != largest) & (own != NONE))
        for group in differing[:1]:
            other = fields[int(np.argmax([values[group] for values in numbers]))]
            more = f" ({len(differing) - 1:,} more pairs differ)" * (len(differing) > 1)
            cause = f"it has {own[group]} {unit}, but its partner {other.entries.place(group)} has {largest[group]}"
            raise field.entries.error(group, cause + more, "Write them again so that they agree, or trim with [:n]")
    return largest


def _are_long_enough(fields: Sequence[CountedEntries], groups: int) -> np.ndarray:
    return reduce(np.logical_and, (field.is_long_enough for field in fields), np.ones(groups, bool))
