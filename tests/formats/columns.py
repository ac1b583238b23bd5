"""Make random Arrow columns, write them in every way, and read them from a Source as the index and a worker do."""

import decimal
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import all_of
from loaderd.formats.opening import open_source, reading
from loaderd.formats.records import NULL
from loaderd.protocol.declaration import WITHIN_OPTION

NUMBERS = [pa.bool_(), pa.int8(), pa.uint16(), pa.int32(), pa.uint64(), pa.float16(), pa.float32(), pa.float64()]
TIMES = {
    pa.timestamp("us", "Asia/Tokyo"): "M8[us]",
    pa.timestamp("ns"): "M8[ns]",
    pa.date32(): "M8[D]",
    pa.duration("ms"): "m8[ms]",
    pa.time32("ms"): "m8[ms]",
    pa.time64("us"): "m8[us]",
}
STRINGS = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()]
OTHERS = [pa.binary(3), pa.decimal128(9, 2), pa.null()]


def pick(random, choices):
    return choices[random.integers(len(choices))]


def random_column(random, rows, *, nulls, for_parquet, depth=0, in_list=False):
    """A column of a random type. Integers and bools in lists are never null, since that is an error."""
    mask = random.random(rows) < 0.3 if nulls and random.random() < 0.6 else np.zeros(rows, bool)
    below = {"nulls": nulls, "for_parquet": for_parquet, "depth": depth + 1}
    kinds = ["number", "number", "time", "string", "other"] + ["list", "list", "even", "fixed", "struct"] * (depth < 2)
    kind = pick(random, kinds + ["map", "dictionary", "view"] * (depth < 2 and not in_list))
    if kind in ("list", "even", "map"):
        lengths = np.full(rows, random.integers(4)) if kind == "even" else random.integers(4, size=rows)
        lengths[mask & (for_parquet or kind == "map")] = 0  # elsewhere a null may own items
        items = random_column(random, lengths.sum(), in_list=True, **below)
        offsets = np.r_[0, np.cumsum(lengths)]
        if kind == "map":
            keys = pa.array(map(str, range(len(items))), pa.string())
            return pa.MapArray.from_arrays(pa.array(offsets, pa.int32(), mask=np.r_[mask, False]), keys, items)
        return pick(random, [pa.ListArray, pa.LargeListArray]).from_arrays(offsets, items, mask=pa.array(mask))
    if kind == "fixed" and not (for_parquet and nulls and depth):  # older Parquet writers fail below a null
        items = random_column(random, 2 * rows, in_list=True, **below)
        return pa.FixedSizeListArray.from_arrays(items, 2, mask=None if for_parquet else pa.array(mask))
    if kind in ("struct", "fixed"):
        members = [random_column(random, rows, in_list=in_list, **below) for _ in range(2)]
        if for_parquet:  # its older writers take no list with items below a null
            members = [member.take(pa.array(np.arange(rows), mask=mask)) for member in members]
        return pa.StructArray.from_arrays(members, ["a", "b.c"], mask=pa.array(mask))
    integers = random.integers(100, size=rows)
    if kind == "number":
        type = pick(random, NUMBERS)
        values = integers % 2 == 1 if type == pa.bool_() else integers.astype(type.to_pandas_dtype())
        return pa.array(values, type, mask=mask & (not in_list or values.dtype.kind == "f"))
    if kind == "time":
        type = pick(random, list(TIMES))
        return pa.array(integers.astype(f"i{type.byte_width}"), mask=mask).view(type)
    if kind == "other":
        type = pick(random, OTHERS)
        values = [[b"%03d" % n, decimal.Decimal(n) / 4, None][OTHERS.index(type)] for n in integers.tolist()]
        return pa.array(values, type, mask=mask) if type != pa.null() else pa.nulls(rows)
    texts = pa.array(["é" * (n % 17) + str(n) * (n % 3) for n in integers.tolist()], pa.string(), mask=mask)
    if kind == "dictionary":
        return texts.dictionary_encode()
    types = [pa.string_view(), pa.binary_view()] if kind == "view" and not for_parquet else STRINGS
    return pa.array(texts.to_pylist(), pick(random, types))


def write_parquet(path, table, groups=None, **options):
    """`groups` are the row counts of the row groups."""
    with pq.ParquetWriter(path, table.schema, **options) as writer:
        for part in _parts(table, groups):
            writer.write_table(part)


def write_arrow(path, table, groups=None, *, stream=False, **options):
    new = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for part in _parts(table, groups):
            writer.write_batch(
                pa.record_batch([column.combine_chunks() for column in part.columns], schema=part.schema)
            )


def write_randomly(random, folder, table, *, for_parquet):
    """Write a table with random options and row groups. Returns the path."""
    groups = np.diff([0, *sorted(random.integers(len(table) + 1, size=random.integers(4))), len(table)]).tolist()
    if not for_parquet:
        options = {"stream": random.random() < 0.5, "compression": pick(random, [None, None, "lz4", "zstd"])}
        write_arrow(folder / "t.arrow", table, groups, **options)
        return folder / "t.arrow"
    options = {
        "compression": pick(random, ["none"] * 5 + ["snappy", "gzip", "brotli", "lz4", "zstd"]),
        "data_page_version": pick(random, ["1.0", "2.0"]),
        "data_page_size": pick(random, [80, 2**20]),  # with less, pyarrow cannot read its own files
        "dictionary_pagesize_limit": pick(random, [30, 2**20]),
        "write_batch_size": pick(random, [3, 1024]),
    }
    flags = ["use_dictionary", "write_statistics", "write_page_checksum", "use_compliant_nested_type"]
    write_parquet(folder / "t.parquet", table, groups, **options, **{flag: random.random() < 0.5 for flag in flags})
    return folder / "t.parquet"


def _parts(table, groups):
    groups = [len(table)] if groups is None else groups
    return [table.slice(end - rows, rows) for rows, end in zip(groups, np.cumsum(groups), strict=True)]


def expected_rows(column):
    """What loaderd should make of a column, worked out from pyarrow's scalars."""
    return [_expected(scalar) for scalar in column]


def _expected(scalar):
    type = scalar.type
    if not scalar.is_valid:
        return None
    if pa.types.is_dictionary(type):
        return _expected(scalar.value)
    if pa.types.is_struct(type):
        return {name: _expected(member) for name, member in scalar.items()}
    if pa.types.is_map(type):
        return [list(_expected(entry).values()) for entry in scalar.values]
    if not isinstance(scalar, pa.ListScalar):
        value = scalar.as_py()
        value = value.item() if isinstance(value, np.float16) else value  # from an older pyarrow
        return np.array(scalar.value, TIMES[type])[()] if type in TIMES else str(value) if type == OTHERS[1] else value
    items, leaf = expected_rows(scalar.values), type.value_type
    if leaf in NUMBERS or leaf in TIMES:
        dtype = np.dtype(TIMES.get(leaf) or leaf.to_pandas_dtype())
        return np.array(
            [np.array("nan" if leaf in NUMBERS else "NaT", dtype) if i is None else i for i in items], dtype
        )
    are_alike = all(isinstance(item, np.ndarray) for item in items) and len({item.shape for item in items}) == 1
    return np.stack(items) if are_alike else items


def assert_rows(actual, expected):
    """Like `assert_same`, but an empty list may be an array, since its items cannot tell a dtype."""
    if isinstance(expected, np.ndarray):
        assert isinstance(actual, np.ndarray) and (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(actual, expected)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_rows(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list):
        assert isinstance(actual, list) or not np.size(actual)
        for pair in zip(actual, expected, strict=True):
            assert_rows(*pair)
    elif expected is None:
        assert actual is None
    else:
        assert np.ndim(actual) == 0 and actual == expected
        assert not isinstance(expected, np.generic) or actual.dtype == expected.dtype


@contextmanager
def column_source(path, *names, **options):
    format = "parquet" if path.suffix == ".parquet" else "arrow"
    source = open_source(format, str(path), {WITHIN_OPTION: names or ("x",), **options})
    with closing(source), reading(format, str(path)):
        yield source


def located(path, *names, **options):
    with column_source(path, *names, **options) as source:
        return source.locate_existing(())


def rows_of(path, *names, **options):
    """Locate a column with one source, and read its rows with another, which knows only the plan."""
    stored = located(path, *names, **options)
    records = stored.records
    with column_source(path, *names, **options) as source:
        if records is None:
            region = all_of(stored.layout.shape)
            is_plain = stored.offset is not None
            return list(
                Extent.of(stored.layout, stored.offset, region).read(source.file)
                if is_plain
                else source.read((), region)
            )
        source.plan = records.plan
        data = source.read((), all_of(records.stream.shape)).tobytes() if records.stream else path.read_bytes()
        places = zip(records.starts.tolist(), records.sizes.tolist(), strict=True)
        return [None if size == NULL else _value(source, records.form, data[at : at + size]) for at, size in places]


def _value(source, form, content):
    if form.kind == "array":
        return np.frombuffer(content, form.dtype).reshape(form.shape)
    return {"bytes": bytes, "text": bytes.decode, "parsed": source.record_parser(source.options)}[form.kind](content)
