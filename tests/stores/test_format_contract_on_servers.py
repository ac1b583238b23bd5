"""The formats' contract, on S3 and on plain HTTP."""

import json
import shutil

import pytest
import zarr

import loaderd as ld
from every_route import refused
from formats import test_format_contract as contract
from formats.test_format_contract import (  # noqa: F401
    case,
    folder,
    test_a_damaged_file_is_named,
    test_a_source_keeps_what_locate_promises,
    test_formats_without_arrays_read_from_every_store,
)
from loaderd.formats.zarr import chunk_files
from loaderd.protocol.urls import bucket_of
from loaderd.storage.objects.store import Bucket
from loaderd.storage.registry import using


@pytest.fixture
def publish(remote, folder):  # noqa: F811
    def move():
        remote.upload(folder)
        shutil.rmtree(folder)
        return remote.root

    with using([Bucket(bucket_of(remote.root))]):  # for the tests that open a source themselves
        yield move


def test_every_route_gives_the_stored_values(case, folder, publish):  # noqa: F811
    contract.test_every_route_gives_the_stored_values(case, folder, publish, address=None)


@pytest.mark.parametrize("kind", ["link", "virtual", "external"])
def test_hdf5_that_draws_on_other_files_is_refused(folder, publish, kind):  # noqa: F811
    contract.test_hdf5_that_draws_on_other_files_is_refused_where_it_would_read_zeros(folder, publish, kind)


def test_zarr_on_plain_http_tells_unwritten_chunks_from_misplaced_ones(website, tmp_path, monkeypatch):
    encoding = {"name": "v2", "separator": "/"}
    options = {"shape": (4, 2), "chunks": (1, 2), "dtype": "i4", "fill_value": 7, "zarr_format": 2}
    zarr.create_array(tmp_path / "a.zarr", chunk_key_encoding=encoding, **options)[2] = 1
    root = website.upload(tmp_path)

    def declare():
        return ld.dataset(x=ld.zarr("a.zarr").rows(), root=root)

    assert [sample["x"][0] for sample in declare()] == [7, 7, 1, 7]
    metadata = json.loads((tmp_path / "a.zarr/.zarray").read_text())
    del metadata["dimension_separator"]
    website.put("a.zarr/.zarray", json.dumps(metadata).encode())
    refused(declare(), None, "dimension_separator")
    monkeypatch.setattr(chunk_files, "MOST_FILES_ASKED_FOR", 3)
    refused(declare(), None, "4 chunk files")
