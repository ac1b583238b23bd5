"""User code's random numbers differ by sample, epoch and rank, and depend on nothing else but the seed."""

import pickle
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest

import frameworks
import loaderd as ld
from differential import Made, values
from support import numbered

# For each library: how to seed it, and two ways to draw from it, of which the second is uniform.
LIBRARIES = [
    (random.seed, random.gauss, random.random),
    (np.random.seed, np.random.normal, lambda: np.random.randint(2**24) / 2**24),
]
if not frameworks.are_left_out():
    import torch

    LIBRARIES += [
        (torch.manual_seed, lambda: torch.rand((), dtype=torch.float64).item(), lambda: torch.rand(()).item())
    ]


def draw(_=None):
    return np.array([source() for _, source, _ in LIBRARIES])


def seed_all():
    for seed, _, _ in LIBRARIES:
        seed(1)


def epochs(dataset, batch_size=8, count=2, **keywords):
    with ld.Loader(dataset, batch_size, **{"seed": 3, "num_workers": 0} | keywords) as loader:
        return np.array([values(loader) for _ in range(count)])


@pytest.mark.parametrize("kind", ["map", pytest.param("subset", marks=pytest.mark.torch), "declared"])
def test_draws_depend_on_neither_workers_nor_batch_size(tmp_path, kind):
    dataset, keywords = {
        "map": lambda: (Made(draw, 90), {}),
        "subset": lambda: (torch.utils.data.Subset(Made(draw, 99), range(90)), {"sampler": range(90)}),
        "declared": lambda: (numbered(tmp_path, 90), {"transform": draw}),
    }[kind]()
    expected = epochs(dataset, 7, **keywords)
    assert len(np.unique(expected)) == 2 * 90 * len(LIBRARIES)
    assert (epochs(dataset, 4, num_workers=3, **keywords) == expected).all()
    assert not np.isin(epochs(dataset, 7, seed=4, **keywords), expected).any()


@pytest.mark.filterwarnings("ignore:.*never divided among ranks")
def test_ranks_share_out_the_draws_of_one_process():
    whole = epochs(Made(draw, 20))
    for rank in (0, 1):
        assert (epochs(Made(draw, 20), rank=rank, world_size=2) == whole[:, rank::2]).all()
    sampled = [epochs(Made(draw, 20), rank=rank, world_size=2, sampler=range(20)) for rank in (0, 1)]
    assert not np.isin(*sampled).any()


@pytest.mark.parametrize("first", [15, 16, 200])
@pytest.mark.parametrize("library", [0, 1, pytest.param(2, marks=pytest.mark.torch)])
def test_a_generator_that_is_first_used_late_was_seeded_all_the_same(library, first):
    source = (random.gauss, np.random.normal, lambda: torch.rand(()).item())[library]
    expected = epochs(Made(lambda _: source(), 250))
    expected[:, :first] = 0
    assert (epochs(Made(lambda index: source() if index >= first else 0.0, 250)) == expected).all()


def test_an_error_that_came_of_an_unseeded_draw_is_not_raised():
    expected = epochs(Made(lambda _: random.random(), 100), count=1)[0]

    def checked(index):
        assert index < 90 or random.random() == expected[index]
        return index

    assert epochs(Made(checked, 100), count=1).tolist() == [[*range(100)]]


def test_collate_fn_is_seeded_too():
    runs = [epochs(Made(int, 60), 4, collate_fn=draw, num_workers=workers) for workers in (0, 2)]
    assert (runs[0] == runs[1]).all() and len(np.unique(runs[0])) == 2 * 15 * len(LIBRARIES)


def test_the_libraries_draw_independent_uniform_numbers():
    def uniform(_):
        return np.array([source() for _, _, source in LIBRARIES])

    [draws] = epochs(Made(uniform, 4000), 500, count=1)
    with_the_next = np.hstack([draws[:-1], draws[1:]])
    assert np.abs(np.corrcoef(with_the_next.T) - np.eye(2 * len(LIBRARIES))).max() < 0.06
    assert np.abs(np.sort(draws, axis=0) - np.linspace(0, 1, 4000)[:, None]).max() < 0.035


@pytest.mark.parametrize("first", [0, 40, 99])
def test_the_callers_own_generators_are_left_alone(first):
    def train(batches):
        seed_all()
        return pickle.dumps([draw() for _ in batches])

    dataset = Made(lambda index: draw()[0] if index >= first else 0.0, 60)
    assert train(ld.Loader(dataset, 4, seed=0, num_workers=0)) == train(range(15))


@pytest.mark.parametrize(
    "normal",
    [
        random.gauss,
        np.random.normal,
        pytest.param(lambda: torch.randn(()).item(), marks=pytest.mark.torch),
        pytest.param(lambda: torch.randn((), dtype=float).item(), marks=pytest.mark.torch),
    ],
    ids=["random", "numpy", "torch", "torch-double"],
)
def test_taking_the_callers_spare_normal_number_is_noticed(normal):
    def leave_a_spare():
        seed_all()
        normal()  # they are made in pairs

    expected = epochs(Made(lambda _: normal(), 40), count=1)[0, 30]
    leave_a_spare()
    spare = normal()
    leave_a_spare()
    assert epochs(Made(lambda index: normal() if index == 30 else 0.0, 40), count=1)[0, 30] == expected
    assert normal() == spare


def test_a_replaced_bit_generator_is_watched_too():
    dataset = Made(lambda index: np.random.random() if index == 30 else 0.0, 40)
    expected, usual = epochs(dataset, count=1), np.random.get_bit_generator()
    np.random.set_bit_generator(replacement := np.random.MT19937(5))
    try:
        assert (epochs(dataset, count=1) == expected).all()
        assert replacement.random_raw() == np.random.MT19937(5).random_raw()
    finally:
        np.random.set_bit_generator(usual)


def test_another_kind_of_bit_generator_is_seeded_too():
    dataset, usual = Made(lambda _: np.random.normal(), 40), np.random.get_bit_generator()
    np.random.set_bit_generator(replacement := np.random.PCG64(5))
    try:
        expected = epochs(dataset, 7)
        assert len(np.unique(expected)) == 2 * 40
        assert (epochs(dataset, 3, num_workers=2) == expected).all()
        assert replacement.random_raw() == np.random.PCG64(5).random_raw()
    finally:
        np.random.set_bit_generator(usual)


@pytest.mark.torch
def test_torch_is_seeded_when_user_code_is_the_first_to_import_it():
    script = """if True:
        import loaderd as ld
        def draw(_):
            import torch
            return torch.rand(()).item()
        for _ in range(2):
            print(*ld.Loader([0] * 4, 4, seed=0, num_workers=0, framework="numpy", transform=draw))
    """
    first, second = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert first == second


@pytest.mark.torch
def test_a_generator_object_is_warned_of():
    rng = np.random.default_rng()
    holder = Made(int)
    holder.rng = torch.Generator()
    for dataset, transform, name in (
        (torch.utils.data.Subset(holder, [0]), None, "Made.rng"),
        ([0], lambda _: rng.random(), "rng"),
    ):
        with pytest.warns(match=f"^{name} is a random generator object") as warned:
            ld.Loader(dataset, num_workers=1, transform=transform).close()
        assert warned[0].filename == __file__
    for dataset, collate_fn in ((Made(lambda _: rng.random()), None), ([0], lambda _: rng.random())):
        with pytest.warns(match="^rng is a random generator object"):
            ld.Loader(dataset, num_workers=1, collate_fn=collate_fn).close()
    holder.rng = torch.default_generator
    with warnings.catch_warnings(action="error"):
        ld.Loader(holder, num_workers=1).close()


@pytest.mark.parametrize("batch_size", [1, 4, 40])
@pytest.mark.parametrize("source", [random.gauss, np.random.normal], ids=["random", "numpy"])
def test_no_batch_is_made_twice_for_a_generator_that_one_early_sample_used(source, batch_size):
    calls = []

    def sample(index):
        calls.append(index)
        return source() if index in (3, 30) else 0.0

    epochs(Made(sample, 40), batch_size, count=1)
    assert calls == [*range(40)]
