"""stats() names whoever the loop is waiting for. Each bottleneck is provoked by a wide margin."""

import os
import time

import h5py
import numpy as np
import pytest
from differential import Made

import loaderd as ld
from loaderd.protocol.job import Report
from loaderd_client.stats import Recorder
from support import numbered


def run(dataset, batch_size, step=lambda epoch: None, epochs=1, **keywords):
    with ld.Loader(dataset, batch_size, framework="numpy", **{"num_workers": 1} | keywords) as loader:
        for epoch in range(epochs):
            for _ in loader:
                step(epoch)
        return loader.stats()


def test_a_slow_step_is_the_consumers(tmp_path, address):
    stats = run(numbered(tmp_path, 80), 4, lambda _: time.sleep(0.2), address=address)
    assert (stats.bottleneck, stats.samples, stats.batches) == ("consumer", 80, 20)
    assert stats.wait_fraction < 0.15 and "the consumer" in str(stats)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_slow_transform(tmp_path, num_workers):
    stats = run(numbered(tmp_path, 40), 4, transform=lambda _: time.sleep(0.01), num_workers=num_workers)
    assert stats.bottleneck == "transform" and stats.wait_fraction > 0.5 and "your transform" in str(stats)


def test_slow_decoding(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        rows = np.random.default_rng(0).integers(16, size=(12, 2**20), dtype="uint8")
        file.create_dataset("x", data=rows, chunks=(1, 2**20), compression="gzip")
    stats = run(ld.dataset(x=ld.h5("x.h5", "x").rows(), root=tmp_path), 2)
    assert stats.bottleneck == "decode" and "decode" in str(stats)


def test_the_disk_is_blamed_only_when_it_is_read(tmp_path):
    for number in range(600):
        np.save(tmp_path / f"{number}.npy", np.zeros(2**15, "uint8"))
    dataset = ld.dataset(x=ld.npy("{id}.npy"), root=tmp_path)
    run(dataset, 50, num_workers=0)  # the first read of a file writes its atime, which may wait for the disk
    cached = run(dataset, 50, epochs=20, num_workers=0)
    assert cached.bottleneck == "decode" and "faster storage" not in str(cached)

    for path in tmp_path.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    cold = run(dataset, 50, num_workers=0)
    if cold.bytes_read < cold.bytes_used / 2:
        pytest.skip("the temporary folder is not on a disk")
    assert cold.bottleneck == "disk" and cold.bytes_used == 600 * 2**15
    assert "from storage for 18.8 MiB of batches" in str(cold)


def test_a_growing_step_is_told_from_a_slowing_loader():
    growing = run(Made(int, 12), 1, lambda epoch: time.sleep(0.005 * 2**epoch), epochs=4, num_workers=0)
    assert growing.step_growth > 2 and "the loader's share is unchanged; your step now takes" in str(growing)

    slowing = run(Made(lambda index: time.sleep(0.003 * 2 ** (index // 10)), 40), 1, num_workers=0)
    assert slowing.loader_growth > 2 and "loader has slowed" in str(slowing) and "your step now" not in str(slowing)


def advice(step_s, wait_s, *, disk_s=0.0, decode_s=0.0, bytes_read=0, passes=1, batches=50, startup_s=0.01):
    recorder = Recorder()
    for _ in range(passes):
        for number in range(batches):
            recorder.add_report(Report(8, disk_s, decode_s, 0.0, bytes_read, 1000, [], [], False))
            recorder.add_step(*((step_s, wait_s) if number else (None, startup_s)))
    return str(recorder.stats(0))


def test_the_advice_fits_the_figures():
    steady = advice(0.1, 0, decode_s=0.01)
    assert "the consumer" in steady and "Nothing had to be read" in steady and "epoch 1" not in steady
    assert "top speed" in advice(1e-6, 0.01, decode_s=0.01)
    assert "larger batch_size" in advice(1e-6, 3e-4, decode_s=5e-5)
    assert "40.0 times what was used" in advice(0.01, 0.1, disk_s=0.1, bytes_read=40_000)
    assert "persistent_workers" in advice(0.01, 0, passes=5, startup_s=1)
    assert "consumer" not in advice(0, 0, decode_s=1, batches=1)
    assert advice(0, 0, batches=0) == "No batch has been delivered yet."
