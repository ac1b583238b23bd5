"""NumPy's .npz files: a zip archive of .npy files, which are plain ranges unless they are compressed."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from loaderd.arrays.layout import Layout, Region
from loaderd.formats.containers.zip_archive import Archive
from loaderd.formats.file_kinds import INTO_ZIP
from loaderd.formats.npy import array_tree, read_header
from loaderd.formats.source import Source, Stored
from loaderd.formats.unpickling.source import PickleTree
from loaderd.protocol.declaration import Key


class NpzSource(Source):
    """A .npz file. A key begins with a member's name, and further segments lead into an array of objects."""

    key_depth = 1

    def open(self) -> None:
        self._archive = Archive(self)
        names = [name for name in self._archive.names if name.endswith(".npy") and not name.startswith("__MACOSX/")]
        if self._archive.names and not names:
            raise self.error("it is a zip archive without .npy files", f"Read a PyTorch file with ld.pt. {INTO_ZIP}")
        self._members = {name.removesuffix(".npy"): name for name in names}
        self._listed = list(self._members)
        # np.load also finds a member by its whole name, which need not end in .npy.
        self._members |= {name: name for name in self._archive.names if name not in self._members}
        self._trees: dict[str, PickleTree] = {}
        self._is_listed = False  # whether a wildcard has looked at the members

    def children(self, group: Key) -> Iterable[str]:
        if group and group[0] in self._members:
            return self._tree(group[0]).children(group[1:])
        self._archive.check_names()
        self._is_listed |= not group
        return () if group else self._listed

    def locate(self, key: Key) -> Stored | None:
        if key and key[0] in self._members:
            return self._tree(key[0]).locate(key[1:], by_wildcard=self._is_listed)
        self._archive.check_names()
        return None if key else Stored(Layout(None))

    def read(self, key: Key, region: Region) -> Any:
        if not key:
            return {name: self._tree(name).whole() for name in self._listed}
        return self._tree(key[0]).read(key[1:], region)

    def close(self) -> None:
        self._trees.clear()  # they refer back to this source, so they would otherwise wait for the cycle collector
        super().close()

    def _tree(self, name: str) -> PickleTree:
        if name not in self._trees:
            member = self._archive.member(self._members[name])
            deflated = member.offset is None
            layout, start = read_header(partial(self._archive.head, self._members[name]) if deflated else member.head)
            self._trees[name] = array_tree(member, layout, start, (name,))
        return self._trees[name]
