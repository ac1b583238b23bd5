"""URLs and storage options are checked where they are declared. tests/stores reads from them."""

import pickle
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import loaderd as ld
from every_route import save
from loaderd.index.buckets import buckets_of

LOOPBACK = {"endpoint": "http://127.0.0.1:9", "access_key_id": "dummy", "secret_access_key": "hidden"}


def test_a_file_url_is_a_local_folder(tmp_path):
    save(folder := tmp_path / "50% of it", {"a.npy": np.array(7)})
    assert ld.dataset(x=ld.npy("{n}.npy"), root=folder.as_uri())[0]["x"] == 7


@pytest.mark.parametrize(
    "url",
    [
        "https://me:hidden@host/data",
        "https://host/data?sig=hidden",
        "s3://me:hidden@bucket",
        "s3://me:/hidden@bucket",
        "s3a://me:hidden@bucket",
    ],
)
def test_a_url_with_credentials_is_refused_without_showing_them(url):
    for where in {"root": url}, {"table": url}:
        with pytest.raises(ValueError, match="storage_options") as caught:
            ld.dataset(x=ld.npy("a.npy"), **where)
        assert "hidden" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3:///data", "names no bucket"),
        ("file://data/x", "names a host"),
        (Path("s3://b/x"), "like a URL"),
        (" S3://b", "like a URL"),
    ],
)
def test_a_misspelled_url_is_refused(url, words):
    with pytest.raises(ValueError, match=words):
        ld.dataset(x=ld.npy("a.npy"), root=url)


def test_a_url_in_a_field_points_to_the_root():
    with pytest.raises(ValueError, match="root="):
        ld.npy("s3://bucket/{n}.npy")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("hidden", "must be a dict"),
        ({"credential_provider": lambda: "hidden"}, r"\['credential_provider'\] must be text"),
        ({"retry_config": {"retry_timeout": "hidden"}}, "a number or a timedelta"),
    ],
)
def test_options_must_be_plain_data(options, words):
    with pytest.raises(TypeError, match=words) as caught:
        ld.dataset(x=ld.npy("a.npy"), root="s3://bucket", storage_options=options)
    assert "hidden" not in str(caught.value)


def test_options_survive_pickling_and_stay_out_of_the_repr():
    options = LOOPBACK | {"client_options": {"timeout": timedelta(seconds=2)}, "region": None}
    part = pickle.loads(
        pickle.dumps(ld.dataset(x=ld.npy("a.npy"), root="s3://b", storage_options=options))
    )._declaration
    assert part.storage_options == LOOPBACK | {"client_options": {"timeout": "2000ms"}}
    assert "hidden" not in repr(part)


def test_a_field_may_still_be_called_storage_options(tmp_path):
    save(tmp_path, {"a.npy": np.array(7)})
    assert ld.dataset(storage_options=ld.npy("a.npy"), root=tmp_path)[0] == {"storage_options": 7}


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ld.LoaderError, match=r"loaderd\[cloud\]"):
        len(ld.dataset(x=ld.npy("{n}.npy"), root="s3://bucket", storage_options=LOOPBACK))


@pytest.mark.parametrize(
    ("root", "table", "is_shared"),
    [
        ("https://a/x", "https://a/t.csv", True),
        ("https://a/x", "https://b/t.csv", False),
        ("s3://a/x", "s3://b/t.csv", True),
        ("s3://a/x", "https://a/t.csv", False),
        ("/x", "https://b/t.csv", True),
    ],
)
def test_a_table_gets_the_options_only_if_they_are_for_its_server(root, table, is_shared):
    part = ld.dataset(table, x=ld.npy("a.npy"), root=root, storage_options=LOOPBACK)._declaration
    assert buckets_of([part])[-1].options == (LOOPBACK if is_shared else {})


def test_a_clouds_public_address_is_read_as_plain_http():
    """Making a store asks nobody."""
    code = "print(type(c.configure('https://b.s3.amazonaws.com', {}, 1).store).__name__)"
    command = [sys.executable, "-c", f"import loaderd.storage.objects.gateway.configuration as c; {code}"]
    assert subprocess.check_output(command, text=True) == "HTTPStore\n"
