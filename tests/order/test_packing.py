"""Where samples lie in packed rows, without any I/O."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaderd.order.packing import pack


def assert_sound(lengths, row_length, seed, split):
    samples, places, rows = pack(lengths, row_length, seed, split=split)
    ends = places + lengths[samples]
    assert (np.sort(samples) == np.flatnonzero(lengths)).all()
    assert rows == -(-ends.max(initial=0) // row_length)
    follows = places == np.append(0, ends)[:-1]
    if split:
        assert follows.all()
    else:
        assert (places[1:] >= ends[:-1]).all() and (follows | (places % row_length == 0)).all()
        assert (places // row_length == (ends - 1) // row_length).all()
        assert len(np.unique(places // row_length)) == rows
    return samples, places, rows


@given(st.lists(st.integers(0, 40), max_size=200), st.integers(1, 60), st.integers(0, 2**64 - 1), st.booleans())
def test_each_sample_has_a_place_of_its_own(lengths, row_length, seed, split):
    assert_sound(np.array(lengths, np.int8).clip(0, None if split else row_length), row_length, seed, split)


@pytest.mark.parametrize(("median", "row_length"), [(30, 512), (400, 2048), (400, 32_768), (1000, 4096)])
def test_whole_samples_of_log_normal_lengths_fill_their_rows(median, row_length):
    lengths = np.sort(np.random.default_rng(0).lognormal(np.log(median), 1, 60_000).astype(int))
    lengths = lengths[lengths <= row_length]
    samples, places, rows = assert_sound(lengths, row_length, 0, False)
    assert lengths.sum() / (rows * row_length) > 0.99
    early = lengths[samples[places // row_length < 300]]
    assert early.mean() == pytest.approx(lengths.mean(), rel=0.2)


@pytest.mark.parametrize("split", [True, False])
def test_the_seed_decides_the_order(split):
    first, again, other = (pack(np.arange(1, 100), 128, seed, split=split).samples.tolist() for seed in (1, 1, 2))
    assert first == again != other
