"""The daemon that serves every job on a machine, through the sockets in one folder."""

import asyncio
import fcntl
import logging
import os
import signal
import socket
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

import uvloop

from loaderd.daemon.config import Config
from loaderd.daemon.server import Daemon
from loaderd.daemon.systemd import Notifier
from loaderd.errors import DaemonError, error_to_wire
from loaderd.protocol.channel import Channel, path_through
from loaderd.protocol.messages import ATTACH_SOCKET, CONTROL_SOCKET, Refused
from loaderd.system.descriptors import allow_many_files
from loaderd.system.ranks import set_local_ranks
from loaderd.system.rendezvous import peer_of
from loaderd.system.shortage import NO_LOCKS, naming_shortages

READY_POLL_S = 0.005

logger = logging.getLogger("loaderd")


@dataclass(frozen=True)
class ListenOptions:
    """Where a shared daemon listens for clients and for Prometheus, and which users it serves."""

    address: str
    group: int | None = None  # its members are served too
    metrics: tuple[str, int] | None = None  # a host and a port


def serve(options: ListenOptions, config: Config) -> int:
    """Run a shared daemon until SIGTERM, SIGINT or SIGHUP. Returns the exit status."""
    allow_many_files()
    set_local_ranks(1)  # it works for all of them
    with ExitStack() as stack:
        folder = _claim(options, stack)
        with naming_shortages("the daemon cannot start"):
            return uvloop.run(_run(folder, options, config))


def _claim(options: ListenOptions, stack: ExitStack) -> int:
    """Create, open and lock the socket folder, and remove stale sockets. Returns its descriptor.

    Without the lock, binding would silently take over a live daemon's sockets.
    """
    try:
        is_new = not os.path.exists(options.address)
        os.makedirs(options.address, mode=0o700, exist_ok=True)
        folder = os.open(options.address, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_new and options.group is not None:
            os.chown(folder, -1, options.group)
            os.chmod(folder, 0o750)
        _remove_sockets(folder)
    except BlockingIOError:
        raise DaemonError(f"another daemon already serves {options.address}") from None
    except OSError as error:
        if error.errno in NO_LOCKS:
            remedy = "Choose a folder on a local file system, such as under /run or /tmp."
            raise DaemonError(f"{options.address} cannot be locked: {error.strerror}. {remedy}") from None
        raise _unusable_folder(options, error.strerror) from None
    if not os.access(".", os.W_OK, dir_fd=folder):
        raise _unusable_folder(options, "it is not writable")
    stack.callback(_remove_sockets, folder)
    return folder


def _unusable_folder(options: ListenOptions, cause: str | None) -> DaemonError:
    membership = "" if options.group is None else f", and be in group {options.group}"
    return DaemonError(
        f"{options.address} cannot hold the daemon's sockets: {cause}. Its user must own that folder{membership}."
    )


def _remove_sockets(folder: int) -> None:
    for name in (ATTACH_SOCKET, CONTROL_SOCKET):
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)


async def _run(folder: int, options: ListenOptions, config: Config) -> int:
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        notifier = stack.enter_context(closing(Notifier()))
        daemon = stack.enter_context(closing(Daemon(config, f"ipc://{path_through(folder, CONTROL_SOCKET)}")))
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, daemon.stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, daemon.stop)
        while not daemon.is_ready:  # whoever finds the socket may take the daemon to be in working order
            if daemon.finished.done():
                return daemon.finished.result()
            await asyncio.sleep(READY_POLL_S)
        if options.metrics:
            from loaderd.daemon.metrics import export_metrics

            export_metrics(daemon.status, *options.metrics)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        _listen(listener, folder, options)
        loop.add_reader(listener.fileno(), _accept, listener, daemon, options)
        stack.callback(loop.remove_reader, listener.fileno())
        logger.info("serving %s on %s with %d workers", ", ".join(config.roots), options.address, config.workers)
        notifier.ready()
        status = await daemon.finished
        logger.info("stopping")
        return status


def _listen(listener: socket.socket, folder: int, options: ListenOptions) -> None:
    try:
        listener.bind(path_through(folder, ATTACH_SOCKET))
        for name in (ATTACH_SOCKET, CONTROL_SOCKET):
            if options.group is not None:
                os.chown(name, -1, options.group, dir_fd=folder)
            os.chmod(name, 0o600 if options.group is None else 0o660, dir_fd=folder)
    except OSError as error:
        raise _unusable_folder(options, error.strerror) from None
    listener.listen()
    listener.setblocking(False)


def _accept(listener: socket.socket, daemon: Daemon, options: ListenOptions) -> None:
    """Accept one connection, and attach it to the daemon if its user is allowed."""
    try:
        connection, _ = listener.accept()
    except OSError:
        return
    channel = Channel(connection)
    _, user = peer_of(connection)
    # The kernel has checked a group's members against the socket's mode.
    if options.group is not None or user in (os.getuid(), 0):
        daemon.attach(channel)
        return
    refusal = DaemonError(f"this daemon serves user {os.getuid()}, not user {user}. Start it with a --group of both.")
    with closing(channel), suppress(OSError):
        channel.send(Refused(error_to_wire(refusal)))
