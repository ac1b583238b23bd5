"""What the disk cache keeps, what it evicts, and what it survives."""

import errno
import fcntl
import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import loaderd as ld
from loaderd.storage import confinement
from loaderd.storage.cache import disk, eviction
from loaderd.storage.cache.entries import STRIPE_BYTES
from loaderd.storage.file import Stat
from loaderd.storage.registry import LOCAL
from loaderd.storage.traffic import Traffic
from storage.caching import Source, entries, job, ledger, on_disk
from support import wait_until
from system.machines import environment

FILE_BYTES, LIMIT = 20_000, 600_000  # which holds about 24 of them
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def source():
    return Source()


@pytest.fixture
def no_pause(monkeypatch):
    monkeypatch.setattr(disk, "PAUSE_S", 0)
    monkeypatch.setattr(disk, "STALL_FACTOR", 0)
    monkeypatch.setattr(eviction, "REST_FACTOR", 0)


@contextmanager
def forked(function):
    (process := FORK.Process(target=function)).start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
        process.close()


def settled(path, content):
    path.write_bytes(content)
    os.utime(path, (0, time.time() - 100))
    wait_until(lambda: LOCAL.stat(str(path)).is_settled)
    return str(path)


def test_a_later_job_reads_nothing_from_the_source(source, tmp_path):
    paths = source.add("small", 5, FILE_BYTES) + source.add("large", 1, 2 * STRIPE_BYTES + 1)
    with job(source, tmp_path, paths) as store:
        assert source.misses(store, paths) == {*paths}
    with job(source, tmp_path, paths[2:], traffic=(traffic := Traffic())) as store:
        assert source.misses(store, paths[2:]) == set()
    assert (traffic.disk_cache_hits, traffic.cache_bytes) == (3 + 3, 3 * FILE_BYTES + 2 * STRIPE_BYTES + 1)


@pytest.mark.parametrize("limit", [1000, STRIPE_BYTES + 200_000, None], ids=["none", "a part", "all"])
def test_any_range_is_right_whatever_is_cached(source, tmp_path, limit):
    [path], generator = source.add("large", 1, size := 2 * STRIPE_BYTES + 999), np.random.default_rng(0)
    edges = [edge + shift for edge in (1, STRIPE_BYTES, 2 * STRIPE_BYTES, size - 1) for shift in (-1, 0, 1)]
    with job(source, tmp_path, [path], limit) as store, store.open(path) as file:
        for _ in range(10):
            ranges = np.sort(generator.choice(edges, (3, 2))).tolist()
            store.read_all(reads := [(file, start, memoryview(bytearray(end - start))) for start, end in ranges])
            assert [out.tobytes() for *_, out in reads] == [source.contents[path][start:end] for start, end in ranges]


def test_whole_files_are_read_together(source, tmp_path):
    sizes = [0, 3, 10, 11, 50, STRIPE_BYTES + 1]
    paths = [path for size in sizes for path in source.add(str(size), 1, size)]
    with job(source, tmp_path, paths) as store:
        for expected_misses in paths[1:], []:
            source.opened.clear()
            counts = store.read_starts(paths, buffers := [(bytearray(4), bytearray(7)) for _ in paths])
            assert counts == [min(size, 11) for size in sizes] and sorted(source.opened) == sorted(expected_misses)
            for path, own, count in zip(paths, buffers, counts, strict=True):
                assert b"".join(own)[:count] == source.contents[path][:11]


def test_a_rewritten_file_is_never_served_stale_and_its_old_version_gives_way(source, tmp_path):
    with job(source, tmp_path, paths := source.add("a", 16, FILE_BYTES), LIMIT) as store:
        for _ in range(3):
            assert source.misses(store, paths) == {*paths}
            assert source.misses(store, paths) == set()
            source.add("a", 16, FILE_BYTES)
    assert on_disk(tmp_path) <= LIMIT


def test_a_full_cache_recovers_from_a_rewrite_of_all_its_files(source, tmp_path, no_pause):
    for _ in range(3):
        with job(source, tmp_path, paths := source.add("a", 60, FILE_BYTES), LIMIT) as store:
            source.misses(store, paths * 2)
            assert len(source.misses(store, paths)) < 40 and on_disk(tmp_path) <= LIMIT


def test_a_file_that_is_being_written_through_a_memory_map_is_not_kept(tmp_path):
    mapped = np.memmap(path := str(tmp_path / "file"), mode="w+", shape=3)
    with job(LOCAL, tmp_path, [path]) as store:
        for value in 1, 2:
            mapped[:] = value
            wait_until(lambda: LOCAL.stat(path).is_settled)
            with store.open(path) as file:
                assert file.read(0, 3) == bytes([value] * 3)
    del mapped


def test_a_file_that_is_replaced_while_open_is_not_mixed_with_its_hits(tmp_path):
    path = settled(tmp_path / "file", b"a" * (STRIPE_BYTES + 1))
    with job(LOCAL, tmp_path, [path]) as store:
        store.read_start(path, [bytearray(1)])
        with store.open(path) as file:
            assert file.read(0, 1) == b"a"
            (new := tmp_path / "new").write_bytes(b"b" * (STRIPE_BYTES + 1))
            shutil.copystat(path, new)
            new.replace(path)
            with pytest.raises(ld.DataError, match="has changed"):
                file.read(STRIPE_BYTES, 1)


def test_a_chmod_is_no_change_but_a_rewrite_under_the_old_mtime_is(tmp_path):
    before = os.stat(path := settled(tmp_path / "file", b"old"))
    with job(LOCAL, tmp_path, [path]) as store:
        with store.open(path) as file:
            stamp = file.stamp()
        with store.open(path) as chmodded, store.open(path) as rewritten:
            os.chmod(path, 0o600)
            chmodded.check_unchanged(stamp)
            Path(path).write_bytes(b"new")
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            with pytest.raises(ld.DataError, match="changed since it was indexed"):
                rewritten.check_unchanged(stamp)


@pytest.mark.parametrize("doubt", ["unsettled", "undated", "rewritten while it is read"])
def test_a_file_whose_version_is_in_doubt_is_not_kept(source, tmp_path, monkeypatch, doubt):
    [path] = source.add("a", 1, 9)
    if doubt == "unsettled":
        monkeypatch.setattr(Stat, "is_settled", False)
    elif doubt == "undated":
        source._files[path] = Stat(9, 0, 0, 1), source.contents[path]
    with job(source, tmp_path, [path]) as store, store.open(path) as file, file.source():
        if doubt == "rewritten while it is read":
            source.add("a", 1, 9)
        assert file.read(0, 9) == source.contents[path]
    assert not entries(tmp_path)


def test_a_hit_is_confined_too(tmp_path, monkeypatch):
    with job(LOCAL, tmp_path, [path := settled(tmp_path / "file", b"secret")]) as store:
        assert store.read_starts([path], [[bytearray(9)]]) == [6] and entries(tmp_path)
        monkeypatch.setattr(confinement, "_roots", (f"{tmp_path}/served/",))
        for read in store.open, lambda path: store.read_starts([path], [[bytearray(9)]]):
            with pytest.raises(ld.DataError, match="outside the folders"):
                read(path)


def test_a_fixed_part_of_larger_data_is_hit_in_every_epoch_and_run(source, tmp_path, no_pause):
    paths, generator, missed = source.add("a", 60, FILE_BYTES), np.random.default_rng(0), []
    for _ in range(2):
        with job(source, tmp_path, paths, LIMIT) as store:
            missed += [source.misses(store, generator.permutation(paths).tolist()) for _ in range(2)]
    assert missed[1] == missed[2] == missed[3]
    assert 0.75 * LIMIT < (len(paths) - len(missed[1])) * FILE_BYTES < on_disk(tmp_path) <= LIMIT


def test_a_full_cache_fetches_no_more_than_is_wanted(source, tmp_path, monkeypatch):
    paths, asked, read_all = source.add("a", 3, STRIPE_BYTES), [], source.read_all
    monkeypatch.setattr(
        source, "read_all", lambda reads: (asked.extend(len(out) for *_, out in reads), read_all(reads))
    )
    with job(source, tmp_path, paths, STRIPE_BYTES + 200_000) as store:
        for path in paths:
            with store.open(path) as file:
                store.read_all([(file, offset, memoryview(bytearray(10))) for offset in (0, 500)])
    assert asked == [STRIPE_BYTES, STRIPE_BYTES, 10, 10]


def test_an_old_dataset_gives_way_once_its_job_has_ended(source, tmp_path, no_pause):
    old, new = source.add("old", 30, FILE_BYTES), source.add("new", 20, FILE_BYTES)
    (foreign := tmp_path / "notes.txt").write_text("mine")
    with job(source, tmp_path, new, LIMIT) as later:
        with job(source, tmp_path, old, LIMIT) as earlier:
            source.misses(earlier, old)
            lacking = source.misses(earlier, old)
            assert source.misses(later, new) == source.misses(later, new) == {*new}
            assert source.misses(earlier, old) == lacking != {*old}
        source.misses(later, new)
        assert source.misses(later, new) == set()
    assert foreign.read_text() == "mine" and on_disk(tmp_path) <= LIMIT


def test_a_fruitless_sweep_is_not_repeated(source, tmp_path, monkeypatch, no_pause):
    monkeypatch.setattr(eviction, "REST_FACTOR", 1e9)
    with job(source, tmp_path, paths := source.add("a", 40, FILE_BYTES), LIMIT) as store:
        source.misses(store, paths)
        monkeypatch.setattr(eviction, "_by_folder", lambda _: pytest.fail("the entries were listed again"))
        assert source.misses(store, paths)


def test_the_bound_holds_for_processes_and_threads_together(source, tmp_path):
    paths = source.add("a", 120, FILE_BYTES)

    def read(own):
        with job(source, tmp_path, paths, LIMIT) as store, ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda path: source.misses(store, [path]), own))

    with forked(lambda: read(paths)) as one, forked(lambda: read(paths[::-1])) as other:
        read(paths[::2])
        one.join(), other.join()
        assert one.exitcode == other.exitcode == 0
    assert 0.75 * LIMIT < on_disk(tmp_path) <= LIMIT


def test_a_kill_at_any_step_leaves_a_cache_that_works(source, tmp_path, no_pause):
    """The victim joins a full cache, evicts, and adds. It dies before one of its calls that change the disk."""
    old, new, limit = source.add("old", 4, FILE_BYTES), source.add("new", 2, FILE_BYTES), 170_000

    def read_until_killed(folder, steps_left):
        def deadly(call):
            def step(*arguments):
                if not next(steps_left):
                    if call is pwrite and len(arguments[1]) == FILE_BYTES:
                        pwrite(arguments[0], arguments[1][:999], arguments[2])
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*arguments)

            return step

        os.pwrite, os.unlink, os.close, fcntl.flock = map(
            deadly, (pwrite := os.pwrite, os.unlink, os.close, fcntl.flock)
        )
        with job(source, folder, new, limit) as store:
            source.misses(store, new)

    for step in itertools.count():
        with job(source, folder := tmp_path / str(step), old, limit) as store:
            source.misses(store, old)
        with forked(lambda: read_until_killed(folder, itertools.count(step, -1))) as victim:  # noqa: B023
            victim.join()
            if victim.exitcode == 0:
                break
            assert victim.exitcode == -signal.SIGKILL and on_disk(folder) <= limit
        with job(source, folder, new, limit) as store:
            source.misses(store, new)
            assert source.misses(store, new) == set() and on_disk(folder) <= limit, step
    assert step > 15


def test_nobody_waits_for_a_stopped_holder_of_the_lock(source, tmp_path, no_pause):
    paths = source.add("a", 2, FILE_BYTES)

    def stop_with_the_lock():
        fcntl.lockf(os.open(ledger(tmp_path), os.O_RDWR), fcntl.LOCK_EX)
        os.kill(os.getpid(), signal.SIGSTOP)

    with job(source, tmp_path, paths) as store:
        source.misses(store, paths[:1])
    with forked(stop_with_the_lock) as holder:
        os.waitpid(holder.pid, os.WUNTRACED)
        with job(source, tmp_path, paths) as store:
            assert source.misses(store, paths) == {paths[1]} and len(entries(tmp_path)) == 1
            holder.kill()
            assert [source.misses(store, paths) for _ in range(2)] == [{paths[1]}, set()]


@pytest.mark.parametrize("deleted", ["", "v1-*", "v1-*/*", "v1-*/?", "v1-*/?/*", "v1-*/ledger", "v1-*/claims"])
def test_whatever_is_deleted_is_made_again(source, tmp_path, no_pause, deleted):
    with job(source, folder := tmp_path / "cache", paths := source.add("a", 40, FILE_BYTES), LIMIT) as store:
        source.misses(store, paths)
        for path in list(folder.glob(deleted)) if deleted else [folder]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        source.misses(store, paths * 2)
        assert len(lacking := source.misses(store, paths)) < 20 and source.misses(store, paths[::-1]) == lacking
        assert on_disk(folder) <= LIMIT and not store.cache.take_warnings()


def test_truncated_entries_are_completed_even_in_a_full_cache(source, tmp_path):
    with job(source, tmp_path, paths := source.add("a", 40, FILE_BYTES), LIMIT) as store:
        source.misses(store, paths)
        lacking = source.misses(store, paths)
        for entry, size in zip(entries(tmp_path), itertools.cycle([0, 1, FILE_BYTES - 1])):
            os.truncate(entry, size)
        assert [source.misses(store, paths) for _ in range(2)] == [{*paths}, lacking]


def test_what_was_written_just_before_a_restart_is_dropped(source, tmp_path):
    """After a power cut such an entry may have its length but not its bytes."""
    with job(source, tmp_path, paths := source.add("a", 40, FILE_BYTES), LIMIT) as store:
        source.misses(store, paths[:10])
        for entry in (earlier := entries(tmp_path)):
            os.utime(entry, (0, entry.stat().st_mtime - 3600))
        source.misses(store, paths)
    for entry in {*entries(tmp_path)} - {*earlier}:
        entry.write_bytes(bytes(FILE_BYTES))
    ledger(tmp_path).write_bytes(b"of another boot!" + ledger(tmp_path).read_bytes()[16:])
    with job(source, tmp_path, paths, LIMIT) as store:
        assert source.misses(store, paths[::-1]) == {*paths[10:]} and on_disk(tmp_path) <= LIMIT


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO], ids=errno.errorcode.get)
def test_a_write_that_fails_costs_a_warning(source, tmp_path, monkeypatch, no_pause, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    with job(source, tmp_path, paths := source.add("a", 4, FILE_BYTES)) as store:
        source.misses(store, paths[:2])
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", refuse)
            assert source.misses(store, paths) == {*paths[2:]}
        [(_, warning)] = store.cache.take_warnings()
        assert str(tmp_path) in warning and os.strerror(code) in warning
        assert [source.misses(store, paths) for _ in range(2)] == [{*paths[2:]}, set()]


ON_A_SMALL_DISK = """
import contextlib, os, pathlib, shutil, sys
from loaderd.storage.cache.folder import checked_folder
from storage.caching import Source, job, on_disk

source, folder = Source(), pathlib.Path(sys.argv[1])
old, new = source.add("old", 60, 20_000), source.add("new", 30, 20_000)

def lacking(paths, size):
    with job(source, checked_folder(str(folder / "cache")), paths, size) as store:
        source.misses(store, paths)
        return len(source.misses(store, paths)), len(store.cache.take_warnings())

def fill():
    with contextlib.suppress(OSError):
        (folder / "ballast").write_bytes(bytes(2**20))

fill()
assert lacking(old, None) == (60, 1)
(folder / "ballast").unlink()
assert lacking(old, None)[1] == 0 and 0.4 < on_disk(folder) / 2**20 <= 0.5
assert lacking(old, 10**9)[1] == 1 and 0.8 < on_disk(folder) / 2**20 and shutil.disk_usage(folder).free > 40_000
fill()
assert lacking(new, 10**9)[0] == 0
"""


def test_a_disk_that_fills_up(tmp_path):
    """By default the cache takes half of it. It never takes all, and evicts when others have taken the rest."""
    on_tmpfs = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_tmpfs, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system")
    subprocess.run([*on_tmpfs, sys.executable, "-c", ON_A_SMALL_DISK, tmp_path], env=environment(), check=True)
