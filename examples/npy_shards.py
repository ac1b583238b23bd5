"""Classify images that are the rows of a few big .npy shards, shuffled across all of them."""

import argparse

import torch
from torch import nn

import loaderd as ld

CLASSES = 10  # a label's last digit is its class

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

data = ld.dataset(x=ld.npy("inputs_{n}.npy").rows(), y=ld.npy("labels_{n}.npy").rows(), root=args.folder)
model = nn.Sequential(
    nn.Conv2d(len(data[0]["x"]), 16, 4, stride=4),
    nn.GroupNorm(1, 16),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(4),
    nn.Flatten(),
    nn.Linear(16 * 4 * 4, CLASSES),
).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with ld.Loader(data, batch_size=64, shuffle=True, device=device, output=("x", "y")) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples = 0.0, 0
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y % CLASSES)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(x), samples + len(x)
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")
