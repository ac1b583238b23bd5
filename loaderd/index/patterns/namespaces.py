"""The two things that patterns are matched against: folders, and the keys inside a file."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, filterfalse

from loaderd.errors import DataError
from loaderd.formats.source import Source
from loaderd.index.patterns.walker import Children
from loaderd.protocol.declaration import Key
from loaderd.storage.concurrent_calls import ConcurrentCalls
from loaderd.storage.registry import store_for
from loaderd.storage.store import is_hidden

FOLDERS_LOOKED_INTO = 1024
_FILE_NAME = re.compile(r".+\.[A-Za-z][A-Za-z0-9]{0,10}", re.DOTALL)


class Folders:
    """The folders and files below a root, without the hidden ones.

    A link that cannot be followed counts as both, so that it is an error only to a pattern that reaches it. So does a
    folder whose name ends in `file_suffix`. Where folders cannot be listed, one is known by any of its `marker_files`.
    """

    def __init__(self, root: str, file_suffix: str | None = None, marker_files: Sequence[str] = ()) -> None:
        self._root, self._store, self._file_suffix = root, store_for(root), file_suffix
        self._markers = [f"/{name}" for name in marker_files if not self._store.can_list] or [""]
        self._listings, self._stats = ConcurrentCalls(are_slow=self._store.is_remote), ConcurrentCalls()
        self._allowed: set[str] = set()
        self._file_like: set[str] = set()  # the paths of broken links that are named like files
        self.passed_over: dict[str, DataError] = {}  # those of them that a pattern tried as folders
        self.extensions: set[str] = set()  # of every file that was listed
        self.file_links: set[str] = set()  # the paths of those that are links
        self.has_folder_links = False

    def children(self, parents: Sequence[Key]) -> list[Children]:
        listed = self._listings.map(self._list, parents)
        links = [(children, os.path.join(folder, name), name) for children, folder, names in listed for name in names]
        are_folders = self._stats.map(self._is_folder, [path for _, path, _ in links])
        for (children, path, name), is_folder in zip(links, are_folders, strict=True):
            if is_folder is not False:
                children.branches.append(name)
            if is_folder is not True:
                children.leaves.append(name)
            self.has_folder_links |= bool(is_folder)
            if is_folder is False:
                self.file_links.add(path)
            if is_folder is None and _FILE_NAME.fullmatch(name):
                self._file_like.add(path)
        for children, _, _ in listed if self._file_suffix is not None else ():
            if named_like_files := {name for name in children.branches if name.endswith(self._file_suffix or "")}:
                children.leaves.extend(named_like_files.difference(children.leaves))
        self.extensions |= {name.rpartition(".")[2] for children, _, _ in listed for name in children.leaves}
        return [children for children, _, _ in listed]

    def lists(self, name: str) -> bool:
        return bool(name) and not is_hidden(name)

    def path(self, key: Key) -> str:
        return os.path.join(self._root, "/" if key == ("",) else "/".join(key))

    def resolve(self, path: str) -> str:
        return self._store.resolve(path)

    def absent(self, paths: Iterable[str]) -> set[str]:
        """Return those of these files that do not exist. Raises DataError where that cannot be found out."""
        distinct = list(dict.fromkeys(paths))  # a table that lists rows or keys names the same files over and over
        return set(compress(distinct, self._stats.map(self._is_absent, distinct)))

    def note_extensions_beside(self, paths: Iterable[str]) -> None:
        """Add to `extensions` those in the folders of these files, up to a limit."""

        def files_in(folder: str) -> list[str]:
            with suppress(DataError):  # a folder may be open to names that are known, but not to listing
                if entries := self._store.list(os.path.join(self._root, folder)):
                    return entries.files + entries.links
            return []

        folders = sorted(set(map(os.path.dirname, paths)))[:FOLDERS_LOOKED_INTO]
        self.extensions |= {
            name.rpartition(".")[2] for names in self._listings.map(files_in, folders) for name in names
        }

    def _is_absent(self, path: str) -> bool:
        folder, slash, name = path.rpartition("/")
        if (folder := os.path.join(self._root, folder + slash)) not in self._allowed:
            self._store.check_allowed(folder)  # resolving a path is slow, and each file is checked when it is opened
            self._allowed.add(folder)
        try:
            # An empty cell names no file.
            return not name or not any(self._store.exists(folder + name + marker) for marker in self._markers)
        except DataError as error:
            self._pass_over(error)
            return True

    def _list(self, parent: Key) -> tuple[Children, str, list[str]]:
        """List one folder. Its path and its links are returned too, since each link needs a further call."""
        entries, folder = None, self.path(parent)
        try:
            entries = self._store.list(folder)
        except DataError as error:
            self._pass_over(error)
        folders, files, links = (list(filterfalse(is_hidden, names)) for names in entries or ((), (), ()))
        return Children(folders, files), folder, links

    def _is_folder(self, link: str) -> bool | None:
        try:
            return self._store.is_folder(link)
        except DataError:
            return None

    def _pass_over(self, error: DataError) -> None:
        """Raise the error, unless it is about a link that is most likely a file, as git-annex leaves them."""
        if error.path not in self._file_like:
            raise error
        self.passed_over[error.path] = error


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
