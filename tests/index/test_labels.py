"""Labels that lie in files, for `stratify`, `by` and `column`; and `classes`."""

import io
import json
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import loaderd as ld
from every_route import check, save
from loaderd.read import whole_field

LABELS = [0, 0, 1, 0, 2] * 4
THREE = [0.5, 0.25, 0.25]


def rows(root):
    save(root, {"y.npy": np.array(LABELS, ">i2")})
    return ld.npy("y.npy").rows()


def files(root):
    save(root, {f"y/{n:02}.npy": label for n, label in enumerate(LABELS)})
    return ld.npy("y/{n}.npy")


def hdf5(root):
    with h5py.File(root / "y.h5", "w") as file:
        file.create_dataset("y", data=np.array(LABELS, "f4"), compression="gzip")
    return ld.h5("y.h5", "y").rows()


def parquet(root, labels=LABELS, **options):
    for shard in range(2):
        pq.write_table(pa.table({"y": labels[10 * shard :][:10]}), root / f"{shard}.parquet", row_group_size=4)
    return ld.parquet("{shard}.parquet", "y", **options).rows()


def parquet_text(root):
    return parquet(root, list(map(str, LABELS)))


def lines(root):
    (root / "y.jsonl").write_text("".join(json.dumps({"y": label}) + "\n" for label in LABELS))
    return ld.jsonl("y.jsonl", "y").rows()


def members_of_a_tar(root):
    with tarfile.open(root / "y.tar", "w") as archive:
        for n, label in enumerate(LABELS):
            (member := tarfile.TarInfo(f"{n:02}.cls")).size = 2
            archive.addfile(member, io.BytesIO(b"%d\n" % label))
    return ld.text("y.tar/{n}.cls", dtype="int64")


def numbered(root, y):
    save(root, {"n.npy": np.arange(len(LABELS))})
    return ld.dataset(n=ld.npy("n.npy").rows(), y=y, root=root, pair="position")


def numbers(dataset, **where):
    with ld.Loader(dataset, len(LABELS), framework="numpy", output="n", **where or {"num_workers": 0}) as loader:
        return next(iter(loader)).tolist()


@pytest.mark.parametrize("write", [rows, files, hdf5, parquet, parquet_text, lines, members_of_a_tar])
def test_a_field_stratifies_as_the_same_labels_in_a_table_do(tmp_path, address, write):
    in_table = ld.dataset({"n": range(len(LABELS)), "y": LABELS}, n=ld.column("n"))
    expected = in_table.split(THREE, 1, stratify="y")[1].column("n").tolist()
    assert sorted(LABELS[n] for n in expected) == [0, 0, 0, 1, 2]
    dataset = numbered(tmp_path, write(tmp_path))
    assert len(dataset) == len(LABELS)
    part = dataset.split(THREE, 1, stratify="y")[1]
    assert numbers(part) == numbers(part, address=address) == expected


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (LABELS, {"dtype": "float32"}),
        ([None, *LABELS[1:]], {"missing": -1}),
        ([None, *LABELS[1:]], {"missing": None}),
        ([None, "a", "bc", "a"] * 5, {"missing": None}),
        ([[1], [2, 3]] * 10, {}),
    ],
)
def test_a_column_has_the_values_that_are_delivered(tmp_path, monkeypatch, labels, options):
    monkeypatch.setattr(whole_field, "SAMPLES_AT_ONCE", 7)
    dataset = numbered(tmp_path, parquet(tmp_path, labels, **options))
    chosen = (dataset + dataset).subset([39, 0, 2, 2, 21])
    check(chosen, None, n=np.array([19, 0, 2, 2, 1]), y=list(chosen.column("y")))
    assert sum(map(len, dataset.split(THREE, stratify="y"))) == len(LABELS)


def test_one_hot_labels_and_absent_files(tmp_path):
    save(tmp_path, {f"x{n}.npy": n for n in range(12)} | {f"y{n}.npy": np.eye(3)[n % 2] for n in range(8)})
    dataset = ld.dataset(x=ld.npy("x{n}.npy"), y=ld.npy("y{n}.npy", missing=0), root=tmp_path)
    assert sum(sample["y"] for sample in dataset.split(0.25, stratify="y")[0]).tolist() == [1, 1, 0]
    assert dataset.column("y")[[0, -1]].tolist() == [str(tmp_path / "y0.npy"), None]


def test_a_field_that_holds_no_labels_is_refused(tmp_path):
    for n in range(2):
        save(tmp_path, {f"{n}.npy": np.zeros(1000)})
        Image.new("L", (2, 2)).save(tmp_path / f"{n}.png")
    for field, words in [
        (ld.npy("{n}.npy"), "over 1,024 bytes"),
        (ld.binary("{n}.npy"), "over 1,024 bytes"),
        (ld.npy("{n}.npy").random_window(1), "random windows"),
        (ld.image("{n}.png"), "pictures"),
    ]:
        with pytest.raises(ValueError, match=f"'x' cannot serve as a column, .*{words}.* Name a placeholder"):
            len(ld.dataset(x=field, root=tmp_path).split(0.5, stratify="x")[0])


def test_an_unreadable_label_is_named(tmp_path):
    dataset = numbered(tmp_path, files(tmp_path))
    (tmp_path / "y/19.npy").write_bytes(b"")
    with pytest.raises(ld.DataError, match="19.npy"):
        len(dataset.split(0.5, stratify="y")[0])


@pytest.mark.parametrize("in_table", [False, True])
def test_a_split_does_not_follow_a_changed_label(tmp_path, address, in_table):
    def write(labels):
        (tmp_path / "table.csv").write_text("label\n" + "\n".join(labels))
        for n, label in enumerate(labels):
            (tmp_path / f"{n}.cls").write_text(label)

    write("aabb")
    source = ld.dataset(
        "table.csv", y=ld.column("label", encode=True), x=ld.text("*.cls"), root=tmp_path, pair="position"
    )
    train, test = source.split(0.5, stratify="y" if in_table else "x")
    assert len(train) == 2
    write("abab")
    for where in {"num_workers": 0}, {"address": address}:
        with pytest.raises(ld.DataError, match="has changed .* shifted"), ld.Loader(test, **where) as loader:
            list(loader)


@pytest.fixture
def animals(tmp_path):
    def declare(names, **options):
        fields = {"y": ld.column("animal", **options or {"encode": True}), "name": ld.column("animal")}
        cells = {"animal": names, "row": range(len(names))}
        return ld.dataset(cells, x=ld.npy("x.npy").rows(name="row"), **fields, root=tmp_path)

    save(tmp_path, {"x.npy": np.arange(3)})
    return declare


def test_classes_name_the_codes(animals):
    first = animals(["dog", "cat", "dog"])
    both = first + animals(["ant", "dog"])
    assert first.classes("y") == first.classes("animal") == ["cat", "dog"]
    for dataset in both, both.subset([0]), *both.split([0.4, 0.4, 0.2]):
        assert (classes := dataset.classes("y")) == ["ant", "cat", "dog"]
        assert all(classes[sample["y"]] == sample["name"] for sample in dataset)
    assert animals(["7", "10"], classes=[10, 9, 7]).classes("y") == [10, 9, 7]
    assert animals([10, 9]).classes("y") == [9, 10]
    assert animals(["10", "", "9"], encode=True, missing=-1).classes("y") == ["10", "9"]


def test_classes_of_what_is_not_encoded(animals):
    twice = ld.dataset({"c": ["a"]}, p=ld.column("c", encode=True), q=ld.column("c", classes=["b", "a"]))
    assert twice.classes("q") == ["b", "a"]
    for dataset, name, words in [
        (animals(["cat"]), "name", "no encoded field.* These are: y"),
        (animals(["cat"], encode=False), "y", "encode=True"),
        (animals(["cat"]) + animals([1], encode=False), "y", "only some"),
        (twice, "c", "p and q"),
    ]:
        with pytest.raises(ValueError, match=words):
            dataset.classes(name)
