"""An interrupted export goes on where it stopped, and only with the same settings."""

import json
import os
import time

import pytest
from export_tools import failing_at, interrupted, local, manifest, ragged, rows, unchanged, written

import loaderd as ld
from loaderd_client.exporting import folder as export_folder
from support import numbered, numbers_in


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


@pytest.mark.parametrize("keywords", [{}, {"bucket_by": range(18), "max_tokens": 40}])
def test_a_mixture_and_buckets_continue(tmp_path, out, keywords):
    data = numbered(tmp_path, 18)
    mixture = ld.mix([data.subset(range(4)), data.subset(range(4, 18))], [1, 1])
    interrupted(local(mixture, shuffle=True, seed=1, **keywords), out, 2)
    ld.export(local(mixture, shuffle=True, **keywords), out, lambda batch: batch)
    assert written(out) == numbers_in(local(mixture, shuffle=True, seed=1, **keywords))


def generate():
    yield from rows(18)


def stream():
    from torch.utils.data import IterableDataset, get_worker_info

    class Stream(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            return iter(rows(18)[worker.id :: worker.num_workers])

    return Stream()


def seeded_sampler():
    import torch

    return torch.utils.data.RandomSampler(range(18), generator=torch.Generator().manual_seed(2))


def seeded_batch_sampler():
    from torch.utils.data import BatchSampler

    return BatchSampler(seeded_sampler(), 4, False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ld.Loader(rows(18), 4, True, seed=3, num_workers=2),
        lambda: ld.Loader(generate, 4),
        lambda: ld.Loader(stream(), 4, num_workers=2),
        lambda: local(rows(18), sampler=seeded_sampler()),
        lambda: local(rows(18), 1, batch_sampler=seeded_batch_sampler()),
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
    import torch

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
        local(data, ragged="concat"),
        local(data, output="x"),
        local(data, transform=dict),
        local(data.subset(range(11, -1, -1))),
        local(cast),
    ):
        with pytest.raises(ld.LoaderError, match="other settings"):
            ld.export(loader, out, unchanged)
    assert {file: file.read_bytes() for file in out.iterdir()} == before


def test_a_manifest_from_before_an_option_was_begun_without_it(out):
    interrupted(local(rows(12), pad=0), out, 1)
    manifest = json.loads((out / "export.json").read_text())
    del manifest["settings"]["pad_multiple"], manifest["settings"]["ragged"]
    (out / "export.json").write_text(json.dumps(manifest))
    with pytest.raises(ld.LoaderError, match="pad_multiple was None, and is now 8"):
        ld.export(local(rows(12), pad=0, pad_multiple=8), out, unchanged)
    ld.export(local(rows(12), pad=0), out, unchanged)
    assert len(ld.exported(out)) == 12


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


def test_progress_starts_where_it_stopped(tmp_path, out, terminal):
    interrupted(local(numbered(tmp_path, 20)), out, 2)
    terminal.readouterr()
    ld.export(local(numbered(tmp_path, 20)), out, unchanged)
    shown = terminal.readouterr().err
    assert "2/5" in shown and "5/5" in shown and "0/5" not in shown
