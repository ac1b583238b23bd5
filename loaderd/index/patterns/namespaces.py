"""The two things that patterns are matched against: folders, and the keys inside a file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse

from loaderd.formats.source import Source
from loaderd.index.patterns.walker import Children
from loaderd.protocol.declaration import Key
from loaderd.storage.concurrent_calls import ConcurrentCalls
from loaderd.storage.registry import store_for
from loaderd.storage.store import is_hidden


class Folders:
    """The folders and files below a root, without the hidden ones."""

    def __init__(self, root: str) -> None:
        self._root, self._store = root, store_for(root)
        self._listings, self._stats = ConcurrentCalls(), ConcurrentCalls()

    def children(self, parents: Sequence[Key]) -> list[Children]:
        listed = self._listings.map(self._list, parents)
        links = [(children, folder, name) for children, folder, names in listed for name in names]
        are_folders = self._stats.map(self._store.is_folder, [os.path.join(folder, name) for _, folder, name in links])
        for (children, _, name), is_folder in zip(links, are_folders, strict=True):
            (children.branches if is_folder else children.leaves).append(name)
        return [children for children, _, _ in listed]

    def lists(self, name: str) -> bool:
        return bool(name) and not is_hidden(name)

    def path(self, key: Key) -> str:
        return os.path.join(self._root, "/" if key == ("",) else "/".join(key))

    def _list(self, parent: Key) -> tuple[Children, str, list[str]]:
        """List one folder. Its path and its links are returned too, since each link needs a further call."""
        entries = self._store.list(folder := self.path(parent)) or ((), (), ())
        folders, files, links = (list(filterfalse(is_hidden, names)) for names in entries)
        return Children(folders, files), folder, links


@dataclass(frozen=True)
class Keys:
    """The keys inside one open file."""

    source: Source

    def children(self, parents: Sequence[Key]) -> list[Children]:
        """List each parent's names as both branches and leaves: telling which would take as long as the scan."""
        return [Children(names, names) for names in (list(self.source.children(parent)) for parent in parents)]

    def lists(self, name: str) -> bool:
        """Trust a listing only where keys are paths. Elsewhere a key has several spellings, such as -1 for the last."""
        return self.source.keys_are_paths and name not in ("", ".")

    def path(self, key: Key) -> str:
        return f"{self.source.path}, key '{'/'.join(key)}'"
