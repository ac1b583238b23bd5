"""Formats that have a library of their own: WebDataset shards, Hugging Face's Parquet files, and Zarr.

That library writes the data with its defaults, and is the peer that reads it. None is imported before it is needed.
"""

import io
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property

import numpy as np

import loaderd as ld

from . import pictures
from .workloads import Field, Workload, noise


class Ragged(Workload):
    """Samples of varying lengths, which are saved for the check. `x` describes one of about the mean length."""

    def write(self, root, random):
        np.save(root / "lengths.npy", self.write_samples(root, random))

    def write_samples(self, root, random):
        """Returns their lengths."""
        raise NotImplementedError

    def shards(self):
        return np.split(np.arange(self.count), self.parts)

    @cached_property
    def lengths(self):
        return np.load(self.root / "lengths.npy")

    @property
    def sample_bytes(self):
        return round(self.lengths.mean() * np.dtype(self.x.dtype).itemsize) + self.y.nbytes


class UndecodedJpegs(Ragged):
    """JPEG files of 17 to 115 kB, wanted as lists of bytes. A comment at each end of a file holds its number."""

    batch_size = 64
    x = Field((58_000,), "uint8")
    request_bytes = (x.nbytes,)
    distinct, widths, quality = 256, (260, 605), 93

    def jpegs(self, random):
        """Returns the function that gives a sample's file. Encoding each anew would take minutes."""
        scene, bodies = pictures.Scene(random), []
        for width in random.integers(*self.widths, self.distinct).tolist():
            scene.photograph(file := io.BytesIO(), (width, width * 3 // 4), self.quality, len(bodies))
            bodies.append(file.getvalue()[2:-2])

        def jpeg(number):
            comment = b"\xff\xfe\x00\x06" + _stamp(number)
            return b"".join([b"\xff\xd8", comment, bodies[number % self.distinct], comment, b"\xff\xd9"])

        return jpeg

    def received(self, x, y):
        return x, np.asarray(y)

    def is_right(self, x, y):
        expected = zip(x, y.tolist(), self.lengths[y].tolist(), strict=True)
        return all(len(jpeg) == size and jpeg[6:10] == jpeg[-6:-2] == _stamp(number) for jpeg, number, size in expected)


def _stamp(number):
    return number.to_bytes(4, "little")


class Tar(UndecodedJpegs):
    """WebDataset shards, with a .jpg and a .cls member for each sample."""

    name = "tar"
    group = parts = 32  # a worker of webdataset needs a shard of its own

    def write_samples(self, root, random):
        import webdataset

        jpeg, lengths = self.jpegs(random), []
        with webdataset.ShardWriter(f"{root}/shard-%06d.tar", self.count // self.parts, verbose=0) as shards:
            for number in range(self.count):
                sample = {"__key__": f"{number:08}", "jpg": jpeg(number), "cls": number}
                lengths.append(len(sample["jpg"]))
                shards.write(sample)
        return lengths

    def declare(self):
        x, y = ld.binary("shard-{n}.tar/{key}.jpg"), ld.text("shard-{n}.tar/{key}.cls", dtype="int64")
        return ld.dataset(x=x, y=y, root=self.root)


class Parquet(Ragged):
    """Shards as on the Hugging Face Hub. `datasets` does not read them, but the Arrow copy that it makes first."""

    group = parts = 8
    pattern = "train-{n}.parquet"

    def path(self, root, part):
        return str(root / self.pattern.format(n=f"{part:05}-of-{self.parts:05}"))

    def make(self):
        super().make().converted()
        return self

    def converted(self):
        """The `datasets.Dataset`. Only the first call converts."""
        import datasets

        paths = [self.path(self.root, part) for part in range(self.parts)]
        return datasets.Dataset.from_parquet(paths, cache_dir=str(self.root / "converted"))

    def files_of(self, peer):
        return [path for path in self.files() if path.endswith(".arrow" if peer == "datasets" else ".parquet")]


class ParquetJpegs(Parquet, UndecodedJpegs):
    """An Image column, and one of labels."""

    name = "parquet-jpegs"

    def write_samples(self, root, random):
        import datasets

        jpeg, lengths = self.jpegs(random), []
        features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
        for part, numbers in enumerate(self.shards()):
            images = [{"bytes": jpeg(number), "path": f"{number}.jpg"} for number in numbers.tolist()]
            lengths += [len(image["bytes"]) for image in images]
            datasets.Dataset.from_dict({"image": images, "label": numbers}, features).to_parquet(self.path(root, part))
        return lengths

    def declare(self):
        x, y = (ld.parquet(self.pattern, column).rows() for column in (("image", "bytes"), "label"))
        return ld.dataset(x=x, y=y, root=self.root)


class ParquetTokens(Parquet):
    """Documents of log-normal lengths, wanted padded and with those lengths.

    The first two tokens tell a document's number, and the last repeats the second. No token is 0, which pads.
    """

    name, batch_size = "parquet-tokens", 64
    x = Field((380,), "int32")
    pad = 0
    vocabulary, median_length, sigma, length_limits = 50_000, 300, 0.7, (8, 2048)

    def write_samples(self, root, random):
        import datasets
        import pyarrow as pa

        lengths = random.lognormal(np.log(self.median_length), self.sigma, self.count)
        lengths = lengths.clip(*self.length_limits).astype(np.int32)
        for part, numbers in enumerate(self.shards()):
            bounds = np.append(0, lengths[numbers].cumsum())
            tokens = (self.vocabulary ** random.random(bounds[-1], np.float32)).astype(self.x.dtype)  # by Zipf's law
            high, low = np.divmod(numbers, self.vocabulary)
            tokens[bounds[:-1]], tokens[bounds[:-1] + 1], tokens[bounds[1:] - 1] = high + 1, low + 1, low + 1
            table = pa.table({"input_ids": pa.ListArray.from_arrays(bounds, tokens)})
            datasets.Dataset(table, fingerprint=f"part{part}").to_parquet(self.path(root, part))
        return lengths

    def declare(self):
        return ld.dataset(x=ld.parquet(self.pattern, "input_ids").rows(), root=self.root)

    def pair(self, batch):
        return batch["x"], batch["x_length"]

    def received(self, x, y):
        """`y` becomes each document's number and length."""
        x = np.asarray(x)
        return x, np.stack([(x[:, 0] - 1) * self.vocabulary + x[:, 1] - 1, np.asarray(y)], axis=-1)

    def is_right(self, x, y):
        numbers, lengths = y.T
        if (x.dtype, x.shape[1]) != (self.x.dtype, lengths.max()) or (lengths != self.lengths[numbers]).any():
            return False
        ends_right = x[np.arange(len(x)), lengths - 1] == x[:, 1]
        return (ends_right & ((x[:, -1] == self.pad) == (lengths < x.shape[1]))).all()


class ZarrRows(Workload):
    """A sharded Zarr 3 array with a row of 4 KiB in each chunk, compressed by default with Zstandard, and labels."""

    name, batch_size = "zarr-rows", 256
    x = Field((1024,), "float32")
    group = shard_rows = 1024

    def write(self, root, random):
        import zarr

        store = zarr.create_group(root / "data.zarr")
        store.create_array("y", data=np.arange(self.count))
        pieces = {"chunks": (1, *self.x.shape), "shards": (self.shard_rows, *self.x.shape)}
        store.create_array("x", shape=(self.count, *self.x.shape), dtype=self.x.dtype, **pieces)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(self._write_rows, root, random).result()

    def _write_rows(self, root, random):
        """zarr-python would take minutes. tensorstore needs a process that will not fork afterwards."""
        import tensorstore

        x = tensorstore.open(self.spec(root, "x")).result()
        for first in range(0, self.count, self.shard_rows):
            x[first : first + self.shard_rows] = noise(self.x, random, first, self.shard_rows)

    def spec(self, root, key):
        """What tensorstore opens."""
        return {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{root}/data.zarr/{key}"}}

    def declare(self):
        x, y = (ld.zarr("data.zarr", key).rows() for key in "xy")
        return ld.dataset(x=x, y=y, root=self.root)


LIBRARY_WORKLOADS = {kind.name: kind for kind in (Tar, ParquetTokens, ParquetJpegs, ZarrRows)}
