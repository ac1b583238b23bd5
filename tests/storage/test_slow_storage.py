"""Where every call waits, threads make the calls, and the batches stay the same."""

import os
import threading

import h5py
import numpy as np
import pytest
import soundfile

import loaderd as ld
from clocks import Clock, Gate
from loaderd.storage.ranges import latency_probe, prefetch, read_threads, reader
from watching import Notes, spy

COUNT = 96


@pytest.fixture
def gate():
    """Each forked worker has its own."""
    return Gate(4)


@pytest.fixture
def callers(tmp_path, monkeypatch, gate):
    """Makes each open and read of the test's data seem slow to workers, and notes which thread made it."""
    notes, test, clock = Notes(tmp_path / "callers"), os.getpid(), Clock().install(monkeypatch, latency_probe)
    (tmp_path / "data").mkdir()

    def delayed(call):
        def wrapper(target, *arguments, **keywords):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else str(target)
            if path.startswith(f"{tmp_path}/data/") and os.getpid() != test:
                notes.add(threading.current_thread().name)
                clock.sleep(0.003)
                gate.pass_through()
            return call(target, *arguments, **keywords)

        return wrapper

    for name in "open", "pread", "preadv":
        monkeypatch.setattr(os, name, delayed(getattr(os, name)))
    return notes


def write(folder, layout):
    values = np.random.default_rng(0).integers(-999, 999, (COUNT, 700), "i2")
    if layout == "rows":
        np.save(folder / "all.npy", values)
        return ld.npy("all.npy").rows()
    for number, row in enumerate(values):
        if layout == "npy":
            np.save(folder / f"{number}.npy", row)
        elif layout == "ragged":
            np.save(folder / f"{number}.npy", row[number:])
        elif layout == "npz":
            np.savez_compressed(folder / f"{number}.npz", x=row)
        elif layout == "audio":
            soundfile.write(folder / f"{number}.flac", row, 8000)
        else:
            with h5py.File(folder / f"{number}.h5", "w") as file:
                file.create_dataset("x", data=row, compression="gzip" if layout == "h5-gzip" else None)
    others = {"npz": ld.npz("{n}.npz", "x"), "audio": ld.audio("{n}.flac")}
    return ld.h5("{n}.h5", "x") if layout.startswith("h5") else others.get(layout, ld.npy("{n}.npy"))


@pytest.mark.parametrize("layout", ["npy", "ragged", "rows", "npz", "audio", "h5", "h5-gzip"])
def test_calls_overlap(tmp_path, forked, callers, layout):
    data = ld.dataset(x=write(tmp_path / "data", layout), root=tmp_path / "data")
    plain = ld.Loader(data, 32, True, pad=0, seed=3, num_workers=0, framework="numpy")
    with forked(data, 32, True, pad=0, num_workers=1) as loader:
        for _ in range(2):
            for batch, expected in zip(loader, plain, strict=True):
                np.testing.assert_array_equal(batch["x"], expected["x"])
    assert len(set(callers.read())) > 4


@pytest.mark.parametrize("layout", ["npy", "ragged", "rows"])
def test_the_worker_reads_for_itself_when_threads_run_out(tmp_path, forked, monkeypatch, callers, gate, layout):
    def start_two(thread):
        if threading.active_count() > 2 and os.getpid() != test:
            refusals.add("refused")
            gate.open()
            raise RuntimeError("can't start new thread")
        start(thread)

    data = ld.dataset(x=write(tmp_path / "data", layout), root=tmp_path / "data")
    start, test, refusals = threading.Thread.start, os.getpid(), Notes(tmp_path / "refusals")
    monkeypatch.setattr(threading.Thread, "start", start_two)
    monkeypatch.setattr(prefetch, "PIECE_BYTES", 4096)
    monkeypatch.setattr(prefetch, "AHEAD_BYTES", 8192)  # so that one batch starts the pieces of another
    plain = ld.Loader(data, 32, True, pad=0, seed=3, num_workers=0, framework="numpy")
    with forked(data, 32, True, pad=0, num_workers=1) as loader:
        for batch, expected in zip(loader, plain, strict=True):
            np.testing.assert_array_equal(batch["x"], expected["x"])
    assert refusals.read()


def test_the_files_that_threads_hold_are_limited_in_bytes(tmp_path, forked, monkeypatch, callers):
    data = ld.dataset(x=write(tmp_path / "data", "h5-gzip"), root=tmp_path / "data")
    monkeypatch.setattr(reader, "SNAPSHOTS_BYTES", int(5.5 * os.path.getsize(tmp_path / "data/0.h5")))
    copies = spy(monkeypatch, tmp_path, read_threads, "_snapshot")
    with forked(data, COUNT, False, num_workers=1, cache=False) as loader:
        [batch] = loader
    np.testing.assert_array_equal(batch["x"], [sample["x"] for sample in data])
    assert len(copies.read()) == 5


@pytest.mark.parametrize("layout", ["npy", "ragged"])
def test_a_threads_failure_names_its_file(tmp_path, forked, callers, layout):
    data = ld.dataset(x=write(tmp_path / "data", layout), root=tmp_path / "data")
    os.truncate(tmp_path / "data/70.npy", 300)
    with pytest.raises(ld.DataError, match="70.npy.*truncated"), forked(data, 32, True, pad=0) as loader:
        list(loader)
    assert len(set(callers.read())) > 4


def test_threads_notice_data_after_an_array(tmp_path, forked, callers):
    data = ld.dataset(x=write(tmp_path / "data", "npy"), root=tmp_path / "data")
    with open(tmp_path / "data" / "70.npy", "ab") as file:
        np.save(file, np.zeros(3))
    with (
        pytest.warns(RuntimeWarning, match="70.npy.*follow its first array") as caught,
        forked(data, 16, False) as loader,
    ):
        assert sum(len(batch["x"]) for batch in loader) == COUNT
    assert sum("first array" in str(warning.message) for warning in caught) == 1
