"""`split` into several parts, and with `stratify`."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loaderd as ld
from every_route import save
from loaderd.index.select import splitting

THREE = [0.8, 0.1, 0.1]
FRACTIONS = st.lists(st.integers(1, 20), min_size=2, max_size=4).map(lambda parts: np.divide(parts, sum(parts)))


def table(**columns):
    count = len(next(iter(columns.values())))
    return ld.dataset({"n": np.arange(count), **columns}, n=ld.column("n"))


def members(parts):
    return [part.column("n").tolist() for part in parts]


def tally(part, name="label"):
    return Counter(part.column(name).tolist())


def assert_partition(parts, count):
    found = members(parts)
    assert sorted(n for own in found for n in own) == list(range(count))
    assert all(own == sorted(own) for own in found)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 5), min_size=7, max_size=150), FRACTIONS, st.integers(0, 9), st.booleans())
def test_parts_have_their_sizes_and_each_class_its_share(labels, fractions, seed, is_stratified):
    parts = table(label=labels).split(fractions, seed, stratify="label" if is_stratified else None)
    assert_partition(parts, len(labels))
    for part, fraction in zip(parts, fractions, strict=True):
        assert abs(len(part) - fraction * len(labels)) < 1
        for label, count in Counter(labels).items() if is_stratified else ():
            assert abs(tally(part)[label] - Fraction(count * len(part), len(labels))) < min(len(parts) - 1, 2)


@pytest.mark.parametrize("options", [{}, {"by": "who"}, {"stratify": "label"}, {"by": "who", "stratify": "label"}])
def test_two_fractions_are_the_first_and_the_rest(options):
    dataset = table(who=np.arange(50) % 14, label=np.arange(50) % 2)
    for fraction in 0.25, 0.35, 0.01:
        parts = dataset.split(fraction, 3, **options)
        assert members(dataset.split([fraction, 1 - fraction], 3, **options)) == members(parts)
        assert "by" in options or len(parts[0]) == round(fraction * 50)


@pytest.mark.parametrize(
    ("fraction", "error", "words"),
    [
        ([0.8, 0.1], ValueError, "sum to 0.9"),
        ([80, 10, 10], ValueError, "percentages"),
        ([], ValueError, "sum to 1"),
        ([1.0, 0.0], ValueError, "above 0"),
        ([1.2, -0.2], ValueError, "above 0"),
        ([0.5, float("nan")], ValueError, "finite"),
        (["0.5", "0.5"], TypeError, "must be a number"),
        (1, ValueError, "between 0 and 1"),
    ],
)
def test_bad_fractions(fraction, error, words):
    with pytest.raises(error, match=words):
        table(label=[0, 1]).split(fraction)


def test_fractions_may_be_rounded():
    dataset = table(label=[0] * 30)
    assert list(map(len, dataset.split([0.1] * 10))) == [3] * 10
    assert list(map(len, dataset.split(np.ones(3, np.float32) / 3))) == [10] * 3
    assert list(map(len, dataset.split([1.0]))) == [30]


@pytest.mark.parametrize("by", [None, "n"])
def test_tiny_classes_fill_the_small_parts(by):
    dataset = table(label=np.repeat(np.arange(500), 2))
    parts = dataset.split(THREE, by=by, stratify="label")
    assert list(map(len, parts)) == [800, 100, 100]
    assert len(tally(parts[0])) == 500  # none is held out whole
    assert tally(parts[1]).keys() != tally(dataset.split(THREE, 1, by, "label")[1]).keys()


@settings(max_examples=20)
@given(st.lists(st.integers(1, 40), min_size=4, max_size=30), FRACTIONS, st.sampled_from([None, "label"]))
def test_groups_stay_whole_and_no_part_is_empty(sizes, fractions, stratify):
    who = np.repeat(np.arange(len(sizes)), sizes)
    parts = table(who=who, label=who % 2).split(fractions, by="who", stratify=stratify)
    assert_partition(parts, len(who))
    assert sum(len(tally(part, "who")) for part in parts) == len(sizes)
    for part, fraction in zip(parts, fractions, strict=True):
        assert len(part) and abs(len(part) - fraction * len(who)) <= len(parts) * max(sizes)


def test_groups_are_split_within_each_stratum():
    who = np.repeat(np.arange(60), 3)
    parts = table(who=who, label=who >= 50).split(THREE, by="who", stratify="label")
    assert list(map(tally, parts)) == [{False: 120, True: 24}, {False: 15, True: 3}, {False: 15, True: 3}]


def test_what_cannot_be_split_says_why():
    dataset = table(who=list("aabb"), label=[0, 0, 0, 1], price=[0.1, 0.2, 0.3, 0.4])
    for options, words in [
        ({"by": "who"}, "only 2 values of who, .* 3 parts"),
        ({"stratify": "price"}, "no classes .* bins"),
        ({"stratify": "lable"}, "no column 'lable'; there are: n, who"),
    ]:
        with pytest.raises(ValueError, match=words):
            len(dataset.split(THREE, **options)[0])
    with pytest.raises(ValueError, match="whose who is 'b' differ in 'label'"):
        len(dataset.split(0.5, by="who", stratify="label")[0])
    with pytest.raises(TypeError, match="name of one column"):
        dataset.split(0.5, stratify=np.array([0, 0, 0, 1]))


def test_a_class_is_the_same_however_it_is_stored():
    plain = table(label=[1, 2, None] * 3).split(THREE, stratify="label")
    columns = [1, 2, None], np.array([1, 2, np.nan], np.float32), ["1", "2.0", ""]
    first, second, third = (
        ld.dataset({"n": np.arange(3) + 3 * at, "label": own}, n=ld.column("n")) for at, own in enumerate(columns)
    )
    assert members((first + second + third).split(THREE, stratify="label")) == members(plain)


@pytest.mark.parametrize("options", [{"stratify": "y"}, {"by": "y"}, {"by": ("y", "c")}])
def test_a_part_keeps_its_samples_when_another_dataset_shifts_the_codes(options):
    def encoded(labels, first):
        cells = {"n": first + np.arange(len(labels)), "c": list(labels)}
        return ld.dataset(cells, n=ld.column("n"), y=ld.column("c", encode=True, missing=-1))

    train, _ = (encoded("bcdefghi" * 3, 0) + encoded([*"ghijklm", ""] * 3, 24)).split(0.5, **options)
    [expected], other = members([train]), encoded("a", 99)
    assert members([train + other, other + train]) == [[*expected, 99], [99, *expected]]
    with ld.Loader(ld.mix([other, train], [1, 1], size=100), 100, num_workers=0, framework="numpy") as loader:
        assert set(next(iter(loader))["n"].tolist()) == {99, *expected}


def test_a_table_that_changes_is_still_noticed_beside_another(tmp_path):
    def encoded(name, cells):
        (tmp_path / name).write_text("c\n" + "\n".join(cells))
        return ld.dataset(name, y=ld.column("c", encode=True), root=tmp_path)

    train, test = encoded("first.csv", "bcbc").split(0.5)
    other = encoded("other.csv", "a")
    assert len(train + other) == len(test) + 1 == 3
    encoded("first.csv", "cbbc")
    with pytest.raises(ld.DataError, match="selection has shifted"):
        len(test + other)


def test_a_dataset_without_the_column_can_be_added_to_a_part():
    train, _ = table(label=[0, 1] * 5).split(0.8, stratify="label")
    assert len(table(other=[7]) + train + table(other=[7])) == 10


def test_ten_billion_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "SPLIT_UNITS", 1000)
    for n, label in enumerate([0, 1, 1, 1]):
        with open(tmp_path / f"{n}.bin", "wb") as file:
            file.truncate(25 * 10**8)
        save(tmp_path, {f"{n}.npy": label})
    x = ld.raw("{n}.bin", "uint8")
    dataset = ld.dataset(x=x.windows(1, stride=1), y=ld.npy("{n}.npy"), root=tmp_path)
    for part, size in zip(dataset.split(THREE, stratify="y"), [8 * 10**9, 10**9, 10**9], strict=True):
        assert (len(part), part[size // 4 - 1]["y"], part[size // 4]["y"]) == (size, 0, 1)
        assert len(part._local().index.selection.starts) <= 1000
    with pytest.raises(ValueError, match="10,000,000,000 values"):
        len(dataset.split(THREE, stratify="x")[0])
    with pytest.raises(ValueError, match="overlap"):
        ld.dataset(x=x.windows(2, stride=1), y=ld.npy("{n}.npy"), root=tmp_path).split(THREE, stratify="y")
