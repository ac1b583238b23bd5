"""loaderd with its defaults against DataLoader with 4 workers, when each open and each read takes 5 ms longer.

    python benchmarks/latency.py [--rounds 3] [--seconds 3] [--data DIR]

The data is compare.py's largest, so that a turn reads only a small part of it, and next to nothing twice.
See slow_files.py for what the delay needs.
"""

import argparse
import os
import sys
from contextlib import closing
from pathlib import Path
from statistics import median

from comparison import machine
from comparison.contestants import LOADERD, STOCK, TUNED
from comparison.turns import WARM_UP_SHARE, Hosts, timed_turn
from comparison.workloads import DATA, WORKLOADS
from slow_files import DELAY_MS, slow_files

WORKERS = 4
LEAST_SPEED = 10


def compare(source, view, hosts, seconds):
    machine.cache(source.files())  # so that the delay is the only one
    workload = type(source)(view, len(source))
    workload.asks_ahead = True
    entries = (STOCK, {"workers": WORKERS}), (TUNED, {"workers": WORKERS}), (LOADERD, {})
    return [hosts.run(timed_turn, who, how, workload, seconds)[who.name]["samples_per_s"] for who, how in entries]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["npy-files", "npy-shards"])
    parser.add_argument("--rounds", type=int, default=3, help="their median counts")
    parser.add_argument("--seconds", type=float, default=3, help="measured in each turn")
    parser.add_argument("--delay-ms", type=float, default=DELAY_MS)
    parser.add_argument("--gib", type=float, default=4, help="a workload's size; it must fit in memory")
    parser.add_argument("--data", type=Path, default=DATA, help="kept for later runs")
    options = parser.parse_args()
    os.environ["XDG_CACHE_HOME"] = str(options.data.resolve() / "cache")
    sources = [WORKLOADS[name].of_size(options.data, options.gib).make() for name in options.workloads]
    print(f"{'samples a second':<16}{'DataLoader':>12}{'tuned':>9}{'loaderd':>9}{'speed':>8}   target")
    speeds = []
    with slow_files(options.data, options.delay_ms) as view, closing(Hosts()) as hosts:
        for source in sources:
            rounds = [compare(source, view, hosts, options.seconds) for _ in range(options.rounds)]
            stock, tuned, ours = map(median, zip(*rounds, strict=True))
            if max(stock, tuned, ours) * options.seconds * (1 + WARM_UP_SHARE) > len(source):
                sys.exit(f"FAILED: a turn read {source.name} twice, without delay; pass more --gib or fewer --seconds")
            speeds.append(ours / stock)
            rates = f"{stock:>12,.0f}{tuned:>9,.0f}{ours:>9,.0f}"
            print(f"{source.name:<16}{rates}{speeds[-1]:>7.1f}x   {LEAST_SPEED}x DataLoader", flush=True)
    return int(min(speeds) < LEAST_SPEED)


if __name__ == "__main__":
    sys.exit(main())
