"""Parquet and Arrow files as datasets, on every route."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import loaderd as ld
from every_route import check, fresh, refused
from formats.columns import assert_rows, expected_rows, random_column, write_arrow, write_parquet, write_randomly

FORMATS = {"parquet": (ld.parquet, write_parquet), "arrow": (ld.arrow, write_arrow)}
TOKENS = [np.arange(n, 2 * n + 1, dtype="int32") for n in range(12)]


@pytest.fixture(params=FORMATS)
def shards(request, tmp_path):
    """Returns a function that writes each of its arguments as the column `x` of a shard, and declares the rows."""
    field, write = FORMATS[request.param]

    def shards(*columns, column="x", groups=None, **arguments):
        folder = fresh(tmp_path)
        for number, values in enumerate(columns):
            write(folder / f"{number}.data", pa.table({"x": values, "other": range(len(values))}), groups)
        return field(f"{folder}/{{n}}.data", column, **arguments).rows()

    return shards


@pytest.mark.parametrize("format", FORMATS)
def test_random_columns_have_their_values_on_every_route(tmp_path, address, format):
    for seed in range(10):
        random, for_parquet = np.random.default_rng(seed), format == "parquet"
        column = random_column(random, 11, nulls=seed % 2, for_parquet=for_parquet)
        path = write_randomly(random, fresh(tmp_path), pa.table({"x": column}), for_parquet=for_parquet)
        dataset = ld.dataset(x=FORMATS[format][0](path, "x", missing=None).rows())
        assert_rows([sample["x"] for sample in dataset], expected := expected_rows(column))
        for where in {"num_workers": 0}, {"address": address}:
            with ld.Loader(dataset, None, framework="numpy", **where) as loader:
                assert_rows([sample["x"] for sample in loader], expected)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("cache", [0, "64MB"])
def test_a_shuffle_keeps_columns_together(shards, shuffle, cache):
    numbers = np.arange(24).reshape(2, 12)
    columns = {
        "n": lambda n: n,
        "even": lambda n: np.full(80, n),
        "ragged": lambda n: np.full(n % 5, n),
        "text": lambda n: "é" * n,
    }
    fields = {
        name: shards(*([make(n) for n in shard] for shard in numbers), groups=[5, 0, 3, 4])
        for name, make in columns.items()
    }
    options = {"pad": {"ragged": -1}, "num_workers": 1, "framework": "numpy", "seed": 0}
    with ld.Loader(ld.dataset(**fields), 5, shuffle=shuffle, cache=cache, **options) as loader:
        batches = [*loader, *loader]
    assert sorted(n for batch in batches for n in batch["n"]) == sorted([*range(24)] * 2)
    for batch in batches:
        assert batch["text"] == ["é" * n for n in batch["n"]]
        assert batch["even"].tolist() == [[n] * 80 for n in batch["n"]]
        assert [row[row >= 0].tolist() for row in batch["ragged"]] == [[n] * (n % 5) for n in batch["n"]]


def test_shards_may_be_served_in_different_ways(shards, address):
    empty, even = pa.array([], pa.list_(pa.int32())), [TOKENS[3]] * 2
    check(ld.dataset(x=shards(TOKENS, empty, even, TOKENS[:1])), address, x=[*TOKENS, *even, TOKENS[0]])
    labels = shards([1, 2], [3, None], pa.nulls(2), missing=-1)
    assert [sample["x"] for sample in ld.dataset(x=labels)] == [1, 2, 3, -1, -1, -1]
    words = shards(["a"], pa.array(["b"], pa.large_string()), pa.array(["c", "c"]).dictionary_encode())
    check(ld.dataset(x=words), address, x=list("abcc"))


def test_shards_of_different_types_need_a_dtype(shards, address):
    narrow, wide = np.int32([1, 2]), np.float64([3, 4])
    check(ld.dataset(x=shards(narrow, wide, dtype="float32")), address, x=list(np.float32([1, 2, 3, 4])))
    refused(ld.dataset(x=shards(narrow, wide)), address, ".data", "int32", "float64", batch_size=4)
    refused(ld.dataset(x=shards(narrow, ["a", "b"])), address, ".data", batch_size=4)


@pytest.mark.parametrize("format", FORMATS)
def test_windows_cross_row_groups(tmp_path, address, format):
    field, write = FORMATS[format]
    write(path := tmp_path / "t.data", pa.table({"x": list(values := np.arange(400.0).reshape(10, 40))}), [4, 4, 2])
    check(ld.dataset(x=field(path, "x").windows(3, stride=1)), address, x=[values[n : n + 3] for n in range(8)])


def test_a_ragged_row_has_rows_and_windows_of_its_own(shards, address):
    rows, labels = shards([[1, 2, 3], [4]], [[5, 6]]), shards([7, 8], [9])
    check(ld.dataset(x=rows.rows(), y=labels), address, x=[1, 2, 3, 4, 5, 6], y=[7, 7, 7, 8, 9, 9])
    check(ld.dataset(x=rows.windows(2, stride=1), y=labels), address, x=[[1, 2], [2, 3], [5, 6]], y=[7, 7, 9])


def test_a_shard_without_the_column_gives_missing_for_each_of_its_rows(tmp_path, address):
    write_parquet(tmp_path / "0.parquet", pa.table({"x": [1, 2], "y": ["a", "b"]}))
    write_parquet(tmp_path / "1.parquet", pa.table({"x": [3, 4]}))
    fields = {"x": ld.parquet("{n}.parquet", "x").rows(), "y": ld.parquet("{n}.parquet", "y", missing="-").rows()}
    check(ld.dataset(**fields, root=tmp_path), address, x=[1, 2, 3, 4], y=list("ab--"))


def test_errors_name_the_file_and_the_row(shards, address):
    refused(ld.dataset(x=shards([1, 2], [3, None])), address, "1.data", "row 1", "null", "missing=")
    refused(ld.dataset(x=shards(pa.array([b"a", b"\xff"]).view(pa.string()))), address, "0.data", "row 1", "UTF-8")


def test_an_absent_name_is_answered_with_those_that_exist(shards):
    refused(ld.dataset(x=shards([1], column="label")), None, "0.data", "label", "x, other")
    refused(ld.dataset(x=shards([{"a": 1, "b": 2}], column=("x", "c"))), None, "0.data", "a, b")


def test_pictures_are_decoded_from_their_structs(shards, address):
    pictures = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype="uint8")
    files = [io.BytesIO() for _ in pictures]
    for pixels, file in zip(pictures, files, strict=True):
        Image.fromarray(pixels).save(file, "PNG")
    structs = [{"bytes": file.getvalue(), "path": "a.png"} for file in files]
    check(ld.dataset(x=ld.image(shards(structs, groups=[1, 3]))), address, x=list(pictures))


COLUMNS = {
    "number": list(np.arange(12)),
    "text": ["long enough to lie apart " * n for n in range(12)],
    "kind": list("abc" * 4),
    "tokens": TOKENS,
    "time": list(np.arange(12).astype("M8[us]")),
    "struct": [{"a": n, "b": str(n)} for n in range(12)],
}


# In a process of its own, since both libraries leave threads behind.
WRITE_FRAMES = """
import pickle, sys
import numpy as np, pandas as pd, polars as pl

columns = pickle.load(sys.stdin.buffer)
frame = pd.DataFrame(columns, index=list("abcdefghijkl")).astype({"kind": "category", "time": "M8[us]"})
frame.to_parquet("pandas.parquet")
frame.to_feather("pandas.arrow")
typed = {"time": np.array(columns["time"]), "kind": pl.Series(columns["kind"], dtype=pl.Categorical)}
frame = pl.DataFrame(columns | typed)
frame.write_parquet("polars.parquet", row_group_size=5)
frame.write_parquet("plain.parquet", compression="uncompressed")
frame.write_ipc("polars.arrow")
frame.lazy().sink_ipc("sunk.arrow", compression="zstd")
frame.write_ipc_stream("stream.arrow", compression="lz4")
"""


def test_files_from_pandas_and_polars_are_read(tmp_path):
    subprocess.run([sys.executable, "-c", WRITE_FRAMES], input=pickle.dumps(COLUMNS), cwd=tmp_path, check=True)
    paths = list(tmp_path.iterdir())
    assert len(paths) == 7
    for path in paths:
        field = FORMATS[path.suffix[1:]][0]
        check(ld.dataset(**{name: field(path, name).rows() for name in COLUMNS}), None, **COLUMNS)


def test_an_empty_shard_has_no_say_in_the_shape_of_rows(shards, address):
    empty = pa.array([], pa.list_(pa.int32()))
    check(ld.dataset(x=shards(empty, TOKENS[1:3], empty, [TOKENS[3]] * 2)[1]), address, x=list(np.int32([2, 3, 4, 4])))
    check(ld.dataset(x=shards(empty, [TOKENS[3]] * 2)[1]), address, x=list(np.int32([4, 4])))
    check(ld.dataset(x=shards(empty, [TOKENS[1]]).rows()), address, x=list(TOKENS[1]))
    refused(ld.dataset(x=shards(empty, [TOKENS[3]])[9]), None, "1.data", "index 9")


@pytest.mark.parametrize("value", [1, [1, 2]])
def test_a_member_that_is_sometimes_null_is_named(shards, address, value):
    structs = [{"a": "x", "b": value}, {"a": "y", "b": None}]
    refused(ld.dataset(x=shards(structs)), address, "row 1", "member 'b'", "tuple", "missing=", batch_size=2)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [slice(1, None), slice(-2, 0, -3)])
def test_a_column_may_be_sliced_before_its_rows_are_taken(tmp_path, address, format, rows):
    field, write = FORMATS[format]
    columns = {"text": COLUMNS["text"], "tokens": TOKENS, "even": list(np.arange(600).reshape(12, 50))}
    for number in range(2):
        write(tmp_path / f"{number}.data", pa.table(columns), [5, 7])
    dataset = ld.dataset(**{name: field(tmp_path / "{n}.data", name)[rows].rows() for name in columns})
    check(dataset, address, **{name: values[rows] * 2 for name, values in columns.items()})
