"""What costs CPU to decode is decoded once, and never served for a file that has changed."""

import ctypes
import errno
import os
import signal
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import chain

import h5py
import numpy as np
import psutil
import pytest
import soundfile

import loaderd as ld
from loaderd.formats.audio.source import AudioSource
from loaderd.formats.hdf5.source import Hdf5Source
from loaderd.read.cache import decoded
from loaderd.system import mapping
from loaderd.system.memfd import NODE_CACHE
from loaderd_client.transport import memory_allowance
from read.chunked import COUNT, WIDTH, compressed
from support import Served, numbers_in, wait_until
from system.machines import forks, memfd_bytes
from watching import die_once, forked_loader, spy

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


def rank_loader(data, rank, ranks=2, **keywords):
    """Like a rank's, it has a private daemon. Its workers are forks, which `decoded_rows` sees."""
    return forked_loader(
        "by sample", data, 64, True, **{"num_workers": 1, "rank": rank, "world_size": ranks} | keywords
    )


def node_caches():
    return memfd_bytes(os.getpid(), name=NODE_CACHE)


def test_ranks_decode_once_between_them_also_after_the_first_has_died(tmp_path, decoded_rows):
    data = compressed(tmp_path)
    with rank_loader(data, 0) as first:
        [daemon] = [child for child in psutil.Process().children() if "private:main" in str(child.cmdline())]
        with rank_loader(data, 1) as second:
            assert sorted(numbers_in(chain(*zip(first, second, strict=True)))) == list(range(COUNT))
            daemon.kill()
            wait_until(
                lambda: NODE_CACHE in str([each.net_connections("unix") for each in psutil.Process().children()])
            )
            assert sorted(numbers_in(chain(first, second))) == list(range(COUNT))
            assert len(node_caches()) == 1
    assert decoded_rows() == Counter(range(COUNT)) and not node_caches()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_halts_while_it_decodes_holds_up_no_other(tmp_path, fate):
    def halting_rank(report):
        def halt(*_):
            others = [each.pid for each in trainer.children(recursive=True) if each.pid != os.getpid()]
            report([trainer.pid, *others, os.getpid()])
            signal.pause()

        os.setsid()
        trainer, decoded.allocate_pages = psutil.Process(), halt
        list(rank_loader(data, 0))

    data = compressed(tmp_path)
    with forks(1, halting_rank) as (_, hear):
        pids = hear()
        with rank_loader(data, 0, ranks=1) as other:
            assert len(node_caches()) == 1
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, fate)
            assert sorted(numbers_in(other)) == list(range(COUNT))


@pytest.mark.parametrize(("cache", "quarters"), [(True, [1, 1, 2]), (DECODED_BYTES // 4, [1, 1, 1])])
def test_each_rank_adds_its_part_to_the_cache_once_unless_a_size_is_given(tmp_path, monkeypatch, cache, quarters):
    def join(report=lambda _: None):
        rank_loader(data, 1, cache=cache).close()
        report(None)

    def held_bytes():
        assert len(numbers_in(first)) == COUNT // 2
        return max(node_caches())

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(memory_allowance, "available_memory", lambda: 8 * DECODED_BYTES)  # a rank's part is a quarter
    monkeypatch.setattr(memory_allowance, "reserve", lambda *_: None)  # so that a second loader is offered as much
    data = compressed(tmp_path)
    with rank_loader(data, 0, cache=cache, persistent_workers=True) as first:
        held = [held_bytes()]
        join()
        held.append(held_bytes())
        with forks(1, join) as (_, hear):
            hear()
        held.append(held_bytes())
    assert held == pytest.approx([count * DECODED_BYTES / 4 for count in quarters], rel=0.15)


def test_ranks_share_a_cache_only_for_the_same_files_and_sizes(tmp_path):
    with ExitStack() as stack:

        def levels(data, **keywords):
            loader = ld.Loader(
                data, 24, framework="numpy", num_workers=1, transform=lambda sample: sample["x"][0], **keywords
            )
            return (next(iter(stack.enter_context(loader))) * 2**15).round().tolist()

        assert levels(sounds(tmp_path, 1)) == list(range(24))
        data = sounds(tmp_path, 2)
        assert [levels(data, cache=size) for size in (True, "32KiB", "32KiB")] == 3 * [list(range(0, 48, 2))]
        assert levels(data.subset(range(4))) == [0, 2, 4, 6] and len(node_caches()) == 4
