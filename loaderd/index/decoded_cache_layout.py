"""Give each array that must be decoded a place in the decoded cache, so that workers need no allocator and no keys.

Pictures in unscanned files have no known size, so their field gets a directory and a heap instead.
"""

import hashlib
import math
import mmap
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.errors import DataError, LoaderError
from loaderd.formats.opening import stored_layout
from loaderd.formats.registry import FORMATS
from loaderd.formats.source import REDUCTIONS
from loaderd.index.model import NONE, Decoding, FileTable, Index, PartIndex, PictureSpace, layout_from_text, narrowed
from loaderd.index.runs import Runs
from loaderd.protocol.dtypes import is_number
from loaderd.protocol.parcel import ALIGNMENT, aligned, parcel_bytes
from loaderd.storage.concurrent_calls import ConcurrentCalls
from loaderd.storage.registry import store_for

SMALLEST_UNIT_BYTES = 64 * 2**10  # smaller chunks are decoded several at a time
LARGEST_UNIT_BYTES = 16 * 2**20  # a window of a long recording should not wait for all of it
MARK_BYTES = 8
SPACE_LIMIT = 2**44  # bytes of addresses; values beyond it are not cached
DIRECTORY_ENTRY = struct.Struct(f"{len(REDUCTIONS)}q")
FILES_MEASURED = 32  # to estimate what a field's pictures take
USUAL_COMPRESSION = 8  # of a photograph
HEAP_HEADROOM, HEAP_SLACK_BYTES = 8, 16 * 2**20  # that estimate is rough, and addresses cost nothing


def plan_decoding(parts: Sequence[PartIndex]) -> Decoding:
    """Lay out the decoded cache.

    Fields that decode the same values share their places, whatever they cut out of them or cast them to.
    """
    known: dict[bytes, np.ndarray] = {}
    spaces: dict[bytes, PictureSpace] = {}
    places: list[dict[str, np.ndarray]] = [{} for _ in parts]
    pictures: list[dict[str, PictureSpace]] = [{} for _ in parts]
    size = 0
    for number, part in enumerate(parts):
        for name, table in part.tables.items():
            if (sizes := _sizes(table)).any():
                if (identity := _identity(table)) not in known:
                    known[identity], size = _place(table, sizes, size)
                places[number][name] = known[identity]
            elif FORMATS[table.spec.format].medium == "image" and not len(table.stamps):
                if (identity := _identity(table)) not in spaces:
                    spaces[identity], size = _picture_space(table, size)
                pictures[number][name] = spaces[identity]
    hashed = hashlib.sha256(b"".join(known) + b"".join(key + parcel_bytes(space) for key, space in spaces.items()))
    return Decoding(places, pictures, size, hashed.digest())


def reachable_bytes(index: Index) -> int:
    """Return the most of the decoded cache that the selected samples can fill. A subset may touch few of the values.

    Each value counts whole, and with the pages that it shares with its two neighbours. For pictures it is an estimate.
    """
    if not index.decoding.size:
        return 0
    total = (
        sum(space.expected_bytes for space in index.decoding.spaces) * index.selection.count // index.part_runs.count
    )
    for number, groups, _, _ in index.runs_by_part(Runs.end_to_end([index.selection.count])):
        part, places = index.parts[number], index.decoding.places[number]
        for name, table in part.fields.items():
            if name in places and isinstance(table, FileTable):
                touched = groups[np.unique(places[name][groups], return_index=True)[1]]  # one group for each value
                total += int(_sizes(table)[touched].sum(dtype=float)) + len(touched) * 2 * mmap.PAGESIZE
    return min(total, index.decoding.size + mmap.PAGESIZE)


@lru_cache(maxsize=4096)
def unit_shape(layout: Layout) -> tuple[int, ...]:
    """Return the shape of a unit, the part of a value that is decoded and cached at a time."""
    assert layout.dtype is not None
    unit = list(map(min, layout.chunks or layout.shape, layout.shape))
    size = math.prod(unit) * layout.dtype.itemsize
    if layout.chunks:
        unit[0] = min(layout.shape[0], unit[0] * max(1, SMALLEST_UNIT_BYTES // size))
    else:
        longest = unit.index(max(unit))
        unit[longest] = -(-unit[longest] // -(-size // LARGEST_UNIT_BYTES))
    return tuple(unit)


@lru_cache(maxsize=4096)
def unit_counts(layout: Layout) -> tuple[int, ...]:
    """Count a value's units along each axis."""
    return tuple(-(-length // unit) for length, unit in zip(layout.shape, unit_shape(layout), strict=True))


def marks_bytes(layout: Layout) -> int:
    """Return the size of the marks, one for each unit, with which a value's place begins."""
    is_one_unit = not layout.chunks and layout.nbytes <= LARGEST_UNIT_BYTES  # as `unit_shape` finds, but slowly
    return aligned(MARK_BYTES * (1 if is_one_unit else math.prod(unit_counts(layout))))


def _sizes(table: FileTable) -> np.ndarray:
    """For each group, the room that its value takes; 0 unless it is an array of numbers that must be decoded."""
    is_decoded = (table.layout != NONE) & (table.offset == NONE) & ~table.is_inlined
    by_layout = np.zeros(len(table.layouts) + 1, np.int64)
    for number in np.unique(table.layout[is_decoded]).tolist():
        by_layout[number] = _room_for(layout_from_text(table.layouts[number]))
    sizes = np.where(is_decoded, by_layout[table.layout], 0)
    if (records := table.records) is None:
        return sizes
    by_file = np.array([*(_room_for(records.stream_of(file)) for file in range(len(table.files))), 0])
    return np.where(records.form[table.file] == NONE, sizes, by_file[table.file])


def _room_for(layout: Layout | None) -> int:
    if layout and layout.dtype is not None and is_number(layout.dtype) and layout.shape and layout.nbytes:
        return min(marks_bytes(layout) + aligned(layout.nbytes), SPACE_LIMIT + 1)
    return 0


def _place(table: FileTable, sizes: np.ndarray, start: int) -> tuple[np.ndarray, int]:
    """Place each distinct value, from `start` on. Returns each group's place, and where the last one ends."""
    values = table.file.astype(np.int64) * len(table.keys) + table.key
    _, first, value_of = np.unique(values, return_index=True, return_inverse=True)
    fitting = np.where(start + np.cumsum(sizes[first], dtype=float) <= SPACE_LIMIT, sizes[first], 0)
    ends = start + np.cumsum(fitting)
    return narrowed(np.where(fitting, ends - fitting, NONE)[value_of]), int(ends[-1])


def _picture_space(table: FileTable, start: int) -> tuple[PictureSpace, int]:
    """Lay out a field's directory and heap from `start` on. Also returns where they end."""
    heap = start + aligned(len(table.files) * DIRECTORY_ENTRY.size)
    expected = len(table.files) * _usual_picture_bytes(table)
    heap_bytes = aligned(max(ALIGNMENT, min(HEAP_HEADROOM * expected + HEAP_SLACK_BYTES, SPACE_LIMIT - heap)))
    return PictureSpace(start, heap, heap_bytes, min(expected, heap_bytes)), heap + heap_bytes


def _usual_picture_bytes(table: FileTable) -> int:
    """Estimate a decoded picture's size from the first, and from the sizes of a few files.

    No other is opened, since a crash here could not be traced to it.
    """

    def file_bytes(file: int) -> int:
        with suppress(LoaderError):  # reading will report it
            return stat.size if (stat := store_for(table.files.prefix).stat(table.files[file])) else 0
        return 0

    files = range(0, len(table.files), -(-len(table.files) // FILES_MEASURED))
    usual = USUAL_COMPRESSION * sum(ConcurrentCalls().map(file_bytes, files)) // len(files)
    with suppress(DataError):
        first = table.files[table.file.item(int(np.argmax(table.file != NONE)))]
        return max(usual, stored_layout(table.spec.format, first, table.spec.options).nbytes)
    return usual


def _identity(table: FileTable) -> bytes:
    """Hash what decides a field's decoded values, so that fields with the same ones can be recognised."""
    spec, used = table.spec, [table.layouts[number] for number in np.unique(table.layout[table.layout != NONE])]
    how = spec.format, FORMATS[spec.format].version, repr(spec.options), table.dependencies
    found = table.files, table.stamps, table.keys, table.file, table.key, table.layout, table.is_inlined, used
    streams = [table.records.streams] if table.records else []
    return hashlib.sha256(parcel_bytes([*how, *found, *streams])).digest()
