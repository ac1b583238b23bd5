"""The loaders whose states are recorded, and what follows a state once it is loaded."""

import zlib
from itertools import islice

import numpy as np

from .sources import FORMATS, make_loader

SEED, EPOCH, BATCHES_TAKEN = 2**40 + 17, 2, 2
SAMPLES_SHOWN = 12


def order_of(batches):
    """The samples in these batches: the first few, and a checksum that stands for a long list."""
    samples = [f"{np.ravel(x)[0]:g}" for batch in batches for x in batch["x"]]
    checksum = zlib.crc32(" ".join(samples).encode())
    return f"{len(samples)} samples, CRC {checksum:08x}: {' '.join(samples[:SAMPLES_SHOWN])}"


def resume(loader, state):
    """Load a state, and return the samples of the next two passes."""
    loader.load_state_dict(state)
    return {"epoch": loader.state_dict()["epoch"], "rest": order_of(loader), "next pass": order_of(loader)}


def record(root):
    return {name: _record_case(root, *case) for name, case in _cases()}


def _record_case(root, recipe, changes, batches_taken=BATCHES_TAKEN):
    """Save a state, and resume it in a loader with each of these changes to the recipe."""
    with make_loader(root, recipe | {"seed": SEED}) as loader:
        loader.set_epoch(EPOCH)
        batches = iter(loader)
        list(islice(batches, batches_taken))
        state, unbroken = loader.state_dict(), order_of(batches)
    resumed = []
    for change in [{}, *changes]:
        with make_loader(root, recipe | change) as loader:
            resumed.append({"change": change, "outcome": resume(loader, state)})
    assert state["epoch"] != EPOCH or resumed[0]["outcome"]["rest"] == unbroken, recipe
    return {"recipe": recipe, "state": state, "resumed": resumed}


def _ranks(world_size, first=0):
    return [{"rank": rank, "world_size": world_size} for rank in range(first, world_size)]


def _cases():
    in_every_order = ["files", "rows", "gzip", "h5", "windows", "random window", "csv", "split", "split by", "sum"]
    for dataset in [*in_every_order, "map"]:
        scale = 13 if dataset in ("rows", "gzip") else 1  # they are long, and each batch takes time
        reshaped = [{"batch_size": 5 * scale}, {"batch_size": 2 * scale, "rank": 1, "world_size": 3}]
        for order, shuffle in (("in order", False), ("shuffled", True), ("in blocks", "blocks")):
            yield f"{dataset} {order}", ({"dataset": dataset, "batch_size": 3 * scale, "shuffle": shuffle}, reshaped)
    declarations = ["padded windows", "indexed", "attribute", "named rows", "table", "table alone"]
    placed = ["folder", "absolute folder", "like parts"]
    for dataset in [*FORMATS, *declarations, "rest of a split", "mask", "list", *placed]:
        if dataset not in in_every_order:
            yield f"{dataset} shuffled", ({"dataset": dataset, "batch_size": 2, "shuffle": True}, [])
    yield "paired by position", ({"dataset": "by position", "batch_size": 100, "shuffle": True}, [])
    yield "long map in blocks", ({"dataset": "long map", "batch_size": 100, "shuffle": "blocks"}, [])

    files = {"dataset": "files", "batch_size": 2, "shuffle": True}
    yield "before the first batch", (files, [], 0)
    yield "after the last batch", (files, [], 12)

    first_of_two, first_of_three = _ranks(2)[0], _ranks(3)[0]
    elsewhere = [*_ranks(3, first=1), *_ranks(2), *_ranks(1)]
    yield "three ranks", (files | first_of_three, elsewhere)
    yield "three ranks with drop_last", (files | first_of_three | {"drop_last": True}, elsewhere)
    yield "three ranks with unequal steps", (files | first_of_three | {"equal_steps": False}, elsewhere)
    yield "three ranks of a map", (files | first_of_three | {"dataset": "map"}, elsewhere)
    in_blocks = {"dataset": "gzip", "batch_size": 50, "shuffle": "blocks"}
    yield "two ranks in blocks", (in_blocks | first_of_two, [*_ranks(2, first=1), *_ranks(4, first=3)])

    second_of_two = _ranks(2, first=1)
    for dataset in ("files", "map"):
        sampled = {"dataset": dataset, "batch_size": 3, "sampler": "strided"}
        batched = {"dataset": dataset, "batch_sampler": "batches"}
        yield f"{dataset} with a list as sampler", (sampled | {"sampler": "indices"}, [])
        yield f"{dataset} with a sampler", (sampled, [{"batch_size": 5}])
        yield f"{dataset} with a sampler on two ranks", (sampled | first_of_two, second_of_two)
        yield f"{dataset} with a batch sampler", (batched, [])
        yield f"{dataset} with a batch sampler on two ranks", (batched | first_of_two, second_of_two)
    yield "torch's samplers", ({"dataset": "map", "batch_sampler": "torch batches"} | first_of_two, second_of_two)

    yield "iterable", ({"dataset": "iterable", "batch_size": 3}, [{"num_workers": 1}])
    yield "generator", ({"dataset": "generator", "batch_size": 3}, [])
    yield "generator on two ranks", ({"dataset": "generator", "batch_size": 3} | first_of_two, second_of_two)
    yield "torch iterable on two workers", ({"dataset": "torch iterable", "batch_size": 3, "num_workers": 2}, [], 3)
