"""`dtype=` never rescales, overflows or drops a fraction."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import loaderd as ld
from every_route import check, refused, save
from formats.located import seeded
from loaderd.arrays.casting import CastError, cast

INTEGERS = npst.integer_dtypes(endianness="=") | npst.unsigned_integer_dtypes(endianness="=")
FLOATS = npst.floating_dtypes(endianness="=")
LIMITS = [sign * 2**bits + step for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0)]


@seeded(500)
@given(stored=INTEGERS | FLOATS, wanted=INTEGERS | npst.boolean_dtypes(), data=st.data())
def test_a_cast_to_integers_is_exact_or_refused(stored, wanted, data):
    with np.errstate(all="ignore"):
        near_a_limit = np.array(limit := data.draw(st.sampled_from(LIMITS)), "f8" if abs(limit) >= 2**63 else "i8")
        value = data.draw(st.just(near_a_limit.astype(stored)) | npst.arrays(stored, ()))
    least, most = (0, 1) if wanted.kind == "b" else (np.iinfo(wanted).min, np.iinfo(wanted).max)
    number = value.item()
    if math.isfinite(number) and Fraction(number).denominator == 1 and least <= number <= most:
        assert cast(value, wanted).item() == number
    else:
        with pytest.raises(CastError):
            cast(value, wanted)


@pytest.mark.parametrize(
    ("stored", "dtype", "expected"),
    [
        (np.uint8([255, 0]), "float32", [255, 0]),
        ([0.1, np.nan, -np.inf], "float16", [0.1, np.nan, -np.inf]),
        ([1 + 0j], "int8", [1]),
        (["007", " 2.0", "1e3", "True"], "int16", [7, 2, 1000, 1]),
        (["9007199254740993.0"], "int64", [2**53 + 1]),
        ([b"1.5", b"nan", b"-inf"], "float32", [1.5, np.nan, -np.inf]),
        (["true", "0"], "bool", [True, False]),
        (["2024-02-29", "NaT"], "M8[s]", ["2024-02-29", "NaT"]),
        (np.array(["2024-02-29", "NaT"], "M8[s]"), "M8[D]", ["2024-02-29", "NaT"]),
        ([1, 20], "U", ["1", "20"]),
    ],
)
def test_casts_that_lose_nothing(tmp_path, stored, dtype, expected):
    save(tmp_path, {"x.npy": stored})
    check(ld.dataset(x=ld.npy("x.npy", dtype=dtype).rows(), root=tmp_path), None, x=np.array(expected, dtype))


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        ([0.5], "int64"),
        ([np.nan], "int32"),
        ([-1], "uint64"),
        ([70_000], "float16"),
        ([1e39], "float32"),
        ([1j], "float64"),
        (["cat"], "float32"),
        (["1_2"], "int64"),
        (["1,5"], "float32"),
        (["1e400"], "float64"),
        (["nan"], "int8"),
        (["300"], "uint8"),
        ([b"\xff"], "U"),
        (np.array(["2024-02-29T12"], "M8[s]"), "M8[D]"),
        (np.array(["3000-01-01"], "M8[D]"), "M8[ns]"),
    ],
)
def test_casts_that_would_lose_something(tmp_path, stored, dtype):
    save(tmp_path, {"x.npy": stored})
    refused(ld.dataset(x=ld.npy("x.npy", dtype=dtype).rows(), root=tmp_path), None, "x.npy", "dtype=")


def test_the_file_with_the_misfit_is_named(tmp_path, address):
    save(tmp_path, {f"{n}.npy": np.full(40, 254 + n) for n in range(3)})
    refused(ld.dataset(x=ld.npy("{n}.npy", dtype="uint8"), root=tmp_path), address, "2.npy", "256", batch_size=3)


def test_lists_are_cast_too(tmp_path):
    (tmp_path / "x").write_bytes(pickle.dumps({"mixed": [1, 2.0], "huge": [1, 2**70], "gap": [1, None]}))
    check(ld.dataset(x=ld.pickle("x", "mixed", dtype="int8"), root=tmp_path), None, x=[np.int8([1, 2])])
    check(ld.dataset(x=ld.pickle("x", "huge", dtype="f4"), root=tmp_path), None, x=[np.float32([1, 2**70])])
    refused(ld.dataset(x=ld.pickle("x", "huge", dtype="int64"), root=tmp_path), None, str(2**70), "dtype=")
    refused(ld.dataset(x=ld.pickle("x", "gap", dtype="int64"), root=tmp_path), None, "None", "dtype=")
