"""A transform that leaks 1 MB a sample: do the workers stay within their limit, and does the rate hold?

python benchmarks/leak.py [--samples 50000] [--limit 100MB] [--workers 2]
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import loaderd as ld
from loaderd.system.sizes import parse_bytes

LEAK_BYTES = 10**6
BATCH_SIZE = 20
LEAST_RATE = 0.9  # of the last tenth, against the first

kept = []


def leaky(sample):
    kept.append(np.ones(LEAK_BYTES, np.uint8))
    memory = psutil.Process().memory_info()
    return {"y": sample["y"], "private_bytes": memory.rss - memory.shared}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=50_000)
    parser.add_argument("--limit", type=parse_bytes, default="100MB")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder) / "y.npy", np.arange(arguments.samples))
        data = ld.dataset(y=ld.npy("y.npy").rows(), root=folder)
        keywords = {"num_workers": arguments.workers, "max_worker_growth": arguments.limit, "framework": "numpy"}
        with ld.Loader(data, BATCH_SIZE, transform=leaky, **keywords) as loader:
            times, batches = zip(*((time.perf_counter(), batch) for batch in loader), strict=True)
            restarts = loader.stats().worker_restarts

    numbers, private = (np.concatenate([batch[name] for batch in batches]) for name in ("y", "private_bytes"))
    tenths = np.linspace(0, len(times) - 1, 11).astype(int)
    rates = [(b - a) * BATCH_SIZE / (times[b] - times[a]) for a, b in itertools.pairwise(tenths)]
    # Growth counts from the end of a worker's first batch, and is checked between batches.
    grown, allowed = np.ptp(private), arguments.limit + 2 * BATCH_SIZE * LEAK_BYTES
    is_whole = np.array_equal(numbers, np.arange(arguments.samples))
    print(f"{len(numbers):,} samples, {'each once and in order' if is_whole else 'WRONG'}; {restarts} workers replaced")
    print(f"largest growth {grown / 1e6:.0f} MB; the limit and two batches are {allowed / 1e6:.0f} MB")
    print("samples a second, by tenth:", *(f"{rate:,.0f}" for rate in rates))
    print(f"last tenth against first: {rates[-1] / rates[0]:.2f}")
    return 0 if is_whole and grown <= allowed and rates[-1] >= LEAST_RATE * rates[0] else 1


if __name__ == "__main__":
    sys.exit(main())
