"""The daemon's status for Prometheus. Imported only when metrics are on."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loaderd.errors import DaemonError

ANSWER_WAIT_S = 5.0
# Not "job", which Prometheus sets itself.
_JOB_LABELS = ["job_id", "client"]
_JOB_GAUGES = (
    ("wait_ratio", "wait_fraction", "The share of its time that the client waits for batches"),
    ("ring_fill_ratio", "ring_fill", "The share of the read-ahead that is ready"),
    ("cached_ratio", "cached_fraction", "The share of its bytes that did not come from storage"),
    ("ring_bytes", "ring_bytes", "Shared memory in its slots"),
)
_JOB_COUNTERS = (
    ("samples", "Samples read"),
    ("requests", "Requests to object stores, with the retries"),
    ("retries", "Requests that repeated a failed one"),
    ("network_bytes", "Bytes from object stores"),
    ("disk_cache_hits", "Reads that the disk cache served"),
)


def export_metrics(status: Callable[[], dict[str, Any]], host: str, port: int) -> None:
    """Serve the report that `status` returns over HTTP, from a thread that ends with the process."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise DaemonError(f"metrics cannot be served on {host}:{port}: {error.strerror}") from None


class _StatusCollector(Collector):
    """Turns the daemon's status report into Prometheus metrics at each scrape."""

    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status, self._loop = status, asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        async def ask() -> dict[str, Any]:
            return self._status()  # only the event loop's thread may read the daemon's state

        report = asyncio.run_coroutine_threadsafe(ask(), self._loop).result(ANSWER_WAIT_S)
        yield GaugeMetricFamily("loaderd_jobs", "Open jobs", len(report["jobs"]))
        yield GaugeMetricFamily("loaderd_workers", "Running workers", len(report["workers"]))
        yield CounterMetricFamily("loaderd_samples", "Samples read, for all jobs", report["samples"])
        yield CounterMetricFamily("loaderd_worker_restarts", "Workers that were replaced", report["worker_restarts"])
        memory = report["memory"]
        yield GaugeMetricFamily("loaderd_memory_budget_bytes", "The most for rings and indexes", memory["budget_bytes"])
        yield GaugeMetricFamily("loaderd_memory_used_bytes", "Taken or reserved of that", memory["used_bytes"])
        yield GaugeMetricFamily("loaderd_cache_bytes", "Decoded data that is kept", memory["cache_bytes"])
        yield from _job_metrics(report["jobs"])


def _job_metrics(jobs: list[dict[str, Any]]) -> Iterator[Metric]:
    seconds = CounterMetricFamily("loaderd_job_worker_seconds", "Workers' time", labels=[*_JOB_LABELS, "stage"])
    figures: dict[str, CounterMetricFamily | GaugeMetricFamily] = {
        **{key: CounterMetricFamily(f"loaderd_job_{key}", text, labels=_JOB_LABELS) for key, text in _JOB_COUNTERS},
        **{key: GaugeMetricFamily(f"loaderd_job_{name}", text, labels=_JOB_LABELS) for name, key, text in _JOB_GAUGES},
    }
    for job in jobs:
        labels = [str(job["id"]), job["label"]]
        for stage, spent in job["worker_seconds"].items():
            seconds.add_metric([*labels, stage], spent)
        for key, figure in figures.items():
            figure.add_metric(labels, job[key])
    yield from (seconds, *figures.values())
