"""Describe the values in an open file, key by key."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from loaderd.arrays.layout import Layout
from loaderd.errors import DataError, LoaderError
from loaderd.formats.opening import reading
from loaderd.formats.registry import is_folder_format
from loaderd.formats.source import Source, Stored
from loaderd.protocol.declaration import Key

KEY_DEPTH = 8  # containers may hold themselves
KEY_LIMIT = 2_000_000  # in one file


class FoundValue(NamedTuple):
    """One value in a surveyed file.

    Attributes:
        is_plain: Whether part of it can be read without decoding.
        traits: The topics of its file's warnings, such as "exif", and any of "palette", "nulls", "coordinate",
            "sparse", "sparse part", or "sampled" if rows that were not looked at may have other shapes.
        rows: Some of its rows, if it is a column or a list of lines.
        size: The bytes of all its rows, if so.
        format: For a row that is a whole file, such as a JPEG: that file's format.
        first_axis: That axis's name, if the file gives one.
        chunk_bytes: What must be decoded to get one of its rows, if it is a column.
        header_bytes: What precedes it in a raw file.
    """

    layout: Layout
    is_plain: bool = False
    traits: frozenset[str] = frozenset()
    rows: tuple[FoundValue, ...] = ()
    size: int = 0
    format: str | None = None
    first_axis: str | None = None
    chunk_bytes: int = 0
    header_bytes: int = 0


Contents = tuple[tuple[Key, FoundValue | None], ...]  # None for a value that is broken
Values = Iterator[tuple[Key, FoundValue | None]]
Note = Callable[[LoaderError], None]  # takes a problem that leaves the rest of the file readable


def keyed_values(source: Source, format: str, note: Note) -> Values:
    """Follow the file's keys down to its arrays and other leaves."""
    pending: deque[Key] = deque([()])
    traits = traits_of_picture(source) if format == "image" else frozenset()
    for _ in range(KEY_LIMIT):
        key = pending.popleft()
        try:
            with reading(format, source.path, key):
                stored, children = _step(source, format, key)
        except DataError as problem:
            note(problem)
            yield key, None
        else:
            pending += children
            if stored is not None and not children:
                packed = ["packed"] if source.warnings.pop("packed", None) else []
                yield key, FoundValue(stored.layout, is_plain(stored), traits.union(packed))
        if not pending:
            return
    raise source.error(f"it has over {KEY_LIMIT:,} keys, too many to inspect", "Declare its fields yourself")


def variables(source: Source, format: str, note: Note) -> Values:
    """Describe a Zarr store's arrays, with what xarray would make of them."""
    from loaderd.formats.zarr.source import ZarrSource

    assert isinstance(source, ZarrSource)
    found: dict[Key, FoundValue | None] = {}
    coordinates: set[Key] = set()
    for key, value in keyed_values(source, format, note):
        axes, others = source.dimensions_and_coordinates(key) if value else ([], [])
        coordinates.update((*key[:-1], name) for name in (*axes, *others))
        found[key] = value and value._replace(first_axis=next(iter(axes), None))
    for key, value in found.items():
        yield key, value._replace(traits=value.traits | {"coordinate"}) if value and key in coordinates else value


def raw_array(source: Source, format: str, note: Note) -> Values:
    """Describe a file without a header, as the options that it was opened with have it."""
    yield (), FoundValue(source.locate_existing(()).layout, True, header_bytes=source.options["header_bytes"])


def is_plain(stored: Stored) -> bool:
    if stored.records:
        return stored.records.stream is None and stored.records.form.kind != "parsed"
    return stored.offset is not None or stored.inlined is not None


def traits_of_picture(source: Source) -> frozenset[str]:
    from loaderd.formats.image.source import ImageSource

    has_palette = isinstance(source, ImageSource) and source.stored_mode == "P"
    return frozenset([*source.warnings, *["palette"] * has_palette])


def _step(source: Source, format: str, key: Key) -> tuple[Stored | None, list[Key]]:
    """Find the value at a key, and the keys below it."""
    may_descend = len(key) < (KEY_DEPTH if source.key_depth is None else source.key_depth)
    if is_folder_format(format) and may_descend and (names := list(source.children(key))):
        return None, [(*key, name) for name in names]  # to locate the group at its top would be an error
    stored = source.locate(key)
    is_array = stored is not None and stored.layout.dtype is not None
    return stored, [(*key, name) for name in source.children(key)] if may_descend and not is_array else []
