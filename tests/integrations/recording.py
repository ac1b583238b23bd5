"""What the training scripts share. Each is run as `SCRIPT FOLDER`, with the data in FOLDER/data.

A script trains three epochs and saves checkpoints; then it resumes from each with new objects.
"""

import json
import os
import sys
from pathlib import Path

import torch

import loaderd as ld

EPOCHS, BATCH = 3, 4
CHECKPOINTS = {"middle": 8, "end": 12}  # of the second epoch, in batches
FOLDER = Path(sys.argv[1])
DATA = ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=FOLDER / "data")

if "RANK" in os.environ:
    from torchrun import join_ranks

    join_ranks()


class Recorded(torch.nn.Module):
    """A tiny model that notes each sample that reaches it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.seen = torch.nn.Linear(4, 1), []

    def forward(self, x, y):
        assert (x == y[:, None]).all()
        self.seen += y.tolist()
        return {"loss": (self.linear(x / 100).squeeze(1) - y.sin()).square().mean()}

    def save(self, run):
        record = {"seen": self.seen, "weights": self.linear.weight.tolist()}
        (FOLDER / f"{run}_{os.environ.get('RANK', 0)}.json").write_text(json.dumps(record))
