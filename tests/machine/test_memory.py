"""A lack of memory is reported as that, and costs no sample."""

import resource

import numpy as np
import psutil
import pytest

import loaderd as ld
from loaderd.protocol import shortage
from machine.machines import limited, mocked, run
from support import numbered, numbers_in

MIB = 2**20
SKIPPING = {"framework": "numpy", "on_error": "skip"}


def test_a_file_that_cannot_be_decoded_in_the_memory_left(tmp_path, monkeypatch):
    monkeypatch.setattr(shortage, "RETRY_DELAYS_S", ())
    np.savez_compressed(tmp_path / "0.npz", x=np.zeros(100 * MIB, "u1"))
    data = ld.dataset(x=ld.npz("{n}.npz", "x"), root=tmp_path)
    with ld.Loader(data, None, output="x", num_workers=0, **SKIPPING) as loader:
        batches, room = iter(loader), psutil.Process().memory_info().vms + 32 * MIB
        with limited(resource.RLIMIT_AS, room), pytest.raises(ld.DaemonError, match="0.npz.*memory has run out"):
            next(batches)
        assert list(map(len, batches)) == [100 * MIB] and not loader.stats().skipped


@pytest.mark.parametrize("num_workers", [0, 1])
def test_user_code_that_runs_out_is_not_skipped(tmp_path, num_workers):
    data, greedy = numbered(tmp_path, 4), lambda _: np.empty(2**60, "u1")
    with ld.Loader(data, transform=greedy, num_workers=num_workers, **SKIPPING) as loader:
        with pytest.raises(MemoryError):
            list(loader)
        assert not loader.stats().skipped


KILLED = """
import os, signal, sys
from pathlib import Path
import loaderd as ld
from loaderd.protocol.machine import VMSTAT, oom_kills

class Heavy:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2 and not Path(sys.argv[1], "relieved").exists():
            VMSTAT.write_text(f"oom_kill {oom_kills() + 1}")
            os.kill(os.getpid(), signal.SIGKILL)
        return index

with ld.Loader(Heavy(), framework="numpy", num_workers=1, on_error="skip") as loader:
    batches = iter(loader)
    try:
        for batch in batches:
            print(batch.item())
    except ld.DaemonError as error:
        print(error)
    Path(sys.argv[1], "relieved").touch()
    print(*(batch.item() for batch in batches), loader.stats().skipped)
"""


def test_a_sample_is_not_blamed_when_the_kernel_kills_for_memory(tmp_path):
    *before, error, after = run(KILLED, tmp_path, variables=mocked(tmp_path, VMSTAT="oom_kill 5"))
    assert "a worker was killed on sample 2" in error and "memory has run out" in error
    assert before == ["0", "1"] and after == "2 3 []"


def test_a_limit_on_file_sizes_is_named_though_no_file_is_written(tmp_path):
    data = numbered(tmp_path, 8, MIB // 4)
    with limited(resource.RLIMIT_FSIZE, 4 * MIB):
        with ld.Loader(data, 8, num_workers=1, **SKIPPING) as loader, pytest.raises(ld.DaemonError, match="ulimit -f"):
            list(loader)
        with ld.Loader(data, 2, num_workers=1, **SKIPPING) as loader:
            assert numbers_in(loader) == list(range(8))
