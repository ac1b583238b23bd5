"""A Dataset that loads each HDF5 file into memory when it first needs it."""

import sys
from pathlib import Path

import h5py
import torch
from torch.utils.data import DataLoader, Dataset

import loaderd as ld


class Recordings(Dataset):
    def __init__(self, folder):
        self.samples, self.loaded = [], {}
        for path in sorted(Path(folder).glob("*.h5")):
            with h5py.File(path) as file:
                self.samples += [(path, row) for row in range(len(file["x"]))]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, row = self.samples[index]
        if path not in self.loaded:
            with h5py.File(path) as file:
                self.loaded[path] = file["x"][:], file["y"][:]
        x, y = self.loaded[path]
        return x[row], y[row]


loader = ld.watch(DataLoader(Recordings(sys.argv[1]), batch_size=32))
model = torch.nn.Sequential(torch.nn.LazyLinear(64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(1000):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
