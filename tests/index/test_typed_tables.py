"""Parquet, Arrow and JSON Lines files as a dataset's table."""

import json
import os

import numpy as np
import pyarrow as pa
import pytest

import loaderd as ld
from every_route import assert_same, check, refused, save
from formats.columns import write_arrow, write_parquet
from loaderd.storage.registry import LOCAL
from support import wait_until

ROWS = [
    {"id": 7, "label": "dog", "age": 3, "weight": 1.5, "box": [1, 2], "speaker": "a", "story": "x" * 2000},
    {"id": 2, "label": "cat", "age": None, "weight": None, "box": [3, 4], "speaker": "b", "story": ""},
]
WRITERS = {
    "t.parquet": lambda path, rows: write_parquet(path, pa.Table.from_pylist(rows), [1, 0, len(rows) - 1]),
    "t.feather": lambda path, rows: write_arrow(path, pa.Table.from_pylist(rows), compression="lz4"),
    "t.jsonl": lambda path, rows: path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))),
}


@pytest.fixture(params=WRITERS)
def table(request, tmp_path):
    WRITERS[request.param](path := tmp_path / request.param, ROWS)
    return path


def test_cells_keep_their_types_and_fill_patterns(table, address):
    save(table.parent, {f"{n}.npy": np.full(2, n) for n in (2, 5, 7)})
    columns = {"age": ld.column("age", missing=-1), "weight": ld.column("weight"), "box": ld.column("box")}
    fields = {"x": ld.npy("{id}.npy"), "y": ld.column("label", encode=True), **columns}
    dataset = ld.dataset(table.name, **fields, root=table.parent)
    expected = {"x": [[7, 7], [2, 2]], "y": [1, 0], "age": [3, -1], "weight": [1.5, np.nan], "box": [[1, 2], [3, 4]]}
    check(dataset, address, **{name: list(np.array(values)) for name, values in expected.items()})


def test_unused_columns_are_loaded_only_if_they_are_light(table):
    dataset = ld.dataset(table, id=ld.column("id"))
    assert list(dataset.column("speaker")) == ["a", "b"]
    assert sorted(side[0]["id"] for side in dataset.split(0.5, by="speaker")) == [2, 7]
    for heavy in "story", "box":
        with pytest.raises(ValueError, match=f"no column '{heavy}'"):
            dataset.column(heavy)
    assert ld.dataset(table, story=ld.column("story"))[0] == {"story": "x" * 2000}


def test_an_error_names_the_row_and_the_line(table):
    place = "row 2 (line 3)" if table.suffix == ".jsonl" else "row 2"
    assert refused(ld.dataset(table, age=ld.column("age")), None, place, "missing=").path == str(table)


def test_a_table_that_changes_during_a_run_is_warned_of(table):
    with ld.Loader(ld.dataset(table, y=ld.column("label")), 2, num_workers=0) as loader:
        list(loader), wait_until(lambda: LOCAL.stat(str(table)).is_settled)
        WRITERS[table.name](table, ROWS[::-1])
        with pytest.warns(RuntimeWarning, match=f"{table.name} has changed, but the dataset keeps"):
            assert [batch["y"] for _ in range(2) for batch in loader] == [["dog", "cat"]] * 2


def test_a_truncated_table_is_no_shorter_one(table):
    os.truncate(table, table.stat().st_size - 9)
    refused(ld.dataset(table, id=ld.column("id")), None, "line 3" if table.suffix == ".jsonl" else "truncated")


def test_times_and_large_integers_are_exact(tmp_path):
    times, ids = np.array([1, "NaT"], "M8[ns]"), pa.array([2**63 + 1, None], pa.uint64())
    write_parquet(tmp_path / "t.csv", pa.table({"time": times, "id": ids}))  # the content decides, not the name
    dataset = ld.dataset(tmp_path / "t.csv", time=ld.column("time"), id=ld.column("id", missing=0))
    assert_same(list(dataset), [{"time": times[0], "id": np.uint64(2**63 + 1)}, {"time": times[1], "id": np.uint64(0)}])


def test_a_key_that_some_lines_lack_is_blank_there(tmp_path):
    (tmp_path / "manifest.json").write_text('{"a": 1}\n{"b": "x"}\n{"a": 3}\n')
    dataset = ld.dataset(tmp_path / "manifest.json", a=ld.column("a", missing=0), b=ld.column("b", missing="-"))
    check(dataset, None, a=[1, 0, 3], b=["-", "x", "-"])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"a": 1}\n[1]\n', "in line 2, it holds a list, not an object"),
        ('[\n {"a": 1}\n]\n', "one JSON document"),
        ('{"b": [1]}\n', "no field uses one of its columns, which are: b"),
    ],
)
def test_json_that_is_no_table_is_refused(tmp_path, content, words):
    (tmp_path / "t.json").write_text(content)
    refused(ld.dataset(tmp_path / "t.json", a=ld.column("a")), None, words)


def test_a_table_without_rows_is_refused(tmp_path):
    write_parquet(tmp_path / "t.parquet", pa.table({"a": pa.array([], pa.int8())}))
    refused(ld.dataset(tmp_path / "t.parquet", a=ld.column("a")), None, "no rows")


@pytest.mark.parametrize(
    ("name", "head"),
    [("t.parquet", "PAR1,a"), ("t.csv", "ARROW1,a"), ("t.jsonl", "b,a"), ("t.csv", '{"version": 1}\nb,a')],
)
def test_csv_is_still_csv_whatever_it_is_called_or_begins_with(tmp_path, name, head):
    (tmp_path / name).write_text(f"{head}\nx,07\n")
    check(ld.dataset(tmp_path / name, a=ld.column("a")), None, a=["07"])
