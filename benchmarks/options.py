"""What each option costs on small batches from memory, as a share of the plain loader's rate.

python benchmarks/options.py [--rounds 5] [--seconds 1] [--rows 350000] [--batch-size 128] [--row-bytes 3072]
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from torch.utils.data import RandomSampler

import loaderd as ld

SHARDS = 8
LEAST_SHARES = {"on_error": 0.6, "timeout": 0.6, "pad": 0.6, "sampler": 0.3, "transform": 0.12}


def make_dataset(folder, rows, row_bytes):
    random = np.random.default_rng(0)
    for shard, labels in enumerate(np.array_split(np.arange(rows), SHARDS)):
        np.save(folder / f"x_{shard}.npy", random.integers(256, size=(len(labels), row_bytes), dtype="uint8"))
        np.save(folder / f"y_{shard}.npy", labels)
    return ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=folder)


def keywords_by_option(dataset):
    return {
        "plain": {"shuffle": True},
        "on_error": {"shuffle": True, "on_error": "skip"},
        "timeout": {"shuffle": True, "timeout": 60},
        "pad": {"shuffle": True, "pad": 0},
        "sampler": {"sampler": RandomSampler(dataset)},
        "transform": {"shuffle": True, "transform": lambda sample: sample},
    }


def samples_per_second(loader, seconds):
    """Time whole epochs, so that starting each one counts."""
    began, samples = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        samples += sum(len(batch["y"]) for batch in loader)
    return samples / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    parser.add_argument("--seconds", type=float, default=1, help="measured in each turn")
    parser.add_argument("--rows", type=int, default=350_000)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--row-bytes", type=int, default=3072)
    parser.add_argument("--only", nargs="*", choices=LEAST_SHARES, default=LEAST_SHARES, help="beside the plain loader")
    options = parser.parse_args()
    with ExitStack() as stack:
        os.environ["XDG_CACHE_HOME"] = folder = stack.enter_context(tempfile.TemporaryDirectory())
        dataset = make_dataset(Path(folder), options.rows, options.row_bytes)
        loaders = {
            name: stack.enter_context(ld.Loader(dataset, options.batch_size, **keywords))
            for name, keywords in keywords_by_option(dataset).items()
            if name in ("plain", *options.only)
        }
        _, *rounds = (
            {name: samples_per_second(loader, options.seconds) for name, loader in loaders.items()}
            for _ in range(1 + options.rounds)
        )

    shares = {name: median(rates[name] / rates["plain"] for rates in rounds) for name in loaders}
    for name, share in shares.items():
        target = f" (target: {LEAST_SHARES[name]})" if name in LEAST_SHARES else ""
        print(f"{name:<10}{median(rates[name] for rates in rounds):>12,.0f} samples a second  {share:.2f}{target}")
    return int(any(share < LEAST_SHARES.get(name, 1) for name, share in shares.items()))


if __name__ == "__main__":
    sys.exit(main())
