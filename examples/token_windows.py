"""Train a language model on windows over one file of uint16 tokens."""

import argparse

import torch
from torch import nn

import loaderd as ld

CONTEXT, VOCABULARY = 256, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

tokens = ld.raw("train.bin", "uint16", dtype="int64")
data = ld.dataset(
    x=tokens.windows(CONTEXT, stride=CONTEXT),
    y=tokens.windows(CONTEXT, stride=CONTEXT, shift=1),  # each position's next token
    root=args.folder,
)
model = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with ld.Loader(data, batch_size=32, shuffle=True, device=device, output=("x", "y")) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples = 0.0, 0
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(x), samples + len(x)
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")
