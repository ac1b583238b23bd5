"""Classify images from pickled batches in CIFAR's layout. No file is unpickled to read a row."""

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

data = ld.dataset(
    x=ld.pickle("batch_{n}.pkl", "data").rows(),
    y=ld.pickle("batch_{n}.pkl", "labels").rows(),
    root=args.folder,
)
model = nn.Sequential(nn.Linear(data[0]["x"].size, 64), nn.ReLU(), nn.Linear(64, CLASSES)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.001)

with ld.Loader(data, batch_size=64, shuffle=True, device=device, output=("x", "y")) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples = 0.0, 0
        for x, y in loader:
            pixels = x / 255 - 0.5  # they travel as bytes, a quarter of their size as floats
            loss = nn.functional.cross_entropy(model(pixels), y % CLASSES)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(x), samples + len(x)
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")
