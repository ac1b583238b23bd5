"""What tests of every kind need: numbered data, and real daemons."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import loaderd as ld

REPOSITORY = Path(__file__).parent.parent
LOADERD = [sys.executable, "-m", "loaderd"]


def numbered(folder, count, width=4):
    """A dataset of rows in two shards. Every element of sample i's `x` is i, and so is its `y`."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard, numbers in enumerate(np.array_split(np.arange(count), 2)):
        np.save(folder / f"x_{shard}.npy", np.repeat(numbers, width).reshape(-1, width).astype("float32"))
        np.save(folder / f"y_{shard}.npy", numbers)
    return ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=folder)


def numbers_in(batches):
    """The samples of a `numbered` dataset that these batches hold, with every byte checked."""
    numbers = []
    for batch in batches:
        x, y = np.asarray(batch["x"]), np.asarray(batch["y"])
        assert (x == y[:, None]).all(), "a batch holds wrong bytes"
        numbers += y.tolist()
    return numbers


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


class Served:
    """`loaderd serve` in a process of its own, with its sockets, cache and log in `folder`."""

    def __init__(self, folder, root, *arguments):
        folder.mkdir(parents=True, exist_ok=True)
        self.address, self.log = str(folder / "sockets"), folder / "log"
        command = [*LOADERD, "serve", "--address", self.address, "--root", str(root), *arguments]
        with self.log.open("a") as log:
            environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        wait_until(lambda: self.process.poll() is not None or os.path.exists(f"{self.address}/attach.sock"))

    def status(self):
        done = subprocess.run(
            [*LOADERD, "status", "--address", self.address, "--json"], capture_output=True, check=True
        )
        return json.loads(done.stdout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
