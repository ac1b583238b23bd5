"""stats() names whoever the loop is waiting for. Loaders and workers are real, but their time is simulated."""

import os

import deflate
import h5py
import numpy as np
import pytest
from pytest import approx

import loaderd as ld
import loaderd_client.iteration.iterator
from clocks import Clock
from loaderd.batch import batch_stats
from loaderd.protocol.requests import Report
from loaderd_client.diagnosis.recorder import StatsRecorder
from loaderd_client.transport.feed import DaemonFeed
from support import numbered


@pytest.fixture
def clock(monkeypatch):
    """Times passes, and batches that are made in this process or in its forks."""
    return Clock().install(monkeypatch, batch_stats, loaderd_client.iteration.iterator)


@pytest.fixture
def waits_for_worker(monkeypatch, clock):
    """A batch arrives no sooner than one worker has made it, who starts at time 0 and never pauses."""
    get, made_at = DaemonFeed.get, 0.0

    def waiting(*arguments):
        nonlocal made_at
        batch, report = get(*arguments)
        made_at += report.disk_s + report.decode_s + report.transform_s
        clock.sleep(max(0.0, made_at - clock.perf_counter()))
        return batch, report

    monkeypatch.setattr(DaemonFeed, "get", waiting)


class Sleepy:
    """A dataset whose sample i takes `seconds[i]`."""

    def __init__(self, clock, seconds):
        self._clock, self._seconds = clock, seconds

    def __len__(self):
        return len(self._seconds)

    def __getitem__(self, index):
        self._clock.sleep(self._seconds[index])
        return index


def run(dataset, batch_size, step=lambda epoch: None, epochs=1, **keywords):
    with ld.Loader(dataset, batch_size, framework="numpy", **{"num_workers": 1} | keywords) as loader:
        for epoch in range(epochs):
            for _ in loader:
                step(epoch)
        return loader.stats()


def test_a_slow_step_is_the_consumers(tmp_path, address, clock):
    stats = run(numbered(tmp_path, 80), 4, lambda _: clock.sleep(0.2), address=address)
    assert (stats.bottleneck, stats.samples, stats.batches) == ("consumer", 80, 20)
    assert (stats.wait_fraction, stats.step_seconds) == approx((0, 0.2)) and "the consumer" in str(stats)


@pytest.mark.parametrize(("num_workers", "wait_fraction"), [(0, 0.1), (1, 0)])
def test_a_little_waiting_is_not_the_loaders_fault(clock, waits_for_worker, num_workers, wait_fraction):
    stats = run(Sleepy(clock, [0.01] * 20), 1, lambda _: clock.compute(0.09), num_workers=num_workers)
    assert stats.bottleneck == "consumer"
    assert (stats.wait_fraction, stats.startup_seconds) == approx((wait_fraction, 0.01))


@pytest.mark.parametrize(("num_workers", "wait_fraction"), [(0, 0.8), (1, 0.75)])  # a worker goes on during the step
def test_a_slow_transform(tmp_path, clock, waits_for_worker, num_workers, wait_fraction):
    def take_a_while(_):
        clock.sleep(0.01)

    stats = run(numbered(tmp_path, 40), 4, take_a_while, transform=take_a_while, num_workers=num_workers)
    assert stats.bottleneck == "transform" and "your transform" in str(stats)
    assert stats.wait_fraction == approx(wait_fraction)
    assert stats.worker_seconds == approx({"disk": 0, "decode": 0, "transform": 0.4})


def test_slow_decoding(tmp_path, monkeypatch, clock, waits_for_worker):
    def read_and_inflate(chunk, size):
        clock.read_storage(len(chunk), 0.001)
        clock.compute(0.01)
        return inflate(chunk, size)

    with h5py.File(tmp_path / "x.h5", "w") as file:
        rows = np.random.default_rng(0).integers(16, size=(12, 2**20), dtype="uint8")
        file.create_dataset("x", data=rows, chunks=(1, 2**20), compression="gzip")
    inflate = deflate.zlib_decompress
    monkeypatch.setattr(deflate, "zlib_decompress", read_and_inflate)
    dataset = ld.dataset(x=ld.h5("x.h5", "x").rows(), root=tmp_path)
    stats = run(dataset, 2, worker_init_fn=lambda _: None)  # with user code the worker is forked, patches included
    assert stats.bottleneck == "decode" and "decode" in str(stats)
    assert stats.worker_seconds == approx({"disk": 0.012, "decode": 0.12, "transform": 0})


def test_the_disk_is_blamed_only_when_it_is_read(tmp_path, monkeypatch, clock):
    def timed_preadv(fd, buffers, offset):
        if (inode := os.fstat(fd).st_ino) in uncached:
            uncached.remove(inode)
            clock.read_storage(36 * 2**10, 1e-4)  # the file, in whole pages
        clock.compute(2e-4)  # copying takes longer than waiting, but belongs to the read
        return preadv(fd, buffers, offset)

    for number in range(600):
        np.save(tmp_path / f"{number}.npy", np.zeros(2**15, "uint8"))
    dataset = ld.dataset(x=ld.npy("{id}.npy"), root=tmp_path)
    preadv, uncached = os.preadv, set()
    monkeypatch.setattr(os, "preadv", timed_preadv)
    cached = run(dataset, 50, num_workers=0)
    assert cached.bottleneck == "decode" and "faster storage" not in str(cached)
    assert cached.bytes_read == cached.worker_seconds["disk"] == 0

    uncached.update(path.stat().st_ino for path in tmp_path.iterdir())
    cold = run(dataset, 50, num_workers=0)
    assert cold.bottleneck == "disk" and cold.bytes_used == 600 * 2**15
    assert "Read 21.1 MiB from storage for 18.8 MiB of batches" in str(cold)


def test_a_growing_step_is_told_from_a_slowing_loader(clock):
    growing = run(range(12), 1, lambda epoch: clock.sleep(0.005 * 2**epoch), epochs=4, num_workers=0)
    assert (growing.step_growth, growing.loader_growth) == approx((8, 1))
    assert "the loader's share is unchanged; your step now takes 8.0 times" in str(growing)

    slowing = run(Sleepy(clock, np.repeat([0.003, 0.006, 0.012, 0.024], 10)), 1, num_workers=0)
    assert (slowing.step_growth, slowing.loader_growth) == approx((1, 8))
    assert "loader has slowed" in str(slowing) and "your step now" not in str(slowing)


def advice(step_s, wait_s, *, disk_s=0.0, decode_s=0.0, bytes_read=0, passes=1, batches=50, startup_s=0.01):
    recorder = StatsRecorder()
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


def fetching(batch_size=64, **traffic):
    recorder = StatsRecorder()
    for number in range(10):
        recorder.add_report(Report(batch_size, 0, 0.01, 0, 0, 2**23, [], [], False, traffic={"network_s": 1} | traffic))
        recorder.add_step(0.01 if number else None, 1)
    return str(recorder.stats(0))


def test_the_advice_on_the_network_fits_the_figures():
    plain = fetching(requests=64, network_bytes=2**23)
    assert "is the network" in plain and "disk_cache=" in plain and "80.0 MiB over the network, in 640" in plain
    assert not any(words in plain for words in ("blocks", "batch_size", "retries", "Nothing had", "served"))
    assert "shuffle='blocks'" in fetching(requests=64, network_bytes=2**16)
    assert "4.0 times what was used" in fetching(requests=64, network_bytes=2**25)
    assert "larger batch_size" in fetching(2, requests=2, network_bytes=2**23)
    assert "20% of the requests were retries" in fetching(requests=80, retries=16, network_bytes=2**23)
    assert "served 640 read(s)" in fetching(disk_cache_hits=64)
