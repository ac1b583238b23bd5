"""Start-up time and memory on a dataset of very many small files.

python benchmarks/many_files.py FOLDER [--files 480000]
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import psutil

import loaderd as ld

BATCHES = 1000
MB = 1e6


def write_files(folder, files):
    """Half of them inputs and half targets. They are kept for the next run."""
    for field in "xy":
        (folder / field).mkdir(parents=True, exist_ok=True)
        for number in range(len(os.listdir(folder / field)), files // 2):
            np.save(folder / field / f"{field}_{number}.npy", np.full(16, number, np.int32))


def index_bytes(daemon):
    """The largest of the daemon's memfds; the others are slots, which are tiny here."""
    links = Path(f"/proc/{daemon.pid}/fd").iterdir()
    return max(link.stat().st_size for link in links if "memfd:" in os.readlink(link))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", type=int, default=480_000)
    arguments = parser.parse_args()
    write_files(arguments.folder, arguments.files)

    began = time.perf_counter()
    data = ld.dataset(x=ld.npy("x/x_{id}.npy"), y=ld.npy("y/y_{id}.npy"), root=arguments.folder)
    with ld.Loader(data, 64, shuffle=True, framework="numpy") as loader:
        batches = iter(loader)
        next(batches)
        print(f"first batch after {time.perf_counter() - began:.2f} s")
        for _, batch in zip(range(BATCHES), batches, strict=False):
            assert np.array_equal(batch["x"], batch["y"])
        [daemon] = psutil.Process().children()
        [fork_server] = daemon.children()
        print(f"index {index_bytes(daemon) / MB:.1f} MB")
        workers = [("worker", worker) for worker in fork_server.children()]
        for role, process in [("daemon", daemon), ("fork server", fork_server), *workers]:
            memory, descriptors = process.memory_full_info(), process.num_fds()
            print(f"{role}: {memory.rss / MB:.0f} MB resident, {memory.uss / MB:.0f} MB its own, {descriptors} files")


if __name__ == "__main__":
    main()
