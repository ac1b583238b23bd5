"""The language model of the examples, killed under torchrun and resumed on another number of ranks."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from support import REPOSITORY
from torchrun import torchrun

EXAMPLES = REPOSITORY / "examples"
EPOCHS, ROWS, BATCH_SIZE = 2, 480, 8
# What is left of the epoch at this checkpoint divides by 3, so nothing is repeated to even the steps.
SAVED_STEP, FATAL_STEP = 12, 16


def train(data, logs, ranks, fatal_step=0):
    """Returns the rows of each step, from all ranks."""
    logs.mkdir()
    example = [EXAMPLES / "packed_mixture.py", data, "--epochs", EPOCHS, "--save-every", SAVED_STEP]
    done = torchrun(ranks, Path(__file__).with_name("watched_example.py"), logs, fatal_step, *example)
    assert "SIGKILL" in done.stderr if fatal_step else done.returncode == 0, done.stderr
    batches = [map(json.loads, (logs / f"{rank}.jsonl").read_text().splitlines()) for rank in range(ranks)]
    # After a kill, torchrun may end one rank before it has logged the last step.
    return [[tuple(row) for batch in step for row in batch] for step in zip(*batches, strict=not fatal_step)]


def rows_by_epoch(steps):
    rows = [row for step in steps for row in step]
    return [Counter(rows[first : first + ROWS]) for first in range(0, len(rows), ROWS)]


@pytest.mark.timeout(400)
def test_a_resumed_run_trains_on_the_rows_of_an_unbroken_one(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "make_data.py", "corpora", data := tmp_path / "data"], check=True)
    unbroken = train(shutil.copytree(data, tmp_path / "copy"), tmp_path / "unbroken", 2)
    assert [rows.total() for rows in rows_by_epoch(unbroken)] == [ROWS] * EPOCHS

    before = train(data, tmp_path / "before", 2, FATAL_STEP)
    assert torch.load(data / "checkpoint.pt")["step"] == SAVED_STEP < len(before) < ROWS / (2 * BATCH_SIZE)
    after = train(data, tmp_path / "after", 3)
    assert len(after[0]) == 3 * BATCH_SIZE
    assert rows_by_epoch(before[:SAVED_STEP] + after) == rows_by_epoch(unbroken)
