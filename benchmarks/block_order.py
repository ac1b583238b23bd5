"""Does block order train as well as the exact shuffle? One epoch of a small classifier on data sorted by label.

    python benchmarks/block_order.py [--seeds 5] [--rows 350000]

The rows have 3 KiB, so that a block has its full size, holds a single label, and only a quarter of the blocks are being
mixed at a time. The model has batch normalisation, which suffers most from batches that are alike.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import loaderd as ld

CLASSES, FEATURES, HIDDEN = 100, 768, 64
SIGNAL = 0.12  # against noise of 1: the classes overlap, so that a worse model shows
HELD_OUT = 20_000
BATCH_SIZE, LEARNING_RATE = 128, 0.05
ORDERS = {"no shuffle": False, "block order": "blocks", "exact shuffle": True}
MOST_ACCURACY_LOST = 0.01


def make_data(folder, rows):
    """Writes a file for each class, and returns held-out samples."""
    random = np.random.default_rng(0)
    centres = SIGNAL * random.standard_normal((CLASSES, FEATURES), np.float32)

    def around(labels):
        return centres[labels] + random.standard_normal((len(labels), FEATURES), np.float32)

    for label in range(CLASSES):
        labels = np.full(rows // CLASSES, label)
        np.save(folder / f"x_{label}.npy", around(labels))
        np.save(folder / f"y_{label}.npy", labels)
    labels = np.arange(HELD_OUT) % CLASSES
    return torch.from_numpy(around(labels)), torch.from_numpy(labels)


def train(data, shuffle, seed, held_out):
    """Returns the training loss of the epoch's last tenth, and the held-out loss and accuracy."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    optimiser, losses = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9), []
    with ld.Loader(data, BATCH_SIZE, shuffle, seed=seed, output=("x", "y"), drop_last=True) as loader:
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(loader))
        for x, y in loader:
            optimiser.zero_grad()
            (loss := cross_entropy(model(x), y)).backward()
            optimiser.step()
            schedule.step()
            losses.append(loss.item())
    x, y = held_out
    with torch.inference_mode():
        scores = model.eval()(x)
    accuracy = (scores.argmax(1) == y).float().mean().item()
    return mean(losses[-len(losses) // 10 :]), cross_entropy(scores, y).item(), accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=350_000)
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("a deviation takes two seeds or more")
    torch.set_num_threads(1)
    accuracies = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        held_out = make_data(Path(folder), options.rows)
        data = ld.dataset(x=ld.npy("x_{label}.npy").rows(), y=ld.npy("y_{label}.npy").rows(), root=folder)
        print(f"{'mean ± deviation':<16}{'training loss':>18}{'held-out loss':>18}{'held-out accuracy':>20}")
        for order, shuffle in ORDERS.items():
            *losses, hits = zip(*(train(data, shuffle, seed, held_out) for seed in range(options.seeds)), strict=True)
            accuracies[shuffle] = mean(hits)
            cells = "".join(f"{mean(loss):>10.3f} ± {stdev(loss):.3f}" for loss in losses)
            print(f"{order:<16}{cells}{mean(hits):>12.2%} ± {stdev(hits):.2%}", flush=True)
    lost = accuracies[True] - accuracies["blocks"]
    print(f"block order loses {lost * 100:.2f} points of accuracy (target: under {MOST_ACCURACY_LOST * 100:g})")
    return int(lost >= MOST_ACCURACY_LOST)


if __name__ == "__main__":
    sys.exit(main())
