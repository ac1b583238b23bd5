"""A shared daemon reads buckets with its own credentials, only under its roots, and tells them to nobody."""

import io
import json
import socket
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest
from servers.s3 import ACCESS_KEY, BUCKET, SECRET_KEY

import loaderd as ld
from loaderd_client.transport import feed
from support import Served, numbered, numbers_in

FOLDER = "served"


def npy(value):
    np.save(content := io.BytesIO(), np.array([value]))
    return content.getvalue()


def values(served, data):
    with ld.Loader(data, 4, framework="numpy", address=served.address) as loader:
        return [value for batch in loader for [value] in batch["x"].tolist()]


@pytest.fixture
def served(bucket, tmp_path, monkeypatch):
    """Serves one folder of the bucket. This process is left with keys that the server refuses."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Served(tmp_path / "daemon", f"{bucket.root}/{FOLDER}", "--workers=2", f"--metrics-port={port}") as served:
        served.root, served.port = f"{bucket.root}/{FOLDER}", port
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "WRONG")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        yield served


def test_it_uses_its_own_credentials_and_shows_them_nowhere(served, bucket, tmp_path):
    numbered(tmp_path / "data" / FOLDER, 100)
    bucket.upload(tmp_path / "data")
    data = ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=served.root)
    with pytest.raises(ld.DataError, match="access is denied"):
        len(data)
    bucket.proxy.break_one_in(4, ["503", "reset"], matching=r"\.npy")
    with ld.Loader(data, 8, True, framework="numpy", address=served.address) as loader:
        assert sorted(numbers_in(loader)) == list(range(100))
        with closing(HTTPConnection("127.0.0.1", served.port)) as connection:
            connection.request("GET", "/metrics")
            shown = [connection.getresponse().read().decode(), json.dumps(served.status()), served.log.read_text()]
        shown += [" ".join(child.cmdline()) for child in psutil.Process(served.process.pid).children(recursive=True)]
    assert served.root in shown[1] and served.root in shown[2]
    assert not [text for text in shown if ACCESS_KEY in text or SECRET_KEY in text]


def test_nothing_outside_its_roots_is_asked_for(served, bucket, website, tmp_path):
    for folder in FOLDER, f"{FOLDER}-not", "other":
        bucket.put(f"{folder}/0.npy", npy(7))
        bucket.put(f"{folder}/table.csv", b"n\n0\n")
    website.put("0.npy", npy(7))
    (tmp_path / "0.npy").write_bytes(npy(7))
    roots = [bucket.root, f"{served.root}-not", f"{bucket.root}/other", f"{served.root}/../other", str(tmp_path)]
    roots += [served.root.replace(BUCKET, "another"), website.root, f"{bucket.proxy.url}/{served.root[5:]}"]
    cases = [(table, "{n}.npy", root) for root in roots for table in (None, {"n": [0]})]
    cases += [(None, "../other/{n}.npy", served.root), ({"n": ["../other/0"]}, "{n}.npy", served.root)]
    tables = "../other/table.csv", f"{bucket.root}/other/table.csv", website.put("table.csv", b"n\n0\n")
    cases += [(table, "{n}.npy", served.root) for table in tables]
    for table, pattern, root in cases:
        with pytest.raises(ld.DataError, match="outside the folders that this daemon serves"):
            values(served, ld.dataset(table, x=ld.npy(pattern), root=root))
        assert (bucket.proxy.requests(), website.proxy.requests()) == ([], []), (table, pattern, root)
    assert values(served, ld.dataset("table.csv", x=ld.npy("{n}.npy"), root=served.root)) == [7]


def test_it_takes_no_endpoint_from_a_client(served, bucket, website, monkeypatch):
    bucket.put(f"{FOLDER}/0.npy", npy(7))
    options = bucket.options | {"endpoint": website.proxy.url}
    data = ld.dataset(x=ld.npy("{n}.npy"), root=served.root, storage_options=options)
    with pytest.raises(ld.DaemonError, match="storage_options"):
        values(served, data)
    assert "job 1" not in served.log.read_text()
    monkeypatch.setattr(feed, "parts_of", lambda _: [])  # a client that lacks the check
    with pytest.raises(ld.DaemonError, match="storage_options"):
        values(served, data)
    assert "job 1" in (log := served.log.read_text()) and SECRET_KEY not in log
    monkeypatch.setenv("AWS_ENDPOINT_URL", website.proxy.url)
    assert values(served, ld.dataset(x=ld.npy("{n}.npy"), root=served.root)) == [7]
    assert website.proxy.requests() == []


@pytest.mark.parametrize("has_read", [False, True])
def test_no_job_gets_another_jobs_version(served, bucket, has_read):
    def loader():
        data = ld.dataset(x=ld.npy("0.npy").rows(), root=served.root)
        return ld.Loader(data, 1, framework="numpy", address=served.address)

    bucket.put(f"{FOLDER}/0.npy", npy(1))
    with loader() as earlier:
        seen = [batch["x"].item() for batch in earlier] if has_read else []
        bucket.put(f"{FOLDER}/0.npy", npy(2))
        with loader() as later:
            for _ in range(8):
                assert [batch["x"].item() for batch in later] == [2]
                try:
                    seen += [batch["x"].item() for batch in earlier]
                except ld.DataError as error:
                    assert "changed" in str(error)
    assert set(seen) <= {1}
