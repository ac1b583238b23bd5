"""Finding loaderd's processes, and speaking its protocol by hand."""

import os
import socket
import sys
import textwrap
from contextlib import closing, contextmanager, suppress

import psutil

import loaderd as ld
from loaderd.protocol.channel import Channel, path_through
from loaderd.protocol.messages import ATTACH_SOCKET, Open, Opened, Progress
from loaderd.protocol.parcel import parcel_bytes, parcel_memfd
from loaderd.protocol.requests import Settings
from loaderd.system.descriptors import O_PATH, closing_fd
from loaderd_client.transport.connection import Connection
from support import numbers_in

NUMPY = {"framework": "numpy", "shuffle": True, "seed": 7}


def expected(data, epochs=1):
    with ld.Loader(data, 4096, num_workers=0, **NUMPY) as loader:
        return [number for _ in range(epochs) for number in numbers_in(loader)]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def private_daemon():
    [daemon] = [c for c in psutil.Process().children() if is_alive(c) and "loaderd.daemon.private:main" in c.cmdline()]
    return daemon


def with_patch(source):
    """The `loaderd` command, with a fault built in."""
    return [sys.executable, "-c", f"{textwrap.dedent(source)}\nfrom loaderd.cli import main\nmain()"]


def open_files(pid):
    """What each of a process's descriptors refers to."""
    targets = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return targets


@contextmanager
def bare_channel(address):
    """Connected to a daemon, with nothing said yet."""
    with closing_fd(folder := os.open(address, O_PATH)), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as own:
        own.connect(path_through(folder, ATTACH_SOCKET))
        own.settimeout(30)
        yield Channel(own)


def opening(settings=None, batch_size=4, prefetch=1, timeout_s=0.0, label="by hand"):
    settings = parcel_bytes(Settings()) if settings is None else settings
    return Open(label, settings, batch_size, prefetch, timeout_s, -1, 0, False)


@contextmanager
def open_job(address, declaration, request=None):
    with closing(Connection(address)) as connection:
        with closing_fd(fd := parcel_memfd(declaration)):
            connection.tell(request or opening(), fd)
        while isinstance(message := connection.hear()[0], Progress):
            pass
        assert isinstance(message, Opened)
        yield connection
