"""The default number of workers follows the work, within the rank's CPUs and memory."""

import os
import pickle

import numpy as np
import pytest
from PIL import Image

import loaderd as ld
from loaderd.index.build import build_index
from loaderd.index.scan.scanner import scan_file
from loaderd.read.whole_field import read_field
from loaderd.system import limits
from loaderd.worker.indexer import _needs_decoding
from read.chunked import COUNT, compressed
from support import Served, numbered, numbers_in, wait_until
from system.machines import count_workers, mocked

CPUS, GIB = 10, 2**30


@pytest.fixture
def big_machine(monkeypatch):
    monkeypatch.setattr(limits, "usable_cpus", lambda ranks: CPUS // ranks)
    monkeypatch.setattr(limits, "available_memory", lambda: 1024 * GIB)


@pytest.mark.parametrize(
    ("cpus", "ranks", "available", "inherited", "workers"),
    [
        (64, 1, 512, 0, 64),
        (128, 8, 512, 0, 16),
        (64, 2, 32, 0, 16),
        (64, 1, 90, 4, 10),
        (64, 1, 1, 0, 8),
        (4, 1, 1, 0, 4),
        (512, 1, 512, 0, limits.WORKERS_LIMIT),
    ],
)
def test_workers_that_compute_are_bound_by_cpus_and_memory(monkeypatch, cpus, ranks, available, inherited, workers):
    monkeypatch.setattr(limits, "usable_cpus", lambda ranks: cpus // ranks)
    monkeypatch.setattr(limits, "available_memory", lambda: available * GIB)
    assert limits.computing_workers(ranks, inherited * GIB) == workers


def test_the_index_tells_what_needs_decoding(tmp_path):
    np.save(tmp_path / "a.npy", array := np.zeros((32, 32), "u1"))
    np.savez(tmp_path / "plain.npz", x=array)
    np.savez_compressed(tmp_path / "packed.npz", x=array, label=3)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"text": "a"}))
    Image.fromarray(array).save(tmp_path / "a.png")
    plain = ld.npy("a.npy"), ld.npy("a.npy").rows(), ld.npz("plain.npz", "x"), ld.npz("packed.npz", "label")
    decoded = ld.npz("packed.npz", "x"), ld.pickle("a.pkl"), ld.image("a.png")
    declarations = [ld.dataset(x=field, root=tmp_path)._declaration for field in plain + decoded]
    indexes = [build_index(each, lambda requests, _: map(scan_file, requests), read_field) for each in declarations]
    assert list(map(_needs_decoding, indexes)) == [False] * len(plain) + [True] * len(decoded)


@pytest.mark.parametrize(("num_workers", "workers"), [(None, 9), (3, 3)])
def test_a_private_daemon_adds_workers_for_the_batches_to_decode(tmp_path, big_machine, num_workers, workers):
    others = count_workers(os.getpid())  # the shared daemon's, if an earlier test has started it
    with ld.Loader(compressed(tmp_path), COUNT // 9 + 1, num_workers=num_workers, framework="numpy") as loader:
        assert loader.num_workers == workers and numbers_in(loader) == list(range(COUNT))
        wait_until(lambda: count_workers(os.getpid()) == others + workers)


@pytest.mark.torch
def test_user_code_gets_every_cpu_and_is_told_so(tmp_path, big_machine):
    from torch.utils.data import get_worker_info

    with ld.Loader(numbered(tmp_path, 4), 4, transform=lambda _: get_worker_info().num_workers) as loader:
        assert loader.num_workers == CPUS and next(iter(loader)).tolist() == [CPUS] * 4


def test_a_shared_daemon_adds_workers_for_the_first_job_that_decodes(tmp_path):
    variables = mocked(tmp_path, MEMINFO=f"MemAvailable: {GIB} kB\n", MEMBERSHIP="")
    with (tmp_path / "sitecustomize.py").open("a") as file:
        file.write(f"\nlimits.usable_cpus = lambda ranks=None: {CPUS}")
    with Served(tmp_path / "daemon", tmp_path, env=variables) as served:
        for data, workers in (numbered(tmp_path / "plain", COUNT), 8), (compressed(tmp_path), CPUS):
            with ld.Loader(data, 64, address=served.address, framework="numpy") as loader:
                assert loader.num_workers == workers and numbers_in(loader) == list(range(COUNT))
                wait_until(lambda count=workers: len(served.status()["workers"]) == count)
