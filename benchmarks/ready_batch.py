"""Time next() on a batch that is ready, with device= and with pin_memory=, against the tests' stand-in for CUDA.

What the real calls into CUDA cost is not in it. The stand-in's time to start its copies is, and is also shown apart.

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


class TimedCuda(LateCuda):
    copying_s = 0.0

    def _to(self, *arguments, **keywords):
        began = time.perf_counter()
        tensor = super()._to(*arguments, **keywords)
        self.copying_s += time.perf_counter() - began
        return tensor


def next_times_ms(data, options, cuda, **keywords):
    """Return each call's time, and the stand-in's part of it."""
    times = []
    with ld.Loader(data, BATCH_SIZE, shuffle=True, num_workers=2, **keywords) as loader:
        batches = chain.from_iterable(repeat(loader))
        for _ in range(WARM_UP_STEPS + options.steps):
            began, cuda.copying_s = time.perf_counter(), 0.0
            batch = next(batches)
            times.append(((time.perf_counter() - began) * 1000, cuda.copying_s * 1000))
            time.sleep(options.step_ms / 1000)
            torch.cuda.synchronize()  # the stand-in makes its copies now
            del batch
    return zip(*times[WARM_UP_STEPS:], strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mb", type=float, default=150, help="the size of a batch")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--step-ms", type=float, default=200, help="long enough for the next batch to be ready")
    options = parser.parse_args()
    medians = []
    with tempfile.TemporaryDirectory() as folder, TimedCuda(poisons=False) as cuda:
        np.save(Path(folder, "x.npy"), np.ones((BATCHES * BATCH_SIZE, int(options.mb * 1e6 / BATCH_SIZE)), np.uint8))
        np.save(Path(folder, "y.npy"), np.arange(BATCHES * BATCH_SIZE))
        data = ld.dataset(x=ld.npy("x.npy").rows(), y=ld.npy("y.npy").rows(), root=folder)
        for keywords in {}, {"device": "cuda"}, {"pin_memory": True}:
            times, theirs = next_times_ms(data, options, cuda, **keywords)
            medians.append(median(times))
            typical = f"median {medians[-1]:.2f} ms, the stand-in's part {median(theirs):.2f} ms"
            print(f"{keywords!s:24} {typical}, 90th percentile {quantiles(times, n=10)[-1]:.2f} ms")
    sys.exit(f"The aim is under {LONGEST_NEXT_MS} ms." if max(medians) >= LONGEST_NEXT_MS else None)


if __name__ == "__main__":
    main()
