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


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("trainer", ["lightning", "accelerate", "transformers"])
def test_three_epochs_and_resuming_in_the_second(tmp_path, trainer, ranks):
    numbered(tmp_path / "data", SHARE * ranks)
    script, offline = Path(__file__).with_name(f"with_{trainer}.py"), {"HF_HUB_OFFLINE": "1"}
    if ranks == 1:
        done = subprocess.run(
            [sys.executable, script, tmp_path], env=os.environ | offline, capture_output=True, text=True
        )
    else:
        done = torchrun(ranks, script, tmp_path, **offline)
    assert done.returncode == 0, done.stderr

    def records(run):
        return [json.loads((tmp_path / f"{run}_{rank}.json").read_text()) for rank in range(ranks)]

    unbroken = records("unbroken")
    assert {len(record["seen"]) for record in unbroken} == {3 * SHARE}
    epochs = [[n for record in unbroken for n in record["seen"][at : at + SHARE]] for at in (0, SHARE, 2 * SHARE)]
    assert list(map(sorted, epochs)) == [list(range(SHARE * ranks))] * 3
    assert len(set(map(tuple, epochs))) == 3
    seen_before = {"middle": SHARE + 8, "end": 2 * SHARE}
    if trainer == "lightning":
        seen_before["end_after_validation"] = 2 * SHARE
    for run, seen in seen_before.items():
        assert records(run) == [record | {"seen": record["seen"][seen:]} for record in unbroken], run
