"""A loop that reports the median of all its errors so far."""

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import loaderd as ld

inputs = torch.randn(8192, 32)
loader = ld.watch(DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=128, shuffle=True))
model = torch.nn.Linear(32, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
errors = []
for epoch in range(1000):
    for x, y in loader:
        optimizer.zero_grad()
        error = (model(x) - y).abs()
        error.mean().backward()
        optimizer.step()
        errors += error.flatten().tolist()
        typical = np.median(errors)
    print(f"epoch {epoch}: median error {typical:.3f}")
