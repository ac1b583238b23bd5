"""Budgets are the node's, and a job reserves only what its dataset can use."""

import os
import subprocess
import sys
import zlib
from contextlib import ExitStack

import h5py
import numpy as np
import pytest

import loaderd as ld
from loaderd.system.memfd import NODE_CACHE
from read.chunked import COUNT, WIDTH, compressed
from support import Served, numbered, numbers_in
from system import hungry_rank
from system.hungry_rank import BATCH_SIZE, BATCHES, ROW_BYTES
from system.machines import (
    LAUNCHERS,
    count_workers,
    environment,
    memfd_bytes,
    run,
    shared_bytes,
    torchrun_variables,
    with_memory,
)

MIB, GIB = 2**20, 2**30
RANKS = 8
NUMPY = {"framework": "numpy"}


@pytest.fixture
def small_node(tmp_path):
    """The variables of a node with 1 GiB, on which lie 4 GiB of zeros, compressed."""
    with h5py.File(tmp_path / "zeros.h5", "w") as file:
        x = file.create_dataset("x", (4096, ROW_BYTES), "u1", chunks=(1, ROW_BYTES), compression="gzip")
        chunk = zlib.compress(bytes(ROW_BYTES))
        for row in range(len(x)):
            x.id.write_direct_chunk((row, 0), chunk)
    return with_memory(tmp_path, GIB)


def start(stack, *arguments, variables):
    """In a session of its own, so that only the variables tell of the other ranks."""
    command, pipes = [sys.executable, hungry_rank.__file__, *map(str, arguments)], subprocess.PIPE
    return stack.enter_context(
        subprocess.Popen(command, env=variables, stdin=pipes, stdout=pipes, start_new_session=True)
    )


def await_batches(processes):
    assert [int(process.stdout.readline()) for process in processes] == [BATCHES * BATCH_SIZE] * len(processes)


def test_a_rank_that_is_alone_takes_more_than_an_eighth(tmp_path, small_node):
    with ExitStack() as stack:
        await_batches([rank := start(stack, tmp_path, variables=environment(small_node, torchrun_variables(0, 1)))])
        assert shared_bytes(rank.pid) > GIB / RANKS and count_workers(rank.pid) >= 2


@pytest.mark.parametrize("launcher", [*LAUNCHERS, "mp.spawn"])
def test_eight_ranks_stay_within_their_node(tmp_path, small_node, launcher):
    with ExitStack() as stack:
        if launcher in LAUNCHERS:
            places = (environment(small_node, LAUNCHERS[launcher](rank, RANKS)) for rank in range(RANKS))
            await_batches(started := [start(stack, tmp_path, variables=place) for place in places])
        else:
            await_batches((started := [start(stack, tmp_path, RANKS, variables=environment(small_node))]) * RANKS)
        pids = [process.pid for process in started]
        # A quarter for rings and a quarter for caches, with a little for indexes and the slots' headroom.
        assert GIB / 8 < shared_bytes(*pids) <= GIB * 0.55
        [cache_bytes] = memfd_bytes(*pids, name=NODE_CACHE)
        assert GIB / 8 < cache_bytes <= GIB * 0.27
        assert RANKS <= count_workers(*pids) <= max(RANKS, os.cpu_count())


MANY_LOADERS = """
import os, sys
from itertools import islice
import loaderd as ld
from system.machines import shared_bytes

data = ld.dataset(x=ld.h5("zeros.h5", "x").rows(), root=sys.argv[1])
loaders = [ld.Loader(data, 1, output="x", framework="numpy", num_workers=1, prefetch_factor=64) for _ in range(6)]
print(sum(len(batch) for loader in loaders for batch in islice(loader, 40)))
print(shared_bytes(os.getpid()))
"""


def test_the_loaders_of_one_rank_share_its_part(tmp_path, small_node):
    variables = small_node | torchrun_variables(0, 1) | {"LOCAL_WORLD_SIZE": RANKS}
    rows, held = map(int, run(MANY_LOADERS, tmp_path, variables=variables))
    assert rows == 6 * 40 and GIB / RANKS / 2 < held <= GIB / RANKS * 1.1


LATE_LOADER = """
import os, sys
from itertools import islice
from pathlib import Path
import loaderd as ld
from system.machines import shared_bytes, with_memory

data = ld.dataset(x=ld.h5("zeros.h5", "x").rows(), root=sys.argv[1]).subset(range(128))
keywords = {"output": "x", "framework": "numpy", "num_workers": 1}
sum(map(len, training := ld.Loader(data, 1, cache="128MiB", **keywords)))
print(before := shared_bytes(os.getpid()))
with_memory(Path(sys.argv[1]), 2**31 - before * int(os.environ["LOCAL_WORLD_SIZE"]))  # every rank has taken as much
sum(map(len, islice(validation := ld.Loader(data, 1, **keywords), 64)))
print(shared_bytes(os.getpid()) - before)
"""


def test_a_cache_that_is_already_filled_counts_once_against_a_later_loader(tmp_path, small_node):
    variables = with_memory(tmp_path, 2 * GIB) | {"LOCAL_WORLD_SIZE": RANKS}
    first, second = map(int, run(LATE_LOADER, tmp_path, variables=variables))
    left = 2 * GIB / RANKS - first
    assert first > 100 * MIB and left / 8 < second <= left / 2


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_batch_size_beyond_the_dataset_costs_only_the_dataset(tmp_path, address, is_shared):
    data = numbered(tmp_path, 8, MIB // 4)
    with ld.Loader(data, 10**6, address=address if is_shared else None, **NUMPY) as loader:
        assert numbers_in(loader) == list(range(8))


def test_tiny_jobs_leave_the_budget_to_others(tmp_path):
    tiny, large = numbered(tmp_path / "tiny", 10, 100), numbered(tmp_path / "large", 16, MIB // 4)
    with Served(tmp_path / "daemon", tmp_path, "--workers", "2", "--memory", "64MiB") as served, ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(ld.Loader(tiny, 2, address=served.address, **NUMPY))
        assert served.status()["memory"]["used_bytes"] < 8 * MIB
        with ld.Loader(large, 16, address=served.address, **NUMPY) as loader:
            assert numbers_in(loader) == list(range(16))


def test_a_job_claims_of_the_cache_only_what_it_can_fill(tmp_path):
    for number in range(4):
        (tmp_path / str(number)).mkdir()
        compressed(tmp_path / str(number), first=number * COUNT)
    data = ld.dataset(x=ld.h5("{n}/all.h5", "x").rows(), y=ld.h5("{n}/all.h5", "y").rows(), root=tmp_path)
    file_bytes = COUNT * WIDTH * 4
    with Served(tmp_path / "daemon", tmp_path, "--cache", "256MiB") as served, ExitStack() as stack:
        for files, chosen in (1, data.subset(np.arange(COUNT))), (4, data):
            loader = stack.enter_context(ld.Loader(chosen, 256, address=served.address, **NUMPY))
            assert numbers_in(loader) == list(range(files * COUNT))
            assert served.status()["memory"]["cache_reserved_bytes"] == pytest.approx(files * file_bytes, rel=0.05)
