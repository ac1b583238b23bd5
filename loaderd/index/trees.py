"""The two things that patterns are matched against: folders, and the keys inside a file."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from loaderd.formats.access import check_allowed, unreachable
from loaderd.formats.source import Source
from loaderd.protocol.declaration import Key


@dataclass(frozen=True)
class Folders:
    root: str

    def children(self, parent: Key, *, leaves: bool) -> Iterable[str]:
        folder = self.path(parent)
        check_allowed(folder)
        try:
            with os.scandir(folder) as entries:
                return [entry.name for entry in entries if entry.is_dir() != leaves and not is_hidden(entry.name)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise unreachable(folder, error) from None

    def path(self, key: Key) -> str:
        return os.path.join(self.root, "/" if key == ("",) else "/".join(key))


@dataclass(frozen=True)
class Keys:
    source: Source

    def children(self, parent: Key, *, leaves: bool) -> Iterable[str]:
        return self.source.children(parent)

    def path(self, key: Key) -> str:
        return f"{self.source.path}, key '{'/'.join(key)}'"


def is_hidden(name: str) -> bool:
    return name[:1] == "." or name == "__MACOSX"
