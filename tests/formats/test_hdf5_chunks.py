"""Chunks that are read past HDF5's filters give h5py's values, and damaged ones give errors."""

import zlib

import h5py
import numpy as np
import pytest
from h5py import h5p
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from formats.located import load, mutations, read_located, regions, seeded
from loaderd import DataError
from loaderd.formats import chunks as common_chunks
from loaderd.formats.hdf5 import chunk_ranges
from loaderd.formats.hdf5 import chunks as hdf5_chunks
from loaderd.formats.opening import opened

KEY = ("x",)
GZIP = {"compression": "gzip"}
SHUFFLED = GZIP | {"shuffle": True}
OURS = [{}, GZIP, SHUFFLED]
LEFT_TO_H5PY = [{"shuffle": True}, SHUFFLED | {"fletcher32": True}, {"compression": "lzf"}]
DTYPES = ["?", "u1", "<i2", ">i2", "<f2", "<f4", ">f4", "<i8", ">f8", "<c8", ">c16", "S3"]


def noise(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    top = 2 if dtype.kind == "b" else 256
    return np.random.default_rng(seed).integers(0, top, (*shape, dtype.itemsize), "u1").view(dtype)[..., 0]


def rows(first, count, shape):
    return (slice(first, first + count, 1), *(slice(0, length, 1) for length in shape[1:]))


def write(path, array, chunks, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=array, chunks=chunks, **storage)
    return path


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


@pytest.fixture
def inflations(monkeypatch):
    calls, inflate = [], hdf5_chunks.deflate.zlib_decompress
    monkeypatch.setattr(hdf5_chunks.deflate, "zlib_decompress", lambda *given: calls.append(1) or inflate(*given))
    return calls


@seeded(300)
@given(
    shape=npst.array_shapes(max_dims=4, max_side=7) | st.sampled_from([(9, 3000), (3, 50, 200)]),
    dtype=st.sampled_from(DTYPES),
    storage=st.sampled_from(OURS * 3 + LEFT_TO_H5PY),
    user_block=st.sampled_from([0, 1024]),
    version=st.sampled_from(["earliest", "latest"]),
    fill=st.sampled_from([None, "ifset", "never"]),
    data=st.data(),
)
def test_any_region_is_h5pys(tmp_path, shape, dtype, storage, user_block, version, fill, data):
    chunks = tuple(data.draw(st.integers(1 + length // 8, length)) for length in shape)
    limits = tuple(data.draw(st.sampled_from([length, None])) for length in shape)
    array = noise(shape, dtype)
    if fill:
        storage = storage | {"fillvalue": np.ones((), dtype)[()], "fill_time": fill}
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=user_block, libver=version) as file:
        dataset = file.create_dataset("x", shape, dtype, chunks=chunks, maxshape=limits, **storage)
        for written in data.draw(st.just([...]) | st.lists(regions(shape), max_size=2)):
            dataset[written] = array[written]
    wanted = [*data.draw(st.lists(regions(shape), min_size=1, max_size=4)), rows(0, shape[0], shape)]
    with h5py.File(tmp_path / "a.h5") as file:
        expected = [file["x"][region].tobytes() for region in wanted]
    with opened("h5", str(tmp_path / "a.h5"), {}) as source:
        found = [read_located(source, KEY, region).tobytes() for region in wanted]
    assert found == expected


def test_each_chunk_has_its_own_filter_mask(tmp_path):
    array = noise((4, 50), "<f4")
    shuffled = [row.view("u1").reshape(-1, 4).T.tobytes() for row in array]
    stored = [zlib.compress(shuffled[0]), zlib.compress(array[1]), shuffled[2], array[3].tobytes()]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", array.shape, "<f4", chunks=(1, 50), **SHUFFLED)
        for mask, data in enumerate(stored):
            dataset.id.write_direct_chunk((mask, 0), data, mask)
    assert load("h5", tmp_path / "a.h5", KEY).tobytes() == array.tobytes()


def test_filters_in_another_order_are_left_to_h5py(tmp_path):
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_chunk((3, 50))
    properties.set_deflate(1)
    properties.set_shuffle()
    array = noise((4, 50), "<i4")
    assert np.array_equal(load("h5", write(tmp_path / "a.h5", array, (3, 50), dcpl=properties), KEY), array)


@pytest.mark.parametrize("storage", OURS)
def test_links_and_empty_regions(tmp_path, storage):
    array = noise((9, 3000), "<i4")
    write(tmp_path / "other.h5", array, (4, 3000), **storage)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("g/x", data=-array, chunks=(4, 3000), **storage)
        file["soft"], file["outer"] = h5py.SoftLink("/g/x"), h5py.ExternalLink("other.h5", "x")
    with opened("h5", str(tmp_path / "a.h5"), {}) as source:
        found = [source.read(key, rows(5, 1, array.shape)) for key in (("soft",), ("g", ".", "x"), ("outer",))]
        nothing = source.read(("soft",), rows(5, 0, array.shape))
        elsewhere = list(source.stored_ranges(("outer",), rows(5, 1, array.shape)))
    assert np.array_equal(np.concatenate(found), [-array[5], -array[5], array[5]])
    assert nothing.shape == (0, 3000) and not elsewhere


@pytest.mark.parametrize(
    ("data", "mask"),
    [(zlib.compress(bytes(size)), 0) for size in (0, 396, 404)]
    + [(zlib.compress(bytes(400))[:-1], 0), (bytes(396), 1)],
)
def test_a_chunk_of_the_wrong_size_is_an_error(tmp_path, data, mask):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2, 100), "i4", chunks=(1, 100), **GZIP).id.write_direct_chunk((1, 0), data, mask)
    with pytest.raises(DataError, match=r"a.h5.*chunk at \[1, 0\] is damaged"):
        load("h5", tmp_path / "a.h5", KEY)


@seeded(150)
@given(storage=st.sampled_from([GZIP, SHUFFLED, {"fletcher32": True}]), data=st.data())
def test_changed_bytes_in_a_chunk_never_change_values(tmp_path, storage, data):
    array = noise((5, 40), "<i4") % 50
    path = write(tmp_path / "a.h5", array, (3, 40), **storage)
    with h5py.File(path) as file:
        chunk = file["x"].id.get_chunk_info(data.draw(st.integers(0, 1)))
    content, place = bytearray(path.read_bytes()), slice(chunk.byte_offset, chunk.byte_offset + chunk.size)
    content[place] = data.draw(mutations(bytes(content[place]), 8)).ljust(chunk.size, b"\1")
    path.write_bytes(content)
    try:
        found = load("h5", path, KEY)
    except DataError as error:
        assert "damaged" in str(error)
    else:
        assert np.array_equal(found, array)


@pytest.mark.parametrize(("chunks", "count"), [((16, 3, 8), 4), ((64, 1, 2), 12)])
def test_rows_in_order_inflate_each_chunk_once(tmp_path, monkeypatch, inflations, chunks, count):
    monkeypatch.setattr(common_chunks, "RECENT_BYTES", 100)
    array = noise((64, 3, 8), "<i4")
    with opened("h5", str(write(tmp_path / "a.h5", array, chunks, **SHUFFLED)), {}) as source:
        found = [source.read(KEY, rows(row, 1, array.shape)) for row in range(64)]
        found[0][...] = 0  # a result is the caller's own
        found[0] = source.read(KEY, rows(63, 1, array.shape))
    assert np.array_equal(np.concatenate(found), array[[63, *range(1, 64)]])
    assert len(inflations) == count


def test_kept_chunks_are_bounded(tmp_path):
    array = np.zeros((40, 2**20), "u1")
    with opened("h5", str(write(tmp_path / "a.h5", array, (2, 2**20), **GZIP)), {}) as source:
        source.read(KEY, rows(0, 40, array.shape))
        retained = source.retained_bytes
    assert 0 < retained <= common_chunks.RECENT_BYTES


def test_a_row_of_an_unfiltered_chunk_is_read_alone(tmp_path):
    array = noise((64, 4096), "<i4")
    with opened("h5", str(write(tmp_path / "a.h5", array, (32, 4096))), {}) as source:
        source.read(KEY, rows(0, 1, array.shape))
        before = bytes_read()
        found = source.read(KEY, rows(40, 1, array.shape))
        used = bytes_read() - before
    assert np.array_equal(found, array[40:41]) and used < 2 * found.nbytes


@pytest.mark.parametrize("user_block", [0, 1024])
def test_stored_ranges(tmp_path, user_block):
    array = noise((10, 6), "<i4")
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=user_block) as file:
        file.create_dataset("gzip", array.shape, "<i4", chunks=(4, 3), **GZIP)[:8] = array[:8]
        file.create_dataset("bare", data=array, chunks=(4, 6))
        file.create_dataset("unwritten", array.shape, "<i4", chunks=(4, 3), **GZIP)
        file["contiguous"] = array
        keys = list(file)
    content = (tmp_path / "a.h5").read_bytes()
    with opened("h5", str(tmp_path / "a.h5"), {}) as source:
        ranges = {key: list(source.stored_ranges((key,), rows(6, 3, array.shape))) for key in keys}
    found = {key: [content[offset : offset + size] for offset, size in ranges[key]] for key in keys}
    assert list(map(zlib.decompress, found["gzip"])) == [array[4:8, :3].tobytes(), array[4:8, 3:].tobytes()]
    assert found["bare"] == [array[6:8].tobytes(), array[8].tobytes()]
    assert found["unwritten"] == [] and found["contiguous"] == [array[6:9].tobytes()]


def test_places_are_listed_once_and_within_a_budget(tmp_path, monkeypatch):
    listed, list_chunks = [], chunk_ranges._list_chunks
    monkeypatch.setattr(chunk_ranges, "_list_chunks", lambda *given: listed.append(1) or list_chunks(*given))
    monkeypatch.setattr(chunk_ranges, "_tables", chunk_ranges._Tables())
    monkeypatch.setattr(chunk_ranges, "TABLES_BYTES", 3000)
    first, second = (write(tmp_path / name, np.arange(100), (1,), **GZIP) for name in ("a.h5", "b.h5"))

    def count(path):
        with opened("h5", str(path), {}) as source:
            return len(list(source.stored_ranges(KEY, (slice(0, 5, 1),))))

    assert [count(first), count(second), count(first), len(listed)] == [5, 0, 5, 1]
    monkeypatch.setattr(chunk_ranges, "IDLE_S", 0)
    assert count(second) == 5
