"""The order of a mixture, without any I/O."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaderd.order.mixing import CIRCLE, Mixture
from loaderd.protocol.requests import Order

TRILLION = 10**12
SOURCES = st.lists(st.tuples(st.integers(1, 400), st.floats(0.01, 10) | st.just(0.0)), min_size=1, max_size=6).filter(
    lambda sources: any(weight for _, weight in sources)
)
SHUFFLES = st.sampled_from([(False,), (True,), (True, 3, 2), (True, 50, 16)])


@given(SOURCES, st.integers(1, 900), st.integers(0, 2**64 - 1), SHUFFLES)
def test_nothing_repeats_until_all_of_its_source_has_come(sources, size, seed, shuffle):
    mixture, order = Mixture.of(*zip(*sources, strict=True)), Order(size, seed, *shuffle)
    samples = np.concatenate([mixture.samples_at(order, epoch, np.arange(size)) for epoch in range(3)])
    for number, (length, weight) in enumerate(sources):
        own = samples[mixture.sources_of(samples) == number] - mixture.bounds[number]
        assert abs(len(own) - len(samples) * weight / sum(w for _, w in sources)) <= 6
        assert weight or not len(own)
        assert len(np.unique(np.arange(len(own)) // length * length + own)) == len(own)
        assert order.shuffle or (own == np.arange(len(own)) % length).all()


@pytest.mark.parametrize("first", [CIRCLE - 2000, 7 * 10**11, TRILLION - 2000])
def test_late_positions_go_on_counting_each_source(first):
    mixture, order = Mixture.of([10**13] * 3, [5, 0.001, 2]), Order(TRILLION, 0)
    epochs, positions = np.divmod(first + np.arange(20_000), TRILLION)
    samples = np.concatenate([mixture.samples_at(order, epoch, positions[epochs == epoch]) for epoch in (0, 1)])
    for number, share in enumerate(np.array([5, 0.001, 2]) / 7.001):
        own = samples[mixture.sources_of(samples) == number] - mixture.bounds[number]
        assert (np.diff(own) == 1).all()
        assert own[0] == pytest.approx(first * share, rel=1e-4)


@pytest.mark.parametrize("world", range(1, 65))
def test_any_ten_thousand_samples_of_a_rank_have_the_shares(world):
    weights = np.concatenate([[500, 300, 100], np.random.default_rng(0).uniform(0, 0.2, 997)])
    mixture, first = Mixture.of([1000] * 1000, weights), TRILLION // world * (world - 1)
    sources = mixture.sources_of(mixture.samples_at(Order(TRILLION, 0), 0, first + world * np.arange(13_000)))
    for number in range(5):
        counts = np.cumsum(np.append(0, sources == number))
        assert np.abs((counts[10_000:] - counts[:-10_000]) / 10_000 - weights[number] / weights.sum()).max() < 0.005


def test_each_round_of_each_source_is_another_shuffle():
    mixture = Mixture.of([50, 50], [1, 1])
    rounds = set()
    for seed in 0, 1:
        samples = mixture.samples_at(Order(1000, seed, True), 0, np.arange(1000))
        for own in samples[samples < 50], samples[samples >= 50] - 50:
            rounds |= set(map(tuple, own[:400].reshape(8, 50)))
    assert len(rounds) == 2 * 2 * 8


def test_in_block_order_a_stretch_takes_whole_blocks_of_each_source():
    mixture, order = Mixture.of([10**6 + 7, 10**6 + 3], [3, 1]), Order(10**9, 0, True, 32, 2)
    blocks = mixture.samples_at(order, 0, np.arange(200_000)) // 32
    assert len(np.unique(blocks)) < 1.1 * 200_000 / 32


def test_a_tiny_weight_keeps_an_arc_and_only_ratios_matter():
    assert np.diff(Mixture.of([1, 1, 1], [1e300, 1e-300, 0]).edges).tolist() == [CIRCLE - 2, 2, 0]
    assert (Mixture.of([1, 1], [7, 3]).edges == Mixture.of([1, 1], [0.7, 0.3]).edges).all()
