"""Patterns with placeholders, and the walk that matches them against folders or the keys inside a file."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, takewhile
from typing import NamedTuple, Protocol

from loaderd.protocol.declaration import Key
from loaderd.protocol.errors import DataError

DEPTH_LIMIT = 32  # `**` takes anything deeper for a cycle of links
_TOKEN = re.compile(r"\{\{|\}\}|\{[^{}]*\}|\*+|[^{}*]+|.", re.DOTALL)


class Wildcard(NamedTuple):
    name: str | None  # None for a star
    deep: bool = False


Segment = tuple[str | Wildcard, ...]
_ANY_DEPTH: Segment = (Wildcard(None, deep=True),)


@dataclass(frozen=True)
class Pattern:
    segments: tuple[Segment, ...]
    splits: bool  # whether a slash in a filled-in value starts a new segment

    @staticmethod
    def parse(segments: Sequence[str], *, splits: bool) -> Pattern:
        parsed = [_parse_segment(segment, "/".join(segments)) for segment in segments]
        if parsed[-1:] == [_ANY_DEPTH]:
            parsed.append((Wildcard(None),))
        return Pattern(tuple(parsed), splits)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(wildcard.name for wildcard in self._wildcards if wildcard.name))

    @cached_property
    def has_stars(self) -> bool:
        return any(wildcard.name is None for wildcard in self._wildcards)

    @property
    def literal(self) -> Key | None:
        """The one thing that the pattern names, if it has no wildcard."""
        return None if self._wildcards else tuple("".join(map(str, segment)) for segment in self.segments)

    def filled(self, values: Mapping[str, str]) -> Pattern:
        """With these placeholders replaced by literal text."""
        segments: list[list[str | Wildcard]] = []
        for segment in self.segments:
            segments.append([])
            for token in segment:
                if isinstance(token, Wildcard) and token.name and token.name in values:
                    first, *rest = values[token.name].split("/") if self.splits else [values[token.name]]
                    segments[-1].append(first)
                    segments += [[text] for text in rest]
                else:
                    segments[-1].append(token)
        return Pattern(tuple(map(tuple, segments)), self.splits)

    def text(self, values: Mapping[str, str]) -> str:
        """The pattern as a path, with these placeholders filled in."""
        return "/".join(["".join([_spell(token, values) for token in segment]) for segment in self.segments])

    @property
    def _wildcards(self) -> list[Wildcard]:
        return [token for segment in self.segments for token in segment if isinstance(token, Wildcard)]


class Tree(Protocol):
    def children(self, parent: Key, *, leaves: bool) -> Iterable[str]:
        """The names below `parent` that a wildcard may match: the leaves, or those with children of their own."""

    def path(self, key: Key) -> str:
        """For messages."""


class Matches(NamedTuple):
    """Those of one listing. They travel as lists, since a folder may hold millions."""

    parents: list[Key]
    names: list[str]
    values: list[tuple[str, ...]]  # in the order of `Pattern.names`
    were_listed: bool  # if not, there is just one, and it may not exist

    def items(self) -> Iterator[tuple[Key, tuple[str, ...]]]:
        for parent, name, values in zip(self.parents, self.names, self.values, strict=True):
            yield (*parent, name), values

    def paths(self) -> list[str]:
        folders = {parent: "/".join((*parent, "")) for parent in set(self.parents)}
        return [folders[parent] + name for parent, name in zip(self.parents, self.names, strict=True)]


class Walker:
    """Matches patterns against one tree, and lists each of its nodes only once however many patterns there are."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._listings: dict[tuple[Key, bool, bool], tuple[list[str], list[Key]]] = {}

    def walk(self, pattern: Pattern, parent: Key = ()) -> Iterator[Matches]:
        """`pattern` has at least one segment."""
        segments = list(pattern.segments)
        while segments and all(isinstance(token, str) for token in segments[0]):
            parent = (*parent, "".join(map(str, segments.pop(0))))
        if not segments:
            yield Matches([parent[:-1]], [parent[-1]], [()], were_listed=False)
            return
        deep = segments[0] == _ANY_DEPTH
        while segments[0] == _ANY_DEPTH:
            del segments[0]
        segment, rest = segments[0], Pattern(tuple(segments[1:]), pattern.splits)
        matches = self._match_below(parent, segment, deep, leaves=not rest.segments)
        if not rest.segments:
            yield matches
            return
        names = Pattern((segment,), pattern.splits).names
        for key, values in matches.items():
            for below in self.walk(rest.filled(dict(zip(names, values, strict=True))), key):
                yield below._replace(values=[values + more for more in below.values])

    def _match_below(self, parent: Key, segment: Segment, deep: bool, leaves: bool) -> Matches:
        names, parents = self._listing(parent, deep, leaves)
        prefix = "".join(map(str, takewhile(lambda token: isinstance(token, str), segment)))
        first = bisect_left(names, prefix)
        last = bisect_right(names, prefix, first, key=lambda name: name[: len(prefix)])
        names, parents = names[first:last], parents[first:last]
        greedy = _compile(segment, "")
        groups = [match and match.groups() for match in map(greedy.fullmatch, names)]
        fits = [found is not None for found in groups]
        values = [found for found in groups if found is not None]
        matches = Matches(list(compress(parents, fits)), list(compress(names, fits)), values, were_listed=True)
        if sum(isinstance(token, Wildcard) for token in segment) > 1:
            self._check_unambiguous(matches, segment)
        return matches

    def _check_unambiguous(self, matches: Matches, segment: Segment) -> None:
        lazy = _compile(segment, "?")
        for parent, name, values in zip(matches.parents, matches.names, matches.values, strict=True):
            if (other := lazy.fullmatch(name)) and other.groups() != values:
                raise DataError(
                    self._tree.path((*parent, name)),
                    f"it fits '{Pattern((segment,), False).text({})}' in two ways: "
                    f"{other.groupdict()} and {dict(zip(lazy.groupindex, values, strict=True))}",
                    "Use one placeholder for that part of the name, or put more literal text between them",
                )

    def _listing(self, parent: Key, deep: bool, leaves: bool) -> tuple[list[str], list[Key]]:
        """Sorted names and their parents, so that a literal prefix finds its matches by bisection."""
        if (parent, deep, leaves) not in self._listings:
            if deep:
                below = self._descendants(parent, 0)
                pairs = sorted((name, key) for key in below for name in self._tree.children(key, leaves=leaves))
                listing = [name for name, _ in pairs], [key for _, key in pairs]
            else:
                names = sorted(self._tree.children(parent, leaves=leaves))
                listing = names, [parent] * len(names)
            self._listings[parent, deep, leaves] = listing
        return self._listings[parent, deep, leaves]

    def _descendants(self, parent: Key, depth: int) -> Iterator[Key]:
        if depth > DEPTH_LIMIT:
            raise DataError(
                self._tree.path(parent),
                f"it is more than {DEPTH_LIMIT} levels deep, so links probably form a cycle",
                "Remove the link, or use a pattern without **",
            )
        yield parent
        for name in self._tree.children(parent, leaves=False):
            yield from self._descendants((*parent, name), depth + 1)


def _parse_segment(segment: str, whole: str) -> Segment:
    if segment == "**":
        return _ANY_DEPTH
    tokens: list[str | Wildcard] = []
    for token in _TOKEN.findall(segment):
        if token in ("{{", "}}"):
            tokens.append(token[0])
        elif token[0] == "*":
            tokens.append(Wildcard(None))
        elif token[0] not in "{}":
            tokens.append(token)
        elif len(token) > 2 and ":" not in token:
            tokens.append(Wildcard(token[1:-1]))
        else:
            raise ValueError(
                f"the pattern {whole!r} has the invalid placeholder {token!r}. "
                "Write {name}, which matches any text, or {{ and }} for literal braces."
            )
    return tuple(tokens)


def _compile(segment: Segment, laziness: str) -> re.Pattern[str]:
    groups: dict[str, str] = {}
    parts = []
    for token in segment:
        if isinstance(token, str):
            parts.append(re.escape(token))
        elif token.name is None:
            parts.append(f".*{laziness}")
        elif token.name in groups:
            parts.append(f"(?P={groups[token.name]})")
        else:
            groups[token.name] = token.name if token.name.isidentifier() else f"_{len(groups)}"
            parts.append(f"(?P<{groups[token.name]}>.+{laziness})")
    return re.compile("".join(parts), re.DOTALL)


def _spell(token: str | Wildcard, values: Mapping[str, str]) -> str:
    if isinstance(token, str):
        return token
    if token.name is None:
        return "**" if token.deep else "*"
    return values.get(token.name, f"{{{token.name}}}")
