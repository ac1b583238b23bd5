"""Exports: what goes in comes back, once, whatever interrupts them."""

import errno
import json
import os
import random
import resource
import subprocess
import sys
import time
from collections import namedtuple
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import loaderd as ld
from loaderd_client.exporting import folder as export_folder
from support import numbered, numbers_in

Pair = namedtuple("Pair", "left right")


class Crash(Exception):
    pass


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out {x} [*]"


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(export_folder, "SHARD_SAMPLES", 4)


def local(data, batch_size=4, **keywords):
    return ld.Loader(data, batch_size, num_workers=0, **keywords)


def unchanged(batch):
    return batch


def failing_at(call, error=Crash):
    calls = iter(range(10**6))

    def batch_fn(batch):
        if next(calls) == call:
            raise error
        return batch

    return batch_fn


def interrupted(loader, out, call):
    with pytest.raises(Crash):
        ld.export(loader, out, failing_at(call))


def written(out):
    return numbers_in(local(ld.exported(out), 64))


def manifest(out):
    return json.loads((out / "export.json").read_text())


def plain(sample):
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in sample.items()}


def rows(count):
    return [{"x": np.full(4, i, "float32"), "y": i} for i in range(count)]


def ragged(folder, shapes):
    folder.mkdir()
    arrays = [np.arange(np.prod(shape), dtype="float32").reshape(shape) + i + 1 for i, shape in enumerate(shapes)]
    for i, array in enumerate(arrays):
        np.save(folder / f"{i}.npy", array)
    return ld.dataset(x=ld.npy("{id}.npy"), id=ld.column("id"), root=folder), arrays


# What comes back


def test_an_export_is_an_ordinary_dataset(tmp_path, out, address, small_shards):
    data, arrays = ragged(tmp_path / "data", [(i % 5,) for i in range(30)])
    with ld.Loader(data, 3, pad=0, address=address) as loader:
        ld.export(loader, out)
    back = ld.exported(out)
    assert [plain(sample) for sample in back] == [{"x": a.tolist(), "id": str(i)} for i, a in enumerate(arrays)]
    first, rest = back.split(0.5)
    seen = []
    with ld.Loader(first + rest + back.subset([7]), 4, True, pad=-1, address=address) as loader:
        for batch in loader:
            for x, length, name in zip(batch["x"], batch["x_length"], batch["id"], strict=True):
                assert x.tolist() == arrays[int(name)].tolist() + [-1] * (len(x) - length)
                seen.append(int(name))
    assert sorted(seen) == sorted([*range(30), 7])
    assert "30 samples" in repr(back)


@pytest.mark.parametrize(
    ("batch_fn", "last"),
    [
        (lambda b: b["y"] * 2, {"value": 12}),
        (lambda b: (b["y"], b["x"][:, :1].numpy()), {"0": 6, "1": [6]}),
        (lambda b: [b["y"], b["x"][:, ::3]], {"0": 6, "1": [6, 6]}),
        (lambda b: {"a": {"b": Pair(b["y"], b["y"].tolist())}}, {"a.b.left": 6, "a.b.right": 6}),
        (lambda b: b["x"][:, :2] * torch.ones(2, requires_grad=True), {"value": [6, 6]}),
        (lambda b: [torch.arange(y) for y in b["y"]], {"value": [0, 1, 2, 3, 4, 5]}),
        (lambda b: {"ids": [[y] * (y // 3) for y in b["y"].tolist()]}, {"ids": [6, 6]}),
        (lambda b: {"words": [["é"] * (y - 4) for y in b["y"].tolist()]}, {"words": ["é", "é"]}),
        (lambda b: {"m": [{"n": y} if y % 2 else None for y in b["y"].tolist()]}, {"m": None}),
        (lambda b: {"m": [{"n": [y]} for y in b["y"].tolist()]}, {"m": {"n": [6]}}),
        (lambda b: b["y"].numpy().astype(str), {"value": "6"}),
        (lambda b: b["y"].numpy().astype(">i2"), {"value": 6}),
        (lambda b: [y if y > 4 else y / 2 for y in b["y"].tolist()], {"value": 6}),
        (lambda b: {"x": b["x"][:, None], "x_length": [[1, 3]] * len(b["y"])}, {"x": [[6, 6, 6]]}),
        (lambda b: b["x"][:, :0], {"value": []}),
        (lambda b: dict.fromkeys(["../A{b}", "../a{B}", "shard"], b["y"]), {"../A{b}": 6, "../a{B}": 6, "shard": 6}),
    ],
)
def test_batch_fn_may_return_any_structure(tmp_path, out, batch_fn, last):
    ld.export(local(numbered(tmp_path, 7), 5), out, batch_fn)
    back = ld.exported(out)
    assert (len(back), plain(back[6])) == (7, last)
    assert all(np.load(file, allow_pickle=False).ndim for file in out.glob("*.npy"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.bool, torch.complex64, torch.uint8])
def test_dtypes_are_kept(tmp_path, out, dtype):
    def batch_fn(batch):
        return {"fixed": batch["x"].to(dtype), "cut": batch["x"].to(dtype), "cut_length": batch["y"]}

    ld.export(local(numbered(tmp_path, 5), 5), out, batch_fn)
    [batch] = local(ld.exported(out), 5, pad={"cut": 0})
    expected = torch.arange(5)[:, None].expand(5, 4)
    assert batch["fixed"].dtype == batch["cut"].dtype == dtype
    assert torch.equal(batch["fixed"], expected.to(dtype))
    assert torch.equal(batch["cut"], expected.tril(-1).to(dtype))


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_tuples_of_a_map_style_dataset_are_fields_at_any_batch_size(out, batch_size):
    ld.export(local([(np.full(2, i), f"n{i}") for i in range(5)], batch_size), out)
    assert [plain(sample) for sample in ld.exported(out)] == [{"0": [i, i], "1": f"n{i}"} for i in range(5)]


@pytest.mark.gpu
def test_tensors_may_be_on_a_gpu(tmp_path, out):
    ld.export(local(numbered(tmp_path, 9), device="cuda"), out)
    assert written(out) == list(range(9))


def test_output_keeps_the_names_and_needs_the_lengths(tmp_path, out):
    data, arrays = ragged(tmp_path / "data", [(1,), (3,)])
    with pytest.raises(ValueError, match="padding"):
        ld.export(local(data, pad=0, output="x"), out)
    ld.export(local(data, pad=0, output=({"in": "x", "n": "x_length"}, "id")), out)
    assert plain(ld.exported(out)[0]) == {"x": arrays[0].tolist(), "id": "0"}


def test_unbatched_samples_are_single_samples(out):
    ld.export(local([{"x": np.arange(i), "name": str(i), "n": i} for i in range(3)], None), out)
    assert [plain(s) for s in ld.exported(out)] == [{"x": list(range(i)), "name": str(i), "n": i} for i in range(3)]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.text(st.characters(), max_size=4), st.binary(max_size=4)), max_size=9))
def test_strings_and_bytes_come_back_exactly(tmp_path_factory, small_shards, pairs):
    pairs = [*pairs, ("", b""), ("né\0", b"\xff\0"), ("\udc80", b"\x93NUMPY")]
    samples, out = [{"text": text, "data": data} for text, data in pairs], tmp_path_factory.mktemp("out")
    ld.export(local(samples, 2), out)
    assert list(ld.exported(out)) == samples
    [batch] = local(ld.exported(out), 99)
    assert list(zip(batch["text"], batch["data"], strict=True)) == pairs


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 2)), min_size=1, max_size=12), st.integers(1, 5))
def test_padding_is_removed_on_every_axis(tmp_path_factory, small_shards, shapes, batch_size):
    folder = tmp_path_factory.mktemp("padded")
    data, arrays = ragged(folder / "data", shapes)
    ld.export(local(data, batch_size, pad=0), folder / "out")
    back = [sample["x"] for sample in ld.exported(folder / "out")]
    assert [(x.shape, x.tolist()) for x in back] == [(a.shape, a.tolist()) for a in arrays]


def test_batch_fn_may_change_the_lengths(tmp_path, out):
    def frames(batch):
        return {"mel": batch["x"][:, ::2, None].expand(-1, -1, 7), "mel_length": (batch["x_length"] + 1) // 2}

    data, arrays = ragged(tmp_path / "data", [(n,) for n in (1, 8, 5, 2, 6)])
    ld.export(local(data, pad=0), out, frames)
    assert [plain(s) for s in ld.exported(out)] == [{"mel": [[v] * 7 for v in a[::2]]} for a in arrays]


def test_a_length_is_plain_data_where_nothing_padded(out):
    ld.export(local([{"x": np.ones(3), "x_length": 1}]), out)
    assert plain(ld.exported(out)[0]) == {"x": [1, 1, 1], "x_length": 1}


def test_shapes_may_change_between_batches_and_shards(tmp_path, out, small_shards):
    ld.export(local(numbered(tmp_path, 12), 2), out, lambda b: b["x"][:, : 1 + b["y"][0] // 6])
    assert [s["value"].tolist() for s in ld.exported(out)] == [[i] * (1 + i // 6) for i in range(12)]


def test_batch_fn_may_drop_samples(tmp_path, out):
    ld.export(local(numbered(tmp_path, 20), 4), out, lambda b: {k: v[b["y"] % 7 == 0] for k, v in b.items()})
    assert written(out) == [0, 7, 14]


@pytest.mark.parametrize(
    ("batch_fn", "error", "message"),
    [
        (lambda b: None, TypeError, "returned None"),
        (lambda b: b["x"].T, ValueError, "3 samples.*4 rows"),
        (lambda b: {"h": b["x"].T, "c": b["x"].T}, ValueError, "first axis"),
        (lambda b: b | {"mean": b["x"].mean(0)}, ValueError, "'mean' has 4 rows"),
        (lambda b: b | {"loss": b["x"].mean()}, TypeError, "'loss' is a single"),
        (lambda b: b | {"name": "abc"}, TypeError, "'name' is a single str"),
        (lambda b: {}, ValueError, "no field"),
        (lambda b: [b["y"]] * 3, ValueError, "fields or samples"),
        (lambda b: {"a.b": b["y"], "a": {"b": b["y"]}}, ValueError, "both called"),
        (lambda b: {"hash": [2**63 + 1, 1, -1]}, ValueError, "int64"),
        (lambda b: {"o": [object()] * 3}, TypeError, "'o' cannot be stored"),
        (lambda b: {"o": [np.ones(1), np.ones(1, int), np.ones(1)]}, ValueError, "alike"),
        (lambda b: b | {"x_length": b["y"] + 3}, ValueError, "does not fit"),
        (lambda b: b | {"x_length": b["y"] / 2}, ValueError, "integers"),
        (lambda b: {"x": torch.ones(3, 80, 2), "x_length": b["y"]}, ValueError, "whole shape"),
        (lambda b: b["x"].double() if b["y"][0] else b["x"], ValueError, "float64.*were float32"),
        (lambda b: b["x"][:, 0] if b["y"][0] else b["x"], ValueError, r"shape \(\).*shape \(4,\)"),
        (lambda b: {str(b["y"][0]): b["x"]}, ValueError, "earlier ones had"),
    ],
)
def test_batches_that_cannot_be_stored_are_refused(tmp_path, out, batch_fn, error, message):
    with pytest.raises(error, match=message):
        ld.export(local(numbered(tmp_path, 6), 3), out, batch_fn)


# Continuing


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("call", range(4))
def test_it_continues_from_every_batch_with_its_first_seed_and_epoch(tmp_path, out, shuffle, call):
    data, redone = numbered(tmp_path, 18), []
    first, reference = local(data, shuffle=shuffle, seed=1), local(data, shuffle=shuffle, seed=1)
    first.set_epoch(3)
    reference.set_epoch(3)
    interrupted(first, out, call + 1)
    with pytest.raises(ld.DataError, match="unfinished"):
        ld.exported(out)
    ld.export(local(data, shuffle=shuffle), out, lambda batch: redone.append(batch) or batch)
    assert written(out) == (expected := numbers_in(reference))
    assert numbers_in(redone) == expected[4 * (call + 1) :]


def generate():
    yield from rows(18)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(rows(18)[worker.id :: worker.num_workers])


def seeded_sampler():
    return torch.utils.data.RandomSampler(range(18), generator=torch.Generator().manual_seed(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ld.Loader(rows(18), 4, True, seed=3, num_workers=2),
        lambda: ld.Loader(generate, 4),
        lambda: ld.Loader(Stream(), 4, num_workers=2),
        lambda: local(rows(18), sampler=seeded_sampler()),
        lambda: local(rows(18), 1, batch_sampler=torch.utils.data.BatchSampler(seeded_sampler(), 4, False)),
    ],
    ids=["map", "generator", "iterable", "sampler", "batch_sampler"],
)
def test_user_code_continues(out, make):
    for call in (1, 2):
        with make() as loader:
            interrupted(loader, out, call)
    with make() as loader, make() as reference:
        ld.export(loader, out, unchanged)
        assert written(out) == numbers_in(reference)
    assert sorted(written(out)) == list(range(18))


def test_a_sampler_continues_in_the_epoch_that_it_was_given(out):
    first, second = (torch.utils.data.DistributedSampler(range(18), 1, 0) for _ in range(2))
    first.set_epoch(5)
    expected = list(first)
    interrupted(local(rows(18), sampler=first), out, 2)
    ld.export(local(rows(18), sampler=second), out, unchanged)
    assert written(out) == expected


def test_a_sampler_that_draws_anew_is_refused(out):
    interrupted(local(rows(18), sampler=range(18)), out, 2)
    with pytest.raises(ValueError, match="drew other indices"):
        ld.export(local(rows(18), sampler=[*range(7), 8, 7, *range(9, 18)]), out, unchanged)


def test_a_loader_that_was_peeked_at_exports_a_whole_epoch(tmp_path, out):
    loader = local(numbered(tmp_path, 10))
    next(iter(loader))
    ld.export(loader, out)
    assert written(out) == list(range(10))


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_skipped_samples_are_left_out_and_no_substitute_is_written(tmp_path, out, batch_size):
    data, _ = ragged(tmp_path / "data", [(2,)] * 9)
    for broken in (4, 5, 8):
        (tmp_path / "data" / f"{broken}.npy").write_bytes(b"junk")
    with pytest.raises(ld.DataError, match="4.npy"):
        ld.export(local(data, batch_size), out)
    ld.export(local(data, batch_size, on_error="skip"), out)
    assert [sample["id"] for sample in ld.exported(out)] == list("012367")


def test_each_rank_exports_its_share_to_its_own_folder(tmp_path):
    data = numbered(tmp_path, 11)
    with pytest.raises(ValueError, match="equal_steps=False"):
        ld.export(local(data, rank=0, world_size=2), tmp_path / "0")
    for rank in (0, 1):
        loader = local(data, 2, shuffle=True, rank=rank, world_size=2, equal_steps=False)
        interrupted(loader, tmp_path / str(rank), 1)
        ld.export(loader, tmp_path / str(rank), unchanged)
    assert sorted(written(tmp_path / "0") + written(tmp_path / "1")) == list(range(11))
    with pytest.raises(ValueError, match="rank was 0 of 2"):
        ld.export(loader, tmp_path / "0", unchanged)


@pytest.mark.parametrize("finished", [False, True])
def test_other_settings_are_refused(tmp_path, out, finished):
    data = numbered(tmp_path, 12)
    ld.export(local(data), out, unchanged) if finished else interrupted(local(data), out, 1)
    cast = ld.dataset(x=ld.npy("x_{n}.npy", dtype="int8").rows(), y=ld.npy("y_{n}.npy").rows(), root=tmp_path)
    before = {file: file.read_bytes() for file in out.iterdir()}
    for loader in (
        local(data, 5),
        local(data, shuffle=True),
        local(data, drop_last=True),
        local(data, pad=0),
        local(data, output="x"),
        local(data, transform=dict),
        local(data.subset(range(11, -1, -1))),
        local(cast),
    ):
        with pytest.raises(ld.LoaderError, match="other settings"):
            ld.export(loader, out, unchanged)
    assert {file: file.read_bytes() for file in out.iterdir()} == before


def test_a_batch_fn_cannot_be_added_or_removed(tmp_path):
    interrupted(local(rows(12)), tmp_path / "with", 1)
    with pytest.raises(ld.LoaderError, match="batch_fn was given"):
        ld.export(local(rows(12)), tmp_path / "with")
    ld.export(local(rows(12)), tmp_path / "without")
    with pytest.raises(ld.LoaderError, match="batch_fn was None"):
        ld.export(local(rows(12)), tmp_path / "without", unchanged)


def test_a_finished_export_is_left_alone(tmp_path, out, caplog):
    loader = local(numbered(tmp_path, 9))
    ld.export(loader, out, unchanged)
    ld.export(loader, out, failing_at(0))
    assert written(out) == list(range(9))
    assert "already a finished export" in caplog.text


def test_settings_may_be_corrected_if_nothing_was_written(tmp_path, out):
    interrupted(local(numbered(tmp_path, 9), 8), out, 0)
    ld.export(local(numbered(tmp_path, 9), 2), out)
    assert written(out) == list(range(9))


@pytest.mark.parametrize("name", ["x-000000.npy", "export.json"])
def test_a_foreign_folder_is_not_touched(tmp_path, out, name):
    out.mkdir()
    (out / name).write_text("[]")
    with pytest.raises(ld.LoaderError, match="not an export|not the manifest"):
        ld.export(local(numbered(tmp_path, 4)), out)
    assert os.listdir(out) == [name]


def test_a_slow_model_is_committed_by_time(tmp_path, out, monkeypatch):
    monkeypatch.setattr(export_folder, "MOST_REDO_S", 0.01)
    committed = []

    def slow(batch):
        committed.append(manifest(out)["samples"])
        time.sleep(0.02)
        return batch

    ld.export(local(numbered(tmp_path, 12)), out, slow)
    assert committed == [0, 4, 8]


def test_progress_starts_where_it_stopped(tmp_path, out, capsys):
    interrupted(local(numbered(tmp_path, 20)), out, 2)
    capsys.readouterr()
    ld.export(local(numbered(tmp_path, 20)), out, unchanged)
    shown = capsys.readouterr().err
    assert "2/5" in shown and "5/5" in shown and "0/5" not in shown


# Faults

EXPORTER = """
import os, sys, time
import loaderd as ld
from loaderd_client.exporting import folder

root, out, folder.SHARD_SAMPLES, pause = sys.argv[1], sys.argv[2], 6, float(sys.argv[3])

def batch_fn(batch):
    os.write(1, b".")
    time.sleep(pause)
    return batch | {"cut": batch["x"], "cut_length": batch["y"] % 5, "name": [f"n{y}" for y in batch["y"]]}

data = ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=root)
with ld.Loader(data, 3, True, framework="numpy", num_workers=int(sys.argv[4])) as loader:
    ld.export(loader, out, batch_fn)
"""


@contextmanager
def exporting(root, out, pause=0, workers=0):
    """Another process that has reached its first batch, or has ended, and that is killed on the way out."""
    command = [sys.executable, "-c", EXPORTER, root, out, str(pause), str(workers)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            process.stdout.read(1)
            yield process
        finally:
            process.kill()


def test_sigkill_at_any_moment_loses_and_doubles_nothing(tmp_path, out):
    data, chance = numbered(tmp_path, 600), random.Random(4)
    for run in range(10):
        with exporting(tmp_path, out, pause=0.001, workers=int(run == 5)) as process:
            process.stdout.read(chance.randrange(10))
            time.sleep(chance.uniform(0, 0.004))
        if run == 0:
            seed = manifest(out)["position"]["state"]["seed"]
    assert manifest(out)["samples"] > 0
    with exporting(tmp_path, out) as process:
        assert process.wait() == 0
    assert [plain(sample) for sample in ld.exported(out)] == [
        {"x": [y] * 4, "y": y, "cut": [y] * (y % 5), "name": f"n{y}"}
        for y in numbers_in(local(data, shuffle=True, seed=seed))
    ]


def test_ctrl_c_at_every_system_call_loses_and_doubles_nothing(tmp_path, small_shards, monkeypatch):
    data, left = numbered(tmp_path, 6), [0]

    def interruptible(call):
        def wrapper(*arguments):
            result = call(*arguments)
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt
            return result

        return wrapper

    for name in ("pwrite", "fsync", "replace"):
        monkeypatch.setattr(os, name, interruptible(getattr(os, name)))
    for calls in range(1, 100):
        left[0], out = calls, tmp_path / f"out{calls}"
        try:
            ld.export(local(data, 2), out)
            break
        except KeyboardInterrupt:
            ld.export(local(data, 2), out)
            assert written(out) == list(range(6))
    assert 20 < calls < 99


def test_all_that_a_manifest_names_is_on_the_disk_before_it(tmp_path, out, small_shards, monkeypatch):
    synced, listed, published = {}, set(), []
    fsync, replace = os.fsync, os.replace

    def watched_fsync(fd):
        fsync(fd)
        if (path := os.readlink(f"/proc/self/fd/{fd}")) == str(out):
            listed.update(os.listdir(out))
            published[-1:] = [True] * bool(published)
        elif os.path.isfile(path):
            synced[os.path.basename(path)] = (out / path).read_bytes()

    def watched_replace(source, target):
        if target == out / "export.json":
            for file in [source, *out.glob("*.npy")]:
                assert file.name in listed and synced[file.name] == file.read_bytes()
            published.append(False)
        replace(source, target)

    monkeypatch.setattr(os, "fsync", watched_fsync)
    monkeypatch.setattr(os, "replace", watched_replace)
    ld.export(local(numbered(tmp_path, 10)), out, lambda batch: batch | {"x_length": batch["y"] % 3})
    assert published == [True] * 4


def test_two_exports_at_once_are_refused(tmp_path, out):
    data = numbered(tmp_path, 10)
    with exporting(tmp_path, out, pause=60), pytest.raises(ld.LoaderError, match="another export"):
        ld.export(local(data, 3, shuffle=True), out)
    with pytest.raises(ld.LoaderError, match="another export"):
        ld.export(local(data, 3, shuffle=True), out, lambda _: ld.export(local(data, 3, shuffle=True), out))


def test_a_full_disk_is_a_clear_error_and_can_be_continued(tmp_path, out):
    data, limits = numbered(tmp_path, 100, width=256), resource.getrlimit(resource.RLIMIT_FSIZE)
    interrupted(local(data), out, 2)
    loader, before = local(data), sorted(os.listdir(out))
    try:
        with pytest.raises(ld.LoaderError, match="disk is full.*again") as raised:
            ld.export(loader, out, lambda b: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1])) or b)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert sorted(os.listdir(out)) == before
    ld.export(loader, out, unchanged)
    assert written(out) == list(range(100))


# The stored format


def version_1(out, **changes):
    out.mkdir()
    arrays = {
        "y-000000": np.array([7, 8], "<i8"),
        "y-000001": np.array([9], "<i8"),
        "a_mel-000000": np.array([1, 2, 3, 4, 5, 6], "<f4"),
        "a_mel-000000.index": np.array([[0, 1, 2], [2, 2, 2]], "<i8"),
        "a_mel-000001": np.array([[[7, 8]]], "<f4"),
        "half-000000": np.frombuffer(b"\x80\x3f\x00\x40", "V2"),
        "half-000001": np.frombuffer(b"\x40\x40", "V2"),
    }
    for stem, first, second, third in [
        ("name", b"n\xc3\xa9", b"", b"z\0"),
        ("raw", b"\xff", b"\0", b""),
        ("meta", b'["a"]', b"null", b'{"k": "v"}'),
    ]:
        arrays[f"{stem}-000000"] = np.frombuffer(first + second, "u1")
        arrays[f"{stem}-000000.index"] = np.array([[0, len(first)], [len(first), len(second)]], "<i8")
        arrays[f"{stem}-000001"] = np.frombuffer(third, "u1")
        arrays[f"{stem}-000001.index"] = np.array([[0, len(third)]], "<i8")
    for name, array in arrays.items():
        np.save(out / f"{name}.npy", array)
    content = {
        "format": "loaderd-export",
        "version": 1,
        "settings": {},
        "position": {"state": {}, "batches": 2, "draws": ""},
        "finished": True,
        "samples": 3,
        "shards": 2,
        "fields": {
            "y": {"stem": "y", "type": "<i8", "shape": []},
            "a.Mel": {"stem": "a_mel", "type": "<f4", "shape": [None, 2]},
            "half": {"stem": "half", "type": "bfloat16", "shape": []},
            "name": {"stem": "name", "type": "text", "shape": [None]},
            "raw": {"stem": "raw", "type": "bytes", "shape": [None]},
            "meta": {"stem": "meta", "type": "json", "shape": [None]},
        },
    }
    (out / "export.json").write_text(json.dumps(content | changes))


def test_version_1_opens(out):
    version_1(out)
    assert ld.exported(out)[0]["half"].dtype == ml_dtypes.bfloat16
    assert [plain(sample) for sample in ld.exported(out)] == [
        {"y": 7, "a.Mel": [[1, 2]], "half": 1, "name": "né", "raw": b"\xff", "meta": ["a"]},
        {"y": 8, "a.Mel": [[3, 4], [5, 6]], "half": 2, "name": "", "raw": b"\0", "meta": None},
        {"y": 9, "a.Mel": [[7, 8]], "half": 3, "name": "z\0", "raw": b"", "meta": {"k": "v"}},
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2, "fields": None}, "version 2.*Upgrade"),
        ({"finished": False}, "unfinished"),
        ({"finished": "no"}, "damaged"),
        ({"shards": 10**12}, "damaged"),
        ({"shards": 0, "samples": 0}, "no samples"),
        ({"fields": {"y": {"stem": "../y", "type": "<i8", "shape": []}}}, "damaged"),
    ],
)
def test_other_manifests_are_refused(out, changes, message):
    version_1(out, **changes)
    with pytest.raises(ld.DataError, match=message):
        ld.exported(out)


@pytest.mark.parametrize(
    "damage",
    [
        lambda out: (out / "export.json").unlink(),
        lambda out: [file.unlink() for file in out.glob("*-000001*")],
        lambda out: (out / "a_mel-000000.index.npy").unlink(),
        lambda out: os.truncate(out / "name-000000.npy", 129),
        lambda out: os.truncate(out / "name-000000.index.npy", 140),
        lambda out: np.save(out / "y-000001.npy", np.array([9.0])),
        lambda out: np.save(out / "y-000001.npy", np.array([9, 10])),
        lambda out: np.save(out / "a_mel-000000.index.npy", np.array([[0, 1, 2], [3, 2, 2]])),
    ],
)
def test_a_damaged_folder_is_an_error(out, damage):
    version_1(out)
    damage(out)
    with pytest.raises(ld.DataError):
        list(ld.exported(out))


@pytest.mark.parametrize("lost", ["y-000001.npy", "*-000000.npy"])
def test_a_lost_shard_is_named_with_its_remedy(out, lost):
    version_1(out)
    for file in out.glob(lost):
        file.unlink()
    with pytest.raises(ld.DataError, match=f"{lost.lstrip('*')}.*export again"):
        len(ld.exported(out))
