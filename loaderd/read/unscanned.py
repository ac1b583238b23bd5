"""Get the values of files that the index has not opened: from the files, or pictures from the decoded cache."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.arrays.lazy import LazyImage
from loaderd.errors import LoaderError
from loaderd.formats.opening import open_source
from loaderd.formats.registry import is_folder_format
from loaderd.formats.source import Source, Stored
from loaderd.index.model import FileTable, PictureSpace, layout_from_text
from loaderd.protocol.declaration import Key, Windows
from loaderd.read.cache.decoded import mark_of
from loaderd.read.cache.pictures import CachedPicture, Header, PictureCache
from loaderd.read.decoder import Decoder
from loaderd.read.resources import Resources
from loaderd.storage.ranges.read_threads import Snapshot
from loaderd.storage.ranges.reader import RangeReader

_Result = TypeVar("_Result")


class _NotCached(Exception):
    """A picture is wanted at a reduction that the cache does not have."""


class UnscannedFiles:
    """Opens a field's file for each sample, to find the layout that the index lacks."""

    def __init__(
        self, table: FileTable, resources: Resources, storage: RangeReader, decoder: Decoder, space: PictureSpace | None
    ) -> None:
        self._table, self._spec, self._storage, self._decoder = table, table.spec, storage, decoder
        self._pictures = PictureCache(resources.cache, space) if resources.cache and space else None
        self._warnings = resources.warnings

    def seems_cached(self, file: int) -> bool:
        return self._pictures is not None and self._pictures.seems_to_hold(file)

    def read(self, file: int, key: Key, snapshot: Snapshot | None, use: Callable[[Any], _Result]) -> _Result:
        """Return what `use` makes of the value. An array is lazy, and can be loaded during that call only."""
        path = self._table.files[file]
        if cached := self._cached(file, path, snapshot):
            with suppress(_NotCached):
                layout, max_reduction, warnings = cached.header
                self._note(warnings)
                return use(LazyImage(partial(_kept, cached), layout, max_reduction))
        is_folder = is_folder_format(self._spec.format)
        opened = None if is_folder else (snapshot and snapshot.file) or self._storage.files.open(file)
        with closing(open_source(self._spec.format, path, self._spec.options, opened)) as source:
            # A file that was written a moment ago could be written again without a change in its times.
            may_keep = self._pictures and source.file.stat.is_settled and (not snapshot or snapshot.is_settled)
            stored = source.locate_existing(key)
            if len(self._table.stamps) and self._needed_checking(stored.layout):
                raise source.error("it could not be read when the dataset was indexed", "Make a new Loader", key)
            result = use(self._value(file if may_keep else None, source, key, stored))
            self._storage.after_reading(source.file, file, 0, source.file.stat.size)
            self._note(source.warnings)
            return result

    def _cached(self, file: int, path: str, snapshot: Snapshot | None) -> CachedPicture | None:
        if self._pictures and self._pictures.seems_to_hold(file):
            with suppress(LoaderError):  # opening it will report that
                stat = snapshot.stat if snapshot else self._storage.files.store.stat(path)
                return stat and self._pictures.get(file, mark_of(stat))
        return None

    def _value(self, entry: int | None, source: Source, key: Key, stored: Stored) -> Any:
        """Return an open file's value. A picture is cached as this `entry` once it is decoded, if there is one."""
        self._decoder.was_used |= stored.offset is None and stored.inlined is None
        header = Header(stored.layout, source.max_reduction or 1, source.warnings)  # to which decoding may add
        return source.lazy_value(stored, partial(source.read, key), partial(self._decode, entry, source, key, header))

    def _decode(self, entry: int | None, source: Source, key: Key, header: Header, reduction: int) -> np.ndarray:
        stat, pixels = source.file.stat, source.read_picture(key, reduction)
        if self._pictures and entry is not None and source.file.current_stat() == stat:
            self._pictures.put(entry, mark_of(stat), header, reduction, pixels)
        return pixels

    def _needed_checking(self, layout: Layout) -> bool:
        """Whether the index would have compared this value with others: in length for windows, or in sample rate."""
        has_windows = any(isinstance(step, Windows) for step in self._spec.operations)
        return has_windows or layout.rate != layout_from_text(self._table.layouts[0]).rate

    def _note(self, warnings: dict[str, str]) -> None:
        for topic, text in warnings.items():
            self._warnings.setdefault(f"{topic} {self._spec.path}", text)


def _kept(cached: CachedPicture, reduction: int) -> np.ndarray:
    if reduction not in cached.by_reduction:
        raise _NotCached
    return cached.by_reduction[reduction]
