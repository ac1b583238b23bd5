"""A daemon's status as a table."""

from typing import Any

from rich.console import Console, Group
from rich.table import Column, Table

from loaderd.system.sizes import format_bytes

BARS = "▁▂▃▄▅▆▇█"
HISTORY_SHOWN = 12  # seconds
PIPED_WIDTH = 200  # a log or a pipe should get whole labels


def console() -> Console:
    """Make a console that prints text literally.

    Labels come from clients, so nothing in them may be taken for markup.
    """
    plain = Console(markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = PIPED_WIDTH
    return plain


def dashboard(report: dict[str, Any]) -> Group:
    """Render a status report as a heading, and a table with a row for each job."""
    memory, workers, jobs = report["memory"], report["workers"], report["jobs"]
    busy = sum(worker["job"] is not None for worker in workers)
    heading = (
        f"daemon {report['pid']}: {len(jobs)} job(s), {len(workers)} workers ({busy} busy, "
        f"{report['worker_restarts']:,} replaced), {format_bytes(memory['used_bytes'])} of "
        f"{format_bytes(memory['budget_bytes'])}"
    )
    figures = (Column(name, justify="right", no_wrap=True) for name in ("samples/s", "wait", "ring", "cache"))
    table = Table(
        Column("job", justify="right", no_wrap=True),
        Column("client", overflow="fold"),
        *figures,
        Column("bottleneck", no_wrap=True),
        Column("history", no_wrap=True),
        box=None,
        pad_edge=False,
    )
    for job in jobs:
        table.add_row(
            str(job["id"]),
            job["label"],
            f"{job['samples_per_second']:,.0f}",
            *(f"{job[share]:.0%}" for share in ("wait_fraction", "ring_fill", "cached_fraction")),
            job["bottleneck"] if job["state"] == "running" else job["state"],
            _sparkline(job["history"][-HISTORY_SHOWN:]),
        )
    traffic = (_traffic(job) for job in jobs if job.get("requests") or job.get("disk_cache_hits"))
    return Group(heading, table, *traffic) if jobs else Group(heading)


def _traffic(job: dict[str, Any]) -> str:
    """Describe a job's use of the network and the disk cache. As columns it would not fit a terminal."""
    return (
        f"job {job['id']}: {job['requests']:,} requests ({job['retries']:,} retries), "
        f"{format_bytes(job['network_bytes'])} fetched, {job['disk_cache_hits']:,} disk cache hits"
    )


def _sparkline(rates: list[float]) -> str:
    highest = max(rates, default=0) or 1
    return "".join(BARS[round(rate / highest * (len(BARS) - 1))] for rate in rates)
