"""The daemon that serves every job on a machine, through the sockets in one folder."""

from __future__ import annotations

import asyncio
import fcntl
import logging
import os
import signal
import socket
import struct
from contextlib import ExitStack, suppress

import uvloop

from loaderd.daemon.config import Config
from loaderd.daemon.private import allow_many_files
from loaderd.daemon.server import Daemon
from loaderd.protocol.channel import Channel, path_through
from loaderd.protocol.errors import DaemonError, error_to_wire
from loaderd.protocol.messages import ATTACH_SOCKET, CONTROL_SOCKET, Refused

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid

logger = logging.getLogger("loaderd")


def serve(address: str, config: Config) -> int:
    """Run until SIGTERM or SIGINT. Returns the exit status."""
    allow_many_files()
    with ExitStack() as stack:
        folder = _claim(address, stack)
        return uvloop.run(_run(folder, address, config))


def _claim(address: str, stack: ExitStack) -> int:
    """The open folder, locked: binding would silently take over a live daemon's sockets."""
    try:
        os.makedirs(address, mode=0o700, exist_ok=True)
        folder = os.open(address, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DaemonError(f"another daemon already serves {address}") from None
    except OSError as error:
        raise DaemonError(f"{address} cannot be the folder for the daemon's sockets: {error.strerror}") from None
    _remove_sockets(folder)
    stack.callback(_remove_sockets, folder)
    return folder


def _remove_sockets(folder: int) -> None:
    for name in (ATTACH_SOCKET, CONTROL_SOCKET):
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)


async def _run(folder: int, address: str, config: Config) -> int:
    loop, daemon = asyncio.get_running_loop(), Daemon(config, f"ipc://{path_through(folder, CONTROL_SOCKET)}")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(path_through(folder, ATTACH_SOCKET))
            for name in (ATTACH_SOCKET, CONTROL_SOCKET):
                os.chmod(name, 0o600, dir_fd=folder)
            listener.listen()
            listener.setblocking(False)
            loop.add_reader(listener.fileno(), _accept, listener, daemon)
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, daemon.stop)
            logger.info("serving %s on %s with %d workers", ", ".join(config.roots), address, config.workers)
            status = await daemon.finished
            loop.remove_reader(listener.fileno())
            return status
    finally:
        daemon.close()


def _accept(listener: socket.socket, daemon: Daemon) -> None:
    try:
        connection, _ = listener.accept()
    except OSError:
        return
    channel = Channel(connection)
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user in (os.getuid(), 0):
        daemon.attach(channel)
        return
    with suppress(OSError):
        channel.send(Refused(error_to_wire(DaemonError(f"this daemon serves user {os.getuid()}, not user {user}"))))
    channel.close()
