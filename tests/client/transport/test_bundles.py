"""Several batches in one request: each is what it would be alone, and keeps its own error, skips and timeout."""

import errno
import os
import time
from itertools import islice

import numpy as np
import pytest

import loaderd as ld
from loaderd.protocol.messages import Buffer, Fill
from loaderd.protocol.requests import Bundle
from loaderd.read.dataset_reader import DatasetReader
from loaderd.worker import process
from loaderd_client.transport import bundling
from loaderd_client.transport.connection import Connection
from loaderd_client.transport.ring import Ring
from support import numbered, numbers_in
from watching import Notes

COUNT = 601


@pytest.fixture(autouse=True)
def bundles(monkeypatch):
    """The bundles that are sent. Their sizes do not depend on the machine's speed."""
    sent, send = [], Connection.send

    def noting(self, message):
        if isinstance(message, Fill):
            sent.append(Bundle.from_bytes(message.request))
        send(self, message)

    monkeypatch.setattr(Connection, "send", noting)
    monkeypatch.setattr(bundling, "BUNDLE_S", 3600)
    return sent


def was_bundled(bundles, position):
    """Whether the batch with this position was first asked for behind another, in one bundle."""
    first = next(bundle for bundle in bundles if position in bundle.joined().positions)
    return position not in first.requests[0].positions


def outcomes(loader):
    """Each batch of a pass, or the error in its place."""
    batches, found = iter(loader), []
    while True:
        try:
            found.append(next(batches))
        except StopIteration:
            return found
        except Exception as error:
            found.append(error)


class Numbers:
    def __init__(self, act=lambda number: None):
        self._act = act

    def __len__(self):
        return COUNT

    def __getitem__(self, number):
        self._act(number)
        return number


def jittered(sample):
    """Writes to its sample, and is late to draw a random number, so that a batch is begun again."""
    sample["x"] += np.random.random() if sample["x"][0] > 400 else 0.5
    return sample


OPTIONS = {
    "plain": {"shuffle": True},
    "blocks": {"shuffle": "blocks"},
    "a rank": {"shuffle": True, "rank": 1, "world_size": 2},
    "output": {"output": ("x", {"again": "x"})},
    "unbatched": {"batch_size": None},
    "skip": {"on_error": "skip"},
    "timeout": {"timeout": 3600},
    "pad": {"pad": 0},
    "sampler": {"sampler": [*range(COUNT - 1, -9, -1)]},
    "batch_sampler": {"batch_size": 1, "batch_sampler": [range(n, n + 1 + n // 9 % 4) for n in range(0, 590, 3)]},
    "transform": {"transform": jittered},
    "collate_fn": {"collate_fn": lambda samples: [sample["x"].sum() for sample in samples]},
    "worker_init_fn": {"worker_init_fn": lambda _: None},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_is_bundled_and_gives_the_same_batches(tmp_path, address, bundles, option):
    data, keywords = numbered(tmp_path, COUNT, 40), {"batch_size": 3, "seed": 5, "framework": "numpy"} | OPTIONS[option]
    shared = {} if any(map(callable, keywords.values())) else {"address": address}
    with ld.Loader(data, num_workers=2, **keywords, **shared) as loader:
        batches, stats = list(loader), loader.stats()
    with ld.Loader(data, num_workers=0, **keywords) as alone:
        np.testing.assert_equal(batches, list(alone))
        assert (stats.samples, stats.batches) == (alone.stats().samples, alone.stats().batches)
    assert max(len(bundle.requests) for bundle in bundles) > 4


def test_each_batch_is_padded_to_its_own_longest(tmp_path, address, bundles):
    for number in range(300):
        np.save(tmp_path / f"{number}.npy", np.full(1 + number % 7, number))
    data = ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path)
    with ld.Loader(data, 2, pad=-1, framework="numpy", address=address) as loader:
        np.testing.assert_equal(list(loader), list(ld.Loader(data, 2, pad=-1, framework="numpy", num_workers=0)))
    assert max(len(bundle.requests) for bundle in bundles) > 4


def test_a_state_from_inside_a_bundle_resumes_at_the_next_batch(tmp_path, address):
    data, keywords = numbered(tmp_path, COUNT), {"seed": 1, "framework": "numpy"}
    with ld.Loader(data, 3, True, address=address, **keywords) as loader:
        steps = [(numbers_in([batch]), loader.state_dict()) for batch in loader]
        for done in range(150, 160):
            loader.load_state_dict(steps[done][1])
            assert [numbers_in([batch]) for batch in islice(loader, 30)] == [own for own, _ in steps[done + 1 :][:30]]


def test_a_skip_is_reported_with_its_own_batch(tmp_path, address, bundles):
    for number in range(400):
        np.save(tmp_path / f"{number}.npy", np.full(3, number))
    (tmp_path / "301.npy").write_bytes(b"")
    data = ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path)
    with ld.Loader(data, 2, output="x", on_error="skip", address=address) as loader:
        seen = [(x[:, 0].tolist(), len(loader.stats().skipped)) for x in loader]
    assert seen == [([n] if n == 300 else [n, n + 1], int(n >= 300)) for n in range(0, 400, 2)]
    assert was_bundled(bundles, 301)


def test_an_error_in_user_code_stays_with_its_batch_and_nothing_runs_twice(tmp_path, bundles):
    calls = Notes(tmp_path / "calls")

    def act(number):
        calls.add(number)
        if number in (500, 502):
            raise KeyError(number)

    with ld.Loader(Numbers(act), None, num_workers=2, framework="numpy") as loader:
        found = outcomes(loader)
    assert [repr(each) for each in found] == [f"KeyError({n})" if n in (500, 502) else str(n) for n in range(COUNT)]
    assert sorted(map(int, calls.read())) == list(range(COUNT))
    assert was_bundled(bundles, 500) or was_bundled(bundles, 502)


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_fatal_sample_costs_only_its_own_batch(bundles, fault):
    def act(number):
        if number == 500:
            os.kill(os.getpid(), 9) if fault == "crash" else time.sleep(60)

    with ld.Loader(Numbers(act), 2, num_workers=2, framework="numpy", timeout=0.7 * (fault == "hang")) as loader:
        found = outcomes(loader)
    assert isinstance(error := found.pop(250), ld.DataError) and "sample 500" in str(error)
    assert np.concatenate(found).tolist() == [*range(500), *range(502, COUNT)]
    assert fault == "hang" or was_bundled(bundles, 500)


def test_a_bundle_that_turns_slow_is_cut_short(monkeypatch, tmp_path, bundles):
    monkeypatch.setattr(bundling, "OVERRUN_TIME", 0.02 / bundling.BUNDLE_S)
    calls = Notes(tmp_path / "calls")

    def act(number):
        calls.add(number)
        time.sleep(0.03 * (number == 500))

    with ld.Loader(Numbers(act), None, num_workers=1, framework="numpy") as loader:
        assert list(loader) == list(range(COUNT))
    assert [501] in [list(bundle.joined().positions) for bundle in bundles]


def test_batches_that_turn_large_do_not_all_go_into_one_slot(monkeypatch):
    monkeypatch.setattr(bundling, "BUNDLE_BYTES", 2**16)
    sizes = slot_sizes(monkeypatch)

    def inflate(number):
        return np.full(2**14 if number > 500 else 1, number)

    with ld.Loader(Numbers(), None, num_workers=1, framework="numpy", transform=inflate) as loader:
        assert [array[-1] for array in loader] == list(range(COUNT))
    assert max(sizes) < 4 * 2**17


def slot_sizes(monkeypatch):
    """The size of each memory that slots get."""
    sizes, accept = [], Ring.accept

    def noting(self, message, fd):
        sizes.extend([os.fstat(fd).st_size] if isinstance(message, Buffer) else [])
        accept(self, message, fd)

    monkeypatch.setattr(Ring, "accept", noting)
    return sizes


def test_slots_grow_no_faster_than_requests_earn(monkeypatch, tmp_path, address, bundles):
    monkeypatch.setattr(bundling, "FIRST_TOKEN_BYTES", 0)
    monkeypatch.setattr(bundling, "MOST_REFILL_BYTES", earned := 2**15)
    sizes = slot_sizes(monkeypatch)
    with ld.Loader(numbered(tmp_path, 2000, 1024), 4, True, address=address, framework="numpy") as loader:
        assert sorted(numbers_in(loader)) == list(range(2000))
    grown = [size for size in sizes if size > 2**16]
    assert 0 < sum(grown) < 1.2 * earned * len(bundles)


def test_a_slow_loop_is_not_read_ahead_for(monkeypatch, tmp_path, address, bundles):
    monkeypatch.setattr(bundling, "BUNDLE_S", 0.002)
    with ld.Loader(numbered(tmp_path, 200), 2, address=address, framework="numpy") as loader:
        for _ in loader:
            time.sleep(0.003)
    assert {len(bundle.requests) for bundle in bundles} == {1}


def test_a_given_prefetch_factor_bounds_user_code(bundles):
    with ld.Loader(Numbers(), 2, prefetch_factor=2, framework="numpy") as loader:
        assert len(list(loader)) == 301
    assert {len(bundle.requests) for bundle in bundles} == {1}


class Yielding(Numbers):
    def __iter__(self):
        yield from range(COUNT)


class Listing(Numbers):
    def __iter__(self):
        return iter([*range(COUNT)])


def test_a_sampler_is_drawn_from_early_only_if_its_epoch_is_settled(tmp_path, address, bundles):
    from torch.utils.data import BatchSampler, RandomSampler

    def is_bundled(**keywords):
        bundles.clear()
        with ld.Loader(numbered(tmp_path, COUNT), address=address, **keywords) as loader:
            assert sorted(numbers_in(loader)) == list(range(COUNT))
        return any(len(bundle.requests) > 1 for bundle in bundles)

    assert is_bundled(sampler=Listing(), batch_size=3) and is_bundled(sampler=RandomSampler(Numbers()), batch_size=3)
    assert is_bundled(batch_sampler=BatchSampler(RandomSampler(Numbers()), 3, False))
    assert not is_bundled(sampler=Yielding(), batch_size=3)
    assert not is_bundled(sampler=Listing(), batch_size=3, prefetch_factor=2)
    assert not is_bundled(batch_sampler=BatchSampler(Yielding(), 3, False))


@pytest.mark.parametrize("replacement", [False, True])
def test_a_seeded_sampler_repeats_after_a_break_however_far_bundles_reach(monkeypatch, tmp_path, address, replacement):
    import torch

    def second_epoch(most_batches):
        monkeypatch.setattr(bundling, "BUNDLE_BATCHES", most_batches)
        sampler = torch.utils.data.RandomSampler(data, replacement, generator=torch.Generator().manual_seed(0))
        with ld.Loader(data, 2, sampler=sampler, address=address) as loader:
            assert len(list(islice(loader, 270))) == 270
            return numbers_in(islice(loader, 5))

    data = numbered(tmp_path, COUNT)
    assert second_epoch(1) == second_epoch(128)


@pytest.mark.parametrize("fails", ["create_memfd", "map_file"])
def test_a_slot_that_cannot_grow_within_a_bundle_gives_no_wrong_batch(monkeypatch, fails):
    real = getattr(process, fails)

    def short(given, **keywords):
        if (given if fails == "create_memfd" else os.fstat(given).st_size) > 2**20:
            raise OSError(errno.ENOMEM, "no memory")
        return real(given, **keywords)

    def inflate(number):
        return np.full(2**14 if number > 500 else 1, number)

    monkeypatch.setattr(process, fails, short)
    with ld.Loader(Numbers(), None, num_workers=1, framework="numpy", transform=inflate) as loader:
        assert [array[-1] for array in loader] == list(range(COUNT))


@pytest.mark.parametrize("ragged", [False, True])
def test_stored_samples_that_turn_large_are_not_all_read_at_once(monkeypatch, tmp_path, ragged):
    monkeypatch.setattr(bundling, "BUNDLE_BYTES", 2**16)
    for number in range(COUNT):
        np.save(tmp_path / f"{number}.npy", np.full(2**13 + ragged * number if number > 500 else 1, number))
    sizes, read = Notes(tmp_path / "sizes"), DatasetReader.read

    def noting(self, located, *arguments, **keywords):
        columns = read(self, located, *arguments, **keywords)
        sizes.add((located.indices > 500).sum())
        return columns

    monkeypatch.setattr(DatasetReader, "read", noting)
    data = ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path)
    with ld.Loader(data, None, num_workers=1, framework="numpy", transform=lambda sample: sample["x"][-1]) as loader:
        assert list(loader) == list(range(COUNT))
    assert max(map(int, sizes.read())) == 1


def test_a_fill_value_that_no_batch_needs_is_not_checked(tmp_path):
    for number in range(300):
        np.save(tmp_path / f"{number}.npy", np.full(1 + number % 7, 7, "uint8"))
    data = ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path)
    with ld.Loader(data, 1, pad=-1, framework="numpy", worker_init_fn=lambda _: None) as loader:
        assert [batch["x"].tolist() for batch in loader] == [[[7] * (1 + number % 7)] for number in range(300)]
