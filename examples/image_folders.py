"""Classify pictures of differing sizes that lie in a folder for each class, with a small convolutional network."""

import argparse

import torch
from torch import nn

import loaderd as ld

SIDE = 32  # 224 is usual for photos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

train = ld.dataset(
    x=ld.image("train/{label}/{name}.*").random_resized_crop(SIDE, scale=(0.3, 1.0)).random_flip().channels_first(),
    y=ld.column("label", encode=True),
    root=args.folder,
)
classes = sorted(set(train.column("label")))
validation = ld.dataset(
    x=ld.image("val/{label}/{name}.*").center_crop(SIDE, resize=SIDE * 8 // 7).channels_first(),
    y=ld.column("label", classes=classes),  # the same numbers, even if a class has no pictures here
    root=args.folder,
)


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(1, outputs), nn.ReLU())


model = nn.Sequential(block(3, 16), block(16, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(classes)))
model.to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

mean = 255 * torch.tensor([0.485, 0.456, 0.406], device=device)[:, None, None]
deviation = 255 * torch.tensor([0.229, 0.224, 0.225], device=device)[:, None, None]


def normalized(pictures):
    """Pictures travel as bytes, a quarter of their size as floats, and are converted on the device."""
    return (pictures - mean) / deviation


with ld.Loader(train, batch_size=16, shuffle=True, output=("x", "y"), device=device) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples = 0.0, 0
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(normalized(x)), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(y), samples + len(y)
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")

model.eval()
with ld.Loader(validation, batch_size=64, output=("x", "y"), device=device) as loader, torch.no_grad():
    correct = sum((model(normalized(x)).argmax(dim=1) == y).sum().item() for x, y in loader)
print(f"validation: {correct} of {len(validation)} correct")
