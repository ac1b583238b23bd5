"""ld.Loader against torch's DataLoader, on the same unchanged Dataset and with the same number of workers.

    python benchmarks/drop_in.py [--workers 0 2] [--cases tiny large] [--seconds 4]

The two take turns at whole epochs, and the median of the turns' ratios counts. A run takes about two minutes. An epoch
includes starting and ending its workers. Building the loaders is left out: for ld.Loader that starts a daemon, once.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

import loaderd as ld

LEAST_EPOCHS = 3


class Rows(Dataset):
    def __init__(self, count, noise=None):
        self.x, self.noise = np.random.rand(count, 16).astype("float32"), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] + self.noise() if self.noise else self.x[index]
        return {"x": x, "y": index % 10}


class Files(Dataset):
    """One image a file, cropped at random and normalised."""

    def __init__(self, folder, count):
        self.paths = [folder / f"{number}.npy" for number in range(count)]
        for path in self.paths:
            np.save(path, np.random.randint(256, size=(3, 72, 72), dtype="uint8"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        top, left = torch.randint(8, (2,)).tolist()
        image = torch.from_numpy(np.load(self.paths[index]))
        return image[:, top : top + 64, left : left + 64] / 255, index % 10


class Volumes(Dataset):
    """602 KB a sample, from a memory-mapped file."""

    def __init__(self, folder, count):
        np.save(folder / "volumes.npy", np.random.rand(128, 3, 224, 224).astype("float32"))
        self.x, self.count = np.load(folder / "volumes.npy", mmap_mode="r"), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.from_numpy(np.array(self.x[index % len(self.x)])), index % 10


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        info = get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return (self.rows[index] for index in range(first, len(self.rows), step))


class Case(NamedTuple):
    dataset: Any
    batch_size: int
    collate_fn: Any = None


def tensors(count):
    return TensorDataset(torch.rand(count, 16), torch.randint(10, (count,)))


def padded(samples):
    return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)


CASES = {
    "tiny": lambda folder: Case(tensors(30_000), 64),
    "tiny-numpy": lambda folder: Case(Rows(30_000), 64),
    "noise-numpy": lambda folder: Case(Rows(20_000, lambda: np.random.normal(0, 0.1, 16)), 64),
    "noise-torch": lambda folder: Case(Rows(20_000, lambda: torch.randn(16).numpy()), 64),
    "noise-random": lambda folder: Case(Rows(20_000, random.random), 64),
    "tiny-single": lambda folder: Case(tensors(1_000), 1),
    "tiny-stream": lambda folder: Case(Stream(Rows(30_000)), 64),
    "collate_fn": lambda folder: Case([torch.arange(10 + n % 90) for n in range(20_000)], 64, padded),
    "medium": lambda folder: Case(Files(folder, 3_000), 32),
    "large": lambda folder: Case(Volumes(folder, 2_048), 32),
    "short": lambda folder: Case(tensors(640), 64),
}


def epoch_seconds(loader):
    began = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began


def compare(case, workers, seconds):
    """The median epoch of each in seconds, and the median ratio, which a change in the machine's pace moves least."""
    shuffle = not isinstance(case.dataset, IterableDataset)
    keywords = {"batch_size": case.batch_size, "shuffle": shuffle, "num_workers": workers}
    theirs = DataLoader(case.dataset, collate_fn=case.collate_fn, **keywords)
    with ld.Loader(case.dataset, collate_fn=case.collate_fn, **keywords) as ours:
        turns, deadline = [], time.monotonic() + seconds
        while len(turns) < LEAST_EPOCHS or time.monotonic() < deadline:
            turns.append((epoch_seconds(theirs), epoch_seconds(ours)))
    return [statistics.median(column) for column in zip(*((a, b, a / b) for a, b in turns), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=4, help="for each comparison")
    arguments = parser.parse_args()
    print(f"{'case':<12} {'workers':>7} {'DataLoader':>12} {'loaderd':>12} {'speed':>7}")
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            case = CASES[name](Path(folder))
            for workers in arguments.workers:
                theirs, ours, speed = compare(case, workers, arguments.seconds)
                epochs = f"{theirs * 1e3:>9.1f} ms {ours * 1e3:>9.1f} ms"
                print(f"{name:<12} {workers:>7} {epochs} {speed:>6.2f}x", flush=True)


if __name__ == "__main__":
    main()
