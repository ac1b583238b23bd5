"""Batches of records that differ in size: by range, from the decoded cache, and through the shuffle buffer."""

import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import loaderd as ld
from every_route import assert_same, check, refused
from loaderd.formats.columnar.parquet import ParquetSource
from loaderd.read import amplification
from loaderd.read.value_reader import ValueReader
from watching import forked_loader, spy

PLAIN = {"compression": "none", "use_dictionary": False}
IDS = pa.list_(pa.int32())


def ids_of(number):
    return np.arange(number, number + number * 7 % 23, dtype=np.int32)


def write(path, numbers, group_rows=16, **options):
    columns = {
        "n": numbers,
        "ids": pa.array([ids_of(n) for n in numbers], IDS),
        "blob": [ids_of(n).tobytes() * 20 for n in numbers],
        "text": [f"é{n}" * (n % 3) for n in numbers],
    }
    pq.write_table(pa.table(columns), path, row_group_size=group_rows, **options)


def declare(path, *names):
    return ld.dataset(**{name: ld.parquet(path, name).rows() for name in ("n", *(names or ("ids", "blob", "text")))})


def numbers_if_right(batches):
    numbers = []
    for batch in batches:
        for row, n in enumerate(batch["n"].tolist()):
            ids, length = np.asarray(batch["ids"][row]), int(batch["ids_length"][row])
            assert ids.dtype == np.int32 and ids[:length].tolist() == ids_of(n).tolist() and (ids[length:] == -1).all()
            if "blob" in batch:
                assert (batch["blob"][row], batch["text"][row]) == (ids_of(n).tobytes() * 20, f"é{n}" * (n % 3))
            numbers.append(n)
    return numbers


@pytest.fixture
def two_parts(tmp_path):
    """1,200 rows: two compressed shards, and one whose values lie plainly."""
    write(tmp_path / "a-0.parquet", range(403))
    write(tmp_path / "a-1.parquet", range(403, 800), group_rows=40)
    write(tmp_path / "b.parquet", range(800, 1200), **PLAIN)
    return declare(tmp_path / "a-{shard}.parquet") + declare(tmp_path / "b.parquet")


@pytest.mark.parametrize(("shuffle", "cache"), [(True, True), (False, False), ("blocks", False), ("blocks", "40KB")])
def test_every_sample_comes_once_and_whole(two_parts, forked, shuffle, cache):
    with forked(two_parts, 50, shuffle, cache=cache, pad=-1) as loader:
        assert sorted(numbers_if_right(loader)) == sorted(numbers_if_right(loader)) == list(range(1200))


def test_no_record_is_read_on_its_own(two_parts, tmp_path, monkeypatch):
    singly = spy(monkeypatch, tmp_path, ValueReader, "read")
    with forked_loader("in place", two_parts, 10, True, pad=-1) as loader:
        assert sorted(numbers_if_right(loader)) == list(range(1200))
    assert not singly.read()


@pytest.mark.torch
def test_bytes_stay_bytes_beside_tensors(two_parts, address):
    with ld.Loader(two_parts, 100, True, pad=-1, address=address) as loader:
        batches = list(loader)
    assert sorted(numbers_if_right(batches)) == list(range(1200))
    assert (type(batches[0]["blob"]), type(batches[0]["blob"][0])) == (list, bytes)


@pytest.mark.parametrize(("shuffle", "cache", "most"), [(True, True, 1), ("blocks", False, 3)])
def test_a_chunk_is_seldom_decoded_again(tmp_path, monkeypatch, shuffle, cache, most):
    """Without the cache, a chunk is decoded for each of the two blocks that overlap it."""
    write(tmp_path / "data.parquet", range(20_000), group_rows=40)
    decoded = spy(monkeypatch, tmp_path, ParquetSource, "read", lambda source, _, region: source.options["within"][0])
    with forked_loader("in place", declare(tmp_path / "data.parquet", "ids"), 200, shuffle, cache=cache, pad=-1) as run:
        assert sorted(numbers_if_right(run)) == list(range(20_000))
    assert 0 < decoded.read().count("ids") <= most * 500


def test_an_exact_shuffle_without_the_cache_draws_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(amplification, "EPOCH_BYTES_MATTER", 0)
    monkeypatch.setattr(amplification, "RECENT_BYTES", 0)
    write(tmp_path / "data.parquet", range(1000), group_rows=50)
    for shuffle, cache, is_wasteful in (True, False, True), (True, True, False), ("blocks", False, False):
        data = declare(tmp_path / "data.parquet", "blob")
        with (
            warnings.catch_warnings(record=True) as caught,
            forked_loader("in place", data, 50, shuffle, cache=cache) as run,
        ):
            warnings.simplefilter("always")
            next(iter(run))
        assert any("'blob' decodes" in str(each.message) for each in caught) == is_wasteful


def test_rows_are_trimmed_cast_and_cut(tmp_path, address):
    write(tmp_path / "data.parquet", range(30))
    ids, rows = ld.parquet(tmp_path / "data.parquet", "ids", dtype="int64").rows(), [*map(ids_of, range(30))]
    for index in slice(5), slice(0), slice(2, None), slice(-1):
        check(ld.dataset(x=ids[index]), address, x=[row[index].astype("int64") for row in rows])
    narrow = ld.parquet(tmp_path / "data.parquet", "ids", dtype="bool").rows()[:1]
    refused(ld.dataset(x=narrow), address, "in row 2", "does not fit", batch_size=1)


def test_shards_may_hold_an_array_where_others_are_ragged(tmp_path, address):
    shards = [[1, 2, 3]], [[4], [5, 6, 7, 8]], [[1, 2], [3, 4]]
    for number, rows in enumerate(shards):
        pq.write_table(pa.table({"x": rows}), tmp_path / f"{number}.parquet")
    field, rows = ld.parquet(tmp_path / "{n}.parquet", "x").rows(), [np.array(row) for rows in shards for row in rows]
    check(ld.dataset(x=field), address, x=rows)
    windows = [row[at : at + 2] for row in rows for at in range(len(row) - 1)]
    check(ld.dataset(x=field.windows(2, stride=1)), address, x=windows)


def test_paired_random_windows_stay_together(tmp_path, address):
    rows = [ids_of(n) for n in range(1, 23)]
    pq.write_table(pa.table({"x": rows, "y": [-row for row in rows], "z": rows[::-1]}), tmp_path / "data.parquet")
    x, y, z = (ld.parquet(tmp_path / "data.parquet", name).rows().random_window(4) for name in "xyz")
    with ld.Loader(ld.dataset(x=x, y=y), 22, framework="numpy", address=address) as loader:
        [batch] = loader
    assert_same(batch["y"], -batch["x"])
    assert batch["x_mask"].sum(axis=1).tolist() == [min(4, len(row)) for row in rows]
    refused(ld.dataset(x=x, z=z), None, "steps to cut windows from")


def test_missing_stands_in_for_a_null(tmp_path, address):
    columns = {"y": pa.array([1, None, 3], pa.int8()), "ids": pa.array([[1, 2], None, [3]], IDS)}
    pq.write_table(pa.table(columns), path := tmp_path / "data.parquet")
    check(ld.dataset(y=ld.parquet(path, "y", missing=-1).rows()), address, y=list(np.int8([1, -1, 3])))
    check(ld.dataset(y=ld.parquet(path, "y", missing=None).rows()), address, y=[1, None, 3])
    check(ld.dataset(x=ld.parquet(path, "ids", missing=[]).rows()), address, x=[*map(np.int32, ([1, 2], [], [3]))])
    refused(ld.dataset(x=ld.parquet(path, "ids", missing=0).rows()), address, "no shape to fill")
    refused(ld.dataset(y=ld.parquet(path, "y").rows()), address, "in row 1", "null", "missing=")
    refused(ld.dataset(x=ld.parquet(path, "ids").rows().rows()), address, "in row 1", "null", "missing=")
    window = ld.parquet(path, "ids", missing=9).rows().random_window(2)
    masks = np.array([[1, 1], [0, 0], [1, 0]], bool)
    check(ld.dataset(x=window), address, x=list(np.int32([[1, 2], [9, 9], [3, 0]])), x_mask=list(masks))


def test_a_state_resumes_and_refuses_another_column(tmp_path, address):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"a": n, "b": -n}) + "\n" for n in range(100)))

    def loader_of(key):
        data = ld.dataset(x=ld.jsonl("data.jsonl", key).rows(), root=tmp_path)
        return ld.Loader(data, 10, True, seed=5, output="x", framework="numpy", address=address)

    with loader_of("a") as unbroken, loader_of("a") as resumed, loader_of("b") as other:
        next(batches := iter(unbroken))
        resumed.load_state_dict(state := unbroken.state_dict())
        assert_same(list(resumed), list(batches))
        with pytest.raises(ValueError, match="dataset"):
            other.load_state_dict(state)


def test_records_are_exported_and_read_back(tmp_path):
    write(tmp_path / "data.parquet", range(40))
    data = declare(tmp_path / "data.parquet")
    ld.export(ld.Loader(data, 8, pad=-1, framework="numpy"), tmp_path / "out")
    assert_same(list(ld.exported(tmp_path / "out")), list(data))


def test_a_split_by_a_column_as_a_field_or_in_a_table(tmp_path):
    table = {"speaker": list("abcd") * 2, "n": [0] * 4 + [1] * 4, "row": [*range(4)] * 2}
    for shard in range(2):
        pq.write_table(pa.table({"speaker": list("abcd")}), tmp_path / f"{shard}.parquet")
    field = ld.parquet(tmp_path / "{n}.parquet", "speaker").rows(name="row")
    sides = ld.dataset(table, x=field).split(0.5, by="speaker")
    assert list(ld.dataset(x=field).split(0.5, by="x")[0]) == list(sides[0])
    assert sorted(speaker for side in sides for speaker in {sample["x"] for sample in side}) == list("abcd")


def test_a_column_without_its_rows_draws_a_warning(tmp_path, caplog):
    write(path := tmp_path / "data.parquet", range(4))
    assert len(ld.dataset(x=ld.parquet(path, "text").rows(), n=ld.parquet(path, "n"))) == 4
    assert "whole column as 'n'" in caplog.text
