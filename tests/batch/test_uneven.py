"""Samples that differ in size: `pad_multiple` and `ragged`."""

import json
import wave
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import loaderd as ld
from every_route import save

LENGTHS = [3, 9, 5, 5, 8, 8, 0, 2, 7]  # in twos: unequal, equal, a multiple already, one that is empty, and one alone


def counted(*shape, first=1, dtype="int16"):
    return np.arange(first, first + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def sample_of(number, length):
    shapes = {"ids": (length,), "mel": (length, 6), "stereo": (2, length), "vector": (5,), "label": ()}
    return {name: counted(*shape, first=number + 1) for name, shape in shapes.items()}


SAMPLES = [sample_of(*each) for each in enumerate(LENGTHS)]


def declared(folder, *names, **options):
    save(folder, {f"{name}/{n}.npy": sample[name] for n, sample in enumerate(SAMPLES) for name in names})
    return ld.dataset(fields={name: ld.npy(name + "/{n}.npy", **options) for name in names}, root=folder)


def own(*names, samples=SAMPLES):
    return [{name: sample[name] for name in names} for sample in samples]


def batches(dataset, batch_size=2, **keywords):
    where = {} if "address" in keywords else {"num_workers": 0}
    with ld.Loader(dataset, batch_size, **{"framework": "numpy"} | where | keywords) as loader:
        return list(loader)


def shapes(found, name):
    return [tuple(batch[name].shape[1:]) for batch in found]


def unjoined(found, name):
    for batch in found:
        offsets = np.asarray(batch[f"{name}_offsets"])
        assert offsets.dtype == np.int64 and offsets[0] == 0 and offsets[-1] == len(batch[name])
    return [batch[name][a:b].tolist() for batch in found for a, b in pairwise(batch[f"{name}_offsets"].tolist())]


def assert_padded(found, name, fill, samples=SAMPLES):
    rows = [pair for batch in found for pair in zip(batch[name], batch[f"{name}_length"], strict=True)]
    for (row, length), sample in zip(rows, samples, strict=True):
        assert tuple(np.atleast_1d(length)) == sample[name].shape
        margins = [(0, room - size) for room, size in zip(row.shape, sample[name].shape, strict=True)]
        assert row.tolist() == np.pad(sample[name], margins, constant_values=fill).tolist()


def listed(name):
    return [sample[name].tolist() for sample in SAMPLES]


@pytest.fixture(params=["in the caller", "in workers"])
def where(request, address):
    return {"address": address} if request.param == "in workers" else {}


def test_declared_axes_are_rounded_if_they_vary_anywhere(tmp_path, where):
    found = batches(declared(tmp_path, *SAMPLES[0]), pad=-1, pad_multiple=4, **where)
    rounded = [12, 8, 8, 4, 8]
    assert shapes(found, "ids") == [(length,) for length in rounded]
    assert shapes(found, "mel") == [(length, 6) for length in rounded]
    assert shapes(found, "stereo") == [(2, length) for length in rounded]
    assert set(shapes(found, "vector")) == {(5,)} and set(shapes(found, "label")) == {()}
    for name in ("ids", "mel", "stereo", "vector"):
        assert_padded(found, name, -1)


def test_parts_that_each_have_one_length_vary_together(tmp_path):
    save(tmp_path, {"a.npy": counted(2, 3), "b.npy": counted(2, 5)})
    first, second = (ld.dataset(x=ld.npy(name).rows(), root=tmp_path) for name in ("a.npy", "b.npy"))
    assert shapes(batches(first + second, pad=0, pad_multiple=4), "x") == [(4,), (8,)]
    assert [batch["x_offsets"].tolist() for batch in batches(first + second, ragged="concat")] == [
        [0, 3, 6],
        [0, 5, 10],
    ]
    assert list(batches(first, ragged="concat")[0]) == ["x"]


@pytest.mark.parametrize("keywords", [{"ragged": {"x": "concat"}}, {"pad": -1, "pad_multiple": 4}])
def test_bundled_rows_of_one_length(tmp_path, address, keywords):
    save(tmp_path, {"x.npy": (values := counted(301, 3, dtype="uint8"))})
    found = batches(ld.dataset(x=ld.npy("x.npy", dtype="int64").rows(), root=tmp_path), address=address, **keywords)
    if "ragged" in keywords:
        assert unjoined(found, "x") == values.tolist()
    else:
        assert set(shapes(found, "x")) == {(4,)}
        assert_padded(found, "x", -1, [{"x": row.astype("int64")} for row in values])


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_records(tmp_path, where, format):
    rows = [{"ids": ids, "pair": [1, 2, 3], "tags": ["a"] * (len(ids) == 3)} for ids in listed("ids")]
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows")
    else:
        (tmp_path / "rows").write_text("".join(json.dumps(row) + "\n" for row in rows))
    fields = {name: getattr(ld, format)("rows", name).rows() for name in rows[0]}
    dataset = ld.dataset(fields=fields, root=tmp_path)
    found = batches(dataset, ragged="concat", **where)
    assert {tuple(batch) for batch in found} == {("ids", "ids_offsets", "pair", "tags")}
    assert unjoined(found, "ids") == listed("ids")
    found = batches(dataset, pad={"ids": -1, "pair": 0}, pad_multiple=4, **where)
    assert shapes(found, "ids") == [(12,), (8,), (8,), (4,), (8,)] and set(shapes(found, "pair")) == {(4,)}
    assert_padded(found, "ids", -1)


@pytest.mark.parametrize("pad", [-1, {"x": -1}])
def test_windows_stay_as_long_as_their_mask(tmp_path, pad):
    save(tmp_path, {"x.npy": counted(7)})
    dataset = ld.dataset(x=ld.npy("x.npy").windows(5, stride=5, edge="zero"), root=tmp_path)
    [batch] = batches(dataset, pad=pad, pad_multiple=4)
    assert batch["x"].shape == batch["x_mask"].shape == (2, 5)


def test_packed_rows_are_not_rounded(tmp_path):
    dataset = declared(tmp_path, "ids")
    assert set(shapes(batches(dataset.pack(8), pad=-1, pad_multiple=4), "segment_ids")) == {(8,)}
    with pytest.raises(ValueError, match="Give pack a length that is"):
        batches(dataset.pack(10), pad=-1, pad_multiple=4)


def test_buckets_of_a_mixture(tmp_path):
    parts = declared(tmp_path, "ids", "mel", "label").split([0.5, 0.5])
    mixture, order = ld.mix(dict(enumerate(parts)), [1, 1], size=30), {"bucket_by": "ids", "max_tokens": 24, "seed": 1}
    for batch in batches(mixture, 8, pad=0, pad_multiple=4, **order):
        assert batch["ids"].size <= 24 and batch["ids"].shape[1] % 4 == 0
        assert batch["mel"].shape == (*batch["ids"].shape, 6)
    found = batches(mixture, 8, ragged="concat", **order)
    assert unjoined(found, "ids") == [listed("ids")[label - 1] for batch in found for label in batch["label"]]


def test_the_channels_of_sounds_are_neither_rounded_nor_joined(tmp_path):
    for name, (channels, frames) in {"a0": (1, 10), "a1": (2, 10), "b": (2, 21)}.items():
        with wave.open(str(tmp_path / f"{name}.wav"), "wb") as file:
            file.setparams((channels, 2, 8000, frames, "NONE", ""))
            file.writeframes(counted(frames, channels).tobytes())
    found = batches(ld.dataset(x=ld.audio("*.wav"), root=tmp_path), pad=0, pad_multiple=8)
    assert shapes(found, "x") == [(2, 16), (2, 24)]
    with pytest.raises(ld.DataError, match=r"its shape is \(2, 10\)"):
        batches(ld.dataset(x=ld.audio("a*.wav"), root=tmp_path), ragged="concat")


def test_pictures(tmp_path):
    for number, size in enumerate([(10, 6), (7, 9)]):
        Image.new("RGB", size).save(tmp_path / f"{number}.png")
    dataset = ld.dataset(whole=ld.image("{n}.png"), crop=ld.image("{n}.png").center_crop(5), root=tmp_path)
    found = batches(dataset, 1, pad=0, pad_multiple=8)
    assert shapes(found, "whole") == [(8, 16, 3), (16, 8, 3)] and shapes(found, "crop") == [(5, 5, 3)] * 2
    assert batches(dataset, ragged="concat", output="crop")[0].shape == (2, 5, 5, 3)


def test_user_code_is_rounded_where_its_samples_differ():
    samples = own("ids", "mel", "stereo")[:2]
    [batch] = batches(samples, pad=-1, pad_multiple=4)
    assert [batch[name].shape[1:] for name in samples[0]] == [(12,), (12, 6), (2, 12)]
    [batch] = batches([{"mel": counted(3, 6)}, {"mel": counted(5, 6)}, {"mel": []}], 3, pad=0, pad_multiple=4)
    assert batch["mel"].shape == (3, 8, 6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_one_axis_of_user_code_is_always_rounded():
    samples = [each | {"inner": {"ids": each["ids"].tolist()}} for each in own("ids", "vector", "stereo")]
    found = batches(samples, pad=0, pad_multiple=4)
    assert shapes(found, "ids") == shapes([batch["inner"] for batch in found], "ids") == [(12,), (8,), (8,), (4,), (8,)]
    assert set(shapes(found, "vector")) == {(8,)} and shapes(found, "stereo")[-1] == (2, 7)
    [batch] = batches(own("ids", "vector")[-1:], pad={"ids": 0}, pad_multiple=4)
    assert (batch["ids"].shape, batch["vector"].shape) == ((1, 8), (1, 5))


def test_a_transform_may_change_what_varies(tmp_path):
    dataset = declared(tmp_path, "mel", "vector").subset([0, 1])
    [batch] = batches(dataset, pad=0, pad_multiple=4, transform={"mel": np.transpose})
    assert (batch["mel"].shape, batch["vector"].shape) == ((2, 6, 12), (2, 5))
    [batch] = batches(dataset, pad=0, pad_multiple=4, transform=lambda sample: sample | {"vector": np.ones(3)})
    assert (batch["mel"].shape, batch["vector"].shape) == ((2, 12, 6), (2, 4))


def test_declared_fields_are_joined_if_their_length_varies_anywhere(tmp_path, where):
    found = batches(declared(tmp_path, *SAMPLES[0]), ragged="concat", pad={"stereo": -1}, **where)
    names = ("ids", "ids_offsets", "mel", "mel_offsets", "stereo", "stereo_length", "vector", "label")
    assert {tuple(batch) for batch in found} == {names} and set(shapes(found, "vector")) == {(5,)}
    assert unjoined(found, "ids") == listed("ids") and unjoined(found, "mel") == listed("mel")
    assert_padded(found, "stereo", -1)


def test_a_later_axis_must_be_moved_to_be_joined(tmp_path):
    dataset = declared(tmp_path, "stereo")
    with pytest.raises(ld.DataError, match="move axis 1 to the front"):
        batches(dataset, ragged="concat")
    found = batches(dataset, ragged={"stereo": "concat"}, transform={"stereo": np.transpose})
    assert unjoined(found, "stereo") == [sample["stereo"].T.tolist() for sample in SAMPLES]


def test_output_may_name_only_the_offsets(tmp_path):
    found = batches(declared(tmp_path, "ids", "stereo"), 4, ragged="concat", output="ids_offsets")
    assert [np.diff(offsets).tolist() for offsets in found] == [LENGTHS[:4], LENGTHS[4:8], LENGTHS[8:]]


def test_new_fields_of_a_transform_are_joined(tmp_path):
    dataset = declared(tmp_path, "ids", "vector")
    found = batches(dataset, ragged="concat", transform=lambda sample: sample | {"new": sample["vector"]})
    assert {tuple(batch) for batch in found} == {("ids", "ids_offsets", "vector", "new", "new_offsets")}
    with pytest.raises(ld.DataError, match=r"ragged=\{'vector': 'concat'\}"):
        batches(dataset, ragged="concat", transform={"vector": lambda vector: vector[: vector[0]]})


@pytest.mark.parametrize("workers", [0, 1])
def test_every_array_of_user_code_is_joined(workers):
    def samples():
        for sample in SAMPLES:
            yield {"ids": sample["ids"].tolist(), "inner": {"vector": sample["vector"]}, "label": 1, "name": "a"}

    found = batches(samples, ragged="concat", num_workers=workers)
    assert {tuple(batch) for batch in found} == {("ids", "ids_offsets", "inner", "label", "name")}
    assert unjoined(found, "ids") == listed("ids") and {batch["ids"].dtype.name for batch in found} == {"int64"}
    assert unjoined([batch["inner"] for batch in found], "vector") == listed("vector")


def test_a_dict_chooses_what_is_joined():
    found = batches(own("ids", "stereo", "label"), ragged={"ids": "concat"}, pad=-1)
    assert unjoined(found, "ids") == listed("ids")
    assert_padded(found, "stereo", -1)


def test_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    found = batches([{"mel": torch.from_numpy(each["mel"])} for each in SAMPLES], ragged="concat", framework="torch")
    assert unjoined(found, "mel") == listed("mel") and found[0]["mel"].dtype == torch.int16
    dataset = declared(tmp_path, "mel")
    assert unjoined(batches(dataset, ragged="concat", framework="torch"), "mel") == listed("mel")
    assert_padded(batches(dataset, pad=-1, pad_multiple=4, framework="torch"), "mel", -1)


def test_skipped_samples_get_no_offsets(tmp_path, where):
    dataset = declared(tmp_path, "mel", "vector")
    (tmp_path / "mel/1.npy").write_bytes(b"broken")
    found = batches(dataset, ragged="concat", on_error="skip", **where)
    assert unjoined(found, "mel") == listed("mel")[:1] + listed("mel")[2:] and set(shapes(found, "vector")) == {(5,)}


def test_absent_values(tmp_path):
    save(tmp_path, {"x0.npy": counted(2, 3), "y0.npy": 0, "y1.npy": 1})

    def dataset(missing):
        return ld.dataset(x=ld.npy("x{n}.npy", missing=missing), y=ld.npy("y{n}.npy"), root=tmp_path)

    assert unjoined(batches(dataset(np.zeros((0, 3))), 1, ragged="concat"), "x") == [counted(2, 3).tolist(), []]
    [batch] = batches(dataset(None), ragged="concat")
    assert list(batch) == ["x", "y"] and batch["x"][1] is None
    with pytest.raises(ValueError, match="give missing= an empty one"):
        batches(dataset(None), ragged={"x": "concat"})


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (counted(4, 2), r"shape is \(4, 2\).*only the first axis may differ.*ragged=\{"),
        (counted(4), r"shape is \(4,\)"),
        (counted(4, 3, dtype="float32"), "dtype is float32"),
        (np.int16(1), "no array of numbers with an axis"),
    ],
)
def test_what_cannot_be_joined_is_named(tmp_path, odd, cause):
    values = [odd, counted(1, 3), counted(2, 3)]
    with pytest.raises(ld.DataError, match=f"(?s)sample 0, field 'x'.*{cause}"):
        batches([{"x": value} for value in values], 3, ragged="concat")
    save(tmp_path, {f"{number}.npy": value for number, value in enumerate(values)})
    with pytest.raises(ld.DataError, match=f"(?s){cause}") as caught:
        batches(ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path), 3, ragged="concat")
    assert caught.value.path.endswith("0.npy")


@pytest.mark.parametrize(
    ("keywords", "error", "text"),
    [
        ({"pad_multiple": 8}, ValueError, "needs a fill value"),
        ({"pad": 0, "pad_multiple": 0}, ValueError, "at least 1"),
        ({"pad": 0, "pad_multiple": 2**40}, ValueError, "at most"),
        ({"pad": 0, "pad_multiple": 8.0}, TypeError, "must be an integer"),
        ({"pad": 0, "pad_multiple": {"ids": 8}}, TypeError, "must be an integer"),
        ({"pad": 0.5, "pad_multiple": 8, "batch_size": 1}, ValueError, "pad cannot be used"),
        ({"ragged": True}, ValueError, "must be one of 'concat'"),
        ({"ragged": {"ids": "pad"}}, ValueError, "must be one of 'concat'"),
        ({"ragged": {"other": "concat"}}, ValueError, r"ragged names \['other'\]"),
        ({"ragged": {"ids": "concat", "label": "concat"}}, ValueError, "'label', which has no axis"),
        ({"ragged": "concat", "pad": 0}, ValueError, "both apply to every field"),
        ({"ragged": {"ids": "concat"}, "pad": {"ids": 0}}, ValueError, "either padded or joined"),
        ({"ragged": "concat", "collate_fn": list}, ValueError, "no collate_fn"),
        ({"ragged": "concat", "batch_size": None}, ValueError, "needs a batch_size"),
        ({"ragged": "concat", "output": "label_offsets"}, ValueError, "output names 'label_offsets'"),
    ],
)
def test_wrong_arguments(tmp_path, keywords, error, text):
    for dataset in (declared(tmp_path, "ids", "label"), own("ids", "label")):
        with pytest.raises(error, match=text):
            batches(dataset, **keywords)


def test_samples_that_have_no_place_for_offsets():
    with pytest.raises(TypeError, match="ragged needs samples that are dicts"):
        batches([(counted(2), 1)], ragged="concat")
    with pytest.raises(ValueError, match="ragged adds 'x_offsets', which the samples already have"):
        batches([{"x": counted(2), "x_offsets": 1}], ragged="concat")


def test_a_state_is_the_same_with_and_without_the_scan(tmp_path):
    dataset, options = declared(tmp_path, "ids"), {"seed": 1, "num_workers": 0, "framework": "numpy"}
    padded, joined = ld.Loader(dataset, 2, pad=0, **options), ld.Loader(dataset, 2, ragged="concat", **options)
    next(iter(padded))
    joined.load_state_dict(padded.state_dict())
    assert unjoined(list(joined), "ids") == listed("ids")[2:]
