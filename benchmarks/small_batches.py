"""Batches of 32 rows of 64 bytes, where handing a batch over is nearly all of the work.

python benchmarks/small_batches.py [--rounds 3] [--seconds 1]
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median, quantiles

from comparison.contestants import LOADERD, STOCK
from comparison.turns import Hosts, timed_turn
from comparison.workloads import Field, NpyShards

ROWS = 400_000
STEP_S, STEPS = 1e-3, 2000  # a step that is long enough for the next batch to be ready
LEAST_BATCHES_A_SECOND = 5000
LONGEST_NEXT_US = 100


class SmallRows(NpyShards):
    name, batch_size = "small-rows", 32
    x = Field((16,), "float32")


def next_times_us(contestant, setting, workload):
    times = []
    with closing(contestant.batches(workload, **setting)) as batches:
        for _ in range(STEPS):
            time.sleep(STEP_S)
            began = time.perf_counter()
            next(batches)
            times.append((time.perf_counter() - began) * 1e6)
    return times[STEPS // 10 :]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="measured in each turn")
    options = parser.parse_args()
    entries = {f"DataLoader, {workers} workers": (STOCK, {"workers": workers}) for workers in (0, 1, 2, 4)}
    entries["loaderd"] = LOADERD, {}
    rates = {label: [] for label in entries}
    with tempfile.TemporaryDirectory() as folder, closing(Hosts()) as hosts:
        os.environ["XDG_CACHE_HOME"] = folder
        workload = SmallRows(Path(folder), ROWS).make()
        for _ in range(options.rounds):
            for label, (contestant, setting) in entries.items():
                [figures] = hosts.run(timed_turn, contestant, setting, workload, options.seconds).values()
                rates[label].append(figures["samples_per_s"] / workload.batch_size)
        times = hosts.run(next_times_us, LOADERD, {}, workload)

    for label, each in rates.items():
        print(f"{label:<22}{median(each):>8,.0f} batches a second ({min(each):,.0f} to {max(each):,.0f})")
    *theirs, ours = map(median, rates.values())
    print(f"target: {LEAST_BATCHES_A_SECOND:,} or more, and no fewer than DataLoader's best")
    typical, slow = median(times), quantiles(times, n=100)[-1]
    print(
        f"next() on a ready batch: median {typical:.0f} µs (target: under {LONGEST_NEXT_US}), 99% within {slow:.0f} µs"
    )
    return int(ours < max(LEAST_BATCHES_A_SECOND, *theirs) or typical >= LONGEST_NEXT_US)


if __name__ == "__main__":
    sys.exit(main())
