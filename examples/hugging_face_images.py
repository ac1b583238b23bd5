"""Classify the pictures of a Hugging Face dataset, straight from its Parquet shards and with an exact shuffle."""

import argparse

import torch
from torch import nn

import loaderd as ld

SIDE, CLASSES = 32, 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="a download of the dataset's repository")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

shards = "data/train-{shard}.parquet"
train = ld.dataset(
    x=ld.image(ld.parquet(shards, "image").rows()).random_resized_crop(SIDE, scale=(0.3, 1.0)).channels_first(),
    y=ld.parquet(shards, "label").rows(),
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
