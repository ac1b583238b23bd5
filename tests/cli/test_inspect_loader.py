"""`loaderd inspect` ends with a Loader that works for all samples, and says how far it has checked that."""

import json
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cli.inspecting import NUMBERS, epoch_of, filled, inspect, paint, rows, save
from loaderd.cli._inspection import trial
from loaderd.cli._inspection.proposing import batching
from loaderd_client.in_process import dataset as in_process


def last_line(output):
    return output.splitlines()[-1]


def test_alike_samples_need_no_padding_and_held_out_ones_no_shuffle(tmp_path):
    for split in "train", "val":
        save(tmp_path / f"{split}/x.npy", rows(NUMBERS, 3))
    output = inspect(tmp_path)
    assert last_line(output).startswith("loader = ld.Loader(ds, batch_size=32, shuffle=True")
    assert "pad=" not in output and "The Loader was checked: it gave a batch of 4 samples" in output
    assert [batch["x"][:, 0].tolist() for batch in epoch_of(inspect(tmp_path / "val"))] == [NUMBERS]


@pytest.mark.parametrize("layout", ["files", "lines", "structs", "pictures"])
def test_one_odd_sample_that_no_trial_meets_is_padded(tmp_path, layout):
    count = 1000 if layout == "lines" else 50
    lengths = [3 if n == count // 2 + 2 else 2 for n in range(count)]
    if layout == "lines":
        (tmp_path / "a.jsonl").write_text("".join(json.dumps({"x": [1] * n}) + "\n" for n in lengths))
    elif layout == "structs":
        pq.write_table(pa.table({"x": [{"starts": [1] * n} for n in lengths]}), tmp_path / "a.parquet")
    for number, length in enumerate(lengths):
        if layout == "files":
            save(tmp_path / f"{number}.npy", filled(1, length))
        elif layout == "pictures":  # which their boxes keep from being cropped
            paint(tmp_path / f"images/{number}.png", 1, (length, 1))
            save(tmp_path / f"boxes/{number}.npy", filled(0, 4))
    batches = epoch_of(inspect(tmp_path))
    values = [batch["images"][..., 0] if layout == "pictures" else batch["x"] for batch in batches]
    assert sum(int((value["starts"] if layout == "structs" else value).sum()) for value in values) == sum(lengths)


def test_samples_that_cannot_be_stacked_come_singly(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"x": "five" if n == 5 else n}) + "\n" for n in NUMBERS))
    output = inspect(tmp_path)
    assert "batch_size=None" in last_line(output) and "so samples come singly" in output
    assert len(epoch_of(output)) == 12


def test_a_batch_that_fails_is_reported(tmp_path):
    pq.write_table(pa.table({"x": [{"a": n or None} for n in NUMBERS]}), tmp_path / "a.parquet")
    output = inspect(tmp_path)
    assert re.search("Taking a batch FAILED, so the Loader gives single samples: .*is null", output)
    assert "was checked" not in output
    assert len(epoch_of(output)) == 12


def test_damage_that_only_the_batch_meets_is_reported(tmp_path):
    for n in range(3):
        save(tmp_path / f"{n}.png", np.random.default_rng(n).integers(256, size=(40, 40, 3)))
    content = (tmp_path / "1.png").read_bytes()
    (tmp_path / "1.png").write_bytes(content[:200] + bytes(500) + content[700:])
    output = inspect(tmp_path)
    assert re.search(r"Taking a batch FAILED, so the Loader's line will fail too: .*1\.png", output)
    assert "was checked" not in output


@pytest.mark.parametrize("folder", ["train", "val"])
def test_only_broken_samples_of_the_dataset_are_skipped(tmp_path, folder):
    for n in NUMBERS:
        save(tmp_path / f"train/{n}.npy", filled(n, 3))
        save(tmp_path / f"val/{n}.npy", filled(n, 3))
    (tmp_path / f"{folder}/4.npy").write_bytes(b"")
    output = inspect(tmp_path)
    assert ('on_error="skip"' in last_line(output)) == (folder == "train")
    [batch] = epoch_of(output)
    assert sorted(batch["x"][:, 0].tolist()) == [n for n in NUMBERS if (folder, n) != ("train", 4)]


@pytest.mark.parametrize(("budget", "said"), [(2500, "it gave a batch of 2 samples"), (900, "was NOT checked")])
def test_the_check_keeps_to_a_budget(tmp_path, monkeypatch, budget, said):
    monkeypatch.setattr(trial, "LOCAL_BYTES", budget)
    monkeypatch.setattr(batching, "BATCH_BYTES", 5000)
    for n in NUMBERS:
        save(tmp_path / f"{n}.npy", filled(n, 250))
    output = inspect(tmp_path)
    assert said in output
    assert [len(batch["x"]) for batch in epoch_of(output)] == [4, 4, 4]


def test_the_data_is_indexed_once(tmp_path, monkeypatch):
    save(tmp_path / "x.npy", rows(NUMBERS, 3))
    builds, build = [], in_process.build_index
    monkeypatch.setattr(in_process, "build_index", lambda *given: builds.append(1) or build(*given))
    assert "was checked" in inspect(tmp_path)
    assert len(builds) == 1


def test_the_check_needs_neither_torch_nor_processes_nor_a_rank(tmp_path, monkeypatch):
    save(tmp_path / "x.npy", rows(NUMBERS, 3))
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOADERD_ADDRESS": str(tmp_path / "absent")}.items():
        monkeypatch.setenv(name, value)
    program = """
import sys
sys.modules["torch"] = None
sys.addaudithook(lambda event, _: event in ("os.fork", "os.posix_spawn", "subprocess.Popen") and sys.exit(event))
from loaderd.cli import main
main()
"""
    assert "was checked" in subprocess.check_output([sys.executable, "-c", program, "inspect", tmp_path], text=True)


def test_without_torch_the_loader_gives_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "distributions", lambda name: iter(()))
    save(tmp_path / "x.npy", rows(NUMBERS, 3))
    output = inspect(tmp_path)
    assert last_line(output).endswith('framework="numpy")')
    assert type(epoch_of(output)[0]["x"]) is np.ndarray
