"""The daemon that a Loader starts for itself. It ends when its one client's channel closes, for whatever reason."""

import logging
import os
from contextlib import closing, suppress

from loaderd.daemon.config import CACHE_SHARE, Config
from loaderd.errors import ShortageError, error_to_wire
from loaderd.protocol.channel import Channel
from loaderd.protocol.launch import launch_fork_server
from loaderd.protocol.messages import Refused
from loaderd.system.descriptors import allow_many_files
from loaderd.system.limits import available_memory
from loaderd.system.ranks import set_local_ranks
from loaderd.system.shortage import naming_shortages


def main(fd: int, endpoint: str, workers: int, decoding_workers: int, local_ranks: int, share_bytes: int) -> None:
    """Run a private daemon for the client on the channel `fd`, and exit. `protocol.launch` calls this."""
    allow_many_files()
    set_local_ranks(local_ranks)
    logging.basicConfig(format="loaderd: %(message)s", level=logging.WARNING)
    channel = Channel.inherit(fd)
    try:
        with naming_shortages("the private daemon cannot start"):
            config = Config(
                workers,
                available_memory(),
                cache_bytes=share_bytes // CACHE_SHARE,
                share_bytes=share_bytes,
                local_ranks=local_ranks,
                decoding_workers=decoding_workers,
            )
            os._exit(_serve(channel, endpoint, config))
    except ShortageError as shortage:
        with suppress(OSError):
            channel.send(Refused(error_to_wire(shortage)))
        os._exit(1)


def _serve(channel: Channel, endpoint: str, config: Config) -> int:
    fork_server = launch_fork_server(()) if config.workers else None  # first, so that both load libraries together
    import uvloop

    from loaderd.daemon.server import Daemon

    async def run() -> int:
        with closing(Daemon(config, endpoint, fork_server)) as daemon:
            daemon.attach(channel)
            return await daemon.finished

    return uvloop.run(run())
