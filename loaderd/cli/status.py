"""`loaderd status`."""

from __future__ import annotations

import json
from contextlib import closing
from typing import Any

import click

from loaderd.protocol.errors import DaemonError, printable
from loaderd.protocol.machine import format_bytes
from loaderd.protocol.messages import AskStatus, Status
from loaderd_client.connection import Connection, ConnectionLost


@click.command()
@click.option("--address", required=True, envvar="LOADERD_ADDRESS", help="The daemon's socket folder.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(address: str, as_json: bool) -> None:
    """Show a daemon's jobs, workers and memory. Exits 0 only if it answers."""
    report = ask(address)
    if as_json:
        click.echo(json.dumps(report))
        return
    memory = report["memory"]
    click.echo(
        f"daemon {report['pid']}: {len(report['workers'])} workers, {len(report['jobs'])} jobs, "
        f"{format_bytes(memory['used_bytes'])} of {format_bytes(memory['budget_bytes'])}"
    )
    for job in report["jobs"]:
        click.echo(f"  job {job['id']}: {job['state']}, {job['samples']:,} samples, {printable(job['label'])}")


def ask(address: str) -> dict[str, Any]:
    try:
        with closing(Connection(address, wait_s=0)) as connection:
            connection.tell(AskStatus())
            return connection.expect(Status).report
    except ConnectionLost:
        raise DaemonError(f"the daemon at {address} went away") from None
