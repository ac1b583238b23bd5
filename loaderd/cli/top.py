"""`loaderd top`: show a daemon's status report, refreshed every second."""

import time
from contextlib import suppress

import click
from rich.console import RenderableType
from rich.live import Live

from loaderd.cli._dashboard import console, dashboard
from loaderd.cli.status import address_option, ask
from loaderd.errors import DaemonError

REFRESH_S = 1.0  # as often as the daemon's figures change


@click.command()
@address_option
def top(address: str) -> None:
    """Watch a daemon's jobs until Ctrl-C. Without a terminal, print them once."""
    screen, first = console(), dashboard(ask(address))
    if not screen.is_terminal:
        screen.print(first)
        return
    with suppress(KeyboardInterrupt), Live(first, console=screen, screen=True, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(REFRESH_S)
            live.update(_view(address))


def _view(address: str) -> RenderableType:
    try:
        return dashboard(ask(address))
    except DaemonError:
        return f"waiting for the daemon at {address}"
