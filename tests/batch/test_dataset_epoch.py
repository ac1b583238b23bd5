"""An iterable's `set_epoch` gets the loader's epoch, unless the program calls it itself."""

import inspect
import subprocess
import sys
import warnings

import pytest

import loaderd as ld
from differential import Made, values

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Epochs:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


class Reseeded:
    """It keeps no epoch that a loader could read."""

    def __init__(self):
        self.seed = 0

    def set_epoch(self, epoch):
        self.seed = epoch

    def __iter__(self):
        yield self.seed


def epochs(loader, passes=1):
    return [values(loader)[0] for _ in range(passes)]


@pytest.mark.parametrize("keywords", [{"num_workers": 0}, {}, {"persistent_workers": True}], ids=str)
def test_each_pass_sets_the_epoch(keywords):
    with ld.Loader(dataset := Epochs(), **keywords) as loader:
        assert epochs(loader, 2) == [0, 1]
        loader.set_epoch(7)
        assert epochs(loader, 2) == [7, 8]
        dataset.set_epoch(3)
        assert epochs(loader, 2) == [3, 3]


def test_spawned_workers_that_persist_get_it_too(tmp_path):
    (tmp_path / "train.py").write_text(f"""import loaderd as ld
{inspect.getsource(Epochs)}
if __name__ == "__main__":
    loader = ld.Loader(Epochs(), None, framework="numpy", multiprocessing_context="spawn", persistent_workers=True)
    print(*loader, *loader)
""")
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, start_new_session=True)
    assert (done.stdout, done.stderr) == (b"0 0 1 1\n", b"")


def test_a_resumed_pass_gets_the_saved_epoch():
    first, second = (ld.Loader(Epochs(), num_workers=0) for _ in range(2))
    first.set_epoch(5)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert values(second) + values(second) == [5, 6, 6]


@pytest.mark.parametrize("base", [Epochs, Reseeded])
def test_an_epoch_that_was_set_before_the_loader_was_made_is_kept(base):
    dataset = type("NeverSeen", (), {name: value for name, value in vars(base).items() if callable(value)})()
    dataset.set_epoch(5)
    loader = ld.Loader(dataset, num_workers=0)
    assert epochs(loader) == [5]
    dataset.set_epoch(6)
    assert epochs(loader) == epochs(ld.Loader(dataset, num_workers=0)) == [6]


@pytest.mark.parametrize("kind", [Epochs, Reseeded])
def test_a_peek_does_not_shift_the_programs_epochs(kind):
    next(iter(loader := ld.Loader(dataset := kind(), num_workers=0)))
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert epochs(loader) == [epoch]


def test_the_programs_call_outranks_a_trainers_for_that_pass():
    loader = ld.Loader(dataset := Epochs(), num_workers=0)
    dataset.set_epoch(100)
    loader.sampler.set_epoch(0)
    assert epochs(loader) == [100]
    loader.set_epoch(4)
    assert epochs(loader, 2) == [4, 5]
    dataset.epoch = 50
    assert epochs(loader) == [50]


class Forwarding:
    def __init__(self, sampler):
        self.sampler = sampler

    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)

    def __iter__(self):
        return iter(self.sampler)


@pytest.mark.parametrize("kind", [Epochs, Reseeded])
@pytest.mark.parametrize("keywords", [{"num_workers": 0}, {"persistent_workers": True}], ids=str)
def test_a_call_on_the_datasets_sampler_is_the_programs_too(kind, keywords):
    with ld.Loader(Forwarding(Forwarding(sampler := kind())), **keywords) as loader:
        assert epochs(loader, 2) == [0, 1]
        for epoch in (1, 5):
            sampler.set_epoch(epoch)
            assert epochs(loader, 2) == [epoch] * 2
        loader.set_epoch(8)
        assert epochs(loader, 2) == [8, 9]


class Offset(Reseeded):
    def set_epoch(self, epoch):
        self.seed = 42 + epoch


@pytest.mark.parametrize(("kind", "seed", "then"), [(Reseeded, 7, 1), (Reseeded, 1, 1), (Offset, 49, 43)])
def test_replacing_what_may_have_been_the_programs_epoch_is_warned_of(kind, seed, then):
    (dataset := kind()).seed = seed
    with pytest.warns(UserWarning, match=f"replaces the {seed} that was in {kind.__name__}.seed") as warned:
        assert epochs(ld.Loader(dataset, num_workers=0), 3) == [seed, then, then + 1]
    assert len(warned) == 1


@pytest.mark.parametrize(("kind", "seed", "then"), [(Offset, 42, 43), (Reseeded, 2**31, 1)])
def test_replacing_a_constructors_seed_is_not(kind, seed, then):
    (dataset := kind()).seed = seed
    assert epochs(ld.Loader(dataset, num_workers=0), 2) == [seed, then]


def test_an_assignment_that_could_not_be_seen_is_warned_of_once_it_shows():
    loader, seen = ld.Loader(dataset := Epochs(), num_workers=0), []
    with pytest.warns(UserWarning, match="assigned 0 again, but the last pass had 1") as warned:
        for _ in range(4):
            dataset.epoch = 0
            seen += epochs(loader)
    assert seen == [0, 1, 0, 0] and len(warned) == 1


def test_a_map_style_datasets_epoch_is_left_to_the_program():
    class Augmented(Made, Epochs):
        epoch = 0

    loader = ld.Loader(dataset := Augmented(lambda _: dataset.epoch, 1), num_workers=0)
    assert epochs(loader, 2) == [0, 0]
    loader.set_epoch(2)
    with warnings.catch_warnings(record=True, action="always") as warned:
        assert epochs(loader, 2) == [0, 0]
    assert ["set_epoch is yours to call" in str(warning.message) for warning in warned] == [True]
    dataset.set_epoch(0)
    (loader := ld.Loader(dataset, num_workers=0)).set_epoch(2)
    assert epochs(loader) == [0]


class Reordered:
    """Keeps no trace of its epoch."""

    order = (0,)

    def set_epoch(self, epoch):
        self.order = (epoch,)

    def __iter__(self):
        return iter(self.order)


class SeededToo(Reordered):
    def set_epoch(self, epoch, seed):
        self.order = (epoch + seed,)


def test_an_epoch_that_shows_nowhere_is_kept():
    (dataset := Reordered()).set_epoch(5)
    assert list(ld.Loader(dataset, None, num_workers=0)) == [5]


def test_a_set_epoch_with_more_arguments_is_left_to_the_program():
    loader = ld.Loader(SeededToo(), None, num_workers=0)
    assert [*loader, *loader] == [0, 0]
