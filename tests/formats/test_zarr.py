"""Zarr arrays give zarr-python's values, whatever their codecs, and xarray's where they are unpacked."""

import asyncio
import json
import shutil
import subprocess
import sys
import threading
from contextlib import closing

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec
from zarr.codecs import numcodecs as wrapped
from zarr.dtype import VariableLengthBytes

import loaderd as ld
from every_route import NUMBERS, arrays, assert_same, check, fresh, refused
from formats.located import read_located, regions, seeded
from loaderd.formats.opening import open_source
from loaderd.formats.zarr import codecs

pytestmark = pytest.mark.filterwarnings("ignore:::zarr", "ignore::zarr.errors.ZarrUserWarning")

VALUES = np.arange(12 * 40, dtype="f4").reshape(12, 40)
V2_COMPRESSORS = [getattr(numcodecs, name)() for name in ("Zstd", "Blosc", "LZ4", "GZip", "Zlib", "BZ2", "LZMA")]


def v3_compressors():
    known = [ZstdCodec(), ZstdCodec(checksum=True), BloscCodec(), GzipCodec(), Crc32cCodec(), wrapped.LZ4()]
    return st.lists(
        st.sampled_from([*known, wrapped.Zlib(), wrapped.Adler32(), wrapped.Shuffle(elementsize=1)]), max_size=2
    )


@st.composite
def written(draw, folder, dtypes=NUMBERS, shapes=None, chunk_shapes=None):
    """An array that zarr-python has stored in some way, with some of its chunks unwritten."""
    values = draw(arrays(dtypes, shapes))
    any_chunks = st.tuples(*(st.integers(1, 4) | st.just(length or 1) for length in values.shape))
    chunks = draw(any_chunks if chunk_shapes is None else chunk_shapes)
    options = {"shape": values.shape, "dtype": values.dtype, "chunks": chunks, "zarr_format": draw(st.integers(2, 3))}
    separator = draw(st.sampled_from("./"))
    if options["zarr_format"] == 2:
        filters = [numcodecs.Shuffle(1), numcodecs.CRC32()] + [numcodecs.Delta(values.dtype)] * (
            values.dtype.kind == "i"
        )
        options |= {
            "order": draw(st.sampled_from("CF")),
            "compressors": draw(st.sampled_from([None, *V2_COMPRESSORS])),
            "filters": draw(st.lists(st.sampled_from(filters), max_size=1)) or None,
            "chunk_key_encoding": {"name": "v2", "separator": separator},
            "fill_value": draw(st.sampled_from([None, 1])),
        }
    else:
        orders = draw(st.lists(st.permutations(range(values.ndim)), max_size=2))
        for_zarr_python = [wrapped.Delta(dtype=values.dtype.name)] * (values.dtype.kind == "u" and values.ndim == 1)
        options |= {
            "filters": [TransposeCodec(order=order) for order in orders] + for_zarr_python,
            "serializer": BytesCodec(endian=draw(st.sampled_from(["little", "big"]))),
            "compressors": draw(v3_compressors()),
            "chunk_key_encoding": {"name": draw(st.sampled_from(["default", "v2"])), "separator": separator},
            "fill_value": np.nan if values.dtype.kind == "f" else 1,
        }
        if values.ndim and draw(st.booleans()):
            shape = tuple(length * draw(st.integers(1, 3)) for length in chunks)
            options["shards"] = {"shape": shape, "index_location": draw(st.sampled_from(["start", "end"]))}
    array = zarr.create_array(fresh(folder) / "a.zarr", **options)
    part = draw(st.just(...) | regions(values.shape)) if values.size else ...
    array[part] = values[part]
    return str(array.store.root), np.asarray(zarr.open_array(array.store.root)[...], array.dtype)


def same(actual, expected):
    assert actual.dtype.newbyteorder("=") == expected.dtype.newbyteorder("=")
    np.testing.assert_array_equal(actual, expected)


@seeded(120)
@given(data=st.data())
def test_any_region_has_the_values_of_zarr_python(tmp_path, data):
    path, expected = data.draw(written(tmp_path))
    with closing(open_source("zarr", path, {})) as source:
        if not expected.size:
            assert source.locate(()).layout.shape == expected.shape
            return
        same(read_located(source), expected)
        for region in data.draw(st.lists(regions(expected.shape), max_size=3)):
            source.prefetch((), [region])
            same(read_located(source, (), region), expected[(*region, ...)])
        if expected.ndim:
            others = data.draw(regions(expected.shape[1:]))
            rows = np.array(sorted(data.draw(st.sets(st.integers(0, len(expected) - 1), min_size=1))))
            same(source.read_rows((), rows, others), expected[:, *others][rows])


@seeded(3)
@given(data=st.data())
def test_every_route_has_the_values_of_zarr_python(tmp_path, address, data):
    kinds = npst.integer_dtypes() | npst.floating_dtypes(), st.just((9, 9, 8))  # too large to be kept in the index
    fields, expected = {}, {}
    for number, chunks in enumerate([(1, 9, 8), (2, 9, 8), (4, 5, 8)]):
        path, values = data.draw(written(tmp_path, *kinds, st.just(chunks)))
        field, names = ld.zarr(path), [f"{cut}{number}" for cut in ("rows", "windows", "parts")]
        fields.update(zip(names, [field[2:].rows(), field.windows(3, stride=1), field[:7, ::2].rows()], strict=True))
        windows = [values[at : at + 3] for at in range(7)]
        expected.update(zip(names, [list(values[2:]), windows, list(values[:7, ::2])], strict=True))
    check(dataset := ld.dataset(**fields), address, **expected)
    for shuffle, cache in (True, False), ("blocks", True):
        options = {"shuffle": shuffle, "seed": 1, "framework": "numpy"}
        with ld.Loader(dataset, 3, address=address, cache=cache, **options) as loader:
            assert_same(list(loader), list(ld.Loader(dataset, 3, num_workers=0, **options)))


def nested(**options):
    return ShardingCodec(chunk_shape=(2, 20), codecs=[ShardingCodec(chunk_shape=(1, 10))], **options)


UNUSUAL = {
    "nested shards": lambda: {"serializer": nested(), "compressors": None},
    "compressed shards": lambda: {"serializer": ShardingCodec(chunk_shape=(2, 20)), "compressors": GzipCodec()},
    "transposed shards": lambda: {
        "filters": [TransposeCodec(order=(1, 0))],
        "serializer": ShardingCodec(chunk_shape=(2, 2)),
        "compressors": None,
    },
    # These are left to zarr-python.
    "filtered shards": lambda: {
        "filters": [wrapped.BitRound(keepbits=20)],
        "serializer": ShardingCodec(chunk_shape=(2, 20)),
        "compressors": None,
    },
    "filter": lambda: {"filters": [wrapped.Delta(dtype="f4")], "shards": (8, 40)},
}


@pytest.mark.parametrize("layout", UNUSUAL)
def test_unusual_layouts_are_read_and_leave_no_thread(tmp_path, address, layout):
    array = zarr.create_array(
        tmp_path / "a", shape=VALUES.shape, dtype="f4", chunks=(4, 40), fill_value=7, **UNUSUAL[layout]()
    )
    array[1:7, :30] = VALUES[1:7, :30]
    expected, threads, data = array[...], threading.enumerate(), ld.dataset(x=ld.zarr(tmp_path / "a").rows())
    check(data, address if layout == "filter" else None, x=list(expected))
    assert threading.enumerate() == threads

    async def as_in_a_notebook():
        return ld.dataset(x=ld.zarr(tmp_path / "a"))[0]["x"]

    assert_same(asyncio.run(as_in_a_notebook()), expected)


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"shards": (8, 40)}, {"compressors": BloscCodec()}])
def test_usual_layouts_do_without_zarr_python(tmp_path, monkeypatch, options):
    values = np.where(np.isin(np.arange(12) // 2, [1, 4, 5])[:, None], 7, VALUES)  # those chunks stay unwritten
    zarr.create_array(tmp_path / "a", data=values, chunks=(2, 40), fill_value=7, **options)
    monkeypatch.delattr(codecs, "_zarr_python_decoder")
    check(ld.dataset(x=ld.zarr(tmp_path / "a").rows()), None, x=list(values))


STRUCTURED = np.array([(1, 2.5), (3, 4.5), (5, 6.5)], [("a", "i2"), ("b", "f8")])
OTHER_TYPES = {
    "times": np.array(["2020-01-01", "NaT", "1900-03-04"], "M8[s]"),
    "durations": np.array([1, -2, 3], "m8[ms]"),
    "fixed text": np.array(["a", "größer", ""]),
    "fixed bytes": np.array([b"a", b"bcd", b""]),
    "structured": STRUCTURED,
    "text": np.array(["a", "größer", ""], object),
    "bytes": np.array([b"a", b"b\0", b""], object),
}


@pytest.mark.parametrize("version", [2, 3])
def test_times_text_and_structures(tmp_path, address, version):
    group, dtypes = zarr.create_group(tmp_path, zarr_format=version), {"text": str, "bytes": VariableLengthBytes()}
    for name, values in OTHER_TYPES.items():
        group.create_array(name, shape=(7,), chunks=(2,), dtype=dtypes.get(name, values.dtype))[:3] = values
    data = ld.dataset(**{name: ld.zarr(tmp_path, name).rows() for name in OTHER_TYPES})
    check(data, address, **{name: list(group[name][...]) for name in OTHER_TYPES})


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("fill", ["NaN", "-Infinity", "0x3fc00000", 2])
def test_fill_values(tmp_path, fill):
    zarr.create_array(tmp_path / "a", shape=(2, 40), dtype="f4")
    edit(tmp_path / "a/zarr.json", fill_value=fill)
    check(ld.dataset(x=ld.zarr(tmp_path / "a")), None, x=[zarr.open_array(tmp_path / "a")[...]])


def test_zstandard_frames_that_declare_no_size_or_follow_one_another(tmp_path):
    zarr.create_array(tmp_path / "a", data=VALUES, chunks=(6, 40))
    raw, compress = VALUES[:6].tobytes(), numcodecs.Zstd().encode
    streamed = b"\x28\xb5\x2f\xfd\x00\x58" + (len(raw) << 3 | 1).to_bytes(3, "little") + raw  # one uncompressed block
    (tmp_path / "a/c/0/0").write_bytes(streamed)
    (tmp_path / "a/c/1/0").write_bytes(compress(VALUES[6:8]) + compress(VALUES[8:]))
    check(ld.dataset(x=ld.zarr(tmp_path / "a")), None, x=[VALUES])


@pytest.fixture(params=[2, 3])
def years(request, tmp_path):
    for year in 1999, 2000:
        group = zarr.create_group(tmp_path / f"{year}.zarr", zarr_format=request.param)
        for number, name in enumerate(["rain", "wind", "more/snow"]):
            group.create_array(name, data=VALUES + year + number, chunks=(5, 16))
    return tmp_path


def test_paths_and_keys_may_be_patterns(years, address):
    def expected(*numbers):
        return [VALUES + year + number for year in (1999, 2000) for number in numbers]

    check(ld.dataset(x=ld.zarr("{year}.zarr", "{name}"), root=years), None, x=expected(0, 1))
    check(ld.dataset(x=ld.zarr("*", "**/s*"), root=years), None, x=expected(2))
    check(ld.dataset(x=ld.zarr("{year}.zarr/more/snow"), root=years), None, x=expected(2))
    check(ld.dataset(x=ld.zarr("1999.zarr/", "rain"), root=years), None, x=expected(0)[:1])
    listed = ld.dataset(
        {"year": [1999, 1], "name": ["wind"] * 2}, x=ld.zarr("{year}.zarr", "{name}", missing=0), root=years
    )
    check(listed, address, x=[VALUES + 2000, VALUES * 0])


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("", "a group that holds more; rain; wind"),
        ("more", "a group that holds more/snow"),
        ("rain/0", "'rain' is an array"),
        ("../2000.zarr/rain", "cannot lead upwards"),
    ],
)
def test_what_is_no_array_is_not_taken_for_absent(years, key, cause):
    refused(ld.dataset(x=ld.zarr("1999.zarr", key, missing=0), root=years), None, "1999.zarr", cause)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_store_may_lie_in_an_archive(years, address, caplog):
    zarr.open_group(years / "1999.zarr").create_array("label", data=np.arange(12))
    shutil.make_archive(years / "top.zarr", "zip", years / "1999.zarr")
    shutil.make_archive(years / "all", "tar", years, "1999.zarr")
    with zarr.storage.ZipStore(years / "own.zarr.zip", mode="w") as store:
        group = zarr.create_group(store)
        group.create_array("rain", data=VALUES + 1999, chunks=(1, 40), shards=(8, 40))
        group.create_array("label", data=np.arange(12))
    for path, count, where in ("{name}.zarr.zip", 2, address), ("all.tar/{year}.zarr", 1, None):
        data = ld.dataset(x=ld.zarr(path, "rain").rows(), y=ld.zarr(path, "label").rows(), root=years)
        check(data, where, x=list(VALUES + 1999) * count, y=list(np.arange(12)) * count)
    assert not caplog.text
    refused(ld.dataset(x=ld.zarr("all.tar", "rain"), root=years), None, "not a Zarr store", "it holds 1999.zarr")


def test_an_absent_key_names_the_others(years):
    refused(ld.dataset(x=ld.zarr("1999.zarr", "hail"), root=years), None, "keys include more, rain, wind")


def test_a_copy_without_metadata_is_not_passed_over(years):
    for path in [*years.glob("2000.zarr/rain/.z*"), *years.glob("2000.zarr/rain/zarr.json")]:
        path.unlink()
    refused(ld.dataset(x=ld.zarr("{year}.zarr", "rain", missing=0).rows(), root=years), None, "hidden files")
    (years / "2001.zarr").mkdir()
    refused(ld.dataset(x=ld.zarr("{year}.zarr", "wind").rows(), root=years), None, "2001.zarr", "not a Zarr store")


ENCODINGS = {
    "packed": {"dtype": "i2", "scale_factor": 0.5, "add_offset": 10.0, "_FillValue": -32767},
    "single": {"dtype": "i2", "scale_factor": np.float32(0.25), "_FillValue": 0},
    "marked": {"_FillValue": -9999.5},
    "missing": {"dtype": "i4", "missing_value": -1},
    "unsigned": {"dtype": "i2", "_Unsigned": "true", "_FillValue": -1},
    "plain": {},
}


def weather(path, version, *, consolidated=False):
    values = np.where(VALUES % 7 == 3, np.nan, VALUES)
    variables = dict.fromkeys(ENCODINGS, (("time", "x"), values)) | {"count": (("time", "x"), VALUES.astype("i4"))}
    encoding = {name: options | {"chunks": (5, 16)} for name, options in ENCODINGS.items()}
    dataset = xr.Dataset(variables, {"station": ("time", np.array([f"s{n}" for n in range(12)], object))})
    dataset.to_zarr(path, zarr_format=version, consolidated=consolidated, encoding=encoding)


@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.parametrize("version", [2, 3])
def test_the_stores_of_xarray(tmp_path, address, version, consolidated):
    weather(path := tmp_path / "w.zarr", version, consolidated=consolidated)
    for unpack in False, True:
        expected = xr.open_zarr(path, consolidated=consolidated, mask_and_scale=unpack, chunks=None)
        data = ld.dataset(**{name: ld.zarr(path, name, unpack=unpack).rows() for name in expected.variables})
        check(
            data,
            address if unpack and consolidated else None,
            **{name: list(variable.values) for name, variable in expected.variables.items()},
        )


@pytest.mark.parametrize("version", [2, 3])
def test_a_packed_array_warns_unless_unpack_is_given(tmp_path, caplog, version):
    weather(path := tmp_path / "w.zarr", version)
    zarr.open_group(path).create_array("zeros", data=VALUES, fill_value=0)
    for field in ld.zarr(path, "plain"), ld.zarr(path, "count"), ld.zarr(path, "packed", unpack=False):
        assert len(ld.dataset(x=field)) == 1
    for unpack in None, True:
        assert_same(ld.dataset(x=ld.zarr(path, "zeros", unpack=unpack))[0]["x"], VALUES)
    assert not caplog.text
    for key, changes in ("packed", "scale_factor, add_offset, _FillValue"), ("marked", "_FillValue"):
        assert_same(ld.dataset(x=ld.zarr(path, key))[0]["x"], zarr.open_array(path / key)[...])
        assert f"key '{key}': it arrives as stored, without regard to its {changes}." in caplog.text


READ_AND_REPORT = """
import multiprocessing, sys, psutil, loaderd as ld
if sys.argv[1] != "None":
    multiprocessing.set_start_method(sys.argv[1])
value = ld.dataset(x=ld.zarr("data.zarr").rows())[99]["x"][0]
print(value, multiprocessing.get_start_method(allow_none=True), psutil.Process().children())
"""


@pytest.mark.parametrize("method", ["None", "spawn"])
def test_blosc_starts_no_process_and_leaves_the_start_method_alone(tmp_path, method):
    zarr.create_array(tmp_path / "data.zarr", data=np.arange(10_000).reshape(100, 100), compressors=BloscCodec())
    printed = subprocess.check_output([sys.executable, "-c", READ_AND_REPORT, method], cwd=tmp_path, text=True)
    assert printed == f"9900 {method} []\n"
