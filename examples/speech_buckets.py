"""Name the speaker of clips whose lengths differ widely, in batches of similar length that need little padding."""

import argparse

import torch
from torch import nn

import loaderd as ld

RATE, FRAME, HOP = 16000, 512, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

data = ld.dataset(
    wave=ld.audio("{speaker}/{clip}.flac", rate=RATE, mono=True),
    speaker=ld.column("speaker", encode=True),
    root=args.folder,
)
speakers = len(set(data.column("speaker")))
model = nn.Sequential(nn.Linear(FRAME // 2 + 1, 32), nn.ReLU(), nn.Linear(32, speakers)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.002)


def classify(waves, lengths):
    """Each frame votes, unless it reaches into the padding."""
    frames = waves.unfold(1, FRAME, HOP)
    is_real = (torch.arange(frames.shape[1], device=device) * HOP + FRAME <= lengths[:, None])[..., None]
    votes = model(torch.fft.rfft(frames).abs().log1p())
    return (votes * is_real).sum(dim=1) / is_real.sum(dim=1)


# A batch has up to 32 clips, and up to eight seconds of sound and padding: the longer the clips, the fewer.
with ld.Loader(data, 32, shuffle=True, device=device, pad=0, bucket_by="wave", max_tokens=8 * RATE) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples, sound, padded = 0.0, 0, 0, 0
        for batch in loader:
            waves, lengths = batch["wave"], batch["wave_length"]
            loss = nn.functional.cross_entropy(classify(waves, lengths), batch["speaker"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(waves), samples + len(waves)
            sound, padded = sound + lengths.sum().item(), padded + waves.numel()
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples, {1 - sound / padded:.0%} padding")
