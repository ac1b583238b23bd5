"""One daemon, and jobs that come and go. Its memory, descriptors and throughput must stay flat.

The jobs are paced, and check every byte. Half leave cleanly and half by SIGKILL. Afterwards as many equal jobs race
without pauses, and their rates must agree. Exits 1 if a limit is passed.
"""

import argparse
import itertools
import math
import os
import random
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from checked_job import BATCH, SAMPLES, Service, Trainer, wait_for, write_data, write_heavy_data

DRIFT_LIMIT = 0.1  # from the second quarter of the run to the last; the first is the warm-up
SPREAD_LIMIT = 0.2  # from the slowest of equal jobs to the fastest
QUARTERS = 4


def measure(service):
    status, daemon = wait_for(service.status, "a status"), psutil.Process(service.process.pid)
    workers = [psutil.Process(worker["pid"]) for worker in status["workers"]]
    return {
        "daemon MB": daemon.memory_info().rss / 1e6,
        "daemon descriptors": daemon.num_fds(),
        "workers' own MB": sum(worker["memory_bytes"] for worker in status["workers"]) / 1e6,
        "workers' descriptors": sum(worker.num_fds() for worker in workers),
        "rings and indexes MB": status["memory"]["used_bytes"] / 1e6,
        "samples/s": sum(job["samples_per_second"] for job in status["jobs"]),
    }


def churn(service, start, options):
    """Returns a measurement for each second."""
    lives, measurements = random.Random(0), []

    def arrival():
        return start("--step-s", options.step_s), time.monotonic() + options.life_s * lives.uniform(0.5, 1.5)

    jobs = [arrival() for _ in range(options.jobs)]
    wait_for(lambda: all(trainer.batches for trainer, _ in jobs), "the first jobs to begin")
    end = time.monotonic() + options.minutes * 60
    while time.monotonic() < end:
        time.sleep(1)
        for at, (trainer, leaves_at) in enumerate(jobs):
            if trainer.batches and time.monotonic() > leaves_at:
                trainer.end(lives.choice([signal.SIGTERM, signal.SIGKILL]))
                jobs[at] = arrival()
        measurements.append(measure(service))
    for trainer, _ in jobs:
        trainer.end()
    return measurements


def race(service, start, options):
    """Returns each job's samples a second, and the share of their time that they waited for the daemon."""
    write_heavy_data(service.folder / "data")  # or the race would test the kernel's scheduler, not the daemon's
    trainers = [start("--heavy") for _ in range(options.jobs)]
    wait_for(lambda: all(trainer.batches for trainer in trainers), "the jobs to begin")
    # Those that began first are charged for filling the decoded cache, so until then the jobs are not equal.
    warm = [trainer.batches + SAMPLES // BATCH for trainer in trainers]
    wait_for(lambda: all(t.batches >= count for t, count in zip(trainers, warm, strict=True)), "an epoch of each job")
    before = [trainer.batches for trainer in trainers]
    time.sleep(options.race_s)
    rates = [BATCH * (t.batches - earlier) / options.race_s for t, earlier in zip(trainers, before, strict=True)]
    waiting = median(job["wait_fraction"] for job in wait_for(service.status, "a status")["jobs"])
    for trainer in trainers:
        trainer.end()
    return rates, waiting


def change(before, after):
    if not before:
        return math.inf if after else 0
    return after / before - 1


def report_drift(measurements):
    if len(measurements) < QUARTERS:
        raise SystemExit("FAILED: the run was too short to show a drift; pass more --minutes")
    span, is_flat = len(measurements) // QUARTERS, True
    print("The median of each quarter of the run:")
    for name in measurements[0]:
        medians = [median(m[name] for m in measurements[q * span : (q + 1) * span]) for q in range(QUARTERS)]
        drift = change(medians[1], medians[-1])
        is_flat &= abs(drift) <= DRIFT_LIMIT
        print(f"  {name:22}" + "".join(f"{value:10,.1f}" for value in medians) + f"{drift:+9.1%}")
    return is_flat


def soak(folder, options):
    service, seeds = Service(folder), itertools.count()

    def start(*arguments):
        return Trainer(folder, next(seeds), "--address", service.address, *arguments)

    fresh = measure(service)["daemon descriptors"]
    is_flat = report_drift(churn(service, start, options))
    print(f"{next(seeds)} jobs came and went", flush=True)
    rates, waiting = race(service, start, options)
    spread = max(rates) / max(min(rates), 1) - 1
    print(f"Equal jobs got {min(rates):,.0f} to {max(rates):,.0f} samples/s ({spread:.1%}), and waited {waiting:.0%}")
    wait_for(lambda: psutil.Process(service.process.pid).num_fds() <= fresh, "the daemon to close its descriptors")
    print(f"Idle again: {measure(service)}; {service.status()['worker_restarts']} workers were replaced")
    return is_flat and spread <= SPREAD_LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--jobs", type=int, default=16)
    parser.add_argument("--life-s", type=float, default=60, help="a job's mean life")
    parser.add_argument("--step-s", type=float, default=0.25, help="each job's time for a batch")
    parser.add_argument("--race-s", type=float, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        write_data(Path(folder, "data"))
        try:
            if not soak(Path(folder), options):
                raise SystemExit("FAILED: a limit was passed")
        finally:
            for process in psutil.Process().children():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


if __name__ == "__main__":
    main()
