"""Predict a robot's next actions from its joint positions, at every step of episodes in HDF5 files."""

import argparse

import torch
from torch import nn

import loaderd as ld

HORIZON = 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

# A window that runs past its episode's end is padded, and `actions_mask` is False there.
data = ld.dataset(
    joints=ld.h5("episode_{n}.hdf5", "observations/qpos").rows(),
    actions=ld.h5("episode_{n}.hdf5", "action").windows(HORIZON, stride=1, edge="zero"),
    root=args.folder,
)
inputs, outputs = data[0]["joints"].size, data[0]["actions"].size
model = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with ld.Loader(
    data, batch_size=64, shuffle=True, device=device, output=("joints", "actions", "actions_mask")
) as loader:
    for epoch in range(1, args.epochs + 1):
        total, samples = 0.0, 0
        for joints, actions, is_real in loader:
            predicted = model(joints).view_as(actions)
            loss = nn.functional.l1_loss(predicted[is_real], actions[is_real])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, samples = total + loss.item() * len(joints), samples + len(joints)
        print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")
