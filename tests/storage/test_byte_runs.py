"""Every way of copying runs gives what copying them one by one does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaderd.storage.byte_runs import RUN_BYTES, copy_runs

SOURCE = np.random.default_rng(0).integers(0, 256, 8 * RUN_BYTES, np.uint8)


@given(st.data(), st.sampled_from([1, 8, 300, 768, 3072, RUN_BYTES]), st.integers(0, 99), st.booleans())
def test_runs_land_in_their_places_and_nowhere_else(data, size, start, is_consecutive):
    grid = data.draw(st.sampled_from([1, 256, size]), "grid")
    cells = data.draw(st.lists(st.integers(0, (len(SOURCE) - start - size) // grid), min_size=1, max_size=9), "cells")
    rows = range(1, len(cells) + 1) if is_consecutive else data.draw(st.permutations(range(11)), "rows")[: len(cells)]
    offsets, places = start + np.array(cells) * grid, np.array(rows) * size
    out, expected = np.zeros((2, 11 * size), np.uint8)
    for offset, place in zip(offsets, places, strict=True):
        expected[place : place + size] = SOURCE[offset : offset + size]
    copy_runs(SOURCE, offsets, out, places, size)
    assert out.tobytes() == expected.tobytes()


def test_a_run_past_the_end_is_not_replaced_by_another():
    with pytest.raises(IndexError):
        copy_runs(SOURCE, np.array([0, len(SOURCE)]), np.zeros(1024, np.uint8), np.array([0, 512]), 512)
