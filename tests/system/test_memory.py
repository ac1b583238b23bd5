"""A lack of memory is reported as that, and costs no sample."""

import resource
import struct

import h5py
import numpy as np
import psutil
import pytest
from PIL import Image

import loaderd as ld
from loaderd.system import shortage
from support import Served, numbered, numbers_in
from system.machines import in_fresh_process, limited, mocked, run, with_memory

MIB = 2**20
SKIPPING = {"framework": "numpy", "on_error": "skip"}


def memory_left(size):
    return limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + size)


def one_npz(folder):
    np.savez_compressed(folder / "0.npz", x=np.zeros(100 * MIB, "u1"))


def one_chunk(folder):
    """There is room for the sample, but not for HDF5's filters, which do not say why they fail."""
    with h5py.File(folder / "0.h5", "w") as file:
        file.create_dataset("x", data=np.zeros(100 * MIB, "u1"), chunks=100 * MIB, compression="gzip", fletcher32=True)


def check_decoding(folder, format, spare_bytes):
    shortage.RETRY_DELAYS_S = ()
    data = ld.dataset(x=getattr(ld, format)(f"{{n}}.{format}", "x"), root=folder)
    with ld.Loader(data, None, output="x", num_workers=0, **SKIPPING) as loader:
        batches = iter(loader)
        with memory_left(spare_bytes), pytest.raises(ld.DaemonError, match="/0.*memory has run out"):
            next(batches)
        assert list(map(len, batches)) == [100 * MIB] and not loader.stats().skipped


@pytest.mark.parametrize(("write", "format", "spare_bytes"), [(one_npz, "npz", 32 * MIB), (one_chunk, "h5", 132 * MIB)])
def test_a_file_that_cannot_be_decoded_in_the_memory_left(tmp_path, write, format, spare_bytes):
    write(tmp_path)
    in_fresh_process(check_decoding, tmp_path, format, spare_bytes)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_user_code_that_runs_out_is_not_skipped(tmp_path, num_workers):
    data, greedy = numbered(tmp_path, 4), lambda _: np.empty(2**60, "u1")
    with ld.Loader(data, transform=greedy, num_workers=num_workers, **SKIPPING) as loader:
        with pytest.raises(MemoryError):
            list(loader)
        assert not loader.stats().skipped


KILLED = """
import os, signal, sys, time
from pathlib import Path
import loaderd as ld
from loaderd.system.limits import VMSTAT, oom_kills

class Heavy:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2 and not Path(sys.argv[1], "relieved").exists():
            VMSTAT.write_text(f"oom_kill {oom_kills() + 1}")
            time.sleep(float(sys.argv[2]))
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


@pytest.mark.parametrize("dying_s", [0, 2.1])
def test_a_sample_is_not_blamed_when_the_kernel_kills_for_memory(tmp_path, dying_s):
    *before, error, after = run(KILLED, tmp_path, dying_s, variables=mocked(tmp_path, VMSTAT="oom_kill 5"))
    assert "a worker was killed on sample 2" in error and "memory has run out" in error
    assert before == ["0", "1"] and after == "2 3 []"


def test_a_substitute_for_which_there_was_no_memory_comes_again(tmp_path):
    script = KILLED.replace("return index", "return index // (index != 1)")
    script = script.replace("Heavy(),", "Heavy(), sampler=range(4), drop_last=True,")
    *before, error, after = run(script, tmp_path, 0, variables=mocked(tmp_path, VMSTAT="oom_kill 5"))
    assert before == ["0"] and "memory has run out" in error and after.startswith("2 2 3 ")


def test_a_batch_for_which_a_worker_had_no_memory_comes_again(tmp_path):
    data = numbered(tmp_path, 8, MIB // 4)
    with (
        Served(tmp_path / "daemon", tmp_path, "--workers", "1", env=with_memory(tmp_path, 2**30)) as served,
        ld.Loader(data, 4, address=served.address, prefetch_factor=1, **SKIPPING) as loader,
    ):
        with_memory(tmp_path, MIB)
        with pytest.raises(ld.DaemonError, match="only 1.0 MiB are available"):
            next(batches := iter(loader))
        with_memory(tmp_path, 2**30)
        assert numbers_in(batches) == list(range(8)) and not loader.stats().skipped


def check_batch_comes_again(folder):
    with ld.Loader(ld.dataset(x=ld.npy("x.npy").rows(), root=folder), num_workers=0, **SKIPPING) as loader:
        batches = iter(loader)
        with memory_left(32 * MIB), pytest.raises((MemoryError, ld.DaemonError)):
            next(batches)
        assert [batch["x"][0, 0] for batch in batches] == [1, 2]


def test_a_batch_for_which_the_trainer_had_no_memory_comes_again(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (2, 100 * MIB))[:, 0] = 1, 2
    in_fresh_process(check_batch_comes_again, tmp_path)


def test_a_file_that_asks_for_more_than_any_machine_has_is_damaged(tmp_path):
    for number in range(3):
        Image.new("L", (8, 8), number).save(tmp_path / f"{number}.jp2")
    content = (tmp_path / "1.jp2").read_bytes()
    box = content.index(b"jp2h") - 4
    (tmp_path / "1.jp2").write_bytes(content[:box] + struct.pack(">I4sQ", 1, b"jp2h", 2**50) + content[box + 8 :])
    with ld.Loader(ld.dataset(x=ld.image("{n}.jp2"), root=tmp_path), 3, num_workers=0, **SKIPPING) as loader:
        assert [np.unique(batch["x"]).tolist() for batch in loader] == [[0, 2]]
        assert "more memory than this machine has" in str(loader.stats().skipped)


@pytest.mark.parametrize("keywords", [{"num_workers": 0}, {"num_workers": 1}, {"num_workers": 1, "transform": dict}])
def test_an_error_that_the_caller_is_handling_is_no_shortage(tmp_path, keywords):
    """As where a script tries again with smaller batches."""
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.full(100, number))
    (tmp_path / "1.npy").write_text("damaged")
    try:
        raise MemoryError
    except MemoryError:
        with ld.Loader(ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path), 3, **SKIPPING | keywords) as loader:
            assert [batch["x"][:, 0].tolist() for batch in loader] == [[0, 2]]


def test_batches_go_singly_where_their_bundles_do_not_fit(tmp_path):
    data = numbered(tmp_path, 1000, 1024)
    with limited(resource.RLIMIT_FSIZE, MIB // 4), ld.Loader(data, 4, num_workers=1, framework="numpy") as loader:
        assert numbers_in(loader) == list(range(1000))


def test_a_limit_on_file_sizes_is_named_though_no_file_is_written(tmp_path):
    data = numbered(tmp_path, 8, MIB // 4)
    with limited(resource.RLIMIT_FSIZE, 4 * MIB):
        with ld.Loader(data, 8, num_workers=1, **SKIPPING) as loader, pytest.raises(ld.DaemonError, match="ulimit -f"):
            list(loader)
        with ld.Loader(data, 2, num_workers=1, **SKIPPING) as loader:
            assert numbers_in(loader) == list(range(8))
