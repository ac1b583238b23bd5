"""Which files a pattern matches, which of them make a sample together, and in which order."""

import os
import pickle

import h5py
import numpy as np
import pytest

import loaderd as ld
from every_route import check, refused, save


def numbers(*values):
    return np.array(values)


def test_natural_order_and_hidden_files(tmp_path, address):
    names = ["1", "02", "2", "10", "a2b", "a10", "b"]
    save(tmp_path, {f"d/{name}.npy": at for at, name in enumerate(names)})
    save(tmp_path, dict.fromkeys(["d/._1.npy", "d/.npy", ".git/3.npy", "__MACOSX/3.npy", "d/4.npy/5.npy"], -1))
    dataset = ld.dataset(x=ld.npy("{folder}/{id}.npy"), id=ld.column("id"), root=tmp_path)
    check(dataset, address, x=np.arange(7), id=names)
    check(ld.dataset(x=ld.npy("*/*.npy"), root=tmp_path), None, x=np.arange(7))
    check(ld.dataset(x=ld.npy(".git/*.npy"), root=tmp_path), None, x=numbers(-1))


def test_natural_order_of_plain_numbers(tmp_path):
    for at, names in enumerate([["9", "10", "0100"], ["007", "7", "10"], ["9", "9" * 18, "1" + "0" * 30]]):
        save(tmp_path, {f"{at}/{name}.npy": 0 for name in names})
        assert ld.dataset(x=ld.npy("{id}.npy"), root=tmp_path / str(at)).column("id").tolist() == names


def test_odd_file_names(tmp_path, address):
    names = ["1" + os.fsdecode(b"\xff\xfe"), "2{id}", "3\n\x1b[2J", "4 *?[a]", "5日本", "6%s\\"]
    root = tmp_path / "{root}*"
    save(root, {f"{name}.npy": [at] for at, name in enumerate(names)})
    fields = {"x": ld.npy("{id}.npy").rows(), "y": ld.npy("{id}.npy")[0], "id": ld.column("id"), "path": ld.path("x")}
    paths = [f"{root}/{name}.npy" for name in names]
    for table in None, {"id": names}:
        dataset = ld.dataset(table, root=root, **fields)
        check(dataset, address, x=np.arange(6), y=np.arange(6), id=names, path=paths)
    assert repr(dataset).replace("\n", "").isprintable()
    check(ld.dataset(x=ld.npy("2{{id}}.npy"), root=root), None, x=[numbers(1)])
    for at in 2, 0:
        os.truncate(paths[at], 0)
        error = refused(ld.dataset(root=root, **fields), address, "empty")
        assert error.path == paths[at] and str(error).isprintable()


def test_relative_paths_are_resolved_at_the_call(tmp_path, monkeypatch):
    save(tmp_path, {"a/1.npy": 1, "b/1.npy": 2})
    monkeypatch.chdir(tmp_path / "a")
    dataset = ld.dataset(x=ld.npy("{id}.npy"), y=ld.npy(tmp_path / "b/{id}.npy"), z=ld.npy("../b/{id}.npy"))
    monkeypatch.chdir(tmp_path / "b")
    check(dataset, None, x=numbers(1), y=numbers(2), z=numbers(2))


def test_stars(tmp_path):
    save(
        tmp_path,
        {"x/3.npy": 3, "x/deep/er/1.npy": 1, "x/deep/2.npy": 2} | {f"y/{n}_v{9 - n}.npy": -n for n in (1, 2, 3)},
    )
    x = ld.npy("x/**/{id}.npy")
    check(ld.dataset(x=x, y=ld.npy("y/{id}_*.npy"), root=tmp_path), None, x=numbers(1, 2, 3), y=numbers(-1, -2, -3))
    check(ld.dataset(x=ld.npy("x/**"), y=ld.npy("x/**"), root=tmp_path), None, x=numbers(3, 2, 1), y=numbers(3, 2, 1))
    refused(ld.dataset(x=ld.npy("x/**"), y=ld.npy("y/*"), root=tmp_path), None, "cannot be told apart", "position")

    save(tmp_path, {"x/deep/3.npy": 4})
    check(ld.dataset(x=x, id=ld.column("id"), root=tmp_path), None, x=numbers(1, 2, 3, 4), id=list("1233"))
    refused(ld.dataset(x=x, y=ld.npy("y/{id}_*.npy"), root=tmp_path), None, "x/3.npy", "x/deep/3.npy", "id=3")
    (tmp_path / "x/loop").symlink_to(".")
    refused(ld.dataset(x=x, root=tmp_path), None, "cycle")


def test_stars_in_both_path_and_key(tmp_path):
    for n in range(2):
        with h5py.File(tmp_path / f"{n}", "w") as file:
            file.update(a=2 * n, b=2 * n + 1)
    check(ld.dataset(x=ld.h5("*", "*"), y=ld.h5("*", "*"), root=tmp_path), None, x=np.arange(4), y=np.arange(4))


def test_patterns_that_say_too_little(tmp_path, address):
    save(tmp_path, {"a_b.npy": 1, "a_b_c.npy": 2, "b/b.npy": 3, "b/c.npy": 4})
    refused(ld.dataset(x=ld.npy("{p}_{q}.npy"), root=tmp_path), address, "a_b_c.npy", "two ways")
    refused(ld.dataset(x=ld.npy("train/{p}.npy"), root=tmp_path), address, "no file matches", "a_b.npy")
    check(ld.dataset(x=ld.npy("{p}/{p}.npy"), root=tmp_path), None, x=numbers(3))
    for pattern in "{}.npy", "{id:03d}.npy", "{id.npy":
        with pytest.raises(ValueError, match="placeholder"):
            len(ld.dataset(x=ld.npy(pattern), root=tmp_path))


def test_fewer_placeholders_are_repeated(tmp_path, address):
    files = {"b/1.npy": [3], "a/2.npy": [2], "a/1.npy": [0, 1], "mean_a.npy": 10, "mean_b.npy": 20, "scale.npy": 7}
    save(tmp_path, files)
    fields = {"mean": ld.npy("mean_{who}.npy"), "x": ld.npy("{who}/{n}.npy").rows(), "scale": ld.npy("scale.npy")}
    check(ld.dataset(root=tmp_path, **fields), address, x=np.arange(4), mean=numbers(10, 10, 10, 20), scale=[7] * 4)
    save(tmp_path, {"mean_c.npy": 30})
    refused(ld.dataset(root=tmp_path, **fields), None, "mean_c.npy", "no partner", "who=c")


def test_missing_partners(tmp_path, address):
    save(tmp_path, {f"x{n}.npy": [n, n] for n in range(6)} | {"y1.npy": [1, 1], "y02.npy": [2, 2]})
    refused(ld.dataset(x=ld.npy("x{id}.npy"), y=ld.npy("y{id}.npy"), root=tmp_path), address, "y02.npy", "id=02")
    (tmp_path / "y02.npy").unlink()
    refused(ld.dataset(x=ld.npy("x{id}.npy"), y=ld.npy("y{id}.npy"), root=tmp_path), None, "x0.npy", "id=2", "2 more")
    refused(ld.dataset(x=ld.npy("x{id}.npy"), y=ld.npy("y{n}.npy"), root=tmp_path), None, "{id}", "{n}")

    x, y = np.repeat(np.arange(6), 2), numbers(-1, -1, 1, 1, *[-1] * 8)
    source, optional = ld.npy("x{id}.npy"), ld.npy("y{id}.npy", missing=-1)
    paths = [None, str(tmp_path / "y1.npy"), *[None] * 4]
    dataset = ld.dataset(x=source, y=optional, path=ld.path("y"), root=tmp_path)
    check(dataset, address, x=x.reshape(6, 2), y=y.reshape(6, 2), path=paths)
    check(ld.dataset(x=source.rows(), y=optional.rows(), root=tmp_path), address, x=x, y=y)
    padded = ld.dataset(x=source, y=optional.random_window(2), root=tmp_path)
    check(padded, address, x=x.reshape(6, 2), y=y.reshape(6, 2), y_mask=y.reshape(6, 2) > 0)
    refused(ld.dataset(x=source, y=ld.npy("y{id}.npy", missing=0.5), root=tmp_path), None, "missing=")


def test_keys_pair_across_files(tmp_path, address):
    for name, keys in {"noisy_0": [10, 2], "noisy_1": [2], "clean_0": [2, 10], "clean_1": [2, 3]}.items():
        with h5py.File(tmp_path / f"{name}.h5", "w", track_order=True) as file:
            file.update({str(key): np.full(40, key + 100 * int(name[-1])) for key in keys})
    clean = ld.h5("clean_{n}.h5", "{key}")
    refused(ld.dataset(x=ld.h5("noisy_{n}.h5", "{key}"), y=clean, root=tmp_path), address, "clean_1.h5", "key=3")
    dataset = ld.dataset(x=ld.h5("noisy_{n}.h5", "{key}", missing=0)[0], y=clean[0], root=tmp_path)
    check(dataset, address, x=numbers(2, 10, 102, 0), y=numbers(2, 10, 102, 103))


def test_rows_must_agree_file_by_file(tmp_path, address):
    save(tmp_path, {"x0.npy": [0, 1, 2], "x1.npy": [3], "y0.npy": [0], "y1.npy": [1, 2, 3], "z.npy": [0, 1, 2]})
    fields = {"x": ld.npy("x{n}.npy").rows(), "y": ld.npy("y{n}.npy").rows()}
    refused(ld.dataset(root=tmp_path, **fields), address, "x1.npy", "has 1 rows", "y1.npy has 3")
    check(ld.dataset(root=tmp_path, pair="position", **fields), address, x=np.arange(4), y=np.arange(4))
    refused(ld.dataset(root=tmp_path, pair="position", z=ld.npy("z.npy").rows(), **fields), None, "'z' has 3")


def test_files_pair_with_rows_by_position_or_by_their_number(tmp_path, address):
    save(tmp_path, {f"f{n}.npy": n for n in range(11)} | {"y.npy": -np.arange(11), "z.npy": np.arange(11) * 2})
    x, y, z = ld.npy("f{i}.npy"), ld.npy("y.npy"), ld.npy("z.npy").rows()
    expected = {"x": np.arange(11), "y": -np.arange(11), "z": np.arange(11) * 2}
    refused(ld.dataset(x=x, y=y.rows(), root=tmp_path), None, "nothing says how", ".rows(name=")
    check(ld.dataset(x=x, y=y.rows(), z=z, root=tmp_path, pair="position"), address, **expected)
    named = {"x": x, "y": y.rows(name="i"), "z": z}
    check(ld.dataset(root=tmp_path, **named), address, **expected)
    check(
        ld.dataset({"i": [7, 0, 7]}, root=tmp_path, **named), address, **{k: v[[7, 0, 7]] for k, v in expected.items()}
    )
    refused(ld.dataset({"i": [0, 11]}, y=named["y"], root=tmp_path), None, "y.npy", "table row 2", "11 rows")
    (tmp_path / "f4.npy").unlink()
    refused(ld.dataset(root=tmp_path, **named), None, "i=4")


def test_pickled_lists_have_rows(tmp_path, address):
    clips = [np.arange(n, dtype="f4") for n in (30, 1, 0, 2, 40)]
    records = [{"clip": clip, "label": n, "tags": ["a"] * n} for n, clip in enumerate(clips)]
    for n, part in enumerate([np.s_[:3], np.s_[3:3], np.s_[3:]]):
        content = {"clips": clips[part], b"labels": list(range(5))[part], "names": list("abcde")[part]}
        (tmp_path / f"{n}.pkl").write_bytes(pickle.dumps(content | {"records": records[part]}))
        save(tmp_path, {f"{n}.npy": np.arange(5)[part]})

    def rows(key, **keywords):
        return ld.pickle("{n}.pkl", key).rows(**keywords)

    fields = {"x": rows("clips"), "y": rows("labels"), "name": rows("names"), "z": ld.npy("{n}.npy").rows()}
    check(ld.dataset(root=tmp_path, **fields), address, x=clips, y=np.arange(5), name=list("abcde"), z=np.arange(5))
    check(ld.dataset(x=rows("records"), y=rows("records")["clip"], root=tmp_path), address, x=records, y=clips)
    check(
        ld.dataset(x=rows("clips").windows(20, stride=20), root=tmp_path),
        address,
        x=[clips[0][:20], *clips[4].reshape(2, 20)],
    )
    table = {"n": [2, 0], "i": [1, 0]}
    check(ld.dataset(table, x=rows("clips"), y=rows("labels", name="i"), root=tmp_path), None, x=clips[::-4], y=[4, 0])
    windows = ld.pickle("{n}.pkl", "clips").windows(3, stride=1)
    check(ld.dataset(x=windows, root=tmp_path), address, x=[clips[:3]])

    (tmp_path / "1.pkl").write_bytes(pickle.dumps({"clips": np.ones((2, 3))}))
    refused(ld.dataset(x=rows("clips"), root=tmp_path), None, "1.pkl", "are lists")


def test_no_item_of_a_container_is_silently_lost(tmp_path, address):
    def write(name, value):
        (tmp_path / name).write_bytes(pickle.dumps(value))
        return ld.pickle(name)

    records = write("records", [{"a": 1}, {"b": 2}, {"a": 3}])
    refused(ld.dataset(x=records.rows()["a"], root=tmp_path), None, "key '1'", "no item 'a'")
    check(ld.dataset(x=ld.pickle("records", missing=0).rows()["a"], root=tmp_path), address, x=[1, 0, 3])
    nested = write("nested", [[np.ones(2)], np.ones((2, 2))])
    refused(ld.dataset(x=nested.rows().rows(), root=tmp_path), None, "key '1'", "are lists")

    for n in range(2):
        write(f"{n}.pkl", {key: [(n, key), (n + 5, key)] for key in "qp"})
    pairs = ld.pickle("*.pkl", "*").rows()
    check(ld.dataset(x=pairs[0], y=pairs[-1], root=tmp_path), address, x=[0, 5, 0, 5, 1, 6, 1, 6], y=list("ppqqppqq"))

    ragged = [np.arange(2), np.arange(3)]
    save(tmp_path, {"objects.npy": np.array(ragged, object)})
    check(ld.dataset(x=ld.npy("objects.npy").rows(), root=tmp_path), address, x=ragged)


@pytest.mark.parametrize("suffix", [".seg", "_mask"])
def test_a_placeholder_that_takes_in_a_suffix_is_named_as_the_cause(tmp_path, caplog, suffix):
    save(tmp_path, {"17.npy": 1, f"17{suffix}.npy": 2})

    def declare(**options):
        return ld.dataset(x=ld.npy("{key}.npy"), mask=ld.npy(f"{{key}}{suffix}.npy", **options), root=tmp_path)

    error = refused(declare(), None, f"17{suffix}.npy: ", "no partner", f"the suffix '{suffix}'", "key=17", "table")
    assert "missing=" not in str(error)
    assert len(declare(missing=0)) == 2
    assert f"the suffix '{suffix}'" in caplog.text
