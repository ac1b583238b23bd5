"""`transform={"x": function}` changes the fields that it names, and leaves the others as they are without it."""

import pickle
import re
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from PIL import Image

import loaderd as ld
from differential import Made, assert_same
from support import numbered

Pair = namedtuple("Pair", "x y")


def batches(data, batch_size=4, **keywords):
    with ld.Loader(data, batch_size, **{"num_workers": 0, "framework": "numpy", "seed": 1} | keywords) as loader:
        return list(loader)


def noisy(value):
    return value + np.random.random()


@pytest.mark.parametrize("workers", [0, 2])
def test_it_draws_and_resumes_as_a_function_of_the_sample_does(tmp_path, workers):
    data, by_field = numbered(tmp_path, 22), {"transform": {"y": noisy, "x": noisy}, "num_workers": workers}
    expected = batches(data, shuffle=True, transform=lambda sample: {"y": noisy(sample["y"]), "x": noisy(sample["x"])})
    expected = [{name: batch[name] for name in "xy"} for batch in expected]
    with ld.Loader(data, 4, True, seed=1, framework="numpy", **by_field) as loader:
        iterator = iter(loader)
        assert_same([next(iterator), next(iterator)], expected[:2])
        state = loader.state_dict()
    with ld.Loader(data, 4, True, framework="numpy", **by_field) as loader:
        loader.load_state_dict(state)
        assert_same(list(loader), expected[2:])


def test_other_fields_are_collated_as_stored(tmp_path):
    for n in range(4):
        content = {"x": np.full(n + 1, n), "items": [{"a": n}] * n, "maybe": np.full(2, n)}
        (tmp_path / f"{n}.pkl").write_bytes(pickle.dumps(content))
    fields = {name: ld.pickle("{n}.pkl", name) for name in ("x", "items")}
    data = ld.dataset(**fields, maybe=ld.pickle("{n}.pkl", "maybe", missing=None), root=tmp_path)
    (plain,) = batches(data, pad={"x": 0})
    assert_same(batches(data, pad={"x": 0}, transform={"x": np.negative}), [plain | {"x": -plain["x"]}])


def test_a_result_is_collated_as_by_dataloader(tmp_path):
    (batch,) = batches(numbered(tmp_path, 3), transform={"y": lambda y: (int(y), {"half": y / 2})}, output="y")
    assert_same(batch, [np.arange(3), {"half": np.arange(3) / 2}])


def test_a_function_gets_none_for_a_missing_value(tmp_path):
    for n in range(3):
        np.savez(tmp_path / f"{n}.npz", **{"a": [n]} | ({"b": [n]} if n else {}))
    data = ld.dataset(a=ld.npz("{n}.npz", "a"), b=ld.npz("{n}.npz", "b", missing=None), root=tmp_path)
    (batch,) = batches(data, transform={"b": lambda b: np.array([-1]) if b is None else b}, output="b")
    assert batch.tolist() == [[-1], [1], [2]]


def test_a_windows_mask_is_a_field(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1, 4))
    data = ld.dataset(x=ld.npy("a.npy").windows(2, stride=2, edge="zero"), root=tmp_path)
    (plain,) = batches(data)
    assert_same(batches(data, transform={"x": np.negative}), [plain | {"x": -plain["x"]}])
    assert_same(batches(data, transform={"x_mask": np.logical_not}, output="x_mask"), [~plain["x_mask"]])


def test_fields_that_output_leaves_out_are_not_read(tmp_path):
    for n in range(3):
        np.save(tmp_path / f"x_{n}.npy", [n])
        np.save(tmp_path / f"y_{n}.npy", [n])
    (tmp_path / "y_1.npy").write_text("no array")
    data = ld.dataset(x=ld.npy("x_{n}.npy"), y=ld.npy("y_{n}.npy"), root=tmp_path)
    assert_same(batches(data, transform={"x": np.negative}, output=("x",)), [(-np.arange(3)[:, None],)])


def test_single_samples_and_collate_fn_get_the_results(tmp_path):
    data, transform = numbered(tmp_path, 3), {"y": np.negative, "x": None}
    assert [sample["y"] for sample in batches(data, None, transform=transform)] == [0, -1, -2]
    assert batches(data, transform=transform, output="y", collate_fn=sum) == [-3]


@pytest.mark.parametrize("transform", [{}, {"x": None}])
def test_without_a_function_a_shared_daemon_serves(tmp_path, address, transform):
    data = numbered(tmp_path, 6)
    assert_same(batches(data, transform=transform, address=address, num_workers=1), batches(data))


def test_a_failing_function_names_its_field_and_can_be_skipped(tmp_path):
    data, transform = numbered(tmp_path, 4), {"y": lambda y: 6 // int(y)}
    with pytest.raises(ZeroDivisionError, match="(?s)the field 'y'.*sample 0"):
        batches(data, transform=transform)
    (batch,) = batches(data, transform=transform, on_error="skip")
    assert (batch["x"][:, 0].tolist(), batch["y"].tolist()) == ([1, 2, 3], [6, 3, 2])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"transform": {"image": abs}}, ValueError, r"transform names 'image', but .* \['x', 'y'\]"),
        ({"transform": {0: abs}}, ValueError, "transform names 0"),
        ({"transform": {"x": [abs]}}, TypeError, "the transform of 'x' must be callable, not a list"),
        ({"transform": [abs]}, TypeError, "transform must be callable, not a list"),
        ({"transform": {"x": abs}, "output": "z"}, ValueError, "output names 'z'"),
        ({"transform": {"x": abs}, "pad": {"z": 0}}, ValueError, r"pad names \['z'\]"),
    ],
)
def test_wrong_arguments_are_refused_at_once(tmp_path, keywords, error, message):
    with pytest.raises(error, match=message):
        ld.Loader(numbered(tmp_path, 4), 2, **keywords)


@pytest.mark.parametrize(
    ("make", "name"),
    [(Pair, 1), (lambda *pair: pair, 1), (lambda *pair: [*pair], 1), (lambda x, y: OrderedDict(x=x, y=y), "y")],
)
def test_a_dataset_of_your_own_keeps_its_samples_and_their_type(make, name):
    kept = [make(n, n) for n in range(3)]
    for source in (kept, lambda: (yield from kept)):
        found = batches(source, 3, transform={name: lambda y: -y}, collate_fn=list)
        assert_same(found, [[make(n, -n) for n in range(3)]])
    assert kept == [make(n, n) for n in range(3)]


@pytest.mark.parametrize(("sample", "message"), [({"a": 1}, r"names 'x', but .* \['a'\]"), (1, "a sample is a int")])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_field_that_samples_lack_is_not_skipped(sample, message, workers):
    with pytest.raises(TypeError, match=message):
        batches(Made(lambda _: sample), transform={"x": abs}, on_error="skip", equal_steps=False, num_workers=workers)


def test_a_stored_generator_draws_its_warning(tmp_path):
    generator = np.random.default_rng()
    with pytest.warns(UserWarning, match="generator is a random generator object"):
        ld.Loader(numbered(tmp_path, 4), transform={"x": lambda x: x + generator.random()}, num_workers=1).close()


def test_keras_takes_it(tmp_path):
    import keras  # noqa: F401  (the test is skipped without it)

    data = ld.keras(numbered(tmp_path, 3), 3, output=("x", "y"), transform={"y": np.negative}, num_workers=1)
    x, y = data[0]
    data.close()
    assert (x[:, 0].tolist(), y.tolist()) == ([0, 1, 2], [0, -1, -2])


@pytest.mark.parametrize("transform", [None, dict, {"x": np.negative}])
def test_pictures_of_unequal_sizes_are_told_of_crops(tmp_path, transform):
    for n in (1, 2):
        Image.new("RGB", (n, n)).save(tmp_path / f"{n}.png")
        np.save(tmp_path / f"{n}.npy", np.zeros(n))
    for field, end in [(ld.image("{n}.png"), r" To give pictures .*center_crop.* size=\."), (ld.npy("{n}.npy"), "")]:
        loader = ld.Loader(ld.dataset(x=field, root=tmp_path), 2, transform=transform, num_workers=0)
        with loader, pytest.raises(ld.DataError) as raised:
            list(loader)
        assert re.search(rf"pass pad= to pad each batch to its longest\.{end}$", str(raised.value))
