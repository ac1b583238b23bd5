"""Joins on integers. A relation gives, for each placeholder, the code of every entry's value."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from loaderd.index.match.entries import TABLE_ROW, Vocabulary
from loaderd.index.model import NONE


@dataclass(frozen=True)
class Relation:
    codes: dict[str, np.ndarray]
    length: int  # kept apart, since there may be no placeholder

    @staticmethod
    def union(relations: Sequence[Relation], vocabulary: Vocabulary) -> Relation:
        """Every combination of values that one of them has: in the table's order, then in natural order."""
        names = sorted(relations[0].codes, key=lambda name: name != TABLE_ROW)
        stacked = _stacked(relations, names)
        distinct = stacked.taken(np.unique(stacked.identities(), return_index=True)[1])
        return distinct.taken(distinct.natural_order(vocabulary))

    def only(self, names: Collection[str]) -> Relation:
        return Relation({name: codes for name, codes in self.codes.items() if name in names}, self.length)

    def taken(self, entries: np.ndarray) -> Relation:
        return Relation({name: codes[entries] for name, codes in self.codes.items()}, len(entries))

    def natural_order(self, vocabulary: Vocabulary) -> np.ndarray:
        ranks = [vocabulary.natural_rank(name, codes) for name, codes in self.codes.items()]
        return np.lexsort(ranks[::-1]) if ranks else np.arange(self.length)

    def identities(self) -> np.ndarray:
        """A small number for each entry, equal where all of their values are."""
        identity = np.zeros(self.length, np.int64)
        for at, codes in enumerate(self.codes.values()):
            combined = identity * (codes.max(initial=0) + 1) + codes
            identity = np.unique(combined, return_inverse=True)[1] if at else combined
        return identity

    def twins(self) -> list[int]:
        """Two entries that have the same values, or none."""
        identity = self.identities()
        repeated = np.flatnonzero(np.bincount(identity) > 1)
        return np.flatnonzero(identity == repeated[0])[:2].tolist() if repeated.size else []

    def look_up(self, wanted: Relation) -> np.ndarray:
        """For each of `wanted`, which may have more placeholders, the entry that has its values, or NONE."""
        both = _stacked([self, wanted], list(self.codes)).identities()
        entry_of = np.full(both.max(initial=0) + 1, NONE)
        entry_of[both[: self.length]] = np.arange(self.length)
        return np.take(entry_of, both[self.length :])


def _stacked(relations: Sequence[Relation], names: Sequence[str]) -> Relation:
    codes = {name: np.concatenate([relation.codes[name] for relation in relations]) for name in names}
    return Relation(codes, sum(relation.length for relation in relations))
