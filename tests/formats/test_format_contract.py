"""What every format must do, on every store. To add one, give it a writer in CASES."""

import builtins
import gzip
import json
import os
import pickle
import shutil
import sys
from contextlib import closing
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import soundfile
import zarr
from click.testing import CliRunner
from PIL import Image

import loaderd as ld
from every_route import assert_same, check, refused
from formats.columns import write_arrow, write_parquet
from formats.located import read_located
from loaderd.cli import main
from loaderd.cli._inspection.report import report
from loaderd.cli._inspection.surveying.survey import survey
from loaderd.formats.opening import open_source
from loaderd.formats.registry import (
    FORMATS,
    MAGIC_BYTES,
    format_beginning_with,
    format_with_extension,
    is_folder_format,
)
from loaderd.protocol.declaration import FileField
from loaderd.storage.registry import open_file, store_for
from loaderd_client.field_operations import Field
from storage.memory_store import upload
from storage.packing import KINDS, pack_folder
from support import REPOSITORY, Served

PIXELS = np.random.default_rng(0).integers(256, size=(4, 5, 40, 3), dtype=np.uint8)  # for each file
SOUNDS = (PIXELS.reshape(4, 2, -1) / 256).astype("float32")


class Case(NamedTuple):
    extension: str
    write: object  # given a path and that file's values
    field: object  # given a pattern
    values: np.ndarray = PIXELS


def write_h5(**options):
    def write(path, values):
        with h5py.File(path, "w") as file:
            file.create_dataset("group/x", data=values, **options)

    return write


def write_pt(path, values):
    import torch

    torch.save({"x": torch.from_numpy(values)}, path)


def write_zarr(**options):
    return lambda path, values: zarr.create_group(path, zarr_format=3 if "shards" in options else 2).create_array(
        "group/x", data=values, chunks=(2, 40, 3), **options
    )


def write_sound(subtype):
    return lambda path, values: soundfile.write(path, values.T, 8000, subtype)


def write_column(write, **options):
    type = pa.list_(pa.list_(pa.uint8(), 3))
    return lambda path, values: write(path, pa.table({"x": pa.array(values.tolist(), type)}), **options)


def pickled(values):
    return pickle.dumps({"x": values})


def shard(path):
    return Field(FileField("shard", path, (), {"type": "|u1", "shape": PIXELS.shape[2:]}, None, None))


def keyed(function, key="x"):
    return lambda path: function(path, key)


CASES = {
    "npy": Case(".npy", np.save, ld.npy),
    "npz": Case(".npz", lambda path, values: np.savez(path, x=values), keyed(ld.npz)),
    "npz compressed": Case(".npz", lambda path, values: np.savez_compressed(path, x=values), keyed(ld.npz)),
    "h5": Case(".h5", write_h5(), keyed(ld.h5, "group/x")),
    "h5 gzip": Case(".h5", write_h5(chunks=(2, 40, 3), compression="gzip"), keyed(ld.h5, "group/x")),
    "h5 lzf": Case(".h5", write_h5(compression="lzf"), keyed(ld.h5, "group/x")),
    "pickle": Case(".pkl", lambda path, values: path.write_bytes(pickled(values)), keyed(ld.pickle)),
    "pickle gzip": Case(
        ".pkl", lambda path, values: path.write_bytes(gzip.compress(pickled(values))), keyed(ld.pickle)
    ),
    "pt": Case(".pt", write_pt, keyed(ld.pt)),
    "safetensors": Case(
        ".safetensors", lambda path, values: safetensors.numpy.save_file({"x": values}, path), keyed(ld.safetensors)
    ),
    "parquet": Case(".parquet", write_column(write_parquet, groups=[2, 3]), keyed(ld.parquet)),
    "arrow": Case(".arrow", write_column(write_arrow), keyed(ld.arrow)),
    "arrow stream": Case(".arrow", write_column(write_arrow, groups=[2, 3], stream=True), keyed(ld.arrow)),
    "json": Case(
        ".json",
        lambda path, values: path.write_text(json.dumps({"x": values.tolist()})),
        keyed(ld.json),
        PIXELS.astype("int64"),
    ),
    "raw": Case(".bin", lambda path, values: values.tofile(path), lambda path: ld.raw(path, "u1", PIXELS.shape[2:])),
    "audio": Case(".wav", write_sound("FLOAT"), ld.audio, SOUNDS),
    "audio flac": Case(".flac", write_sound("PCM_16"), ld.audio, SOUNDS),
    "image": Case(".png", lambda path, values: Image.fromarray(values).save(path), ld.image),
    "image tiff": Case(
        ".tif", lambda path, values: Image.fromarray(values).save(path, compression="tiff_lzw"), ld.image
    ),
    "zarr 2": Case(".zarr", write_zarr(), keyed(ld.zarr, "group/x")),
    "zarr 3": Case(".zarr", write_zarr(shards=(4, 40, 3)), keyed(ld.zarr, "group/x")),
    "shard": Case(".npy", np.save, shard),
}
WITHOUT_ARRAYS = {
    "jsonl": (ld.jsonl("{n}.txt").rows(), [1, 2, 3]),
    "text": (ld.text("{n}.txt"), ["1\n2", "3"]),
    "binary": (ld.binary("{n}.txt"), [b"1\n2\n", b"3"]),
}


@pytest.fixture(params=CASES)
def case(request, folder):
    """A case whose files have been written."""
    case = CASES[request.param]
    for number, values in enumerate(case.values):
        case.write(folder / f"{number}{case.extension}", values)
    return case


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture(params=["local", "memory"])
def publish(request, folder, monkeypatch):
    """Returns a function that puts the folder's files into a store, and returns their root there."""
    if request.param in KINDS:
        return lambda: str(pack_folder(folder, request.param))
    return {"local": lambda: str(folder), "memory": lambda: upload(folder, monkeypatch)}[request.param]


def dataset_at(root, count, **fields):
    """Plain HTTP cannot list, so there a table names the files."""
    return ld.dataset({"n": list(range(count))} if root.startswith("http") else None, **fields, root=root)


def field_of(case):
    return case.field("{n}" + case.extension)


def file_of(path):
    """The file itself or, where a format's paths are folders, the largest file of data in it."""
    if path.is_file():
        return path
    return max((each for each in path.rglob("[0-9]*") if each.is_file()), key=os.path.getsize)


def test_every_format_is_tested_here():
    assert {field_of(case).spec.format for case in CASES.values()} | WITHOUT_ARRAYS.keys() == FORMATS.keys()


@pytest.mark.parametrize("format", WITHOUT_ARRAYS)
def test_formats_without_arrays_read_from_every_store(format, folder, publish):
    field, values = WITHOUT_ARRAYS[format]
    (folder / "0.txt").write_bytes(b"1\n2\n")
    (folder / "1.txt").write_bytes(b"3")
    data = dataset_at(publish(), 2, x=field)
    check(data, None, x=values)
    with ld.Loader(data, 3, output="x", framework="numpy", num_workers=1) as loader:
        assert_same([value for batch in loader for value in batch], values)


@pytest.mark.parametrize("publish", ["local", "memory", *KINDS], indirect=True)
def test_every_route_gives_the_stored_values(case, folder, publish, address):
    (folder / "labels.csv").write_text("n,label\n" + "".join(f"{n},{10 + n}\n" for n in range(4)))
    root, field = publish(), field_of(case)
    whole = ld.dataset("labels.csv", x=field, y=ld.column("label", dtype="int64"), root=root)
    rows = dataset_at(root, 4, x=field.rows())
    check(whole, None, x=list(case.values), y=list(np.arange(10, 14)))
    check(rows, None, x=list(np.concatenate(case.values)))
    workers = {"address": address} if root.endswith(tuple(KINDS)) else {"num_workers": 1}  # which is slower to start
    for data, shuffle in ((whole, True), (rows, "blocks")):
        options = {"shuffle": shuffle, "seed": 1, "framework": "numpy"}
        expected = list(ld.Loader(data, 3, num_workers=0, **options))
        with ld.Loader(data, 3, **workers, **options) as loader:
            assert_same(list(loader), expected)


def test_a_source_keeps_what_locate_promises(case, publish):
    spec, path = field_of(case).spec, f"{publish()}/1{case.extension}"
    with closing(open_source(spec.format, path, spec.options)) as source:
        assert_same(np.ascontiguousarray(read_located(source, spec.key)), case.values[1])
        region = tuple(slice(1, length, 2) for length in case.values[1].shape)
        assert_same(np.ascontiguousarray(read_located(source, spec.key, region)), case.values[1][region])
        for depth, name in enumerate(spec.key):
            if store_for(path).can_list or not is_folder_format(spec.format):
                assert name in source.children(spec.key[:depth])
            assert source.locate((*spec.key[:depth], "absent")) is None


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "empty"),
        (lambda content: content[: len(content) // 2 + 1], ""),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
    ids=["empty", "truncated", "pointer"],
)
def test_a_damaged_file_is_named(case, folder, publish, damage, cause):
    (file := file_of(path := folder / f"2{case.extension}")).write_bytes(damage(file.read_bytes()))
    root = publish()
    assert refused(dataset_at(root, 4, x=field_of(case)), None, cause).path == f"{root}/{path.name}"


def test_the_registry_recognises_the_files(case, folder):
    name = field_of(case).spec.format
    stored_as = "npy" if name == "shard" else name
    with open_file(str(file_of(folder / f"0{case.extension}"))) as file:
        assert format_beginning_with(file.read(0, MAGIC_BYTES)) in (stored_as, None)
    if FORMATS[name].extensions:
        assert format_with_extension(case.extension) == name
        assert f"=ld.{name}(" in CliRunner().invoke(main, ["inspect", str(folder)]).output


def test_only_storage_touches_the_files(case, folder, monkeypatch):
    callers = set()

    def noting(real):
        def call(path, *arguments, **keywords):
            frame = sys._getframe(1)
            while frame and not frame.f_globals["__name__"].startswith("loaderd"):
                frame = frame.f_back
            if frame and str(path).startswith(str(folder)):
                callers.add(frame.f_globals["__name__"].split(".")[1])
            return real(path, *arguments, **keywords)

        return call

    for owner, name in [(builtins, "open"), *((os, name) for name in ("open", "stat", "lstat", "scandir", "listdir"))]:
        monkeypatch.setattr(owner, name, noting(getattr(owner, name)))
    check(ld.dataset(x=field_of(case), root=folder), None, x=list(case.values))
    refused(ld.dataset(x=case.field("absent/{n}"), root=folder), None, "no file matches")
    assert list(report(survey(str(folder))))
    assert callers == {"storage"}


@pytest.mark.parametrize("publish", ["memory"], indirect=True)
@pytest.mark.parametrize("kind", ["link", "virtual", "external"])
def test_hdf5_that_draws_on_other_files_is_refused_where_it_would_read_zeros(folder, publish, kind):
    write_h5()(folder / "other.h5", PIXELS)
    with h5py.File(folder / "main.h5", "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink("other.h5", "group/x")
        elif kind == "virtual":
            (layout := h5py.VirtualLayout(PIXELS.shape, "u1"))[:] = h5py.VirtualSource(
                "other.h5", "group/x", PIXELS.shape
            )
            file.create_virtual_dataset("x", layout)
        else:
            file.create_dataset("x", data=PIXELS, external=[(folder / "bytes", 0, PIXELS.nbytes)])
    refused(ld.dataset(x=ld.h5("main.h5", "x"), root=publish()), None, "only in local files")


TOY = '''
"""Toy files: "TOYTOY", the length of a row in one byte, and then rows of bytes."""

import numpy as np

from loaderd.arrays.layout import Layout
from loaderd.formats.source import Source


class ToySource(Source):
    def open(self):
        if not (header := self.file.read(0, 7)).startswith(b"TOYTOY"):
            raise ValueError("it does not begin like one")
        self._width = header[6]

    def locate(self, key):
        return self.plain(Layout(np.dtype("u1"), ((self.file.stat.size - 7) // self._width, self._width)), 7)
'''
TOY_ENTRY = """    "toy": Format("toy:ToySource", "a toy file", ".toy", (b"TOYTOY",)),\n"""


def test_a_new_format_takes_one_file_and_one_line(tmp_path, folder):
    formats = shutil.copytree(REPOSITORY / "loaderd", tmp_path / "code/loaderd") / "formats"
    (formats / "toy.py").write_text(TOY)
    registry = formats / "registry.py"
    registry.write_text(registry.read_text().replace("FORMATS = {\n", "FORMATS = {\n" + TOY_ENTRY))
    rows = PIXELS.reshape(4, -1, 120)
    for number, values in enumerate(rows):
        (folder / f"{number}.toy").write_bytes(b"TOYTOY" + bytes([120]) + values.tobytes())
    toys = ld.dataset(x=Field(FileField("toy", "{n}.toy", (), {}, None, None)).rows(), root=folder)
    program = [sys.executable, "-P", "-m", "loaderd"]  # without -P, the working folder's copy would come first
    with Served(tmp_path / "daemon", folder, program=program, env={"PYTHONPATH": str(formats.parents[1])}) as served:
        with ld.Loader(toys, 8, output="x", framework="numpy", address=served.address) as loader:
            assert_same(np.concatenate(list(loader)), np.concatenate(rows))
        mistaken = ld.dataset(x=ld.npy("{n}.toy"), root=folder)
        with pytest.raises(ld.DataError, match="it is a toy file, so it cannot be read as a .npy file"):
            ld.Loader(mistaken, address=served.address)
