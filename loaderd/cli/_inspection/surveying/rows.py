"""Describe lists of rows: the columns of Parquet and Arrow files, the keys of JSON Lines, and the lines of a text."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.cli._inspection.surveying.values import FoundValue, Note, Values, is_plain, traits_of_picture
from loaderd.errors import DataError
from loaderd.formats.file_kinds import kind_of
from loaderd.formats.opening import open_source, opened, reading
from loaderd.formats.records import ANY_LENGTH, NULL, BadValue, Records
from loaderd.formats.source import Source
from loaderd.index.scan.records import record_content
from loaderd.protocol.declaration import ENCODED_OPTION, WITHIN_OPTION, Key
from loaderd.protocol.dtypes import dtype_from_text
from loaderd.storage.file import MemoryFile, Stat

LINES_PARSED = 200  # of each file: half at its start, and half spread over it
WIDE_COLUMNS = 64
KEYS_LIMIT = 256  # in those lines
FILES_OPENED = 16  # of each column of bytes, at its start
TEXT, BYTES, OBJECTS = (FoundValue(Layout(dtype)) for dtype in (np.dtype(str), np.dtype(bytes), None))

_EMBEDDED = ("image", "audio", "npy")  # whose functions take a field of bytes
_NULLS, _SAMPLED = frozenset(["nulls"]), frozenset(["sampled"])


def columns(source: Source, format: str, note: Note) -> Values:
    """Locate each column, as its field would. In a wide table, one stands for all of its type that have no nulls."""
    names = list(source.children(()))
    types = _plain_types(source) if len(names) > WIDE_COLUMNS and len(set(names)) == len(names) else {}
    by_type: dict[object, FoundValue] = {}
    for number, name in enumerate(names):
        value = by_type.get(types.get(number))
        try:
            if value is None:  # opening parses the whole schema again
                with opened(format, source.path, {WITHIN_OPTION: (name,), ENCODED_OPTION: True}) as column:
                    value = _column(column)
        except DataError as problem:
            note(problem)
        if value and number in types:
            by_type[types[number]] = value
        yield (name,), value


def _plain_types(source: Source) -> dict[int, object]:
    """Find the types of the columns that have one number or text in every row, from the metadata alone."""
    from loaderd.formats.columnar.source import ColumnSource
    from loaderd.formats.columnar.types import is_text, numbers_of

    assert isinstance(source, ColumnSource)
    types: dict[int, object] = {}
    for number, field in enumerate(source.schema):
        if is_text(field.type) or ((form := numbers_of(field.type)) and not form.shape):
            with suppress(DataError):  # locating it reports that
                column = source.column_at([number])
                if all(column.is_complete(group, column.rows[group]) for group in column.groups):
                    types[number] = field.type
    return types


def keys_of_lines(source: Source, format: str, note: Note) -> Values:
    """Parse some of the lines. If they are objects, each of their keys is a column."""
    stored = source.locate_existing(())
    assert stored.records is not None
    lines, [count] = [], stored.layout.shape
    parse, half = source.record_parser({}), min(count, LINES_PARSED // 2)
    spread = range(count) if count <= LINES_PARSED else np.linspace(0, count - 1, half).astype(int).tolist()
    for number in sorted({*range(half), *spread}):
        try:
            lines.append(members(parse(record_content(source, stored.records, number))))
        except BadValue as error:
            place = source.name_record(number, stored.records.starts.item(number))
            note(source.error(f"in {place}, {error}", error.remedy))
    keys = dict.fromkeys(key for line in lines for key in line)
    if len(keys) > KEYS_LIMIT:  # then they are data, and no columns
        lines, keys = [{(): OBJECTS}], {(): None}
    for key in keys:
        traits = frozenset() if all(key in line for line in lines) else _NULLS
        traits |= _SAMPLED if count > 2 * half else frozenset()
        rows = tuple(dict.fromkeys(line[key] for line in lines if key in line))
        yield key, FoundValue(stored.layout, False, traits, rows, source.file.stat.size // len(keys))


def lines_of_text(source: Source, format: str, note: Note) -> Values:
    if stored := source.locate_rows(()):
        yield (), FoundValue(stored.layout, True, rows=(TEXT,), size=source.file.stat.size)


def members(parsed: Any) -> dict[Key, FoundValue]:
    """Describe the members of a JSON object, or else the value itself. Nulls are left out."""
    items: Iterable[tuple[Key, Any]] = [((), parsed)]
    if isinstance(parsed, dict):
        items = (((name,), item) for name, item in parsed.items())
    return {key: _described(item) for key, item in items if item is not None}


def _described(item: Any) -> FoundValue:
    if isinstance(item, int | float | np.ndarray) and not (array := np.asarray(item)).dtype.hasobject:
        return FoundValue(Layout(array.dtype, array.shape))
    return TEXT if isinstance(item, str) else OBJECTS


def _column(source: Source) -> FoundValue:
    stored = source.locate_existing(())
    layout, records = stored.layout, stored.records
    value = FoundValue(Layout(None, layout.shape[:1]), is_plain(stored))
    if not layout.shape[0]:  # an empty shard says nothing of the shapes of rows
        return value
    if records is None:
        row = FoundValue(Layout(layout.dtype, layout.shape[1:]))
        return value._replace(rows=(row,), size=layout.nbytes, chunk_bytes=0 if value.is_plain else layout.chunk_bytes)
    present = np.flatnonzero(records.sizes != NULL)
    traits = _NULLS if len(present) < len(records.sizes) else frozenset()
    rows = tuple(_some_rows(source, records, present))
    traits |= _SAMPLED if records.form.kind == "bytes" and len(present) > FILES_OPENED else frozenset()
    size, chunk = int(records.sizes[present].sum(dtype=np.int64)), records.stream.chunk_bytes if records.stream else 0
    return value._replace(traits=traits, rows=rows, size=size, chunk_bytes=chunk)


def _some_rows(source: Source, records: Records, present: np.ndarray) -> Iterator[FoundValue]:
    """Describe the shortest and the longest array, or the first few files."""
    form, sizes = records.form, records.sizes[present]
    if form.kind == "array":
        item = Layout(dtype_from_text(form.dtype), tuple(1 if n == ANY_LENGTH else n for n in form.shape))
        for size in (int(sizes.min()), int(sizes.max())) if len(sizes) else (0,):
            shape = tuple(size // max(1, item.nbytes) if n == ANY_LENGTH else n for n in form.shape)
            yield FoundValue(replace(item, shape=shape))
    elif form.kind == "bytes":
        files = [_as_file(record_content(source, records, number)) for number in present[:FILES_OPENED].tolist()]
        sound = list(filter(None, files))
        are_files = 2 * len(sound) > len(files) and len({file.format for file in sound}) == 1
        yield from sound if are_files else [BYTES]
    else:
        yield TEXT if form.kind == "text" else OBJECTS


def _as_file(content: bytes) -> FoundValue | None:
    """Read the header of bytes that are a picture, a sound or a .npy file."""
    file = MemoryFile("", Stat(len(content), 0, 0, 0), content)
    readers = kind.readers if (kind := kind_of(file)) else ()
    for format in filter(readers.__contains__, _EMBEDDED):
        with suppress(DataError), closing(open_source(format, "", {}, file)) as source, reading(format, "", (), file):
            traits = traits_of_picture(source) if format == "image" else frozenset()
            return FoundValue(source.locate_existing(()).layout, traits=traits, format=format)
    return None
