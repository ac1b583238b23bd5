"""One epoch, divided among ranks."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler

import loaderd as ld
from support import numbered, numbers_in
from torchrun import torchrun


def ranks_of(data, world, *arguments, **keywords):
    return [
        ld.Loader(data, *arguments, rank=rank, world_size=world, num_workers=0, **keywords) for rank in range(world)
    ]


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize(("count", "world"), [(1025, 4), (2, 5)])
def test_ranks_take_equal_steps_or_each_sample_once(tmp_path, shuffle, count, world):
    data = numbered(tmp_path, count)
    loaders = ranks_of(data, world, 64, shuffle)
    shares = [list(loader) for loader in loaders]
    assert len({*map(len, loaders), *map(len, shares)}) == 1
    numbers = [number for share in shares for number in numbers_in(share)]
    assert set(numbers) == set(range(count)) and len(numbers) < count + world

    loaders = ranks_of(data, world, 64, shuffle, equal_steps=False)
    shares = [list(loader) for loader in loaders]
    assert list(map(len, loaders)) == list(map(len, shares))
    assert sorted(number for share in shares for number in numbers_in(share)) == list(range(count))


class OddOnesFail:
    def __len__(self):
        return 21

    def __getitem__(self, index):
        if index % 2:
            raise OSError("unreadable")
        return index


@pytest.mark.parametrize("shuffle", [False, True])
def test_skipped_samples_cost_no_rank_a_step(shuffle):
    """Unshuffled, one rank loses nearly all of its samples."""
    shares = [list(loader) for loader in ranks_of(OddOnesFail(), 2, 2, shuffle, on_error="skip")]
    assert list(map(len, shares)) == [6, 6] and all(len(batch) for share in shares for batch in share)
    assert {number for share in shares for batch in share for number in batch.tolist()} == set(range(0, 21, 2))


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("sampler", [None, range(21)])
def test_without_equal_steps_nothing_is_substituted(num_workers, sampler):
    keywords = {"sampler": sampler, "num_workers": num_workers, "on_error": "skip", "equal_steps": False}
    with ld.Loader(OddOnesFail(), **keywords) as loader:
        steps = [(batch.item(), loader.state_dict()["cursor"]) for batch in loader]
    assert steps == [(number, (number + 1) % 21) for number in range(0, 21, 2)]


def test_the_position_moves_past_a_dropped_batch():
    keywords = {"num_workers": 0, "on_error": "skip", "equal_steps": False}
    with ld.Loader(OddOnesFail(), collate_fn=lambda samples: 1 / (samples[0] - 2), **keywords) as loader:
        with pytest.raises(ZeroDivisionError):
            list(loader)
        assert loader.state_dict()["cursor"] == 2


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_sampler_that_does_not_shard_is_warned_of(is_batched):
    def make(sampler, world_size):
        chooser = {"batch_sampler": BatchSampler(sampler, 2, False)} if is_batched else {"sampler": sampler}
        ld.Loader(range(6), rank=0, world_size=world_size, num_workers=0, **chooser)

    with pytest.warns(UserWarning, match="never divided among ranks") as warned:
        make(range(6), 2)
    assert warned[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        make(DistributedSampler(range(6), 2, 0), 2)
        make(range(6), 1)


@pytest.mark.filterwarnings("ignore:.*never divided among ranks")
def test_a_run_of_several_ranks_must_say_how_to_divide(monkeypatch):
    built_early = ld.Loader(range(6), 6, num_workers=0)
    with pytest.raises(ValueError, match="RANK and WORLD_SIZE"):
        ld.Loader(range(6), distributed=True)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for use in (lambda: ld.Loader(range(6)), lambda: iter(built_early)):
        with pytest.raises(ValueError, match="distributed=True"):
            use()
    for keywords, expected in (
        ({"distributed": True}, [1, 3, 5]),
        ({"distributed": False}, [0, 1, 2, 3, 4, 5]),
        ({"distributed": True, "sampler": [4, 2]}, [4, 2]),
        ({"sampler": [4, 2]}, [4, 2]),
        ({"rank": 0, "world_size": 3}, [0, 3]),
    ):
        assert [batch.tolist() for batch in ld.Loader(range(6), 6, num_workers=0, **keywords)] == [expected]


def test_a_generator_is_told_its_rank():
    def numbers(rank, world_size):
        yield from range(rank, 6, world_size)

    assert [next(iter(loader)).tolist() for loader in ranks_of(numbers, 2, 6)] == [[0, 2, 4], [1, 3, 5]]
    with pytest.raises(TypeError, match="rank and world_size"):
        ranks_of(lambda: iter(range(6)), 2)


@pytest.mark.parametrize("keywords", [{"rank": 0}, {"rank": 2, "world_size": 2}, {"rank": -1, "world_size": 2}])
def test_an_impossible_rank_is_refused(keywords):
    with pytest.raises(ValueError, match="rank"):
        ld.Loader(range(6), **keywords)


@pytest.mark.timeout(400)
def test_torchrun_is_killed_and_resumed(tmp_path, address):
    count = 66  # what is left after the kill divides by 2 and by 3, so nothing is repeated to even the steps
    numbered(tmp_path / "data", count)

    def train(name, ranks, *kill_after):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        script = Path(__file__).with_name("train_on_ranks.py")
        done = torchrun(ranks, script, tmp_path / "data", folder, *kill_after, LOADERD_ADDRESS=address)
        assert "SIGKILL" in done.stderr if kill_after else done.returncode == 0, done.stderr
        steps = [step for rank in range(ranks) for step in json.loads((folder / f"seen_{rank}.json").read_text())]
        seen = [(epoch, number) for epoch, batch in steps for number in batch]
        return seen, torch.load(folder / "checkpoint.pt")["model"]

    everything = [(epoch, number) for epoch in range(2) for number in range(count)]
    unbroken, weights = train("unbroken", 2)
    before, earlier_weights = train("broken", 2, 3)
    shutil.copytree(tmp_path / "broken", tmp_path / "grown")
    after, resumed_weights = train("broken", 2)
    after_growing, _ = train("grown", 3)
    assert len(before) == 24
    assert sorted(unbroken) == sorted(before + after) == sorted(before + after_growing) == everything
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)
    assert not torch.equal(earlier_weights["weight"], weights["weight"])
