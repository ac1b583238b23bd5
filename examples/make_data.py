"""Write a little data, with something to learn in it, in the layout that an example expects."""

import argparse
import io
import pickle
import tarfile
from pathlib import Path

import h5py
import numpy as np

random = np.random.default_rng(0)


def noise(*shape):
    return random.standard_normal(shape, np.float32)


def npy_files(folder):
    """200 sequences, whose targets are a linear function of their inputs."""
    weights = noise(12, 6) / 3
    (folder / "x").mkdir()
    (folder / "y").mkdir()
    for number in range(200):
        x = noise(20, 12)
        np.save(folder / f"x/x_{number}.npy", x)
        np.save(folder / f"y/y_{number}.npy", x @ weights)


def h5_keys(folder):
    """150 pictures in three pairs of files, each with four noisy copies."""
    for part in (1, 2, 3):
        with (
            h5py.File(folder / f"train_noisy_{part}.h5", "w") as noisy,
            h5py.File(folder / f"train_clean_{part}.h5", "w") as clean,
        ):
            for key in map(str, range(50)):
                clean[key] = picture = noise(1, 16, 16)
                noisy[key] = picture + 0.3 * noise(4, 16, 16)


def labelled_images(files, rows):
    """For each file, labels and images that are their class's prototype plus noise."""
    prototypes = noise(10, 3, 32, 32)
    for _ in range(files):
        labels = random.integers(10, size=rows)
        yield labels, prototypes[labels] + noise(rows, 3, 32, 32)


def npy_shards(folder):
    """600 images in four shards."""
    for shard, (labels, images) in enumerate(labelled_images(4, 150)):
        np.save(folder / f"inputs_{shard}.npy", images)
        np.save(folder / f"labels_{shard}.npy", labels)


def pickles(folder):
    """600 images in three batches."""
    for batch, (labels, images) in enumerate(labelled_images(3, 200)):
        pixels = (128 + 32 * images).clip(0, 255).astype(np.uint8).reshape(len(images), -1)
        (folder / f"batch_{batch}.pkl").write_bytes(pickle.dumps({"data": pixels, "labels": labels.tolist()}))


PITCHES = {"alto": 330, "bass": 110, "soprano": 660}


def audio(folder):
    """60 clips by three speakers, each of whom hums at a pitch of their own."""
    import soundfile  # only the layouts with sound need the audio extra

    for speaker, pitch in PITCHES.items():
        (folder / speaker).mkdir()
        for clip in range(20):
            rate, channels = random.choice([16000, 22050, 44100]), random.choice([1, 2])
            time = np.arange(int(rate * random.uniform(0.2, 0.6)))[:, None] / rate
            wave = 0.4 * np.sin(2 * np.pi * pitch * time) + 0.02 * noise(len(time), channels)
            soundfile.write(folder / speaker / f"{clip}.{random.choice(['wav', 'flac'])}", wave, rate)


def speech(folder):
    """300 clips by the same speakers. Most last under a second, and a few several: their lengths are log-normal."""
    import soundfile

    for speaker, pitch in PITCHES.items():
        (folder / speaker).mkdir()
        for clip, seconds in enumerate(random.lognormal(np.log(0.5), 0.7, size=100).clip(0.1, 4)):
            time = np.arange(int(16000 * seconds)) / 16000
            wave = 0.4 * np.sin(2 * np.pi * pitch * time) + 0.02 * noise(len(time))
            soundfile.write(folder / speaker / f"{clip}.flac", wave, 16000)


STRIPES = {"checked": (1, 1), "level": (1, 0), "upright": (0, 1)}


def striped_jpeg(label):
    """A picture of some size, whose stripes say its class. Colours do not, and a flip changes no class."""
    from PIL import Image  # only the layouts with pictures need the image extra

    down, across = STRIPES[label]
    rows, columns = np.indices(random.integers(48, 96, size=2)) * random.uniform(0.5, 0.8)
    stripes = (down * np.sin(rows) + across * np.sin(columns))[..., None]
    pixels = random.uniform(100, 156, size=3) + 40 * stripes + 8 * noise(*rows.shape, 3)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
    return jpeg.getvalue()


def images(folder):
    """360 JPEGs in a folder for each class."""
    for label in STRIPES:
        for split, count in {"train": 100, "val": 20}.items():
            (folder / split / label).mkdir(parents=True)
            for number in range(count):
                (folder / split / label / f"{number}.jpg").write_bytes(striped_jpeg(label))


def webdataset(folder):
    """300 JPEGs and their labels in three tar shards. Each holds one class, so only a full shuffle mixes them."""
    for shard, label in enumerate(STRIPES):
        with tarfile.open(folder / f"shard-{shard:06}.tar", "w") as archive:
            for number in range(100):
                for extension, content in {"jpg": striped_jpeg(label), "cls": str(shard).encode()}.items():
                    member = tarfile.TarInfo(f"{shard}{number:04}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def hugging_face(folder):
    """300 JPEGs and their labels in three Parquet shards of one class each, stored as `datasets` stores images."""
    import pyarrow as pa  # only the layouts with Parquet files need that extra
    import pyarrow.parquet as pq

    (folder / "data").mkdir()
    for shard, label in enumerate(STRIPES):
        rows = [{"image": {"bytes": striped_jpeg(label), "path": f"{n}.jpg"}, "label": shard} for n in range(100)]
        path = folder / f"data/train-{shard:05}-of-00003.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=40, compression="none", use_dictionary=False)


def tokens(folder):
    """500 windows of tokens, each token a small step up from the one before."""
    steps = random.integers(1, 4, size=500 * 256 + 1)
    (steps.cumsum() % 256).astype(np.uint16).tofile(folder / "train.bin")


def corpora(folder):
    """600 documents in two Parquet files, and 100 in an .npy file each. Each corpus has half of the vocabulary."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def documents(count, first_token):
        for length in random.lognormal(np.log(30), 0.8, size=count).astype(int) + 2:
            steps = random.integers(1, 4, size=length)
            yield (first_token + (random.integers(128) + steps.cumsum()) % 128).astype(np.uint16)

    (folder / "web").mkdir()
    (folder / "code").mkdir()
    for part in range(2):
        pq.write_table(pa.table({"input_ids": list(documents(300, 0))}), folder / f"web/part-{part}.parquet")
    for number, document in enumerate(documents(100, 128)):
        np.save(folder / f"code/{number}.npy", document)


def episodes(folder):
    """Ten episodes of 40 to 49 steps, in which six joints return to rest."""
    for episode in range(10):
        positions = 3 * noise(6) * 0.95 ** np.arange(41 + episode, dtype=np.float32)[:, None]
        with h5py.File(folder / f"episode_{episode}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = positions[:-1], positions[1:]


def weather(folder):
    """Two years of 100 temperature maps each, which a steady wind moves eastwards. They are packed into integers."""
    import zarr  # only this layout needs the zarr extra

    for year in (2020, 2021):
        maps = [noise(16, 32)]
        while len(maps) < 100:
            maps.append(0.95 * np.roll(maps[-1], 1, axis=1) + 0.3 * noise(16, 32))
        packed = (np.array(maps) * 1000).astype(np.int16)
        attributes = {"scale_factor": 0.01, "add_offset": 280.0}
        store = zarr.create_group(folder / f"{year}.zarr")
        store.create_array("temperature", data=packed, chunks=(10, 16, 16), attributes=attributes)


LAYOUTS = {
    write.__name__.replace("_", "-"): write
    for write in (
        npy_files,
        h5_keys,
        npy_shards,
        pickles,
        audio,
        speech,
        images,
        webdataset,
        hugging_face,
        tokens,
        corpora,
        episodes,
        weather,
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("layout", choices=LAYOUTS)
parser.add_argument("folder", type=Path, help="a new or empty folder")
args = parser.parse_args()
args.folder.mkdir(parents=True, exist_ok=True)
if any(args.folder.iterdir()):
    parser.error(f"{args.folder} is not empty")
LAYOUTS[args.layout](args.folder)
