"""`stats()`, `status` and the metrics count what the proxy has seen."""

import socket
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import loaderd as ld
from every_route import save
from loaderd.cli import main
from support import Served, wait_until

COUNT = 64
PEEKS = 2  # reads of one header, which tell the layout of all files


@pytest.fixture
def data(bucket, tmp_path):
    save(tmp_path / "data", {f"{n}.npy": np.full(2**13, n) for n in range(COUNT)})
    return ld.dataset(x=ld.npy("{n}.npy"), root=bucket.upload(tmp_path / "data"))


def one_epoch(data, **keywords):
    """A loader that has nothing to read ahead into."""
    return ld.Loader(data, 8, sampler=(n for n in range(COUNT)), framework="numpy", **keywords)


@pytest.mark.parametrize(
    "keywords", [{"num_workers": 0}, {"num_workers": 1}, {"num_workers": 1, "transform": dict}], ids=str
)
def test_stats_count_requests_and_blame_the_network(data, bucket, tmp_path, keywords):
    with one_epoch(data, **keywords) as loader:
        bucket.proxy.forget()
        bucket.proxy.delay(0.1)
        bucket.proxy.break_one_in(5, ["503"])
        assert sum(len(batch["x"]) for batch in loader) == COUNT
        stats, seen = loader.stats(), bucket.proxy.requests()
    assert (stats.requests, stats.retries) == (len(seen), sum(bool(request.fault) for request in seen))
    assert stats.network_bytes == (stats.requests - stats.retries) * (tmp_path / "data/0.npy").stat().st_size
    assert (stats.bottleneck, stats.disk_cache_hits) == ("network", 0)
    assert "disk_cache=" in str(stats) and "were retries" in str(stats)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_stats_count_the_disk_caches_hits(data, tmp_path, num_workers):
    figures = []
    for _ in range(2):
        with one_epoch(data, num_workers=num_workers, disk_cache=tmp_path / "cache") as loader:
            list(loader)
            figures.append(loader.stats())
    assert [(stats.requests, stats.disk_cache_hits) for stats in figures] == [(COUNT, PEEKS), (0, PEEKS + COUNT)]
    assert "network" in figures[1].worker_seconds


def test_a_shared_daemon_shows_them(data, bucket, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = "--workers=1", f"--metrics-port={port}", f"--disk-cache={tmp_path}/cache"
    with Served(tmp_path / "daemon", bucket.root, *options) as served:
        with one_epoch(data, address=served.address) as first, one_epoch(data, address=served.address) as second:
            list(first), list(second)
            jobs = served.status()["jobs"]
            shown = CliRunner().invoke(main, ["top", "--address", served.address]).output
            with closing(HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/metrics")
                families = list(text_string_to_metric_families(connection.getresponse().read().decode()))
            fetched = first.stats().network_bytes
        wait_until(lambda: not served.status()["jobs"])
    hits = [PEEKS, PEEKS + COUNT]
    counts = {"requests": [COUNT, 0], "retries": [0, 0], "network_bytes": [fetched, 0], "disk_cache_hits": hits}
    metrics = {family.name: family.samples for family in families}
    for key, values in counts.items():
        assert [job[key] for job in jobs] == [sample.value for sample in metrics[f"loaderd_job_{key}"]] == values
    assert [job["cached_fraction"] for job in jobs] == [round(1 / (COUNT + 1), 3), 1]  # the peeks hit too
    assert "network" in {sample.labels["stage"] for sample in metrics["loaderd_job_worker_seconds"]}
    assert "job 1: 64 requests (0 retries), 4.0 MiB fetched" in shown and "66 disk cache hits" in shown
