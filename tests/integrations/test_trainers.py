"""The recipes of docs/training.md under the real trainers, by the samples that reach the model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import numbered
from torchrun import torchrun

SHARE = 22  # of each rank: five whole batches and a short one
SEEN_AT_CHECKPOINT = SHARE + 8


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("trainer", ["lightning", "accelerate", "transformers"])
def test_three_epochs_and_a_resume_in_the_second(tmp_path, trainer, ranks):
    numbered(tmp_path / "data", SHARE * ranks)
    script, offline = Path(__file__).with_name(f"with_{trainer}.py"), {"HF_HUB_OFFLINE": "1"}
    if ranks == 1:
        done = subprocess.run(
            [sys.executable, script, tmp_path], env=os.environ | offline, capture_output=True, text=True
        )
    else:
        done = torchrun(ranks, script, tmp_path, **offline)
    assert done.returncode == 0, done.stderr

    unbroken, resumed = (
        [json.loads((tmp_path / f"{run}_{rank}.json").read_text()) for rank in range(ranks)]
        for run in ("unbroken", "resumed")
    )
    assert {len(record["seen"]) for record in unbroken} == {3 * SHARE}
    epochs = [[n for record in unbroken for n in record["seen"][at : at + SHARE]] for at in (0, SHARE, 2 * SHARE)]
    assert list(map(sorted, epochs)) == [list(range(SHARE * ranks))] * 3
    assert len(set(map(tuple, epochs))) == 3
    assert resumed == [record | {"seen": record["seen"][SEEN_AT_CHECKPOINT:]} for record in unbroken]
