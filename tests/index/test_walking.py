"""A table's many patterns find together what each finds alone, and at a cost that grows only with the table."""

import os

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import loaderd as ld
from every_route import fresh, save
from formats.located import seeded
from loaderd import DataError
from loaderd.index.patterns import name_search, walker
from loaderd.index.patterns.namespaces import Folders
from loaderd.index.patterns.syntax import Pattern
from loaderd.index.patterns.walker import PatternWalker

NAMES = st.sampled_from(["a", "b", "a_a", "a_b", "b_a", "é_long_name_a", ".a"])
SEGMENTS = st.sampled_from(["*", "**", "a", "{p}", "{q}", "{id}", "{id}", "*_{id}", "{id}_*", "*{id}*", "{p}_{id}"])
CELLS = ["a", "b", "a_b", "é_long_name", "_name_a", "a/b", "b/", ".a", "..", "", "absent"]


def found(root, patterns):
    """For each pattern, the files that it matches, with their placeholders' values."""
    files = [[] for _ in patterns]
    for number, matches in PatternWalker(Folders(str(root))).walk(patterns):
        pairs = zip(matches.paths(), matches.values, strict=True)
        files[number] += [(path, values) for path, values in pairs if os.path.isfile(f"{root}/{path}")]
    return [sorted(own) for own in files]


@seeded(200)
@given(
    paths=st.lists(st.lists(NAMES, min_size=1, max_size=3), min_size=10, max_size=30),
    segments=st.lists(SEGMENTS, min_size=0, max_size=2),
    last=SEGMENTS.filter(lambda segment: "{id}" in segment),
    after=st.lists(SEGMENTS, max_size=1),
)
def test_together_as_alone(tmp_path, paths, segments, last, after):
    root = fresh(tmp_path) / "1/2/3/4"
    for path in sorted(paths, key=len, reverse=True):
        root.joinpath(*path[:-1]).mkdir(parents=True, exist_ok=True)
        root.joinpath(*path).touch()
    pattern = Pattern.parse(["a", *segments, last, *after][bool(segments) :], splits=True)
    patterns = [pattern.filled({"id": cell}) for cell in CELLS if cell or segments[:1] not in (["{id}"], [])]
    try:
        alone = [found(root, [own])[0] for own in patterns]
    except DataError:  # ambiguous
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walker, "MANY", 1)
        patch.setattr(name_search, "FEW_NAMES", 0)
        patch.setattr(name_search, "FULL_SEARCHES", 0)
        assert found(root, patterns) == alone


@pytest.mark.parametrize("pattern", ["*/clips/x_{id}_y", "{who}/*/x_{id}_*", "all/*_{id}_y", "all/*_{id}_*"])
@pytest.mark.parametrize("among", ["files", "keys"])
def test_no_row_tries_every_name(tmp_path, monkeypatch, among, pattern):
    count, tried = 600, []
    names = [f"all/x_{n}_y" if pattern.startswith("all") else f"{n // 5}/clips/x_{n}_y" for n in range(count)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n, name in enumerate(names):
            file[name] = n
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            np.int64(n).tofile(tmp_path / name)

    def candidates(self, segment, search=name_search.Listing.candidates):
        result = search(self, segment)
        tried.extend(result[0])
        return result

    monkeypatch.setattr(name_search.Listing, "candidates", candidates)
    field = ld.raw(pattern, "int64") if among == "files" else ld.h5("a.h5", pattern)
    dataset = ld.dataset({"id": list(range(count))[::-1]}, x=field, root=tmp_path)
    assert [sample["x"].item() for sample in dataset] == list(range(count))[::-1]
    assert len(tried) < 20 * count


@pytest.mark.parametrize(
    ("link", "target", "pattern", "count"),
    [
        ("latest", "v1", "**/*.npy", 2),
        ("latest", "v1", "{version}/1.npy", 1),
        ("v1/best.npy", "2.npy", "v1/{n}.npy", 1),
        ("v2", ".store", "**/*.npy", 0),
        ("v1/3.npy", "../.store/1.npy", "**/*.npy", 0),
    ],
)
def test_a_file_that_is_matched_twice_through_a_link_is_warned_of(tmp_path, caplog, link, target, pattern, count):
    save(tmp_path, {"v1/1.npy": 1, "v1/2.npy": 2, ".store/1.npy": 3})
    (tmp_path / link).symlink_to(target)
    len(ld.dataset(x=ld.npy(pattern), root=tmp_path))
    assert [f"matches {count} file(s) again" in text for text in caplog.messages] == [True] * bool(count)


def test_links_that_repeat_no_sample_are_not_warned_of(tmp_path, caplog):
    save(tmp_path, {"x/1.npy": 1, "x/2.npy": 2, "y/1.npy": 0})
    (tmp_path / "y/2.npy").symlink_to("1.npy")
    assert len(ld.dataset(x=ld.npy("x/{n}.npy"), y=ld.npy("y/{n}.npy"), root=tmp_path)) == 2
    assert len(ld.dataset({"n": [1, 2]}, y=ld.npy("y/{n}.*"), root=tmp_path)) == 2
    assert not caplog.text
