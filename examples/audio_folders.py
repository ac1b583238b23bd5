"""Name the speaker of clips that differ in length, rate, channels and format, and lie in a folder for each speaker."""

import argparse

import torch
from torch import nn

import loaderd as ld

FRAME, HOP = 512, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

data = ld.dataset(
    wave=ld.audio("{speaker}/{clip}", rate=16000, mono=True),
    speaker=ld.column("speaker", encode=True),
    root=args.folder,
)
model = nn.Linear(FRAME // 2 + 1, len(set(data.column("speaker")))).to(device)


def mean_spectrum(waves, lengths):
    """Padding is silent, so it adds nothing to the sum; it must not count in the mean either."""
    window = torch.hann_window(FRAME, device=device)
    spectra = torch.stft(waves, FRAME, HOP, window=window, return_complex=True).abs().log1p()
    return spectra.sum(dim=2) / (lengths[:, None] / HOP)


optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with ld.Loader(data, batch_size=16, shuffle=True, device=device, pad=0) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples = 0.0, 0
        for batch in loader:
            logits = model(mean_spectrum(batch["wave"], batch["wave_length"]))
            loss = nn.functional.cross_entropy(logits, batch["speaker"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(logits), samples + len(logits)
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")
