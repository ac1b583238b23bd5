import io
import warnings
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pickled import (
    Trap,
    arrays,
    assert_mutations_are_survived,
    assert_region_matches,
    assert_same,
    load,
    locate,
    objects,
    seeded,
    value_of,
    written,
)

from loaderd.errors import DataError
from loaderd.formats.opening import opened

SAVERS = [np.savez, np.savez_compressed]
ROWS = np.arange(600.0).reshape(20, 30)


def saved(save, **members):
    save(file := io.BytesIO(), **members)
    return file.getvalue()


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def header(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape})
    return file.getvalue()


@seeded(60)
@given(arrays(), st.sampled_from(SAVERS), st.data())
def test_members_match_numpy(tmp_path, array, save, data):
    path = written(tmp_path, saved(save, first=ROWS, x=array))
    with opened("npz", str(path), {}) as source, np.load(path) as expected:
        assert (source.locate(("x",)).offset is not None) == (save is np.savez)
        assert_region_matches(source, ("x",), expected["x"], data)


@pytest.mark.parametrize("save", SAVERS)
def test_keys(tmp_path, save):
    path = written(tmp_path, saved(save, **{"a/b": ROWS, "ragged": objects(ROWS, None)}))
    with opened("npz", str(path), {}) as source:
        assert list(source.children(())) == ["a/b", "ragged"]
        assert list(source.children(("ragged",))) == ["0", "1"]
        assert list(source.children(("a/b",))) == list(source.children(("absent",))) == []
        assert source.locate(("absent",)) is None
    assert_same(load("npz", path, "ragged", "0"), ROWS)
    assert_same(load("npz", path), {"a/b": ROWS, "ragged": [ROWS, None]})


def test_a_member_is_inflated_once_and_only_when_read(tmp_path):
    with opened("npz", str(written(tmp_path, saved(np.savez_compressed, x=ROWS))), {}) as source:
        source.locate(("x",))
        assert source.retained_bytes == 0
        for row in range(3):
            assert not source.read(("x",), (slice(row, row + 1, 1), slice(0, 30, 1))).flags.writeable
        assert ROWS.nbytes <= source.retained_bytes < 2 * ROWS.nbytes


@pytest.mark.parametrize("save", SAVERS)
def test_code_runs_only_with_trust(tmp_path, save):
    path = written(tmp_path, saved(save, x=ROWS, trap=objects(Trap(tmp_path / "ran"))))
    assert_same(load("npz", path, "x"), ROWS)
    with pytest.raises(DataError, match=r"key 'trap'.*posix\.mkdir.*trust=True"):
        load("npz", path, "trap")
    assert not (tmp_path / "ran").exists()
    assert load("npz", path, "trap", trust=True) == [None]


BAD_FILES = {
    "cut": (saved(np.savez, x=ROWS)[:-30], "truncated or damaged"),
    "npy": (header((0,)), "Read it with ld.npy"),
    "other zip": (zipped({"archive/data.pkl": b"N."}), "without .npy files.*ld.pt"),
    "not npy inside": (zipped({"x.npy": b"text"}), "does not begin like one"),
    "stored shape too large": (zipped({"x.npy": header((9,)), "y.npy": bytes(99)}), "declares 9 bytes where 0 remain"),
    "deflated shape too large": (zipped({"x.npy": header((2**50,))}, zipfile.ZIP_DEFLATED), "where 0 remain"),
    "bzip2": (zipped({"x.npy": header((0,))}, zipfile.ZIP_BZIP2), "another method than deflate"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(tmp_path, name):
    data, message = BAD_FILES[name]
    with pytest.raises(DataError, match=message):
        locate("npz", written(tmp_path, data), "x")


@pytest.mark.parametrize("is_zip64", [False, True])
@pytest.mark.parametrize("later", [ROWS + 1, ROWS[:1], np.tile(ROWS, 2)], ids=["as long", "shorter", "longer"])
def test_archives_one_after_another(tmp_path, monkeypatch, is_zip64, later):
    if is_zip64:
        monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 0)  # torch.save writes such archives, however small
    first = saved(np.savez, x=ROWS)
    assert (b"PK\x06\x07" in first) == is_zip64
    assert_same(load("npz", written(tmp_path, first), "x"), ROWS)
    with pytest.raises(DataError, match="several archives"):
        locate("npz", written(tmp_path, first + saved(np.savez, x=later)), "x")


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def appended(data, name, content):
    with zipfile.ZipFile(file := io.BytesIO(data), "a") as archive, warnings.catch_warnings(action="ignore"):
        archive.writestr(name, content)
        archive.comment = b"no data"
    return file.getvalue()


SURPRISES = {
    "nothing": (appended(saved(np.savez, x=ROWS), "y.npy", npy(1)), None),
    "no extension": (zipped({"x": npy(ROWS), "y.npy": npy(1)}), None),
    "repeated name": (appended(saved(np.savez, x=1), "x.npy", npy(ROWS)), "2 members named x.npy"),
    "array after": (saved(np.savez, x=ROWS) + npy(1), "other data follows"),
    "array before": (npy(1) + saved(np.savez, x=ROWS), "other data precedes"),
    "two in a member": (zipped({"x.npy": npy(ROWS) + npy(1)}), "key 'x': 136 bytes follow its first array"),
    "two deflated": (zipped({"x.npy": npy(ROWS) + npy(1)}, zipfile.ZIP_DEFLATED), "136 bytes follow"),
}


@pytest.mark.parametrize("name", SURPRISES)
def test_data_that_is_passed_over_gets_a_warning(tmp_path, name):
    data, surprise = SURPRISES[name]
    with opened("npz", str(written(tmp_path, data)), {}) as source:
        assert_same(value_of(source, ("x",)), ROWS)
        assert [surprise in text for text in source.warnings.values()] == [True] * bool(surprise)


def test_a_wrong_checksum_is_an_error(tmp_path):
    data = bytearray(saved(np.savez_compressed, x=ROWS))
    data[data.rindex(b"PK\x01\x02") + 16] ^= 1
    with pytest.raises(DataError, match="Bad CRC"):
        load("npz", written(tmp_path, data), "x")


def test_the_limit_applies_only_to_what_is_inflated(tmp_path, monkeypatch):
    monkeypatch.setattr("loaderd.formats.source.DECODED_LIMIT", 1000)
    assert_same(load("npz", written(tmp_path, saved(np.savez, x=ROWS)), "x"), ROWS)
    with pytest.raises(DataError, match="over the limit"):
        locate("npz", written(tmp_path, saved(np.savez_compressed, x=ROWS)), "x")


@pytest.mark.parametrize("save", SAVERS)
def test_mutated_files(tmp_path, save):
    assert_mutations_are_survived("npz", tmp_path, saved(save, x=np.arange(6), y=objects([1], "a")), 250)


@pytest.mark.parametrize("save", SAVERS)
def test_no_damage_to_the_list_of_members_makes_one_absent(tmp_path, save):
    sound = saved(save, a=ROWS, b=-ROWS)
    for at in range(sound.index(b"PK\x01\x02"), len(sound)):
        path = written(tmp_path, sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with suppress(DataError):
            assert_same(load("npz", path, "b"), -ROWS)
        with suppress(DataError), opened("npz", str(path), {}) as source:
            names = list(source.children(()))
            if names != ["a", "b"]:
                pytest.fail(f"byte {at} makes {names} of the members")
