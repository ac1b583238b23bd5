"""What netCDF, MATLAB, pandas and AnnData store arrives as it is meant, or else with a warning or an error."""

import h5py
import numpy as np
import pytest

import loaderd as ld
from every_route import check, refused
from formats.located import load
from loaderd.formats.opening import opened

COUNTS = np.arange(-120, 120, dtype="i2").reshape(6, 40)  # too wide for the index to hold
NAN = np.nan
f4, f8 = np.float32, np.float64


def write(path, array=COUNTS, storage=None, **attributes):
    with h5py.File(path, "a") as file:
        file.create_dataset("x", data=array, **storage or {}).attrs.update(attributes)


def field(folder, key="x", **keywords):
    return ld.dataset(x=ld.h5("a.h5", key, **keywords), root=folder)


def warnings_of(dataset, caplog):
    caplog.clear()
    len(dataset)
    return [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize(
    ("stored", "attributes", "dtype", "expected"),
    [
        (">i2", {"scale_factor": [f4(0.5)], "add_offset": [f4(10)], "_FillValue": [np.int16(-1)]}, "f4", [NAN, 10, 12]),
        ("i2", {"scale_factor": f8(0.5), "add_offset": f8(10)}, "f8", [9.5, 10, 12]),
        ("i4", {"scale_factor": f4(0.5), "add_offset": f4(10)}, "f8", [9.5, 10, 12]),
        ("i2", {"scale_factor": f4(0.5)}, "f4", [-0.5, 0, 2]),
        ("i2", {"add_offset": f4(10)}, "f8", [9, 10, 14]),
        ("i1", {"scale_factor": np.int8(100)}, "f8", [-100, 0, 400]),
        ("i2", {"_FillValue": 0}, "f4", [-1, NAN, 4]),
        ("i4", {"_FillValue": 0, "missing_value": [4, 5]}, "f8", [-1, NAN, NAN]),
        ("f4", {"missing_value": -1.0}, "f4", [NAN, 0, 4]),
        ("i1", {"_Unsigned": np.bytes_("true")}, "u1", [255, 0, 4]),
        ("i1", {"_Unsigned": "true", "scale_factor": f4(2)}, "f4", [510, 0, 8]),
        ("i1", {"_Unsigned": "true", "_FillValue": np.int8(-1)}, "f4", [NAN, 0, 4]),
        ("i1", {"_Unsigned": "true", "missing_value": 255}, "f4", [NAN, 0, 4]),
        ("f4", {"missing_value": np.bytes_("-1.e0")}, "f4", [NAN, 0, 4]),
        ("i2", {"missing_value": ["-1", "4"]}, "f4", [NAN, 0, NAN]),
        ("i2", {"missing_value": "none"}, "i2", [-1, 0, 4]),
        ("i2", {"units": "K", "_FillValue": NAN}, "i2", [-1, 0, 4]),
    ],
)
def test_unpacked_values_and_types(tmp_path, stored, attributes, dtype, expected):
    write(tmp_path / "a.h5", np.array([-1, 0, 4], stored), **attributes)
    found = load("h5", tmp_path / "a.h5", ("x",), unpack=True)
    assert found.dtype == dtype and np.array_equal(found, expected, equal_nan=True)


@pytest.mark.parametrize("storage", [{}, {"chunks": (4, 7)}, {"compression": "gzip"}, {"compression": "lzf"}])
def test_each_file_is_unpacked_by_its_own_attributes(tmp_path, address, caplog, storage):
    meant = []
    for number, scale in enumerate((0.5, 0.25)):
        write(tmp_path / f"{number}.nc", storage=storage, scale_factor=scale, add_offset=300.0, _FillValue=7)
        meant.append(np.where(COUNTS == 7, NAN, COUNTS * scale + 300))
    meant, x = np.concatenate(meant), ld.h5("{n}.nc", "x", unpack=True)
    fields = {
        "x": x.rows(),
        "picked": x[:, [7, 3]].rows(),
        "single": ld.h5("{n}.nc", "x", unpack=True, dtype="f4").rows(),
        "stored": ld.h5("{n}.nc", "x", unpack=False).rows(),
    }
    expected = {"x": meant, "picked": meant[:, [7, 3]], "single": meant.astype("f4"), "stored": np.tile(COUNTS, (2, 1))}
    check(ld.dataset(root=tmp_path, **fields), address, **{name: list(rows) for name, rows in expected.items()})
    check(ld.dataset(x=x.windows(3, stride=3), root=tmp_path), None, x=np.split(meant, 4))
    assert not caplog.records


def test_a_row_of_packed_contiguous_numbers_is_prefetched_alone(tmp_path):
    write(tmp_path / "a.h5", scale_factor=2.0)
    with opened("h5", str(tmp_path / "a.h5"), {"unpack": True}) as source:
        [(offset, size)] = source.stored_ranges(("x",), (slice(2, 3, 1), slice(0, 40, 1)))
        assert source.file.read(offset, size) == COUNTS[2].tobytes()


@pytest.mark.parametrize(
    ("attributes", "word"),
    [
        ({"scale_factor": 0.5, "add_offset": 0.0}, "its scale_factor."),
        ({"_FillValue": 0}, "its _FillValue."),
        ({"missing_value": -9999}, "its missing_value."),
        ({"missing_value": "-9999"}, "its missing_value."),
        ({"missing_value": "below -99"}, "not a number"),
        ({"_Unsigned": "true"}, "its _Unsigned."),
        ({"scale_factor": "half"}, "not one number"),
        ({"MATLAB_class": np.bytes_("char")}, "MATLAB text"),
        ({"PSEUDOATOM": np.bytes_("object")}, "pickles"),
        ({"scale_factor": 1.0, "add_offset": 0.0, "_FillValue": NAN, "units": "K", "NAME": 3}, None),
    ],
)
def test_stored_numbers_come_with_one_warning(tmp_path, caplog, attributes, word):
    for number in range(2):
        write(tmp_path / f"{number}.nc", **attributes)
    dataset = ld.dataset(x=ld.h5("{n}.nc", "x"), root=tmp_path)
    said = warnings_of(dataset, caplog)
    assert [word in text and "unpack=" in text for text in said] == [True] * bool(word)
    check(dataset, None, x=[COUNTS] * 2)
    assert not warnings_of(ld.dataset(x=ld.h5("{n}.nc", "x", unpack=False), root=tmp_path), caplog)


def test_packing_that_cannot_be_applied(tmp_path, caplog):
    write(tmp_path / "b.h5", scale_factor=0.5)
    write(tmp_path / "a.h5", scale_factor=[1.0, 2.0])
    (layout := h5py.VirtualLayout(COUNTS.shape, "i2"))[:] = h5py.VirtualSource("b.h5", "x", COUNTS.shape)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file.create_virtual_dataset("bare", layout)
        file.create_virtual_dataset("alike", layout).attrs["scale_factor"] = [0.5]
        file["linked"] = h5py.ExternalLink("b.h5", "x")
    refused(field(tmp_path, unpack=True), None, "scale_factor is not one number")
    refused(field(tmp_path, "bare", unpack=True), None, "b.h5 has its own scale_factor")
    assert "b.h5 has its own scale_factor" in warnings_of(field(tmp_path, "bare"), caplog)[0]
    for key in "alike", "linked":
        check(field(tmp_path, key, unpack=True), None, x=[COUNTS / 2])


def test_matlabs_empty_arrays(tmp_path, address):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, kind, size in ("a", "single", [0, 3]), ("b", "canonical empty", [0, 0]), ("c", "int16", [2, 0, 4]):
            file[name] = np.array(size, "u8")
            file[name].attrs.update(MATLAB_class=np.bytes_(kind), MATLAB_empty=np.uint8(1))
        file["full"] = COUNTS
        file["cells"] = np.array([file[name].ref for name in ("a", "b", "c", "full")], h5py.ref_dtype)
    expected = [np.empty((3, 0), "f4"), np.empty((0, 0)), np.empty((4, 0, 2), "i2"), COUNTS]
    check(ld.dataset({"key": ["a", "b", "c", "full"]}, x=ld.h5("a.h5", "{key}"), root=tmp_path), address, x=expected)
    check(ld.dataset(x=ld.h5("a.h5", "cells").rows(), root=tmp_path), address, x=expected)


@pytest.mark.parametrize(
    ("attributes", "word"),
    [
        ({"MATLAB_class": np.bytes_("string"), "MATLAB_object_decode": 3}, "object of class string"),
        ({"value_type": "float64", "shape": np.bytes_("(I0\ntp0\n.")}, "pandas"),
    ],
)
def test_numbers_that_only_stand_in_for_a_value(tmp_path, attributes, word):
    write(tmp_path / "a.h5", **attributes)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["cells"] = np.array([file["x"].ref], h5py.ref_dtype)
    refused(field(tmp_path), None, word)
    refused(field(tmp_path, "cells"), None, word)
    check(field(tmp_path, unpack=False), None, x=[COUNTS])


@pytest.mark.parametrize("shape", [(2, 3), "2x3"])
def test_attributes_that_are_only_named_as_pandas_names_them(tmp_path, shape):
    write(tmp_path / "a.h5", value_type="counts", shape=shape)
    check(field(tmp_path), None, x=[COUNTS])


@pytest.mark.parametrize(
    ("attributes", "word"), [({"MATLAB_sparse": 3}, "sparse"), ({"encoding-type": "categorical"}, "codes")]
)
def test_a_variable_in_parts_is_not_absent(tmp_path, caplog, attributes, word):
    write(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file.create_group("parts").attrs.update(attributes)
    refused(field(tmp_path, "parts", missing=0), None, word)
    dataset = field(tmp_path, "{name}")
    assert word in warnings_of(dataset, caplog)[0]
    check(dataset, None, x=[COUNTS])


def test_a_netcdf_dimension_is_no_variable(tmp_path, caplog):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in "time", "x":
            dimension = file.create_dataset(name, (6,), ">f4")
            dimension.make_scale("This is a netCDF dimension but not a netCDF variable.         6")
        file["_nc4_non_coord_x"] = COUNTS
    refused(field(tmp_path, "time"), None, "dimension without a variable")
    for key in "x", "{name}":
        check(field(tmp_path, key), None, x=[COUNTS])
    assert not caplog.records


@pytest.mark.parametrize("is_netcdf", [True, False])
def test_a_variable_that_ends_before_its_unlimited_dimension_is_warned_of(tmp_path, caplog, is_netcdf):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        (time := file.create_dataset("time", data=[0, 1], maxshape=(None,))).make_scale("time")
        time.attrs.update({"_Netcdf4Dimid": 0} if is_netcdf else {})
        file.create_dataset("x", data=COUNTS[:4], maxshape=(None, 40)).dims[0].attach_scale(time)
        file.create_dataset("whole", data=COUNTS.T, maxshape=(40, None)).dims[1].attach_scale(time)
    for key, words in ("x", "only 4 of the 6 steps"), ("time", "only 2 of the 6 steps"):
        assert [words in text for text in warnings_of(field(tmp_path, key), caplog)] == [True] * is_netcdf
    assert not warnings_of(field(tmp_path, "whole"), caplog) + warnings_of(field(tmp_path, unpack=False), caplog)
