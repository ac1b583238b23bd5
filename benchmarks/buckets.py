"""loaderd against other ways to read npy-files from an S3 bucket that takes 30 ms longer to answer.

    make benchmark-buckets [ARGS="--rounds 3 --seconds 4 --delay-ms 30 --gib 0.3"]

The bucket is SeaweedFS on loopback, behind a proxy that adds the delay. Both share the CPUs with the loader, and may be
what limits it. So the table also has the requests, and the CPU time of the loader's own processes, for each sample.
A contestant with several settings is given its best.
"""

import argparse
import ctypes
import os
import signal
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from comparison import machine
from comparison.bucket_contestants import BOTO3, CACHED, CONNECTOR, CONTESTANTS, LITDATA, LOADERD, LOCAL, NpyObjects
from comparison.turns import PATIENCE_S, WARM_UP_SHARE, Hosts, take
from comparison.workloads import DATA, NpyFiles
from servers import s3
from servers.proxy import proxy_to

PR_SET_CHILD_SUBREAPER = 36
LEAST_SPEEDS = [(LOADERD, BOTO3, 4), (LOADERD, CONNECTOR, 4), (LOADERD, LITDATA, 1), (CACHED, LOCAL, 0.8)]


class Figures(NamedTuple):
    samples_per_s: float
    cpu_us: float  # for each sample
    requests: float  # for each sample


def family_cpu_s():
    """Of this process and all that descend from it, living or dead."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def turn(contestant, setting, workload, proxy, seconds):
    """As `timed_turn`. Requests count from the warm-up on, which for whole epochs begins with the second."""
    signal.alarm(int(2 * seconds) + PATIENCE_S)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that orphans, such as loaderd's gateway, still count
    in_epochs = contestant in (CACHED, LOCAL)
    unit = len(workload) if in_epochs else max(1, setting.get("workers", 1)) * workload.batch_size
    with closing(contestant.batches(workload, **setting)) as batches:
        take(batches, workload, 0, unit, starts_an_epoch=True)
        proxy.forget()
        warm_up = take(batches, workload, seconds * WARM_UP_SHARE, unit, in_epochs)
        cpu_s = family_cpu_s()
        taken = take(batches, workload, seconds, unit, in_epochs)
        cpu_us = (family_cpu_s() - cpu_s) / taken["samples"] * 1e6
        requests = proxy.counts().requests / (warm_up["samples"] + taken["samples"])
    return Figures(taken["samples_per_s"], cpu_us, requests)


def measure(contestants, local, options):
    """Each contestant's best setting and its figures, by name."""
    entries = [(contestant, setting, []) for contestant in contestants for setting in contestant.beyond_memory]
    for name in s3.inherited_variables():
        del os.environ[name]
    with ExitStack() as stack:
        endpoint = stack.enter_context(s3.seaweedfs())
        proxy = stack.enter_context(proxy_to(endpoint))
        os.environ |= s3.environment(proxy.url) | {"LITDATA_DISABLE_VERSION_CHECK": "1"}
        hosts = stack.enter_context(closing(Hosts()))
        workload = NpyObjects(local, s3.Bucket(s3.client_of(endpoint), local.name, proxy).upload(local.root))
        machine.cache(local.files())
        proxy.delay(options.delay_ms / 1000)
        for _ in range(options.rounds):
            for contestant, setting, turns in entries:
                os.sync()  # or a turn would pay for what the last one wrote
                turns.append(hosts.run(turn, contestant, setting, workload, proxy, options.seconds))
                print(f"{contestant.name} {setting}: {turns[-1].samples_per_s:,.0f}", file=sys.stderr)
    best = {contestant.name: None for contestant in contestants}
    for contestant, setting, turns in entries:
        figures = Figures(*map(median, zip(*turns, strict=True)))
        if not best[contestant.name] or figures > best[contestant.name][0]:
            best[contestant.name] = figures, setting
    return best


def report(best):
    """Prints the table, and returns whether all targets are met."""
    print(f"{'':<36}{'samples a second':>18}{'CPU, µs':>10}{'requests':>10}   setting")
    for name, (figures, setting) in best.items():
        print(f"{name:<36}{figures.samples_per_s:>18,.0f}{figures.cpu_us:>10,.0f}{figures.requests:>10.4g}   {setting}")
    met = [CACHED.name not in best or best[CACHED.name][0].requests == 0]
    for ours, theirs, least in LEAST_SPEEDS:
        if ours.name in best and theirs.name in best:
            speed = best[ours.name][0].samples_per_s / best[theirs.name][0].samples_per_s
            print(f"{ours.name} is {speed:.2f}x {theirs.name} (target: {least}x)")
            met.append(speed >= least)
    return all(met)


def main():
    peers = [contestant.peer for contestant in CONTESTANTS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=3, help="their median counts")
    parser.add_argument("--seconds", type=float, default=4, help="measured in each turn")
    parser.add_argument("--delay-ms", type=float, default=30)
    parser.add_argument("--gib", type=float, default=0.3, help="the data's size; three copies must fit in memory")
    parser.add_argument("--data", type=Path, default=DATA, help="kept for later runs")
    options = parser.parse_args()
    os.environ["XDG_CACHE_HOME"] = str(options.data.resolve() / "cache")
    local = NpyFiles.of_size(options.data.resolve(), options.gib).make()
    return int(not report(measure([it for it in CONTESTANTS if it.peer in options.only], local, options)))


if __name__ == "__main__":
    sys.exit(main())
