"""`loaderd serve`: read the options of a shared daemon, and run it."""

import grp
import logging
import sys
import tomllib
from typing import BinaryIO

import click

from loaderd.cli._locations import Location
from loaderd.daemon.config import CACHE_SHARE, DEFAULT_MAX_JOBS, DEFAULT_TIMEOUT_S, Config
from loaderd.daemon.logs import FORMATS, start_logging
from loaderd.storage.cache.folder import checked_folder
from loaderd.system.limits import WORKERS_LIMIT, available_memory, computing_workers, plain_workers, resident_limit
from loaderd.system.sizes import format_bytes, parse_bytes

logger = logging.getLogger("loaderd")


def _read_config(context: click.Context, _: click.Parameter, file: BinaryIO | None) -> None:
    """Load a TOML file's values as the options' defaults, so the command line and the environment win over them."""
    if file is None:
        return
    try:
        values = {key.replace("-", "_"): value for key, value in tomllib.load(file).items()}
    except ValueError as error:
        raise click.BadParameter(f"{file.name} is not TOML: {error}") from None
    known = [option.name for option in context.command.params if option.expose_value]
    if unknown := sorted(values.keys() - {*known}):
        raise click.BadParameter(f"{file.name} sets {unknown}, but the options are {known}")
    # As text, so that they pass the same checks as the command line's.
    defaults: dict[str, str | list[str]] = {key: str(value) for key, value in values.items()}
    if (roots := values.get("root")) is not None:
        defaults["root"] = list(map(str, roots if isinstance(roots, list) else [roots]))
    context.default_map = defaults


def _size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:  # older clicks would show the value alone
        raise click.BadParameter(str(error)) from None


def _seconds(text: str) -> float:
    if not (seconds := float(text)) >= 0:  # click's own range lets NaN through
        raise click.BadParameter(f"{text} is not 0 or more seconds")
    return seconds


def _group_number(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise click.BadParameter(f"there is no group {name!r}") from None


@click.command(context_settings={"auto_envvar_prefix": "LOADERD", "show_default": True})
@click.option(
    "--config",
    type=click.File("rb"),
    is_eager=True,
    expose_value=False,
    callback=_read_config,
    help="A TOML file that sets these options.",
)
@click.option("--address", required=True, type=click.Path(file_okay=False), help="Folder for the daemon's sockets.")
@click.option(
    "--root",
    required=True,
    multiple=True,
    type=Location(exists=True, file_okay=False, resolve_path=True),
    metavar="FOLDER",
    help="A folder, or a URL such as s3://bucket/data, whose files jobs may read. Repeat it for more.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, WORKERS_LIMIT),
    help="Reader processes; by default one a CPU, 2 to 8, and more once a job must decode.",
)
@click.option(
    "--memory",
    type=_size,
    metavar="SIZE",
    help="For all rings, indexes and shuffle buffers; by default half of what is available.",
)
@click.option(
    "--cache",
    type=_size,
    metavar="SIZE",
    help="For decoded data, besides --memory; by default a quarter of what is available. 0 turns it off.",
)
@click.option("--disk-cache", metavar="FOLDER", help="Keep copies of remote and slow files here, on a local disk.")
@click.option("--disk-cache-size", type=_size, metavar="SIZE", help="By default half of the free space there.")
@click.option("--max-jobs", type=click.IntRange(1), default=DEFAULT_MAX_JOBS, help="Loaders at a time.")
@click.option(
    "--timeout",
    type=_seconds,
    metavar="SECONDS",
    default=DEFAULT_TIMEOUT_S,
    help="Seconds after which a worker that is still on one batch is replaced; 0 for never.",
)
@click.option("--group", type=_group_number, metavar="NAME", help="Serve this group's members too.")
@click.option("--metrics-port", type=click.IntRange(1, 65535), help="Serve Prometheus metrics on this port.")
@click.option("--metrics-host", default="127.0.0.1", help="The interface for metrics.")
@click.option("--log-format", type=click.Choice(list(FORMATS)), default="plain", help="Of lines on standard error.")
@click.option("--log-level", type=click.Choice(["info", "warning", "error"]), default="info", help="The least logged.")
def serve(
    address: str,
    root: tuple[str, ...],
    workers: int | None,
    memory: int | None,
    cache: int | None,
    disk_cache: str | None,
    disk_cache_size: int | None,
    max_jobs: int,
    timeout: float,
    group: int | None,
    metrics_port: int | None,
    metrics_host: str,
    log_format: str,
    log_level: str,
) -> None:
    """Run the daemon that every job on this machine shares.

    Each option is also a variable: --max-jobs is LOADERD_MAX_JOBS.
    """
    from loaderd.daemon import shared_daemon

    try:
        resident_limit()  # or each job would fail, with an error about an environment that is not its own
        disk_cache = checked_folder(disk_cache) if disk_cache and disk_cache_size != 0 else None
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if disk_cache_size and not disk_cache:
        raise click.UsageError("--disk-cache-size needs --disk-cache")
    start_logging(log_format, log_level)
    available = available_memory()
    if memory is None:
        memory = available // 2  # the rest is left to workers and the page cache
    elif memory > available:
        logger.warning(
            "--memory is %s, but jobs can have only the %s available", *map(format_bytes, (memory, available))
        )
    options = shared_daemon.ListenOptions(address, group, (metrics_host, metrics_port) if metrics_port else None)
    cache = available // CACHE_SHARE if cache is None else cache
    workers, decoding = (workers, 0) if workers else (plain_workers(1), computing_workers(1))
    config = Config(
        workers,
        memory,
        root,
        max_jobs,
        timeout,
        cache,
        decoding_workers=decoding,
        disk_cache=disk_cache,
        disk_cache_size=disk_cache_size,
    )
    sys.exit(shared_daemon.serve(options, config))
