"""The Sources of Parquet and Arrow files against pyarrow, and the way in which each kind of column is served."""

import base64
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from formats.columns import (
    assert_rows,
    column_source,
    expected_rows,
    located,
    pick,
    random_column,
    rows_of,
    write_arrow,
    write_parquet,
    write_randomly,
)
from loaderd.errors import DataError
from loaderd.formats import source as sources
from loaderd.formats.columnar import row_groups
from loaderd.formats.records import ANY_LENGTH, RecordForm
from loaderd.protocol.declaration import ENCODED_OPTION
from loaderd.storage.local.file import LocalFile

PLAIN = {"compression": "none", "use_dictionary": False}
WRITERS = {"t.parquet": write_parquet, "t.arrow": write_arrow}
BLOBS = [np.random.default_rng(n).bytes(30_000 + n) for n in range(12)]
TOKENS = [np.arange(n, 2 * n + 1, dtype="int32") for n in range(10)]
both_formats = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture
def written(tmp_path):
    """Returns a function that writes a column `x`, and returns the file's path."""

    def write(name, column, groups=None, **options):
        WRITERS[name](tmp_path / name, pa.table({"x": column}), groups, **options)
        return tmp_path / name

    return write


@pytest.fixture
def bytes_read(monkeypatch):
    counts, real = [], LocalFile.readv
    monkeypatch.setattr(LocalFile, "readv", lambda *arguments: counts.append(real(*arguments)) or counts[-1])
    return counts


@pytest.mark.parametrize("for_parquet", [True, False], ids=["parquet", "arrow"])
def test_random_columns_have_the_values_that_were_written(tmp_path, for_parquet):
    for seed in range(150):
        random = np.random.default_rng(seed)
        rows, nulls = pick(random, [0, 1, 9, 40]), random.random() < 0.6
        table = pa.table({name: random_column(random, rows, nulls=nulls, for_parquet=for_parquet) for name in "wxy"})
        path = write_randomly(random, tmp_path, table, for_parquet=for_parquet)
        assert_rows(rows_of(path, "x"), expected_rows(table["x"]))
        if pa.types.is_struct(table["y"].type):
            assert_rows(rows_of(path, "y", "b.c"), [row and row["b.c"] for row in expected_rows(table["y"])])


@pytest.mark.parametrize("for_parquet", [True, False], ids=["parquet", "arrow"])
def test_mutated_bytes_give_values_or_a_data_error(tmp_path, for_parquet):
    refusals = 0
    for seed in range(16):
        random = np.random.default_rng(seed)
        table = pa.table({"x": random_column(random, 20, nulls=seed % 2, for_parquet=for_parquet)})
        content = (path := write_randomly(random, tmp_path, table, for_parquet=for_parquet)).read_bytes()
        for _ in range(30):
            mutated = bytearray(content)
            mutated[random.integers(len(content))] = pick(random, [0, 1, 255, random.integers(256)])
            path.write_bytes(mutated)
            try:
                assert len(rows_of(path)) == 20
            except DataError as error:
                assert not isinstance(error.__cause__, AssertionError)
                refusals += 1
    assert refusals > 80


# Which way a column is served


@both_formats
def test_lists_of_one_shape_are_an_array_whose_chunks_are_row_groups(written, name):
    values = np.arange(120).reshape(20, 2, 3)
    path = written(name, values.tolist(), [3, 0, 8, 8, 1])
    assert (layout := located(path).layout).shape == (20, 2, 3) and layout.chunks == (8, 2, 3)
    for region in np.s_[2:19:3, 1:2:1, 0:3:2], np.s_[4:9:1, 0:2:1, 0:3:1], np.s_[0:20:19, 0:2:1, 2:3:1]:
        with column_source(path) as source:
            np.testing.assert_array_equal(source.read((), region), values[region])


def test_one_uncompressed_arrow_batch_is_a_plain_array(written):
    values = np.arange(12, dtype="float16").reshape(4, 3)
    stored = located(path := written("t.arrow", list(values)))
    assert path.read_bytes()[stored.offset :].startswith(values.tobytes()) and stored.layout.chunks is None


def test_a_row_of_uncompressed_arrow_batches_is_read_alone(written, bytes_read):
    values = np.arange(200_000).reshape(200, 1000)
    with column_source(written("t.arrow", list(values), [100, 100])) as source:
        assert not source.is_packed(())
        assert [size for _, size in source.stored_ranges((), np.s_[150:151:1, 0:1000:1])] == [8000]
        np.testing.assert_array_equal(source.read((), np.s_[150:151:1, 0:1000:1]), values[150:151])
    assert sum(bytes_read) < 12_000


@pytest.mark.parametrize(
    ("name", "options", "type"),
    [
        ("t.parquet", PLAIN, pa.binary()),
        ("t.parquet", PLAIN | {"data_page_version": "2.0", "write_batch_size": 3, "data_page_size": 99}, pa.binary()),
        ("t.parquet", {"compression": "none", "dictionary_pagesize_limit": 99, "write_batch_size": 2}, pa.binary()),
        ("t.arrow", {}, pa.large_binary()),
        ("t.arrow", {"stream": True}, pa.binary_view()),
    ],
)
def test_large_plain_values_are_located_without_being_read(written, bytes_read, name, options, type):
    blobs = [*BLOBS[:5], None, *BLOBS[5:], BLOBS[0]] * 3
    images = pa.StructArray.from_arrays([pa.array(blobs, type), pa.nulls(len(blobs), pa.string())], ["bytes", "path"])
    path = written(name, images, [14, 28], **options)
    records = located(path, **{ENCODED_OPTION: True}).records
    assert records.stream is None and records.form.kind == "bytes"
    assert sum(bytes_read) < 100_000  # pyarrow begins with the last 64 KiB
    assert rows_of(path, **{ENCODED_OPTION: True}) == blobs


def test_ragged_lists_in_uncompressed_arrow_are_records_in_the_file(written):
    records = located(path := written("t.arrow", [*TOKENS, None], [4, 7], stream=True)).records
    assert (records.stream, records.form) == (None, RecordForm("array", "<i4", (ANY_LENGTH,)))
    assert_rows(rows_of(path), [*TOKENS, None])


@pytest.mark.parametrize(("name", "options"), [("t.parquet", {}), ("t.arrow", {"compression": "zstd"})])
def test_a_stream_decodes_only_the_row_groups_that_a_region_touches(written, monkeypatch, name, options):
    monkeypatch.setattr(row_groups, "RECENT_BYTES", 50_000)
    path = written(name, BLOBS, [1, 1, 3, 0, 2, 3, 2], **options)
    records = located(path).records
    [chunk] = records.stream.chunks
    assert (records.starts // chunk == (records.starts + records.sizes - 1) // chunk).all()
    assert records.stream.shape[0] < 1.3 * sum(map(len, BLOBS))
    regions = [
        (slice(start, start + len(blob), 1),) for start, blob in zip(records.starts.tolist(), BLOBS, strict=True)
    ]
    with column_source(path) as source:
        source.plan = records.plan
        assert source.is_packed(())
        assert 60_000 < sum(size for _, size in source.stored_ranges((), regions[5])) < 61_000
        assert source.read((), regions[5]).tobytes() == BLOBS[5]
        assert source.retained_bytes == len(BLOBS[5] + BLOBS[6])
        assert [source.read((), region).tobytes() for region in regions] == BLOBS
        assert source.retained_bytes <= 50_000 + chunk


def test_metadata_spares_decoding_numbers_and_tensors(written, bytes_read):
    values = np.random.default_rng(0).random((5000, 4, 5))
    assert located(written("t.parquet", values.reshape(-1))).layout.shape == (100_000,)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    assert located(written("t.parquet", tensors)).layout.shape == values.shape
    assert sum(bytes_read) < 200_000


def test_pyarrow_starts_no_threads_and_imports_no_pandas(tmp_path):
    table = pa.table({"x": pa.array(["a", None, "b"]).dictionary_encode(), "y": [[1], [2, 3], []], "z": [{"a": 1}] * 3})
    write_parquet(tmp_path / "t.parquet", table)
    write_arrow(tmp_path / "t.arrow", table, compression="zstd")
    program = """if True:
        import os, pathlib, sys
        from formats.columns import rows_of
        before = os.listdir("/proc/self/task")
        assert [len(rows_of(path, name)) for path in pathlib.Path(sys.argv[1]).iterdir() for name in "xyz"] == [3] * 6
        assert os.listdir("/proc/self/task") == before and "pandas" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}\n{program}", tmp_path], check=True)


# Types and encodings


@pytest.mark.parametrize(
    ("encoding", "values"),
    [
        ("DELTA_BINARY_PACKED", [5, -3, None, 2**40]),
        ("BYTE_STREAM_SPLIT", [0.5, 2.5, -1.0]),
        ("DELTA_LENGTH_BYTE_ARRAY", ["ab", None, "", "abc"]),
        ("DELTA_BYTE_ARRAY", ["ab", None, "", "abc"]),
        ("RLE", [True, False, True]),
    ],
)
def test_every_encoding_is_read(written, encoding, values):
    assert_rows(rows_of(written("t.parquet", values, **PLAIN, column_encoding=encoding)), values)


def test_many_short_values_with_nulls_cross_pages_and_slices(written):
    random = np.random.default_rng(0)
    values = [
        None if n % 7 == 0 or 900 < at < 2000 else str(n) for at, n in enumerate(random.integers(999, size=70_000))
    ]
    for options in PLAIN | {"data_page_size": 50_000}, {"compression": "none"}, {}:
        assert rows_of(written("t.parquet", values, **options)) == values
    assert rows_of(written("t.arrow", values, compression="lz4")) == values


@both_formats
@pytest.mark.parametrize("permutation", [None, [2, 0, 1]])
def test_tensors_have_their_logical_shape(written, name, permutation):
    stored = np.arange(72, dtype="int16").reshape(3, 2, 3, 4)
    type = pa.fixed_shape_tensor(pa.int16(), (2, 3, 4), permutation=permutation)
    tensors = type.wrap_array(pa.FixedSizeListArray.from_arrays(stored.reshape(-1), 24))
    expected = [row.transpose(permutation or range(3)) for row in stored]
    assert_rows(rows_of(written(name, tensors, [1, 2])), expected)
    path = written(name, pa.StructArray.from_arrays([tensors], ["t"]))
    assert_rows(rows_of(path), [{"t": row} for row in expected])


@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.RunEndEncodedArray.from_arrays([2, 3, 4], ["a", None, "b"]), ["a", "a", None, "b"]),
        (pa.ListViewArray.from_arrays([1, 0], [2, 1], [7, 8, 9]), [np.array([8, 9]), np.array([7])]),
        (pa.bool8().wrap_array(pa.array([0, 2], pa.int8())), [np.False_, np.True_]),
        (pa.uuid().wrap_array(pa.array([bytes(range(16))], pa.binary(16))), [bytes(range(16))]),
        (pa.DictionaryArray.from_arrays([0, 1, None], pa.array([7, None])), [np.int64(7), None, None]),
        (pa.DictionaryArray.from_arrays([1, 1], pa.array(["a", "b" * 20], pa.string_view())), ["b" * 20] * 2),
        (pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]), [1, "b"]),
        (pa.array([86_400_000], pa.date64()), [np.datetime64("1970-01-02", "ms")]),
        (pa.array([{}, None], pa.struct([])), [{}, None]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_rare_arrow_types_are_read_and_passed_over(tmp_path, column, expected, compression):
    write_arrow(path := tmp_path / "t.arrow", pa.table({"x": column, "y": range(len(column))}), compression=compression)
    assert_rows(rows_of(path, "x"), expected)
    assert rows_of(path, "y") == list(range(len(column)))


@pytest.mark.parametrize("deltas", [False, True])
def test_a_stream_may_replace_or_extend_its_dictionary(tmp_path, deltas):
    parts = [["a", "b", "a"], ["a", "b", "c"], ["z"]]
    batches = [pa.record_batch({"x": pa.array(part).dictionary_encode()}) for part in parts]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(str(path := tmp_path / "t.arrow"), batches[0].schema, options=options) as writer:
        writer.write_table(pa.Table.from_batches(batches))
    assert rows_of(path) == list("abaabcz")


def test_each_delta_of_a_dictionary_is_read_once(tmp_path, bytes_read):
    words = pa.array(map(str, range(60)), pa.string())
    batches = [pa.record_batch({"x": pa.DictionaryArray.from_arrays([n], words[: n + 1])}) for n in range(60)]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with pa.ipc.new_stream(str(path := tmp_path / "t.arrow"), batches[0].schema, options=options) as writer:
        writer.write_table(pa.Table.from_batches(batches))
    assert rows_of(path) == words.to_pylist()
    assert len(bytes_read) < 20 * len(batches)


def test_a_table_passes_over_a_refused_column_that_is_not_wanted(tmp_path):
    table = pa.table({"x": [1], "until": np.array(["9999-12-31"], "M8[us]")})
    write_parquet(path := tmp_path / "t.parquet", table, use_deprecated_int96_timestamps=True)
    with column_source(path) as source:
        assert list(source.table(["x"]).columns) == ["x"]
        with pytest.raises(DataError, match="INT96"):
            source.table(["until"])


@pytest.mark.parametrize("version", ["V4", "V5"])
def test_a_column_is_found_behind_others_of_any_type(tmp_path, version):
    random = np.random.default_rng(0)
    columns = {f"c{n}": random_column(random, 5, nulls=n % 2, for_parquet=False) for n in range(40)}
    union = pa.UnionArray.from_sparse(pa.array([0] * 5, pa.int8()), [pa.array(range(5))])
    options = {"metadata_version": pa.MetadataVersion[version], "stream": True}
    write_arrow(path := tmp_path / "t.arrow", pa.table({"union": union, **columns}), [2, 3], **options)
    for name, column in columns.items():
        assert_rows(rows_of(path, name), expected_rows(column))


def test_a_wide_table_goes_through_its_footer_once(tmp_path, bytes_read):
    write_parquet(path := tmp_path / "t.parquet", pa.table({f"c{n}": [n, n + 1] for n in range(100)}), [1, 1])
    with column_source(path) as source:
        assert source.table(["c7"]).columns["c99"].tolist() == [99, 100]
    footer_bytes = int.from_bytes(path.read_bytes()[-8:-4], "little")
    assert sum(size > footer_bytes / 2 for size in bytes_read) < 5


@pytest.mark.parametrize("stream", [False, True])
def test_arrow_from_before_version_1_is_read(written, stream):
    path = written("t.arrow", TOKENS, stream=stream, use_legacy_format=True, metadata_version=pa.ipc.MetadataVersion.V4)
    assert_rows(rows_of(path), TOKENS)


@both_formats
def test_a_null_among_floats_is_nan_and_among_integers_an_error(written, name):
    assert_rows(rows_of(written(name, [[1.5, None], [None]])), [np.array([1.5, np.nan]), np.array([np.nan])])
    assert rows_of(written(name, [{"a": [1, None]}])) == [{"a": [1, None]}]
    for column in [[1], [2], [], [3, None]], [[[True]], [], [[]], [[None]]]:
        with pytest.raises(DataError, match="list in row 3 holds a null"):
            located(written(name, column, [2, 2]))


@pytest.mark.parametrize("year", [2020, 9999])
def test_spark_timestamps_never_wrap_around(written, year):
    times = np.array([f"{year}-01-01T00:00:00.000001"], "M8[us]")
    path = written("t.parquet", times, use_deprecated_int96_timestamps=True, store_schema=False)
    if year < 2262:
        assert_rows(rows_of(path), list(times.astype("M8[ns]")))
    else:
        with pytest.raises(DataError, match="INT96"):
            rows_of(path)


# Names


@both_formats
def test_a_name_with_dots_is_no_path(tmp_path, name):
    table = pa.table({"a": [{"b": "member", "c": 1}], "a.b": ["column"], "": ["nameless"]})
    WRITERS[name](path := tmp_path / name, table)
    assert [rows_of(path, *names) for names in (["a", "b"], ["a.b"], [""])] == [["member"], ["column"], ["nameless"]]
    with column_source(path, "a", "b", "c") as source:
        assert source.locate(()) is None


@both_formats
def test_a_repeated_name_is_refused_only_if_it_is_asked_for(tmp_path, name):
    WRITERS[name](path := tmp_path / name, pa.table([[1], [2], [3]], ["x", "x", "y"]))
    assert rows_of(path, "y") == [3]
    with pytest.raises(DataError, match="2 columns named 'x'"):
        located(path)


# Bad files


@both_formats
def test_media_that_are_only_named_are_refused(written, name):
    images = [{"bytes": b"1", "path": "a.png"}, None, {"bytes": None, "path": "b.png"}]
    with pytest.raises(DataError, match="not embedded: row 2 has a path.*save_to_disk"):
        located(written(name, images), **{ENCODED_OPTION: True})


@pytest.mark.parametrize(("name", "options"), [("t.parquet", {}), ("t.arrow", {}), ("t.arrow", {"stream": True})])
def test_a_file_that_is_cut_anywhere_is_refused(written, name, options):
    content = (path := written(name, [1, 2, 3], [1, 2], **options)).read_bytes()
    for size in range(8, len(content), 4):
        path.write_bytes(content[:size])
        with pytest.raises(DataError, match="truncated"):
            located(path)


def test_two_streams_in_one_file_are_refused(written):
    (path := written("t.arrow", [1], stream=True)).write_bytes(path.read_bytes() * 2)
    with pytest.raises(DataError, match="several streams"):
        located(path)


@pytest.mark.parametrize("options", [PLAIN, {"use_dictionary": False}])
def test_page_checksums_are_verified(written, options):
    path = written("t.parquet", ["abcdefgh"], write_page_checksum=True, write_statistics=False, **options)
    path.write_bytes(path.read_bytes().replace(b"abcdefgh", b"abcdefgX"))
    with pytest.raises(DataError, match="checksum"):
        rows_of(path)


def test_statistics_that_hide_a_null_are_found_out(written):
    path = written("t.parquet", [7, None, 7], **PLAIN)
    one_null = b"\x16\x02\x28\x08\x07"  # the count, and the beginning of the maximum
    assert one_null in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(one_null, b"\x16\x00\x28\x08\x07"))
    with pytest.raises(DataError, match="nulls or lengths that its metadata denies"):
        rows_of(path)


@pytest.mark.parametrize(
    ("name", "column", "options"),
    [
        ("t.parquet", np.zeros(200_000), {}),
        ("t.parquet", [np.zeros(200_000), np.zeros(1)], {}),
        ("t.parquet", ["a" * 1000] * 2000, {}),
        ("t.arrow", ["a" * 1000] * 2000, {"compression": "zstd"}),
        ("t.arrow", pa.array(["a" * 1000] * 2000).dictionary_encode(), {}),
    ],
    ids=["numbers", "lists", "dictionary page", "compressed", "dictionary batch"],
)
def test_the_limit_on_decoded_size_holds_for_each_row_group(written, monkeypatch, name, column, options):
    monkeypatch.setattr(sources, "DECODED_LIMIT", 10**6)
    with pytest.raises(DataError, match="over the limit.*smaller"):
        located(written(name, column, **options))


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_an_encrypted_file_is_called_that(written, plaintext_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    configuration = encryption.EncryptionConfiguration("a", column_keys={"b": ["x"]}, plaintext_footer=plaintext_footer)
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), configuration)
    with pytest.raises(DataError, match="is encrypted. Decrypt"):
        rows_of(written("t.parquet", [1, 2], encryption_properties=properties))


def test_a_summary_of_other_files_is_no_data(written):
    (metadata := pq.read_metadata(path := written("t.parquet", [1, 2]))).set_file_path("part-0.parquet")
    metadata.write_metadata_file(str(path))
    with pytest.raises(DataError, match="only describes other"):
        located(path)


def test_feather_1_is_told_from_feather_2(tmp_path):
    (path := tmp_path / "t.feather").write_bytes(b"FEA1" + bytes(64) + b"FEA1")
    with pytest.raises(DataError, match="version 1.*write it again"):
        located(path)
