"""Deliver resident data to a GPU: loaderd, DataLoader with pinned memory, and the limit, a bare pinned copy.

python benchmarks/gpu.py [--gib 2] [--shape 3 224 224] [--batch-size 256] [--workers 8] [--step-ms 30] [--folder DIR]
"""

import argparse
import math
import statistics
import tempfile
import time
from itertools import repeat
from pathlib import Path

import numpy as np
import torch

import loaderd as ld

EPOCHS = 5


class Rows(torch.utils.data.Dataset):
    def __init__(self, path):
        self.rows = np.load(path, mmap_mode="c")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.from_numpy(self.rows[index])


def write_rows(path, count, shape):
    rows = np.lib.format.open_memmap(path, "w+", np.uint8, (count, *shape))
    rows[:] = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    rows.flush()


def make_step(device, seconds):
    """Matrix products that take about this long. Like a loop that logs its loss, the step waits for its result."""
    weights = torch.randn(2048, 2048, device=device)

    def step(batch, products):
        for _ in range(products):
            result = weights @ weights
        return (result[0, 0] + batch[0].max()).item()

    trial = torch.zeros(1, 1, device=device)
    products = max(1, round(seconds / (epoch_seconds(lambda: [trial], lambda batch: step(batch, 20), device) / 20)))
    return lambda batch: step(batch, products)


def epoch_seconds(batches, step, device):
    """The median of some epochs, after one that starts the workers and pins the memory."""
    times = []
    for _ in range(1 + EPOCHS):
        start = time.perf_counter()
        for batch in batches():
            step(batch)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def compare(path, steps, options):
    device, is_gpu = options.device, options.device.type == "cuda"
    common = {"batch_size": options.batch_size, "shuffle": True, "num_workers": options.workers}
    one_batch = torch.zeros(options.batch_size, *options.shape, dtype=torch.uint8, pin_memory=is_gpu)
    stock = torch.utils.data.DataLoader(Rows(path), pin_memory=is_gpu, persistent_workers=True, **common)
    step, on_device = make_step(device, options.step_ms / 1000), one_batch.to(device)
    steps_alone_s = epoch_seconds(lambda: repeat(on_device, steps), step, device)

    print(f"{'':22}{'GB/s':>8}{'batches/s':>12}{'of bare':>10}{'waiting':>10}")
    data = ld.dataset(x=ld.npy(path.name).rows(), root=path.parent)
    with (
        ld.Loader(data, output="x", device=device, **common) as direct,
        ld.Loader(data, output="x", pin_memory=True, **common) as pinned,
    ):
        contenders = {
            "bare pinned copy": lambda: (one_batch.to(device, non_blocking=True, copy=True) for _ in range(steps)),
            "DataLoader": lambda: (batch.to(device, non_blocking=True) for batch in stock),
            "loaderd, device=": lambda: direct,
            "loaderd, pin_memory=": lambda: (batch.to(device, non_blocking=True) for batch in pinned),
        }
        rates = []
        for name, batches in contenders.items():
            rates.append(rate := steps / epoch_seconds(batches, lambda batch: None, device))
            waiting = 1 - steps_alone_s / epoch_seconds(batches, step, device)
            print(f"{name:22}{rate * one_batch.nbytes / 1e9:8.2f}{rate:12,.0f}{rate / rates[0]:10.0%}{waiting:10.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gib", type=float, default=2, help="the data's size; it must fit in memory")
    parser.add_argument("--shape", type=int, nargs="+", default=[3, 224, 224], help="of a sample, in bytes")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--step-ms", type=float, default=30)
    parser.add_argument("--device", type=torch.device, default="cuda", help="'cpu' only tries the script out")
    parser.add_argument("--folder", help="where the data is written")
    options = parser.parse_args()
    if options.device.type != "cuda":
        print("Not a GPU: these figures say nothing about one.")
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name(options.device)}, torch {torch.__version__}, {options.workers} workers")
    else:
        parser.error("torch finds no GPU")

    steps = max(1, int(options.gib * 2**30 / (options.batch_size * math.prod(options.shape))))
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        write_rows(path := Path(folder) / "x.npy", steps * options.batch_size, options.shape)
        compare(path, steps, options)


if __name__ == "__main__":
    main()
