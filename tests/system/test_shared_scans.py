"""Ranks that index together scan each file once, and none depends on another's survival."""

import os
import signal
import time
from collections import Counter

import h5py
import pytest

import loaderd as ld
from loaderd.index.scan import scanner
from loaderd.index.scan.shared_scans import SharedScans
from support import wait_until
from system.machines import forks
from watching import Notes, spy

FILES, RANKS = 6, 3


def write(folder, number, label):
    """Its label must be decoded, so the scan cache never has this file."""
    with h5py.File(folder / f"{number}.h5", "w") as file:
        file.create_dataset("y", data=[label], compression="gzip")
    time.sleep(0.025 if (folder / f"{number}.h5").stat().st_ctime_ns % 10**9 else 2.1)  # until its Stat is settled


class Node:
    """Ranks that are forks of the test. The first to scan calls `midway` after half of the files."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.midway = folder, lambda: None
        self.scans, self._real = Notes(folder / "scans"), scanner._scan_file
        self._waits = spy(monkeypatch, folder, SharedScans, "receive", lambda _: os.getpid())
        monkeypatch.setattr(scanner, "_scan_file", self._scan)
        for number in range(FILES):
            write(folder, number, number)

    def declare(self):
        return ld.dataset(y=ld.h5("{n}.h5", "y").rows(), root=self.folder)

    def rank(self, report):
        report([int(sample["y"]) for sample in self.declare()])

    def await_ranks(self, count):
        wait_until(lambda: len(set(self._waits.read())) == count)

    def _scan(self, request, deadline):
        self.scans.add(os.path.basename(request.path))
        if len(self.scans.read()) == FILES // 2 + 1:
            self.midway()
        return self._real(request, deadline)


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path, monkeypatch)


def test_each_file_is_scanned_once_even_without_a_cache_folder(node, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(node.folder / "0.h5"))
    node.midway = lambda: node.await_ranks(RANKS)
    with forks(RANKS, node.rank) as (_, hear):
        assert [hear() for _ in range(RANKS)] == [list(range(FILES))] * RANKS
    assert len(node.scans.read()) == FILES


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP, "killed in a record"])
def test_the_others_go_on_where_the_scanning_rank_left_off(node, fate):
    def write_half(fd, record, real=os.write):
        real(fd, record[:-1])
        os.kill(os.getpid(), signal.SIGKILL)

    def fail():
        node.await_ranks(RANKS)
        if isinstance(fate, str):
            os.write = write_half
        else:
            os.kill(os.getpid(), fate)

    node.midway = fail
    with forks(RANKS, node.rank) as (_, hear):
        assert [hear() for _ in range(RANKS - 1)] == [list(range(FILES))] * (RANKS - 1)
    counts = Counter(node.scans.read())
    assert [counts[f"{number}.h5"] for number in range(FILES // 2)] == [1] * (FILES // 2)


def test_a_file_that_has_changed_since_another_rank_scanned_it_is_scanned_again(node):
    node.midway = lambda: node.await_ranks(2)
    with forks(1, node.rank):
        wait_until(lambda: len(node.scans.read()) > FILES // 2)
        write(node.folder, 0, 77)
        with forks(1, node.rank) as (_, hear):
            assert hear() == [77, *range(1, FILES)]
    assert len(node.scans.read()) == FILES + 1


def test_a_daemons_indexer_takes_part(node):
    def mark_labels(request, deadline, real=node._real):
        """Only by sharing can the indexer come by these."""
        result = real(request, deadline)
        return result._replace(inlined={key: bytes(len(value)) for key, value in result.inlined.items()})

    node._real, node.midway = mark_labels, lambda: os.kill(os.getpid(), signal.SIGSTOP)
    with forks(1, node.rank):
        wait_until(lambda: len(node.scans.read()) > FILES // 2)
        with ld.Loader(node.declare(), FILES, output="y", framework="numpy", num_workers=1) as loader:
            assert next(iter(loader)).tolist() == [0] * (FILES // 2) + list(range(FILES // 2, FILES))
