"""The interface of a format: where a file's arrays lie, and how to decode those that are not plain bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Layout, Region, span
from loaderd.arrays.lazy import LazyImage, ReadRegion, lazily
from loaderd.errors import DataError
from loaderd.formats.records import RecordForm, Records, decoded_text
from loaderd.formats.tables import TypedTable
from loaderd.protocol.declaration import Key
from loaderd.protocol.dtypes import dtype_from_text
from loaderd.storage.byte_runs import run_slices
from loaderd.storage.file import FETCH_AGAIN, File, Stamp
from loaderd.system.sizes import DECODED_LIMIT, format_bytes

REDUCTIONS = (1, 2, 4)  # at which a picture may be decoded; at 8, JPEG's colours are off by over a grey level
RECENT_BYTES = 8 * 2**20  # of a file's decoded chunks that are kept for their other rows


@dataclass(frozen=True)
class Stored:
    """Where a value lies. With neither `offset` nor `inlined`, only `Source.read` can get it."""

    layout: Layout
    offset: int | None = None  # the file holds the array as plain bytes from here on
    inlined: np.ndarray | None = None  # the array itself, where finding it meant decoding it; it goes into the index
    records: Records | None = None  # where its items lie, if it is a list that is read by range


class Source(ABC):
    """An open file of one format. Callers work inside `reading`, which turns any exception into a DataError."""

    # Whether the index locates every value ahead of time. False where a header is as cheap to check while reading.
    scanned: ClassVar[bool] = True
    # Whether a slash in a key separates two levels, as in a path.
    keys_are_paths: ClassVar[bool] = False
    # Whether its library opens a local file by its path, so that `file` must be the file itself and no snapshot.
    opens_path: ClassVar[bool] = False
    # How many levels of keys its fields can name, if there is a limit.
    key_depth: ClassVar[int | None] = None
    # Whether its value is a list of rows, which `locate` describes as records or, if they are alike, as an array.
    has_records: ClassVar[bool] = False
    # The form of a whole file as one record, if it can be read that way.
    whole_form: ClassVar[RecordForm | None] = None

    def __init__(self, file: File, options: Mapping[str, Any]) -> None:
        """Take over `file`, and open it with the field's `options`. Those that have a default may be left out."""
        self.file, self.path, self.options = file, file.path, options
        self.self_contained = True  # False once a value proves to depend on another file: it is then not cached
        self.dependencies: dict[str, Stamp] = {}  # those other files, as they were first seen; the index keeps this
        self.indexed: Mapping[str, Sequence[int]] = {}  # that, as the present reader's index has it
        self.retained_bytes = 0  # decoded data kept for later reads; a worker closes sources to bound the total
        self.warnings: dict[str, str] = {}  # by topic
        self.max_reduction: int | None = None  # the largest that `read_picture` takes; None if it is no picture
        self.plan: Any = None  # the `Records.plan` that the scan has kept
        try:
            self.open()
        except BaseException:
            self.file.close()
            raise

    @abstractmethod
    def open(self) -> None:
        """Check that `file` holds this format, and read what describes the whole file."""

    def children(self, group: Key) -> Iterable[str]:
        """List the names directly below `group`. There are none if it is absent or no container."""
        return ()

    @abstractmethod
    def locate(self, key: Key) -> Stored | None:
        """Find where the value at `key` lies. Returns None if there is none."""

    def locate_rows(self, key: Key) -> Stored | None:
        """Like `locate`, for a field that takes the value's rows."""
        return self.locate(key)

    def locate_existing(self, key: Key) -> Stored:
        """Find where the value at `key` lies, or raise if there is none."""
        if (stored := self.locate(key)) is None:
            raise self.error("there is no array at this key", "Check the key", key)
        return stored

    def read(self, key: Key, region: Region) -> Any:
        """Decode a located value through the format's library: that region of an array, or all of anything else."""
        raise NotImplementedError

    def read_rows(self, key: Key, rows: np.ndarray, others: Region) -> np.ndarray:
        """Decode an array's `rows`, which are distinct and in rising order, with the region `others` of each.

        A format whose calls cost as much as a small row does better than this loop.
        """
        arrays = [self.read(key, (run, *others)) for run in row_runs(rows)]
        return np.concatenate(arrays, dtype=arrays[0].dtype) if len(arrays) > 1 else np.asarray(arrays[0])

    def read_picture(self, key: Key, reduction: int) -> np.ndarray:
        """Decode a whole picture, with its height and width divided by `reduction`, a power of two, and rounded up."""
        raise NotImplementedError

    @classmethod
    def record_parser(cls, options: Mapping[str, Any]) -> Callable[[bytes], Any]:
        """Return the function that makes a value of a "parsed" record's bytes. It raises BadValue for bad ones."""
        raise NotImplementedError

    @classmethod
    def parser_of(cls, form: RecordForm, options: Mapping[str, Any]) -> Callable[[bytes], Any]:
        """Return the function that makes a value of a record of this form."""
        if form.kind == "array":
            dtype = dtype_from_text(form.dtype)
            return lambda content: np.frombuffer(content, dtype).reshape(form.shape)
        return cls.record_parser(options) if form.kind == "parsed" else decoded_text if form.kind == "text" else bytes

    def name_record(self, number: int, start: int) -> str:
        """Name the record with this number and offset, for a message."""
        return f"row {number:,}"

    def table(self, wanted: Collection[str]) -> TypedTable:
        """Load the file as a dataset's table: the `wanted` columns, and those of numbers, times and short texts."""
        raise NotImplementedError

    def lazy_value(self, stored: Stored, read: ReadRegion, read_picture: Callable[[int], np.ndarray]) -> Any:
        """Return a located value, as a lazy array if it is one. The two functions wrap the methods of their names."""
        layout, offset = stored.layout, stored.offset
        if stored.inlined is not None:
            return stored.inlined
        if offset is not None:
            return lazily(lambda region: Extent.of(layout, offset, region).read(self.file), layout)
        return (
            lazily(read, layout) if self.max_reduction is None else LazyImage(read_picture, layout, self.max_reduction)
        )

    def stored_ranges(self, key: Key, region: Region) -> Iterable[tuple[int, int]]:
        """List the offset and size of each range that `read` would need, as far as they are known, for prefetching."""
        return ()

    def prefetch(self, key: Key, regions: Iterable[Region]) -> None:
        """Start reading what these regions need. A format whose values lie in `file` writes `stored_ranges` instead."""
        for region in regions:
            for offset, size in self.stored_ranges(key, region):
                self.file.prefetch(offset, size)

    def has_changed(self, key: Key) -> bool:
        """For a format of folders, whether a quick look shows that a value's files are no longer those in `indexed`."""
        return False

    def is_packed(self, key: Key) -> bool:
        """Whether `read` must decode a whole chunk, or else the whole value, to get any of it."""
        return True

    def deciding_header(self) -> bytes:
        """Return the file's header, if any file that begins with it holds the same layout right after it.

        Unscanned files can then be read in place, by comparing headers. The default, no bytes, rules that out.
        """
        return b""

    def close(self) -> None:
        self.file.close()

    def plain(self, layout: Layout, offset: int, key: Key = ()) -> Stored:
        """Describe an array that is stored as plain bytes from `offset` on. Raises if the file is too short for it."""
        assert layout.dtype is not None
        end = offset + span(layout.shape, layout.byte_strides, layout.dtype.itemsize)
        if end > self.file.stat.size:
            raise truncated(self.path, self.file.stat.size, end, key)
        return Stored(layout, offset)

    def content(self) -> bytes:
        """Read the whole file."""
        self.check_decoded_size(size := self.file.stat.size)
        if len(content := self.file.read(0, size)) < size:
            raise EOFError("the file was truncated while it was being read")
        return content

    def listed(self, records: Records) -> Stored:
        """Describe a list whose items are these records."""
        return Stored(Layout(None, (len(records.starts),)), records=records)

    def check_decoded_size(self, size: int, key: Key = ()) -> None:
        """Raise if `size` is over DECODED_LIMIT. Call it before allocating what a header asks for."""
        if size > DECODED_LIMIT:
            raise self.error(
                f"decoding it would take {format_bytes(size)}, over the limit of {format_bytes(DECODED_LIMIT)}",
                "If the file is sound, store it uncompressed or in smaller pieces",
                key,
            )

    def warn(self, topic: str, surprise: str, remedy: str, key: Key = ()) -> None:
        """Tell the user of a value that is delivered, but may not be what was meant. A field warns once of a topic.

        Call it from `open` or `locate`, whose warnings are cached with the scan. An unscanned format may from `read`.
        """
        self.warnings.setdefault(topic, str(self.error(surprise, remedy, key)))

    def error(self, cause: str, remedy: str, key: Key = ()) -> DataError:
        return DataError(self.path, cause, remedy, "/".join(key))


def without_dots(key: Key) -> Key:
    """Leave out the empty names and dots, which mean nothing in a key that is a path."""
    return tuple(name for name in key if name not in ("", "."))


def row_runs(rows: np.ndarray) -> list[slice]:
    """Return the slices that select the same as these rising numbers."""
    return [slice(rows.item(run.start), rows.item(run.stop - 1) + 1, 1) for run in run_slices(np.diff(rows) == 1)]


def truncated(path: str, size: int, needed: int, key: Key = ()) -> DataError:
    return DataError(
        path,
        f"the file is truncated: it has {size:,} bytes, but its header declares {needed:,}",
        FETCH_AGAIN,
        "/".join(key),
    )
