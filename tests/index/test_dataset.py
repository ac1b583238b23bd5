"""A dataset's own interface, and the declarations that users start from."""

import pickle
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import frameworks
import loaderd as ld
from every_route import arrays, check, fresh, save
from formats.located import seeded
from support import numbered

X, Y = np.arange(6 * 40, dtype="f8").reshape(6, 40), np.arange(6)


def ys(dataset):
    return [int(sample["y"]) for sample in dataset]


def test_small_files_shards_and_a_table(tmp_path, address, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, {f"x/x_{n}.npy": X[n] for n in Y} | {f"y/y_{n}.npy": n for n in Y} | {"mel/7.npy": X[0]})
    save(tmp_path, {"inputs_0.npy": X[:4], "inputs_1.npy": X[4:], "labels_0.npy": Y[:4], "labels_1.npy": Y[4:]})
    files = ld.dataset(x=ld.npy("x/x_{id}.npy", dtype="float32"), y=ld.npy("y/y_{id}.npy"))
    check(files, address, x=X.astype("f4"), y=Y)
    check(ld.dataset(x=ld.npy("inputs_{n}.npy").rows(), y=ld.npy("labels_{n}.npy").rows()), address, x=X, y=Y)
    frame = pd.DataFrame({"id": [7], "label": [3]})
    check(ld.dataset(frame, mel=ld.npy("mel/{id}.npy"), y=ld.column("label")), address, mel=X[:1], y=np.int64([3]))


def test_hdf5_keys_and_pickled_batches(tmp_path, address, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n, part in enumerate([Y[:4], Y[4:]]):
        for name, sign in ("noisy", 1), ("clean", -1):
            with h5py.File(f"train_{name}_{n}.h5", "w") as file:
                file.update({str(at): sign * X[at] for at in part})
        (tmp_path / f"batch_{n}.pkl").write_bytes(pickle.dumps({b"data": X[part], b"labels": part.tolist()}))
    keys = ld.dataset(noisy=ld.h5("train_noisy_{n}.h5", "{key}"), clean=ld.h5("train_clean_{n}.h5", "{key}"))
    check(keys, address, noisy=X, clean=-X)
    batches = ld.dataset(x=ld.pickle("batch_{n}.pkl", "data").rows(), y=ld.pickle("batch_{n}.pkl", "labels").rows())
    check(batches, address, x=X, y=Y)


def test_audio_and_tokens(tmp_path, address, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for speaker, frames in ("bo", 50), ("al", 70):
        (tmp_path / speaker).mkdir()
        soundfile.write(f"{speaker}/1.wav", np.tile([0.25, 0.75], (frames, 1)), 16000)
    wave = ld.audio("{speaker}/{clip}.wav", rate=16000, mono=True)
    waves = [np.full(frames, 0.5, "f4") for frames in (70, 50)]
    check(ld.dataset(wave=wave, y=ld.column("speaker", encode=True)), address, wave=waves, y=Y[:2])

    np.arange(3072, dtype="u2").tofile("train.bin")
    tokens, x = ld.raw("train.bin", "uint16", dtype="int64"), np.arange(2048).reshape(2, 1024)
    windows = ld.dataset(x=tokens.windows(1024, stride=1024), y=tokens.windows(1024, stride=1024, shift=1))
    check(windows, address, x=x, y=x + 1)


@seeded(6)
@given(
    array=arrays(st.sampled_from(["u1", "i2", "f4", "?"]).map(np.dtype), st.sampled_from([(2, 3), (3, 5, 7)])),
    protocol=st.integers(0, 5),
    axis=st.integers(0, 1),
)
def test_one_array_in_every_other_format(tmp_path, address, array, protocol, axis):
    folder, fortran = fresh(tmp_path), np.asfortranarray(array)
    np.savez(folder / "stored", c=array, f=fortran)
    np.savez_compressed(folder / "deflated", c=array, f=fortran)
    (folder / "pickle").write_bytes(pickle.dumps({"c": array, "f": fortran}, protocol))
    safetensors.numpy.save_file({"c": array}, folder / "safetensors")
    (folder / "raw").write_bytes(b"head" + array.tobytes())
    sources = [ld.safetensors("safetensors", "c"), ld.raw("raw", array.dtype, array.shape[1:], header_bytes=4)]
    for key in "cf":
        sources += [ld.npz("stored.npz", key), ld.npz("deflated.npz", key), ld.pickle("pickle", key)]
    if not frameworks.are_left_out():
        import torch

        torch.save({"c": torch.from_numpy(array), "f": torch.from_numpy(fortran)}, folder / "pt")
        sources += [ld.pt("pt", key) for key in "cf"]
    fields = {f"whole{at}": source for at, source in enumerate(sources)}
    fields |= {f"rows{at}": source.rows(axis) for at, source in enumerate(sources)}
    rows = list(np.moveaxis(array, axis, 0))
    expected = {name: rows if name.startswith("rows") else [array] * len(rows) for name in fields}
    check(ld.dataset(root=folder, **fields), address, **expected)


def test_images_and_mixed_rates(tmp_path, address):
    pixels = np.arange(2 * 4 * 5 * 3, dtype="u1").reshape(2, 4, 5, 3)
    for n, rate in enumerate([8000, 16000]):
        Image.fromarray(pixels[n]).save(tmp_path / f"{n}.png")
        soundfile.write(tmp_path / f"{n}.wav", np.zeros(rate // 100), rate)
    image = ld.image("{n}.png")
    check(ld.dataset(x=image, crop=image[1:, ::-1, 0], root=tmp_path), address, x=pixels, crop=pixels[:, 1:, ::-1, 0])
    check(ld.dataset(x=ld.audio("{n}.wav", 8000), root=tmp_path), address, x=np.zeros((2, 1, 80), "f4"))
    with pytest.raises(ld.DataError, match="1.wav.*16000 Hz.*0.wav.*8000 Hz.*rate="):
        len(ld.dataset(x=ld.audio("{n}.wav"), root=tmp_path))


def test_indexing(tmp_path):
    import torch

    dataset = numbered(tmp_path, 5)
    assert [dataset[at]["y"] for at in (-1, np.int8(2), torch.tensor(3))] == [4, 2, 3]
    dataset[0]["x"][:] = 9  # a sample is the caller's own
    assert not dataset[0]["x"].any()
    for index, error in (5, IndexError), (-6, IndexError), (slice(2), TypeError), (1.0, TypeError):
        with pytest.raises(error):
            dataset[index]


@seeded(25)
@given(data=st.data())
def test_selections_compose_like_lists(tmp_path, data):
    dataset, expected = numbered(tmp_path, 7), list(range(7))
    for step in data.draw(st.lists(st.sampled_from(["subset", "mask", "add", "split"]), max_size=4)):
        if step == "subset" and expected:
            places = data.draw(st.lists(st.integers(-len(expected), len(expected) - 1), max_size=9))
            dataset, expected = dataset.subset(places), [expected[at] for at in places]
        elif step == "mask":
            dataset, expected = (
                dataset.subset(np.arange(len(expected)) % 3 > 0),
                np.delete(expected, np.s_[::3]).tolist(),
            )
        elif step == "add":
            dataset, expected = numbered(tmp_path, 7).subset(range(2, 6)) + dataset, [2, 3, 4, 5, *expected]
        elif step == "split":
            first, dataset = dataset.split(0.3, seed=data.draw(st.integers(0, 9)))
            assert len(first) == round(0.3 * len(expected)) and sorted(ys(first) + ys(dataset)) == sorted(expected)
            expected = ys(dataset)
    assert ys(dataset) == expected
    assert dataset.column("n").tolist() == [str(y // 4) for y in expected]


def test_selections_reach_the_workers(tmp_path, address):
    dataset = numbered(tmp_path / "a", 9).subset([8, 0, 0]) + numbered(tmp_path / "b", 20).split(0.25, seed=1)[0]
    expected = np.array(ys(dataset))
    check(pickle.loads(pickle.dumps(dataset)), address, x=expected.repeat(4).reshape(-1, 4).astype("f4"), y=expected)
    with pytest.raises(IndexError, match="index 9"):
        list(ld.Loader(numbered(tmp_path / "a", 9).subset([9]), address=address))


def test_len_needs_no_files_once_a_loader_has_opened_the_dataset(tmp_path, address):
    dataset = numbered(tmp_path / "data", 9)
    with ld.Loader(dataset, address=address) as loader:
        assert len(loader) == 9
    (tmp_path / "data").rename(tmp_path / "hidden")
    assert len(dataset) == 9


def test_split(tmp_path):
    save(
        tmp_path, {f"{who}_{n}.npy": 100 * who + 10 * n + np.arange(1 + who % 3) for who in range(10) for n in range(2)}
    )
    source = ld.npy("{who}_{n}.npy")
    dataset = ld.dataset(y=source.rows(), root=tmp_path)
    assert ys(dataset.split(0.5)[0]) == ys(dataset.split(0.5)[0]) != ys(dataset.split(0.5, seed=1)[0])
    first, rest = dataset.split(0.3, by="who")
    assert sorted(ys(first) + ys(rest)) == ys(dataset) and abs(len(first) - 0.3 * len(dataset)) <= 3
    assert set(first.column("who")).isdisjoint(rest.column("who"))

    overlapping = ld.dataset(y=source.windows(2, stride=1), root=tmp_path)
    with pytest.raises(ValueError, match="overlap"):
        overlapping.split(0.5)
    assert sum(map(len, overlapping.split(0.5, by=("who", "n")))) == len(overlapping)
    with pytest.raises(ValueError, match="no column 'speaker'"):
        len(dataset.split(0.5, by="speaker")[0])
    with pytest.raises(ValueError, match="the same who"):
        len(dataset.subset([0, 1]).split(0.5, by="who")[0])


def test_columns_of_any_kind():
    table = {"ragged": [[1], [2, 3]], "tags": [["a"], ["b"]], "mixed": [1, "a"], "pairs": np.eye(2)}
    dataset = ld.dataset(table, x=ld.column("pairs"))
    for name, cells in table.items():
        assert [np.asarray(cell).tolist() for cell in dataset.column(name)] == [np.asarray(c).tolist() for c in cells]


def test_repr_says_why_there_is_nothing_to_show(tmp_path):
    assert "absent_{n}.npy" in repr(ld.dataset(x=ld.npy("absent_{n}.npy"), root=tmp_path))


def test_repr(tmp_path):
    save(tmp_path, {"x_0.npy": X, "y_0.npy": Y})
    fields = {"x": ld.npy("x_{n}.npy", dtype="f4").rows(), "y": ld.npy("y_{n}.npy").rows(), "n": ld.column("n")}
    lines = repr(ld.dataset(root=tmp_path, **fields)).replace(f"{tmp_path}/", "").splitlines()
    assert lines[0].startswith("loaderd.Dataset of 6 samples, about ")
    assert lines[1:5] == [
        "  x: float32 (40,) from 1 file(s), x_{n}.npy",
        "  y: int64 () from 1 file(s), y_{n}.npy",
        "  n: text",
        "  sample 0 (x_0.npy [0], y_0.npy [0])",
    ]


def test_fingerprints_are_a_stored_format(tmp_path):
    """Saved states hold these. If one of them changes, users can no longer resume."""

    def fingerprints(folder):
        save(folder, {"a/2.npy": X, "b/10.npy": X[:5]})
        np.savez(folder / "z", p=Y, q=Y)
        source = ld.npy("{label}/{id}.npy")
        rows = ld.dataset(x=source.rows(), y=ld.column("label"), root=folder)
        fields = [source, source[:2].rows(), source[2:4].rows(), source[..., [0, 3], None], ld.npz("z.npz", "{key}")]
        fields += [source.windows(2, stride=2, shift=shift, edge="zero") for shift in (0, 1)]
        datasets = [rows, rows + rows, rows.subset([3, 1]), rows.split(0.5, 7)[0], rows.split(0.5, 1, "label")[1]]
        datasets += [ld.dataset(x=field, root=folder) for field in fields]
        datasets.append(ld.dataset({"c": ["a", "b"]}, c=ld.column("c")))
        return [dataset._local().index.summary.fingerprint[:8] for dataset in datasets]

    pinned = "b1729292 8bb3cbd6 d01374ce d277c90c 719bd45c 4d36327c 941dbb57 "
    pinned += "893fc5d5 6fba9eb3 1b84af23 14951236 065ee3e2 597bd3df"
    assert " ".join(fingerprints(tmp_path / "here")) == " ".join(fingerprints(tmp_path / "moved/there")) == pinned
    assert len(set(pinned.split())) == len(pinned.split())


def test_declaring_is_light_and_missing_extras_are_named(tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    script = """
import sys
sys.modules.update(dict.fromkeys(["soundfile", "PIL", "ml_dtypes"]))
import loaderd as ld
fields = ld.audio("file"), ld.image("file"), ld.raw("file", "bfloat16"), ld.h5("absent", "x")
datasets = [ld.dataset(x=field) for field in fields]
assert not {"torch", "h5py", "uvloop"} & sys.modules.keys()
for dataset in datasets[:3]:
    try:
        dataset[0]
    except ld.LoaderError as error:
        print(str(error).split()[-1])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["loaderd[audio].", "loaderd[image].", "loaderd[tensors]."], done.stderr


@pytest.mark.parametrize(
    "declare",
    [
        lambda: ld.dataset(),
        lambda: ld.dataset(ld.npy("x")),
        lambda: ld.dataset(x="x.npy"),
        lambda: ld.dataset(x=ld.npy("x"), path=ld.path("y")),
        lambda: ld.dataset(x=ld.npy("x"), pair="order"),
        lambda: ld.dataset(x=ld.npy("x").random_window(2), x_mask=ld.npy("y")),
        lambda: ld.dataset(x=ld.npy("x")) + ld.dataset(y=ld.npy("x")),
        lambda: ld.dataset(x=ld.npy("x")).split(80),
        lambda: ld.dataset(x=ld.npy("x")).subset([0.5]),
        lambda: ld.npy(["a.npy", "b.npy"]),
        lambda: ld.npy("x", dtype=object),
        lambda: ld.npy("x").windows(0, stride=1),
        lambda: ld.npy("x").windows(1, stride=1, edge="wrap"),
        lambda: ld.npy("x")[0.5],
        lambda: ld.npy("x")[::0],
        lambda: ld.column("c").rows(),
        lambda: ld.column("c", classes=["a", "a"]),
        lambda: ld.image("x", mode="F"),
    ],
)
def test_wrong_arguments_are_refused_at_once(declare):
    with pytest.raises((TypeError, ValueError)):
        declare()


def test_selections_may_be_nested_to_any_depth(tmp_path, address):
    save(tmp_path, {"x.npy": np.arange(2000)})
    whole = pool = ld.dataset(x=ld.npy("x.npy").rows(), root=tmp_path)
    expected = list(range(2000))
    for round in range(1200):
        pool, expected = pool.subset(range(1, len(expected))), expected[1:]
        if round % 100 == 0:
            pool, expected = pool + whole.subset([-round]), [*expected, -round % 2000]
    check(pickle.loads(pickle.dumps(pool)), address, x=expected)
    for seed in range(100):
        pool, _ = pool.split(0.99, seed)
    assert 200 < len(pool) < 400 and {int(sample["x"]) for sample in pool} < set(expected)
