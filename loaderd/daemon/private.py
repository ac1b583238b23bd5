"""The daemon that a Loader starts for itself. It ends when its one client's channel closes, for whatever reason."""

from __future__ import annotations

import logging
import os
import resource

from loaderd.daemon.config import CACHE_SHARE, Config
from loaderd.protocol.channel import Channel
from loaderd.protocol.launch import launch_fork_server
from loaderd.protocol.machine import available_memory, local_ranks


def main(fd: int, endpoint: str, workers: int) -> None:
    allow_many_files()
    fork_server = launch_fork_server(()) if workers else None  # first, so that the two load their libraries together
    import uvloop

    from loaderd.daemon.server import Daemon

    async def run() -> int:
        memory = available_memory()
        config = Config(workers, memory, cache_bytes=memory // (CACHE_SHARE * local_ranks()))
        daemon = Daemon(config, endpoint, fork_server)
        daemon.attach(Channel.inherit(fd))
        try:
            return await daemon.finished
        finally:
            daemon.close()

    logging.basicConfig(format="loaderd: %(message)s", level=logging.WARNING)
    os._exit(uvloop.run(run()))


def allow_many_files() -> None:
    """Each slot, worker and open data file takes a descriptor."""
    _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))
