"""A feature extractor that forgets torch.no_grad(), so that each result keeps its graph."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import loaderd as ld


class Pictures(Dataset):
    def __len__(self):
        return 8000

    def __getitem__(self, index):
        return torch.rand(3, 32, 32)


model = nn.Sequential(
    nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
).eval()
features = []
for pictures in ld.watch(DataLoader(Pictures(), batch_size=16, num_workers=2)):
    features.append(model(pictures))
print(torch.cat(features).shape)
