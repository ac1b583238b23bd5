"""An iterable that gives every rank or worker the same samples draws a warning, and one that divides them does not."""

import os
import random
from functools import partial
from types import SimpleNamespace

import pytest

import loaderd as ld
from differential import values

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SECOND_OF_THREE = {"rank": 1, "world_size": 3, "num_workers": 0}


class Numbers:
    def __init__(self, make=lambda: range(8), **attributes):
        vars(self).update(attributes, make=make)

    def __iter__(self):
        return iter(self.make())


def own_share():
    return range(int(os.environ.get("RANK", 0)), 8, 3)


class Inheriting(Numbers):
    def __iter__(self):
        return iter(own_share())


class Overriding(Inheriting):
    def __iter__(self):
        return super().__iter__()


class Configured(Numbers):
    def __iter__(self):
        return iter(range(0, 8, self.config.num_replicas))


def share_of(config):
    return range(config["dp_rank"], 8, 3)


IGNORING = {
    "plain": Numbers(),
    "left at its defaults": Numbers(rank=0, world_size=1),
    "never told": Numbers(rank=None, labels=[1, 3]),
    "wrapped": Numbers(inner=Numbers(rank=0)),
    "arguments that it never reads": Numbers(args=SimpleNamespace(rank=1, world_size=3), config={"world_size": 3}),
    "another kind of rank": Numbers(lora_rank=1),
}


@pytest.mark.parametrize("dataset", IGNORING.values(), ids=IGNORING)
def test_an_iterable_that_ignores_its_rank_is_warned_of_once(dataset):
    with pytest.warns(UserWarning, match="each of 3 ranks may get the same samples.*distributed=False") as warned:
        assert values(ld.Loader(dataset, 4, **SECOND_OF_THREE)) == [*range(8)]
    assert len(warned) == 1


@pytest.mark.parametrize(
    "dataset",
    [
        Numbers(world_size=3),
        Numbers(global_rank=1),
        Numbers(offset=1, stride=3),
        Configured(config=SimpleNamespace(num_replicas=3)),
        Numbers(partial(share_of, {"dp_rank": 1})),
        Numbers(datasets={"web": Numbers(_rank=1)}),
        Numbers(datasets=[Numbers(shard_id=1)]),
        Numbers(partial(range, 1, 8, 3)),
        Numbers(own_share),
        Overriding(),
    ],
)
def test_one_that_knows_its_rank_is_not(dataset):
    assert values(ld.Loader(dataset, 4, **SECOND_OF_THREE))


def test_ranks_that_start_after_the_loader_count_too(monkeypatch):
    unsaid, meant = (ld.Loader(Numbers(), distributed=said, num_workers=0) for said in (None, False))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="each of 2 ranks"):
        assert values(unsaid) == values(meant)
    assert values(unsaid) == values(meant)


def test_a_length_that_fails_without_a_word_is_explained():
    class Undecided(Numbers):
        def __len__(self):
            raise TypeError

    with pytest.raises(TypeError, match="^this loader has no length, since its Undecided has none$"):
        len(ld.Loader(Undecided(), num_workers=0))


class Counted(Numbers):
    def __len__(self):
        return 8


@pytest.mark.parametrize(
    ("dataset", "evidence"),
    [(Numbers(), "the same batches"), (Counted(lambda: random.sample(range(8), 8)), "16 samples, though")],
)
def test_workers_that_each_give_every_sample_are_warned_of_once(dataset, evidence):
    with ld.Loader(dataset, 4, seed=0, num_workers=2) as loader:
        with pytest.warns(UserWarning, match=f"{evidence}.*get_worker_info") as warned:
            assert sorted(values(loader)) == sorted([*range(8)] * 2)
        assert len(warned) == 1 and values(loader)


def test_constant_samples_are_no_evidence():
    with ld.Loader(Numbers(lambda: [0] * 8), 2, num_workers=2) as loader:
        assert values(loader) == [0] * 16
