"""The stores' contract, on S3 and on plain HTTP, and for archives there.

Three things differ. A store is a snapshot, an open object is pinned to its version, and plain HTTP has no folders.
"""

import numpy as np
import psutil
import pytest

import loaderd as ld
from loaderd.protocol.urls import bucket_of
from loaderd.storage.objects.store import Bucket
from loaderd.storage.ranges.reader import ByteRanges
from loaderd.storage.registry import store_for, using
from storage import test_store_contract as contract
from storage.test_store_contract import (  # noqa: F401
    CONTENT,
    Place,
    archived,
    range_reader,
    read,
    test_every_way_to_read_gives_the_same_bytes,
    test_nothing_is_made_up_past_the_end,
    test_opening_what_is_absent_names_it,
    test_ranges_arrive_at_their_places,
    test_threads_may_share_a_file,
    test_whole_files_must_begin_with_the_header,
)

PLACES = ["s3", "http", "tar on s3", "zip on http", "deflated.zip on s3"]


def snapshot_of(root):
    return using([Bucket(bucket_of(root))])


@pytest.fixture(params=PLACES)
def place(request, bucket, website):
    kind, _, server = request.param.rpartition(" on ")
    remote = bucket if server == "s3" else website

    def write(url, content):
        remote.put(url.removeprefix(f"{remote.root}/"), content)

    with snapshot_of(remote.root):
        yield archived(remote.root, kind, write) if kind else Place(remote.root, write)


def test_an_unused_gateway_leaves(website):
    with snapshot_of(url := website.put("file", b"")):
        assert store_for(url).exists(url)
        [gateway] = [child for child in psutil.Process().children() if "objects.gateway" in "".join(child.cmdline())]
    assert gateway.wait(20) == 0


@pytest.mark.parametrize("place", [name for name in PLACES if name != "http"], indirect=True)
@pytest.mark.parametrize("test", [contract.test_a_folder_lists_its_own_entries, contract.test_absence_is_an_answer])
def test_folders(place, test):
    test(place)


@pytest.mark.parametrize("place", ["http"], indirect=True)
def test_plain_http_has_files_but_no_folders(place):
    paths, store = [place.put(f"top/{name}", b"x") for name in ("a", "two words", "50%+1", "é", "a?b#c")], place.store
    assert all(store.exists(path) and store.stat(path).size == 1 and not store.is_folder(path) for path in paths)
    for path in (f"{place.root}/absent", f"{place.root}/top", f"{paths[0]}/below"):
        assert not (store.stat(path) or store.exists(path) or store.is_folder(path))
    with pytest.raises(ld.DataError, match="cannot list.* table"):
        store.list(f"{place.root}/top")


def test_an_object_keeps_its_version_when_it_is_rewritten(place):
    before = place.store.stat(path := place.put("file"))
    with snapshot_of(path), place.store.open(path) as file:
        stamp = file.stamp()
    with snapshot_of(path), place.store.open(path) as file:
        assert (file.path, file.stat, file.current_stat(), before.size) == (path, before, before, len(CONTENT))
        file.check_unchanged(stamp)
        place.put("file", CONTENT[::-1])
        assert place.store.stat(path) == file.current_stat() == before
        with pytest.raises(ld.DataError, match="since it was indexed"):
            file.read(0, len(CONTENT))
    with snapshot_of(path), place.store.open(path) as file:
        assert file.stat != before and file.read(0, len(CONTENT)) == CONTENT[::-1]
        with pytest.raises(ld.DataError, match="changed since it was indexed"):
            file.check_unchanged(stamp)


@pytest.mark.parametrize("in_worker", [False, True])
@pytest.mark.parametrize("content", [CONTENT[::-1], CONTENT[:150]], ids=["rewritten", "truncated"])
def test_an_object_that_has_changed_is_not_read(place, content, in_worker):
    with range_reader(place, [CONTENT, CONTENT], in_worker=in_worker) as reader:
        assert read(reader, ByteRanges(np.array([0]), np.array([100]), 100)) == [CONTENT[100:200]]
        place.put("1", content)
        place.store.base.gateway.close()  # which drops what has been fetched of the old version
        assert read(reader, ByteRanges(np.array([0, 1]), np.array([0, 100]), 100)) is None
