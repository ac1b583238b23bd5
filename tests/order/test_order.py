"""The order as a function: whole, evenly random, well mixed, and the same for a billion samples on 1,024 ranks."""

import math
import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaderd.order.epoch import LANES, MIXED_BLOCKS, choose_blocks, samples_at
from loaderd.order.permutation import TABLE_SIDE, derive, permute
from loaderd.protocol.requests import Order
from loaderd_client.sampling.plan import Shard
from loaderd_client.sampling.sharded_plan import ShardedPlan

BILLION = 10**9 + 7
seeds, epochs = st.integers(0, 2**64 - 1), st.integers(0, 10**6)


def block_order(count, sample_bytes=128, chunk_length=1):
    return Order(count, 7, True, *choose_blocks(count, sample_bytes, chunk_length))


def assert_uniform(outcomes, possible):
    """A chi-squared test, which an honest shuffle fails about once in a million times."""
    counts, expected, freedom = np.unique(outcomes, return_counts=True)[1], len(outcomes) / possible, possible - 1
    statistic = ((counts - expected) ** 2).sum() / expected + (possible - len(counts)) * expected
    spread = 2 / (9 * freedom)
    assert (statistic / freedom) ** (1 / 3) < 1 - spread + 4.75 * math.sqrt(spread)  # Wilson and Hilferty


@given(st.integers(1, 5000), seeds, epochs, st.integers(1, 70), st.integers(1, 20))
def test_every_order_is_a_permutation(size, seed, epoch, block_length, lane_blocks):
    for order in (Order(size, seed, True), Order(size, seed, True, block_length, lane_blocks)):
        assert (np.sort(samples_at(order, epoch, np.arange(size))) == np.arange(size)).all()


@given(st.integers(10**4, 2**62), seeds, st.sampled_from([1, 3, 2048]), st.floats(0, 1))
def test_a_position_is_computed_alone_at_any_size(size, seed, block_length, share):
    order, first = Order(size, seed, True, block_length, 16), min(int(share * size), size - 1000)
    samples = samples_at(order, 0, np.arange(first, first + 1000))
    assert len(set(samples.tolist())) == 1000 and samples.min() >= 0 and samples.max() < size
    assert samples_at(order, 0, np.array([first + 999])) == samples[-1]


@given(st.integers(1, 2 * TABLE_SIDE**2), seeds)
def test_one_key_permutes_as_it_does_among_many(size, seed):
    positions = np.arange(0, size, 1 + size // 100)
    keys = derive(3, np.full(len(positions), seed, np.uint64), -1)
    assert (permute(positions, size, derive(3, seed, -1)) == permute(positions, size, keys)).all()


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_every_arrangement_of_a_few_samples_is_as_likely(size):
    keys = derive(1, np.arange(20_000))
    arrangements = sum(permute(np.full(len(keys), at), size, keys) * size**at for at in range(size))
    assert_uniform(arrangements, math.factorial(size))


@pytest.mark.parametrize("size", [15, 16, 17, 100, 1000, 65_536, BILLION])
def test_two_positions_are_independent(size):
    keys, bins = derive(2, np.arange(20_000)), min(size - 1, 16)
    first = permute(np.zeros(len(keys), int), size, keys)
    for other in (1, math.isqrt(size) + 1, size - 1):  # in the same row of the grid, the same column, and neither
        distance = (permute(np.full(len(keys), other), size, keys) - first) % size - 1
        if size <= 100:
            assert_uniform(first * size + distance, size * (size - 1))
        else:
            assert_uniform(first * bins // size * bins + distance * bins // size, bins * bins)
            assert_uniform(first % bins * bins + distance % bins, bins * bins)


@pytest.mark.parametrize("size", [64_000, BILLION])
def test_one_epoch_tells_nothing_of_its_neighbours(size):
    def bins(seed, epoch):
        return samples_at(Order(size, seed, True), epoch, np.arange(64_000)) * 16 // size

    assert_uniform(bins(0, 0)[::2] * 16 + bins(0, 0)[1::2], 256)
    assert_uniform(np.arange(64_000) // 4000 * 16 + bins(0, 0), 256)
    for one, other in (((0, 0), (0, 1)), ((0, 0), (1, 0)), ((0, 1), (1, 0))):
        assert_uniform(bins(*one) * 16 + bins(*other), 256)


@pytest.mark.parametrize("count", [512, 3001, 100_003, 10**7, BILLION])
@pytest.mark.parametrize(("sample_bytes", "chunk_length"), [(128, 1), (3072, 1), (3072, 1000)])
def test_block_order_mixes_at_least_256_blocks_everywhere(count, sample_bytes, chunk_length):
    order, span = block_order(count, sample_bytes, chunk_length), min(count, 8192)
    for first in np.linspace(0, count - span, 7, dtype=int):
        blocks = samples_at(order, 3, np.arange(first, first + span)) // order.block_length
        counts = np.unique(blocks, return_counts=True)[1]
        assert len(counts) >= MIXED_BLOCKS
        assert counts.max() < 3 * span / MIXED_BLOCKS


@pytest.mark.parametrize(
    ("block_kib", "mixed"), [(16, 1024), (256, 1024), (512, 512), (768, 320), (1024, 256), (9000, 256)]
)
def test_larger_blocks_are_mixed_in_smaller_numbers(block_kib, mixed):
    assert block_order(BILLION, 1024, block_kib).lane_blocks * LANES == mixed


def test_in_block_order_any_sample_may_come_first_or_last():
    order = block_order(3001)
    ends = np.array([samples_at(order, epoch, np.arange(-LANES, LANES)) for epoch in range(400)])
    for samples in (ends[:, :LANES], ends[:, LANES:]):
        assert_uniform(samples.ravel() * 10 // 3001, 10)
        assert 3000 in samples, "the incomplete block never gets there"


def positions_of(requests):
    return [planned.request.positions for planned in requests]


@given(st.integers(0, 200), st.integers(0, 200), st.integers(1, 9), st.integers(1, 9), st.booleans(), st.booleans())
def test_dealing_covers_what_is_left(size, cursor, batch_size, world, drop_last, equal_steps):
    order, left = Order(size, 0), max(0, size - cursor)
    plans = [ShardedPlan(Shard(batch_size, drop_last, rank, world, equal_steps)) for rank in range(world)]
    shares = [positions_of(plan.requests(order, 0, cursor)) for plan in plans]
    dealt = sorted(position for share in shares for batch in share for position in batch)
    assert [plan.length(order, 0) for plan in plans] == [len(list(plan.requests(order, 0, 0))) for plan in plans]
    if equal_steps:
        assert len({tuple(map(len, share)) for share in shares}) == 1
        count = left - left % (batch_size * world) if drop_last else left + -left % world
        assert dealt == list(range(cursor, cursor + count))
    elif drop_last:
        assert all(len(batch) == batch_size for share in shares for batch in share)
        assert len({*dealt} & {*range(cursor, size)}) == len(dealt) > left - batch_size * world
    else:
        assert dealt == list(range(cursor, size))


@pytest.mark.parametrize("order", [Order(BILLION, 7, True), block_order(BILLION)], ids=["exact", "blocks"])
def test_1024_ranks_share_a_billion_samples(order):
    """The dealt positions are checked to be whole, and the samples at the epoch's start, middle and end distinct."""
    world, batch_size = 1024, 64
    plans = [ShardedPlan(Shard(batch_size, False, rank, world, False)) for rank in range(world)]
    last = plans[0].length(order, 0) - 1
    samples = []
    for step in (0, 1, last // 2, last - 1, last):
        cursor = plans[0].cursor_after(order, 0, step)
        batches = [batch for plan in plans for batch in positions_of(islice(plan.requests(order, 0, cursor), 1))]
        positions = np.concatenate([np.arange(batch.start, batch.stop, batch.step) for batch in batches])
        assert (np.sort(positions) == np.arange(cursor, min(cursor + world * batch_size, BILLION))).all()
        samples.append(samples_at(order, 0, positions))
    assert positions.max() == BILLION - 1
    samples = np.concatenate(samples)
    assert len(np.unique(samples)) == len(samples)
    assert samples.min() >= 0 and samples.max() < BILLION


@pytest.mark.parametrize("block_length", [1, 2048])
def test_a_rank_needs_no_more_memory_for_more_samples(block_length):
    def peak(size):
        order, plan = Order(size, 7, True, block_length, 16), ShardedPlan(Shard(64, False, 1023, 1024, True))
        tracemalloc.start()
        try:
            for batch in positions_of(islice(plan.requests(order, 0, size // 2), 10)):
                samples_at(order, 0, np.array(batch))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10**12) < 2 * peak(10**7) < 2**20


@pytest.mark.parametrize("world", [1, 2, 4, 8, 16, 32, 64])
@pytest.mark.parametrize(("sample_bytes", "chunk_length"), [(3072, 1), (2**16, 64)], ids=["rows", "large chunks"])
def test_in_block_order_a_rank_reads_little_more_than_it_uses(world, sample_bytes, chunk_length):
    """A rank reads a whole block when it needs a sample of one that it has not used for two windows' time."""
    order = block_order(BILLION, sample_bytes, chunk_length)
    window = order.block_length * order.lane_blocks * LANES // world  # of one rank, in samples
    first = BILLION // 3 + world - 1
    blocks = samples_at(order, 0, np.arange(first, first + 8 * window * world, world)) // order.block_length
    times = np.argsort(blocks, kind="stable")
    is_read = (np.diff(blocks[times], prepend=-1) != 0) | (np.diff(times, prepend=0) > 2 * window)
    reads = np.count_nonzero(times[is_read] >= 2 * window)  # once the first windows have filled the cache
    assert reads * order.block_length <= 1.2 * 6 * window
