import datetime

import numpy as np
import pytest
from pickled import Trap, assert_mutations_are_survived, assert_same, load, locate, objects, value_of, written

from loaderd.arrays.layout import Layout
from loaderd.errors import DataError
from loaderd.formats.opening import opened
from loaderd.formats.source import Stored

RAGGED = objects(np.arange(3), np.ones((2, 2), "f4"), "text")


def saved(folder, value):
    np.save(folder / "data.npy", value, allow_pickle=True)
    return folder / "data.npy"


def test_a_ragged_array_is_a_list_of_plain_ranges(tmp_path):
    with opened("npy", str(saved(tmp_path, RAGGED)), {}) as source:
        assert source.locate(()) == Stored(Layout(None, (3,)))
        assert list(source.children(())) == ["0", "1", "2"]
        assert source.locate(("1",)).offset is not None
        assert_same(value_of(source, ("1",)), RAGGED[1])
        assert_same(value_of(source, ()), list(RAGGED))


def test_a_saved_dict_is_that_dict(tmp_path):
    path = saved(tmp_path, {"x": np.arange(3), "y": None})
    assert_same(load("npy", path), np.load(path, allow_pickle=True).item())
    assert_same(load("npy", path, "x"), np.arange(3))


@pytest.mark.parametrize("order", "CF")
def test_more_axes_are_nested_lists(tmp_path, order):
    array = np.array([[1, "a", None], [2, "b", 0.5]], object, order=order)
    assert_same(load("npy", saved(tmp_path, array)), array.tolist())


def test_strings_are_held(tmp_path):
    assert_same(locate("npy", saved(tmp_path, objects("a", "bc"))).inlined, np.array(["a", "bc"]))


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="needs NumPy 2")
@pytest.mark.filterwarnings("ignore:Custom dtypes are saved")
def test_variable_width_strings(tmp_path):
    assert_same(load("npy", saved(tmp_path, np.array(["a", "bc"], "T"))), np.array(["a", "bc"]))


def test_records_with_objects_are_dicts(tmp_path):
    path = saved(tmp_path, np.array([(1, "a"), (2, None)], [("n", "i4"), ("name", "O")]))
    assert_same(load("npy", path), [{"n": 1, "name": "a"}, {"n": 2, "name": None}])


def test_a_plain_array_has_no_keys(tmp_path):
    with opened("npy", str(saved(tmp_path, np.arange(3))), {}) as source:
        with pytest.raises(DataError, match="it holds an array where a dict"):
            source.locate(("0",))
        assert list(source.children(())) == []
        assert_same(source.read((), (slice(1, 3, 1),)), np.array([1, 2]))


def test_code_runs_only_with_trust(tmp_path):
    path = saved(tmp_path, objects(datetime.date(2020, 1, 1), Trap(tmp_path / "ran")))
    with pytest.raises(DataError, match=r"datetime\.date.*trust=True"):
        load("npy", path)
    assert not (tmp_path / "ran").exists()
    assert load("npy", path, trust=True) == [datetime.date(2020, 1, 1), None]


def test_a_cut_file_is_an_error(tmp_path):
    with pytest.raises(DataError, match="truncated"):
        load("npy", written(tmp_path, saved(tmp_path, RAGGED).read_bytes()[:-20]))


def test_mutated_files(tmp_path):
    assert_mutations_are_survived("npy", tmp_path, saved(tmp_path, RAGGED).read_bytes(), 250)
