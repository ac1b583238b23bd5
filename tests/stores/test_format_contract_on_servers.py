"""The formats' contract, on S3 and on plain HTTP."""

import shutil

import pytest

from formats import test_format_contract as contract
from formats.test_format_contract import (  # noqa: F401
    case,
    folder,
    test_a_damaged_file_is_named,
    test_a_source_keeps_what_locate_promises,
    test_formats_without_arrays_read_from_every_store,
)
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
