"""The two things that patterns are matched against: folders, and the keys inside a file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from loaderd.formats.source import Source
from loaderd.index.match.walker import Children
from loaderd.protocol.declaration import Key
from loaderd.storage.concurrent_calls import ConcurrentCalls
from loaderd.storage.local.confinement import check_allowed
from loaderd.storage.local.store import unreachable


@dataclass(frozen=True)
class Folders:
    root: str
    _listings: ConcurrentCalls = field(default_factory=ConcurrentCalls)
    _stats: ConcurrentCalls = field(default_factory=ConcurrentCalls)

    def children(self, parents: Sequence[Key]) -> list[Children]:
        listed = self._listings.map(self._list, parents)
        links = [(children, link) for children, own in listed for link in own]
        are_folders = self._stats.map(_is_folder, [link for _, link in links])
        for (children, link), is_folder in zip(links, are_folders, strict=True):
            (children.branches if is_folder else children.leaves).append(link.name)
        return [children for children, _ in listed]

    def lists(self, name: str) -> bool:
        return bool(name) and not is_hidden(name)

    def path(self, key: Key) -> str:
        return os.path.join(self.root, "/" if key == ("",) else "/".join(key))

    def _list(self, parent: Key) -> tuple[Children, list[os.DirEntry[str]]]:
        """Links come apart, since each needs a stat to tell whether it is a folder."""
        folder, children, links = self.path(parent), Children([], []), []
        check_allowed(folder)
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if is_hidden(name := entry.name):
                        continue
                    if entry.is_symlink():
                        links.append(entry)
                    else:
                        (children.branches if entry.is_dir() else children.leaves).append(name)
        except (FileNotFoundError, NotADirectoryError):
            return Children([], []), []
        except OSError as error:
            raise unreachable(folder, error) from None
        return children, links


@dataclass(frozen=True)
class Keys:
    source: Source

    def children(self, parents: Sequence[Key]) -> list[Children]:
        """Any name may be either: looking each one up would take as long as the scan itself."""
        return [Children(names, names) for names in (list(self.source.children(parent)) for parent in parents)]

    def lists(self, name: str) -> bool:
        """Elsewhere a key has several spellings, such as -1 for a list's last item."""
        return self.source.keys_are_paths and name not in ("", ".")

    def path(self, key: Key) -> str:
        return f"{self.source.path}, key '{'/'.join(key)}'"


def is_hidden(name: str) -> bool:
    return name[:1] == "." or name == "__MACOSX"


def _is_folder(link: os.DirEntry[str]) -> bool:
    try:
        return link.is_dir()
    except NotADirectoryError:  # it dangles, which reading will report
        return False
    except OSError as error:
        raise unreachable(link.path, error) from None
