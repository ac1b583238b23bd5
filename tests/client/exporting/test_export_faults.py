"""Kills, interrupts, rivals and full disks lose and double nothing."""

import errno
import os
import random
import resource
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from export_tools import interrupted, local, manifest, plain, unchanged, written

import loaderd as ld
from support import numbered, numbers_in

EXPORTER = """
import os, sys, time
import loaderd as ld
from loaderd_client.exporting import folder

root, out, folder.SHARD_SAMPLES, pause = sys.argv[1], sys.argv[2], 6, float(sys.argv[3])

def batch_fn(batch):
    os.write(1, b".")
    time.sleep(pause)
    return batch | {"cut": batch["x"], "cut_length": batch["y"] % 5, "name": [f"n{y}" for y in batch["y"]]}

data = ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=root)
with ld.Loader(data, 3, True, framework="numpy", num_workers=int(sys.argv[4])) as loader:
    ld.export(loader, out, batch_fn)
"""


@contextmanager
def exporting(root, out, pause=0, workers=0):
    """Another process that has reached its first batch, or has ended, and that is killed on the way out."""
    command = [sys.executable, "-c", EXPORTER, root, out, str(pause), str(workers)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            process.stdout.read(1)
            yield process
        finally:
            process.kill()


def test_sigkill_at_any_moment_loses_and_doubles_nothing(tmp_path, out):
    data, chance = numbered(tmp_path, 600), random.Random(4)
    for run in range(10):
        with exporting(tmp_path, out, pause=0.001, workers=int(run == 5)) as process:
            process.stdout.read(chance.randrange(10))
            time.sleep(chance.uniform(0, 0.004))
        if run == 0:
            seed = manifest(out)["position"]["state"]["seed"]
    assert manifest(out)["samples"] > 0
    with exporting(tmp_path, out) as process:
        assert process.wait() == 0
    assert [plain(sample) for sample in ld.exported(out)] == [
        {"x": [y] * 4, "y": y, "cut": [y] * (y % 5), "name": f"n{y}"}
        for y in numbers_in(local(data, shuffle=True, seed=seed))
    ]


def test_ctrl_c_at_every_system_call_loses_and_doubles_nothing(tmp_path, small_shards, monkeypatch):
    data, left = numbered(tmp_path, 6), [0]

    def interruptible(call):
        def wrapper(*arguments):
            result = call(*arguments)
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt
            return result

        return wrapper

    for name in ("pwrite", "fsync", "replace"):
        monkeypatch.setattr(os, name, interruptible(getattr(os, name)))
    for calls in range(1, 100):
        left[0], out = calls, tmp_path / f"out{calls}"
        try:
            ld.export(local(data, 2), out)
            break
        except KeyboardInterrupt:
            ld.export(local(data, 2), out)
            assert written(out) == list(range(6))
    assert 20 < calls < 99


def test_all_that_a_manifest_names_is_on_the_disk_before_it(tmp_path, out, small_shards, monkeypatch):
    synced, listed, published = {}, set(), []
    fsync, replace = os.fsync, os.replace

    def watched_fsync(fd):
        fsync(fd)
        if (path := os.readlink(f"/proc/self/fd/{fd}")) == str(out):
            listed.update(os.listdir(out))
            published[-1:] = [True] * bool(published)
        elif os.path.isfile(path):
            synced[os.path.basename(path)] = (out / path).read_bytes()

    def watched_replace(source, target):
        if target == out / "export.json":
            for file in [source, *out.glob("*.npy")]:
                assert file.name in listed and synced[file.name] == file.read_bytes()
            published.append(False)
        replace(source, target)

    monkeypatch.setattr("loaderd_client.exporting.folder.LEAST_REDO_S", 1000)  # so that only full shards are published
    monkeypatch.setattr("loaderd_client.exporting.folder.MOST_REDO_S", 1000)
    monkeypatch.setattr(os, "fsync", watched_fsync)
    monkeypatch.setattr(os, "replace", watched_replace)
    ld.export(local(numbered(tmp_path, 10)), out, lambda batch: batch | {"x_length": batch["y"] % 3})
    assert published == [True] * 4


def test_two_exports_at_once_are_refused(tmp_path, out):
    data = numbered(tmp_path, 10)
    with exporting(tmp_path, out, pause=60), pytest.raises(ld.LoaderError, match="another export"):
        ld.export(local(data, 3, shuffle=True), out)
    with pytest.raises(ld.LoaderError, match="another export"):
        ld.export(local(data, 3, shuffle=True), out, lambda _: ld.export(local(data, 3, shuffle=True), out))


def test_a_full_disk_is_a_clear_error_and_can_be_continued(tmp_path, out):
    data, limits = numbered(tmp_path, 100, width=256), resource.getrlimit(resource.RLIMIT_FSIZE)
    interrupted(local(data), out, 2)
    loader, before = local(data), sorted(os.listdir(out))
    try:
        with pytest.raises(ld.LoaderError, match="disk is full.*again") as raised:
            ld.export(loader, out, lambda b: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1])) or b)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert sorted(os.listdir(out)) == before
    ld.export(loader, out, unchanged)
    assert written(out) == list(range(100))


def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        ld.export(ld.Loader([1, 2], num_workers=0), "tape://shelf/out")
    assert not list(tmp_path.iterdir())
