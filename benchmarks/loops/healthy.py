"""A loop with nothing wrong, but with what could be mistaken for a fault. The number chooses the mixture.

python benchmarks/loops/healthy.py FOLDER NUMBER SECONDS
"""

import itertools
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import loaderd as ld

folder, number, seconds = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
paths, BATCH_SIZE = sorted(folder.glob("x/*.npy"))[:3200], 32
if number % 3:  # the others' threads hold each other up whenever the machine is busy
    torch.set_num_threads(1)


class Cached(Dataset):
    """Keeps each sample once it has been read: 400 MiB in all."""

    def __init__(self, paths):
        self.paths, self.cache = paths, {}

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = np.load(self.paths[index])
        return self.cache[index]


def generate(dataset):
    while True:
        yield torch.from_numpy(np.stack([dataset[random.randrange(len(dataset))] for _ in range(BATCH_SIZE)]))


def declared():
    table = {"name": [path.name for path in paths]}
    return ld.dataset(table, x=ld.npy("x/{name}"), root=folder)


LOADERS = [
    lambda: ld.watch(DataLoader(Cached(paths), BATCH_SIZE, shuffle=True)),
    lambda: ld.watch(DataLoader(Cached(paths), BATCH_SIZE, shuffle=True, num_workers=2, persistent_workers=True)),
    lambda: ld.watch(DataLoader(Cached(paths), BATCH_SIZE, shuffle=True, num_workers=2)),
    lambda: ld.watch(generate(Cached(paths))),
    lambda: ld.Loader(Cached(paths), BATCH_SIZE, shuffle=True, persistent_workers=True),
    lambda: ld.Loader(Cached(paths), BATCH_SIZE, shuffle=True, num_workers=0),
    lambda: ld.Loader(declared(), BATCH_SIZE, shuffle=True, output="x"),
]
loader, validation = LOADERS[number % len(LOADERS)](), ld.watch(DataLoader(Cached(paths[:320]), BATCH_SIZE))
model = torch.nn.Sequential(torch.nn.LazyLinear(128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
optimizer = torch.optim.Adam(model.parameters())
has_accelerator, kept = number % 2, []
ends_at, steps = time.monotonic() + seconds, itertools.count()


def loss_of(x):
    if has_accelerator:  # which the host only waits for
        time.sleep(0.02)
        x = x[:1]
    return model(x).square().mean()


while time.monotonic() < ends_at:
    for x in loader:
        if (step := next(steps)) < 8:  # a warm-up that compiles and allocates
            time.sleep(0.3)
            kept.append(np.ones(30 * 2**20, np.uint8))
        optimizer.zero_grad()
        loss_of(x).backward()
        optimizer.step()
        if step % 70 == 69:
            with torch.no_grad():
                sum(map(loss_of, validation))
        if time.monotonic() > ends_at:
            break
print(f"{loader.stats().batches:,} batches, waited {loader.stats().wait_fraction:.0%}")
