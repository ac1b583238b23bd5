"""The gateway's algorithms, on a simulated store. tests/stores has the real one."""

import asyncio
import hashlib
import heapq
from bisect import bisect_right

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaderd.storage.objects.gateway import concurrency, listing, read_ahead
from loaderd.storage.objects.gateway.read_ahead import GAP_BYTES, ReadAhead, Reader
from loaderd.storage.objects.wire import Version
from loaderd.storage.traffic import Traffic

CONTENT = np.random.default_rng(0).bytes(2**20)
VERSION = Version(len(CONTENT), 1, "etag")


class Objects:
    """Stands in for a BucketClient. Every key has CONTENT."""

    def __init__(self):
        self.requests = []

    async def get(self, key, version, start, stop, traffic, *, is_urgent):
        self.requests.append((key, start, stop))
        await asyncio.sleep(0)
        return memoryview(CONTENT)[start:stop]


def spans(*bounds, key="a"):
    return [(key, VERSION, start, stop) for start, stop in bounds]


def requests_of(scenario, limit=2**30):
    async def run():
        await scenario(ReadAhead(limit), Reader(objects, Traffic()))

    objects = Objects()
    asyncio.run(run())
    return [request[1:] for request in objects.requests]


PLACES = st.integers(0, 64).map(lambda place: place * len(CONTENT) // 64) | st.integers(0, len(CONTENT))
RANGES = st.tuples(st.sampled_from("ab"), st.just(VERSION), PLACES, PLACES).map(lambda r: (*r[:2], *sorted(r[2:])))
CALLS = st.tuples(
    st.sampled_from(["hint", "block", "read", "around", "forget"]), st.booleans(), st.lists(RANGES, max_size=5)
)


@given(st.lists(CALLS, max_size=12), st.sampled_from([0, 300_000, 2**30]))
def test_reads_give_their_bytes_whatever_else_is_under_way(calls, limit):
    async def call(held, reader, name, ranges):
        if name == "read":
            assert b"".join(await held.read(reader, ranges)) == b"".join(CONTENT[a:b] for _, _, a, b in ranges)
        for wanted in [each for each in ranges if each[2] < each[3]] if name == "around" else ():
            (start, stop), pieces = await held.read_around(reader, wanted, (wanted[2] // 2, wanted[3]), 2 * wanted[2])
            assert start <= wanted[2] < wanted[3] <= stop and b"".join(pieces) == CONTENT[start:stop]
        if name in ("hint", "block"):
            held.prefetch(reader, [(wanted, name == "block") for wanted in ranges])
        if name == "forget":
            held.forget(reader)

    async def scenario(held, first):
        readers = first, Reader(first.client, Traffic())
        await asyncio.gather(*(call(held, readers[who], name, ranges) for name, who, ranges in calls))
        assert sum(span.stop - span.start for reader in readers for span in reader.spans) <= limit

    requests_of(scenario, limit)


def test_neighbours_share_a_request_which_is_made_once_and_then_forgotten():
    rows = spans((0, 10), (GAP_BYTES, GAP_BYTES + 10), (500_000, 500_010))

    async def scenario(held, reader):
        held.prefetch(reader, [(row, False) for row in rows])
        for row in rows:
            await held.read(reader, [row])
        assert not reader.spans

    assert requests_of(scenario) == [(0, GAP_BYTES + 10), (500_000, 500_010)]


def test_a_block_stays_until_its_room_is_needed():
    async def scenario(held, reader):
        for start in (0, 500_000):
            held.prefetch(reader, [(block, True) for block in spans((start, start + 100))])
            for _ in range(3):
                await held.read(reader, spans((start, start + 100)))
        await held.read(reader, spans((0, 1)))

    assert requests_of(scenario, limit=150 + read_ahead.OVERHEAD_BYTES) == [(0, 100), (500_000, 500_100), (0, 1)]


def test_a_block_goes_once_it_is_no_longer_read(monkeypatch):
    async def scenario(held, reader):
        held.prefetch(reader, [(block, True) for block in spans((0, 100))])
        for idle_s in 1e9, -1, 1e9:
            monkeypatch.setattr(read_ahead, "IDLE_S", idle_s)
            await held.read(reader, spans((0, 1)))
            held.drop_idle()

    assert requests_of(scenario) == [(0, 100), (0, 1)]


def test_what_nobody_reads_gives_way_only_after_a_while(monkeypatch):
    async def scenario(held, reader):
        for start, abandoned_s in (0, 1e9), (300_000, 1e9), (600_000, -1):
            monkeypatch.setattr(read_ahead, "ABANDONED_S", abandoned_s)
            held.prefetch(reader, [(row, False) for row in spans((start, start + 100))])
            await asyncio.sleep(0.001)

    assert requests_of(scenario, limit=150 + read_ahead.OVERHEAD_BYTES) == [(0, 100), (600_000, 600_100)]


@pytest.mark.parametrize("capacity", [8, 100, 400])
def test_the_requests_in_flight_follow_what_the_store_can_serve(monkeypatch, capacity):
    """The store answers after one unit of time, and so many in each unit."""
    now, free_at, due, limits = 0.0, 0.0, [], []
    monkeypatch.setattr(concurrency, "monotonic", lambda: now)

    async def request(places):
        nonlocal free_at
        await places.acquire(is_urgent=False)
        free_at = max(now, free_at) + 1 / capacity
        heapq.heappush(due, free_at + 1)

    async def run():
        nonlocal now
        places = concurrency.Concurrency()
        async with asyncio.TaskGroup() as requests:
            for _ in range(count := 2000 + 30 * capacity):
                requests.create_task(request(places))
            for _ in range(count):
                await asyncio.sleep(0)
                now = heapq.heappop(due)
                places.release()
                limits.append(places.limit)

    asyncio.run(run())
    assert 0.8 * capacity <= np.mean(limits[len(limits) // 2 :]) <= 3 * capacity


def listed(keys):
    """Returns the keys that are found, the pages that were asked for, and the longest chain of them."""
    keys, pages, depths = sorted(keys), [], {}

    async def page_after(after):
        after = after.removesuffix("/")  # as obstore does
        depth = 1 + max(depths.values(), default=0)
        await asyncio.sleep(0)
        depths[depth] = depth
        pages.append(page := keys[(first := bisect_right(keys, after)) : first + listing.PAGE_KEYS])
        return [(key, VERSION) for key in page]

    found = asyncio.run(listing.list_tree("x/", page_after))
    return [key for key, _ in found], len(pages), len(depths)


@pytest.mark.parametrize(
    "name",
    [
        "x_{}.npy".format,
        "img_{:08}.jpg".format,
        lambda number: hashlib.md5(b"%d" % number).hexdigest(),
        lambda number: f"case_{number // 2}/{'xy'[number % 2]}.npy",
        lambda number: f"case_{number // 3}/{['', 'x.npy', 'y.npy'][number % 3]}",
    ],
    ids=["numbered", "padded", "hashed", "small subfolders", "with markers"],
)
def test_a_large_folder_is_listed_in_few_round_trips(name, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_KEYS", 100)
    keys = [f"x/{name(number)}" for number in range(20_000)]
    found, pages, round_trips = listed(keys)
    assert found == sorted(keys) and pages < 400 and round_trips < 60


@given(st.sets(st.text("019aZé ./", min_size=1, max_size=6), max_size=120))
def test_a_listing_is_whole_however_it_is_divided(names):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "PAGE_KEYS", 3)
        patch.setattr(listing, "SERIAL_PAGES", 1)
        keys = [f"x/{stem}{name}" for name in names for stem in ("", "a000")]
        keys = {f"{key}0" if key.endswith("/") else key for key in keys}
        assert listed(keys)[0] == sorted(keys)


def test_a_folder_with_a_large_subfolder_is_left_to_the_plain_listing():
    with pytest.raises(listing.NotThisWay):
        listed([*(f"x/{number}" for number in range(9000)), *(f"x/8500/{number}" for number in range(2000))])
