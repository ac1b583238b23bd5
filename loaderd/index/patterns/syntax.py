"""Patterns with placeholders, for paths and for the keys inside a file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from loaderd.protocol.declaration import Key
from loaderd.storage.archives.names import is_archive_name

_TOKEN = re.compile(r"\{\{|\}\}|\{[^{}]*\}|\*+|[^{}*]+|.", re.DOTALL)


class Wildcard(NamedTuple):
    """A `{name}` placeholder or a star. `deep` marks `**`, which spans any number of levels."""

    name: str | None  # None for a star
    deep: bool = False


Segment = tuple[str | Wildcard, ...]
ANY_DEPTH: Segment = (Wildcard(None, deep=True),)


@dataclass(frozen=True)
class Pattern:
    """A parsed path or key: a segment for each level, made of literal text and wildcards."""

    segments: tuple[Segment, ...]
    splits: bool  # whether a slash in a filled-in value starts a new segment

    @staticmethod
    def parse(segments: Sequence[str], *, splits: bool) -> Pattern:
        parsed = [_parse_segment(segment, "/".join(segments)) for segment in segments]
        if parsed[-1:] == [ANY_DEPTH]:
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

    @property
    def extension(self) -> str:
        """The literal text after the last dot with which the pattern ends, or ""."""
        last = self.segments[-1][-1] if self.segments[-1] else ""
        return last.rpartition(".")[2] if isinstance(last, str) and "." in last else ""

    def with_extension(self, extension: str) -> Pattern:
        *above, (*tokens, last) = self.segments
        return Pattern((*above, (*tokens, str(last).removesuffix(self.extension) + extension)), self.splits)

    def filled(self, values: Mapping[str, str]) -> Pattern:
        """Return the pattern with these placeholders replaced by literal text."""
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


def names_archive(segment: Segment) -> bool:
    """Whether a segment ends in literal text such as ".tar". No other leads into an archive."""
    ending = takewhile(lambda token: isinstance(token, str), reversed(segment))
    return is_archive_name("".join(map(str, reversed(list(ending)))))


def _parse_segment(segment: str, whole: str) -> Segment:
    if segment == "**":
        return ANY_DEPTH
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


def _spell(token: str | Wildcard, values: Mapping[str, str]) -> str:
    if isinstance(token, str):
        return token
    if token.name is None:
        return "**" if token.deep else "*"
    return values.get(token.name, f"{{{token.name}}}")
