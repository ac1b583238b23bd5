"""Data that does not fit in memory passes the page cache, and arrives as right as any other."""

import errno
import fcntl
import mmap
import os
import tempfile
import weakref

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loaderd as ld
from clocks import Clock
from every_route import fresh
from loaderd.read import residency
from loaderd.read.cache import block_cache, shuffle_buffer
from loaderd.storage.local import aio
from loaderd.storage.local.direct import DirectFile
from loaderd.storage.ranges import cache_probe, latency_probe, prefetch
from loaderd.storage.ranges.reader import RangeReader
from loaderd.storage.registry import open_file
from storage.page_cache import PageCache
from support import Served, numbered, numbers_in, wait_until
from watching import die_once, spy

MIB = 2**20
STRIPE = 4 * MIB
ROW = 32 * 2**10


@pytest.fixture(autouse=True)
def quick_disk(tmp_path, monkeypatch):
    """Forked workers find a disk that takes direct reads and never makes them wait, whatever the real one does."""
    Clock().install(monkeypatch, latency_probe, cache_probe)
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        except OSError:  # as on a tmpfs before Linux 6.6
            monkeypatch.setattr(os, "O_DIRECT", os.O_APPEND)  # a flag that reads ignore


@pytest.fixture
def nothing_fits(monkeypatch):
    monkeypatch.setenv("LOADERD_RESIDENT", "0")


@pytest.fixture
def a_third_fits(monkeypatch):
    """Of 96 MiB, however little memory the machine has left."""
    monkeypatch.setenv("LOADERD_RESIDENT", "32MiB")
    monkeypatch.setattr(residency, "available_memory", lambda: 1024 * MIB)


@pytest.fixture(scope="module")
def tight_address(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("tight"), tmp_path_factory.getbasetemp()
    with Served(folder, root, env={"LOADERD_RESIDENT": "0"}) as served:
        yield served.address


def write(folder, layout, values):
    """The field that holds these rows."""
    if layout == "files":
        for number, row in enumerate(values):
            np.save(folder / f"{number}.npy", row)
        return ld.npy("{n}.npy")
    if layout == "shards":
        for number, part in enumerate(np.array_split(values, 3)):
            np.save(folder / f"{number}.npy", part)
        return ld.npy("{n}.npy").rows()
    with h5py.File(folder / "all.h5", "w") as file:
        if layout == "keys":
            file.update({str(number): row for number, row in enumerate(values)})
            return ld.h5("all.h5", "{n}")
        file.create_dataset("x", data=values, chunks=(min(7, len(values)), *values.shape[1:]), compression="gzip")
        return ld.h5("all.h5", "x").rows()


@settings(max_examples=30)
@given(
    layout=st.sampled_from(["files", "shards", "keys", "chunks"]),
    count=st.integers(3, 1200),
    width=st.sampled_from([33, 255, 256, 1001, 9000]),
    dtype=st.sampled_from(["u1", "<i2", ">f4"]),
    batch_size=st.sampled_from([7, 64, 500]),
    shuffle=st.sampled_from([False, True, "blocks"]),
    world_size=st.sampled_from([1, 2, 3]),
)
def test_batches_equal_the_stored_rows(
    tmp_path, tight_address, layout, count, width, dtype, batch_size, shuffle, world_size
):
    count = count if layout in ("shards", "chunks") else count // 8 + 3
    values, folder = np.random.default_rng(count).integers(0, 250, (count, width)).astype(dtype), fresh(tmp_path)
    np.save(folder / "numbers.npy", np.arange(count))
    (folder / "x").mkdir()
    data = ld.dataset(x=write(folder / "x", layout, values), root=folder / "x")
    order = ld.dataset(x=ld.npy("numbers.npy").rows(), root=folder)
    share = {"rank": world_size - 1, "world_size": world_size, "seed": 1, "framework": "numpy", "output": "x"}
    with ld.Loader(data, batch_size, shuffle, address=tight_address, cache=False, **share) as loader:
        plain = ld.Loader(order, batch_size, shuffle, num_workers=0, **share)
        if shuffle == "blocks":  # a block's length follows from the size of a sample
            plain = ld.Loader(data, batch_size, shuffle, num_workers=0, **share)
        for _ in range(2):
            for batch, expected in zip(loader, plain, strict=True):
                np.testing.assert_array_equal(batch, expected if shuffle == "blocks" else values[expected])


def assert_only_the_resident_part_is_cached(cache, scraps):
    """Of 96 MiB, with room for 32. A stripe is cached or not, but for `scraps` bytes that it shares with others."""
    stripes = cache.cached_bytes(STRIPE)
    assert 20 * MIB <= sum(stripes) <= 44 * MIB
    assert [size for size in stripes if scraps < size < STRIPE - scraps] == []


@pytest.mark.parametrize("was_cached", [False, True])
@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_only_the_resident_part_stays_in_the_page_cache(
    tmp_path, forked, monkeypatch, a_third_fits, shuffle, was_cached
):
    data, cache = numbered(tmp_path, 3072, ROW // 4), PageCache(monkeypatch, tmp_path.glob("x_*.npy"))
    if was_cached:
        cache.fill()
    with forked(data, 64, shuffle, persistent_workers=True) as loader:
        for _ in range(2):
            assert sorted(numbers_in(loader)) == list(range(3072))
    assert_only_the_resident_part_is_cached(cache, scraps=ROW)  # a row belongs to the stripe that it starts in


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_threads_clear_out_the_pages_that_another_program_left(tmp_path, forked, monkeypatch, a_third_fits, shuffle):
    monkeypatch.setattr(latency_probe, "_is_slow", lambda *_: True)
    monkeypatch.setattr(latency_probe, "THREADED_BATCHES", 10**6)
    data, cache = numbered(tmp_path, 3072, ROW // 4), PageCache(monkeypatch, tmp_path.glob("x_*.npy"))
    cache.fill()
    with forked(data, 64, shuffle) as loader:
        for _ in range(2):
            assert sorted(numbers_in(loader)) == list(range(3072))
    assert_only_the_resident_part_is_cached(cache, scraps=STRIPE // ROW * mmap.PAGESIZE)  # rows share pages


def test_a_block_that_crosses_a_stripe_neither_evicts_nor_caches_its_other_part(
    tmp_path, forked, monkeypatch, a_third_fits
):
    advice = spy(monkeypatch, tmp_path, os, "posix_fadvise", lambda _, *numbers: " ".join(map(str, numbers)))
    values = np.repeat(np.arange(10_000), 2500).reshape(-1, 2500).astype("float32")
    np.save(tmp_path / "x.npy", values)
    with forked(ld.dataset(x=ld.npy("x.npy").rows(), root=tmp_path), 64, "blocks", output="x") as loader:
        assert sorted(row[0] for batch in loader for row in batch.copy()) == list(range(10_000))
    calls = [tuple(map(int, line.split())) for line in advice.read()]
    cleared = {start // STRIPE for start, size, kind in calls if (size, kind) == (STRIPE, os.POSIX_FADV_DONTNEED)}
    assert 14 <= len(cleared) <= 17  # of 24, with room for 8
    asked = [(start, start + size) for start, size, kind in calls if kind == os.POSIX_FADV_WILLNEED]
    spilt = [end % STRIPE for _, end in asked if end // STRIPE in cleared]
    assert spilt and max(spilt) <= values[0].nbytes  # a row belongs to the stripe that it starts in


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize(
    ("owner", "name", "code"), [(aio.ReadQueue, "__init__", errno.EPERM), (aio.ReadQueue, "wait", errno.EINVAL)]
)
def test_it_works_where_direct_reads_are_refused(
    tmp_path, forked, monkeypatch, nothing_fits, shuffle, owner, name, code
):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(owner, name, refuse)
    refusals = spy(monkeypatch, tmp_path, owner, name)
    with forked(numbered(tmp_path, 4000, 300), 20, shuffle) as loader:
        assert sorted(numbers_in(loader)) == list(range(4000))
    assert 0 < len(refusals.read()) <= 16  # for each worker and sector size, those that were under way


def test_passing_disk_errors_do_not_end_direct_reads(tmp_path, forked, monkeypatch, nothing_fits):
    def wait(queue, submission):
        real(queue, submission)
        if 5 <= len(waits.read()) < 25:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    real = aio.ReadQueue.wait
    monkeypatch.setattr(aio.ReadQueue, "wait", wait)
    waits = spy(monkeypatch, tmp_path, aio.ReadQueue, "wait")
    with forked(numbered(tmp_path, 4000, 1024), 20, True, num_workers=1, prefetch_factor=2) as loader:  # singly
        assert sorted(numbers_in(loader)) == list(range(4000))
    assert len(waits.read()) >= 200


def test_a_file_that_is_read_directly_is_recognised_after_a_chmod(tmp_path):
    (path := tmp_path / "file").write_bytes(np.random.default_rng(0).bytes(50_001))
    with open_file(str(path)) as file:
        stamp = file.stamp()
    wait_until(lambda: file.stat.is_settled)
    path.chmod(0o400)
    with DirectFile(str(path)) as direct:
        assert direct.stat != file.stat and direct.checksum() == stamp[-1]
        direct.check_unchanged(stamp)


def test_reads_that_nobody_waits_for_free_their_buffers(tmp_path):
    def start():
        submission = aio.Submission(np.frombuffer(mmap.mmap(-1, 4096), np.uint8))
        queue.submit(submission, *np.array([[file.fileno()], [0], [0], [4096], [4096]]))
        return weakref.ref(submission.memory)

    (tmp_path / "page").write_bytes(bytes(4096))
    with open(tmp_path / "page", "rb") as file:  # without O_DIRECT, a read ends within its submission
        queue = aio.ReadQueue()
        buffers = [start() for _ in range(5)]
        assert [buffer() is None for buffer in buffers] == [True] * 4 + [False]
        queue.drain()


def test_parts_of_different_types_are_not_read_twice(tmp_path, forked, monkeypatch, nothing_fits):
    values = np.arange(600 * 500).reshape(600, 500)
    np.save(tmp_path / "a.npy", values[:300].astype("i4"))
    np.save(tmp_path / "b.npy", values[300:].astype("f8"))
    a, b = (ld.dataset(x=ld.npy(name, dtype="f4").rows(), root=tmp_path) for name in ("a.npy", "b.npy"))
    fetches = spy(monkeypatch, tmp_path, prefetch.Prefetcher, "start")
    with forked(a + b, 100, True) as loader:
        rows = np.concatenate([batch["x"] for batch in loader])
    np.testing.assert_array_equal(rows[rows[:, 0].argsort()], values)
    assert not fetches.read()


def test_a_batch_may_be_larger_than_the_buffers(tmp_path, forked, monkeypatch, nothing_fits):
    monkeypatch.setattr(prefetch, "PIECE_BYTES", 8192)
    monkeypatch.setattr(prefetch, "AHEAD_BYTES", 20_000)
    monkeypatch.setattr(prefetch, "READ_BYTES", 4096)
    monkeypatch.setattr(aio, "DEPTH", 4)
    reads = spy(monkeypatch, tmp_path, aio.ReadQueue, "submit")
    with forked(numbered(tmp_path, 3000, 300), 700, True) as loader:
        assert sorted(numbers_in(loader)) == list(range(3000))
    assert len(reads.read()) > 100


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("damage", ["truncate", "rewrite"])
def test_a_file_that_changes_is_an_error(tmp_path, tight_address, shuffle, damage):
    with ld.Loader(numbered(tmp_path, 6000, 300), 100, shuffle, framework="numpy", address=tight_address) as loader:
        assert len(numbers_in(loader)) == 6000
        if damage == "truncate":
            os.truncate(tmp_path / "x_1.npy", 5000)
        else:
            np.save(tmp_path / "x_1.npy", np.zeros((3000, 300), "float32"))
        with pytest.raises(ld.DataError, match="x_1.npy.*(truncated|changed)"):
            for _ in range(100):
                numbers_in(loader)


def test_odd_and_broken_files_among_direct_reads(tmp_path, tight_address):
    values = np.arange(200 * 900, dtype="f4").reshape(200, 30, 30)
    data = ld.dataset(x=write(tmp_path, "files", values), root=tmp_path)
    np.save(tmp_path / "50.npy", np.asfortranarray(values[50]))
    np.save(tmp_path / "90.npy", values[90].astype(">f4"))
    os.truncate(tmp_path / "150.npy", 3700)
    with ld.Loader(data, 16, output="x", on_error="skip", framework="numpy", address=tight_address) as loader:
        np.testing.assert_array_equal(np.concatenate(list(loader)), np.delete(values, 150, 0))


def test_workers_read_each_block_once_between_them(tmp_path, forked, monkeypatch, nothing_fits):
    loads = spy(
        monkeypatch, tmp_path, block_cache.BlockCache, "_load", lambda _, blocks, *__: " ".join(map(str, blocks))
    )
    singly = spy(monkeypatch, tmp_path, RangeReader, "_read_now")
    with forked(numbered(tmp_path, 8192, 40), 64, "blocks", num_workers=3) as loader:
        assert sorted(numbers_in(loader)) == list(range(8192))
    assert sorted(map(int, " ".join(loads.read()).split())) == list(range(1, 257))
    assert not singly.read()


@pytest.mark.parametrize("places", [3, 70])
def test_a_window_whose_places_are_given_away_all_the_time(tmp_path, forked, monkeypatch, nothing_fits, places):
    monkeypatch.setattr(shuffle_buffer.ShuffleBuffer, "places_needed", lambda *_: places)
    with forked(numbered(tmp_path, 3000, 40), 50, "blocks", num_workers=3) as loader:
        assert sorted(numbers_in(loader)) == list(range(3000))


def test_a_worker_may_die_while_it_loads_blocks(tmp_path, forked, monkeypatch, nothing_fits):
    die_once(monkeypatch, tmp_path, aio.ReadQueue, "wait", after=1)
    with forked(numbered(tmp_path, 8192, 40), 64, "blocks") as loader:
        assert sorted(numbers_in(loader)) == list(range(8192))
        assert loader.stats().worker_restarts == 1


def test_an_unusable_limit_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADERD_RESIDENT", "lots")
    data = numbered(tmp_path, 8)
    with pytest.raises(ValueError, match="LOADERD_RESIDENT.*lots"), ld.Loader(data, framework="numpy") as loader:
        list(loader)


@pytest.mark.parametrize("is_direct", [False, True])
def test_reading_in_place_notices_data_after_an_array(tmp_path, forked, request, is_direct):
    if is_direct:
        request.getfixturevalue("nothing_fits")
    data = ld.dataset(x=write(tmp_path, "files", np.zeros((96, 30, 30), "f4")), root=tmp_path)
    with open(tmp_path / "70.npy", "ab") as file:
        np.save(file, np.zeros(3))
    with (
        pytest.warns(RuntimeWarning, match="70.npy.*follow its first array") as caught,
        forked(data, 16, False) as loader,
    ):
        assert sum(len(batch["x"]) for batch in loader) == 96
    assert sum("first array" in str(warning.message) for warning in caught) == 1
