"""The keys of a Source, served from a pickle's record or, under trust=True, from the real library."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar

from loaderd.arrays.layout import Region
from loaderd.formats.source import Source, Stored
from loaderd.formats.unpickling.known_calls import exposed
from loaderd.formats.unpickling.nodes import Call, NeedsTrust, Unsupported
from loaderd.formats.unpickling.walkers import LiveWalker, Walker
from loaderd.protocol.declaration import Key

T = TypeVar("T")


class PickleTree:
    """Lists, locates and reads the values of one recorded pickle, which lies at the key `within` of its source.

    `load` really unpickles it. That runs only under trust=True, and only once the record falls short.
    """

    def __init__(
        self, source: Source, root: Any, calls: Iterable[Call], load: Callable[[], Any], within: Key = ()
    ) -> None:
        self._source, self._load, self._within = source, load, within
        self._trusted = bool(source.options.get("trust"))
        self._recorded = Walker(source, root, exposed(calls) if self._trusted else set())
        self._listed: set[Key] = set()  # the containers in which a wildcard has looked

    def children(self, group: Key) -> Iterable[str]:
        self._listed.add(group)
        return self._serve(group, lambda walker: walker.children(group))

    def locate(self, key: Key, *, by_wildcard: bool = False) -> Stored | None:
        """Like `Source.locate`. Only a wildcard may pass over a value that cannot hold the rest of the key."""
        stored = self._serve(key, lambda walker: walker.locate(key))
        if stored is None and not by_wildcard and self._listed.isdisjoint(key[:depth] for depth in range(len(key))):
            self._serve(key, lambda walker: walker.check_absent(key))
        return stored

    def read(self, key: Key, region: Region) -> Any:
        return self._serve(key, lambda walker: walker.read(key, region))

    def whole(self) -> Any:
        return self._serve((), Walker.whole)

    def _serve(self, key: Key, request: Callable[[Walker], T]) -> T:
        """Run a request on the record, and again on the unpickled value if it needs trust and has that."""
        try:
            try:
                return request(self._recorded)
            except NeedsTrust:
                if not self._trusted:
                    raise
            return request(self._loaded)
        except Unsupported as refusal:
            raise self._source.error(refusal.cause, refusal.remedy, self._within + key) from None

    @cached_property
    def _loaded(self) -> Walker:
        try:
            root = self._load()
        except (ImportError, AttributeError) as error:
            raise Unsupported(
                f"it needs code that cannot be found ({error})",
                "Install the package that defines it, or put its module on PYTHONPATH",
            ) from error
        self._source.retained_bytes += self._source.file.stat.size
        return LiveWalker(self._source, root)


class TreeSource(Source):
    """A Source whose whole file is one PickleTree. Subclasses implement `record`."""

    @abstractmethod
    def record(self) -> PickleTree:
        """Parse the file into a tree, without running any code that it names."""

    @cached_property
    def tree(self) -> PickleTree:
        return self.record()

    def open(self) -> None:
        self.tree = self.record()

    def children(self, group: Key) -> Iterable[str]:
        return self.tree.children(group)

    def locate(self, key: Key) -> Stored | None:
        return self.tree.locate(key)

    def read(self, key: Key, region: Region) -> Any:
        return self.tree.read(key, region)

    def close(self) -> None:
        vars(self).pop("tree", None)  # it refers back to this source, so it would wait for the cycle collector
        super().close()
