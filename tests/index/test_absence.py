"""What cannot be read, or is spelled otherwise, is never taken for absent. What is absent gets no invented shape."""

import pickle

import h5py
import numpy as np
import pytest

import loaderd as ld
from every_route import check, refused, save

HERE = {"framework": "numpy", "num_workers": 0}


@pytest.fixture
def cases(tmp_path):
    save(tmp_path, {"a/scan.npy": 1, "c/scan.npy": 3})
    return tmp_path


@pytest.mark.parametrize(("target", "words"), [("unmounted/b", "a link to unmounted/b"), ("b", "cycle of links")])
@pytest.mark.parametrize("pattern", ["{case}/scan.npy", "{case}/{name}.npy", "**/*.npy", "*/{name}.npy"])
def test_a_broken_link_in_a_folders_place_is_an_error(cases, address, pattern, target, words):
    (cases / "b").symlink_to(target)
    refused(ld.dataset(x=ld.npy(pattern), root=cases), address, f"{cases}/b", words)


@pytest.mark.parametrize("pattern", ["{case}/scan.npy", "{case}/*.npy"])
@pytest.mark.parametrize("name", ["b", "b.v2"])
def test_missing_does_not_cover_a_broken_link(cases, pattern, name):
    (cases / name).symlink_to("unmounted")
    refused(ld.dataset({"case": ["a", name]}, x=ld.npy(pattern, missing=0), root=cases), None, "a link to unmounted")


def test_a_broken_link_that_no_pattern_reaches_is_harmless(cases, caplog):
    (cases / "a/loop").symlink_to("loop")
    (cases / "a/latest").symlink_to("nowhere")
    (cases / "lost+found").symlink_to("unreadable")
    check(ld.dataset(x=ld.npy("{case}/{name}.npy"), root=cases), None, x=[1, 3])
    assert not caplog.text


@pytest.mark.parametrize("pattern", ["{case}/scan.npy", "**/*.npy"])
def test_a_broken_link_with_a_files_name_is_only_warned_of(cases, caplog, pattern):
    (cases / "README.pdf").symlink_to(".git/annex/objects/README.pdf")
    assert len(ld.dataset(x=ld.npy(pattern), root=cases)) == 2
    assert caplog.text.count("README.pdf: it is a link to") == 1


def test_a_name_that_cannot_exist_is_absent(cases):
    dataset = ld.dataset({"case": ["a", "n" * 300, "a/scan.npy"]}, x=ld.npy("{case}/scan.npy", missing=0), root=cases)
    check(dataset, None, x=[1, 0, 0])


@pytest.mark.parametrize(
    ("pattern", "table", "other"),
    [
        ("{case}/{name}.npy", None, "a/more.NPY"),
        ("**/*.npy", None, "b/deep/more.Npy"),
        ("{case}/scan.npy", None, "b/scan.NPY"),
        ("{case}/scan.npy", {"case": ["a", "b"]}, "b/scan.NPY"),
        ("{case}/*.npy", {"case": ["a", "b"]}, "b/scan.NPY"),
    ],
)
def test_another_spelling_of_the_extension_is_warned_of(cases, caplog, pattern, table, other):
    save(cases, {other: 2})
    assert len(ld.dataset(table, x=ld.npy(pattern, missing=0), root=cases)) == 2
    assert caplog.text.count("passes over 1 file(s)") == 1 and str(cases / other) in caplog.text


def test_a_synonym_is_warned_of_until_it_is_read_too(tmp_path, caplog):
    save(tmp_path, {"1.h5": 1, "2.hdf5": 2, "3.txt": 3})  # only their names matter here
    first, second = (ld.dataset(x=ld.npy(pattern), root=tmp_path) for pattern in ("*.h5", "*.hdf5"))
    check(first + second, None, x=[1, 2])
    check(ld.dataset({"n": [1]}, x=ld.npy("{n}.h5"), root=tmp_path), None, x=[1])
    assert not caplog.text
    assert len(first) == 1 and "2.hdf5" in caplog.text and "3.txt" not in caplog.text


def points(folder, labelled, missing, declare=ld.npy):
    lengths = 5, 9, 7
    save(folder, {f"xyz_{n}.npy": np.zeros((length, 3)) for n, length in enumerate(lengths)})
    for n in labelled:
        save(folder, {f"y_{n}.npy": np.ones(lengths[n], int)})
        np.savez(folder / f"y_{n}.npz", y=np.ones(lengths[n], int))
    y = ld.npy("y_{n}.npy", missing=missing) if declare is ld.npy else ld.npz("y_{n}.npz", "y", missing=missing)
    return ld.dataset(xyz=ld.npy("xyz_{n}.npy"), y=y, root=folder)


@pytest.mark.parametrize("declare", [ld.npy, ld.npz])
@pytest.mark.parametrize(("labelled", "words"), [([0, 2], "samples differ"), ([0], "to follow that of 'xyz'")])
def test_a_scalar_invents_no_length_for_a_ragged_field(tmp_path, address, caplog, declare, labelled, words):
    dataset = points(tmp_path, labelled, -1, declare)
    assert dataset[0]["y"].tolist() == [1] * 5 and words in caplog.text
    refused(dataset, address, "missing= has no shape", words, batch_size=1)


def test_a_length_that_many_samples_share_is_kept_with_a_warning(tmp_path, caplog):
    save(tmp_path, {f"x_{n}.npy": np.zeros((1 if n == 3 else 2, 50)) for n in range(4)})
    save(tmp_path, {f"y_{n}.npy": [n, n] for n in range(3)})
    assert ld.dataset(x=ld.npy("x_{n}.npy"), y=ld.npy("y_{n}.npy", missing=0), root=tmp_path)[3]["y"].tolist() == [0, 0]
    assert "may fill the wrong shape" in caplog.text


def test_a_ragged_field_takes_a_whole_array(tmp_path, caplog):
    assert [sample["y"].tolist() for sample in points(tmp_path, [0, 2], [])] == [[1] * 5, [], [1] * 7]
    assert not caplog.text


def test_a_scalar_fills_a_fixed_shape_beside_a_ragged_field(tmp_path):
    points(tmp_path, [], None)
    save(tmp_path, {"pose_0.npy": [1, 2, 3]})
    dataset = ld.dataset(xyz=ld.npy("xyz_{n}.npy"), pose=ld.npy("pose_{n}.npy", missing=0), root=tmp_path)
    assert [sample["pose"].tolist() for sample in dataset] == [[1, 2, 3], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("more", [{}, {"pad": 0}, {"transform": lambda sample: sample}], ids=["plain", "pad", "code"])
def test_missing_may_be_none(tmp_path, more):
    for n in range(3):
        with h5py.File(tmp_path / f"{n}.h5", "w") as file:
            file.update({"x": n} | ({"mask": [n, n]} if n != 1 else {}))
    dataset = ld.dataset(x=ld.h5("{n}.h5", "x"), mask=ld.h5("{n}.h5", "mask", missing=None), root=tmp_path)
    assert dataset[1]["mask"] is None
    [batch] = ld.Loader(dataset, 3, **HERE, **more)
    assert [None if mask is None else mask.tolist() for mask in batch["mask"]] == [[0, 0], None, [2, 2]]


def test_a_field_that_may_be_none_is_a_list_in_every_batch_or_in_none(tmp_path, address):
    save(tmp_path, {f"{kind}_{n}.npy": [n] for kind in "xy" for n in range(400) if (kind, n) != ("y", 300)})
    fields = {kind: ld.npy(kind + "_{n}.npy", missing=None) for kind in "xy"}
    for where in HERE, {"framework": "numpy", "address": address}:
        batches = list(ld.Loader(ld.dataset(root=tmp_path, **fields), 2, **where))
        assert {(type(batch["x"]), type(batch["y"])) for batch in batches} == {(np.ndarray, list)}
        assert [y if y is None else y.item() for batch in batches for y in batch["y"]] == [
            None if n == 300 else n for n in range(400)
        ]


@pytest.mark.parametrize("edge", ["zero", "drop"])
def test_a_broken_file_under_a_random_window_can_be_skipped(tmp_path, address, edge):
    save(tmp_path, {f"{n}.npy": np.full(50, n) for n in (1, 2, 3)})
    (tmp_path / "0.npy").touch()
    dataset = ld.dataset(x=ld.npy("{n}.npy").random_window(20, edge=edge), root=tmp_path)
    refused(dataset, address, "0.npy", "empty")
    for where in HERE, {"framework": "numpy", "address": address}:
        with ld.Loader(dataset, 4, True, on_error="skip", **where) as loader:
            assert sorted(next(iter(loader))["x"].tolist()) == [[n] * 20 for n in (1, 2, 3)]


def test_a_file_that_is_mended_after_indexing_is_not_cut_unchecked(tmp_path):
    save(tmp_path, {"1.npy": np.ones(50)})
    (tmp_path / "0.npy").touch()
    dataset = ld.dataset(x=ld.npy("{n}.npy").random_window(20, edge="drop"), root=tmp_path)
    assert len(dataset) == 2
    save(tmp_path, {"0.npy": np.ones(5)})
    with pytest.raises(ld.DataError, match="could not be read when the dataset was indexed"):
        dataset[0]


@pytest.mark.parametrize("pattern", ["y/{n}.npy", "*/{n}.npy"])
def test_a_folder_in_a_files_place_is_not_absent(tmp_path, pattern):
    save(tmp_path, {"x1.npy": 1, "x2.npy": 2, "y/1.npy": 1, "y/2.npy/2.npy": 2, "y/old/3.txt": 3})
    x = ld.npy("x{n}.npy")
    refused(ld.dataset(x=x, y=ld.npy(pattern, missing=0), root=tmp_path), None, "2.npy", "not a regular file")
    check(ld.dataset(x=x, y=ld.npy("y/**/{n}.npy", missing=0), root=tmp_path), None, x=[1, 2], y=[1, 2])
    check(ld.dataset(y=ld.npy(pattern), root=tmp_path), None, y=[1])


def pickled(folder, *values):
    for n, value in enumerate(values):
        (folder / f"{n}.pkl").write_bytes(pickle.dumps(value))


@pytest.mark.parametrize("other", [[{"x": 2}], np.ones(3), 2, {"a": [{"x": 2}]}, {"a": np.ones(3)}])
def test_a_pickle_of_another_structure_is_not_absent(tmp_path, other):
    pickled(tmp_path, {"a": {"x": 1}}, other)
    for field in ld.pickle("{n}.pkl", ("a", "x"), missing=0), ld.pickle("{n}.pkl", missing=0)["a"]["x"]:
        refused(ld.dataset(x=field, root=tmp_path), None, "1.pkl", "where a dict with the key")


def test_a_row_of_another_structure_is_not_absent(tmp_path):
    pickled(tmp_path, [{"x": 1}, None, {}], [{"x": 1}, [{"x": 2}]])
    check(ld.dataset(x=ld.pickle("0.pkl", missing=0).rows()["x"], root=tmp_path), None, x=[1, 0, 0])
    refused(ld.dataset(x=ld.pickle("1.pkl", missing=0).rows()["x"], root=tmp_path), None, "where a dict with the key")


def test_a_blank_on_the_way_to_a_key_is_absent(tmp_path):
    pickled(tmp_path, {"a": [{"x": 1}]}, None, *({"a": blank} for blank in (None, [], [None], np.nan, np.empty(0))))
    check(ld.dataset(x=ld.pickle("{n}.pkl", ("a", 0, "x"), missing=0), root=tmp_path), None, x=[1] + [0] * 6)


def test_a_wildcard_passes_over_other_structures(tmp_path, caplog):
    pickled(tmp_path, {"a": {"x": 1}, "b": [2], "c": np.ones(3)})
    with h5py.File(tmp_path / "0.h5", "w") as file:
        file.update({"a/x": 1, "b/c/d": [2], "c": np.ones(3)})
    fields = [ld.pickle("0.pkl", ("*", "x")), ld.h5("0.h5", "/*/x"), ld.h5("0.h5", "**/x")]
    for field in fields:
        check(ld.dataset(x=field, root=tmp_path), None, x=[1])
    assert not caplog.text


def test_an_hdf5_object_of_another_kind_is_not_absent(tmp_path, caplog):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"sound/x": 1, "deeper/x/data": 2, "flat": [3], "null": h5py.Empty("f4"), "empty": np.empty(0)})

    def named(*groups):
        return ld.dataset({"group": ["sound", *groups]}, x=ld.h5("a.h5", "{group}/x", missing=0), root=tmp_path)

    check(named("null", "empty", "absent"), None, x=[1, 0, 0, 0])
    check(ld.dataset(x=ld.h5("a.h5", "{group}/x"), root=tmp_path), None, x=[1])
    assert "left out, since it is no array" in caplog.text
    refused(named("deeper"), None, "a group that holds", "data")
    refused(named("flat"), None, "'flat' is an array, not a group")
