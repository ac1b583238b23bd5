"""What every store must do. To add one, give the fixture `place` a way to put files there."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import loaderd as ld
from clocks import Gate
from loaderd.storage.archives.members import MemberFinder, MemberList
from loaderd.storage.archives.range_reader import MemberRangeReader
from loaderd.storage.file import STAMP_LENGTH
from loaderd.storage.open_files import OpenFiles
from loaderd.storage.ranges.file_list import FileList
from loaderd.storage.ranges.prefetch import Prefetcher
from loaderd.storage.ranges.reader import ByteRanges
from loaderd.storage.registry import STORES, Stores, store_for
from storage.caching import job
from storage.memory_store import ROOT, MemoryStore
from storage.packing import KINDS, packed
from support import wait_until

SCHEMES = ["", "memory"]
CACHED = {"cached local": ("", None), "cached memory": ("memory", None), "full cache": ("memory", 1000)}
CONTENT = np.random.default_rng(0).bytes(200_000)


class Place(NamedTuple):
    root: str
    write: object

    @property
    def store(self):
        return store_for(self.root)

    def put(self, name, content=CONTENT):
        self.write(path := f"{self.root}/{name}", content)
        return path


def write_locally(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def archived(root, kind, write):
    """An archive that is written anew with each file that is put there."""
    members = {}

    def add(path, content):
        members[path.removeprefix(f"{root}/archive.{kind}/")] = content
        write(f"{root}/archive.{kind}", packed(members, kind))

    write(f"{root}/archive.{kind}", packed(members, kind))
    return Place(f"{root}/archive.{kind}", add)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Gives a place that is read through a disk cache of this size."""
    with ExitStack() as at_end:

        def place(scheme, size):
            monkeypatch.setitem(STORES, "memory", store := MemoryStore(delay_s=0))
            cache = at_end.enter_context(job(store, tmp_path / "cache", [], size)).cache
            at_end.enter_context(Stores(disk_cache=cache, caches_local=True).active())
            return Place(ROOT, store.put) if scheme else Place(str(tmp_path), write_locally)

        yield place


@pytest.fixture(params=[*SCHEMES, *KINDS, "tar in memory", *CACHED], ids=lambda scheme: scheme or "local")
def place(request, tmp_path, monkeypatch):
    if request.param in CACHED:
        return request.getfixturevalue("cached")(*CACHED[request.param])
    if request.param in KINDS:
        return archived(tmp_path, request.param, write_locally)
    if request.param == "tar in memory":
        monkeypatch.setitem(STORES, "memory", store := MemoryStore(delay_s=0))
        return archived(ROOT, "tar", store.put)
    if not request.param:
        return Place(str(tmp_path), write_locally)
    assert request.param == "memory", "say here how files get into this store"
    monkeypatch.setitem(STORES, "memory", store := MemoryStore())
    return Place(ROOT, store.put)


def rewrite(place, name, content):
    """Wait for the file system's clock first, which may be too coarse to show a second change at once."""
    wait_until(lambda: place.store.stat(f"{place.root}/{name}").is_settled)
    place.put(name, content)


def test_every_store_is_tested_here():
    assert STORES.keys() <= {*SCHEMES}


def test_a_folder_lists_its_own_entries(place):
    names = ["a", "two words", "50%+1", "é", ".hidden"]
    for name in [*names, "inner/x", "inner/deeper/y"]:
        place.put(f"top/{name}", b"")
    for spelling in ("top", "top/"):
        folders, files, links = place.store.list(f"{place.root}/{spelling}")
        assert (folders, sorted(files), links) == (["inner"], sorted(names), [])


def test_absence_is_an_answer(place):
    file, store = place.put("folder/file"), place.store
    for path in (f"{place.root}/absent", f"{place.root}/fold", f"{file}/below"):
        assert (store.list(path), store.stat(path)) == (None, None)
        assert not (store.exists(path) or store.is_folder(path))
    assert store.list(file) is None and store.exists(file) and not store.is_folder(file)
    assert store.exists(f"{place.root}/folder") and store.is_folder(f"{place.root}/folder")


def test_opening_what_is_absent_names_it(place):
    with pytest.raises(ld.DataError, match="does not exist") as caught:
        place.store.open(path := f"{place.root}/absent")
    assert caught.value.path == path


def test_a_file_keeps_its_identity_until_it_is_rewritten(place):
    before = place.store.stat(path := place.put("file"))
    with place.store.open(path) as file:
        assert (file.path, file.stat, file.current_stat(), before.size) == (path, before, before, len(CONTENT))
        file.check_unchanged(stamp := file.stamp())
        rewrite(place, "file", CONTENT[::-1])
        assert place.store.stat(path) != before
        with pytest.raises(ld.DataError, match="changed since it was indexed"):
            file.check_unchanged(stamp)


@pytest.mark.parametrize(("offset", "size"), [(0, 0), (0, 7), (1001, 150_000), (199_990, 10)])
def test_every_way_to_read_gives_the_same_bytes(place, offset, size):
    with place.store.open(place.put("file")) as file:
        file.prefetch(offset, size)
        file.read_into(offset, memoryview(exact := bytearray(size)))
        (stream := file.stream()).seek(offset)
        assert exact == file.read(offset, size) == stream.read(size) == CONTENT[offset : offset + size]
        assert stream.read() == CONTENT[offset + size :]
        count = file.readv(offset, parts := [bytearray(size // 2), bytearray(size - size // 2)])
        assert bool(count) == bool(size) and b"".join(parts)[:count] == exact[:count]


def test_nothing_is_made_up_past_the_end(place):
    with place.store.open(place.put("file", b"abc")) as file:
        assert (file.read(1, 9), file.read(9, 9), file.readv(3, [bytearray(1)])) == (b"bc", b"", 0)
        with pytest.raises(EOFError, match="truncated"):
            file.read_into(1, memoryview(bytearray(3)))


def test_threads_may_share_a_file(place):
    offsets = range(0, len(CONTENT), 5000)
    with place.store.open(place.put("file")) as file, ThreadPoolExecutor(8) as pool:
        assert b"".join(pool.map(lambda offset: file.read(offset, 5000), offsets)) == CONTENT


def stamp_of(path):
    with store_for(path).open(path) as file:
        return file.stamp()


@contextmanager
def range_reader(place, contents, *, in_worker=True, resident_share=1.0, is_scanned=True):
    paths, store = [place.put(str(number), content) for number, content in enumerate(contents)], place.store
    stamps = np.array([stamp_of(path) for path in paths if is_scanned], np.int64).reshape(-1, STAMP_LENGTH)
    open_files, prefetcher = OpenFiles(), Prefetcher() if in_worker else None
    try:
        if members := MemberFinder().find(store, paths):
            files = MemberList(store, paths, stamps, open_files, members)
            yield MemberRangeReader(files, prefetcher, lambda: resident_share)
        else:
            files = FileList(store, paths, stamps, open_files)
            yield store.range_reader(files, prefetcher, lambda: resident_share, holds_many=is_scanned)
    finally:
        if prefetcher:
            prefetcher.drain()
        open_files.close()


def read(reader, ranges, way="prefetched"):
    """The ranges' bytes, which are asked for in the reverse order of their places; or None."""
    out = np.zeros((len(ranges.files), ranges.size), np.uint8)
    arguments = ranges, out.reshape(-1), np.arange(len(out))[::-1] * ranges.size
    if way == "bypassing":
        is_read = reader.read_bypassing(*arguments)
    else:
        started = [] if way == "at once" else reader.prefetch(ranges, in_blocks=way == "in blocks")
        is_read = reader.read(*arguments, started)
    return [row.tobytes() for row in out[::-1]] if is_read else None


@pytest.mark.parametrize("way", ["prefetched", "at once", "in blocks", "bypassing"])
@pytest.mark.parametrize(("in_worker", "resident_share"), [(False, 1.0), (True, 1.0), (True, 0.5), (True, 0.0)])
def test_ranges_arrive_at_their_places(place, way, in_worker, resident_share):
    contents, generator = [CONTENT[number:] for number in range(4)], np.random.default_rng(1)
    with range_reader(place, contents, in_worker=in_worker, resident_share=resident_share) as reader:
        for size in (1, 513, 70_000):
            files, offsets = generator.integers(4, size=10), generator.integers(len(CONTENT) - size - 3, size=10)
            files[:3], offsets[:3] = 0, [size, 0, 0]  # neighbours, and the same range twice
            expected = [contents[file][offset : offset + size] for file, offset in zip(files, offsets, strict=True)]
            assert read(reader, ByteRanges(files, offsets, size), way) == expected


@pytest.mark.parametrize("in_worker", [False, True])
def test_whole_files_must_begin_with_the_header(place, in_worker):
    contents = [b"HEAD" + bytes([number]) * 9 for number in range(3)] + [b"head" + bytes(9), b"HEAD" + bytes(8)]

    def whole(*files):
        return ByteRanges(np.array(files), np.zeros(len(files), np.int64), 9, b"HEAD")

    with range_reader(place, contents, in_worker=in_worker, is_scanned=False) as reader:
        assert read(reader, whole(2, 0, 1)) == [bytes([number]) * 9 for number in (2, 0, 1)]
        assert (read(reader, whole(0, 3)), read(reader, whole(4, 1))) == (None, None)


@pytest.mark.parametrize("in_worker", [False, True])
@pytest.mark.parametrize("content", [CONTENT[::-1], CONTENT[:150]], ids=["rewritten", "truncated"])
def test_a_file_that_has_changed_is_not_read(place, content, in_worker):
    ranges = ByteRanges(np.array([0, 1]), np.array([0, 100]), 100)
    with range_reader(place, [CONTENT, CONTENT], in_worker=in_worker) as reader:
        assert read(reader, ranges) == [CONTENT[:100], CONTENT[100:200]]
        rewrite(place, "1", content)
        assert read(reader, ranges) is None


def test_a_store_that_waits_is_read_by_threads(monkeypatch):
    monkeypatch.setitem(STORES, "memory", store := MemoryStore())
    gate, callers, wait = Gate(4), set(), store.wait
    monkeypatch.setattr(store, "wait", lambda: (callers.add(threading.get_ident()), gate.pass_through(), wait()))
    with range_reader(Place(ROOT, store.put), [CONTENT] * 8) as reader:
        assert read(reader, ByteRanges(np.arange(8), np.arange(8), 1)) == [CONTENT[n : n + 1] for n in range(8)]
    assert len(callers) > 4


def test_a_url_without_a_store_is_refused(address):
    data = ld.dataset(x=ld.npy("{n}.npy"), root="tape://shelf/data")
    for attempt in (len, lambda data: ld.Loader(data, address=address)):
        with pytest.raises(ld.DataError, match="tape://shelf/data: loaderd cannot read tape:// URLs"):
            attempt(data)
