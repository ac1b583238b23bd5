"""What tests of every kind need: numbered data, and real daemons."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import loaderd as ld
from loaderd.cli.status import ask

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

    def __init__(self, folder, root, *arguments, env=(), program=LOADERD):
        folder.mkdir(parents=True, exist_ok=True)
        self.address, self.log = str(folder / "sockets"), folder / "log"
        self._command = [*program, "serve", "--address", self.address, "--root", str(root), *arguments]
        self._environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")} | dict(env)
        self.start()

    def start(self):
        """Also for starting it again, once it has ended."""
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self._environment)
        wait_until(self._has_settled, 60)

    def status(self):
        return ask(self.address)

    def _has_settled(self):
        with suppress(ld.DaemonError):
            return self.process.poll() is not None or self.status()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        self.process.wait()
