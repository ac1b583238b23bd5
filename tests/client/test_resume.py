"""state_dict and load_state_dict, against an unbroken run."""

import json
import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, get_worker_info

import loaderd as ld
from support import numbered, numbers_in

SHUFFLES = pytest.mark.parametrize("shuffle", [False, True, "blocks"])


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def run_to(loader, end, *, set_epoch=None):
    """Each batch from the loader's position to the start of epoch `end`, with the state after it."""
    steps = []
    for epoch in range(loader.state_dict()["epoch"], end):
        if set_epoch:
            set_epoch(loader, epoch)
        steps += [(batch.tolist(), saved(loader)) for batch in loader]
    return steps


def assert_resumes_from_everywhere(make, set_epoch=None, **changes):
    with make(seed=3) as loader:
        start, steps = saved(loader), run_to(loader, 2, set_epoch=set_epoch)
    assert len(steps) > 4
    with make(seed=4, **changes) as loader:
        for done, state in enumerate([start, *(state for _, state in steps)]):
            loader.load_state_dict(state)
            assert saved(loader) == state
            assert run_to(loader, 2, set_epoch=set_epoch) == steps[done:]


@SHUFFLES
@pytest.mark.parametrize("keywords", [{}, {"drop_last": True}, {"rank": 2, "world_size": 3}])
def test_declared_data_resumes_from_every_position(tmp_path, address, shuffle, keywords):
    data = numbered(tmp_path, 1030)

    def make(**more):
        return ld.Loader(data, 100, shuffle, output="y", **{"num_workers": 0} | keywords | more)

    assert_resumes_from_everywhere(make, ld.Loader.set_epoch if keywords else None, num_workers=2, address=address)


class Noisy:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return np.array([index, random.random(), np.random.random(), torch.rand(()).item()])


def test_user_code_draws_the_same_numbers_after_resuming():
    def make(**more):
        return ld.Loader(Noisy(), 4, True, **{"num_workers": 0} | more)

    assert_resumes_from_everywhere(make, num_workers=2, persistent_workers=True)


def test_the_state_after_an_epochs_last_batch_is_the_next_epochs_start():
    with ld.Loader(range(8), 4, True, num_workers=0) as loader:
        assert [(state["epoch"], state["cursor"]) for _, state in run_to(loader, 2)] == [(0, 4), (1, 0), (1, 4), (2, 0)]


@SHUFFLES
@pytest.mark.parametrize("equal_steps", [False, True])
def test_world_size_and_batch_size_may_change(tmp_path, shuffle, equal_steps):
    data = numbered(tmp_path, 1031)
    keywords = {"num_workers": 0, "equal_steps": equal_steps, "output": "y"}
    [whole] = ld.Loader(data, 1031, shuffle, seed=0, **keywords)
    state, seen = None, []
    for world, batch_size, steps in ((2, 16, 5), (3, 7, 9), (1, 50, 2), (8, 3, 1), (5, 32, None)):
        ranks = [ld.Loader(data, batch_size, shuffle, rank=rank, world_size=world, **keywords) for rank in range(world)]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        shares = [torch.cat(list(islice(loader, steps))).tolist() for loader in ranks]
        seen += [shares[at % world][at // world] for at in range(sum(map(len, shares)))]
        state = saved(ranks[0])
        assert all(saved(loader) == state for loader in ranks), "any rank's state must do for all"
    assert seen == whole.tolist() + whole[: 2 * equal_steps].tolist()  # 558 were left for 5 ranks


@SHUFFLES
def test_what_is_skipped_is_not_read(tmp_path, address, shuffle):
    for number in range(600):
        np.save(tmp_path / f"{number}.npy", number)
    data = ld.dataset(y=ld.npy("{n}.npy"), root=tmp_path)
    with ld.Loader(data, 100, shuffle, output="y", num_workers=0) as loader:
        steps = run_to(loader, 1)
    with ld.Loader(data, 100, shuffle, output="y", address=address) as loader:
        for number in (number for batch, _ in steps[:4] for number in batch):
            (tmp_path / f"{number}.npy").write_bytes(b"reading this is an error")
        loader.load_state_dict(steps[3][1])
        assert run_to(loader, 1) == steps[4:]


def test_the_middle_of_a_trillion_samples_is_reached_at_once():
    with (
        ld.Loader(range(10**12), 4, True, num_workers=0) as one,
        ld.Loader(range(10**12), 2, True, num_workers=0) as two,
    ):
        one.set_epoch(7, skip_batches=10**11)
        two.load_state_dict(saved(one))
        assert torch.cat(list(islice(two, 2))).tolist() == next(iter(one)).tolist()


def test_set_epoch_keeps_a_position_only_in_its_own_epoch():
    with ld.Loader(range(12), 4, True, num_workers=0) as loader:
        steps = run_to(loader, 2)
        loader.load_state_dict(steps[0][1])
        loader.set_epoch(1)
        assert run_to(loader, 2) == steps[3:]
        loader.set_epoch(0, skip_batches=2)
        loader.set_epoch(0)
        assert run_to(loader, 2) == steps[2:]
        loader.set_epoch(0, skip_batches=99)
        loader.load_state_dict(saved(loader))
        assert run_to(loader, 2) == steps[3:]


def test_a_pickled_loader_goes_on_from_its_position(tmp_path, address):
    with ld.Loader(numbered(tmp_path, 20), 4, True, address=address) as loader:
        loader.set_epoch(1, skip_batches=2)
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert numbers_in(copy) == numbers_in(loader) != []


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("told", ["loader", "sampler", "nobody"])
def test_samplers_resume_from_every_position(is_batched, told):
    def make(**more):
        sampler = DistributedSampler(range(21), num_replicas=2, rank=1)
        if is_batched:
            return ld.Loader(range(21), batch_sampler=BatchSampler(sampler, 3, False), num_workers=0, **more)
        return ld.Loader(range(21), 3, sampler=sampler, num_workers=0, **more)

    def tell_sampler(loader, epoch):
        (loader.batch_sampler if is_batched else loader).sampler.set_epoch(epoch + 10)

    assert_resumes_from_everywhere(make, {"loader": ld.Loader.set_epoch, "sampler": tell_sampler, "nobody": None}[told])


def sharded(count=60, replicas=2, rank=0, **keywords):
    return DistributedSampler(range(count), replicas, rank, **keywords)


@pytest.mark.parametrize(
    ("keyword", "before", "after"),
    [
        ("sampler", sharded(), sharded(replicas=3)),
        ("sampler", sharded(), sharded(seed=1)),
        ("sampler", range(0, 60, 2), range(0, 60, 3)),
        ("batch_sampler", BatchSampler(range(60), 20, False), BatchSampler(range(60), 25, False)),
        ("batch_sampler", BatchSampler(sharded(), 12, False), BatchSampler(sharded(replicas=3), 8, False)),
        ("batch_sampler", [[0, 1], [2, 3], [4, 5]], [[0, 1, 2], [3, 4, 5]]),
    ],
)
def test_another_sampler_is_refused_inside_an_epoch_only(keyword, before, after):
    first, second = (ld.Loader(range(60), num_workers=0, **{keyword: sampler}) for sampler in (before, after))
    first.set_epoch(3)
    (_, inside), *_, (_, at_the_end) = run_to(first, 4)
    untouched = saved(second)
    with pytest.raises(ValueError, match="another sampler"):
        second.load_state_dict(inside)
    assert saved(second) == untouched
    second.load_state_dict(at_the_end)
    assert len(list(second)) == len(second)


class VaryingSampler:
    """Its length differs between ranks, and between epochs."""

    num_replicas, epoch = 2, 0

    def __init__(self, rank):
        self.rank = rank

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(list(self.__iter__()))

    def __iter__(self):
        return (index for index in range(self.rank, 7 + 10 * self.epoch, 2))


def test_one_ranks_state_does_for_a_sampler_whose_length_varies():
    first, second = (ld.Loader(range(60), 3, sampler=VaryingSampler(rank), num_workers=0) for rank in (0, 1))
    first.set_epoch(1)
    next(iter(first))
    second.load_state_dict(saved(first))
    assert [batch.tolist() for batch in second] == [[7, 9, 11], [13, 15]]


def test_a_peek_before_loading_a_state_is_harmless():
    with ld.Loader(range(12), 4, True, num_workers=0) as loader:
        steps = run_to(loader, 2)
        next(iter(loader))
        loader.load_state_dict(steps[0][1])
        assert run_to(loader, 2) == steps[1:]


def test_a_sampler_that_cannot_be_resumed_is_warned_of():
    with ld.Loader(range(8), 2, sampler=RandomSampler(range(8)), num_workers=0) as loader:
        next(iter(loader))
        with pytest.warns(UserWarning, match="draws a new order"):
            loader.load_state_dict(saved(loader))


class Uneven(IterableDataset):
    def __iter__(self):
        worker = get_worker_info().id
        return (100 * worker + at + random.random() for at in range(3 + 3 * worker))


def noisy_numbers():
    return (at + random.random() for at in range(7))


@pytest.mark.parametrize(("source", "workers"), [(Uneven(), 2), (noisy_numbers, 1), (noisy_numbers, 0)])
def test_iterables_resume_by_replaying(source, workers):
    assert_resumes_from_everywhere(
        lambda **more: ld.Loader(source, 2, num_workers=workers, persistent_workers=True, **more)
    )


def test_a_state_refuses_another_dataset_or_order(tmp_path):
    data = numbered(tmp_path / "a", 20)
    state = saved(ld.Loader(data.subset(range(10)), 4, True, num_workers=0))
    for other, shuffle, message in (
        (data, True, "another dataset"),
        (data.subset(range(10, 20)), True, "another dataset with as many samples"),
        (range(10), True, "another dataset"),
        (data.subset(range(10)), "blocks", "order"),
    ):
        with pytest.raises(ValueError, match=message):
            ld.Loader(other, 4, shuffle, num_workers=0).load_state_dict(state)
    ld.Loader(numbered(tmp_path / "moved", 20).subset(range(10)), 4, True, num_workers=0).load_state_dict(state)
    with pytest.raises(ValueError, match="another dataset: noisy_numbers, not Uneven\\.$"):
        ld.Loader(Uneven(), 2, num_workers=0).load_state_dict(saved(ld.Loader(noisy_numbers, 2, num_workers=0)))
    with pytest.raises(ValueError, match="batches of 2"):
        ld.Loader(noisy_numbers, 3, num_workers=0).load_state_dict(saved(ld.Loader(noisy_numbers, 2, num_workers=0)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"version": None}, "not what"),
        ({"cursor": -1}, "cursor"),
        ({"cursor": 11}, "cursor"),
        ({"epoch": "1"}, "epoch"),
        ({"seed": 1.5}, "seed"),
        ({"block_length": 0}, "block_length"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, message):
    with ld.Loader(range(10), 4, True, num_workers=0) as loader:
        state = saved(loader)
        with pytest.raises(ld.LoaderError, match=message):
            loader.load_state_dict(state | {"seed": 1} | damage)
        assert saved(loader) == state
