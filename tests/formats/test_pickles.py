import argparse
import bz2
import collections
import datetime
import gzip
import io
import lzma
import pickle
import tracemalloc
import zlib

import joblib
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pickled import (
    Calling,
    Trap,
    arrays,
    assert_mutations_are_survived,
    assert_region_matches,
    assert_same,
    dumped,
    load,
    locate,
    objects,
    seeded,
    value_of,
    written,
)

from loaderd.arrays.layout import Layout
from loaderd.errors import DataError
from loaderd.formats.containers import compression
from loaderd.formats.opening import opened
from loaderd.formats.source import Stored

PROTOCOLS = range(6)
ROWS = np.arange(600, dtype="<f4").reshape(20, 30)
RECONSTRUCT, EMPTY_ARRAY, _ = ROWS.__reduce__()

# {"data": uint8 [[0, 1, 2], [253, 254, 255]], "names": ["café" in UTF-8, "b"], "jpeg": "\xff\xd8"}
PYTHON2_BINARY = (
    b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    b"(K\x01\x8a\x01\x02\x8a\x01\x03\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
    b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x06\x00\x00\x00\x00\x01\x02\xfd\xfe\xfftb"
    b"U\x05names](U\x05caf\xc3\xa9U\x01beU\x04jpegU\x02\xff\xd8u."
)
PYTHON2_TEXT = (
    b"(dS'data'\ncnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n(L2L\nL3L\nt"
    b"cnumpy\ndtype\n(S'u1'\nI0\nI1\ntR(I3\nS'|'\nNNNI-1\nI-1\nI0\ntbI00\nS'\\x00\\x01\\x02\\xfd\\xfe\\xff'\ntbs"
    b"S'names'\n(lS'caf\\xc3\\xa9'\naS'b'\nasS'jpeg'\nS'\\xff\\xd8'\ns."
)

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
KEYS = st.text() | st.binary() | st.integers() | st.tuples(st.integers(), st.text())
LEAVES = (
    SCALARS
    | st.complex_numbers(allow_nan=False)
    | st.binary().map(bytearray)
    | st.sets(KEYS, max_size=3)
    | st.frozensets(KEYS, max_size=3)
    | arrays()
    | arrays().filter(np.size).map(lambda array: array.flat[0])
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner), max_leaves=6
)


class Doubling:
    """Changes the array that it is given, as it is unpickled."""

    def __init__(self, array):
        self.array = array

    def __setstate__(self, state):
        state["array"] *= 2


@seeded(100)
@given(arrays(), st.sampled_from(PROTOCOLS), st.data())
def test_arrays_match_pickle(tmp_path, array, protocol, data):
    path = dumped(tmp_path, {"x": array}, protocol)
    with opened("pickle", str(path), {}) as source:
        assert (source.locate(("x",)).offset is not None) == (protocol >= 3)
        assert_region_matches(source, ("x",), pickle.loads(path.read_bytes())["x"], data)


@seeded(50)
@given(VALUES, st.sampled_from(PROTOCOLS))
def test_containers_match_pickle(tmp_path, value, protocol):
    path = dumped(tmp_path, {"value": value}, protocol)
    assert_same(load("pickle", path), pickle.loads(path.read_bytes()))


@seeded(40)
@given(arrays(), st.sampled_from([0, 0, "zlib", "gzip", "bz2", "xz", "lzma"]), st.sampled_from([2, 4, 5]), st.data())
def test_joblib_files_match_joblib(tmp_path, array, method, protocol, data):
    path = tmp_path / "data"
    value = {"ragged": objects(ROWS, "a"), "x": array, "after": 7}
    joblib.dump(value, path, compress=method and (method, 1), protocol=protocol)
    with opened("pickle", str(path), {}) as source:
        assert (source.locate(("x",)).offset is not None) == (not method)
        assert_region_matches(source, ("x",), joblib.load(path)["x"], data)
        assert_same(value_of(source, ("ragged",)), [ROWS, "a"])
        assert value_of(source, ("after",)) == 7


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_values_on_both_sides_of_frame_boundaries(tmp_path, protocol):
    value = [np.arange(size, dtype="u2") for size in (127, 128, 20_000, 20_000, 32_767, 32_768, 70_000, 3)]
    value += ["é" * 40_000, b"\xff" * 70_000, bytearray(b"\xfe" * 70_000), 7**999]
    with opened("pickle", str(dumped(tmp_path, value, protocol)), {}) as source:
        assert_same([value_of(source, (str(index),)) for index in range(8)], value[:8])
        assert_same(source.read((), ()), value)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_locating_does_not_read_arrays(tmp_path, protocol):
    path = dumped(tmp_path, {"x": np.zeros(2**22, "u1"), "y": [1, 2]}, protocol)
    tracemalloc.start()
    try:
        assert locate("pickle", path, "x").layout == Layout(np.dtype("u1"), (2**22,))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("data", [PYTHON2_BINARY, PYTHON2_TEXT])
def test_python_2(tmp_path, data):
    path = written(tmp_path, data)
    expected = pickle.loads(data, encoding="bytes")[b"data"]
    assert_same(load("pickle", path), {"data": expected, "names": ["café", "b"], "jpeg": b"\xff\xd8"})
    assert_same(locate("pickle", path, "names").inlined, np.array(["café", "b"]))
    assert (locate("pickle", path, "data").offset is not None) == (data is PYTHON2_BINARY)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (collections.OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.Counter("aab"), {"a": 2, "b": 1}),
        (collections.deque([1, None], maxlen=3), [1, None]),
        (np.rec.fromrecords([(1, 2.0)]), np.array([(1, 2.0)], "i8,f8")),
        (np.ones(2, ml_dtypes.bfloat16), np.ones(2, ml_dtypes.bfloat16)),
        (np.dtype("f4"), np.dtype("f4")),
        (np.str_(""), np.str_("")),
    ],
)
def test_other_plain_types(tmp_path, value, expected, protocol):
    assert_same(load("pickle", dumped(tmp_path, {"x": value}, protocol))["x"], expected)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_long_runs_of_numbers(tmp_path, protocol):
    integers = [*range(-3000, 70_000, 7), *range(255, 0, -1)]
    mixed = [item for n in range(500) for item in (*[n / 3] * (n % 12), n * 300, "K.M", 2**40, True)]
    value = {"integers": integers, "mixed": mixed, "tuple": tuple(range(3000)), "dict": {n: n for n in range(3000)}}
    assert repr(load("pickle", dumped(tmp_path, value, protocol))) == repr(value)


def test_keys(tmp_path):
    value = {"a": {b"b": (10, {-3: 11})}, np.int64(7): 12, 1.5: 13, "rows": ROWS}
    with opened("pickle", str(dumped(tmp_path, value, 2)), {}) as source:
        assert list(source.children(())) == ["a", "7", "1.5", "rows"]
        assert list(source.children(("a", "b"))) == ["0", "1"]
        assert list(source.children(("rows",))) == list(source.children(("absent",))) == []
        found = [("a", "b", "0"), ("a", "b", "-1", "-3"), ("7",), ("1.5",)]
        assert [value_of(source, key) for key in found] == [10, 11, 12, 13]
        for absent in [("b",), ("a", "b", "2"), ("a", "b", "-3"), ("a", "b", "01"), ("a", "b", "x"), ("7", "0")]:
            assert source.locate(absent) is None


def test_two_keys_with_one_spelling_are_an_error(tmp_path):
    path = dumped(tmp_path, {"1": 1, 1: 2, "other": 3})
    assert load("pickle", path, "other") == 3
    with pytest.raises(DataError, match="several keys of one dict are spelled '1'"):
        load("pickle", path, "1")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (3, "i8"),
        ("text", "U4"),
        (np.float32(2), "f4"),
        ([True, False], "?"),
        ((1, -2), "i8"),
        ([2**64 - 1], "u8"),
        ([1, 2.5, float("nan")], "f8"),
        ([np.int16(1), np.int16(2)], "i2"),
        ([np.datetime64("2020-01-01")], "M8[D]"),
        (["a", "b\0c", ""], "U3"),
        ([b"ab"], "S2"),
    ],
)
def test_scalars_and_flat_lists_are_held(tmp_path, value, dtype):
    assert_same(locate("pickle", dumped(tmp_path, value)).inlined, np.array(value, dtype))


@pytest.mark.parametrize(
    "value",
    [None, 2**64, "a\0", {"a": 1}, [], [2**63, -1], [2**53 + 1, 0.5], [1, "a"], ["a", b"a"], [b"a\0"], [[1]], [None]],
)
def test_what_an_array_would_change_stays_as_it_is(tmp_path, value):
    path = dumped(tmp_path, value)
    assert locate("pickle", path) == Stored(Layout(None, (len(value),) if isinstance(value, list) else ()))
    assert_same(load("pickle", path), value)


def test_one_long_string_does_not_pad_a_whole_list(tmp_path):
    assert locate("pickle", dumped(tmp_path, ["x" * 60_000] + [""] * 5_000)) == Stored(Layout(None, (5_001,)))


@pytest.mark.parametrize("foreign", [None, datetime.date(2020, 1, 1)])
def test_changing_a_result_does_not_change_the_next(tmp_path, foreign):
    path = dumped(tmp_path, {"x": ROWS, "y": [1, 2], "z": [bytearray(b"a")], "foreign": foreign}, 2)
    with opened("pickle", str(path), {"trust": True}) as source:
        first = source.read((), ())
        first["y"].append(3)
        first["z"][0][0] = 0
        assert not first["x"].flags.writeable
        assert not source.read(("y",), (slice(0, 2, 1),)).flags.writeable
        assert_same(source.read((), ()), pickle.loads(path.read_bytes()))


def test_decoded_arrays_are_retained_once(tmp_path):
    with opened("pickle", str(dumped(tmp_path, np.zeros(100_000, "u1"), 2)), {}) as source:
        before = source.retained_bytes
        for start in (0, 5):
            source.read((), (slice(start, 9, 1),))
        assert source.retained_bytes == before + 100_000


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
def test_several_dumps_are_a_list(tmp_path, compress):
    dumps = [{"x": ROWS + n, "again": "x"} for n in range(3)]
    path = written(tmp_path, b"".join(compress(pickle.dumps(dump)) for dump in dumps))
    assert_same(load("pickle", path), dumps)
    assert_same(load("pickle", path, "2", "x"), ROWS + 2)
    with pytest.raises(DataError, match="it holds 3 dumps"):
        load("pickle", path, "x")


def test_padding_after_a_dump_is_ignored(tmp_path):
    assert load("pickle", written(tmp_path, pickle.dumps(5, 0) + b"\r\n\0\0")) == 5


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_code_runs_only_with_trust(tmp_path, protocol):
    path = dumped(tmp_path, {"trap": [Trap(tmp_path / "ran")], "x": ROWS}, protocol)
    assert_same(load("pickle", path, "x"), ROWS)
    for key in [(), ("trap",), ("trap", "0"), ("trap", "0", "inside")]:
        with pytest.raises(DataError, match=r"posix\.mkdir.*trust=True"):
            load("pickle", path, *key)
    assert not (tmp_path / "ran").exists()
    assert load("pickle", path, "trap", trust=True) == [None]
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (pickle.dumps(argparse.Namespace(), 0), "argparse.Namespace"),
        (pickle.dumps(argparse.Namespace(), 4), "argparse.Namespace"),
        (pickle.dumps({datetime.date(2020, 1, 1): 1}), "datetime.date"),
        (pickle.dumps(np.ma.array([1])), "_mareconstruct"),
        (pickle.dumps(Calling(bytearray, (2**40,))), "builtins.bytearray"),
        (pickle.dumps(Calling(np.ndarray, ((1,), "O", b"12345678"))), "numpy.ndarray"),
        (b"cthis\ns\n.", "this.s"),
        (b"(ithis\nd\n.", "this.d"),
        (b"\x80\x02\x82\x05.", "extension 5"),
    ],
)
def test_the_error_names_what_needs_trust(tmp_path, data, name):
    with pytest.raises(DataError, match=f"{name}.*trust=True"):
        load("pickle", written(tmp_path, data))


@pytest.mark.parametrize("dump", [pickle.dump, joblib.dump])
def test_trust_loads_objects_and_keeps_plain_ranges(tmp_path, dump):
    settings, file = argparse.Namespace(rate=3), io.BytesIO()
    dump({"x": ROWS, "meta": {"settings": settings, "ragged": objects(ROWS, 1)}}, file)
    path = written(tmp_path, file.getvalue())
    assert locate("pickle", path, "x", trust=True).offset is not None
    assert_same(load("pickle", path, "meta", trust=True), {"settings": settings, "ragged": [ROWS, 1]})


def test_trust_sees_what_code_does_to_an_array(tmp_path):
    assert_same(load("pickle", dumped(tmp_path, [ROWS, Doubling(ROWS)]), "0", trust=True), ROWS * 2)


def test_trust_names_a_missing_module(tmp_path):
    with pytest.raises(DataError, match="No module named 'absent_module'.*Install the package"):
        load("pickle", written(tmp_path, b"cabsent_module\nThing\n)R."), trust=True)


def array_with_state(shape, dtype, data):
    return pickle.dumps(Calling(RECONSTRUCT, EMPTY_ARRAY, (1, shape, dtype, False, data)))


def doubled(kind, levels):
    value = kind()
    for _ in range(levels):
        value = kind([value, value])
    return value


OBJECTS_WITHOUT_FLAGS = Calling(np.dtype, ("O8", False, True), (3, "|", None, None, None, -1, -1, 0))
BAD_FILES = {
    "empty": (b"", "the file is empty"),
    "text": (b"label,file\n1,a.wav\n", "makes no sense at byte 0"),
    "npy": (b"\x93NUMPY\x01\x00", "Read it with ld.npy"),
    "legacy pt": (pickle.dumps(0x1950A86A20F9469CFC6C, 2) * 2, "Read it with ld.pt"),
    "cut in an array": (pickle.dumps(ROWS)[:1000], "truncated"),
    "cut at the end": (pickle.dumps(ROWS)[:-1], "truncated"),
    "cut second dump": (pickle.dumps(1) + pickle.dumps("abc")[:-3], "more follows dump 1, but it is truncated"),
    "cut zlib": (zlib.compress(pickle.dumps(ROWS))[:-9], "truncated inside its compressed data"),
    "lz4": (b"\x04\x22\x4d\x18....", "compressed with LZ4"),
    "out of band": (pickle.dumps(ROWS, 5, buffer_callback=lambda _: False), "out of band"),
    "persistent id": (b"Pkey\n.", "data outside the pickle"),
    "vast bytes": (b"\x80\x04\x8e" + (2**50).to_bytes(8, "little") + b".", "truncated: it declares"),
    "vast bytearray": (b"\x80\x05\x96" + (2**50).to_bytes(8, "little") + b".", "truncated: it declares"),
    "vast text": (b"\x80\x04\x8d" + (2**50).to_bytes(8, "little") + b".", "truncated: it declares"),
    "vast integer": (b"\x80\x02\x8b\xff\xff\xff\x7f.", "truncated: it declares"),
    "vast shape": (array_with_state((2**40,), np.dtype("u1"), b"ab"), "where it holds 2"),
    "negative shape": (array_with_state((-1, -2), np.dtype("u1"), b"ab"), "sizes is invalid"),
    "too few objects": (array_with_state((2**40,), np.dtype("O"), [1]), "for 1 objects"),
    "endless empty rows": (array_with_state((2**40, 0), np.dtype("O"), []), "for 0 objects"),
    "bytes as pointers": (array_with_state((1,), OBJECTS_WITHOUT_FLAGS, b"12345678"), "raw bytes off as Python"),
    "cycle": (b"]q\x00h\x00a.", "contains itself"),
    "doubling lists": (pickle.dumps(doubled(list, 60)), "over the limit"),
    "doubling key": (b"})" + b"2\x86" * 60 + b"Ns.", "over the limit"),
    "deep key": (b"})" + b"\x85" * 100_000 + b"Ns.", "recursion"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(tmp_path, name):
    data, message = BAD_FILES[name]
    with pytest.raises(DataError, match=message):
        load("pickle", written(tmp_path, data))


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_a_large_compressed_file_is_measured_before_it_is_kept(tmp_path, monkeypatch, compress):
    array = np.arange(2**19) // 1000
    path = written(tmp_path, compress(pickle.dumps(array), 1))
    monkeypatch.setattr(compression, "UNMEASURED_BYTES", 2**20)
    assert_same(load("pickle", path), array)
    monkeypatch.setattr("loaderd.formats.source.DECODED_LIMIT", 2**21)
    with pytest.raises(DataError, match="over the limit"):
        locate("pickle", path)


@pytest.mark.parametrize(
    ("dump", "options"),
    [(pickle.dump, {"protocol": n}) for n in (0, 2, 4, 5)] + [(joblib.dump, {})],
)
def test_mutated_files(tmp_path, dump, options):
    value = {
        "x": np.arange(150, dtype="u2").reshape(15, 10).T,
        b"y": [1, 2.5, "a", {3}, np.float32(1)],
        "z": objects(np.zeros(2, "M8[s]"), np.zeros(1, "u1,f4")),
    }
    dump(value, file := io.BytesIO(), **options)
    assert_mutations_are_survived("pickle", tmp_path, file.getvalue(), 250)


@pytest.mark.parametrize("library", [gzip, bz2, lzma, zlib])
def test_a_damaged_later_stream_is_an_error(tmp_path, library):
    first, second = (library.compress(pickle.dumps({"n": n})) for n in range(2))
    assert load("pickle", written(tmp_path, first + second)) == [{"n": 0}, {"n": 1}]
    damaged = second[:6] + bytes(8) + second[14:]
    for rest in damaged, second[:-5]:
        with pytest.raises(DataError):
            load("pickle", written(tmp_path, first + rest))


@pytest.mark.parametrize("library", [bz2, lzma])
def test_what_follows_a_compressed_stream(tmp_path, library):
    first = library.compress(pickle.dumps({"n": 0}))
    with opened("pickle", str(written(tmp_path, first + bytes(4) + first + b"\n")), {}) as source:
        assert source.read((), ()) == [{"n": 0}] * 2 and not source.warnings
    with opened("pickle", str(written(tmp_path, first + pickle.dumps(1))), {}) as source:
        assert source.read((), ()) == {"n": 0}
        assert "bytes follow its compressed data" in source.warnings["surplus"]


@pytest.mark.parametrize("compress", [0, 3, "bz2"])
def test_joblib_dumps_one_after_another(tmp_path, compress):
    with open(tmp_path / "data", "wb") as file:
        for n in range(3):
            joblib.dump({"x": np.full(5, n), "when": datetime.date(2024, 1, 1 + n)}, file, compress)
    assert_same(load("pickle", tmp_path / "data", "2", "x"), np.full(5, 2))
    assert [each["when"].day for each in load("pickle", tmp_path / "data", trust=True)] == [1, 2, 3]
