"""The loaders. Each gives endless shuffled batches `(x, y)`, and imports its library only when it runs.

The tuned DataLoader, Grain and SPDL have no readers of their own, so all three get the workload's expert route.
tf.data and DALI run where they have native readers, which spare them Python for each sample. On pictures SPDL also
runs with its own decoder, which needs FFmpeg's libraries.
All of these also get a tuned allocator. The stock DataLoader and loaderd run as they come.
"""

import itertools
import math
import secrets
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import loaderd as ld

from . import augmentation
from .library_workloads import LIBRARY_WORKLOADS
from .machine import CPUS, keep_freed_memory
from .workloads import NPY_HEADER_BYTES, WORKLOADS

BLOCK_BYTES = 256 * 2**10
SHUFFLE_BUFFER_BYTES = 128 * 2**20
PICTURES = ("jpegs", "photos")


def stock(workload, workers):
    workload.preload()
    yield from data_loader(workload, workload.batch_size, workers)


def tuned(workload, workers):
    import torch

    def empty(field, count):
        """In a worker, in shared memory from the start, as default_collate does it."""
        dtype, shape = getattr(torch, field.dtype), (count, *field.shape)
        if not workers:
            return torch.empty(shape, dtype=dtype)
        return torch.empty(0, dtype=dtype).set_(torch.UntypedStorage._new_shared(count * field.nbytes)).view(shape)

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return len(workload)

        def __getitems__(self, numbers):
            x, y = empty(workload.x, len(numbers)), empty(workload.y, len(numbers))
            workload.fill(np.array(numbers), x.numpy(), y.numpy())
            return x, y

    keep_freed_memory()
    workload.preload()
    yield from data_loader(Batches(), workload.batch_size, workers, collate_fn=tuple)


def data_loader(dataset, batch_size, workers, shuffle=True, **keywords):
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than CPUs, on purpose
    if workers:
        keywords |= {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(dataset, batch_size, shuffle, **keywords)
    while True:
        yield from loader


class ShuffledBatches:
    """Batch after batch of endless epochs, by number. One NumPy permutation costs less than Grain's own shuffle."""

    def __init__(self, workload, read_batch=None):
        self._workload, self._seed, self._orders = workload, secrets.randbits(64), {}
        self._read_batch = read_batch or workload.read_batch

    def __len__(self):
        return 2**40

    def __getitem__(self, number):
        count, size = len(self._workload), self._workload.batch_size
        epoch, step = divmod(number, math.ceil(count / size))
        if (order := self._orders.get(epoch)) is None:
            order = np.random.default_rng([self._seed, epoch]).permutation(count)
            self._orders = {epoch - 1: self._orders.get(epoch - 1), epoch: order}
        return self._read_batch(order[step * size : (step + 1) * size])


def grain(workload, workers, processes=False):
    import grain

    keep_freed_memory()
    batches = grain.MapDataset.source(ShuffledBatches(workload))
    if processes:
        in_turn = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        yield from in_turn.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))
    else:
        workload.preload()
        yield from batches.to_iter_dataset(grain.ReadOptions(num_threads=workers, prefetch_buffer_size=workers))


def spdl(workload, workers, read_batch=None):
    from spdl.pipeline import PipelineBuilder

    keep_freed_memory()
    workload.preload()
    read = ShuffledBatches(workload, read_batch).__getitem__
    stages = PipelineBuilder().add_source(itertools.count()).pipe(read, concurrency=workers).add_sink(2)
    with (pipeline := stages.build(num_threads=workers, max_failures=0)).auto_stop():
        yield from pipeline


def spdl_pictures(workload, workers, demuxer):
    from . import ffmpeg

    def read_batch(numbers):
        return ffmpeg.augmented(map(workload.path, numbers.tolist()), demuxer), workload.targets(numbers)

    yield from spdl(workload, workers, read_batch)


def tf_files(workload, threads):
    import tensorflow as tf

    keep_freed_memory()

    def read(path, field):
        values = tf.io.decode_raw(tf.io.read_file(path), field.dtype)
        return tf.reshape(values[NPY_HEADER_BYTES // values.dtype.size :], field.shape)

    paths = tuple(workload.paths(name, range(len(workload))) for name in "xy")
    samples = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(workload)).repeat()
    samples = samples.map(lambda x, y: (read(x, workload.x), read(y, workload.y)), threads, deterministic=False)
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads  # or no more reads than CPUs would wait at a time
    yield from samples.batch(workload.batch_size).prefetch(2).with_options(options).as_numpy_iterator()


def tf_records(workload, threads):
    """Streams all shards through a buffer: a weaker shuffle than block order, and tf.data's only native one."""
    import tensorflow as tf

    keep_freed_memory()

    def records(*paths):
        columns = (
            tf.data.FixedLengthRecordDataset(path, field.nbytes, NPY_HEADER_BYTES, buffer_size=4 * BLOCK_BYTES)
            for path, field in zip(paths, (workload.x, workload.y), strict=True)
        )
        return tf.data.Dataset.zip(*columns)

    def decode(x, y):
        x, y = tf.io.decode_raw(x, workload.x.dtype), tf.io.decode_raw(y, workload.y.dtype)
        return tf.reshape(x, (-1, *workload.x.shape)), y

    shards = tf.data.Dataset.from_tensor_slices((workload.paths("x"), workload.paths("y"))).repeat()
    samples = shards.interleave(records, workload.parts, BLOCK_BYTES // workload.x.nbytes, threads or None)
    samples = samples.shuffle(SHUFFLE_BUFFER_BYTES // workload.sample_bytes)
    yield from samples.batch(workload.batch_size).map(decode).prefetch(2).as_numpy_iterator()


def tf_pictures(workload, threads):
    """The boxes are drawn beforehand, since TensorFlow's own have another distribution."""
    import tensorflow as tf

    keep_freed_memory()

    def read(sample, box):
        path, y = sample
        left, top, width, height = tf.unstack(box)
        crop = tf.io.decode_and_crop_jpeg(tf.io.read_file(path), [top, left, height, width], channels=3)
        pixels = tf.cast(tf.image.resize(crop, workload.x.shape[1:], antialias=True) + 0.5, tf.uint8)
        return tf.transpose(tf.image.random_flip_left_right(pixels), (2, 0, 1)), y

    numbers = range(len(workload))
    samples = tf.data.Dataset.from_tensor_slices(([*map(workload.path, numbers)], workload.targets(numbers)))
    boxes = tf.data.Dataset.from_tensor_slices([augmentation.random_box(*workload.size) for _ in numbers])
    samples = tf.data.Dataset.zip(samples.shuffle(len(workload)), boxes).repeat().map(read, threads)
    yield from samples.batch(workload.batch_size).prefetch(2).as_numpy_iterator()


def dali_files(workload, threads, mmap=False, direct=False):
    from nvidia.dali import Pipeline, fn

    keep_freed_memory()
    # Readers with shuffle_after_epoch share one fixed order, which keeps the pairs together.
    numbers = np.random.default_rng().permutation(len(workload))
    keywords = {"shuffle_after_epoch": True, "dont_use_mmap": not mmap, "use_o_direct": direct}
    with Pipeline(workload.batch_size, threads, device_id=None) as pipeline:
        pipeline.set_outputs(*(fn.readers.numpy(files=workload.paths(name, numbers), **keywords) for name in "xy"))
    while True:
        yield [output.as_tensor() for output in pipeline.run()]


def dali_audio(workload, threads):
    from nvidia.dali import Pipeline, fn, types

    keep_freed_memory()
    numbers = list(range(len(workload)))
    paths = [f"{workload.root}/{workload.file_name(number)}" for number in numbers]
    with Pipeline(workload.batch_size, threads, device_id=None) as pipeline:
        stored, label = fn.readers.file(files=paths, labels=numbers, shuffle_after_epoch=True)
        wave, _ = fn.decoders.audio(stored, sample_rate=workload.rate, downmix=True, dtype=types.FLOAT)
        pipeline.set_outputs(fn.pad(wave), fn.squeeze(label, axes=0))
    while True:
        yield [output.as_tensor() for output in pipeline.run()]


def dali_pictures(workload, threads):
    """Decodes only the box."""
    from nvidia.dali import Pipeline, fn, types

    keep_freed_memory()
    numbers = list(range(len(workload)))
    boxes = {"random_area": augmentation.SCALE, "random_aspect_ratio": augmentation.RATIO}
    bilinear = {"size": workload.x.shape[1:], "interp_type": types.INTERP_LINEAR, "antialias": True}
    with Pipeline(workload.batch_size, threads, device_id=None) as pipeline:
        stored, number = fn.readers.file(files=[*map(workload.path, numbers)], labels=numbers, shuffle_after_epoch=True)
        pixels = fn.resize(fn.decoders.image_random_crop(stored, **boxes), **bilinear)
        x = fn.crop_mirror_normalize(pixels, mirror=fn.random.coin_flip(), dtype=types.UINT8, output_layout="CHW")
        pipeline.set_outputs(x, number)
    while True:
        x, number = (output.as_tensor() for output in pipeline.run())
        yield x, workload.targets(np.asarray(number)[:, 0])


def loaderd(workload, shuffle=True, cache=True):
    with ld.Loader(workload.declare(), workload.batch_size, shuffle, pad=workload.pad, cache=cache) as loader:
        while True:
            yield from map(workload.pair, loader)


class Contestant(NamedTuple):
    name: str
    peer: str  # the name by which it is chosen
    library: str  # the modules that it needs, separated by spaces
    batches: Callable
    in_memory: list[dict]  # the settings that it may try
    beyond_memory: list[dict]
    workloads: tuple[str, ...] = tuple(WORKLOADS)


def each(keyword, *values, **others):
    return [{keyword: value, **others} for value in values]


STOCK = Contestant(
    "DataLoader",
    "stock",
    "torch",
    stock,
    each("workers", 0, CPUS, 2 * CPUS),
    each("workers", CPUS, 2 * CPUS, 4 * CPUS),
)
TUNED = Contestant(
    "DataLoader, tuned", "tuned", "torch", tuned, each("workers", 0, CPUS), each("workers", 0, CPUS, 2 * CPUS)
)
LOADERD = Contestant("loaderd", "loaderd", "torch", loaderd, [{}], [{}], (*WORKLOADS, *LIBRARY_WORKLOADS))
LOADERD_UNCACHED = Contestant(
    "loaderd, no cache", "loaderd", "torch", loaderd, [{"cache": False}], [], (*PICTURES, "zarr-rows")
)
LOADERD_BLOCKS = Contestant(
    "loaderd, block order", "loaderd", "torch", loaderd, *[[{"shuffle": "blocks"}]] * 2, ("npy-tiny-rows", "h5-gzip")
)
CONTESTANTS = [
    STOCK,
    TUNED,
    Contestant(
        "tf.data",
        "tf.data",
        "tensorflow",
        tf_files,
        each("threads", CPUS, 4 * CPUS),
        each("threads", 4 * CPUS, 16 * CPUS),
        ("npy-files",),
    ),
    Contestant(
        "tf.data, shuffle buffer",
        "tf.data",
        "tensorflow",
        tf_records,
        *[each("threads", 0, CPUS)] * 2,
        ("npy-shards", "npy-tiny-rows"),
    ),
    Contestant("tf.data", "tf.data", "tensorflow", tf_pictures, each("threads", CPUS, 2 * CPUS), [], PICTURES),
    Contestant(
        "DALI",
        "dali",
        "nvidia.dali",
        dali_files,
        each("mmap", False, True, threads=CPUS),
        each("threads", 2 * CPUS, 8 * CPUS),
        ("npy-files",),
    ),
    Contestant(
        "DALI, O_DIRECT",
        "dali",
        "nvidia.dali",
        dali_files,
        [],
        each("threads", 2 * CPUS, 8 * CPUS, direct=True),
        ("npy-files",),
    ),
    Contestant("DALI", "dali", "nvidia.dali", dali_audio, [{"threads": CPUS}], [], ("audio",)),
    Contestant("DALI", "dali", "nvidia.dali", dali_pictures, each("threads", CPUS, 2 * CPUS), [], PICTURES),
    Contestant(
        "Grain",
        "grain",
        "grain",
        grain,
        [*each("workers", 1, CPUS), {"workers": CPUS, "processes": True}],
        [*each("workers", CPUS, 2 * CPUS), {"workers": CPUS, "processes": True}],
    ),
    Contestant("SPDL", "spdl", "spdl.pipeline", spdl, each("workers", 1, CPUS), each("workers", 1, CPUS, 2 * CPUS)),
    Contestant(
        "SPDL, FFmpeg",
        "spdl",
        "comparison.ffmpeg",
        spdl_pictures,
        each("demuxer", None, "image2", workers=CPUS),
        [],
        PICTURES,
    ),
    LOADERD_UNCACHED,
    LOADERD,
    LOADERD_BLOCKS,
]
