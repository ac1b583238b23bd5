"""A layout that costs many times the bytes that are used is named once, and no other is."""

from contextlib import contextmanager

import h5py
import numpy as np
import pytest

import loaderd as ld
from loaderd.read import amplification
from loaderd.read.decoder import Decoder
from read.chunked import WIDTH, compressed
from support import Served, numbered, numbers_in
from watching import forked_loader, spy

COUNT, CHUNK = 8192, 32  # 16 MiB, twice what an open file keeps of its chunks

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def data(tmp_path):
    return compressed(tmp_path, count=COUNT, chunk=CHUNK)


def read_all(data, shuffle, **keywords):
    with ld.Loader(data, 64, shuffle, framework="numpy", **keywords) as loader:
        assert sorted(numbers_in(loader)) == list(range(len(data)))


def read_a_batch(data, shuffle, **keywords):
    with ld.Loader(data, 8, shuffle, framework="numpy", **keywords) as loader:
        next(iter(loader))


@contextmanager
def warned_once(words):
    with pytest.warns(RuntimeWarning, match=words) as caught:
        yield
    assert len(caught) == 1


def test_small_rows_beyond_memory(tmp_path, forked, monkeypatch):
    monkeypatch.setenv("LOADERD_RESIDENT", "0")
    monkeypatch.setattr(amplification, "EPOCH_BYTES_MATTER", 0)
    words = "'x' reads 5 times.*x_.*shuffle='blocks'"
    with warned_once(words), forked(numbered(tmp_path, 2000, 32), 50, True) as loader:
        numbers_in(loader)


def test_an_exact_shuffle_of_chunks(data):
    with warned_once("exact shuffle of the field 'x' decodes 32 times.*all.h5.*shuffle='blocks'"):
        read_all(data, True, cache=False)


def test_block_order_without_workers(data):
    with warned_once("block order of the field 'x' decodes 32 times.*num_workers"):
        read_all(data, "blocks", num_workers=0)


def test_block_order_without_room_for_its_window(data, tmp_path):
    options = "--workers=1", "--memory=4MiB", "--cache=0"
    with Served(tmp_path / "daemon", tmp_path, *options) as daemon, warned_once("decodes 32 times.*--memory"):
        read_all(data, "blocks", address=daemon.address)


def test_block_order_of_parts_of_rows(data, tmp_path):
    x, y = (ld.h5("all.h5", key).rows() for key in "xy")
    with warned_once("block order of the field 'x' decodes 64 times.*cache="):
        read_all(ld.dataset(x=x[: WIDTH // 2], y=y, root=tmp_path), "blocks", cache=False)


def windows(folder, length):
    x, y = (ld.h5("all.h5", key) for key in "xy")
    return ld.dataset(x=x.windows(length, stride=1), y=y.windows(length, stride=1), root=folder)


def test_block_order_decodes_overlapping_windows_a_block_at_a_time(data, tmp_path, monkeypatch):
    decoded = spy(monkeypatch, tmp_path, Decoder, "decode_rows", lambda _, group, rows, others: len(rows))
    overlapping = windows(tmp_path, 4)
    with forked_loader("in place", overlapping, 64, "blocks", cache=False) as loader:
        batches = list(loader)
    assert sorted(first for batch in batches for first in batch["y"][:, 0]) == list(range(len(overlapping)))
    assert all((batch["x"] == batch["y"][..., None]).all() for batch in batches)
    assert sum(map(int, decoded.read())) < 1.5 * COUNT  # one by one, it would be 4


def test_overlapping_windows_take_no_buffer_from_other_fields(data, tmp_path):
    x = ld.h5("all.h5", "x")
    both = ld.dataset(x=x.windows(4, stride=1), next=x.windows(1, stride=1, shift=4), root=tmp_path)
    options = "--workers=1", "--memory=64MiB", "--cache=0"
    with Served(tmp_path / "daemon", tmp_path, *options) as daemon, warned_once("field 'x' decodes.*--memory"):
        read_a_batch(both, "blocks", address=daemon.address)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_block_order_is_not_advised_where_it_cannot_help(tmp_path, shuffle):
    compressed(tmp_path, count=COUNT, chunk=128)
    with warned_once(r"field 'x' decodes .* Give cache=.* in each chunk\. Block order and the cache need"):
        read_a_batch(windows(tmp_path, 16), shuffle, num_workers=0)


@pytest.mark.parametrize("remedy", [{"shuffle": "blocks", "cache": False}, {"shuffle": True}])
def test_the_remedies_silence_it(data, remedy):
    read_all(data, **remedy)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_what_is_decoded_once_is_no_waste(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(amplification, "EPOCH_BYTES_MATTER", 0)
    np.savez_compressed(
        tmp_path / "all.npz", x=np.arange(COUNT, dtype="f4").repeat(WIDTH).reshape(-1, WIDTH), y=np.arange(COUNT)
    )
    x, y = (ld.npz("all.npz", key).rows() for key in "xy")
    read_all(ld.dataset(x=x, y=y, root=tmp_path), shuffle, num_workers=0)
    read_all(compressed(tmp_path, count=COUNT // 4), shuffle, num_workers=0)
    read_all(compressed(tmp_path, count=COUNT, compression=None), shuffle, num_workers=0)


@pytest.mark.parametrize("stored_in", ["h5", "export"])
def test_texts_that_are_read_singly_are_no_waste(tmp_path, monkeypatch, stored_in):
    monkeypatch.setattr(amplification, "EPOCH_BYTES_MATTER", 0)
    monkeypatch.setattr(amplification, "RETAINED_BYTES", 0)
    texts = [b"caption %d" % number for number in range(500)]
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file["text"] = texts
    data = ld.dataset(text=ld.h5("all.h5", "text").rows(), root=tmp_path)
    if stored_in == "export":
        with ld.Loader(data, 100, num_workers=0, framework="numpy") as loader:
            ld.export(loader, tmp_path / "out")
        data = ld.exported(tmp_path / "out")
    with ld.Loader(data, 100, True, num_workers=0, framework="numpy") as loader:
        assert sorted(text for batch in loader for text in batch["text"]) == sorted(texts)
