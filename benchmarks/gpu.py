"""Feed real models on a GPU by loaderd, by DataLoader, and by the limit: a bare copy of one pinned batch.

It prints the table for docs/gpu.md. `make gpu-check` runs it with --test.
To try the script out without one: python benchmarks/gpu.py --device cpu --shrink 64 --seconds 0.1 --rounds 1
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

import loaderd as ld

CLASSES = 10
TESTS = Path(__file__).parent.parent / "tests" / "client" / "devices" / "test_gpu.py"
TEST_NEEDS = {"pytest": "pytest", "pytest_timeout": "pytest-timeout", "hypothesis": "hypothesis", "psutil": "psutil"}
WARM_UP_SHARE = 0.3  # of each timing, spent first and not counted: it uses up what was read ahead meanwhile
BARE, STOCK = "bare pinned copy", "DataLoader"


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.main = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.main(x) + self.shortcut(x)).relu()


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.LSTM(8, 256, num_layers=2, batch_first=True), nn.Linear(256, CLASSES)

    def forward(self, x):
        return self.head(self.layers(x)[0][:, -1])


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def resnet18():
    layers = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs, stride in (64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2):
        layers += Residual(inputs, outputs, stride), Residual(outputs, outputs, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES))


class Workload(NamedTuple):
    model_name: str
    make_model: object
    batch_size: int
    shape: tuple
    dtype: str
    batches: int  # in the dataset


WORKLOADS = {
    "large": Workload("ResNet-18", resnet18, 256, (3, 224, 224), "uint8", 48),
    "small": Workload("ResNet-18", resnet18, 128, (3, 32, 32), "uint8", 1024),
    "sequences": Workload("LSTM", Lstm, 128, (96, 8), "float32", 1024),
}


class Rows(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.x, self.y = np.asarray(np.load(folder / "x.npy", mmap_mode="c")), np.load(folder / "y.npy").tolist()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return torch.from_numpy(self.x[index]), self.y[index]


def write_rows(folder, work):
    random, count = np.random.default_rng(0), work.batches * work.batch_size
    rows = np.lib.format.open_memmap(folder / "x.npy", "w+", work.dtype, (count, *work.shape))
    batches = rows.reshape(work.batches, work.batch_size, *work.shape)
    batches[:] = random.integers(256, size=batches.shape[1:], dtype=np.uint8)
    np.save(folder / "y.npy", random.integers(CLASSES, size=count))


def training_step(model, device):
    """Return a step of SGD, in mixed precision on a GPU. Like a well-written loop, it never waits for its loss."""
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=1e-4, momentum=0.9)

    def step(x, y):
        with torch.autocast("cuda", enabled=device.type == "cuda"):
            loss = nn.functional.cross_entropy(model(x / 255), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def batches_per_second(batches, step, seconds, device):
    """Take batches for about this long, and count the time until the GPU has finished with them."""
    for duration in WARM_UP_SHARE * seconds, seconds:
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < duration:
            step(*next(batches))
            count += 1
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return count / (time.perf_counter() - start)


def open_routes(folder, work, options, loaders):
    """Return an endless iterator of batches on the device for each route. `loaders` closes them."""
    device, is_gpu, rows = options.device, options.device.type == "cuda", Rows(folder)
    common = {"batch_size": work.batch_size, "num_workers": options.workers}

    def moved(batches):
        return ([tensor.to(device, non_blocking=True, copy=True) for tensor in batch] for batch in batches)

    def epochs(dtype=None, **keywords):
        data = ld.dataset(x=ld.npy("x.npy", dtype=dtype).rows(), y=ld.npy("y.npy").rows(), root=folder)
        loader = loaders.enter_context(ld.Loader(data, shuffle=True, output=("x", "y"), **common, **keywords))
        return chain.from_iterable(repeat(loader))

    one_batch = next(iter(DataLoader(rows, work.batch_size, pin_memory=is_gpu)))
    endless = RandomSampler(rows, num_samples=2**40)  # which spares DataLoader its pause between epochs
    routes = {
        BARE: moved(repeat(one_batch)),
        STOCK: moved(DataLoader(rows, sampler=endless, pin_memory=is_gpu, **common)),
        "`device=`": epochs(device=device),
        "`pin_memory=True`": moved(epochs(pin_memory=True)),
    }
    loaders.callback(routes[STOCK].close)
    return routes | ({"`device=`, `dtype=float32`": epochs("float32", device=device)} if work.dtype == "uint8" else {})


def measure(routes, step, options):
    """Return each route's median rate with no model, and the median share of its speed that the model loses to it.

    The routes take turns, so that a GPU that slows down as it heats up slows all of them.
    """
    seconds, device = options.seconds, options.device
    resident, rates, losses = repeat(next(routes[BARE])), defaultdict(list), defaultdict(list)
    step(*next(resident))  # cuDNN chooses its kernels
    for batches in routes.values():  # workers start, and slots grow and are pinned
        batches_per_second(batches, lambda x, y: None, 2 * seconds, device)
    for _ in range(options.rounds):
        alone = batches_per_second(resident, step, 2 * seconds, device)
        for name, batches in routes.items():
            rates[name].append(batches_per_second(batches, lambda x, y: None, seconds, device))
            losses[name].append(1 - batches_per_second(batches, step, 2 * seconds, device) / alone)
    return alone, {name: (statistics.median(rates[name]), statistics.median(losses[name])) for name in routes}


def print_rows(work, options):
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, ExitStack() as loaders:
        write_rows(Path(folder), work)
        routes = open_routes(Path(folder), work, options, loaders)
        alone, results = measure(routes, training_step(work.make_model(), options.device), options)
    size = work.batch_size * math.prod(work.shape) * np.dtype(work.dtype).itemsize
    label = f"{work.model_name}, {1000 / alone:.1f} ms a step; {work.batch_size} x {work.shape} {work.dtype}"
    for name, (rate, loss) in results.items():
        ratios = f"{rate / results[BARE][0]:.0%} | {rate / results[STOCK][0]:.1f}x"
        print(f"| {label} | {name} | {rate:,.0f} | {rate * size / 1e9:.2f} | {ratios} | {loss:.1%} |", flush=True)
        label = ""


def run_tests():
    """Run the tests that need a GPU, and return what went wrong, if anything."""
    if missing := [package for module, package in TEST_NEEDS.items() if not find_spec(module)]:
        return f"The tests were not run. They need: {sys.executable} -m pip install {' '.join(missing)}"
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-ra", "--timeout=40", "--maxfail=3", TESTS]
    return "The tests failed; their output is above the table." if subprocess.run(command).returncode else None


def main():
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--workers", type=int, default=max(1, min(8, cores - 2)), help="of each loader")
    parser.add_argument("--seconds", type=float, default=0.8, help="of one timing; twice that with the model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shrink", type=int, default=1, help="divides each batch size, for a small GPU")
    parser.add_argument("--device", type=torch.device, default="cuda", help="'cpu' only tries the script out")
    parser.add_argument("--folder", help="where up to 2 GB of data is written")
    parser.add_argument("--test", action="store_true", help="first run the tests marked gpu")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        sys.exit(f"No GPU: torch {torch.__version__} in {sys.executable} finds none. Nothing was tested or measured.")

    failure = run_tests() if options.test else None
    torch.backends.cudnn.benchmark = True
    is_gpu = options.device.type == "cuda"
    name = torch.cuda.get_device_name(options.device) if is_gpu else "NOT A GPU, so these figures say nothing about one"
    print(f"{name}; torch {torch.__version__}; {cores} cores; {options.workers} workers\n")
    print("| Model and batch | Route | Batches/s | GB/s | Of the bare copy | Against DataLoader | Waiting |")
    print("|---|---|--:|--:|--:|--:|--:|", flush=True)
    for work in map(WORKLOADS.get, options.workloads):
        print_rows(work._replace(batch_size=max(2, work.batch_size // options.shrink)), options)
    sys.exit(failure)


if __name__ == "__main__":
    main()
