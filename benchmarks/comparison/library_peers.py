"""The libraries of WebDataset shards, Parquet files and Zarr stores, each under DataLoader with a tuned allocator.

All but webdataset shuffle exactly, and are asked for a whole batch in one call.
"""

from functools import cache

import numpy as np

from .contestants import Contestant, data_loader, each
from .machine import CPUS, MIB, keep_freed_memory

SHUFFLE_BUFFER_SAMPLES = 1000  # as in webdataset's examples
SHARD_INDEX_BYTES = 64 * MIB  # without a cache, tensorstore reads a shard's index again in every call


def webdataset_stream(workload, workers):
    """Reads the shards in a shuffled order, each from its start, through a buffer."""
    import webdataset

    def collate(samples):
        return [sample["jpg"] for sample in samples], np.array([int(sample["cls"]) for sample in samples])

    keep_freed_memory()
    shards = sorted(map(str, workload.root.glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False).shuffle(SHUFFLE_BUFFER_SAMPLES)
    yield from data_loader(samples.batched(workload.batch_size, collate), None, workers, shuffle=False)


def datasets_tokens(workload, workers):
    import torch

    documents = workload.converted().with_format("numpy", dtype=workload.x.dtype)

    def read_batch(numbers):
        rows = documents[numbers.tolist()]["input_ids"]
        lengths = np.array([*map(len, rows)])
        padded = np.full((len(rows), lengths.max()), workload.pad, workload.x.dtype)
        for place, row in zip(padded, rows, strict=True):
            place[: len(row)] = row
        return torch.from_numpy(padded), lengths

    yield from _shuffled(workload, workers, read_batch)


def datasets_tokens_tuned(workload, workers):
    """Pads straight from Arrow's buffers, with no Python object for each row."""
    import torch

    documents = workload.converted().with_format("arrow")

    def read_batch(numbers):
        rows = documents[numbers.tolist()]["input_ids"].combine_chunks()
        lengths = np.diff(rows.offsets)
        padded = np.full((len(rows), lengths.max()), workload.pad, workload.x.dtype)
        padded[np.arange(lengths.max(), dtype=lengths.dtype) < lengths[:, None]] = rows.flatten()
        return torch.from_numpy(padded), lengths

    yield from _shuffled(workload, workers, read_batch)


def datasets_jpegs(workload, workers):
    import datasets

    photos = workload.converted().cast_column("image", datasets.Image(decode=False))

    def read_batch(numbers):
        rows = photos[numbers.tolist()]
        return [image["bytes"] for image in rows["image"]], np.array(rows["label"])

    yield from _shuffled(workload, workers, read_batch)


def zarr_python(workload, workers):
    import torch
    import zarr

    store = zarr.open_group(workload.root / "data.zarr", mode="r")
    x, labels = store["x"], store["y"][:]
    yield from _shuffled(workload, workers, lambda numbers: (torch.from_numpy(x.oindex[numbers]), labels[numbers]))


def tensorstore_batches(workload, workers):
    import tensorstore
    import torch

    def opened(key):
        spec = workload.spec(workload.root, key)
        context = tensorstore.Context({"cache_pool": {"total_bytes_limit": SHARD_INDEX_BYTES}})
        return tensorstore.open(spec, read=True, context=context, recheck_cached="open").result()

    @cache
    def arrays():
        """Each worker opens its own, since tensorstore aborts in a process that was forked after its first use."""
        return opened("x"), opened("y").read().result()

    def read_batch(numbers):
        x, labels = arrays()
        return torch.from_numpy(x[numbers].read().result()), labels[numbers]

    yield from _shuffled(workload, workers, read_batch)


def _shuffled(workload, workers, read_batch):
    class Batches:
        def __len__(self):
            return len(workload)

        def __getitems__(self, numbers):
            return read_batch(np.array(numbers))

    keep_freed_memory()
    yield from data_loader(Batches(), workload.batch_size, workers, collate_fn=tuple)


def _peer(name, library, batches, workload):
    workers = each("workers", 0, CPUS, 2 * CPUS)
    return Contestant(name, library, f"torch {library}", batches, workers, workers, (workload,))


BASELINES = [  # each stands where other workloads have the stock DataLoader
    _peer("webdataset, shuffle buffer", "webdataset", webdataset_stream, "tar"),
    _peer("datasets", "datasets", datasets_tokens, "parquet-tokens"),
    _peer("datasets", "datasets", datasets_jpegs, "parquet-jpegs"),
    _peer("zarr-python", "zarr", zarr_python, "zarr-rows"),
]
LIBRARY_PEERS = [
    *BASELINES,
    _peer("datasets, tuned", "datasets", datasets_tokens_tuned, "parquet-tokens"),
    _peer("tensorstore", "tensorstore", tensorstore_batches, "zarr-rows"),
]
