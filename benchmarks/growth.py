"""What do ten times the files, HDF5 keys or rows cost? And is epoch 20 as fast as epoch 2?

    python benchmarks/growth.py [--rounds 3] [--scale 1] [--data DIR] [--data-only]

Samples are tiny, so that only their number matters, and all data is in memory. The index is built from nothing, in one
process. The Loader then starts with that index saved, and its rate is taken after an epoch. Each figure is the median
of the rounds.
"""

import argparse
import math
import os
import resource
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil
from comparison import machine
from comparison.contestants import LOADERD
from comparison.turns import Hosts, take
from comparison.workloads import DATA, Field, H5Keys, NpyFiles, NpyShards, NpyTinyRows

from loaderd.protocol.parcel import parcel_bytes

GROWTH, EPOCHS = 10, 20
MB = 1e6
TINY = Field((16,), "float32")
TARGETS = {"samples/s": "about 1x", "disk bytes a sample": "none, or the kernel has dropped cached files"}


class Files(NpyFiles):
    name, x, y = "tiny-files", TINY, TINY


class Keys(H5Keys):
    name, x, y = "tiny-keys", TINY, TINY


class Rows(NpyShards):
    name, x = "tiny-rows", TINY


SMALLER = {Files: 10_000, Keys: 2000, Rows: 500_000}  # samples, each of two files, keys or rows


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def costs(contestant, workload):
    machine.cache(workload.files())
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        began, peak = time.perf_counter(), peak_bytes()
        index = workload.declare()._local().index
        figures = {
            "indexing, s": time.perf_counter() - began,
            "indexing, peak MB": (peak_bytes() - peak) / MB,
            "index, MB": len(parcel_bytes(index)) / MB,
        }
        with closing(contestant.batches(workload)) as batches:
            began = time.perf_counter()
            next(batches)
            figures["first batch, s"] = time.perf_counter() - began
            take(batches, workload, 1, len(workload))
            later = take(batches, workload, 2, 1)
            figures |= {"samples/s": later["samples_per_s"], "disk bytes a sample": later["disk_bytes"]}
            [daemon] = psutil.Process().children()
            [fork_server] = daemon.children()
            for role, processes in ("daemon", [daemon]), ("largest worker", fork_server.children()):
                memories = [process.memory_info() for process in processes]
                figures[f"{role}, private MB"] = max(memory.rss - memory.shared for memory in memories) / MB
    return figures


def epoch_rates(contestant, workload):
    with (
        tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"],
        closing(contestant.batches(workload)) as batches,
    ):
        return [take(batches, workload, 0, len(workload))["samples_per_s"] for _ in range(EPOCHS)]


def report_growth(hosts, workloads, rounds):
    sizes = list(zip(*([hosts.run(costs, LOADERD, each) for each in workloads] for _ in range(rounds)), strict=True))
    print(f"\n{workloads[0].name + ', in all':<28}" + "".join(f"{2 * len(each):>14,}" for each in workloads))
    for name in sizes[0][0]:
        small, large = (median(figures[name] for figures in size) for size in sizes)
        digits = 0 if small > 1000 else 3
        ratio, target = f"{large / small:.2f}x" if small else "", TARGETS.get(name, f"at most {GROWTH}x")
        print(f"{name:<28}{small:>14,.{digits}f}{large:>14,.{digits}f}{ratio:>9}   target: {target}", flush=True)


def report_epochs(hosts, workload, rounds):
    machine.cache(workload.files())
    runs = [hosts.run(epoch_rates, LOADERD, workload) for _ in range(rounds)]
    second, last = (median(rates[epoch - 1] for rates in runs) for epoch in (2, EPOCHS))
    rates = f"{second:,.0f} samples/s in epoch 2, {last:,.0f} in epoch {EPOCHS}"
    print(f"{workload.name}: {rates}: {last / second:.2f}x   target: about 1x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=DATA, help="kept for later runs")
    parser.add_argument("--data-only", action="store_true", help="make the data, and stop")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    options = parser.parse_args()
    folder, pairs = options.data.resolve(), []
    repeated = [kind.of_size(folder, gib=options.scale).make() for kind in (NpyFiles, NpyTinyRows)]
    for kind, samples in SMALLER.items():
        count = math.ceil(samples * options.scale / kind.group) * kind.group
        pairs.append([kind(folder, count).make(), kind(folder, GROWTH * count).make()])
    if options.data_only:
        return
    with closing(Hosts()) as hosts:
        for workload in repeated:
            report_epochs(hosts, workload, options.rounds)
        for pair in pairs:
            report_growth(hosts, pair, options.rounds)


if __name__ == "__main__":
    main()
