"""What goes into an export comes back."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from export_tools import local, plain, ragged, written
from hypothesis import given, settings
from hypothesis import strategies as st

import loaderd as ld
from support import numbered

Pair = namedtuple("Pair", "left right")


def test_an_export_is_an_ordinary_dataset(tmp_path, out, address, small_shards):
    data, arrays = ragged(tmp_path / "data", [(i % 5,) for i in range(30)])
    with ld.Loader(data, 3, pad=0, address=address) as loader:
        ld.export(loader, out)
    back = ld.exported(out)
    assert [plain(sample) for sample in back] == [{"x": a.tolist(), "id": str(i)} for i, a in enumerate(arrays)]
    first, rest = back.split(0.5)
    seen = []
    with ld.Loader(first + rest + back.subset([7]), 4, True, pad=-1, address=address) as loader:
        for batch in loader:
            for x, length, name in zip(batch["x"], batch["x_length"], batch["id"], strict=True):
                assert x.tolist() == arrays[int(name)].tolist() + [-1] * (len(x) - length)
                seen.append(int(name))
    assert sorted(seen) == sorted([*range(30), 7])
    assert "30 samples" in repr(back)


@pytest.mark.parametrize(
    ("batch_fn", "last"),
    [
        (lambda b: b["y"] * 2, {"value": 12}),
        (lambda b: (b["y"], b["x"][:, :1].numpy()), {"0": 6, "1": [6]}),
        (lambda b: [b["y"], b["x"][:, ::3]], {"0": 6, "1": [6, 6]}),
        (lambda b: {"a": {"b": Pair(b["y"], b["y"].tolist())}}, {"a.b.left": 6, "a.b.right": 6}),
        (lambda b: b["x"][:, :2] * torch.ones(2, requires_grad=True), {"value": [6, 6]}),
        (lambda b: [torch.arange(y) for y in b["y"]], {"value": [0, 1, 2, 3, 4, 5]}),
        (lambda b: {"ids": [[y] * (y // 3) for y in b["y"].tolist()]}, {"ids": [6, 6]}),
        (lambda b: {"words": [["é"] * (y - 4) for y in b["y"].tolist()]}, {"words": ["é", "é"]}),
        (lambda b: {"m": [{"n": y} if y % 2 else None for y in b["y"].tolist()]}, {"m": None}),
        (lambda b: {"m": [{"n": [y]} for y in b["y"].tolist()]}, {"m": {"n": [6]}}),
        (lambda b: b["y"].numpy().astype(str), {"value": "6"}),
        (lambda b: b["y"].numpy().astype(">i2"), {"value": 6}),
        (lambda b: [y if y > 4 else y / 2 for y in b["y"].tolist()], {"value": 6}),
        (lambda b: {"x": b["x"][:, None], "x_length": [[1, 3]] * len(b["y"])}, {"x": [[6, 6, 6]]}),
        (lambda b: b["x"][:, :0], {"value": []}),
        (lambda b: dict.fromkeys(["../A{b}", "../a{B}", "shard"], b["y"]), {"../A{b}": 6, "../a{B}": 6, "shard": 6}),
    ],
)
def test_batch_fn_may_return_any_structure(tmp_path, out, batch_fn, last):
    ld.export(local(numbered(tmp_path, 7), 5), out, batch_fn)
    back = ld.exported(out)
    assert (len(back), plain(back[6])) == (7, last)
    assert all(np.load(file, allow_pickle=False).ndim for file in out.glob("*.npy"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.bool, torch.complex64, torch.uint8])
def test_dtypes_are_kept(tmp_path, out, dtype):
    def batch_fn(batch):
        return {"fixed": batch["x"].to(dtype), "cut": batch["x"].to(dtype), "cut_length": batch["y"]}

    ld.export(local(numbered(tmp_path, 5), 5), out, batch_fn)
    [batch] = local(ld.exported(out), 5, pad={"cut": 0})
    expected = torch.arange(5)[:, None].expand(5, 4)
    assert batch["fixed"].dtype == batch["cut"].dtype == dtype
    assert torch.equal(batch["fixed"], expected.to(dtype))
    assert torch.equal(batch["cut"], expected.tril(-1).to(dtype))


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_tuples_of_a_map_style_dataset_are_fields_at_any_batch_size(out, batch_size):
    ld.export(local([(np.full(2, i), f"n{i}") for i in range(5)], batch_size), out)
    assert [plain(sample) for sample in ld.exported(out)] == [{"0": [i, i], "1": f"n{i}"} for i in range(5)]


@pytest.mark.gpu
def test_tensors_may_be_on_a_gpu(tmp_path, out):
    ld.export(local(numbered(tmp_path, 9), device="cuda"), out)
    assert written(out) == list(range(9))


def test_output_keeps_the_names_and_needs_the_lengths(tmp_path, out):
    data, arrays = ragged(tmp_path / "data", [(1,), (3,)])
    with pytest.raises(ValueError, match="padding"):
        ld.export(local(data, pad=0, output="x"), out)
    ld.export(local(data, pad=0, output=({"in": "x", "n": "x_length"}, "id")), out)
    assert plain(ld.exported(out)[0]) == {"x": arrays[0].tolist(), "id": "0"}


def test_unbatched_samples_are_single_samples(out):
    ld.export(local([{"x": np.arange(i), "name": str(i), "n": i} for i in range(3)], None), out)
    assert [plain(s) for s in ld.exported(out)] == [{"x": list(range(i)), "name": str(i), "n": i} for i in range(3)]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.text(st.characters(), max_size=4), st.binary(max_size=4)), max_size=9))
def test_strings_and_bytes_come_back_exactly(tmp_path_factory, small_shards, pairs):
    pairs = [*pairs, ("", b""), ("né\0", b"\xff\0"), ("\udc80", b"\x93NUMPY")]
    samples, out = [{"text": text, "data": data} for text, data in pairs], tmp_path_factory.mktemp("out")
    ld.export(local(samples, 2), out)
    assert list(ld.exported(out)) == samples
    [batch] = local(ld.exported(out), 99)
    assert list(zip(batch["text"], batch["data"], strict=True)) == pairs


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 2)), min_size=1, max_size=12), st.integers(1, 5))
def test_padding_is_removed_on_every_axis(tmp_path_factory, small_shards, shapes, batch_size):
    folder = tmp_path_factory.mktemp("padded")
    data, arrays = ragged(folder / "data", shapes)
    ld.export(local(data, batch_size, pad=0), folder / "out")
    back = [sample["x"] for sample in ld.exported(folder / "out")]
    assert [(x.shape, x.tolist()) for x in back] == [(a.shape, a.tolist()) for a in arrays]


def test_batch_fn_may_change_the_lengths(tmp_path, out):
    def frames(batch):
        return {"mel": batch["x"][:, ::2, None].expand(-1, -1, 7), "mel_length": (batch["x_length"] + 1) // 2}

    data, arrays = ragged(tmp_path / "data", [(n,) for n in (1, 8, 5, 2, 6)])
    ld.export(local(data, pad=0), out, frames)
    assert [plain(s) for s in ld.exported(out)] == [{"mel": [[v] * 7 for v in a[::2]]} for a in arrays]


def test_a_length_is_plain_data_where_nothing_padded(out):
    ld.export(local([{"x": np.ones(3), "x_length": 1}]), out)
    assert plain(ld.exported(out)[0]) == {"x": [1, 1, 1], "x_length": 1}


def test_shapes_may_change_between_batches_and_shards(tmp_path, out, small_shards):
    ld.export(local(numbered(tmp_path, 12), 2), out, lambda b: b["x"][:, : 1 + b["y"][0] // 6])
    assert [s["value"].tolist() for s in ld.exported(out)] == [[i] * (1 + i // 6) for i in range(12)]


def test_batch_fn_may_drop_samples(tmp_path, out):
    ld.export(local(numbered(tmp_path, 20), 4), out, lambda b: {k: v[b["y"] % 7 == 0] for k, v in b.items()})
    assert written(out) == [0, 7, 14]


@pytest.mark.parametrize(
    ("batch_fn", "error", "message"),
    [
        (lambda b: None, TypeError, "returned None"),
        (lambda b: b["x"].T, ValueError, "3 samples.*4 rows"),
        (lambda b: {"h": b["x"].T, "c": b["x"].T}, ValueError, "first axis"),
        (lambda b: b | {"mean": b["x"].mean(0)}, ValueError, "'mean' has 4 rows"),
        (lambda b: b | {"loss": b["x"].mean()}, TypeError, "'loss' is a single"),
        (lambda b: b | {"name": "abc"}, TypeError, "'name' is a single str"),
        (lambda b: {}, ValueError, "no field"),
        (lambda b: [b["y"]] * 3, ValueError, "fields or samples"),
        (lambda b: {"a.b": b["y"], "a": {"b": b["y"]}}, ValueError, "both called"),
        (lambda b: {"hash": [2**63 + 1, 1, -1]}, ValueError, "int64"),
        (lambda b: {"o": [object()] * 3}, TypeError, "'o' cannot be stored"),
        (lambda b: {"o": [np.ones(1), np.ones(1, int), np.ones(1)]}, ValueError, "alike"),
        (lambda b: b | {"x_length": b["y"] + 3}, ValueError, "does not fit"),
        (lambda b: b | {"x_length": b["y"] / 2}, ValueError, "integers"),
        (lambda b: {"x": torch.ones(3, 80, 2), "x_length": b["y"]}, ValueError, "whole shape"),
        (lambda b: b["x"].double() if b["y"][0] else b["x"], ValueError, "float64.*were float32"),
        (lambda b: b["x"][:, 0] if b["y"][0] else b["x"], ValueError, r"shape \(\).*shape \(4,\)"),
        (lambda b: {str(b["y"][0]): b["x"]}, ValueError, "earlier ones had"),
    ],
)
def test_batches_that_cannot_be_stored_are_refused(tmp_path, out, batch_fn, error, message):
    with pytest.raises(error, match=message):
        ld.export(local(numbered(tmp_path, 6), 3), out, batch_fn)


def test_json_values_keep_pythons_numbers(tmp_path):
    values = [{"n": 1, "more": [{"p": 0.5, "ok": True}], "large": 2**70}, None, 3]
    source = ld.Loader(ld.dataset({"c": [1, 2, 3]}, c=ld.column("c")), 3, framework="numpy", num_workers=0)
    ld.export(source, tmp_path / "out", lambda batch: {"meta": values})
    assert repr([sample["meta"] for sample in ld.exported(tmp_path / "out")]) == repr(values)


def test_a_list_of_samples_stays_one_beside_a_transformed_field(tmp_path, out):
    for n in range(2):
        np.savez(tmp_path / f"{n}.npz", x=n, maybe=[n, 7])  # as long as the batch, so its list could be two fields
    data = ld.dataset(x=ld.npz("{n}.npz", "x"), maybe=ld.npz("{n}.npz", "maybe", missing=None), root=tmp_path)
    ld.export(local(data, 2, transform={"x": lambda x: (x, -x)}), out)
    assert plain(ld.exported(out)[1]) == {"x.0": 1, "x.1": -1, "maybe": [1, 7]}


@pytest.mark.parametrize(
    "keywords",
    [
        {"ragged": "concat"},
        {"ragged": {"x": "concat"}, "output": ("x", "x_offsets", "id")},
        {"pad": 0, "pad_multiple": 8},
    ],
)
def test_joining_and_rounding_are_undone(tmp_path, out, keywords):
    # The first batch has as many rows as samples.
    data, arrays = ragged(tmp_path / "data", [(length, 2) for length in (0, 2, 1, 1, 3, 3, 5, 5, 4)])
    ld.export(local(data, 4, **keywords), out)
    assert list(map(plain, ld.exported(out))) == [{"x": a.tolist(), "id": str(i)} for i, a in enumerate(arrays)]


def test_a_batch_fn_keeps_the_offsets_of_what_stays_joined(tmp_path):
    data, arrays = ragged(tmp_path / "data", [(length, 2) for length in (3, 2, 4, 1, 5)])
    loader = local(data, 2, ragged="concat")
    ld.export(loader, tmp_path / "a", lambda batch: {"first": batch["x"][:, 0], "first_offsets": batch["x_offsets"]})
    assert list(map(plain, ld.exported(tmp_path / "a"))) == [{"first": array[:, 0].tolist()} for array in arrays]
    with pytest.raises(ValueError, match="needs its `<field>_offsets`"):
        ld.export(loader, tmp_path / "b", lambda batch: {"x": batch["x"], "id": batch["id"]})
    with pytest.raises(ValueError, match="rise from 0 to the 3 rows of 'x'"):
        ld.export(loader, tmp_path / "c", lambda batch: batch | {"x": batch["x"][::2]})
    with pytest.raises(ValueError, match="output leaves out the `<field>_offsets`"):
        ld.export(local(data, 2, ragged="concat", output="x"), tmp_path / "d")


def test_rounded_lengths_may_equal_another_axis(tmp_path, out):
    data, arrays = ragged(tmp_path / "data", [(3, 5), (5, 5)])
    ld.export(local(data, 2, pad=0, pad_multiple=8), out, lambda batch: batch | {"x_length": batch["x_length"][:, 0]})
    assert [sample["x"].tolist() for sample in ld.exported(out)] == [array.tolist() for array in arrays]
