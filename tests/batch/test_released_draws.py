"""User code draws the numbers that it drew under release 1, so that an upgrade changes no experiment."""

import random

import numpy as np
import pytest

import loaderd as ld
from differential import Made

COUNT, BATCH_SIZE = 72, 4  # more batches than the samples for which every generator is seeded


def from_torch():
    import torch

    return torch.randint(10**6, ()).item()


SOURCES = {"random": lambda: random.getrandbits(20), "numpy": lambda: np.random.randint(10**6), "torch": from_torch}
LIBRARIES = ["random", "numpy", pytest.param("torch", marks=pytest.mark.torch)]
# Recorded from release 1: the first and the last draw of each of two epochs.
RELEASED = {
    ("__getitem__", "random"): [407340, 765419, 601496, 687227],
    ("__getitem__", "numpy"): [601223, 204954, 991567, 680709],
    ("__getitem__", "torch"): [73058, 880261, 949045, 983518],
    ("transform", "random"): [407340, 765419, 601496, 687227],
    ("transform", "numpy"): [601223, 204954, 991567, 680709],
    ("transform", "torch"): [73058, 880261, 949045, 983518],
    ("__getitems__", "random"): [657582, 824711, 506127, 466376],
    ("__getitems__", "numpy"): [607510, 3908, 228427, 376023],
    ("__getitems__", "torch"): [233714, 59371, 24873, 933455],
    ("collate_fn", "random"): [992903, 596956, 812731, 114132],
    ("collate_fn", "numpy"): [866291, 48958, 220259, 204757],
    ("collate_fn", "torch"): [69977, 757789, 881064, 53384],
    ("iterable", "random"): [360611, 227993, 569230, 484169],
    ("iterable", "numpy"): [49961, 80713, 688976, 382609],
    ("iterable", "torch"): [979139, 745773, 155107, 513547],
    ("worker_init_fn", "random"): [360611, 227993, 569230, 484169],
    ("worker_init_fn", "numpy"): [49961, 80713, 688976, 382609],
    ("worker_init_fn", "torch"): [979139, 745773, 155107, 513547],
}


class Batched(Made):
    def __getitems__(self, indices):
        return [self.make(index) for index in indices]


def draws(place, library, num_workers):
    at_start = []

    def draw(_=None):
        return SOURCES[library]()

    def stream():
        return (draw() for _ in range(COUNT))

    dataset, keywords = {
        "__getitem__": (Made(draw, COUNT), {"shuffle": True}),
        "transform": (range(COUNT), {"transform": draw}),
        "__getitems__": (Batched(draw, COUNT), {}),
        "collate_fn": (range(COUNT), {"collate_fn": lambda samples: [*map(draw, samples)]}),
        "iterable": (stream, {}),
        "worker_init_fn": (
            Made(lambda index: at_start[index], COUNT),
            {"worker_init_fn": lambda _: at_start.extend(stream())},
        ),
    }[place]
    with ld.Loader(dataset, BATCH_SIZE, seed=7, num_workers=num_workers, framework="numpy", **keywords) as loader:
        epochs = [np.concatenate(list(loader)) for _ in range(2)]
    return [int(epoch[at]) for epoch in epochs for at in (0, -1)]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("place", ["__getitem__", "transform", "__getitems__", "collate_fn", "iterable"])
def test_user_code_draws_what_it_did(place, num_workers, library):
    assert draws(place, library, num_workers) == RELEASED[place, library]


@pytest.mark.parametrize("library", LIBRARIES)
def test_worker_init_fn_draws_what_it_did(library):
    assert draws("worker_init_fn", library, 1) == RELEASED["worker_init_fn", library]


@pytest.mark.torch
@pytest.mark.parametrize("num_workers", [0, 1])
def test_draws_that_fork_rng_undoes_are_seeded_all_the_same(num_workers, monkeypatch):
    import torch

    monkeypatch.setitem(SOURCES, "torch", torch.random.fork_rng(devices=[])(from_torch))
    assert draws("__getitem__", "torch", num_workers) == RELEASED["__getitem__", "torch"]
