"""Helpers for the tests of the formats that may hold pickles: npy, npz, pickle and pt."""

import os
import pickle
from contextlib import suppress
from itertools import islice

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from loaderd.arrays.extents import Extent
from loaderd.errors import DataError
from loaderd.formats.opening import opened


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


DTYPES = st.sampled_from(
    [
        *("?", "u1", "<i2", ">i4", "<u8", "<f2", "<f4", ">f8", "<c8", "S3", "<U2", ">U2", "<M8[ms]", "<m8[5s]"),
        np.dtype([("a", "u1"), ("b", ">f4", (2,)), ("c", [("d", "<i2")])]),
        np.dtype([("a", "u1"), ("b", "<f8")], align=True),
    ]
).map(np.dtype)


@st.composite
def arrays(draw):
    """Of any type, with their axes in any order in memory."""
    array = draw(npst.arrays(DTYPES, npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)))
    return array.transpose(draw(st.permutations(range(array.ndim))))


def regions(shape):
    def along(length):
        return st.builds(slice, st.integers(0, length // 2), st.integers(length // 2, length), st.integers(1, 2))

    return st.tuples(*map(along, shape))


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


class Calling:
    """Pickles as the given call, with the given state."""

    def __init__(self, function, args, state=None):
        self.reduced = function, args, state

    def __reduce__(self):
        return self.reduced


def objects(*items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def dumped(folder, value, protocol=4):
    return written(folder, pickle.dumps(value, protocol))


def written(folder, data):
    (folder / "data").write_bytes(data)
    return folder / "data"


def value_of(source, key, region=None):
    """A value by the route that `locate` names."""
    stored = source.locate(key)
    if region is None:
        region = tuple(slice(0, length, 1) for length in stored.layout.shape)
    if stored.offset is not None:
        return Extent.of(stored.layout, stored.offset, region).read(source.file)
    if stored.inlined is not None:
        return stored.inlined[(*region, ...)]
    return source.read(key, region)


def load(format, path, *key, trust=False):
    with opened(format, str(path), {"trust": trust}) as source:
        return value_of(source, key)


def locate(format, path, *key, trust=False):
    with opened(format, str(path), {"trust": trust}) as source:
        return source.locate(key)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert actual.shape == expected.shape
        assert actual.dtype.newbyteorder("=") == expected.dtype.newbyteorder("=")  # NumPy swaps as it unpickles
        for name in expected.dtype.names or ():
            assert_same(actual[name], expected[name])
        if not expected.dtype.names:
            np.testing.assert_array_equal(actual, expected)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def assert_region_matches(source, key, expected, data):
    """Both routes give the whole array and a random region of it."""
    region = data.draw(regions(expected.shape))
    assert_same(value_of(source, key), expected)
    assert_same(value_of(source, key, region), expected[(*region, ...)])
    assert_same(source.read(key, region), expected[(*region, ...)])


def assert_mutations_are_survived(format, folder, original, count):
    """Damaged copies give values or DataErrors, and among them are both."""
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(count):
        data = bytearray(original)
        for at in random.integers(len(data), size=random.integers(1, 3)):
            data[at : at + random.choice([1, 1, 1, 1, 0, 5])] = random.bytes(1)
        try:
            with opened(format, str(written(folder, data)), {"trust": False}) as source:
                _visit(source, ())
            outcomes.add("value")
        except DataError as error:
            assert not isinstance(error.__cause__, MemoryError)
            outcomes.add("error")
    assert outcomes == {"value", "error"}


def _visit(source, key):
    for name in islice(source.children(key), 20) if len(key) < 3 else ():
        with suppress(DataError):
            _visit(source, (*key, name))
    if source.locate(key).layout.nbytes < 2**20:
        value_of(source, key)
