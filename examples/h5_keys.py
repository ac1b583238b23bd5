"""Train a denoiser on pairs of HDF5 files that hold one dataset for each sample."""

import argparse

import torch
from torch import nn

import loaderd as ld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

# A key is unique only within its file, so a sample is named by {part} and {key} together.
data = ld.dataset(
    noisy=ld.h5("train_noisy_{part}.h5", "{key}"),
    clean=ld.h5("train_clean_{part}.h5", "{key}"),
    root=args.folder,
)
inputs, outputs = len(data[0]["noisy"]), len(data[0]["clean"])
model = nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, outputs, 3, padding=1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with ld.Loader(data, batch_size=16, shuffle=True, device=device, output=("noisy", "clean")) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples = 0.0, 0
        for noisy, clean in loader:
            loss = nn.functional.l1_loss(model(noisy), clean)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(noisy), samples + len(noisy)
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")
