"""Shuffled rows of memory-mapped .npy shards."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import loaderd as ld


class Shards(Dataset):
    def __init__(self, folder):
        self.shards = [np.load(path, mmap_mode="r") for path in sorted(Path(folder).glob("*.npy"))]

    def __len__(self):
        return sum(map(len, self.shards))

    def __getitem__(self, index):
        shard, row = divmod(index, len(self.shards[0]))
        return np.array(self.shards[shard][row])


loader = ld.watch(DataLoader(Shards(sys.argv[1]), batch_size=256, shuffle=True, num_workers=2))
model = torch.nn.Sequential(torch.nn.Linear(768, 64), torch.nn.ReLU(), torch.nn.Linear(64, 768))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(1000):
    for x in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
