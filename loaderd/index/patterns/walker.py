"""Match patterns against a tree, a level at a time, so that the tree can list many of its nodes at once."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple, Protocol

from loaderd.errors import DataError
from loaderd.index.patterns.name_search import Listing
from loaderd.index.patterns.syntax import ANY_DEPTH, Pattern, Segment, Wildcard, names_archive
from loaderd.protocol.declaration import Key
from loaderd.storage.concurrent_calls import batches

DEPTH_LIMIT = 32  # `**` takes anything deeper for a cycle of links
BREADTH = 256  # nodes that are listed together. Going deeper after that many finds a cycle before it multiplies
MANY = 32  # patterns, from which on it pays to list what each could find by its literal name


class Children(NamedTuple):
    """The names below a node that a wildcard may match."""

    branches: list[str]  # these have children of their own
    leaves: list[str]


class Tree(Protocol):
    """What a PatternWalker searches: folders, or the keys inside a file."""

    def children(self, parents: Sequence[Key]) -> list[Children]: ...

    def lists(self, name: str) -> bool:
        """Whether `children` gives this name wherever it leads to something."""

    def path(self, key: Key) -> str:
        """Name a node, for messages."""


class Matches(NamedTuple):
    """What a pattern matched in one listing, as parallel lists, since a folder may hold millions of names."""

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


class _Scope(NamedTuple):
    """The names among which a segment is looked for."""

    parent: Key
    deep: bool  # those at any depth below it
    leaves: bool
    archives: bool  # leaves too, where branches are looked for

    def names(self, children: Children) -> list[str]:
        if self.archives:
            return list({*children.branches, *children.leaves})
        return children.leaves if self.leaves else children.branches


class _Trail(NamedTuple):
    """A pattern that is matched as far as `parent`."""

    number: int
    parent: Key
    values: tuple[str, ...]
    rest: Pattern

    def next_wildcard(self, leaves: bool) -> tuple[_Scope, tuple[Segment, ...]]:
        """Where the literal segments lead, and the segments from there on."""
        parent, segments = self.parent, self.rest.segments
        while segments and all(isinstance(token, str) for token in segments[0]):
            parent, segments = (*parent, "".join(map(str, segments[0]))), segments[1:]
        deep = segments[:1] == (ANY_DEPTH,)
        while segments[:1] == (ANY_DEPTH,):
            segments = segments[1:]
        archives = len(segments) > 1 and names_archive(segments[0])
        return _Scope(parent, deep, leaves and len(segments) == 1, archives), segments


class PatternWalker:
    """Matches patterns against one tree, and lists each scope only once however many patterns there are."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._listings: dict[_Scope, Listing[Key]] = {}
        # For the start of many patterns: every name that could come next, with what the start matched to reach it.
        self._junctions: dict[tuple[Pattern, bool], Listing[tuple[Key, tuple[str, ...]]]] = {}

    def walk(self, patterns: Iterable[Pattern]) -> Iterator[tuple[int, Matches]]:
        """Yield the patterns' matches, each with the number of its pattern. A pattern needs at least one segment."""
        for batch in batches((_Trail(number, (), (), pattern) for number, pattern in enumerate(patterns)), BREADTH):
            junction = _junction([trail.rest for trail in batch]) if len(batch) >= MANY or self._junctions else 0
            yield from self._follow(self._shortcuts(batch, junction) if junction else batch)

    def _shortcuts(self, trails: list[_Trail], at: int) -> Iterator[_Trail]:
        """Advance the trails to segment `at`, through listings that they share.

        For `*/{id}.npy` and a table of ids, this lists each folder once instead of trying each id in each folder.
        """
        heads = [
            (Pattern(trail.rest.segments[:at], trail.rest.splits), len(trail.rest.segments) == at + 1)
            for trail in trails
        ]
        for leaves in (False, True):
            self._list_junctions([head for head, is_last in dict.fromkeys(heads) if is_last == leaves], leaves)
        for trail, (head, leaves) in zip(trails, heads, strict=True):
            tail = Pattern(trail.rest.segments[at:], head.splits)
            if not tail.segments or tail.segments[0] == ANY_DEPTH or not self._is_listed(tail.segments[0]):
                yield trail
                continue
            for parent, values in dict.fromkeys(self._junctions[head, leaves].candidates(tail.segments[0])[1]):
                yield _Trail(trail.number, parent, values, tail.filled(dict(zip(head.names, values, strict=True))))

    def _is_listed(self, segment: Segment) -> bool:
        name = Pattern((segment,), False).literal
        return not names_archive(segment) and (name is None or self._tree.lists(name[0]))

    def _list_junctions(self, heads: list[Pattern], leaves: bool) -> None:
        heads = [head for head in heads if (head, leaves) not in self._junctions]
        found: list[list[tuple[str, tuple[Key, tuple[str, ...]]]]] = [[] for _ in heads]
        anything = [Pattern((*head.segments, (Wildcard(None),)), head.splits) for head in heads]
        for number, matches in self._follow(
            (_Trail(at, (), (), pattern) for at, pattern in enumerate(anything)), leaves
        ):
            found[number] += zip(matches.names, zip(matches.parents, matches.values, strict=True), strict=True)
        for head, pairs in zip(heads, found, strict=True):
            self._junctions[head, leaves] = Listing.of(pairs)

    def _follow(self, trails: Iterable[_Trail], leaves: bool = True) -> Iterator[tuple[int, Matches]]:
        """Match the rest of each trail. `leaves` says whether the last segment matches leaves or branches."""
        for batch in batches(trails, BREADTH):
            steps = [trail.next_wildcard(leaves) for trail in batch]
            self._list(scope for scope, segments in steps if segments)
            onward = []
            for trail, (scope, segments) in zip(batch, steps, strict=True):
                if not segments:
                    yield trail.number, Matches([scope.parent[:-1]], [scope.parent[-1]], [trail.values], False)
                    continue
                matches = self._match_below(scope, segments[0])
                if len(segments) > 1:
                    onward.append(_branches(trail, segments, matches))
                elif trail.values:
                    yield trail.number, matches._replace(values=[trail.values + more for more in matches.values])
                else:
                    yield trail.number, matches
            yield from self._follow((trail for branches in onward for trail in branches), leaves)

    def _match_below(self, scope: _Scope, segment: Segment) -> Matches:
        names, parents = self._listings[scope].candidates(segment)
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

    def _list(self, scopes: Iterable[_Scope]) -> None:
        found: dict[_Scope, list[tuple[Key, list[str]]]] = {
            scope: [] for scope in scopes if scope not in self._listings
        }
        for scope, key, names in self._visit([(scope, scope.parent) for scope in found], 0):
            found[scope].append((key, names))
        for scope, nodes in found.items():
            if scope.deep:
                self._listings[scope] = Listing.of((name, key) for key, names in nodes for name in names)
            else:
                [(key, names)] = nodes
                self._listings[scope] = Listing(sorted(names), [key] * len(names))

    def _visit(self, nodes: Iterable[tuple[_Scope, Key]], depth: int) -> Iterator[tuple[_Scope, Key, list[str]]]:
        """The names that each scope takes from its node, and from those below if it is deep."""
        for batch in batches(nodes, BREADTH):
            if depth > DEPTH_LIMIT:
                raise DataError(
                    self._tree.path(batch[0][1]),
                    f"it is more than {DEPTH_LIMIT} levels deep, so links probably form a cycle",
                    "Remove the link, or use a pattern without **",
                )
            below = []
            for (scope, key), children in zip(batch, self._tree.children([key for _, key in batch]), strict=True):
                yield scope, key, scope.names(children)
                if scope.deep:
                    below += [(scope, (*key, name)) for name in children.branches]
            yield from self._visit(below, depth + 1)


def _junction(patterns: Sequence[Pattern]) -> int:
    """The first segment below a wildcard's in which the patterns differ, or 0."""
    is_below_wildcard = False
    for at, segments in enumerate(zip(*(pattern.segments for pattern in patterns), strict=False)):
        if is_below_wildcard and len(set(segments)) > 1:
            return at
        is_below_wildcard |= any(isinstance(token, Wildcard) for token in segments[0])
    return 0


def _branches(trail: _Trail, segments: tuple[Segment, ...], matches: Matches) -> Iterator[_Trail]:
    """A trail through each match of the first of `segments`."""
    names, rest = Pattern(segments[:1], trail.rest.splits).names, Pattern(segments[1:], trail.rest.splits)
    is_repeated = not set(names).isdisjoint(rest.names)
    for key, values in matches.items():
        filled = rest.filled(dict(zip(names, values, strict=True))) if is_repeated else rest
        yield _Trail(trail.number, key, trail.values + values, filled)


@lru_cache(maxsize=256)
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
