"""A table selects and orders the samples, and its columns are fields."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import loaderd as ld
from every_route import check, refused, save

COLUMNS = {"id": ["b/007", "a", "b/007"], "label": ["dog", "Cat", "ant"], "weight": [0.5, 2.0, 1.0]}


@pytest.fixture
def root(tmp_path):
    save(tmp_path, {"mel/a.npy": 1, "mel/b/007.npy": 2})
    (tmp_path / "mel/unlisted.npy").touch()
    return tmp_path


@pytest.mark.parametrize("form", ["columns", "rows", "frame", "csv"])
def test_every_form_of_table(root, address, form):
    frame = pd.DataFrame(COLUMNS, index=[9, 4, 6])
    frame.to_csv(root / "table.csv")
    table = {"columns": COLUMNS, "rows": frame.to_dict("records"), "frame": frame, "csv": Path("table.csv")}[form]
    fields = {"name": ld.column("label"), "y": ld.column("label", encode=True), "w": ld.column("weight", dtype="f4")}
    dataset = ld.dataset(table, x=ld.npy("mel/{id}.npy"), root=root, **fields)
    check(dataset, address, x=[2, 1, 2], name=COLUMNS["label"], y=np.int64([2, 0, 1]), w=np.float32([0.5, 2, 1]))
    assert dataset.column("id").tolist() == COLUMNS["id"]
    refused(ld.dataset(table, x=ld.npy("mel/{id}.npy"), y=ld.column("lable"), root=root), None, "lable", "label")


def test_listed_files_must_exist(root, address):
    table = {"file": [str(root / "mel/a.npy"), "mel/gone.npy", None, Path("mel/b/007.npy")]}
    refused(ld.dataset(table, x=ld.npy("{file}"), root=root), address, "gone.npy", "2 file(s)", "missing=")
    check(ld.dataset(table, x=ld.npy("{file}", missing=0), root=root), address, x=np.int64([1, 0, 0, 2]))


def test_cells_fill_keys(tmp_path, address):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for key, value in {"g/a": 1, "b": 2, "*": 3}.items():
            file.create_dataset(key, data=value).attrs["n"] = -value
        file.attrs["n"] = 99
    fields = {"x": ld.h5("a.h5", "{key}"), "n": ld.h5("a.h5", "{key}@n")}
    check(ld.dataset({"key": ["*", "/g/a", "b"]}, root=tmp_path, **fields), address, x=[3, 1, 2], n=[-3, -1, -2])
    refused(ld.dataset({"key": ["b", "c"]}, root=tmp_path, **fields), address, "a.h5, key 'c'")
    refused(ld.dataset({"key": ["b", ""]}, n=fields["n"], root=tmp_path), None, "empty cell in row 2")
    check(ld.dataset({"key": ["", "c", "b"]}, n=ld.h5("a.h5", "{key}@n", missing=0), root=tmp_path), None, n=[0, 0, -2])


@pytest.mark.parametrize(
    "field",
    [
        ld.npy("{id}.npy"),
        ld.h5("a.h5", "g/{id}"),
        ld.h5("a.h5", "{group}/{id}"),
        ld.npz("a.npz", "{id}"),
        ld.npy("0.npy").rows(name="id"),
        ld.column("id", encode=True),
        ld.column("id", dtype="i4"),
    ],
)
def test_an_empty_cell_is_named_by_row_and_line(tmp_path, field):
    save(tmp_path, {"0.npy": [1]})
    np.savez(tmp_path / "a.npz", **{"0": 1})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/0"] = 1
    (tmp_path / "t.csv").write_text('Title\nid,note\n0,"two\nlines"\n\n,b\n')
    refused(ld.dataset("t.csv", x=field, root=tmp_path), None, "t.csv, key 'id'", "empty cell in row 2 (line 6)")


def test_spaces_are_an_empty_number_but_a_text_and_a_class():
    fields = {"n": ld.column("c", dtype="i2", missing=-1), "k": ld.column("c", encode=True), "t": ld.column("c")}
    check(ld.dataset({"c": ["1", " "]}, **fields), None, n=np.int16([1, -1]), k=[1, 0], t=["1", " "])


def test_errors_show_how_the_table_spells_names(root):
    refused(ld.dataset({"ID": ["a"]}, x=ld.npy("mel/{id}.npy"), root=root), None, "{id}", "columns are ID")
    refused(ld.dataset({"id": [1.0, np.nan]}, x=ld.npy("{id}.npy", missing=0), root=root), None, "1.0.npy")


@pytest.mark.parametrize("ids", [[7.0, None, 8], pd.Categorical([7, None, 8]), pd.array([7, None, 8], "Int64")])
def test_integer_ids_stay_integers_beside_a_blank(tmp_path, ids):
    save(tmp_path, {"7.npy": 7, "8.npy": 8})
    check(ld.dataset({"id": ids}, x=ld.npy("{id}.npy", missing=0), root=tmp_path), None, x=[7, 0, 8])


def test_a_row_may_stand_for_many_files(tmp_path):
    save(tmp_path, {"a/10.npy": 2, "a/9.npy": 1, "b/1.npy": 0, "c/1.npy": -1})
    table, fields = {"who": ["b", "a"], "age": [30, 40]}, {"age": ld.column("age")}
    check(ld.dataset(table, x=ld.npy("{who}/{n}.npy"), root=tmp_path, **fields), None, x=[0, 1, 2], age=[30, 40, 40])
    refused(ld.dataset(table, x=ld.npy("{who}/*.npy"), root=tmp_path), None, "a/10.npy", "a/9.npy", "table row 2")
    refused(ld.dataset({"who": ["b", "d"]}, x=ld.npy("{who}/{n}.npy"), root=tmp_path), None, "d/{n}.npy")


def test_a_table_beside_rows(tmp_path, address):
    save(tmp_path, {"x.npy": [5, 6, 7]})
    fields = {"x": ld.npy("x.npy").rows(), "y": ld.column("label")}
    refused(ld.dataset(COLUMNS, root=tmp_path, **fields), None, "position")
    check(ld.dataset(COLUMNS, root=tmp_path, pair="position", **fields), address, x=[5, 6, 7], y=COLUMNS["label"])
    refused(ld.dataset({"label": ["a", "b"]}, root=tmp_path, pair="position", **fields), None, "the table has 2")


def test_csv_cells_stay_text_unless_cast(tmp_path):
    (tmp_path / "t.csv").write_text("id,n\n007,1\n10,\n")
    fields = {"a": ld.column("id"), "b": ld.column("id", dtype="i2"), "c": ld.column("id", classes=[10, "007"])}
    fields["n"] = ld.column("n", dtype="f4", missing=np.nan)
    expected = {"a": ["007", "10"], "b": np.int16([7, 10]), "c": [1, 0], "n": np.float32([1, np.nan])}
    check(ld.dataset("t.csv", root=tmp_path, **fields), None, **expected)
    refused(ld.dataset("t.csv", n=ld.column("n", dtype="f4"), root=tmp_path), None, "t.csv", "empty cell in row 2")
    refused(ld.dataset({"c": ["cat", "cat "]}, c=ld.column("c", encode=True)), None, "'cat' and 'cat '")
    refused(ld.dataset("absent.csv", n=ld.column("n"), root=tmp_path), None, "absent.csv", "does not exist")


@pytest.mark.parametrize(
    ("cells", "keywords", "expected"),
    [
        (np.float32([[1, 2], [3, 4]]), {}, np.float32([[1, 2], [3, 4]])),
        (np.float32([[1, 2], [np.nan, 4]]), {"missing": 0}, np.float32([[1, 2], [0, 4]])),
        ([[1, 2], [3]], {"dtype": "i2"}, [np.int16([1, 2]), np.int16([3])]),
        ([[1, 2], []], {}, [np.int64([1, 2]), []]),
        ([["a"], ["b", "c"]], {}, [["a"], ["b", "c"]]),
        ([1, 2.5], {}, np.float64([1, 2.5])),
        ([2**63 + 1, 1], {}, np.uint64([2**63 + 1, 1])),
        ([2**63 + 1, None, 1], {"missing": 0}, np.uint64([2**63 + 1, 0, 1])),
        ([[2**63 + 1, 1], [1, 2**63]], {}, np.uint64([[2**63 + 1, 1], [1, 2**63]])),
        ([pd.Series([1, 2]), pd.Series([3])], {}, [np.int64([1, 2]), np.int64([3])]),
        ([("a", "b"), ("c",)], {}, [["a", "b"], ["c"]]),
        ([{"a": 1}, {"a": 2}], {}, [{"a": np.int64(1)}, {"a": np.int64(2)}]),
        ([1j, 2j], {}, np.array([1j, 2j])),
        ([np.datetime64(1, "ns")] * 2, {}, np.array([1, 1], "M8[ns]")),
        (np.ma.array([1, 2], mask=[False, True]), {"missing": -1}, np.int64([1, -1])),
        (pd.Series(["b", pd.NA], dtype=object), {"encode": True, "missing": -1}, np.int64([0, -1])),
        ([True, False], {}, np.array([True, False])),
        ([1.0, np.nan], {"missing": -1, "dtype": "i1"}, np.int8([1, -1])),
        ([2**60 + 1, None], {"missing": 0}, np.int64([2**60 + 1, 0])),
        (pd.array([2**60 + 1, None], "Int64"), {"missing": 0}, np.int64([2**60 + 1, 0])),
        (pd.Series(["b", None, "a"], dtype="category"), {"encode": True, "missing": -1}, np.int64([1, -1, 0])),
        ([10, 9, 10], {"encode": True, "dtype": "u1"}, np.uint8([1, 0, 1])),
        (["a", None], {"missing": "?"}, ["a", "?"]),
        (["a", pd.NA, pd.NaT], {"missing": "?"}, ["a", "?", "?"]),
        ([1, np.ma.masked], {"missing": -1}, np.int64([1, -1])),
        (pd.Series(pd.Categorical([2**60 + 1, None, 7])), {"missing": 0}, np.int64([2**60 + 1, 0, 7])),
        (["1", "NaN"], {"dtype": "f4", "missing": 0}, np.float32([1, 0])),
        (["a\0", ""], {"dtype": str, "missing": "?"}, ["a\0", "?"]),
        ([np.datetime64(1, "ns"), None], {"dtype": "M8[ns]", "missing": "1970"}, np.array([1, 0], "M8[ns]")),
        (np.ma.array(np.array([1, 2], "M8[ns]"), mask=[0, 1]), {"missing": "1970"}, np.array([1, 0], "M8[ns]")),
        ([1, 20], {"dtype": str}, ["1", "20"]),
        (np.array(["2024", "NaT"], "M8[D]"), {"missing": "1970"}, np.array(["2024", "1970"], "M8[D]")),
    ],
)
def test_kinds_of_column(address, cells, keywords, expected):
    check(ld.dataset({"c": cells}, c=ld.column("c", **keywords)), None, c=expected)


@pytest.mark.parametrize(
    ("cells", "keywords", "cause"),
    [
        ([2**63 + 1, -1], {}, "rounding"),
        ([2**60 + 1, 0.5], {}, "rounding"),
        ([1, 1, None], {}, "empty cell in row 3"),
        (["a", "a", "b", "", ""], {"encode": True}, "empty cell in row 4"),
        (["1", "1", "", "2", "NA", "3"], {"dtype": "f4", "missing": 0}, "in row 5, the text 'NA'"),
        (["\u00e9", "e\u0301"], {"encode": True}, "accents"),
        (["2024", "45293"], {"dtype": "M8[D]"}, "'45293' is not a date"),
        (["2024-01-02", "20240102"], {"dtype": "M8[D]"}, "in row 2"),
        (["today"], {"dtype": "M8[D]"}, "'today' is not a date"),
        ([1, 2, 300], {"dtype": "u1"}, "in row 3, the value 300"),
        ([1.0, np.nan, 0.5], {"dtype": "u1", "missing": 0}, "in row 3, the value 0.5"),
        ([1.0, np.nan], {"dtype": "u1", "missing": -1}, "key 'c': the value -1"),
    ],
)
def test_cells_that_no_array_holds(cells, keywords, cause):
    refused(ld.dataset({"c": cells}, c=ld.column("c", **keywords)), None, cause)


def test_codes_survive_selection_and_agree_across_addition(tmp_path, address):
    save(
        tmp_path, dict.fromkeys(["train/10/a.npy", "train/9/a.npy", "train/B/a.npy", "test/9/a.npy", "test/a/a.npy"], 0)
    )

    def declared(folder, **keywords):
        y = ld.column("label", **keywords or {"encode": True})
        return ld.dataset(x=ld.npy("{label}/{id}.npy"), y=y, root=tmp_path / folder)

    train = declared("train")
    assert train.column("y").tolist() == [1, 0, 2]  # as ImageFolder numbers them: "10" before "9"
    check(train.subset([2]), address, x=[0], y=[2])
    assert sorted(y for side in train.split(0.4) for y in side.column("y")) == [0, 1, 2]
    check(train + declared("test"), address, x=[0] * 5, y=[1, 0, 2, 1, 3])
    check(declared("test", classes=["a", "unused", 9]), None, x=[0, 0], y=[2, 0])
    refused(declared("train", classes=["B", "9"]), None, "'10'", "classes=")
    with pytest.raises(ValueError, match="different classes"):
        len(train + declared("test", classes=["9", "a"]))


@pytest.mark.parametrize(
    "table", [{"a": [1], "b": [1, 2]}, {"a": []}, {}, [], {"a": "text"}, [1, 2], {1: [1], "1": [2]}]
)
def test_malformed_tables_are_refused_at_once(table):
    with pytest.raises((TypeError, ValueError), match="table"):
        ld.dataset(table, a=ld.column("a"))


@pytest.mark.parametrize(
    ("cells", "keywords", "expected"),
    [
        (["a", ""], {}, "a"),
        (["1", " "], {"dtype": "f4"}, np.float32(1)),
        (["b", None], {"encode": True}, np.int64(0)),
        (np.float32([1, np.nan]), {}, np.float32(1)),
        (pd.array([2**60 + 1, None], "Int64"), {}, np.int64(2**60 + 1)),
    ],
)
def test_missing_none_gives_none(address, cells, keywords, expected):
    dataset = ld.dataset({"c": cells}, c=ld.column("c", missing=None, **keywords))
    with ld.Loader(dataset, 1, framework="numpy", address=address) as loader:
        [batched], [absent] = (batch["c"] for batch in loader)  # lists, whose numbers are arrays without axes
    unwrapped = batched[()] if isinstance(batched, np.ndarray) else batched
    for first, second in (unwrapped, absent), [sample["c"] for sample in dataset]:
        assert (type(first), first, second) == (type(expected), expected, None)


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [
        (["Cat", "cat"], "'Cat' and 'cat' differ only in case"),
        (["1", "1.0"], "'1' and '1.0'"),
        (["cat", "cat."], "'cat' and 'cat.'"),
        (["a b", "\uff41\xa0b"], "a detail of typing"),
        (["NA", "a"], "blank"),
    ],
)
def test_classes_that_may_be_mistakes_get_a_warning(caplog, cells, doubt):
    assert ld.dataset({"c": cells}, y=ld.column("c", classes=cells)).column("y").tolist() == [0, 1]
    assert not caplog.messages
    assert ld.dataset({"c": cells}, y=ld.column("c", encode=True)).column("y").tolist() == [0, 1]
    [said] = caplog.messages
    assert doubt in said and "classes=" in said


def test_a_declared_csv_file(root, address, caplog):
    (root / "metadata.csv").write_text('a|"It is late.\nb/007|Go home."\n')
    table = ld.csv(Path("metadata.csv"), columns=["id", "text"], quoted=False)
    dataset = ld.dataset(table, x=ld.npy("mel/{id}.npy"), text=ld.column("text"), root=root)
    check(dataset, address, x=[1, 2], text=['"It is late.', 'Go home."'])
    assert not caplog.messages
    refused(ld.dataset("metadata.csv", text=ld.column("text"), root=root), None, "ld.csv(path, columns=")


def test_a_doubt_about_quoting_is_logged(tmp_path, caplog):
    (tmp_path / "t.tsv").write_text('id\ttext\n1\t"Now."\n')
    assert ld.dataset("t.tsv", text=ld.column("text"), root=tmp_path)[0] == {"text": "Now."}
    [said] = caplog.messages
    assert "t.tsv" in said and "line 2" in said and "quoted=False" in said


@pytest.mark.parametrize("declare", [str, ld.csv])
def test_a_table_is_found_through_a_link(tmp_path, declare):
    (tmp_path / "far/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("far/inner")
    (tmp_path / "far/t.csv").write_text("c\nfar\n")
    (tmp_path / "t.csv").write_text("c\nnear\n")
    assert ld.dataset(declare("link/../t.csv"), c=ld.column("c"), root=tmp_path)[0] == {"c": "far"}


@pytest.mark.parametrize(
    "arguments",
    [
        *({"path": path} for path in (3, "")),
        *({"columns": columns} for columns in ("id", {"a", "b"}, [], ["a", "a"], ["a", ""], [0], 2)),
        *({"separator": separator} for separator in ("", "\\t", '"', "\n", b",")),
        {"quoted": 3},
    ],
)
def test_csv_checks_its_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        ld.csv(**{"path": "t.csv"} | arguments)
