"""torch's DataPipes are sharded and shuffled as under DataLoader."""

import pytest
import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper

import loaderd as ld
from differential import assert_as_dataloader, values

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create", "ignore::DeprecationWarning")
NUMBERS = [*range(40)]


def shuffled():
    return IterableWrapper(NUMBERS).shuffle().sharding_filter()


def test_each_worker_gets_its_share():
    assert_as_dataloader(IterableWrapper(NUMBERS).sharding_filter(), batch_size=3, num_workers=2)


def test_workers_share_a_shuffle_that_is_new_in_each_epoch():
    with ld.Loader(shuffled(), 1, seed=1, num_workers=2, persistent_workers=True) as loader:
        first, second = values(loader), values(loader)
    assert sorted(first) == sorted(second) == NUMBERS and NUMBERS != first != second
    here = ld.Loader(shuffled(), 1, seed=1, num_workers=0)
    assert [values(here), values(here)] == [first, second]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_ranks_get_shares_of_one_shuffle(num_workers):
    pipe = shuffled()
    first, second = (values(ld.Loader(pipe, 3, rank=rank, world_size=2, num_workers=num_workers)) for rank in (0, 1))
    assert sorted(first + second) == NUMBERS


def test_a_process_group_divides_it_even_if_it_starts_later(monkeypatch):
    loaders, shares = [ld.Loader(shuffled(), 3, num_workers=0) for _ in range(2)], []
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    for rank, loader in enumerate(loaders):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        shares += values(loader)
    assert sorted(shares) == sorted(values(ld.Loader(shuffled(), distributed=False, num_workers=0))) == NUMBERS


def test_ranks_that_the_filter_is_not_told_of_are_warned_of(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = ld.Loader(shuffled(), num_workers=0)
    with pytest.warns(UserWarning, match="Pass distributed=True to let its sharding_filter"):
        assert sorted(values(loader)) == NUMBERS
    assert len(values(ld.Loader(shuffled(), distributed=True, num_workers=0))) == 20


def test_shuffle_turns_the_shuffles_on_and_off():
    assert_as_dataloader(pipe := shuffled(), batch_size=4, shuffle=False, num_workers=0)
    assert values(ld.Loader(pipe, 4, num_workers=0)) == NUMBERS != values(ld.Loader(pipe, 4, True, num_workers=0))
    with pytest.warns(UserWarning, match="Adding one at the end"):
        added = values(ld.Loader(IterableWrapper(NUMBERS), 4, True, num_workers=0))
    assert added != sorted(added) == NUMBERS


class Shares(MapDataPipe):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.count

    def apply_sharding(self, count, number):
        self.count = count


def test_a_map_pipe_is_told_its_share_too():
    assert_as_dataloader(Shares(), batch_size=2, num_workers=2)
    assert values(ld.Loader(Shares(), 2, rank=0, world_size=2, num_workers=0)) == [1, 1]


def test_a_pipe_that_torch_cannot_follow_still_runs():
    class Calling(IterDataPipe):
        def __init__(self):
            self.functions = [lambda: 7]
            self.spent = [(item for item in ())]  # where dill is installed, torch can follow a lambda

        def __iter__(self):
            return (function() for function in self.functions)

    with pytest.warns(UserWarning, match="cannot follow"):
        assert values(ld.Loader(Calling(), num_workers=0)) == [7]
