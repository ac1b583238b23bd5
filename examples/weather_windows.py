"""Forecast the next temperature map from the last four, in Zarr stores that hold a year each."""

import argparse

import torch
from torch import nn

import loaderd as ld

HISTORY = 4
MEAN_K, DEVIATION_K = 280, 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

# Each array is (time, lat, lon). Both fields share its decoded chunks, and no window spans two years.
temperature = ld.zarr("{year}.zarr", "temperature", unpack=True, dtype="float32")
data = ld.dataset(
    past=temperature.windows(HISTORY, stride=1),
    future=temperature.windows(1, stride=1, shift=HISTORY),
    root=args.folder,
)
model = nn.Conv2d(HISTORY, 1, 3, padding=1, padding_mode="circular").to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

with ld.Loader(data, batch_size=16, shuffle=True, device=device, output=("past", "future")) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples = 0.0, 0
        for batch in loader:
            past, future = ((kelvins - MEAN_K) / DEVIATION_K for kelvins in batch)
            loss = nn.functional.mse_loss(model(past), future)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(past), samples + len(past)
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")
