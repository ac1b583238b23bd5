"""The benchmark of mixtures, buckets and packing: its checks and arithmetic, and a small run without Grain."""

import re
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from orders.documents import Documents, draw_lengths
from orders.mixture import largest_deviation
from orders.packed_rows import LoaderdRows, check

from support import REPOSITORY


def test_a_small_run_prints_every_figure():
    sizes = ["--sources=3", "--world=2", "--documents=2000", "--tokens=100000", "--rounds=1", "--seconds=0.05"]
    command = [sys.executable, REPOSITORY / "benchmarks/sampling.py", "--only", "mixture", "padding", "planning"]
    # In a session of its own, so that the resource tracker which it leaves for a moment is reaped.
    done = subprocess.run([*command, *sizes], capture_output=True, text=True, start_new_session=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"[\d%] +target: ", done.stdout)) == 7


@pytest.mark.parametrize("seed", range(20))
def test_the_largest_deviation_is_that_of_every_window(seed):
    random = np.random.default_rng(seed)
    shares, window = random.dirichlet(np.ones(4)), random.integers(1, 41)
    drawn = random.integers(3, size=40)  # the last source never comes
    windows = np.lib.stride_tricks.sliding_window_view(drawn, window)
    expected = max(abs(np.bincount(each, minlength=4) / window - shares).max() for each in windows)
    assert largest_deviation(drawn, shares, window) == expected


@pytest.mark.parametrize(("split", "format"), [(True, "parquet"), (False, "arrow")])
def test_the_check_passes_packed_rows_and_notices_a_wrong_value(tmp_path, split, format):
    documents = Documents(tmp_path / "documents", format).write(draw_lengths("short", 100))
    with closing(LoaderdRows(documents, split, 32, 1)) as rows:
        [batch] = rows
        check([batch], documents.load(), split)
        for name in batch:
            wrong = batch | {name: batch[name].copy()}
            wrong[name][0, 0] += 1
            with pytest.raises(ValueError, match="other tokens" if name == "tokens" else "wrong segment_ids"):
                check([wrong], documents.load(), split)
