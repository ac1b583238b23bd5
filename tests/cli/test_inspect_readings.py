"""`loaderd inspect` takes the right things for samples, names what it leaves out, and says where it is unsure."""

import json
import re

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cli.inspecting import (
    NAMES,
    NUMBERS,
    code_of,
    epoch_of,
    filled,
    inspect,
    left_out,
    numbers_of,
    other_reading,
    pasted,
    rows,
    save,
)
from loaderd.formats.columnar.parquet import ParquetSource

FORTY = list(range(40))


def columns(numbers, *shape):
    return np.ascontiguousarray(np.moveaxis(rows(numbers, *shape), 0, -1))


# The axis


@pytest.mark.parametrize("extension", [".mat", ".h5", ".npz"])
@pytest.mark.parametrize(
    ("name", "partner", "shape"),
    [
        ("marks", columns(FORTY, 3), (3,)),
        ("kind", np.arange(40), ()),
        ("kind", np.arange(40)[None], (1,)),
        ("y", rows(FORTY, 1), (1,)),
    ],
)
def test_samples_on_the_last_axis(tmp_path, extension, name, partner, shape):
    save(tmp_path / f"all{extension}", {"signal": columns(FORTY, 9, 2), name: partner})
    output = inspect(tmp_path)
    assert numbers_of(pasted(output), {"signal": (9, 2), name: shape}) == FORTY
    assert re.search("Unsure: .*last axis", output)
    assert len(other_reading(output, tmp_path)) == 9


def test_shards_with_samples_on_the_last_axis(tmp_path):
    for part, numbers in enumerate(np.array_split(FORTY, 3)):
        save(tmp_path / f"run{part}.mat", {"x": columns(numbers, 5), "y": columns(numbers, 1)})
    assert numbers_of(pasted(inspect(tmp_path)), {"x": (5,), "y": (1,)}) == FORTY


@pytest.mark.parametrize(("extension", "samples", "other"), [(".mat", 40, 6), (".h5", 6, 40)])
def test_a_lone_wide_matrix_gets_both_readings(tmp_path, extension, samples, other):
    save(tmp_path / f"a{extension}", {"x": columns(FORTY, 6)})
    output = inspect(tmp_path)
    assert (len(pasted(output)), len(other_reading(output, tmp_path))) == (samples, other)


def test_a_mean_does_not_turn_the_axis(tmp_path):
    save(tmp_path / "a.npz", {"x": rows(NUMBERS, 50), "mean": filled(0, 50)})
    output = inspect(tmp_path)
    assert numbers_of(pasted(output), {"x": (50,)}) == NUMBERS
    assert left_out(output) == "a.npz, key mean."


def test_spectrograms_that_end_in_time_stay_whole(tmp_path):
    for n in NUMBERS:
        save(tmp_path / f"{n}.npz", {"mel": filled(n, 4, 30 + n), "pitch": filled(n, 1, 30 + n)})
    [batch] = epoch_of(inspect(tmp_path))
    assert sorted(batch["pitch_length"][:, 1].tolist()) == [30 + n for n in NUMBERS]


def test_plain_cases_raise_no_doubt(tmp_path):
    save(tmp_path / "one/a.npz", {"x": rows(NUMBERS, 50), "y": np.arange(12)})
    save(tmp_path / "pairs/a.npz", {"x": rows(FORTY, 5), "y": rows(FORTY, 5)})
    for n in NUMBERS:
        save(tmp_path / f"many/{n}.npy", filled(n, 5, 3))
    assert "Unsure" not in "".join(inspect(tmp_path / name) for name in ("one", "pairs", "many"))


def test_a_few_long_arrays_may_be_shards(tmp_path):
    for part, numbers in enumerate(np.array_split(FORTY, 2)):
        save(tmp_path / f"{part}.npy", rows(numbers, 3))
    output = inspect(tmp_path)
    assert len(pasted(output)) == 2
    assert numbers_of(other_reading(output, tmp_path), {"x": (3,)}) == FORTY


@pytest.mark.parametrize("names", [("2019", "2020"), ("rain_2020-01", "rain_2020-02")])
def test_a_lone_series_in_time_is_forecast(tmp_path, names):
    for name, numbers in zip(names, np.array_split(FORTY, 2), strict=True):
        save(tmp_path / f"{name}.npy", rows(numbers, 3))
    output = inspect(tmp_path)
    steps = [[*sample["past"][:, 0], *sample["future"][:, 0]] for sample in pasted(output)]
    assert steps == [list(range(start, start + 5)) for start in (*range(16), *range(20, 36))]
    assert "is a choice" in output
    assert numbers_of(other_reading(output, tmp_path), {"x": (3,)}) == FORTY


# Episodes


@pytest.mark.parametrize("episodes", [1, 2, 10])
@pytest.mark.parametrize("in_one_file", [True, False])
@pytest.mark.parametrize("leaves", [["pose"], ["pose", "grip"], ["cam0", "cam1"], NAMES], ids=len)
def test_every_observation_of_an_episode_is_a_field(tmp_path, episodes, in_one_file, leaves):
    keys = ["actions", "states", *(f"{group}/{leaf}" for group in ("obs", "next_obs") for leaf in leaves)]
    content = [{key: rows(steps, 3) for key in keys} for steps in np.array_split(FORTY, episodes)]
    if in_one_file:
        save(tmp_path / "a.hdf5", {f"data/demo_{n}/{k}": v for n, own in enumerate(content) for k, v in own.items()})
    for n, own in enumerate([] if in_one_file else content):
        save(tmp_path / f"{n}.hdf5", own)
    output = inspect(tmp_path)
    assert numbers_of(pasted(output), {key.replace("/", "_"): (3,) for key in keys}) == FORTY
    assert not left_out(output)


def test_groups_of_classes_are_no_fields(tmp_path):
    save(tmp_path / "a.h5", {f"{NAMES[n // 4]}/{n % 4}": filled(n, 3) for n in NUMBERS})
    assert numbers_of(pasted(inspect(tmp_path)), {"x": (3,)}) == NUMBERS


def test_observations_that_are_a_step_longer_are_not_dropped_in_silence(tmp_path):
    for n in range(3):
        save(tmp_path / f"{n}.h5", {"actions": rows(FORTY, 9), "rewards": np.ones(40), "obs": rows(range(41), 2)})
    output = inspect(tmp_path)
    assert re.search(r"Unsure: \{id\}.h5, key obs: left out for having other lengths", output)
    assert left_out(output) == "{id}.h5, key obs."


# Sparse matrices

COMPRESSED = {"data": np.ones(30, "f4"), "indices": np.arange(30) % 7, "indptr": np.arange(11) * 3}
COORDINATES = {"data": np.ones(30), "row": np.arange(30) // 3, "col": np.arange(30) % 7}
SHAPE = {"shape": np.array([10, 7])}


def below(group, parts):
    return {f"{group}/{name}": part for name, part in parts.items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("csr.npz", COMPRESSED | SHAPE | {"format": np.array(b"csr")}),
        ("csc.npz", COMPRESSED | SHAPE | {"format": np.array(b"csc"), "_is_array": np.array(True)}),
        ("coo.npz", COORDINATES | SHAPE | {"format": np.array(b"coo")}),
        ("graph.npz", {f"adj_{name}": part for name, part in COMPRESSED.items()} | {"labels": np.arange(10)}),
        ("cells.h5ad", below("X", COMPRESSED) | {"obs/age": np.arange(10), "obsm/umap": np.ones((10, 2))}),
        ("counts.h5", below("matrix", COMPRESSED | SHAPE | {"barcodes": np.array([b"ACGT" * 50] * 7)})),
        ("a.mat", below("A", {"data": np.ones(30), "ir": np.arange(30), "jc": np.arange(8)})),
    ],
)
def test_a_sparse_matrix_is_no_list_of_samples(tmp_path, name, content):
    save(tmp_path / name, content)
    if name.endswith(".h5ad"):
        with h5py.File(tmp_path / name, "a") as file:
            file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": (10, 7)})
    output = inspect(tmp_path)
    assert re.search("a sparse matrix of float.., with 30 stored values", output)
    assert re.search(f"No sound declaration was found. The data is in {name}.*toarray", output)
    assert "ld.dataset" not in output


def test_a_sparse_matrix_may_have_a_file_for_each_part(tmp_path):
    for name, part in COMPRESSED.items():
        save(tmp_path / f"{name}.npy", part)
    assert "No sound declaration was found. The data is in data.npy: a sparse matrix" in inspect(tmp_path)


def test_dense_data_beside_a_sparse_graph_is_declared(tmp_path):
    dense = {"X": rows(NUMBERS, 60), "obs/age": np.arange(12), "var/length": np.arange(60)}
    save(tmp_path / "a.h5ad", dense | below("obsp/near", COMPRESSED))
    output = inspect(tmp_path)
    assert numbers_of(pasted(output), {"X": (60,), "obs_age": ()}) == NUMBERS
    assert re.search("Unsure: .*key obsp/near: a sparse matrix", output)
    assert set(re.findall(r"key ([\w/]+)", left_out(output))) == {"obsp/near", "var/length"}


def test_a_table_with_a_row_and_a_col_is_not_sparse(tmp_path):
    save(tmp_path / "a.npz", COORDINATES)
    assert len(pasted(inspect(tmp_path))) == 30


# Tokens


def check_windows(output, tokens, length):
    samples = list(pasted(output))
    assert len(samples) == (len(tokens) - 1) // length
    for field, shift in ("x", 0), ("y", 1):
        joined = np.concatenate([sample[field] for sample in samples])
        assert joined.dtype == np.int64
        assert joined.tolist() == tokens[shift : shift + len(joined)].tolist()
    assert f"The length of {length} is a choice" in output


@pytest.mark.parametrize(
    ("dtype", "size", "stated_in"),
    [
        ("uint16", 50257, None),
        ("uint16", 70, "meta.pkl"),
        ("uint16", 4, "meta.json"),
        ("uint8", 70, "meta.pkl"),
        ("uint32", 128256, None),
        ("uint32", 128256, "meta.pkl"),
        ("uint32", 300, None),
        ("int64", 50257, None),
    ],
)
def test_token_files_become_windows_of_a_stated_type(tmp_path, dtype, size, stated_in):
    tokens = np.random.default_rng(0).integers(size, size=40_000).astype(dtype)
    tokens.tofile(tmp_path / "train.bin")
    tokens[:4000].tofile(tmp_path / "val.bin")
    if stated_in == "meta.pkl":
        save(tmp_path / stated_in, {"vocab_size": size, "itos": dict(enumerate("ab\n")), "stoi": {"a": 0, "\n": 2}})
    elif stated_in:
        (tmp_path / stated_in).write_text(json.dumps({"vocab_size": size}))
    output = inspect(tmp_path)
    check_windows(output, tokens, 256)
    assert re.search(f"Unsure: train.bin has no header.*assumed to hold {dtype} tokens", output)
    assert (f"{stated_in} gives a vocab_size of {size:,}" in output) == bool(stated_in)
    assert "val.bin" in left_out(output)


def test_a_large_corpus_gets_windows_of_1024(tmp_path):
    with open(tmp_path / "train.bin", "wb") as file:
        file.truncate(2 * (1024 * 50_000 + 1))
    dataset = pasted(inspect(tmp_path))
    assert (len(dataset), dataset[0]["x"].shape) == (50_000, (1024,))


def test_a_tiny_corpus_gets_shorter_windows(tmp_path):
    (tokens := np.arange(3000, dtype="uint16")).tofile(tmp_path / "poems.bin")
    check_windows(inspect(tmp_path / "poems.bin"), tokens, 64)


def test_a_header_of_llm_c_is_skipped(tmp_path):
    header, tokens = np.zeros(256, "<i4"), np.arange(40_000, dtype="<u2")
    header[:3] = 20240520, 1, len(tokens)
    (tmp_path / "web_train_000001.bin").write_bytes(header.tobytes() + tokens.tobytes())
    check_windows(output := inspect(tmp_path), tokens, 256)
    assert "Unsure" not in output


def test_a_long_vector_of_integers_is_taken_for_tokens(tmp_path):
    save(tmp_path / "train.npy", tokens := np.arange(40_000, dtype="uint16"))
    check_windows(output := inspect(tmp_path), tokens, 256)
    assert len(other_reading(output, tmp_path)) == 40_000


def test_other_binary_files_are_no_tokens(tmp_path):
    save(tmp_path / "weights/x.npy", rows(NUMBERS, 2))
    np.arange(50_000, dtype="uint16").tofile(tmp_path / "weights/model.bin")
    (tmp_path / "points").mkdir()
    np.random.default_rng(0).normal(size=4000).astype("f4").tofile(tmp_path / "points/000.bin")
    weights, points = inspect(tmp_path / "weights"), inspect(tmp_path / "points")
    assert numbers_of(pasted(weights), {"x": (2,)}) == NUMBERS
    assert "Not read: 1 .bin" in weights and "Not read: 1 .bin" in points and "No sound declaration" in points


def test_one_sample_is_in_doubt(tmp_path):
    save(tmp_path / "settings.pkl", {"layers": 3})
    assert re.search("Unsure: .*only one sample", inspect(tmp_path))


# What is left out


def test_everything_that_is_left_out_is_named(tmp_path):
    extras = {f"{name}{end}": np.ones((2,) * (1 + n % 5)) for n, name in enumerate(NAMES) for end in ("", "_y")}
    save(tmp_path / "a.npz", {"x": rows(FORTY, 9)} | extras)
    (tmp_path / "scores.csv").write_text("a,b\n1,2\n")
    names = left_out(inspect(tmp_path))
    assert set(re.findall(r"key (\w+)", names)) == set(extras)
    assert "the table scores.csv" in names


def test_what_a_table_does_not_list_is_named(tmp_path):
    for n, name in enumerate(NAMES):
        save(tmp_path / f"mel/{name}.npy", filled(n, 3))
    save(tmp_path / "codebook.npy", rows(FORTY, 2))
    (tmp_path / "list.csv").write_text("name,y\n" + "".join(f"{name},{n}\n" for n, name in enumerate(NAMES[:9])))
    assert set(left_out(inspect(tmp_path)).split("\n")) == {
        "3 files of mel/{id}.npy, which the table does not list.",
        "codebook.npy.",
    }


# Tables


def save_table(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(content), path)


@pytest.mark.parametrize("stem", ["part-0", "part-{n}"])
@pytest.mark.parametrize("years", [(2020, 2021), (2020, 2020)])
@pytest.mark.parametrize(
    ("key", "values"), [("day", ["05-01", "05-02"]), ("id", ["left", "right"]), ("a {b}", ["'x", 'y"'])]
)
def test_hive_partitions_are_fields(tmp_path, stem, years, key, values):
    places = [(year, value) for year in sorted({*years}) for value in values]
    for n, (year, value) in enumerate(places):
        save_table(tmp_path / f"year={year}/{key}={value}/{stem.format(n=n)}.parquet", {"n": [n, n]})
    found = [tuple(sample.values()) for sample in pasted(inspect(tmp_path))]
    assert sorted(found) == [(n, *place) for n, place in enumerate(places) for _ in range(2)]


def test_a_partition_mixes_no_splits_and_repeats_no_column(tmp_path):
    for n in NUMBERS:
        save_table(tmp_path / f"split=train/n={n}/0.parquet", {"n": [n]})
        save_table(tmp_path / f"split=test/n={n}/0.parquet", {"n": [n]})
    output = inspect(tmp_path)
    assert numbers_of(pasted(output), {"n": ()}) == NUMBERS
    assert "split=test" in left_out(output)


@pytest.mark.parametrize("shards", [[NUMBERS], [NUMBERS[:1], NUMBERS[1:]]], ids=len)
def test_json_lines_may_be_called_json(tmp_path, shards):
    for part, numbers in enumerate(shards):
        (tmp_path / f"part-{part}.json").write_text("\n".join(json.dumps({"x": [n, n], "y": n}) for n in numbers))
    output = inspect(tmp_path if len(shards) > 1 else tmp_path / "part-0.json")
    assert "Broken" not in output
    assert numbers_of(pasted(output), {"x": (2,), "y": ()}) == NUMBERS


def test_a_document_over_several_lines_stays_one(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"y": n} for n in NUMBERS], indent=1) + "\n\n")
    assert "=ld.json(" in code_of(inspect(tmp_path))


def test_a_wide_table_is_not_opened_for_each_column(tmp_path, monkeypatch):
    content = {f"c{n}": [n, n] for n in range(300)} | {f"t{n}": ["a", "b"] for n in range(300)}
    save_table(tmp_path / "a.parquet", content | {"c150": [1, None], "t150": [None, "b"], "c151": [[1], [1, 2]]})
    openings, open_file = [], ParquetSource.open
    monkeypatch.setattr(ParquetSource, "open", lambda source: openings.append(1) or open_file(source))
    output = inspect(tmp_path)
    assert len(openings) < 200
    assert len(re.findall("=ld.parquet", output)) == 600
    assert re.findall(r"(\w+)=.*missing=None", output) == ["c150", "t150"]
    assert re.search(r"ld.Loader\(.*pad=0[,)]", output) and "Only 64 of the 600 fields" in output
