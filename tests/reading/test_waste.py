"""A layout that costs many times the bytes that are used is named once, and no other is."""

from contextlib import contextmanager
from itertools import islice

import h5py
import numpy as np
import pytest

import loaderd as ld
from loaderd.worker import waste
from reading.watching import forked
from support import Served, numbered, numbers_in

COUNT, CHUNK, WIDTH = 8192, 32, 512  # 16 MiB, twice what an open file keeps of its chunks

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def chunked(folder, count=COUNT, compression="gzip"):
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_dataset("x", data=np.ones((count, WIDTH), "f4"), chunks=(CHUNK, WIDTH), compression=compression)
    return ld.h5(folder / "all.h5", "x").rows()


def read_some(field, shuffle, **keywords):
    with ld.Loader(ld.dataset(x=field), 64, shuffle, output="x", framework="numpy", **keywords) as loader:
        assert [batch.mean() for batch in islice(loader, 4)] == [1] * 4


@contextmanager
def warned_once(words):
    with pytest.warns(RuntimeWarning, match=words) as caught:
        yield
    assert len(caught) == 1


def test_small_rows_beyond_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADERD_RESIDENT", "0")
    monkeypatch.setattr(waste, "EPOCH_BYTES_MATTER", 0)
    with warned_once("'x' reads 5 times.*x_.*'blocks'"), forked(numbered(tmp_path, 2000, 32), 50, True) as loader:
        numbers_in(loader)


def test_an_exact_shuffle_of_chunks(tmp_path):
    with warned_once("exact shuffle of the field 'x' decodes 32 times.*all.h5.*shuffle='blocks'"):
        read_some(chunked(tmp_path), True, cache=False)


def test_block_order_without_workers(tmp_path):
    with warned_once("block order of the field 'x' decodes 32 times.*num_workers"):
        read_some(chunked(tmp_path), "blocks", num_workers=0)


def test_block_order_without_room_for_its_window(tmp_path):
    options = "--workers=1", "--memory=4MiB", "--cache=0"
    with Served(tmp_path / "daemon", tmp_path, *options) as daemon, warned_once("decodes 32 times.*--memory"):
        read_some(chunked(tmp_path), "blocks", address=daemon.address)


def test_block_order_of_parts_of_rows(tmp_path):
    with warned_once("block order of the field 'x' decodes 64 times.*cache="):
        read_some(chunked(tmp_path)[: WIDTH // 2], "blocks", cache=False)


@pytest.mark.parametrize("remedy", [{"shuffle": "blocks", "cache": False}, {"shuffle": True}])
def test_the_remedies_silence_it(tmp_path, remedy):
    read_some(chunked(tmp_path), **remedy)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_what_is_decoded_once_is_no_waste(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(waste, "EPOCH_BYTES_MATTER", 0)
    np.savez_compressed(tmp_path / "all.npz", x=np.ones((COUNT, WIDTH), "f4"))
    read_some(ld.npz(tmp_path / "all.npz", "x").rows(), shuffle, num_workers=0)
    read_some(chunked(tmp_path, COUNT // 4), shuffle, num_workers=0)
    read_some(chunked(tmp_path, compression=None), shuffle, num_workers=0)
