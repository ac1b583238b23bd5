"""A Dataset that loads a whole HDF5 file into memory for each sample."""

import sys
from pathlib import Path

import h5py
import torch
from torch.utils.data import DataLoader, Dataset

import loaderd as ld


class Recordings(Dataset):
    def __init__(self, folder):
        self.samples = []
        for path in sorted(Path(folder).glob("*.h5")):
            with h5py.File(path) as file:
                self.samples += [(path, row) for row in range(len(file["x"]))]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, row = self.samples[index]
        with h5py.File(path) as file:
            x, y = file["x"][:], file["y"][:]
        return x[row], y[row]


loader = ld.watch(DataLoader(Recordings(sys.argv[1]), batch_size=32, shuffle=True, num_workers=2))
model = torch.nn.Sequential(torch.nn.LazyLinear(64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(1000):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
