"""What costs CPU to decode is decoded once, and never served for a file that has changed."""

import ctypes
import errno
import os
from collections import Counter

import h5py
import numpy as np
import pytest
import soundfile

import loaderd as ld
from loaderd.formats.audio.source import AudioSource
from loaderd.formats.hdf5.source import Hdf5Source
from loaderd.read.cache import decoded
from loaderd.system import mapping
from read.chunked import COUNT, WIDTH, compressed
from support import Served, numbers_in, wait_until
from watching import die_once, spy

DECODED_BYTES = COUNT * WIDTH * 4


@pytest.fixture
def decoded_rows(tmp_path, monkeypatch):
    """Counts how often each row has been asked of the library."""
    notes = spy(monkeypatch, tmp_path, Hdf5Source, "read", lambda _, key, at: f"{key[0]} {at[0].start} {at[0].stop}")

    def count():
        spans = (line.split()[1:] for line in notes.read() if line.startswith("x "))
        return Counter(row for span in spans for row in range(*map(int, span)))

    return count


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_each_chunk_is_inflated_once(tmp_path, forked, decoded_rows, shuffle):
    with forked(compressed(tmp_path), 32, shuffle, num_workers=3) as loader:
        for _ in range(3):
            assert sorted(numbers_in(loader)) == list(range(COUNT))
    assert decoded_rows() == Counter(range(COUNT))


def test_the_cache_can_be_turned_off(tmp_path, forked, decoded_rows):
    with forked(compressed(tmp_path), 256, False, cache=False) as loader:
        for _ in range(2):
            assert numbers_in(loader) == list(range(COUNT))
    assert decoded_rows() == Counter(2 * [*range(COUNT)])


def test_block_order_inflates_a_chunk_once_a_pass_without_the_cache(tmp_path, forked, decoded_rows):
    with forked(compressed(tmp_path, chunk=4), 64, "blocks", cache=False, num_workers=3) as loader:
        assert sorted(numbers_in(loader)) == list(range(COUNT))
    assert decoded_rows() == Counter(range(COUNT))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_cache_that_holds_a_part(tmp_path, shuffle):
    with Served(tmp_path / "daemon", tmp_path, "--cache", "1MiB") as served:
        with ld.Loader(compressed(tmp_path), 256, shuffle, address=served.address) as loader:
            for _ in range(2):
                assert sorted(numbers_in(loader)) == list(range(COUNT))
            assert 0.5 < served.status()["memory"]["cache_bytes"] / 2**20 < 1.5
        wait_until(lambda: served.status()["memory"]["cache_bytes"] == 0)


def test_the_values_that_a_full_cache_lacks_cost_it_nothing(tmp_path):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for number in range(600):
            file.create_dataset(str(number), data=np.full(2048, number), compression="gzip")
    data = ld.dataset(x=ld.h5("all.h5", "{n}"), root=tmp_path)
    with (
        Served(tmp_path / "daemon", tmp_path, "--cache", "1MiB") as served,
        ld.Loader(data, 4, output="x", address=served.address) as loader,
    ):
        for _ in range(2):
            assert [number for x in loader for number in x[:, -1].tolist()] == list(range(600))
        assert served.status()["memory"]["cache_bytes"] / 2**20 < 1.5


def test_jobs_share_one_copy_whatever_they_make_of_it(tmp_path):
    rows = compressed(tmp_path)
    windows = ld.dataset(x=ld.h5("all.h5", "x", dtype="float64").windows(2, stride=1), root=tmp_path)
    with (
        Served(tmp_path / "daemon", tmp_path) as served,
        ld.Loader(rows, 64, True, seed=1, address=served.address) as first,
        ld.Loader(windows, 64, output="x", framework="numpy", address=served.address) as second,
    ):
        assert sorted(numbers_in(first)) == list(range(COUNT))
        starts = np.concatenate(list(second))[:, :, -1]
        assert (starts[:, 1] == starts[:, 0] + 1).all() and starts.dtype == "float64"
        assert 1 <= served.status()["memory"]["cache_bytes"] / DECODED_BYTES < 1.1


def test_a_file_that_changes_is_an_error_although_it_is_cached(tmp_path, address):
    with ld.Loader(compressed(tmp_path), 64, True, address=address) as loader:
        assert len(numbers_in(loader)) == COUNT
        os.utime(tmp_path / "all.h5", (0, 0))
        with pytest.raises(ld.DataError, match="all.h5.*changed"):
            for _ in range(100):
                numbers_in(loader)


def sounds(folder, level):
    """Files of the same size and mtime, whatever their level."""
    for number in range(24):
        soundfile.write(folder / f"{number}.wav", np.full((900 + number, 2), level * number, "i2"), 8000)
        os.utime(folder / f"{number}.wav", (0, 0))
    return ld.dataset(x=ld.audio("{n}.wav", mono=True), root=folder)


def test_a_rewrite_that_keeps_size_and_mtime_is_not_served_from_the_cache(tmp_path, address):
    def levels(loader):
        return [round(level * 2**15) for batch in loader for level in batch["x"][:, 0].tolist()]

    with ld.Loader(sounds(tmp_path, 1), 8, pad=0, address=address) as earlier:
        assert levels(earlier) == list(range(24))
        with ld.Loader(sounds(tmp_path, 2), 8, pad=0, address=address) as later:
            assert levels(later) == list(range(0, 48, 2))


def test_a_transform_cannot_write_to_the_cache(tmp_path, monkeypatch):
    def doubled(sample):
        sample["x"] *= 2
        return round(sample["x"][0] * 2**15)

    reads = spy(monkeypatch, tmp_path, AudioSource, "read", lambda source, *_: source.path)
    with ld.Loader(sounds(tmp_path, 1), 24, transform=doubled) as loader:
        assert [batch.tolist() for _ in range(3) for batch in loader] == 3 * [list(range(0, 48, 2))]
    assert len(reads.read()) == 24


@pytest.mark.parametrize(
    "call", [(decoded, "allocate_pages"), (os, "pwrite")], ids=["before its bytes", "before its mark"]
)
def test_a_worker_may_die_while_it_fills_the_cache(tmp_path, forked, monkeypatch, call):
    die_once(monkeypatch, tmp_path, *call, after=2)
    with forked(compressed(tmp_path), 64, True) as loader:
        for _ in range(2):
            assert sorted(numbers_in(loader)) == list(range(COUNT))
        assert loader.stats().worker_restarts == 1


@pytest.mark.parametrize(("code", "passes"), [(errno.EINVAL, 1), (errno.ENOMEM, 2)], ids=["old kernel", "no memory"])
def test_the_kernel_may_refuse_the_caches_pages(tmp_path, forked, monkeypatch, decoded_rows, code, passes):
    def refuse(*_):
        ctypes.set_errno(code)
        return -1

    monkeypatch.setattr(mapping._libc, "madvise", refuse)
    with forked(compressed(tmp_path), 64, False, num_workers=1) as loader:
        assert [numbers_in(loader) for _ in range(2)] == [list(range(COUNT))] * 2
    assert decoded_rows()[COUNT - 1] == passes
