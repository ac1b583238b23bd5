"""A trainer that checks every byte it gets, and what faults.py and soak.py share to run such trainers."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import psutil

import loaderd as ld
from loaderd.cli.status import ask

SAMPLES, WIDTH, BATCH = 1024, 4096, 32  # batches are large enough to be lent, not copied
HEAVY_WIDTH = 2**16
PATIENCE_S = 120  # anything that takes longer counts as a hang


def truth():
    return np.random.default_rng(0).integers(0, 256, (SAMPLES, WIDTH), np.uint8)


def write_data(folder):
    """`x` is read as byte ranges, and `z` through a decoder."""
    folder.mkdir()
    for shard, (rows, numbers) in enumerate(zip(np.split(truth(), 2), np.split(np.arange(SAMPLES), 2), strict=True)):
        np.save(folder / f"x_{shard}.npy", rows)
        np.save(folder / f"y_{shard}.npy", numbers)
        with h5py.File(folder / f"z_{shard}.h5", "w") as file:
            file.create_dataset("z", data=rows[:, :64], chunks=(64, 64), compression="gzip")


def write_heavy_data(folder):
    """The same `z`, at the head of large compressed rows: much work for the daemon, and none for the trainer."""
    noise = np.random.default_rng(1).integers(0, 4, (SAMPLES // 2, HEAVY_WIDTH), np.uint8)
    for shard, rows in enumerate(np.split(truth(), 2)):
        noise[:, :64] = rows[:, :64]
        with h5py.File(folder / f"heavy_{shard}.h5", "w") as file:
            file.create_dataset("z", data=noise, chunks=(1, HEAVY_WIDTH), compression=1)


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise SystemExit("\n".join([f"HANG: waited {PATIENCE_S} s for {what}", *_processes()]))
        time.sleep(0.02)
    return result


def _processes():
    """A line for each descendant, with where in the kernel it waits."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            place, command = Path(f"/proc/{process.pid}/wchan").read_text(), " ".join(process.cmdline()[-3:])
            yield f"{process.pid} (of {process.ppid()}) {process.status()} in {place}: {command[-150:]!r}"


class Service:
    """`loaderd serve` on the data in `folder`."""

    def __init__(self, folder):
        self.folder, self.address = folder, folder / "sockets"
        self.start()
        wait_for(self.status, "the daemon to start")

    def start(self):
        command = ["serve", "--address", self.address, "--root", self.folder / "data", "--workers", "2"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen([sys.executable, "-m", "loaderd", *command], stderr=log)

    def status(self):
        with suppress(ld.DaemonError):
            return ask(str(self.address))


class Trainer:
    """This file in a process of its own. Started again, it resumes from its last checkpoint."""

    def __init__(self, folder, seed, *arguments):
        self._folder, self._checkpoint = folder, folder / f"checkpoint-{seed}"
        self._command = [sys.executable, __file__, folder / "data", self._checkpoint, *map(str, (seed, *arguments))]
        self.start()

    def start(self):
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})

    def end(self, signal_number=signal.SIGKILL):
        self._check_alive()
        self.process.send_signal(signal_number)
        self.process.wait()

    @property
    def batches(self):
        """Checked so far, over all its lives."""
        self._check_alive()
        return _read_checkpoint(self._checkpoint)[0]

    def _check_alive(self):
        if self.process.poll() not in (None, -signal.SIGKILL, 0):
            raise SystemExit(f"FAILED: a trainer ended by itself:\n{(self._folder / 'log').read_text()[-4000:]}")


def _read_checkpoint(path):
    return json.loads(path.read_text()) if path.exists() else (0, None)


def train(folder, checkpoint, seed, address, transform, heavy, step_s):
    x, y, z = ld.npy("x_{n}.npy").rows(), ld.npy("y_{n}.npy").rows(), ld.h5("z_{n}.h5", "z").rows()
    z = ld.h5("heavy_{n}.h5", "z").rows()[:64] if heavy else z
    data, rows = ld.dataset(x=x, y=y, z=z, root=folder), truth()
    same = {"seed": seed, "shuffle": True, "framework": "numpy"}
    reference = ld.Loader(data, SAMPLES, output="y", num_workers=0, **same)
    done, state = _read_checkpoint(checkpoint)
    with ld.Loader(
        data, BATCH, address=address, transform=dict if transform else None, num_workers=2, **same
    ) as loader:
        if state:
            loader.load_state_dict(state)
        held = []  # the previous batch too, which must not change while it is kept
        while True:
            epoch, first = divmod(done, len(loader))
            reference.set_epoch(epoch)
            [order] = reference
            assert sorted(order) == list(range(SAMPLES)), "an epoch is no permutation"
            for pair in zip(order.reshape(-1, BATCH)[first:], loader, strict=True):
                for numbers, batch in (held := [*held[-1:], pair]):
                    assert np.array_equal(batch["y"], numbers), f"batch {done} holds other samples"
                    assert np.array_equal(batch["x"], rows[numbers]), f"batch {done} holds wrong bytes"
                    assert np.array_equal(batch["z"], rows[numbers, :64]), f"batch {done} holds wrong bytes"
                done += 1
                (draft := checkpoint.with_suffix(".draft")).write_text(json.dumps([done, loader.state_dict()]))
                draft.replace(checkpoint)
                if step_s:
                    time.sleep(step_s - time.monotonic() % step_s)  # a steady beat, however long the checks took


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("seed", type=int)
    parser.add_argument("--address")
    parser.add_argument("--transform", action="store_true")
    parser.add_argument("--heavy", action="store_true")
    parser.add_argument("--step-s", type=float, default=0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    train(**vars(parser.parse_args()))
