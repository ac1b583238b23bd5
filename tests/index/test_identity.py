"""A state or an export tells its own data from other data with the same file names, wherever that has moved."""

import dataclasses
import json
import shutil

import h5py
import numpy as np
import pytest

import loaderd as ld
from client.exporting.export_tools import interrupted, unchanged
from every_route import save
from loaderd_client.field_operations import Field

HERE = {"framework": "numpy", "num_workers": 0}


@pytest.fixture
def root(tmp_path):
    for folder, value in ("clean", 1), ("noisy", 2):
        save(tmp_path / "data" / folder, {f"x/{n}.npy": np.full(20, value) for n in range(4)})
        with h5py.File(tmp_path / "data" / folder / "all.h5", "w") as file:
            file.attrs.update(a=np.arange(4), b=np.arange(4, 8))
    return tmp_path / "data"


def files(pattern, root, *table):
    return ld.dataset(*table, x=ld.npy(pattern), root=root)


def both(root, first, second):
    return files("x/{n}.npy", root / first) + files("x/{n}.npy", root / second)


# Each declares the data under a root by two names, which give different data in either order.
DECLARATIONS = {
    "folder": lambda root, name, _: files(f"{name}/x/{{n}}.npy", root),
    "folder under a wildcard": lambda root, name, _: files(f"{name[0]}*/x/{{n}}.npy", root),
    "folder in a table": lambda root, name, _: files("{p}", root, {"p": [f"{name}/x/{n}.npy" for n in range(4)]}),
    "absolute folder": lambda root, name, _: files(f"{root}/{name}/x/{{n}}.npy", "."),
    "fields": lambda root, a, b: ld.dataset(x=ld.npy(f"{a}/x/{{n}}.npy"), y=ld.npy(f"{b}/x/{{n}}.npy"), root=root),
    "attribute": lambda root, name, _: ld.dataset(x=ld.h5("clean/all.h5", "@" + "ab"[name > "d"]).rows(), root=root),
    "order of patterns": lambda root, a, b: files(f"{a}/x/{{n}}.npy", root) + files(f"{b}/x/{{n}}.npy", root),
    "order of roots": both,
    "order of absolute folders": lambda root, a, b: files(root / a / "x/*.npy", ".") + files(root / b / "x/*.npy", "."),
}
each_declaration = pytest.mark.parametrize("declare", DECLARATIONS.values(), ids=DECLARATIONS)


def state_of(dataset, **where):
    with ld.Loader(dataset, 2, seed=0, **where or HERE) as loader:
        loader.set_epoch(1, skip_batches=1)
        return json.loads(json.dumps(loader.state_dict()))


def resumed(dataset, state):
    with ld.Loader(dataset, 2, **HERE) as loader:
        loader.load_state_dict(state)
        return sum(len(batch["x"]) for batch in loader)


@each_declaration
def test_a_state_refuses_other_data_and_follows_its_own(root, address, declare):
    state = state_of(dataset := declare(root, "clean", "noisy"))
    assert state["version"] == 2 and state == state_of(dataset, framework="numpy", address=address)
    with pytest.raises(ld.LoaderError, match="another dataset"):
        resumed(declare(root, "noisy", "clean"), state)
    left = len(dataset) - 2
    assert resumed(declare(root.rename(root.with_name("moved")), "clean", "noisy"), state) == left


@each_declaration
def test_an_export_refuses_other_data_and_follows_its_own(root, tmp_path, declare):
    interrupted(ld.Loader(dataset := declare(root, "clean", "noisy"), 2, **HERE), out := tmp_path / "out", 1)
    expected = [sample["x"].tolist() for sample in dataset]
    with pytest.raises(ld.LoaderError, match="other settings"):
        ld.export(ld.Loader(declare(root, "noisy", "clean"), 2, **HERE), out, unchanged)
    ld.export(ld.Loader(declare(root.rename(root.with_name("moved")), "clean", "noisy"), 2, **HERE), out, unchanged)
    assert [sample["x"].tolist() for sample in ld.exported(out)] == expected


@each_declaration
def test_data_may_be_corrected_where_it_lies(root, declare):
    state = state_of(dataset := declare(root, "clean", "noisy"))
    save(root, {"clean/x/0.npy": np.full(20, 9)})
    assert resumed(declare(root, "clean", "noisy"), state) == len(dataset) - 2


def test_one_of_two_like_roots_may_move_alone(root):
    state = state_of(both(root, "clean", "noisy"))
    shutil.move(root / "clean", root / "zone/clean")
    assert resumed(both(root, "zone/clean", "noisy"), state) == 6


def test_like_roots_are_known_by_their_contents_under_other_names(root):
    state = state_of(both(root, "clean", "noisy"))
    (root / "noisy").rename(root / "augmented")
    assert resumed(both(root, "clean", "augmented"), state) == 6
    with pytest.raises(ld.LoaderError, match="in another order"):
        resumed(both(root, "augmented", "clean"), state)


def test_like_roots_with_like_contents_are_known_by_their_names(root):
    shutil.copytree(root / "clean", root / "copy")
    with pytest.raises(ld.LoaderError, match="in another order"):
        resumed(both(root, "copy", "clean"), state_of(both(root, "clean", "copy")))


@pytest.mark.parametrize("width", [32, 64])
def test_masks_with_empty_borders_are_no_copies_of_each_other(tmp_path, width):
    for label in 1, 2:
        save(tmp_path, {f"{label}/{n}.npy": np.pad(np.full([8] * 3, label, "u1"), width // 2 - 4) for n in range(4)})
    with pytest.raises(ld.LoaderError, match="other bytes"):
        resumed(files(tmp_path / "2/*.npy", "."), state_of(files(tmp_path / "1/*.npy", ".")))


@pytest.mark.parametrize("changed", ["whole", "rows", "code", None])
def test_an_export_warns_of_values_that_have_changed_since_it_began(tmp_path, recwarn, changed):
    def loader(root, changed):
        save(root, {f"{n}.npy": np.full(20, changed == "whole") for n in range(4)})
        save(root, {"rows.npy": np.full((4, 100), changed == "rows")})
        table = {"n": list("0123"), "kind": ["cat", "dog", "cat", "bird" if changed == "code" else "dog"]}
        fields = {"whole": ld.npy("{n}.npy"), "rows": ld.npy("rows.npy").rows(name="n"), "path": ld.path("whole")}
        return ld.Loader(ld.dataset(table, code=ld.column("kind", encode=True), fields=fields, root=root), 2, **HERE)

    interrupted(loader(tmp_path / "old", None), out := tmp_path / "out", 1)
    ld.export(loader(tmp_path / "new", changed), out, unchanged)
    expected = [f"the data of '{changed}' has changed since {out} was begun"] * bool(changed)
    assert [str(warning.message).split(",")[0] for warning in recwarn] == expected
    assert len(ld.exported(out)) == 4


def test_the_spelling_of_a_pattern_does_not_matter(root):
    assert resumed(files("./clean//x/*.npy", root), state_of(files("clean/x/{n}.npy", root))) == 2


def test_an_export_is_continued_after_its_format_has_gained_an_option(root, tmp_path):
    def loader(**options):
        spec = ld.npy("clean/x/{n}.npy").spec
        field = Field(dataclasses.replace(spec, options=options | spec.options))
        return ld.Loader(ld.dataset(x=field, root=root), 2, **HERE)

    interrupted(loader(), out := tmp_path / "out", 1)
    with pytest.raises(ld.LoaderError, match="the digest of the fields"):
        ld.export(loader(later=True), out, unchanged)
    ld.export(loader(later=False, latest=None), out, unchanged)
    assert len(ld.exported(out)) == 4
