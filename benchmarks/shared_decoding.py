"""Four jobs with different seeds on one `loaderd serve`: is their audio decoded once, or four times?

    python benchmarks/shared_decoding.py [--clips 1000] [--data DIR]

It compares the CPU time of the daemon and its workers. With the cache, a second epoch only copies clips into batches,
so what the first epoch costs beyond that is the decoding.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from comparison import machine
from comparison.workloads import DATA, Audio

import loaderd as ld

JOBS = 4
MOST_DECODINGS = 1.5


@contextmanager
def service(root):
    with tempfile.TemporaryDirectory() as address:
        command = ["serve", "--address", address, "--root", root, "--log-level", "warning"]
        with subprocess.Popen([sys.executable, "-m", "loaderd", *command]) as daemon:
            try:
                yield address, psutil.Process(daemon.pid)
            finally:
                daemon.terminate()


def cpu_seconds(daemon):
    """Of the workers that have ended too."""
    return sum(sum(process.cpu_times()[:4]) for process in [daemon, *daemon.children(recursive=True)])


def open_job(workload, address, cache, seed):
    keywords = {"seed": seed, "address": address, "cache": cache, "pad": workload.pad, "framework": "numpy"}
    return ld.Loader(workload.declare(), workload.batch_size, shuffle=True, **keywords)


def take_epoch(workload, loader):
    numbers = []
    for batch in loader:
        assert workload.is_right(batch["x"], batch["y"]), "a batch holds wrong values"
        numbers.extend(batch["y"])
    assert np.array_equal(np.sort(numbers), np.arange(len(workload))), "an epoch is no permutation"


def epoch_costs(workload, primer, jobs, cache):
    """The CPU seconds of a first and a second epoch of all jobs together, on a fresh daemon."""
    costs = []
    with service(workload.root.parent) as (address, daemon), ExitStack() as stack:
        with open_job(primer, address, cache, 0) as loader:  # other clips, on which the workers import their libraries
            take_epoch(primer, loader)
        trainers, before = stack.enter_context(ThreadPoolExecutor(jobs)), cpu_seconds(daemon)
        loaders = [stack.enter_context(open_job(workload, address, cache, seed)) for seed in range(jobs)]
        for _ in range(2):
            list(trainers.map(partial(take_epoch, workload), loaders))
            costs.append(cpu_seconds(daemon) - before - sum(costs))
    print(f"{jobs:>4}{'on' if cache else 'off':>7}{costs[0]:>15.2f} s{costs[1]:>15.2f} s", flush=True)
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clips", type=int, default=1000)
    parser.add_argument("--data", type=Path, default=DATA, help="kept for later runs")
    options = parser.parse_args()
    folder = options.data.resolve()
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    workload, primer = Audio(folder, options.clips).make(), Audio(folder / "primer", 4 * Audio.batch_size).make()
    machine.cache(workload.files())
    len(workload.declare())  # saves the index

    print(f"jobs{'cache':>7}{'CPU, 1st epoch':>17}{'CPU, 2nd epoch':>17}")
    one, one_copying = epoch_costs(workload, primer, 1, cache=True)
    shared, copying = epoch_costs(workload, primer, JOBS, cache=True)
    apart, _ = epoch_costs(workload, primer, JOBS, cache=False)
    print(f"{JOBS} jobs cost {shared / one:.2f} times one job's CPU; with cache=False, {apart / one:.2f} times")
    if (decoding := one - one_copying) < one / 4:
        sys.exit("FAILED: the second epoch was hardly cheaper than the first, so the cache did not hold the clips")
    decodings, decodings_apart = (shared - copying) / decoding, (apart - copying) / decoding
    print(
        f"without the copying: {decodings:.2f} times (target: about 1); with cache=False, {decodings_apart:.2f} times"
    )
    return int(decodings > MOST_DECODINGS)


if __name__ == "__main__":
    sys.exit(main())
