"""Time next() on a batch that is ready, with device= and with pin_memory=, against the tests' stand-in for CUDA.

This is loaderd's own share of the time. What the real calls into CUDA cost is not in it.

python benchmarks/ready_batch.py [--mb 150] [--steps 30]
"""

import argparse
import sys
import tempfile
import time
from itertools import chain, repeat
from pathlib import Path
from statistics import median, quantiles

import numpy as np
import torch

import loaderd as ld

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from late_cuda import LateCuda

BATCH_SIZE, BATCHES = 100, 3
WARM_UP_STEPS = 8
LONGEST_NEXT_MS = 1


def next_times_ms(data, options, **keywords):
    times = []
    with ld.Loader(data, BATCH_SIZE, shuffle=True, num_workers=2, **keywords) as loader:
        batches = chain.from_iterable(repeat(loader))
        for _ in range(WARM_UP_STEPS + options.steps):
            began = time.perf_counter()
            batch = next(batches)
            times.append((time.perf_counter() - began) * 1000)
            time.sleep(options.step_ms / 1000)
            torch.cuda.synchronize()  # the stand-in makes its copies now
            del batch
    return times[WARM_UP_STEPS:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mb", type=float, default=150, help="the size of a batch")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--step-ms", type=float, default=200, help="long enough for the next batch to be ready")
    options = parser.parse_args()
    medians = []
    with tempfile.TemporaryDirectory() as folder, LateCuda(poisons=False):
        np.save(Path(folder, "x.npy"), np.ones((BATCHES * BATCH_SIZE, int(options.mb * 1e6 / BATCH_SIZE)), np.uint8))
        np.save(Path(folder, "y.npy"), np.arange(BATCHES * BATCH_SIZE))
        data = ld.dataset(x=ld.npy("x.npy").rows(), y=ld.npy("y.npy").rows(), root=folder)
        for keywords in {}, {"device": "cuda"}, {"pin_memory": True}:
            medians.append(median(times := next_times_ms(data, options, **keywords)))
            print(f"{keywords!s:24} median {medians[-1]:.2f} ms, 90th percentile {quantiles(times, n=10)[-1]:.2f} ms")
    sys.exit(f"The aim is under {LONGEST_NEXT_MS} ms." if max(medians) >= LONGEST_NEXT_MS else None)


if __name__ == "__main__":
    main()
