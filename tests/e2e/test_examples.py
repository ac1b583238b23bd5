"""Each example learns from the data that make_data.py writes for it, and sees every sample of it."""

import re
import runpy
import sys

import keras
import pytest
import torch

from support import REPOSITORY

EPOCHS = 4


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, which spares each one the import of its framework."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(REPOSITORY / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("script", "layout", "samples"),
    [
        ("npy_files_torch.py", "npy-files", 200),
        ("h5_keys.py", "h5-keys", 150),
        ("npy_shards.py", "npy-shards", 600),
        ("pickled_batches.py", "pickles", 600),
        ("audio_folders.py", "audio", 60),
        ("speech_buckets.py", "speech", 300),
        ("webdataset_shards.py", "webdataset", 300),
        ("hugging_face_images.py", "hugging-face", 300),
        ("token_windows.py", "tokens", 500),
        ("packed_mixture.py", "corpora", 480),
        ("robot_episodes.py", "episodes", sum(range(40, 50))),
        ("weather_windows.py", "weather", 2 * 96),
    ],
)
def test_pytorch_examples_learn(run, tmp_path, script, layout, samples):
    run("make_data.py", layout, tmp_path)
    torch.manual_seed(0)
    epochs = re.findall(r"loss (\S+) over (\d+) samples", run(script, tmp_path, "--epochs", EPOCHS))
    assert [int(count) for _, count in epochs] == [samples] * EPOCHS
    assert float(epochs[-1][0]) < float(epochs[0][0]) / 2  # fields that were paired wrongly would not get this far


def test_the_image_example_learns_what_holds_for_other_pictures(run, tmp_path):
    run("make_data.py", "images", tmp_path)
    for path in list(tmp_path.glob("*/*/1*.jpg")):
        path.rename(path.with_suffix(".JPEG"))
    torch.manual_seed(0)
    output = run("image_folders.py", tmp_path, "--epochs", EPOCHS)
    losses = [float(loss) for loss in re.findall(r"loss (\S+) over 300 samples", output)]
    assert len(losses) == EPOCHS
    assert losses[-1] < losses[0] / 2
    assert int(re.search(r"validation: (\d+) of 60 correct", output)[1]) >= 54  # chance would give 20


def test_the_keras_example_learns(run, tmp_path):
    run("make_data.py", "npy-files", tmp_path)
    keras.utils.set_random_seed(0)
    output = run("npy_files_keras.py", tmp_path, "--epochs", EPOCHS)
    losses = [float(loss) for loss in re.findall(r"val_loss: (\S+)", output)]
    assert len(losses) == EPOCHS
    assert losses[-1] < losses[0] / 2
    assert "predicted 200 samples" in output


def test_make_data_overwrites_nothing(run, tmp_path):
    (tmp_path / "train.bin").write_text("mine")
    with pytest.raises(SystemExit):
        run("make_data.py", "tokens", tmp_path)
    assert (tmp_path / "train.bin").read_text() == "mine"
