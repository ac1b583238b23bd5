"""Search a listing's names once for each row of a table, without reading them all each time."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import Generic, TypeVar

import numpy as np

from loaderd.index.patterns.syntax import Segment

FEW_NAMES = 16  # are quicker to try than to narrow down
FULL_SEARCHES = 8  # cost about as much as indexing the names' substrings, which is put off until then
GRAM_BYTES = 8

T = TypeVar("T")


class Listing(Generic[T]):
    """Sorted names, each with a note of where it lies, that can be searched for a pattern's segment."""

    def __init__(self, names: list[str], places: list[T]) -> None:
        self._names, self._places, self._searched = names, places, 0

    @staticmethod
    def of(pairs: Iterable[tuple[str, T]]) -> Listing[T]:
        ordered = sorted(pairs)
        return Listing([name for name, _ in ordered], [place for _, place in ordered])

    def candidates(self, segment: Segment) -> tuple[list[str], list[T]]:
        """The names that fit `segment`, perhaps among others, with their places."""
        prefix = _prefix(segment)
        first = bisect_left(self._names, prefix)
        last = bisect_right(self._names, prefix, first, key=lambda name: name[: len(prefix)])
        if last - first > FEW_NAMES:
            self._searched += last - first
            if self._searched > FULL_SEARCHES * len(self._names):
                found = self._substrings.containing(_literals(segment), fewer_than=last - first)
                if found is not None:
                    return [self._names[at] for at in found], [self._places[at] for at in found]
        return self._names[first:last], self._places[first:last]

    @cached_property
    def _substrings(self) -> _SubstringIndex:
        return _SubstringIndex(self._names)


class _SubstringIndex:
    """Finds the names that contain a text.

    The names lie end to end, with a zero byte round each, and every position is sorted by the 8 bytes from there on.
    """

    def __init__(self, names: Sequence[str]) -> None:
        encoded = [_encode(name) for name in names]
        grams = _grams(b"\0" + b"\0".join(encoded) + bytes(GRAM_BYTES))
        order = np.argsort(grams)
        numbers = np.arange(len(names), dtype=np.min_scalar_type(len(names)))
        spans = np.fromiter(map(len, encoded), np.int64) + 1
        spans[-1] += 1
        self._grams, self._owners = grams[order], np.repeat(numbers, spans)[order]

    def containing(self, texts: Iterable[str], *, fewer_than: int) -> list[int] | None:
        """The names that hold the rarest piece of these texts, if that piece is rare enough."""
        best = None
        for text in map(_encode, texts):
            firsts = self._grams.searchsorted(_grams(text.ljust(GRAM_BYTES, b"\0")))
            lasts = self._grams.searchsorted(_grams(text.ljust(GRAM_BYTES, b"\xff")), "right")
            rarest = (lasts - firsts).argmin()
            if lasts[rarest] - firsts[rarest] < fewer_than:
                best = self._owners[firsts[rarest] : lasts[rarest]]
                fewer_than = len(best)
        return None if best is None else sorted(set(best.tolist()))


def _prefix(segment: Segment) -> str:
    return "".join(map(str, takewhile(lambda token: isinstance(token, str), segment)))


def _literals(segment: Segment) -> list[str]:
    """The texts between a segment's wildcards, with a zero where one begins or ends the name."""
    runs = groupby(("\0", *segment, "\0"), lambda token: isinstance(token, str))
    return [text for is_text, run in runs if is_text and (text := "".join(map(str, run))).strip("\0")]


def _grams(data: bytes) -> np.ndarray:
    return np.ndarray(len(data) - GRAM_BYTES + 1, ">u8", data, strides=1).astype(np.uint64)


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
