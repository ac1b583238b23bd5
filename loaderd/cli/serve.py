"""`loaderd serve`."""

from __future__ import annotations

import logging
import sys

import click

from loaderd.daemon.config import Config, default_memory_bytes
from loaderd.protocol.machine import WORKERS_LIMIT, default_workers, parse_bytes


@click.command(context_settings={"auto_envvar_prefix": "LOADERD"})
@click.option("--address", required=True, type=click.Path(file_okay=False), help="Folder for the daemon's sockets.")
@click.option(
    "--root",
    required=True,
    multiple=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="A folder whose files jobs may read. Repeat it for more.",
)
@click.option("--workers", type=click.IntRange(1, WORKERS_LIMIT), default=default_workers, help="Reader processes.")
@click.option("--memory", type=parse_bytes, metavar="SIZE", help="For all rings; by default half of what is available.")
def serve(address: str, root: tuple[str, ...], workers: int, memory: int | None) -> None:
    """Run the daemon that every job on this machine shares."""
    from loaderd.daemon import shared

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    sys.exit(shared.serve(address, Config(workers, memory or default_memory_bytes(), root)))
