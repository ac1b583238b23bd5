"""`loaderd status`: print a daemon's status report once."""

import json
from contextlib import closing
from typing import Any

import click

from loaderd.errors import DaemonError
from loaderd.protocol.messages import AskStatus, Status
from loaderd_client.transport.connection import Connection, ConnectionLost

_ADVICE = "Check --address or LOADERD_ADDRESS, or start one with 'loaderd serve'."

address_option = click.option(
    "--address", required=True, envvar="LOADERD_ADDRESS", show_envvar=True, help="The daemon's socket folder."
)


@click.command()
@address_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(address: str, as_json: bool) -> None:
    """Show a daemon's jobs, workers and memory. Exits 0 only if it answers."""
    report = ask(address)
    if as_json:
        click.echo(json.dumps(report))
        return
    from loaderd.cli._dashboard import console, dashboard

    console().print(dashboard(report))


def ask(address: str) -> dict[str, Any]:
    """Fetch the status report of the daemon at `address`. Raises DaemonError if it does not answer."""
    try:
        with closing(Connection(address, advice=_ADVICE)) as connection:
            connection.tell(AskStatus())
            return connection.expect(Status).report
    except ConnectionLost:
        raise DaemonError(f"the daemon at {address} went away") from None
