"""Read values from a Source as a worker does, and make the regions and the damage to try on it."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from loaderd.arrays.extents import Extent
from loaderd.arrays.layout import Region
from loaderd.errors import DataError
from loaderd.formats.opening import open_source, reading
from loaderd.formats.source import Source
from loaderd.protocol.declaration import Key
from loaderd.storage.file import MemoryFile
from loaderd.storage.registry import open_file


def seeded(examples: int) -> settings:
    """Every example writes its file anew, so they may share one `tmp_path`."""
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def read_located(source: Source, key: Key = (), region: Region | None = None) -> np.ndarray:
    """That region, or the whole, after checking that it has the type and shape that `locate` promised."""
    stored = source.locate(key)
    assert stored is not None
    region = region or tuple(slice(0, length, 1) for length in stored.layout.shape)
    if stored.offset is not None:
        value = Extent.of(stored.layout, stored.offset, region).read(source.file)
    elif stored.inlined is not None:
        value = stored.inlined[(*region, ...)]
    else:
        value = source.read(key, region)
    assert value.dtype == stored.layout.dtype
    assert value.shape == tuple(len(range(part.start, part.stop, part.step)) for part in region)
    return value


def load(format: str, path: Path, key: Key = (), **options: Any) -> np.ndarray:
    """Read a value, or raise its DataError. A snapshot of the file, which has no descriptor, must fare the same."""
    with open_file(str(path)) as file:
        snapshot = MemoryFile(file.path, file.stat, path.read_bytes())
    from_file, from_snapshot = (_value_or_error(format, str(path), key, options, each) for each in (None, snapshot))
    assert type(from_snapshot) is type(from_file), (from_file, from_snapshot)
    if isinstance(from_file, DataError):
        raise from_file
    if from_file.dtype.hasobject:
        np.testing.assert_equal(from_snapshot, from_file)
    else:
        assert (from_snapshot.shape, from_snapshot.tobytes()) == (from_file.shape, from_file.tobytes())
    return from_file


def _value_or_error(format: str, path: str, key: Key, options: Any, snapshot: MemoryFile | None) -> Any:
    try:
        with closing(open_source(format, path, options, snapshot)) as source, reading(format, path):
            try:
                return read_located(source, key)
            except AssertionError as failure:
                broken_promise = failure  # inside `reading` it would pass for a DataError
    except DataError as error:
        return error
    raise broken_promise


@st.composite
def regions(draw: st.DrawFn, shape: tuple[int, ...]) -> Region:
    starts = [draw(st.integers(0, length - 1)) for length in shape]
    return tuple(
        slice(start, draw(st.integers(start + 1, length)), draw(st.sampled_from([1, 1, 3])))
        for start, length in zip(starts, shape, strict=True)
    )


@st.composite
def mutations(draw: st.DrawFn, data: bytes, header_bytes: int = 128) -> bytes:
    """`data` with a few bytes changed, mostly in its header, and sometimes cut."""
    places = st.integers(0, min(header_bytes, len(data)) - 1) | st.integers(0, len(data) - 1)
    mutated = bytearray(data)
    for place, byte in draw(st.lists(st.tuples(places, st.integers(0, 255)), min_size=1, max_size=3)):
        mutated[place] = byte
    return bytes(mutated[: draw(st.none() | st.none() | st.integers(0, len(data)))])
