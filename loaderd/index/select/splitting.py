"""Which samples each part of a `split` holds.

The samples fall into strata, which are the classes of `stratify` or else just one. Each stratum is shuffled, and cut
into one stretch for each part. The same seed must give the same parts in every release, so all of it is exact
arithmetic and stable sorts.
"""

import os
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from loaderd.index.model import narrowed
from loaderd.index.runs import Runs
from loaderd.index.select.labels import Labelled, Labels, plain
from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive, permute
from loaderd.protocol.declaration import Split
from loaderd.storage.byte_runs import end_to_end

SPLIT_UNITS = 2**22  # a longer dataset is split in runs of neighbours, so that a split's size stays bounded
MOST_ALONE = Fraction(9, 10)  # if more of the samples are alone in their class, the column holds no classes
_ZERO_DECIMALS = re.compile(r"(-?\d+)\.0+")


def split_part(split: Split, whole: Runs, labels: Labels) -> Runs:
    """Select one part of a split of `whole`: random samples, or with `by` whole random groups."""
    if not whole.count:
        return whole
    cuts = list(accumulate(part_sizes(whole.count, [split.fraction, *split.middle]), initial=0))
    bounds, strata = _strata(split, whole, labels)
    if not split.by:
        return whole.take(_draw_samples(split, cuts, bounds, strata))
    return whole.take(_draw_groups(split, cuts, bounds, strata, [labels.over(whole, name) for name in split.by]))


def part_sizes(count: int, fractions: Sequence[float]) -> list[int]:
    """Divide `count` into these fractions and the rest, each to within less than one."""
    ideal = [Fraction(fraction * count) for fraction in fractions]
    ideal.append(count - sum(ideal, Fraction()))
    sizes = [round(size) for size in ideal]
    sign = 1 if (surplus := sum(sizes) - count) > 0 else -1
    # Those that were rounded furthest give way, and of equals the later ones.
    for part in sorted(range(len(sizes)), key=lambda at: (sign * (ideal[at] - sizes[at]), -at))[: abs(surplus)]:
        sizes[part] -= sign
    return sizes


def _strata(split: Split, whole: Runs, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Find the places in `whole` where the stratum changes, and each stretch's stratum. They are numbered at random."""
    if split.stratify is None:
        return np.array([0, whole.count]), np.zeros(1, np.int8)
    labelled = labels.over(whole, split.stratify, as_classes=True)
    codes, names = _numbered(labelled, _class_name)
    alone = np.count_nonzero(_totals(codes, labelled.runs.lengths) == 1)
    if alone > MOST_ALONE * whole.count:
        raise ValueError(
            f"{alone:,} of the {whole.count:,} samples share their '{split.stratify}' with no other, so it has no "
            "classes to stratify by. For a continuous target, add a column of its bins to the table and name that."
        )
    changes = np.flatnonzero(np.diff(codes, prepend=-1))
    order = narrowed(permute(np.arange(len(names)), len(names), derive(Purpose.SPLIT, split.seed, 1)))
    return np.append(labelled.runs.bounds[changes], whole.count), order[codes[changes]]


def _draw_samples(split: Split, cuts: list[int], bounds: np.ndarray, strata: np.ndarray) -> Runs:
    """Return the places of a part's samples. Neighbours go together in units, but a cut may run through a unit."""
    count = cuts[-1]
    starts = _union(np.arange(0, count, -(-count // SPLIT_UNITS)), bounds[:-1])
    lengths, stratum = np.diff(starts, append=count), strata[bounds.searchsorted(starts, "right") - 1]
    drawn = permute(np.arange(len(starts)), len(starts), derive(Purpose.SPLIT, split.seed))
    drawn = drawn[np.argsort(stratum[drawn], kind="stable")]
    before = np.empty_like(lengths)
    before[drawn] = end_to_end(lengths[drawn])[:-1]
    first, stop = _stretches(_totals(stratum, lengths), cuts, split.part)
    begin, end = ((edge[stratum] - before).clip(0, lengths) for edge in (first, stop))
    return Runs.of(starts + begin, end - begin)


def _stretches(sizes: np.ndarray, cuts: list[int], part: int) -> tuple[np.ndarray, np.ndarray]:
    """Find where a part's share of each stratum begins and ends, once the strata are laid end to end.

    The parts are halved until one is left. Running totals are what is rounded, so that what one stratum gives too much
    or too little is carried to the next, and tiny strata fill the small parts too.
    """
    first, low, high = end_to_end(sizes)[:-1], 0, len(cuts) - 1
    while high - low > 1:
        middle, total = (low + high) // 2, max(cuts[high] - cuts[low], 1)
        running = end_to_end(sizes).astype(object)  # the products may not fit 64 bits
        left = np.diff((2 * running * (cuts[middle] - cuts[low]) + total) // (2 * total)).astype(np.int64)
        if part < middle:
            sizes, high = left, middle
        else:
            first, sizes, low = first + left, sizes - left, middle
    return first, first + sizes


def _draw_groups(
    split: Split, cuts: list[int], bounds: np.ndarray, strata: np.ndarray, columns: list[Labelled]
) -> Runs:
    """Return the places of a part's samples, where those that agree in `columns` go together."""
    starts = _union(bounds[:-1], *(column.runs.bounds[:-1] for column in columns))
    lengths, stratum = np.diff(starts, append=cuts[-1]), strata[bounds.searchsorted(starts, "right") - 1]
    codes, names = _groups(columns, starts)
    by, parts = " and ".join(split.by), len(cuts) - 1
    if len(names) < 2:
        raise ValueError(f"all samples have the same {by}, so they cannot be split by it")
    if len(names) < parts:
        raise ValueError(f"the samples have only {len(names)} values of {by}, which are too few for {parts} parts")
    group = permute(codes, len(names), derive(Purpose.SPLIT, split.seed))
    group_stratum = np.empty(len(names), strata.dtype)
    group_stratum[group] = stratum
    for run in np.flatnonzero(group_stratum[group] != stratum)[:1]:
        raise ValueError(
            f"the samples whose {by} is {', '.join(map(repr, names[codes[run]]))} differ in '{split.stratify}', so "
            "they cannot both stay together and be stratified by it. "
            "Leave out stratify=, or name a column on which they agree."
        )
    drawn = np.argsort(group_stratum, kind="stable")
    part = np.empty_like(drawn)
    part[drawn] = _deal_groups(_totals(group, lengths)[drawn], np.bincount(group_stratum), cuts)
    kept = part[group] == split.part
    return Runs.of(starts[kept], lengths[kept])


def _deal_groups(sizes: np.ndarray, groups_in_stratum: np.ndarray, cuts: list[int]) -> np.ndarray:
    """Give a part to each group, where they are in order of their strata. No part stays empty.

    A stratum is cut on one side or the other of the group in which its ideal cut lies: on that which brings the running
    total over the strata nearer to its own ideal.
    """
    edges, firsts, count = end_to_end(sizes), end_to_end(groups_in_stratum), cuts[-1]
    begins, ends, last_cut = edges[firsts[:-1]], edges[firsts[1:]], firsts[:-1]
    part = np.zeros(len(sizes), np.int64)
    for wanted in cuts[1:-1]:
        ideal = begins + ((ends - begins).astype(object) * wanted // count).astype(np.int64)
        lower = (edges.searchsorted(ideal, "right") - 1).clip(last_cut, firsts[1:])
        upper = np.where(edges[lower] > ideal, lower, np.minimum(lower + 1, firsts[1:]))
        taken, is_up = 0, []
        for fewer, more, seen in np.transpose([edges[lower] - begins, edges[upper] - begins, ends]).tolist():
            is_up.append((2 * taken + fewer + more) * count < 2 * seen * wanted)
            taken += more if is_up[-1] else fewer
        last_cut = np.where(is_up, upper, lower)
        part += np.arange(len(sizes)) >= np.repeat(last_cut, groups_in_stratum)
    for empty in np.setdiff1d(np.arange(len(cuts) - 1), part).tolist():
        richest = np.bincount(part).argmax()
        part[np.flatnonzero(part == richest)[0 if empty < richest else -1]] = empty
    return part


def _groups(columns: list[Labelled], places: np.ndarray) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Number the combinations of the columns' values at these places, in sorted order. Returns those too.

    They are compared as text, so that the same speaker in a CSV and in a file name stays one group.
    """
    codes, names = np.zeros(len(places), np.int64), [tuple[str, ...]()]
    for column in columns:
        own, texts = _numbered(column, str)
        pairs, codes = np.unique(codes * len(texts) + own[column.runs.locate(places)[0]], return_inverse=True)
        names = [(*names[pair // len(texts)], texts[pair % len(texts)]) for pair in pairs.tolist()]
    return codes, names


def _numbered(labelled: Labelled, name_of: Callable[[Any], str]) -> tuple[np.ndarray, list[str]]:
    """Number each run by the name of its value, and return the sorted names too."""
    _, codes, values = labelled
    if isinstance(values, np.ndarray) and values.size:  # each is named once. As bytes, NaN equals itself
        rows = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        keys = rows.view(f"u{rows.shape[1]}" if rows.shape[1] in (1, 2, 4, 8) else f"V{rows.shape[1]}").ravel()
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        codes, values = inverse[codes], values[firsts]
    names = list(map(name_of, values))
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return np.array([numbers[name] for name in names])[codes], list(numbers)


def _class_name(value: Any) -> str:
    """Name a class whichever way it is stored: 1, 1.0 and "1" are one, and so are all blanks."""
    value = plain(value)
    if value is None or value != value:
        return ""
    text = os.fsdecode(value) if isinstance(value, bytes) else str(value)
    return whole[1] if (whole := _ZERO_DECIMALS.fullmatch(text)) else text


def _totals(codes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    totals = np.zeros(int(codes.max()) + 1, np.int64)
    np.add.at(totals, codes, lengths)
    return totals


def _union(*ascending: np.ndarray) -> np.ndarray:
    merged = np.sort(np.concatenate(ascending), kind="stable")  # which merges sorted runs, and is quicker than unique
    return merged[np.diff(merged, prepend=-1) > 0]
