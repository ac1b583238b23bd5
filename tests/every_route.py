"""Compare what a dataset delivers, by every route, with what the format's own library gives."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import loaderd as ld

NUMBERS = npst.boolean_dtypes() | npst.integer_dtypes() | npst.unsigned_integer_dtypes() | npst.floating_dtypes()
NUMBERS |= npst.complex_number_dtypes()


@st.composite
def arrays(draw, dtypes=NUMBERS, shapes=None):
    """Random values that differ from their neighbours, so that reading the wrong place shows."""
    dtype = draw(dtypes)
    shape = draw(npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5) if shapes is None else shapes)
    return _filled(np.random.default_rng(draw(st.integers(0, 99))), dtype, shape)


def _filled(generator, dtype, shape):
    array = np.zeros(shape, dtype)
    for name in dtype.names or ():
        array[name] = _filled(generator, dtype[name].base, array[name].shape)
    if not dtype.names:
        array[...] = generator.integers(0, 2 if dtype.kind == "b" else 127, shape).astype(dtype)
    return array


def fresh(tmp_path):
    """A folder for one example of a property test."""
    return Path(tempfile.mkdtemp(dir=tmp_path))


def save(folder, files):
    """.npy files, by their paths below `folder`."""
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb") as file:
            np.save(file, value)


def check(dataset, address, **expected):
    """Each keyword lists a field's samples. Without an address, the route through workers is left out."""
    [count] = {len(values) for values in expected.values()}
    assert len(dataset) == count
    routes = {"indexing": (indexed := list(dataset))}
    is_ragged = any(len({repr(_form(sample[name])) for sample in indexed}) > 1 for name in expected)
    for where in [{"num_workers": 0}] + [{"address": address}] * bool(address):
        with ld.Loader(dataset, 1 if is_ragged else 3, framework="numpy", **where) as loader:
            routes[str(where)] = [sample for batch in loader for sample in unbatched(batch)]
    for route, samples in routes.items():
        assert len(samples) == count, route
        for at, sample in enumerate(samples):
            assert sample.keys() == expected.keys(), route
            for name, values in expected.items():
                assert_same(sample[name], values[at], f"{name} of sample {at} by {route}")


def refused(dataset, address, *words, batch_size=2):
    """Every route raises a DataError that has these words, a path, a cause and a remedy."""
    attempts = [{"num_workers": 0}] + [{"address": address}] * bool(address)
    for where in attempts:
        with pytest.raises(ld.DataError) as caught, ld.Loader(dataset, batch_size, framework="numpy", **where) as run:
            list(run)
        error = caught.value
        assert error.path and error.cause and error.remedy
        assert all(word in str(error) for word in words), str(error)
    return error


def unbatched(batch):
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(unbatched, batch.values()), strict=True)]
    return list(batch)


def assert_same(actual, expected, where=""):
    """Numbers arrive as native arrays, compound types as dicts, and the rest as lists and plain values."""
    if isinstance(expected, np.ndarray | np.generic):
        if expected.dtype.names:
            expected = {name: expected[name] for name in expected.dtype.names}
        elif expected.dtype.kind in "OSUT" or expected.dtype.type is np.void:
            return assert_same(actual, expected.tolist(), where)
        else:
            assert isinstance(actual, np.ndarray | np.generic) and actual.flags.c_contiguous, where
            assert (actual.dtype, actual.shape) == (expected.dtype.newbyteorder("="), expected.shape), where
            return np.testing.assert_array_equal(actual, expected, where)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        pairs = [(actual[name], expected[name]) for name in expected]
    elif isinstance(expected, list | tuple):
        pairs = zip(actual, expected, strict=True)
    else:
        assert actual == expected and np.ndim(actual) == 0, where
        pairs = []
    for pair in pairs:
        assert_same(*pair, where)
    return None


def _form(value):
    if isinstance(value, dict):
        return {name: _form(item) for name, item in value.items()}
    return (value.dtype.str, value.shape) if isinstance(value, np.ndarray | np.generic) else None
