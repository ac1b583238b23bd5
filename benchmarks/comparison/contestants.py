"""The loaders. Each gives endless shuffled batches `(x, y)`, and imports its library only when it runs.

The tuned DataLoader, Grain and SPDL have no readers of their own, so all three get the workload's expert route.
tf.data and DALI run where they have native readers, which spare them Python for each sample.
"""

import itertools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import loaderd as ld

from .machine import CPUS
from .workloads import NPY_HEADER_BYTES, WORKLOADS

BLOCK_BYTES = 256 * 2**10
SHUFFLE_BUFFER = 2**14  # samples


def stock(workload, workers):
    workload.preload()
    yield from _data_loader(workload, workload.batch_size, workers)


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

    workload.preload()
    yield from _data_loader(Batches(), workload.batch_size, workers, collate_fn=tuple)


def _data_loader(dataset, batch_size, workers, **keywords):
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than CPUs, on purpose
    if workers:
        keywords |= {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(dataset, batch_size, shuffle=True, **keywords)
    while True:
        yield from loader


def grain(workload, workers, processes=False):
    import grain

    numbers = grain.MapDataset.range(len(workload)).shuffle(seed=0).repeat().batch(workload.batch_size, batch_fn=list)
    batches = numbers.map(workload.read_batch)
    if processes:
        in_turn = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        yield from in_turn.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))
    else:
        workload.preload()
        yield from batches.to_iter_dataset(grain.ReadOptions(num_threads=workers, prefetch_buffer_size=2 * workers))


def spdl(workload, workers):
    from spdl.pipeline import PipelineBuilder

    def numbers():
        for epoch in itertools.count():
            order = np.random.default_rng(epoch).permutation(len(workload))
            for first in range(0, len(order), workload.batch_size):
                yield order[first : first + workload.batch_size]

    workload.preload()
    stages = PipelineBuilder().add_source(numbers()).pipe(workload.read_batch, concurrency=workers).add_sink(3)
    with (pipeline := stages.build(num_threads=workers)).auto_stop():
        yield from pipeline


def tf_files(workload, threads):
    import tensorflow as tf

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
    yield from samples.shuffle(SHUFFLE_BUFFER).batch(workload.batch_size).map(decode).prefetch(2).as_numpy_iterator()


def dali(workload, threads, mmap=False, direct=False):
    from nvidia.dali import Pipeline, fn

    # Readers with shuffle_after_epoch share one order, which keeps the pairs together.
    keywords = {"shuffle_after_epoch": True, "dont_use_mmap": not mmap, "use_o_direct": direct}
    with Pipeline(workload.batch_size, threads, device_id=None) as pipeline:
        paths = (workload.paths(name, range(len(workload))) for name in "xy")
        pipeline.set_outputs(*(fn.readers.numpy(files=files, **keywords) for files in paths))
    while True:
        yield [output.as_tensor() for output in pipeline.run()]


def loaderd(workload, shuffle=True):
    with ld.Loader(workload.declare(), workload.batch_size, shuffle, pad=workload.pad) as loader:
        while True:
            for batch in loader:
                yield batch["x"], batch["y"]


class Contestant(NamedTuple):
    name: str
    peer: str  # the name by which it is chosen
    library: str
    batches: Callable
    in_memory: list[dict]  # the settings that it may try
    beyond_memory: list[dict]
    workloads: tuple[str, ...] = tuple(WORKLOADS)


def _each(keyword, *values, **others):
    return [{keyword: value, **others} for value in values]


STOCK = Contestant(
    "DataLoader",
    "stock",
    "torch",
    stock,
    _each("workers", 0, CPUS, 2 * CPUS),
    _each("workers", CPUS, 2 * CPUS, 4 * CPUS),
)
TUNED = Contestant(
    "DataLoader, tuned", "tuned", "torch", tuned, _each("workers", 0, CPUS), _each("workers", 0, CPUS, 2 * CPUS)
)
LOADERD = Contestant("loaderd", "loaderd", "torch", loaderd, [{}], [{}])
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
        _each("threads", CPUS, 4 * CPUS),
        _each("threads", 4 * CPUS, 16 * CPUS),
        ("npy-files",),
    ),
    Contestant(
        "tf.data, shuffle buffer",
        "tf.data",
        "tensorflow",
        tf_records,
        *[_each("threads", 0, CPUS)] * 2,
        ("npy-shards", "npy-tiny-rows"),
    ),
    Contestant(
        "DALI",
        "dali",
        "nvidia.dali",
        dali,
        _each("mmap", False, True, threads=CPUS),
        _each("threads", 2 * CPUS, 8 * CPUS),
        ("npy-files",),
    ),
    Contestant(
        "DALI, O_DIRECT",
        "dali",
        "nvidia.dali",
        dali,
        *[_each("threads", 2 * CPUS, 8 * CPUS, direct=True)] * 2,
        ("npy-files",),
    ),
    Contestant(
        "Grain",
        "grain",
        "grain",
        grain,
        [*_each("workers", 1, CPUS), {"workers": CPUS, "processes": True}],
        [*_each("workers", CPUS, 2 * CPUS), {"workers": CPUS, "processes": True}],
    ),
    Contestant("SPDL", "spdl", "spdl.pipeline", spdl, _each("workers", 1, CPUS), _each("workers", 1, CPUS, 2 * CPUS)),
    LOADERD,
    LOADERD_BLOCKS,
]
PEERS = list(dict.fromkeys(contestant.peer for contestant in CONTESTANTS))
