"""Every Python block of the README and the guides runs, and gives what its page says. tests/stores has the buckets'."""

import io
import json
import shutil
import warnings
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

import loaderd as ld
from guides import Guide, everything_in, make_data

RATE = 16_000


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """The guides read below `data` in the working directory."""
    monkeypatch.chdir(tmp_path)
    return folder(Path("data"))


def folder(path):
    path.mkdir(parents=True)
    return path


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def shapes(batch):
    return {name: tuple(np.shape(value)) for name, value in batch.items()}


def test_the_readme(data):
    make_data("npy-files", data)
    with Guide("README.md", {'"/data"': '"data"'}) as guide:
        guide.run("loaderd")
        assert guide.loader.stats().samples == 10 * 200
        assert (guide.x.shape, guide.y.shape) == ((200 % 64, 20, 12), (200 % 64, 20, 6))


def write_pictures(data):
    for layout, name in {"images": "photos", "webdataset": "shards", "hugging-face": "hub"}.items():
        make_data(layout, data / name)
    shutil.copytree(data / "photos/val/level", data / "birds/images")
    (data / "birds/labels.csv").write_text("id,species\n7,wren\n3,crow\n11,wren\n")
    images, masks = folder(data / "scenes/images"), folder(data / "scenes/masks")
    for number in range(4):
        mask = (np.indices((90, 120))[1] > 30 + 10 * number).astype(np.uint8)
        Image.fromarray(mask).save(masks / f"{number}.png")
        Image.fromarray(255 * mask).save(images / f"{number}.jpg")


def test_images(data):
    import torch

    write_pictures(data)
    with Guide("docs/guides/images.md") as guide:
        guide.run("Images")
        assert guide.loader.stats().samples == 300
        assert guide.x.shape == (300 % 64, 3, 224, 224) and guide.x.dtype == torch.float32
        assert -1 <= guide.x.min() < 0 < guide.x.max() <= 1
        assert set(guide.y.tolist()) == {0, 1, 2}

        guide.run("Validation")
        batch = everything_in(guide.validation)
        assert batch["x"].shape == (60, 3, 224, 224)
        assert batch["y"].tolist() == [0] * 20 + [1] * 20 + [2] * 20

        guide.run("My images are stored another way")
        assert everything_in(guide.from_csv)["y"].tolist() == [1, 0, 1]
        for shards in guide.from_tar, guide.from_parquet:
            batch = everything_in(shards.subset([0, 100, 299]))
            assert len(shards) == 300 and batch["x"].shape == (3, 224, 224, 3) and batch["y"].tolist() == [0, 1, 2]

        guide.run("Segmentation masks")
        batch = everything_in(guide.scenes)
        assert shapes(batch) == {"x": (4, 3, 224, 224), "mask": (4, 224, 224)}
        assert ((batch["x"][:, 0] > 127) == batch["mask"]).mean() > 0.98

        guide.run("More augmentation")
        x = next(iter(guide.loader))["x"]
        assert x.shape == (64, 3, 224, 224) and x.dtype == torch.uint8
        assert x.float().mean(dim=(1, 2, 3)).std() > 20  # the files' own brightness varies by about 10


def test_language_models(data, monkeypatch):
    import torch

    make_data("corpora", data / "corpus")
    make_data("tokens", data / "flat")
    lengths = range(20, 420, 4)
    write_lines(folder(data / "chats") / "chats.jsonl", ({"input_ids": [5] * n, "labels": [6] * n} for n in lengths))
    with Guide("docs/guides/language-models.md") as guide:
        guide.run("Language models")
        assert (len(guide.train), len(guide.validation)) == (594, 6)
        batches = list(guide.loader)
        assert shapes(batches[0]) == dict.fromkeys(["tokens", "segment_ids", "positions"], (8, 2048))
        assert sum((batch["segment_ids"] > 0).sum() for batch in batches) == guide.train.lengths("tokens").sum()

        guide.run("My tokens are in one flat file")
        batch = everything_in(guide.windows)
        assert shapes(batch) == {"x": (125, 1024), "y": (125, 1024)}  # of 500 * 256 + 1 tokens
        assert np.array_equal(batch["x"][:, 1:], batch["y"][:, :-1])

        guide.run("Mixing corpora")
        with ld.Loader(guide.corpus, 100, num_workers=0) as loader:
            assert len(loader) == 10_000
            assert (next(iter(loader))["source"] == 0).sum() == pytest.approx(70, abs=2)

        with monkeypatch.context() as launcher:
            launcher.setenv("RANK", "0")
            launcher.setenv("WORLD_SIZE", "2")
            guide.run("Several GPUs, and resuming")
        with ld.Loader(guide.corpus, 8, shuffle=True, rank=0, world_size=2, num_workers=0) as unbroken:
            unbroken.set_epoch(0, skip_batches=100)
            assert torch.equal(next(iter(guide.loader))["tokens"], next(iter(unbroken))["tokens"])

        guide.run("Fine-tuning")
        batches = list(guide.loader)
        assert sorted(n for batch in batches for n in batch["input_ids_length"].tolist()) == list(lengths)
        for batch in batches:
            assert batch["input_ids"].numel() <= 8192
            assert torch.equal(batch["labels"] == -100, batch["input_ids"] == 0)
        packed = everything_in(guide.chats.pack(2048, split=False, pad=guide.fills))
        assert (packed["labels"] != -100).sum() == sum(lengths)


def write_speech(data):
    """Forty clips at 8 kHz by ten speakers. The last one takes 31 seconds."""
    clips, rows = folder(data / "speech/clips"), []
    for number, seconds in enumerate([*np.linspace(0.5, 10, 39), 31]):
        soundfile.write(clips / f"{number}.flac", np.full(int(8000 * seconds), 0.5), 8000)
        rows.append({"audio_filepath": f"clips/{number}.flac", "text": f"clip {number}", "speaker": f"s{number % 10}"})
    write_lines(data / "speech/manifest.jsonl", rows)

    soundfile.write(folder(data / "common-voice/clips") / "a.mp3", np.zeros(48_000), 48_000)
    (data / "common-voice/train.tsv").write_text('client_id\tpath\tsentence\n1\ta.mp3\t"Now," she said.\n')
    row = {"audio": {"bytes": (clips / "0.flac").read_bytes(), "path": "0.flac"}, "text": "hello"}
    pq.write_table(pa.Table.from_pylist([row] * 3), folder(data / "hub/data") / "train-0.parquet")
    for speaker, clip in {"a": "0.flac", "b": "38.flac"}.items():
        shutil.copy(clips / clip, folder(data / "voices" / speaker))


def test_speech(data):
    write_speech(data)
    with Guide("docs/guides/speech.md") as guide:
        guide.run("Speech")
        batches = list(guide.loader)
        assert sorted(text for batch in batches for text in batch["text"]) == sorted(f"clip {n}" for n in range(40))
        for batch in batches:
            clips, frames = batch["wave"].shape
            assert clips * frames <= 120 * RATE and frames == batch["wave_length"].max()

        guide.run("Validation, and clips that are too long")
        assert len(guide.train) + len(guide.validation) == 39
        assert set(guide.train.column("speaker")).isdisjoint(guide.validation.column("speaker"))

        guide.run("My clips are stored another way")
        batch = everything_in(guide.common_voice)
        assert batch["wave"].shape == (1, pytest.approx(RATE, rel=0.1)) and batch["text"] == ['"Now," she said.']
        assert shapes(everything_in(guide.from_parquet)) == {"wave": (3, RATE // 2), "text": (3,)}
        batch = everything_in(guide.voices)
        assert batch["wave"].shape == (2, 2 * RATE) and batch["speaker"].tolist() == [0, 1]
        assert batch["wave_mask"].sum(axis=1).tolist() == [RATE // 2, 2 * RATE]

        guide.run("Augmentation and tokenising")
        batches = list(guide.loader)
        assert sum(len(batch["wave"]) for batch in batches) == len(guide.train)
        for batch in batches:
            assert batch["targets_length"].tolist() == [len(text) for text in batch["text"]]
            assert 0.24 < batch["wave"][0, 1000] < 0.51


def write_episodes(data):
    """Ten episodes of 20 steps. The joints and the action of step s in episode e are all 100 e + s."""
    episodes, compressed = folder(data / "episodes"), folder(data / "compressed")
    frames = np.zeros((20, 24, 32, 3), np.uint8)
    Image.fromarray(frames[0]).save(jpeg := io.BytesIO(), "JPEG")
    padded_jpegs = np.tile(np.frombuffer(jpeg.getvalue() + bytes(50), np.uint8), (20, 1))  # as ALOHA stores them
    with h5py.File(folder(data / "robomimic") / "demos.hdf5", "w") as demos:
        for episode in range(10):
            values = np.repeat(100 * episode + np.arange(20, dtype=np.float32)[:, None], 7, axis=1)
            demos[f"data/demo_{episode}/obs/agentview_image"], demos[f"data/demo_{episode}/actions"] = frames, values
            for place, camera in {episodes: frames, compressed: padded_jpegs}.items():
                with h5py.File(place / f"episode_{episode}.hdf5", "w") as file:
                    file["observations/images/top"], file["observations/qpos"], file["action"] = camera, values, values


def test_robot_episodes(data):
    write_episodes(data)
    with Guide("docs/guides/robot-episodes.md") as guide:
        guide.run("Robot episodes")
        assert (guide.loader.stats().samples, len(guide.validation)) == (180, 20)
        batch = {name: np.asarray(value) for name, value in next(iter(guide.loader)).items()}
        assert shapes(batch) == {
            "camera": (64, 24, 32, 3),
            "joints": (64, 7),
            "actions": (64, 16, 7),
            "actions_mask": (64, 16),
        }
        episode, step = np.divmod(batch["joints"][:, :1], 100)
        assert np.array_equal(batch["actions"][..., 0], 100 * episode + np.minimum(step + np.arange(16), 19))
        assert np.array_equal(batch["actions_mask"], step + np.arange(16) < 20)

        guide.run("A history of observations")
        batch = everything_in(guide.with_history)
        assert batch["joints"].shape == (190, 2, 7)
        assert np.array_equal(batch["actions"][:, 0], batch["joints"][:, 1])

        guide.run("My episodes are stored another way")
        chunks = {"actions": (200, 16, 7), "actions_mask": (200, 16)}
        assert shapes(everything_in(guide.demos)) == {"camera": (200, 24, 32, 3), **chunks}
        assert shapes(everything_in(guide.compressed)) == {"camera": (200, 3, 96, 128), **chunks}

        guide.run("Normalising")
        joints = np.concatenate([batch["joints"] for batch in guide.loader])
        assert (joints.mean(), joints.std()) == pytest.approx((0, 1), abs=1e-3)


def write_volumes(data):
    make_data("weather", data / "weather")
    with h5py.File(folder(data / "netcdf") / "era5_2020.nc", "w") as file:
        file["t2m"] = np.full((10, 32, 64), 100, np.int16)
        file["t2m"].attrs.update(scale_factor=0.5, add_offset=230.0)
        file["u"] = np.indices((10, 3, 32, 64), np.float32)[1]
    for case in range(5):
        voxels = np.random.default_rng(case).integers(1000, size=(70 + case, 80, 90), dtype=np.int16)
        np.save(folder(data / f"scans/{case}") / "image.npy", voxels)
        np.save(data / f"scans/{case}/labels.npy", (voxels % 3).astype(np.uint8))


def test_volumes_and_weather(data):
    write_volumes(data)
    with Guide("docs/guides/volumes-and-weather.md") as guide:
        guide.run("Volumes and weather")
        assert guide.loader.stats().samples == 2 * 96
        assert (guide.past.shape, guide.future.shape) == ((16, 4, 16, 32), (16, 1, 16, 32))
        assert 270 < guide.past.mean() < 290

        guide.run("Validating on a later year")
        assert list(guide.train.column("year")) == ["2020"] * 96
        assert list(guide.validation.column("year")) == ["2021"] * 96

        guide.run("netCDF, several variables and regions")
        batch = everything_in(guide.regional)
        assert shapes(batch) == {"t2m": (7, 4, 16, 32), "wind": (7, 4, 16, 32)}
        assert (batch["t2m"] == 280).all() and (batch["wind"] == 2).all()

        guide.run("3D patches")
        assert len(guide.loader) == 2
        for x, y in guide.loader:
            assert x.shape == y.shape == (2, 64, 64, 64) and (x % 3 == y).all()
        with ld.Loader(ld.mix([guide.train], [1], size=10_000), 12, num_workers=0, framework="numpy") as repeated:
            assert len({patch.tobytes() for patch in next(iter(repeated))["x"]}) == 12


@pytest.mark.torch
def test_slow_training():
    import keras

    steps, pairs = [], [(np.float32([number]), np.float32([1])) for number in range(100)]
    (model := keras.Sequential([keras.layers.Dense(1)])).compile("sgd", "mae")
    given = {"dataset": pairs, "train_step": lambda x, _: steps.append(len(x)), "model": model}
    with Guide(
        "docs/guides/slow-training.md", **given, generate=lambda: ((x[None], y[None]) for x, y in pairs)
    ) as guide:
        guide.run("My training gets slower")
        assert sum(steps) == guide.batches.stats().samples == 300
        guide.run("With Keras")
        assert model.optimizer.iterations == 20
        with warnings.catch_warnings(record=True) as warned:
            guide.run("When it keeps quiet")
            warnings.warn("Your loop waited for data 50% of the last 10 s.", RuntimeWarning, stacklevel=1)
        assert not warned
