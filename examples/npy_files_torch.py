"""Map sequences to sequences with PyTorch, from one small .npy file for each sample and field."""

import argparse

import torch
from torch import nn

import loaderd as ld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

data = ld.dataset(
    x=ld.npy("x/x_{id}.npy", dtype="float32"),
    y=ld.npy("y/y_{id}.npy", dtype="float32"),
    root=args.folder,
)
inputs, outputs = data[0]["x"].shape[-1], data[0]["y"].shape[-1]
model = nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, outputs)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with ld.Loader(data, batch_size=32, shuffle=True, device=device, output=("x", "y")) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples = 0.0, 0
        for x, y in loader:
            loss = nn.functional.l1_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(x), samples + len(x)
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")
