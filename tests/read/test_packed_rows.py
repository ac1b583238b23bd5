"""Packed rows hold the right tokens, by every route and from every format."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import loaderd as ld
from every_route import check
from loaderd.read.decoder import Decoder
from loaderd.read.value_reader import ValueReader
from sequences import WAYS, save_documents
from watching import spy

HERE = {"num_workers": 0, "framework": "numpy"}
LENGTHS = [5, 1, 30, 0, 12, 16, 16, 70, 2, 9, 17, 3]
DOCUMENTS = [100 * number + np.arange(length) for number, length in enumerate(LENGTHS, 1)]


def expected_rows(order, length, dtype="int64", pad=0):
    """Pack DOCUMENTS in this order token by token, with cuts."""
    tokens = np.concatenate([DOCUMENTS[number] for number in order]).tolist()
    rows = {"x": [], "segment_ids": [], "positions": []}
    for start in range(0, len(tokens), length):
        row = tokens[start : start + length]
        documents, padding = [token // 100 for token in row], length - len(row)
        rows["x"].append(np.array(row + [pad] * padding, dtype))
        rows["segment_ids"].append(np.int32([len({*documents[: at + 1]}) for at in range(len(row))] + [0] * padding))
        rows["positions"].append(np.int32([documents[:at].count(n) for at, n in enumerate(documents)] + [0] * padding))
    return rows


def order_of(packed):
    return list(dict.fromkeys(token // 100 - 1 for row in packed for token in row["x"][row["segment_ids"] > 0]))


def segments_of(packed, name="x"):
    return [row[name][row["segment_ids"] == n] for row in packed for n in range(1, row["segment_ids"].max() + 1)]


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_saving(tmp_path, address, way):
    documents = [each for each in DOCUMENTS if each.size or way != "raw"]
    packed = save_documents(tmp_path, way, documents).pack(16, pad=-1)
    order = order_of(packed)
    assert sorted(order) == np.flatnonzero(LENGTHS).tolist() != order
    check(packed, address, **expected_rows(order, 16, pad=-1))


def test_sources_of_other_formats_and_types_share_rows(tmp_path, address):
    parts = [("npy", ">u2", 0), ("parquet", "int32", 3), ("jsonl", "int64", 6), ("h5", "float32", 9)]
    first, *rest = (
        save_documents(tmp_path / way, way, [each.astype(stored) for each in DOCUMENTS[at : at + 3]], dtype="int16")
        for way, stored, at in parts
    )
    packed = sum(rest, first).pack(25)
    check(packed, address, **expected_rows(order_of(packed), 25, "int16"))


@pytest.mark.parametrize("way", ["npy", "tar", "parquet", "arrow", "h5"])
def test_only_ranges_are_read(tmp_path, monkeypatch, way):
    def refuse(*_, **__):
        raise AssertionError("a whole sample was read")

    monkeypatch.setattr(ValueReader, "read", refuse)
    packed = save_documents(tmp_path, way, DOCUMENTS, lambda field: field[:20], dtype="int32").pack(16)
    assert sum((batch["x"] > 0).sum() for batch in ld.Loader(packed, 4, **HERE)) == np.minimum(LENGTHS, 20).sum()


def test_of_a_long_compressed_sample_only_a_rows_part_is_decoded(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(10_000, dtype="uint16"), chunks=(100,), compression="gzip")
    regions = spy(monkeypatch, tmp_path, Decoder, "decode", lambda _, group, region, *rest: region[0])
    packed = ld.dataset(x=ld.h5("a.h5", "x", dtype="int64"), root=tmp_path).pack(64)
    assert packed[3]["x"].tolist() == list(range(192, 256)) and regions.read() == ["slice(192, 256, 1)"]


def test_stand_ins_and_cells_of_a_table_are_cut_too(tmp_path, address):
    first, second = DOCUMENTS[2], DOCUMENTS[4]
    pq.write_table(pa.table({"x": [first, None]}), tmp_path / "a.parquet")
    filled = ld.dataset(x=ld.parquet("a.parquet", "x", missing=second).rows(), root=tmp_path)
    for data in filled, ld.dataset({"x": [first, second]}, x=ld.column("x"), root=tmp_path):
        check(packed := data.pack(8), address, **expected_rows(order_of(packed), 8))


def test_all_fields_are_packed_alike_and_whole(tmp_path, forked):
    frames = [np.stack([each, -each], 1).astype("float32") for each in DOCUMENTS]
    save_documents(tmp_path, "npy", frames)
    pq.write_table(pa.table({"x": DOCUMENTS}), tmp_path / "a.parquet")
    data = ld.dataset(x=ld.parquet("a.parquet", "x").rows(), y=ld.npy("{n}.npy"), pair="position", root=tmp_path)
    with forked(data.pack(70, split=False, pad={"y": -100}), 2, True) as loader:
        rows = [dict(zip(batch, row, strict=True)) for batch in loader for row in zip(*batch.values(), strict=True)]
    assert len(rows) == 3
    assert sorted(each.tolist() for each in segments_of(rows)) == [each.tolist() for each in DOCUMENTS if each.size]
    assert all((each == np.arange(len(each))).all() for each in segments_of(rows, "positions"))
    for row in rows:
        is_padding = row["segment_ids"] == 0
        assert (row["y"] == np.where(is_padding[:, None], -100, row["x"][:, None] * [1, -1])).all()
        assert not row["x"][is_padding].any() and not row["positions"][is_padding].any()


def test_packed_datasets_are_added_selected_and_split(tmp_path, address):
    data = save_documents(tmp_path, "npy", DOCUMENTS)
    first, second = data.subset(range(6)).pack(16), data.subset(data.lengths("x") <= 16).pack(16, split=False, seed=1)
    rows, chosen = [*first, *second], [7, 0, 5, 2]
    check((first + second).subset(chosen), address, **{name: [rows[at][name] for at in chosen] for name in rows[0]})
    parts = [row["x"].tolist() for part in first.split([0.5, 0.25, 0.25]) for row in part]
    assert sorted(parts) == sorted(row["x"].tolist() for row in first)
    assert first.lengths("x").tolist() == [16] * len(first) and "4 packed rows" in repr(first)


def test_output_reads_only_what_it_names(tmp_path, monkeypatch):
    packed = save_documents(tmp_path, "jsonl", DOCUMENTS).pack(16)
    expected, reads = [row["positions"] for row in packed], spy(monkeypatch, tmp_path, ValueReader, "read")
    assert (np.concatenate(list(ld.Loader(packed, 5, output="positions", **HERE))) == expected).all()
    assert not reads.read()


def test_a_loaders_other_pad_is_warned_of(tmp_path):
    packed = save_documents(tmp_path, "parquet", DOCUMENTS).pack(16)
    with pytest.warns(UserWarning, match=r"already padded \['x'\]"):
        ld.Loader(packed, pad={"x": -100}, **HERE).close()


def test_packed_rows_are_exported(tmp_path):
    packed = save_documents(tmp_path, "parquet", DOCUMENTS).pack(16)
    ld.export(ld.Loader(packed, 5, **HERE), tmp_path / "out")
    check(ld.exported(tmp_path / "out"), None, **expected_rows(order_of(packed), 16))


def test_a_state_refuses_another_packing(tmp_path):
    data = save_documents(tmp_path, "parquet", DOCUMENTS)
    state = ld.Loader(data.pack(100), **HERE).state_dict()
    ld.Loader(data.pack(100, pad=5), **HERE).load_state_dict(state)
    others = [data.pack(101), data.pack(100, seed=1), data.pack(100, split=False)]
    for other in *others, None:
        other = save_documents(tmp_path, "parquet", DOCUMENTS[::-1]).pack(100) if other is None else other
        with pytest.raises(ValueError, match="another dataset"):
            ld.Loader(other, **HERE).load_state_dict(state)


@pytest.mark.parametrize("way", ["npy", "jsonl", "parquet"])
def test_a_file_that_changes_is_an_error_and_never_other_tokens(tmp_path, way):
    with ld.Loader(save_documents(tmp_path, way, DOCUMENTS).pack(16), 12, **HERE) as loader:
        save_documents(tmp_path, way, DOCUMENTS[::-1])
        with pytest.raises(ld.DataError, match="since it was indexed"):
            next(iter(loader))


def test_what_cannot_be_packed_is_refused_before_the_first_batch(tmp_path, address):
    columns = {"x": [[1, 2], [3]], "short": [[1], [3]], "text": ["a", "b"], "words": [["a"], ["b"]], "none": [[], []]}
    pq.write_table(pa.table(columns | {"null": [[1], None]}), tmp_path / "a.parquet")

    def declared(*names):
        return ld.dataset(fields={name: ld.parquet("a.parquet", name).rows() for name in names}, root=tmp_path)

    narrow = save_documents(tmp_path, "npy", [np.ones(2, "uint16")])
    for packed, error, words in [
        (declared("x").pack(1, split=False), ValueError, "longer than a row of 1; the first is sample 0 with 2"),
        (declared("x", "short").pack(4), ValueError, "in sample 0 'x' has the length 2 and 'short' has 1"),
        (declared("x", "text").pack(4), ValueError, "'text' is one number, a text.*tokenise"),
        (ld.dataset(x=ld.parquet("a.parquet", "x"), root=tmp_path).pack(4), ValueError, r"Add \.rows"),
        (declared("words").pack(4), ld.DataError, r"a\.parquet.*other things than numbers"),
        (declared("null").pack(4), ld.DataError, r"a\.parquet: sample 1 of 'null' cannot be read"),
        (declared("none").pack(4), ValueError, "nothing to pack"),
        (declared("x").pack(4) + narrow.pack(4), ld.DataError, r"0\.npy.*uint16.*a\.parquet.*int64.*dtype="),
        (narrow.pack(4, pad=-100), ValueError, "pad cannot be used for 'x'"),
    ]:
        with pytest.raises(error, match=words):
            ld.Loader(packed, address=address, framework="numpy")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda data: data.pack(0), "length must be at least 1"),
        (lambda data: data.pack(4, pad={"y": 1}), "pad names"),
        (lambda data: data.pack(4).pack(8), "packed dataset cannot be packed"),
        (lambda data: data.pack(4).column("n"), "packed dataset cannot be asked"),
        (lambda data: data.pack(4).split(0.5, by="n"), "packed dataset cannot be split by"),
        (lambda data: data.pack(4).split(0.5, stratify="n"), "packed dataset cannot be split by"),
        (lambda data: data.pack(4) + data.pack(8), "packed alike"),
        (lambda data: data.pack(4) + data.pack(4, pad=1), "packed alike"),
        (lambda _: ld.dataset(positions=ld.npy("{n}.npy")).pack(4), "adds the field 'positions'"),
        (lambda _: ld.dataset(x=ld.npy("{n}.npy").windows(4, stride=4, edge="zero")).pack(4), "padded windows"),
    ],
)
def test_what_does_not_combine_is_refused_at_once(make, words):
    with pytest.raises(ValueError, match=words):
        make(ld.dataset(x=ld.npy("{n}.npy")))
