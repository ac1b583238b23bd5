"""Is audio decoded once, or four times, by four jobs on one `loaderd serve` and by four ranks with private daemons?

    python benchmarks/shared_decoding.py [--only jobs|ranks|transform] [--clips 1000] [--data DIR]

It compares the CPU time of the daemons and their workers. The jobs have different seeds. With the cache, their second
epoch only copies clips into batches, so what the first costs beyond that is the decoding. The ranks divide three epochs
among them, from an empty scan cache. What starting them takes is measured on a few other clips, and shown apart.
"""

import argparse
import multiprocessing
import os
import resource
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

JOBS = RANKS = 4
RANK_EPOCHS = 3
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


def identity(sample):
    return sample


def run_rank(workload, transform, rank, ranks, step, results):
    """Report each epoch's samples, and the CPU seconds of this rank's daemon, indexer and workers."""
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks)
    place = {"rank": rank, "world_size": ranks, "equal_steps": False}
    keywords = {"transform": transform, "pad": workload.pad, "framework": "numpy", **place}
    epochs = [[] for _ in range(RANK_EPOCHS)]
    step.wait()
    with ld.Loader(workload.declare(), workload.batch_size, shuffle=True, **keywords) as loader:
        for numbers in epochs:
            for batch in loader:
                assert workload.is_right(batch["x"], batch["y"]), "a batch holds wrong values"
                numbers.extend(batch["y"].tolist())
            step.wait()
    results.put((epochs, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])))


def ranks_cost(workload, transform, ranks):
    """The CPU seconds of all ranks' daemons and workers, from their start to their end."""
    context = multiprocessing.get_context("fork")
    step, results = context.Barrier(ranks), context.Queue()
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        arguments = [(workload, transform, rank, ranks, step, results) for rank in range(ranks)]
        trainers = [context.Process(target=run_rank, args=each) for each in arguments]
        for trainer in trainers:
            trainer.start()
        epochs, costs = zip(*(results.get(timeout=600) for _ in trainers), strict=True)
        for trainer in trainers:
            trainer.join()
    for parts in zip(*epochs, strict=True):
        assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(len(workload))), "an epoch is no permutation"
    return sum(costs)


def compare_ranks(workload, primer, transform):
    """Return how many times one rank's CPU time the ranks take, beyond their start."""
    print(f"ranks{'transform':>11}{'CPU, all':>11}{'start':>9}{'the rest':>11}")
    totals, rests = [], []
    for ranks in (1, RANKS):
        start, total = ranks_cost(primer, transform, ranks), ranks_cost(workload, transform, ranks)
        totals.append(total)
        rests.append(total - start)
        print(
            f"{ranks:>5}{'yes' if transform else 'no':>11}{total:>9.2f} s{start:>7.2f} s{rests[-1]:>9.2f} s", flush=True
        )
    ratio = rests[1] / rests[0]
    print(f"{RANKS} ranks cost {ratio:.2f} times one rank's CPU; with their start, {totals[1] / totals[0]:.2f} times")
    return ratio


def compare_jobs(workload, primer):
    """Return how many times the jobs decode each clip."""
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
    return decodings


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["jobs", "ranks", "transform"])
    parser.add_argument("--clips", type=int, default=1000)
    parser.add_argument("--data", type=Path, default=DATA, help="kept for later runs")
    options = parser.parse_args()
    folder = options.data.resolve()
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    workload, primer = Audio(folder, options.clips).make(), Audio(folder / "primer", 4 * Audio.batch_size).make()
    tiny = Audio(folder / "primer", 2 * RANKS).make()
    machine.cache(workload.files())
    comparisons = {
        "jobs": partial(compare_jobs, workload, primer),
        "ranks": partial(compare_ranks, workload, tiny, None),
        "transform": partial(compare_ranks, workload, tiny, identity),
    }
    ratios = [compare() for name, compare in comparisons.items() if options.only in (None, name)]
    return int(max(ratios) > MOST_DECODINGS)


if __name__ == "__main__":
    sys.exit(main())
