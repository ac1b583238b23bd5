"""IterableDatasets and generator functions."""

import itertools
import os
import random
import signal

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import loaderd as ld
from differential import assert_as_dataloader, values
from support import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Streamed(IterableDataset):
    """Worker w iterates over `make(w)`."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make(info.id if (info := get_worker_info()) else 0))


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_workers": 0, "batch_size": 4},
        {"num_workers": 0, "batch_size": None},
        {"num_workers": 3, "batch_size": 4},
        {"num_workers": 3, "batch_size": 4, "drop_last": True, "persistent_workers": True},
        {"num_workers": 2, "batch_size": None, "collate_fn": str},
    ],
)
def test_uneven_shards_arrive_as_from_dataloader(keywords):
    shards = Streamed(lambda worker: ({"n": np.array([worker, n])} for n in range([9, 0, 32][worker])))
    assert_as_dataloader(shards, epochs=2, **keywords)


class Countdown:
    """An iterator without `__iter__`."""

    left = 7

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class Bare(IterableDataset):
    def __iter__(self):
        return Countdown()


class Rewinding(Countdown, IterableDataset):
    def __iter__(self):
        self.left = 7
        return self


@pytest.mark.parametrize("kind", [Bare, Rewinding])
def test_an_iterator_is_only_ever_asked_for_its_next(kind):
    assert_as_dataloader(kind(), epochs=2, batch_size=3, num_workers=0)
    assert values(ld.Loader(lambda: Countdown(), 3, num_workers=0)) == [*range(6, -1, -1)]


class CountsPasses(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield self.epoch


class GoesOn(IterableDataset):
    def __init__(self):
        self.numbers = itertools.cycle(range(1, 9))

    def __iter__(self):
        yield next(self.numbers)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [CountsPasses, GoesOn])
def test_progress_that_the_default_worker_would_lose_is_warned_of(kind):
    with pytest.raises(UserWarning, match="every pass may be the same. Pass persistent_workers=True"):
        ld.Loader(kind())
    with ld.Loader(kind(), persistent_workers=True) as loader:
        assert values(loader) + values(loader) == [1, 2]


def test_the_seeding_of_worker_init_fn_is_kept():
    draws = Streamed(lambda _: (random.random() for _ in range(5)))
    assert_as_dataloader(draws, batch_size=2, num_workers=2, worker_init_fn=random.seed)


def test_nothing_is_drawn_twice_when_one_worker_ends_early(tmp_path):
    def noted(worker):
        with open(tmp_path / "starts", "a") as starts:
            starts.write(str(worker))
        return range(100 * worker)

    with ld.Loader(Streamed(noted), 3, num_workers=2) as loader:
        assert values(loader) == [*range(100)]
    assert sorted((tmp_path / "starts").read_text()) == ["0", "1"]


def test_a_generator_function_draws_the_same_here_and_in_its_one_worker():
    def draws():
        for _ in range(7):
            yield torch.tensor([random.gauss(), np.random.normal(), torch.rand(()).item()])

    runs = []
    for num_workers in (0, 3):
        with ld.Loader(draws, 3, seed=1, num_workers=num_workers) as loader:
            disturbed = ((batch, random.gauss(), np.random.normal(), torch.rand(1))[0] for batch in loader)
            runs.append(values(disturbed) + values(loader))
            with pytest.raises(TypeError, match="no length"):
                len(loader)
    assert runs[0] == runs[1] and len(np.unique(runs[0])) == 2 * 7 * 3


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_endless_generator_is_transformed_padded_and_skipped(num_workers):
    def endless():
        yield from itertools.count()

    def transform(number):
        return {"x": np.ones(6 // (number % 3), "int8")}

    with ld.Loader(endless, 3, num_workers=num_workers, transform=transform, pad=-1, on_error="skip") as loader:
        for batch in itertools.islice(loader, 4):
            assert batch["x"].tolist() == [[1] * 6, [1] * 3 + [-1] * 3] and batch["x_length"].tolist() == [6, 3]
        assert [skipped.sample for skipped in loader.stats().skipped] == [0, 3, 6, 9]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_iterator_goes_on_after_an_error_as_under_dataloader(num_workers):
    def outcome(loader):
        batches = iter(loader)
        first = next(batches)
        with pytest.raises(ZeroDivisionError) as caught:
            next(batches)
        return values([first, *batches]), caught.value

    dataset = Streamed(lambda _: map(lambda n: n + 0 // (n - 5), range(14)))  # noqa: C417
    with ld.Loader(dataset, 4, num_workers=num_workers) as loader:
        numbers, error = outcome(loader)
    assert numbers == outcome(DataLoader(dataset, 4))[0]
    assert "sample 5" in error.__notes__[0]


def test_a_workers_death_is_an_error():
    def dying():
        yield from range(4)
        os.kill(os.getpid(), signal.SIGKILL)

    with ld.Loader(dying, 2, on_error="skip") as loader, pytest.raises(ld.LoaderError, match="SIGKILL.*be redone"):
        list(loader)


@pytest.mark.parametrize("victim", ["worker", "daemon"])
def test_an_iterable_is_not_replayed_when_its_idle_worker_is_lost(tmp_path, victim):
    def numbers():
        for number in range(40):
            (tmp_path / str(number)).touch()
            yield number, os.getpid()

    with ld.Loader(numbers, None, prefetch_factor=2) as loader:
        seen = [next(batches := iter(loader))]
        worker = psutil.Process(seen[0][1])
        wait_until(lambda: (tmp_path / "2").exists() and worker.status() == psutil.STATUS_SLEEPING)
        [daemon] = [c for c in psutil.Process().children() if "loaderd.daemon.private:main" in c.cmdline()]
        (worker if victim == "worker" else daemon).kill()
        wait_until(lambda: not worker.is_running() or victim == "daemon")
        with pytest.raises(ld.DaemonError, match="cannot be redone"):
            seen.extend(batches)
        state = loader.state_dict()
        assert list(batches) == []
        loader.load_state_dict(state)
        assert [number for number, _ in [*seen, *loader]] == [*range(40)]


@pytest.mark.parametrize("place", ["generator", "transform"])
def test_an_interrupt_inside_an_iterable_does_not_pass_for_its_end(place):
    interrupts = [KeyboardInterrupt]

    def interrupted(number):
        if number == 5 and interrupts:
            raise interrupts.pop()
        return number

    def numbers():
        yield from map(interrupted if place == "generator" else int, range(10))

    with ld.Loader(numbers, 2, num_workers=0, transform=interrupted) as loader:
        batches = iter(loader)
        with pytest.raises(KeyboardInterrupt):
            list(batches)
        with pytest.raises(ld.DaemonError, match="cannot be redone"):
            next(batches)
        assert list(batches) == [] and values(loader) == [*range(10)]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_pass_cannot_go_on_once_another_has_begun(num_workers):
    with ld.Loader(Streamed(lambda _: range(10)), 2, num_workers=num_workers) as loader:
        next(earlier := iter(loader))
        assert values(loader) == [*range(10)]
        with pytest.raises(ld.DaemonError, match="another pass"):
            next(earlier)


def failing_on(broken, **keywords):
    def numbers(rank, world_size):
        yield from range(10)

    return ld.Loader(numbers, 2, transform=lambda n: n + 0 // (n not in broken), on_error="skip", **keywords)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_skipped_samples_cost_no_rank_a_step(num_workers):
    expected = [[4, 5], [4, 5], [4, 5], [7], [4, 5]]
    with failing_on({0, 1, 2, 3, 6, 8, 9}, rank=0, world_size=2, num_workers=num_workers) as loader:
        steps = [(batch.tolist(), batch.zero_(), loader.state_dict()) for batch in loader]
        assert [numbers for numbers, _, _ in steps] == expected
        assert [skipped.sample for skipped in loader.stats().skipped] == [0, 1, 2, 3, 6, 8, 9]
        for done, (_, _, state) in enumerate(steps, 1):
            loader.load_state_dict(state)
            assert [batch.tolist() for batch in loader] == expected[done:]


@pytest.mark.parametrize("keywords", [{}, {"rank": 0, "world_size": 2, "equal_steps": False}])
def test_a_lost_batch_is_dropped_where_no_rank_waits(keywords):
    assert values(failing_on({2, 3}, num_workers=0, **keywords)) == [0, 1, *range(4, 10)]


def test_a_rank_that_loses_every_sample_says_so():
    with pytest.raises(ld.LoaderError, match="every sample.*ZeroDivisionError"):
        list(failing_on(range(10), rank=0, world_size=2, num_workers=0))


def test_growth_is_only_a_warning():
    def leaking():
        kept = []
        for _ in range(40):
            kept.append(np.ones(2**20, "uint8"))
            yield os.getpid()

    with ld.Loader(leaking, 2, max_worker_growth="10MB") as loader, pytest.warns(match="cannot be replaced") as warned:
        assert len(set(values(loader))) == 1
    assert len(warned) == 1


def test_what_cannot_be_iterated_again_or_shuffled_is_refused():
    with pytest.raises(TypeError, match="pass the function"):
        ld.Loader(number for number in range(3))
    with pytest.raises(ValueError, match="no shuffle"):
        ld.Loader(Streamed(range), shuffle=True)
