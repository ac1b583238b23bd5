"""Relational joins on the integer codes of placeholders' values."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from loaderd.index.match.entries import TABLE_ROW, Vocabulary
from loaderd.index.model import NONE


@dataclass(frozen=True)
class Relation:
    """A table with a row for each entry and a column for each placeholder, which holds the codes of its values."""

    codes: dict[str, np.ndarray]
    length: int  # kept apart, since there may be no placeholder

    @staticmethod
    def union(relations: Sequence[Relation], vocabulary: Vocabulary) -> Relation:
        """Merge relations into their distinct combinations of values: in the table's order, then in natural order."""
        names = sorted(relations[0].codes, key=lambda name: name != TABLE_ROW)
        stacked = _stacked(relations, names)
        distinct = stacked.taken(np.unique(stacked.identities(), return_index=True)[1])
        return distinct.taken(distinct.natural_order(vocabulary))

    def only(self, names: Collection[str]) -> Relation:
        """Keep only these placeholders."""
        return Relation({name: codes for name, codes in self.codes.items() if name in names}, self.length)

    def taken(self, entries: np.ndarray) -> Relation:
        """Select these entries, in this order."""
        return Relation({name: codes[entries] for name, codes in self.codes.items()}, len(entries))

    def natural_order(self, vocabulary: Vocabulary) -> np.ndarray:
        """Return the indices that sort the entries by their values, with 2 before 10."""
        ranks = [vocabulary.natural_rank(name, codes) for name, codes in self.codes.items()]
        return np.lexsort(ranks[::-1]) if ranks else np.arange(self.length)

    def identities(self) -> np.ndarray:
        """Give each entry a small number, which is equal for entries whose values are all equal."""
        identity = np.zeros(self.length, np.int64)
        for at, codes in enumerate(self.codes.values()):
            combined = identity * (codes.max(initial=0) + 1) + codes
            identity = np.unique(combined, return_inverse=True)[1] if at else combined
        return identity

    def twins(self) -> list[int]:
        """Find two entries that have the same values. Returns an empty list if all differ."""
        identity = self.identities()
        repeated = np.flatnonzero(np.bincount(identity) > 1)
        return np.flatnonzero(identity == repeated[0])[:2].tolist() if repeated.size else []

    def look_up(self, wanted: Relation) -> np.ndarray:
        """Find the entry that has the values of each of `wanted`, or NONE. `wanted` may have more placeholders."""
        both = _stacked([self, wanted], list(self.codes)).identities()
        entry_of = np.full(both.max(initial=0) + 1, NONE)
        entry_of[both[: self.length]] = np.arange(self.length)
        return np.take(entry_of, both[self.length :])


def _stacked(relations: Sequence[Relation], names: Sequence[str]) -> Relation:
    codes = {name: np.concatenate([relation.codes[name] for relation in relations]) for name in names}
    return Relation(codes, sum(relation.length for relation in relations))
