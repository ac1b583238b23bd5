"""A loader's passes: every sample once, in an order that only the seed and the epoch decide."""

import pkgutil

import pytest

import loaderd as ld
from support import numbered, numbers_in


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_order_depends_on_neither_workers_nor_batch_size(tmp_path, address, shuffle):
    data, runs = numbered(tmp_path, 3001), []
    for batch_size, where in ((7, {"num_workers": 0}), (64, {"num_workers": 3}), (500, {"address": address})):
        with ld.Loader(data, batch_size, shuffle, seed=5, **where) as loader:
            runs.append([numbers_in(loader), numbers_in(loader)])
    assert runs[0] == runs[1] == runs[2]
    first, second = runs[0]
    assert sorted(first) == sorted(second) == list(range(3001))
    assert (first != second and first != sorted(first)) if shuffle else first == second == sorted(first)


@pytest.mark.parametrize(("count", "drop_last", "sizes"), [(10, False, [4, 4, 2]), (10, True, [4, 4]), (3, True, [])])
def test_length_is_exact(tmp_path, address, count, drop_last, sizes):
    with ld.Loader(numbered(tmp_path, count), 4, drop_last=drop_last, address=address) as loader:
        assert len(loader) == len(sizes)
        assert [len(batch["y"]) for batch in loader] == [len(batch["y"]) for batch in loader] == sizes


def test_an_epoch_is_bound_at_the_first_next(tmp_path, address):
    data = numbered(tmp_path, 50)
    with ld.Loader(data, 8, True, seed=1, address=address) as loader:
        epochs = [numbers_in(loader) for _ in range(4)]
        unused, late = iter(loader), iter(loader)
        loader.set_epoch(2)
        assert numbers_in(late) == epochs[2]
        assert numbers_in(unused) == epochs[3]


def test_two_passes_at_once_are_both_whole(tmp_path, address):
    with ld.Loader(numbered(tmp_path, 50), 8, True, seed=1, address=address) as loader:
        expected = [numbers_in(loader), numbers_in(loader)]
        loader.set_epoch(0)
        assert [numbers_in(batches) for batches in zip(*zip(loader, loader, strict=True), strict=True)] == expected


def test_the_default_seed_comes_from_torch(tmp_path):
    import torch

    data = numbered(tmp_path, 50)

    def order(**keywords):
        return numbers_in(ld.Loader(data, 50, True, num_workers=0, **keywords))

    torch.manual_seed(3)
    first, second = order(), order()
    torch.manual_seed(3)
    assert order() == first != second
    assert order(generator=torch.Generator().manual_seed(9)) == order(generator=torch.Generator().manual_seed(9))


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(("framework", "kind"), [("torch", "torch.Tensor"), ("numpy", "numpy.ndarray")])
def test_output_arranges_fields(tmp_path, num_workers, framework, kind):
    kind = pkgutil.resolve_name(kind)
    output = ({"in": "x"}, ("y",))
    with ld.Loader(numbered(tmp_path, 4), 4, output=output, framework=framework, num_workers=num_workers) as loader:
        [(inputs, (y,))] = loader
    assert isinstance(y, kind) and isinstance(inputs["in"], kind)
    assert numbers_in([{"x": inputs["in"], "y": y}]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 2.5}, TypeError, "batch_size"),
        ({"batch_size": 2**30}, ValueError, "limit"),
        ({"shuffle": "block"}, ValueError, "'blocks'"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"output": "z"}, ValueError, r"'z'.*\['x', 'y'\]"),
        ({"output": 3}, TypeError, "output"),
        ({"framework": "jax"}, ValueError, "framework"),
        ({"framework": "numpy", "device": "cpu"}, ValueError, "device"),
        ({"pad": {"z": 0}}, ValueError, "pad"),
        ({"max_worker_growth": "lots"}, ValueError, "max_worker_growth.*2GB"),
        *(({"cache": bad}, ValueError, "cache.*False.*is no size") for bad in (None, "off", -1, float("inf"), [1])),
        *(({"cache": odd}, ValueError, "cache.*can hardly be meant") for odd in (0.5, 1, "8", 2**70)),
    ],
)
def test_wrong_arguments_are_refused_at_once(tmp_path, keywords, error, message):
    with pytest.raises(error, match=message):
        ld.Loader(numbered(tmp_path, 4), **keywords)


def test_a_closed_loader_says_so(tmp_path):
    loader = ld.Loader(numbered(tmp_path, 4), 2)
    batches = iter(loader)
    kept = next(batches)
    loader.close()
    loader.close()
    with pytest.raises(ValueError, match="closed"):
        next(batches)
    assert numbers_in([kept]) == [0, 1]


def test_a_pass_whose_loader_is_closed_still_ends(tmp_path):
    with ld.Loader(numbered(tmp_path, 6), 2, num_workers=0) as loader:
        next(batches := iter(loader))
    for _ in range(2):
        with pytest.raises(ValueError, match="closed"):
            next(batches)
    assert list(batches) == []
