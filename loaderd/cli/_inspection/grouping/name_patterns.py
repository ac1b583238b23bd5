"""Split many names into the part that names a field (x, mask) and the part that names a sample (17, demo_3).

Names that differ only in the second kind of part form a family, which one pattern matches.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.cli._inspection.lexicon import HELD_OUT, ROLES, STEP_ROLES, TRAINING, words
from loaderd.storage.archives.names import is_archive_name

# The segments of a key; or the folders, the stem and the extension of a path.
Name = tuple[str, ...]
Ids = tuple[str, ...]
NameGroups = dict[str, list[Name]]

FIELD_LIMIT = 32  # more kinds of names than this are ids or classes
ALIKE_FIELD_LIMIT = 8  # the same, where nothing but their names tells them apart

_NUMBER = re.compile(r"\d+")
_PARTITION = re.compile(r"([^=]+)=.+", re.DOTALL)
_SEPARATORS = "-_. "
_SEPARATOR = re.compile(f"[{_SEPARATORS}]")


class NameSegment(NamedTuple):
    """The pattern for one segment of a family's names: fixed text, or an id between a prefix and a suffix."""

    prefix: str
    suffix: str | None = None  # None where every name has just the prefix; else an id stands between the two

    @property
    def names_archives(self) -> bool:
        return is_archive_name(self.suffix or "")


@dataclass(frozen=True)
class Family:
    """Names that differ only in their ids, and the pattern that matches them all."""

    segments: tuple[NameSegment, ...]
    names: list[Name]

    @staticmethod
    def of(names: list[Name]) -> Family:
        return Family(tuple(_generalised({name[at] for name in names}) for at in range(len(names[0]))), names)

    def ids(self, depth: int) -> Iterator[Ids]:
        """For each name, the text that varies in its first `depth` segments."""
        cuts = [
            (at, slice(len(prefix), -len(suffix) or None))
            for at, (prefix, suffix) in enumerate(self.segments[:depth])
            if suffix is not None
        ]
        return (tuple([name[at][cut] for at, cut in cuts]) for name in self.names)

    def with_whole_names(self) -> Iterator[Family]:
        """Yield the family of paths whose ids are whole segments, and then the one in which only the first id is."""
        varying = [at for at, segment in enumerate(self.segments[:-1]) if segment.suffix is not None]
        places = [at for at in varying if not self.segments[at].names_archives]
        for whole in places, places[:1]:
            segments = (NameSegment("", "") if at in whole else segment for at, segment in enumerate(self.segments))
            yield Family(tuple(segments), self.names)

    def matches(self, name: Name) -> bool:
        return len(name) == len(self.segments) and all(
            text == prefix if suffix is None else text.startswith(prefix) and text[len(prefix) :].endswith(suffix)
            for text, (prefix, suffix) in zip(name, self.segments, strict=True)
        )


def partition_key(texts: Iterable[str]) -> str | None:
    """Return the key, if all of these folders are called key=value with the same one."""
    keys = {match and match[1] for match in map(_PARTITION.fullmatch, set(texts))}
    return keys.pop() if len(keys) == 1 else None


def overlap(a: Collection[Ids], b: Collection[Ids]) -> bool:
    """Whether most ids of the smaller collection are in the larger.

    Most suffice: a missing partner should be reported, not taken to mean that the two are unrelated.
    """
    smaller, larger = sorted((a, b), key=len)
    return 2 * sum(ids in larger for ids in smaller) > len(smaller)


@dataclass(frozen=True)
class Sorter:
    """Sorts names of one depth into families. A layout is None where it is unknown, or says nothing."""

    layouts: Mapping[Name, Layout | None]
    kind: Literal["keys", "files", "media", "tables"]

    def families(self, names: list[Name]) -> Iterator[Family]:
        """Divide names by data split, field or position for as long as one applies, and yield the families."""
        groups = _by_split(names) or self._by_field(names) or self._by_position(names)
        if groups is None:
            yield Family.of(names)
        else:
            for group in groups.values():
                yield from self.families(group)

    def _by_field(self, names: list[Name]) -> NameGroups | None:
        """Group names by the part of a segment that best seems to name a field, or return None if none does."""
        scored = []
        for at in range(len(names[0])):
            if self.kind == "tables" and at < len(names[0]) - 2 and partition_key(name[at] for name in names):
                continue  # a partition's value is data, whatever it spells
            tried: list[list[list[Name]]] = []
            for label in (_without_numbers, _last_word, _first_word):
                if (groups := _grouped(names, at, label)) and list(groups.values()) not in tried:
                    tried.append(list(groups.values()))
                    scored.append((self._evidence(groups, at), -len(groups), groups))
        evidence, _, best = max(scored, key=lambda score: score[:2], default=((), 0, None))
        return best if any(evidence) else None

    def _by_position(self, names: list[Name]) -> NameGroups | None:
        """Group names by a whole segment, if it tells a few values of different kinds or numbers of axes apart.

        Those are fields even if they are only numbered, as in a pickled tuple of images and labels.
        """
        for at in range(len(names[0])):
            if (groups := _grouped(names, at, str)) and len(groups) <= ALIKE_FIELD_LIMIT:
                forms = map(self._form, groups.values())
                if _forms_differ([{trait: own[trait] for trait in own.keys() & {"kind", "axes"}} for own in forms]):
                    return groups
        return None

    def _evidence(self, groups: NameGroups, at: int) -> tuple[bool, ...]:
        """Test the reasons to take these groups for different fields, the strongest first."""
        sizes = sorted(map(len, groups.values()))
        depth = len(next(iter(groups.values()))[0]) - (self.kind != "keys")  # an extension is no part of an id
        first, *others = (set(Family.of(group).ids(depth)) for group in groups.values())
        are_paired = all(overlap(first, other) for other in others)
        roles = ROLES | STEP_ROLES if self.kind == "keys" else ROLES
        spoken = [words(label) & roles for label in groups]
        # Among many classes or samples, one may happen to be called "left" or "x".
        are_common = self.kind == "keys" or 2 * sum(map(bool, spoken)) >= len(spoken)
        names_roles = are_common and any(own != spoken[0] for own in spoken)
        differ = _forms_differ([self._form(group) for group in groups.values()])
        is_leaf, is_extension = at == depth - 1, at == depth
        are_few = len(groups) <= ALIKE_FIELD_LIMIT and (self.kind == "keys" or len(groups) <= sizes[0])
        numbered = [label for label in groups if "#" in label]
        has_strays = len(numbered) == 1 and sizes[-2] == 1 and len(groups[numbered[0]]) >= len(groups)
        return (
            names_roles and (are_paired or differ),
            differ,
            are_paired and are_few and (is_extension or (is_leaf and self.kind != "media")),
            is_leaf and has_strays and self.kind != "media",
        )

    def _form(self, names: list[Name]) -> dict[object, object]:
        """Find what these values agree on: their type, their number of axes, and the lengths of some."""
        layouts = {layout for name in names if (layout := self.layouts[name])}
        traits = list(map(_traits, layouts))
        form: dict[object, object] = dict(set.intersection(*traits)) if traits else {}
        if len(names) == 1:
            form.pop(0, None)  # one value cannot show that its length is fixed
        return form


def _traits(layout: Layout) -> set[tuple[object, object]]:
    dtype = np.dtype(object) if layout.dtype is None else layout.dtype
    traits: set[tuple[object, object]] = {("kind", dtype.kind), ("axes", len(layout.shape)), *enumerate(layout.shape)}
    return traits if dtype.kind in "SU" else traits | {("bytes", dtype.itemsize)}  # texts differ in length


def _forms_differ(forms: Sequence[Mapping[object, object]]) -> bool:
    seen: dict[object, object] = {}
    return any(seen.setdefault(trait, value) != value for form in forms for trait, value in form.items())


def _by_split(names: list[Name]) -> NameGroups | None:
    """Group names into training and held-out data, if they say which they are. No pattern may match both."""
    for at in range(len(names[0])):
        texts = {name[at] for name in names}
        has_training = any("train" in text.lower() and words(text) & TRAINING for text in texts)
        if len(texts) > 1 and (has_training or all(text.lower() in HELD_OUT for text in texts)):
            groups = _grouped(names, at, lambda text: min(words(text) & (TRAINING | HELD_OUT), default=""))
            is_one_class_of_many = groups and len(groups.get("", ())) > len(names) / 2
            if groups and groups.keys() & HELD_OUT and not is_one_class_of_many:
                return groups
    return None


def _grouped(names: list[Name], at: int, label_of: Callable[[str], str]) -> NameGroups | None:
    """Group names by the label of one segment, if there are several labels but few enough to be fields."""
    groups: NameGroups = {}
    text = label = None
    for name in names:
        if label is None or name[at] != text:
            text, label = name[at], label_of(name[at])
        groups.setdefault(label, []).append(name)
        if len(groups) > FIELD_LIMIT:
            return None
    return groups if len(groups) > 1 else None


def _without_numbers(text: str) -> str:
    return _NUMBER.sub("#", text)


def _first_word(text: str) -> str:
    return _without_numbers(_SEPARATOR.split(text)[0])


def _last_word(text: str) -> str:
    return _without_numbers(_SEPARATOR.split(text)[-1])


def _generalised(texts: set[str]) -> NameSegment:
    if len(texts) == 1:
        return NameSegment(*texts)
    prefix = _common_start(texts)
    return NameSegment(prefix, _common_start(text[len(prefix) :][::-1] for text in texts)[::-1])


def _common_start(texts: Iterable[str]) -> str:
    """Find the texts' common prefix.

    It ends at a separator or before a number, never inside a word or a number, and leaves each text something.
    """
    listed = list(texts)
    common = os.path.commonprefix([text[:-1] for text in listed])  # noqa: RUF071  (these are names, not paths)
    common = common.rstrip("0123456789")
    if all(text[len(common) : len(common) + 1].isdigit() for text in listed):
        return common
    return common[: max(map(common.rfind, _SEPARATORS)) + 1]
