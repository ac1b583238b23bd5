"""Each layout of data: how it is written, declared to loaderd, read plainly, read expertly, and checked.

A sample's number stands in the first and the last four bytes of its `x`, and in the first four of its `y`.
Sounds and pictures, which are resampled, tell it in ways of their own.
"""

import math
import os
import pickle
import shutil
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import deflate
import h5py
import numpy as np
import soundfile
import soxr

import loaderd as ld

from . import augmentation, pictures

DATA = Path("build/benchmark-data")
GIB = 2**30
NPY_HEADER_BYTES = 128  # of every file written here


class Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self):
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def empty(self, count):
        return np.empty((count, *self.shape), self.dtype)


LABEL = Field((), "int64")


class Workload:
    """Also the plain map-style Dataset, as a competent user writes it: each worker opens its files once."""

    name: str
    batch_size: int
    x: Field
    y = LABEL
    group = 1  # the number of samples is a multiple of this
    pad = None
    request_bytes = ()  # the sizes of an exact shuffle's reads, for the layouts that also run beyond memory

    def __init__(self, folder, count):
        self.root, self.count = folder / f"{self.name}-{count}", count
        self.asks_ahead = False  # whether `fill` announces a batch's reads to the kernel before it makes them

    @classmethod
    def of_size(cls, folder, gib):
        """The size is that of the batches, which compression and padding make larger than the files."""
        groups = int(gib * GIB / (cls.x.nbytes + cls.y.nbytes) / cls.group)
        return cls(folder, max(1, groups) * cls.group)

    def __len__(self):
        return self.count

    @property
    def sample_bytes(self):
        return self.x.nbytes + self.y.nbytes

    def make(self):
        """Writes the data, unless an earlier run has."""
        if not self.root.exists():
            draft = self.root.with_name(f"{self.root.name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            self.write(draft, np.random.default_rng(0))
            os.sync()
            draft.rename(self.root)
        return self

    def files(self):
        return sorted(os.path.join(folder, name) for folder, _, names in os.walk(self.root) for name in names)

    def files_of(self, peer):
        """Those that this peer reads."""
        return self.files()

    def write(self, root, random):
        raise NotImplementedError

    def declare(self):
        raise NotImplementedError

    def pair(self, batch):
        """`x` and `y`, from a batch of the declared dataset."""
        return batch["x"], batch["y"]

    def preload(self):
        """Work that is done once, before any workers start."""

    def fill(self, numbers, x, y):
        """The expert's route: reads these samples straight into a batch's arrays."""
        raise NotImplementedError

    def read_batch(self, numbers):
        batch = self.x.empty(len(numbers)), self.y.empty(len(numbers))
        self.fill(np.asarray(numbers), *batch)
        return batch

    def received(self, x, y):
        """A loader's batch, as `numbers` and `is_right` take it."""
        return np.asarray(x), np.asarray(y)

    def numbers(self, y):
        return _words(y)[:, 0].copy()

    def is_right(self, x, y):
        stamps, numbers = _words(x), self.numbers(y)
        return x.shape[1:] == self.x.shape and (stamps[:, 0] == numbers).all() and (stamps[:, -1] == numbers).all()

    def _read_ranges(self, descriptors, offsets, rows):
        if self.asks_ahead:
            size = rows[0].nbytes
            for descriptor, offset in zip(descriptors, offsets, strict=True):
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        for descriptor, offset, row in zip(descriptors, offsets, rows, strict=True):
            os.preadv(descriptor, (row,), offset)


def _words(rows):
    return rows.reshape(len(rows), -1).view(np.int32)


def _stamped(rows, first):
    words = _words(rows)
    words[:, 0] = words[:, -1] = np.arange(first, first + len(rows))
    return rows


def noise(field, random, first, count=1):
    values = random.random((count, field.nbytes // 4), np.float32)
    return _stamped(values.view(field.dtype).reshape(count, *field.shape), first)


def _open_for_ranges(paths):
    descriptors = [os.open(path, os.O_RDONLY) for path in paths]
    for descriptor in descriptors:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    return np.array(descriptors)


class NpyFiles(Workload):
    """Two small files a sample."""

    name, batch_size = "npy-files", 64
    x, y = Field((256, 80), "float32"), Field((256, 72), "float32")
    request_bytes = (x.nbytes + NPY_HEADER_BYTES, y.nbytes + NPY_HEADER_BYTES)

    def paths(self, name, numbers):
        return [f"{self.root}/{name}/{number}.npy" for number in numbers]

    def write(self, root, random):
        for name, field in ("x", self.x), ("y", self.y):
            (root / name).mkdir()
            for number in range(self.count):
                np.save(root / name / f"{number}.npy", noise(field, random, number)[0])

    def declare(self):
        return ld.dataset(x=ld.npy("x/{id}.npy"), y=ld.npy("y/{id}.npy"), root=self.root)

    def __getitem__(self, number):
        return np.load(f"{self.root}/x/{number}.npy"), np.load(f"{self.root}/y/{number}.npy")

    def fill(self, numbers, x, y):
        for name, rows in ("x", x), ("y", y):
            descriptors = [os.open(path, os.O_RDONLY) for path in self.paths(name, numbers.tolist())]
            self._read_ranges(descriptors, [NPY_HEADER_BYTES] * len(rows), rows)
            for descriptor in descriptors:
                os.close(descriptor)


class H5Keys(Workload):
    """Pairs of HDF5 files with one dataset a sample. The expert has saved where each dataset lies."""

    name, batch_size = "h5-keys", 32
    x, y = Field((256, 256), "float32"), Field((128, 128), "float32")
    request_bytes = (x.nbytes, y.nbytes)
    group = parts = 4

    def write(self, root, random):
        for name, field in ("x", self.x), ("y", self.y):
            offsets = np.empty(self.count, np.int64)
            for part in range(self.parts):
                with h5py.File(root / f"{name}_{part}.h5", "w") as file:
                    for number in range(part, self.count, self.parts):
                        dataset = file.create_dataset(str(number), data=noise(field, random, number)[0])
                        offsets[number] = dataset.id.get_offset()
            np.save(root / f"{name}_offsets.npy", offsets)

    def declare(self):
        return ld.dataset(x=ld.h5("x_{part}.h5", "{key}"), y=ld.h5("y_{part}.h5", "{key}"), root=self.root)

    def _paths(self, name):
        return [self.root / f"{name}_{part}.h5" for part in range(self.parts)]

    @cached_property
    def _files(self):
        return [[h5py.File(path) for path in self._paths(name)] for name in "xy"]

    def __getitem__(self, number):
        return tuple(files[number % self.parts][str(number)][()] for files in self._files)

    @cached_property
    def _places(self):
        return [(_open_for_ranges(self._paths(name)), np.load(self.root / f"{name}_offsets.npy")) for name in "xy"]

    def fill(self, numbers, x, y):
        for (descriptors, offsets), rows in zip(self._places, (x, y), strict=True):
            self._read_ranges(descriptors[numbers % self.parts].tolist(), offsets[numbers].tolist(), rows)


class NpyShards(Workload):
    """A few big files of 48 KiB rows, each with a file of labels."""

    name, batch_size = "npy-shards", 256
    x = Field((3, 64, 64), "float32")
    request_bytes = (x.nbytes,)
    group = parts = 8

    def paths(self, name):
        return [f"{self.root}/{name}_{part}.npy" for part in range(self.parts)]

    def write(self, root, random):
        for part, numbers in enumerate(np.split(np.arange(self.count), self.parts)):
            np.save(root / f"x_{part}.npy", noise(self.x, random, numbers[0], len(numbers)))
            np.save(root / f"y_{part}.npy", numbers)

    def declare(self):
        return ld.dataset(x=ld.npy("x_{part}.npy").rows(), y=ld.npy("y_{part}.npy").rows(), root=self.root)

    def preload(self):
        return self._labels

    @cached_property
    def _labels(self):
        return np.concatenate([np.load(path) for path in self.paths("y")])

    @cached_property
    def _maps(self):
        return [np.load(path, mmap_mode="r") for path in self.paths("x")]

    def __getitem__(self, number):
        part, row = divmod(number, self.count // self.parts)
        return np.array(self._maps[part][row]), self._labels[number]

    @cached_property
    def _descriptors(self):
        return _open_for_ranges(self.paths("x"))

    def fill(self, numbers, x, y):
        parts, rows = np.divmod(numbers, self.count // self.parts)
        self._read_ranges(self._descriptors[parts].tolist(), (NPY_HEADER_BYTES + rows * self.x.nbytes).tolist(), x)
        y[:] = self._labels[numbers]


class NpyTinyRows(NpyShards):
    """The same with 3 KiB rows."""

    name, batch_size = "npy-tiny-rows", 512
    x = Field((32, 32, 3), "uint8")
    request_bytes = (x.nbytes,)


class H5Gzip(Workload):
    """One HDF5 dataset in shuffled, deflated chunks of 16 rows. The expert inflates them without h5py's lock."""

    name, batch_size = "h5-gzip", 64
    x = Field((3, 64, 64), "float32")
    group = chunk_rows = 16

    def write(self, root, random):
        chunk = (self.chunk_rows, *self.x.shape)
        with h5py.File(root / "data.h5", "w") as file:
            file["y"] = np.arange(self.count)
            x = file.create_dataset(
                "x", (self.count, *self.x.shape), self.x.dtype, chunks=chunk, shuffle=True, compression=1
            )
            for first in range(0, self.count, self.chunk_rows):
                pixels = random.integers(64, size=chunk).astype(self.x.dtype)
                x[first : first + self.chunk_rows] = _stamped(pixels, first)

    def declare(self):
        return ld.dataset(x=ld.h5("data.h5", "x").rows(), y=ld.h5("data.h5", "y").rows(), root=self.root)

    @cached_property
    def _arrays(self):
        file = h5py.File(self.root / "data.h5")
        return file["x"], file["y"][()]

    def __getitem__(self, number):
        x, y = self._arrays
        return x[number], y[number]

    def fill(self, numbers, x, y):
        stored, labels = self._arrays
        for number, row in zip(numbers.tolist(), x, strict=True):
            within = number % self.chunk_rows
            _, packed = stored.id.read_direct_chunk((number - within, 0, 0, 0))
            chunk = np.frombuffer(deflate.zlib_decompress(packed, self.chunk_rows * row.nbytes), np.uint8)
            for byte, plane in enumerate(chunk.reshape(row.itemsize, self.chunk_rows, -1)):
                row.reshape(-1).view(np.uint8)[byte :: row.itemsize] = plane[within]
        y[:] = labels[numbers]


class Pickles(Workload):
    """Pickled batches like CIFAR's. The peers hold them all in the trainer's memory, as torchvision does."""

    name, batch_size = "pickles", 512
    x = Field((3072,), "uint8")
    group = file_rows = 2500

    def write(self, root, random):
        for first in range(0, self.count, self.file_rows):
            batch = {"x": noise(self.x, random, first, self.file_rows), "y": [*range(first, first + self.file_rows)]}
            (root / f"from_{first}.pkl").write_bytes(pickle.dumps(batch))

    def declare(self):
        x, y = (ld.pickle("from_{first}.pkl", key).rows() for key in "xy")
        return ld.dataset(x=x, y=y, root=self.root)

    def preload(self):
        return self._arrays

    @cached_property
    def _arrays(self):
        x, y = self.x.empty(self.count), self.y.empty(self.count)
        for first in range(0, self.count, self.file_rows):
            with (self.root / f"from_{first}.pkl").open("rb") as file:
                batch = pickle.load(file)
            x[first : first + self.file_rows], y[first : first + self.file_rows] = batch["x"], batch["y"]
        return x, y

    def __getitem__(self, number):
        x, y = self._arrays
        return x[number], y[number]

    def fill(self, numbers, x, y):
        for stored, rows in zip(self._arrays, (x, y), strict=True):
            stored.take(numbers, axis=0, out=rows, mode="clip")  # the default mode copies twice


class Audio(Workload):
    """WAV and FLAC clips of 2 to 8 s at mixed rates, wanted as mono at 16 kHz. A clip's lead-in tells its number."""

    name, batch_size = "audio", 32
    rate, shortest_s, longest_s = 16_000, 2, 8
    x = Field((longest_s * rate,), "float32")
    pad = {"x": 0}  # noqa: RUF012
    stored_rates = (16_000, 22_050, 44_100, 48_000)
    lead_in_s, levels = 0.1, 1000

    def file_name(self, number):
        return f"{number}.{'wav' if number % 3 else 'flac'}"

    def write(self, root, random):
        for number in range(self.count):
            rate = random.choice(self.stored_rates)
            seconds = np.arange(0, random.uniform(self.shortest_s, self.longest_s), 1 / rate)
            wave = 0.3 * np.sin(random.uniform(500, 5000) * seconds) + random.uniform(-0.02, 0.02, len(seconds))
            wave[seconds < self.lead_in_s] = number % self.levels / self.levels
            channels = 1 if number % 5 else 2
            soundfile.write(root / self.file_name(number), np.tile(wave[:, None], channels), rate, "PCM_16")

    def declare(self):
        table = {"file": [self.file_name(number) for number in range(self.count)], "y": np.arange(self.count)}
        return ld.dataset(table, x=ld.audio("{file}", rate=self.rate, mono=True), y=ld.column("y"), root=self.root)

    def _decode(self, number):
        wave, rate = soundfile.read(self.root / self.file_name(number), dtype="float32")
        if wave.ndim == 2:
            wave = (wave[:, 0] + wave[:, 1]) / 2
        return (wave if rate == self.rate else soxr.resample(wave, rate, self.rate))[: self.x.shape[0]]

    def __getitem__(self, number):
        wave = self._decode(number)
        return np.pad(wave, (0, self.x.shape[0] - len(wave))), number

    def fill(self, numbers, x, y):
        for number, row in zip(numbers.tolist(), x, strict=True):
            wave = self._decode(number)
            row[: len(wave)], row[len(wave) :] = wave, 0
        y[:] = numbers

    def is_right(self, x, y):
        levels = x[:, int(self.lead_in_s * self.rate / 2)]
        return (np.rint(levels * self.levels) == y % self.levels).all()


class Jpegs(Workload):
    """Pictures like ImageNet's in class folders, wanted as random crops. `y` is a picture's number and its label."""

    name, batch_size = "jpegs", 64
    size, quality = (500, 375), 95
    x, y = Field((3, augmentation.SIDE, augmentation.SIDE), "uint8"), Field((2,), "int64")
    group, classes = 256, 8

    @classmethod
    def of_size(cls, folder, gib):
        """The size is that of the decoded pictures."""
        return super().of_size(folder, gib * cls.x.nbytes / (3 * math.prod(cls.size)))

    def label(self, number):
        return number * self.classes // self.count

    def file_name(self, number):
        return f"class{self.label(number)}/{number}.jpg"

    def path(self, number):
        return f"{self.root}/{self.file_name(number)}"

    def targets(self, numbers):
        return np.stack([numbers, self.label(np.asarray(numbers))], axis=-1)

    def write(self, root, random):
        scene = pictures.Scene(random)
        for number in range(self.count):
            path = root / self.file_name(number)
            path.parent.mkdir(exist_ok=True)
            scene.photograph(path, self.size, self.quality, number)

    def declare(self):
        x = ld.image("{label}/{name}.jpg").random_resized_crop(augmentation.SIDE).random_flip().channels_first()
        number, label = ld.column("name", dtype="int64"), ld.column("label", encode=True)
        return ld.dataset(x=x, number=number, label=label, root=self.root)

    def pair(self, batch):
        return batch["x"], np.stack([batch["number"], batch["label"]], axis=-1)

    def __getitem__(self, number):
        return augmentation.plainly(self.path(number)), np.array([number, self.label(number)])

    def fill(self, numbers, x, y):
        for number, row in zip(numbers.tolist(), x, strict=True):
            augmentation.expertly(self.path(number), row)
        y[:] = self.targets(numbers)

    def is_right(self, x, y):
        numbers, labels = y.T
        is_alike = (x.shape[1:], x.dtype) == self.x
        return is_alike and (labels == self.label(numbers)).all() and pictures.have_tints_of(numbers, x)


class Photos(Jpegs):
    """The same from a camera: so large that a decoder can work at a smaller scale."""

    name, batch_size = "photos", 16
    size, quality = (2000, 1500), 90


WORKLOADS = {
    kind.name: kind for kind in (NpyFiles, H5Keys, NpyShards, NpyTinyRows, H5Gzip, Pickles, Audio, Jpegs, Photos)
}
