"""The loaders that read npy-files from a bucket. They find their keys and endpoint in the AWS_ variables.

The peers shuffle epoch after epoch as one, so that their workers never wait at the end of this small dataset.
"""

import io
import itertools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from urllib.parse import urlsplit

import numpy as np

import loaderd as ld

from .contestants import Contestant, data_loader
from .machine import CPUS
from .workloads import NpyFiles

WORKERS = 4


class NpyObjects(NpyFiles):
    """A copy of npy-files at a URL. As a Dataset, it reads with boto3."""

    def __init__(self, local, url):
        self.root, self.count, self.local = url, len(local), local

    @cached_property
    def client(self):
        import boto3
        from botocore.config import Config

        return boto3.client("s3", config=Config(max_pool_connections=self.batch_size))

    def __getitem__(self, number):
        urls = (urlsplit(f"{self.root}/{name}/{number}.npy") for name in "xy")
        return tuple(_array(self.client.get_object(Bucket=it.netloc, Key=it.path[1:])["Body"].read()) for it in urls)


class Threaded:
    """Reads a batch's samples side by side, as a user who has looked into the slowness would."""

    def __init__(self, workload, threads):
        self._workload, self._threads = workload, threads

    @cached_property
    def _pool(self):
        self._workload.client  # noqa: B018 - threads must not race to make it
        return ThreadPoolExecutor(self._threads)

    def __getitems__(self, numbers):
        return list(self._pool.map(self._workload.__getitem__, numbers))


def _array(content):
    return np.load(io.BytesIO(content))


def _batches_of(dataset, workload, workers):
    random = np.random.default_rng()
    epochs = (random.permutation(len(workload)).tolist() for _ in itertools.count())
    yield from data_loader(dataset, workload.batch_size, workers, False, sampler=itertools.chain.from_iterable(epochs))


def on_boto3(workload, workers):
    yield from _batches_of(workload, workload, workers)


def on_boto3_in_threads(workload, workers, threads):
    yield from _batches_of(Threaded(workload, threads), workload, workers)


def on_s3torchconnector(workload, workers):
    from s3torchconnector import S3ClientConfig, S3MapDataset
    from torch.utils.data import StackDataset

    def field(name):
        return S3MapDataset.from_objects(
            workload.paths(name, range(len(workload))),
            region=os.environ["AWS_REGION"],
            endpoint=os.environ["AWS_ENDPOINT_URL"],
            transform=lambda reader: _array(reader.read()),
            s3client_config=S3ClientConfig(force_path_style=True),
        )

    yield from _batches_of(StackDataset(field("x"), field("y")), workload, workers)


def litdata_raw(workload, workers, **keywords):
    from litdata import StreamingRawDataset
    from litdata.raw.indexer import FileIndexer, FileMetadata
    from litdata.streaming import downloader

    class KnownFiles(FileIndexer):
        """LitData's own would write an index into the bucket."""

        def build_or_load_index(self, *_):
            paths = (workload.paths(name, range(len(workload))) for name in "xy")
            pairs = (zip(pair, workload.request_bytes, strict=True) for pair in zip(*paths, strict=True))
            return [FileMetadata(path, size) for pair in pairs for path, size in pair]

    class Pairs(StreamingRawDataset):
        def setup(self, files):
            return [files[first : first + 2] for first in range(0, len(files), 2)]

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # which no option sets
    keywords |= {"transform": lambda pair: tuple(map(_array, pair)), "max_prefetch": 0}  # that is for sequential reads
    with tempfile.TemporaryDirectory() as folder:
        yield from _batches_of(Pairs(workload.root, folder, KnownFiles(), **keywords), workload, workers)


def loaderd(workload, local=False, disk_cache=False):
    dataset = (workload.local if local else workload).declare()
    with tempfile.TemporaryDirectory(dir=workload.local.root.parent) as folder:
        keywords = {"disk_cache": folder} if disk_cache else {}
        with ld.Loader(dataset, workload.batch_size, shuffle=True, **keywords) as loader:
            while True:
                yield from map(workload.pair, loader)


def _contestant(name, peer, library, batches, *settings):
    return Contestant(name, peer, library, batches, in_memory=[], beyond_memory=list(settings))


BOTO3 = _contestant("DataLoader on boto3", "boto3", "torch boto3", on_boto3, {"workers": WORKERS})
THREADS = _contestant(
    "DataLoader on boto3, in threads",
    "boto3-threads",
    "torch boto3",
    on_boto3_in_threads,
    {"workers": CPUS, "threads": 32},
    {"workers": 2 * CPUS, "threads": 16},
)
CONNECTOR = _contestant(
    "DataLoader on s3torchconnector", "s3torchconnector", "s3torchconnector", on_s3torchconnector, {"workers": WORKERS}
)
LITDATA = _contestant(
    "LitData, raw mode",
    "litdata",
    "litdata",
    litdata_raw,
    {"workers": CPUS, "max_concurrent_downloads": 128},
    {"workers": 2 * CPUS},
)
LOADERD = _contestant("loaderd", "loaderd", "torch", loaderd, {})
CACHED = _contestant("loaderd, disk cache, from epoch 2", "disk-cache", "torch", loaderd, {"disk_cache": True})
LOCAL = _contestant("loaderd, local copy, from epoch 2", "local", "torch", loaderd, {"local": True})
CONTESTANTS = [BOTO3, THREADS, CONNECTOR, LITDATA, LOADERD, CACHED, LOCAL]
