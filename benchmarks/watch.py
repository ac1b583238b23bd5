"""Does ld.watch name the true cause of a slow loop, keep quiet about a healthy one, and cost next to nothing?

    python benchmarks/watch.py [slow] [healthy] [cost] [--data DIR]

The programs are in loops/. Those with files get 4 GiB each, and ballast holds all but 2 GiB of the memory.
"""

import argparse
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from threading import Event, Thread

import h5py
import numpy as np
from comparison import machine

import loaderd as ld

LOOPS = Path(__file__).with_name("loops")
GIB, LIMIT_S, COST_LIMIT_S = 2**30, 60, 20e-6
HEALTHY_RUNS, HEALTHY_S, HEALTHY_AT_ONCE = 20, 50, 3
SLOW = {  # each program's files, and words that the first warning must have
    "keras_npy_files": ("npy-files", "outgrown the page cache"),
    "hdf5_kept_whole": ("hdf5", "seems to hold the data itself"),
    "hdf5_read_whole": ("hdf5", "loads more than a batch needs"),
    "mapped_shards": ("shards", "each scattered read also brings its neighbours"),
    "growing_step": (None, "step keeps growing"),
    "leaking_extractor": (None, "Memory keeps growing in the main process"),
}


def make_data(folder):
    numbers = np.random.default_rng(0)
    for name in ("npy-files/x", "npy-files/y", "hdf5", "shards"):
        (folder / name).mkdir(parents=True)
    x = numbers.random((128, 256), np.float32)
    for number in range(4 * GIB // x.nbytes):
        np.save(folder / f"npy-files/x/x_{number}.npy", x)
        np.save(folder / f"npy-files/y/y_{number}.npy", x[0, :8])
    x = numbers.random((128, 2**14), np.float32)
    for number in range(4 * GIB // x.nbytes):
        with h5py.File(folder / f"hdf5/{number}.h5", "w") as file:
            file["x"], file["y"] = x, numbers.integers(10, size=len(x))
    x = numbers.random((87_500, 768), np.float32)
    for number in range(16):
        np.save(folder / f"shards/{number}.npy", x)
    os.sync()


@contextmanager
def running(*command, **options):
    """Run a Python program, and end it with all its processes."""
    environment = {"KERAS_BACKEND": "torch"} | os.environ
    with subprocess.Popen(
        [sys.executable, *map(str, command)], env=environment, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def first_warning(program, *arguments, limit_s=LIMIT_S):
    """Return the first RuntimeWarning of a program in loops/, or else all its error output."""
    ends_at, said = time.monotonic() + limit_s, b""
    with running(LOOPS / f"{program}.py", *arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while select.select([process.stderr], [], [], max(0, ends_at - time.monotonic()))[0]:
            said += (more := os.read(process.stderr.fileno(), 2**16))
            warning, ending, _ = said.partition(b"RuntimeWarning: ")[2].partition(b"\n")
            if ending or not more:
                return (warning or said).decode()
    return said.decode()


def slow(folder):
    is_right = True
    with machine.memory_limited_to(2 * GIB):
        for program, (files, words) in SLOW.items():
            machine.evict(path for path in folder.rglob("*") if path.is_file())
            began = time.monotonic()
            warning = first_warning(program, *[folder / files] if files else [])
            verdict = "right" if words in warning else "WRONG"
            print(f"{program}: {verdict} after {time.monotonic() - began:.0f} s\n    {warning}", flush=True)
            is_right &= words in warning
    return is_right


def keep_busy(is_done):
    """Run other programs that come and go, from none to twice as many as there are CPUs."""
    counts = random.Random(0)
    while not is_done.is_set():
        with ExitStack() as others:
            for _ in range(counts.randint(0, 2 * machine.CPUS)):
                others.enter_context(running("-c", "while True: pass"))
            is_done.wait(counts.uniform(3, 15))


def healthy_run(folder, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with running(LOOPS / "healthy.py", folder / "npy-files", number, HEALTHY_S, **pipes) as process:
        output, said = process.communicate()
    print(f"healthy run {number}: {output.strip()}; {said or 'no warning'}", flush=True)
    return not said and not process.returncode


def healthy(folder):
    load = Thread(target=keep_busy, args=(is_done := Event(),))
    load.start()
    try:
        with ThreadPoolExecutor(HEALTHY_AT_ONCE) as pool:
            quiet = sum(pool.map(partial(healthy_run, folder), range(HEALTHY_RUNS)))
    finally:
        is_done.set()
        load.join()
    print(f"{quiet} of {HEALTHY_RUNS} healthy runs drew no warning")
    return quiet == HEALTHY_RUNS


def added_time(batches, step_s):
    """Return the seconds that watch adds to each batch: all the time in next(), less that of the bare source."""

    watched, bare, added_s = iter(ld.watch(batches)), iter(batches), 0.0
    for _ in batches:
        began = time.perf_counter()
        next(bare)
        between = time.perf_counter()
        next(watched)
        added_s += (ended := time.perf_counter()) - between - (between - began)
        while time.perf_counter() < ended + step_s:
            pass
    return added_s / len(batches)


def cost(_):
    import torch

    pair = torch.zeros(64, 3, 32, 32), torch.zeros(64)
    fields = {name: torch.zeros(8, 512) for name in ("input_ids", "attention_mask", "labels")}
    cases = [("a pair, no step", pair, 0, 100_000), ("a dict, no step", fields, 0, 100_000)]
    cases += [("a pair, 1 ms step", pair, 1e-3, 60_000), ("a pair, 10 ms step", pair, 1e-2, 6000)]
    costs = []
    workers = iter(torch.utils.data.DataLoader(range(10), num_workers=2))  # for watch to look at
    for name, batch, step_s, count in cases:
        costs.append(added_time([batch] * count, step_s))
        print(f"{name}: {costs[-1] * 1e6:.1f} µs a batch   target: under {COST_LIMIT_S * 1e6:.0f}", flush=True)
    del workers
    return max(costs) < COST_LIMIT_S


def main():
    parts = {part.__name__: part for part in (slow, healthy, cost)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; by default all")
    parser.add_argument("--data", type=Path, help="kept for later runs")
    options = parser.parse_args()
    chosen = [parts[name] for name in options.parts or parts]
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = options.data or Path(scratch) / "data"
        if chosen != [cost] and not folder.exists():
            make_data(folder)
        return 0 if all([part(folder) for part in chosen]) else 1  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
