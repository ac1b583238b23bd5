"""A lack of descriptors is worked round, waited out or named. It is never blamed on a file."""

import pickle
import time
from contextlib import ExitStack

import h5py
import numpy as np
import pytest
import soundfile
from PIL import Image

import loaderd as ld
from loaderd.system import shortage
from support import LOADERD, Served, numbered, numbers_in
from system.machines import descriptors_left, run

NUMPY = {"framework": "numpy", "output": "x", "on_error": "skip"}
TOO_MANY = "too many open files.*ulimit -n"
FILES, SOURCES = 6, 60


def save_h5(path, array):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=array, compression="lzf")


FORMATS = {
    "npy": (np.save, ld.npy),
    "npz": (lambda path, array: np.savez_compressed(path, x=array), lambda pattern: ld.npz(pattern, "x")),
    "h5": (save_h5, lambda pattern: ld.h5(pattern, "x")),
    "pkl": (lambda path, array: path.write_bytes(pickle.dumps(array)), ld.pickle),
    "png": (lambda path, array: Image.fromarray(array).save(path), ld.image),
    "wav": (lambda path, array: soundfile.write(path, array.ravel().astype("f4"), 8000, "FLOAT"), ld.audio),
}


def files_of(folder, suffix, count=FILES):
    """A file for each sample, which holds nothing but the sample's number."""
    save, field = FORMATS[suffix]
    for number in range(count):
        save(folder / f"{number}.{suffix}", np.full((16, 16), number, "u1"))
    return ld.dataset(x=field(f"{{n}}.{suffix}"), root=folder)


def numbers(batches):
    return [int(value) for batch in batches for sample in batch for value in np.unique(sample)]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(shortage, "RETRY_DELAYS_S", (0,))


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_sample_that_cannot_be_opened_is_neither_skipped_nor_lost(tmp_path, impatient, suffix, transform):
    with ld.Loader(files_of(tmp_path, suffix), 2, num_workers=0, transform=transform, **NUMPY) as loader:
        assert numbers(loader) == list(range(FILES))
        batches = iter(loader)
        with descriptors_left(0), pytest.raises(ld.DaemonError, match=TOO_MANY):
            next(batches)
        assert numbers(batches) == list(range(FILES)) and not loader.stats().skipped


@pytest.mark.parametrize("suffix", FORMATS)
def test_indexing_names_the_shortage_and_does_not_remember_it(tmp_path, impatient, suffix):
    (tmp_path / "first").mkdir()
    files_of(tmp_path / "first", suffix)[0]  # loads the format's libraries
    data = files_of(tmp_path, suffix)
    with descriptors_left(0), pytest.raises(ld.DaemonError, match=TOO_MANY):
        len(data)
    assert numbers(ld.Loader(data, 2, num_workers=0, **NUMPY)) == list(range(FILES))


def test_a_short_shortage_is_waited_out(tmp_path, monkeypatch):
    with ld.Loader(files_of(tmp_path, "npy"), 2, num_workers=0, **NUMPY) as loader:
        assert numbers(loader) == list(range(FILES))
        with descriptors_left(0) as give_back:
            monkeypatch.setattr(time, "sleep", lambda seconds: seconds and give_back())
            assert numbers(loader) == list(range(FILES))


@pytest.mark.parametrize("suffix", ["npy", "h5"])
def test_loaders_in_one_process_leave_each_other_descriptors(tmp_path, suffix):
    """As when validation runs in the middle of an epoch, twice over."""
    files_of(tmp_path, suffix, 150)
    data = ld.dataset(x=FORMATS[suffix][1](f"{{n}}.{suffix}").rows(), root=tmp_path)
    with ExitStack() as stack:
        loaders = [stack.enter_context(ld.Loader(data, 16, num_workers=0, **NUMPY)) for _ in range(4)]
        with descriptors_left(100):
            in_step = [numbers(batches) for batches in zip(*loaders, strict=True)]
    assert in_step == [[number] * 4 * 16 for number in range(150)]


def test_user_code_that_runs_out_is_not_skipped(tmp_path):
    class Opening:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            try:
                with open(__file__):
                    return index
            except OSError as error:
                raise ValueError("a bad sample") from error

    with ld.Loader(Opening(), num_workers=0, framework="numpy", on_error="skip") as loader:
        assert len(list(loader)) == 4
        with descriptors_left(0), pytest.raises(ValueError, match="a bad sample"):
            list(loader)
        assert not loader.stats().skipped


TRAINER = """
import sys
from pathlib import Path
import loaderd as ld
from loaderd.system import shortage
from system.machines import descriptors_left
from support import numbered, numbers_in

shortage.RETRY_DELAYS_S = ()
data, keywords = numbered(Path(sys.argv[1]), 40), eval(sys.argv[2])
for count in (200, *range(0, 20), 32):
    with descriptors_left(count):
        try:
            with ld.Loader(data, 8, framework="numpy", num_workers=1, on_error="skip", **keywords) as loader:
                print(numbers_in(loader) == list(range(40)))
        except (ld.DaemonError, OSError) as error:
            print("short" if "too many open files" in str(error).lower() else repr(error))
"""


@pytest.mark.parametrize("kind", ["private", "shared", "user code"])
def test_a_trainer_survives_with_any_number_of_descriptors(tmp_path, address, kind):
    """ZeroMQ aborts its process if it lacks one at the wrong moment."""
    keywords = {"private": "{}", "shared": repr({"address": address}), "user code": "{'transform': dict}"}[kind]
    outcomes = run(TRAINER, tmp_path, keywords)
    assert set(outcomes) == {"True", "short"} and outcomes[0] == outcomes[-1] == "True"


def test_workers_keep_within_a_low_hard_limit(tmp_path):
    files_of(tmp_path, "npy", 200)
    data = ld.dataset(x=ld.npy("{n}.npy").rows(), root=tmp_path)
    program = ["prlimit", "--nofile=64:64", *LOADERD]
    with Served(tmp_path / "daemon", tmp_path, "--workers", "2", program=program) as served:
        for shuffle in (False, True):
            with ld.Loader(data, 64, shuffle, address=served.address, **NUMPY) as loader:
                assert sorted(numbers(loader)) == sorted(16 * [*range(200)])


def test_a_full_daemon_refuses_a_new_job_and_serves_the_others(tmp_path):
    data, program = numbered(tmp_path, 64), ["prlimit", "--nofile=128:128", *LOADERD]
    with Served(tmp_path / "daemon", tmp_path, "--workers", "1", program=program) as served, ExitStack() as stack:
        loaders = []
        with pytest.raises(ld.DaemonError, match=TOO_MANY):
            for _ in range(64):
                loaders.append(stack.enter_context(ld.Loader(data, 8, address=served.address, framework="numpy")))
                assert numbers_in(loaders[-1]) == list(range(64))
        assert len(loaders) > 2 and all(numbers_in(loader) == list(range(64)) for loader in loaders[:2])


@pytest.fixture
def virtual(tmp_path):
    """A virtual dataset whose every row lies in a file of its own, and is its number plus one."""
    layout = h5py.VirtualLayout((SOURCES, 100), "u1")
    for row in range(SOURCES):
        save_h5(tmp_path / f"{row}.h5", np.full((1, 100), row + 1, "u1"))
        layout[row : row + 1] = h5py.VirtualSource(f"{row}.h5", "x", (1, 100))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return ld.dataset(x=ld.h5("all.h5", "x").rows(), root=tmp_path)


def test_virtual_sources_are_closed_in_time(virtual):
    with ld.Loader(virtual, 4, num_workers=0, **NUMPY) as loader, descriptors_left(SOURCES // 2):
        assert numbers(loader) == list(range(1, SOURCES + 1))


def test_a_sample_of_many_virtual_sources_is_read_whole(tmp_path, virtual):
    with ld.Loader(ld.dataset(x=ld.h5("all.h5", "x"), root=tmp_path), None, num_workers=0, **NUMPY) as loader:
        batches = iter(loader)
        with descriptors_left(SOURCES // 2):
            assert numbers(batches) == list(range(1, SOURCES + 1))
