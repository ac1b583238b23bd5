"""On each example's data, the code that `loaderd inspect` prints runs unchanged and has the example's samples."""

import runpy
import sys

import pytest

import loaderd as ld
from cli.inspecting import code_of, inspect, left_out
from support import REPOSITORY

LAYOUTS = {
    "npy_files_torch.py": "npy-files",
    "npy_files_keras.py": "npy-files",
    "h5_keys.py": "h5-keys",
    "npy_shards.py": "npy-shards",
    "pickled_batches.py": "pickles",
    "audio_folders.py": "audio",
    "speech_buckets.py": "speech",
    "image_folders.py": "images",
    "webdataset_shards.py": "webdataset",
    "hugging_face_images.py": "hugging-face",
    "token_windows.py": "tokens",
    "robot_episodes.py": "episodes",
    "weather_windows.py": "weather",
}
MIXTURE = "packed_mixture.py"


class TrainingBegins(Exception):
    pass


@pytest.fixture
def declared(tmp_path):
    """Writes an example's data, and returns the datasets that its script declares before it trains."""

    def stop(*arguments, **keywords):
        raise TrainingBegins

    def declared(script, layout):
        datasets, declare = [], ld.dataset
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["make_data.py", layout, str(tmp_path)])
            runpy.run_path(str(REPOSITORY / "examples/make_data.py"))
            patch.setattr(ld, "dataset", lambda **fields: datasets.append(declare(**fields)) or datasets[-1])
            patch.setattr(ld, "Loader", stop)
            patch.setattr(ld, "keras", stop)
            patch.setattr(sys, "argv", [script, str(tmp_path)])
            with pytest.raises(TrainingBegins):
                runpy.run_path(str(REPOSITORY / "examples" / script))
        return datasets

    return declared


def samples_in_an_epoch(output):
    assert "The Loader was checked" in output
    exec(code_of(output), scope := {})
    with scope["loader"] as loader:
        count = sum(len(next(iter(batch.values()))) for batch in loader)
    assert f"has {count:,} samples:" in output
    return count


def test_every_example_is_covered():
    assert {path.name for path in (REPOSITORY / "examples").glob("*.py")} == {*LAYOUTS, MIXTURE, "make_data.py"}


@pytest.mark.parametrize(("script", "layout"), LAYOUTS.items())
def test_the_printed_code_gives_the_examples_samples(declared, tmp_path, script, layout):
    training, *_ = declared(script, layout)
    assert samples_in_an_epoch(inspect(tmp_path)) == len(training)


def test_each_corpus_of_the_mixture_is_found(declared, tmp_path):
    """The mixture's own length is an argument of its script, which no file tells."""
    web, code = declared(MIXTURE, "corpora")
    output = inspect(tmp_path)
    assert samples_in_an_epoch(output) == len(web)
    assert left_out(output) == "code/{id}.npy."
    assert samples_in_an_epoch(inspect(tmp_path / "code")) == len(code)
