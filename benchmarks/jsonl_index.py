"""What does it cost to index ten million lines of JSONL?

    python benchmarks/jsonl_index.py [--lines 10000000] [--files 1] [--rounds 3] [--data DIR] [--data-only]

The lines have about 120 bytes, and are in the page cache. Each round builds the index in a fresh process, first from
nothing and then in another with the scan saved. Peak memory is all of that process's, with Python and its imports, and
that of the largest child that it has had. Each figure is the median of the rounds.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from comparison import machine
from comparison.contestants import LOADERD
from comparison.turns import Hosts
from comparison.workloads import DATA, Workload

import loaderd as ld
from loaderd.protocol.parcel import parcel_bytes

MB = 1e6
TARGETS = {"seconds": "under 15 for ten million", "index bytes a line": "at most 16", "peak MB": "under 500"}
WITHOUT_TORCH = LOADERD._replace(library="loaderd")  # whose memory would count


class Lines(Workload):
    """Objects with a number and a text."""

    sizes = 15  # of the texts

    def __init__(self, folder, count, parts):
        self.name, self.parts = f"jsonl-in-{parts}", parts
        super().__init__(folder, count)

    def text(self, number):
        return "lorem ipsum " * (1 + number % self.sizes)

    def write(self, root, random):
        texts = [json.dumps(self.text(number)) for number in range(self.sizes)]
        for part, numbers in enumerate(np.array_split(np.arange(self.count), self.parts)):
            with (root / f"part-{part}.jsonl").open("w") as file:
                file.writelines(f'{{"id": {n}, "text": {texts[n % self.sizes]}}}\n' for n in numbers.tolist())

    def declare(self):
        return ld.dataset(text=ld.jsonl("part-{n}.jsonl", "text").rows(), root=self.root)


def costs(contestant, workload, cache_folder):
    os.environ["XDG_CACHE_HOME"] = cache_folder
    began, dataset = time.perf_counter(), workload.declare()
    index = dataset._local().index
    seconds = time.perf_counter() - began
    peak_kib = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    if len(dataset) != len(workload) or dataset[-1]["text"] != workload.text(len(workload) - 1):
        raise ValueError("the index is wrong")
    return {
        "seconds": seconds,
        "index bytes a line": len(parcel_bytes(index)) / len(workload),
        "peak MB": (peak_kib << 10) / MB,
    }


def cold_and_warm(hosts, workload):
    machine.cache(workload.files())
    with tempfile.TemporaryDirectory() as cache_folder:
        return [hosts.run(costs, WITHOUT_TORCH, workload, cache_folder) for _ in range(2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lines", type=int, default=10_000_000)
    parser.add_argument("--files", type=int, default=1, help="among which the lines are divided")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=DATA, help="kept for later runs")
    parser.add_argument("--data-only", action="store_true", help="make the data, and stop")
    options = parser.parse_args()
    if not 0 < options.files <= options.lines or options.rounds < 1:
        parser.error("rounds and files must be positive, and each file needs a line")
    workload = Lines(options.data.resolve(), options.lines, options.files).make()
    if options.data_only:
        return
    with closing(Hosts()) as hosts:
        runs = list(zip(*(cold_and_warm(hosts, workload) for _ in range(options.rounds)), strict=True))
    title = f"{len(workload):,} lines, {sum(map(os.path.getsize, workload.files())) / MB:,.0f} MB"
    print(f"{title:<28}{'from nothing':>14}{'scan saved':>14}")
    for name, target in TARGETS.items():
        cold, warm = (median(figures[name] for figures in run) for run in runs)
        print(f"{name:<28}{cold:>14,.2f}{warm:>14,.2f}   target: {target}")


if __name__ == "__main__":
    main()
