"""Classify the pictures in WebDataset shards, shuffled across all of the shards, without unpacking them."""

import argparse

import torch
from torch import nn

import loaderd as ld

SIDE = 32  # 224 is usual for photos
CLASSES = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

# A tar file is a folder, and the members with the same {n} and {key} make one sample.
train = ld.dataset(
    x=ld.image("shard-{n}.tar/{key}.jpg").random_resized_crop(SIDE, scale=(0.3, 1.0)).channels_first(),
    y=ld.text("shard-{n}.tar/{key}.cls", dtype="int64"),
    root=args.folder,
)

model = nn.Sequential(
    nn.Conv2d(3, 32, 5, stride=2),
    nn.GroupNorm(1, 32),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(32, CLASSES),
).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

with ld.Loader(train, batch_size=16, shuffle=True, output=("x", "y"), device=device) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples = 0.0, 0
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x / 64 - 2), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(y), samples + len(y)
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")
