"""Files that `datasets` writes, read where they lie."""

import io
import os

import numpy as np
import pytest
import soundfile
from PIL import Image

import loaderd as ld
from every_route import check, refused
from formats.columns import located
from loaderd.protocol.declaration import ENCODED_OPTION

os.environ["HF_HUB_OFFLINE"] = "1"

import datasets

COUNT = 12
PICTURES = np.random.default_rng(0).integers(256, size=(COUNT, 6, 8, 3), dtype="uint8")
WAVES = [np.linspace(-1, 1, 100 + n, dtype="float32") for n in range(COUNT)]
TOKENS = [np.arange(n, 2 * n + 1, dtype="int32") for n in range(COUNT)]


@pytest.fixture(params=["parquet", "arrow"])
def saved(request, tmp_path):
    """Returns a function that saves a Dataset in two shards, and returns a function that declares a column's rows."""

    def save(dataset):
        if request.param == "arrow":
            dataset.save_to_disk(tmp_path, num_shards=2)
            return lambda column: ld.arrow(f"{tmp_path}/data-{{n}}.arrow", column).rows()
        for number in range(2):
            dataset.shard(2, number, contiguous=True).to_parquet(tmp_path / f"data-{number}.parquet", batch_size=4)
        return lambda column: ld.parquet(f"{tmp_path}/data-{{n}}.parquet", column).rows()

    return save


def wav(wave):
    soundfile.write(file := io.BytesIO(), wave, 8000, "FLOAT", format="WAV")
    return file.getvalue()


def test_images_are_read_by_range(saved, tmp_path, address):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=COUNT)})
    columns = {"image": list(map(Image.fromarray, PICTURES)), "label": range(COUNT)}
    rows = saved(datasets.Dataset.from_dict(columns, features))
    check(ld.dataset(x=ld.image(rows("image")), y=rows("label")), address, x=list(PICTURES), y=list(np.arange(COUNT)))
    assert [located(path, "image", **{ENCODED_OPTION: True}).records.stream for path in tmp_path.glob("data-*")] == [
        None
    ] * 2


def test_audio_is_decoded_without_its_library(saved, address):
    sounds = datasets.Dataset.from_dict({"audio": [{"bytes": wav(wave), "path": None} for wave in WAVES]})
    rows = saved(sounds.cast_column("audio", datasets.Audio(decode=False)))
    check(ld.dataset(x=ld.audio(rows("audio"), mono=True)), address, x=WAVES)


def test_tokens_text_and_arrays(saved, address):
    grids, texts = list(PICTURES[..., 0].astype("float32")), ["é" * n for n in range(COUNT)]
    features = {
        "input_ids": datasets.List(datasets.Value("int32")),
        "text": datasets.Value("string"),
        "grid": datasets.Array2D((6, 8), "float32"),
    }
    columns = {"input_ids": TOKENS, "text": texts, "grid": grids}
    rows = saved(datasets.Dataset.from_dict(columns, datasets.Features(features)))
    check(ld.dataset(**{name: rows(name) for name in columns}), address, **columns)


def test_images_that_were_not_embedded_are_refused(tmp_path):
    Image.fromarray(PICTURES[0]).save(tmp_path / "0.png")
    named = datasets.Dataset.from_dict({"image": [str(tmp_path / "0.png")]}).cast_column("image", datasets.Image())
    named.map(lambda row: {"n": 1}, cache_file_name=str(tmp_path / "cache.arrow"))
    refused(ld.dataset(x=ld.image(ld.arrow(tmp_path / "cache.arrow", "image").rows())), None, "not embedded")
