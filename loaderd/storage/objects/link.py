"""Connect to the gateway, and launch it if it is not running.

Processes that descend from one another share a secret, and by it one gateway, if their environments are the same. It
listens on an abstract socket, and leaves soon after its last connection has closed.
"""

from __future__ import annotations

import hashlib
import os
import signal
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any
from weakref import WeakSet

from loaderd.errors import ShortageError
from loaderd.protocol.launch import launch
from loaderd.protocol.messages import Listen
from loaderd.storage.objects.wire import LENGTH, Greeting, frame, parse
from loaderd.system.extras import require

BUFFERS_AT_ONCE = 1024  # Linux's IOV_MAX
_SILENCE = struct.pack("ll", 1, 0)  # a timeval, after which the gateway is continued in case a signal has stopped it
_CREDENTIALS = struct.Struct("3i")  # a peer's pid, uid and gid

SECRET = os.urandom(16)
_sockets: WeakSet[socket.socket] = WeakSet()


class Link:
    """One connection, for one thread at a time. Its methods raise ConnectionError if the gateway has gone."""

    def __init__(self, greeting: Greeting) -> None:
        family = hashlib.sha256(SECRET + repr(sorted(os.environb.items())).encode())
        _launch_unless_running(address := f"\0loaderd-gateway-{family.hexdigest()[:32]}")
        with ExitStack() as on_failure:
            self._socket = on_failure.enter_context(_new_socket())
            self._socket.connect(address)
            peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            self._pid, user, _ = _CREDENTIALS.unpack(peer)
            if user != os.geteuid():  # it must not be told the credentials
                raise ShortageError(f"user {user} has taken the socket of the process that reads {greeting.url}")
            for direction in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
                self._socket.setsockopt(socket.SOL_SOCKET, direction, _SILENCE)
            self.send(frame(greeting))
            on_failure.pop_all()

    @property
    def is_closed(self) -> bool:
        """Whether it has been closed, as it is in a forked child, which must make its own."""
        return self._socket.fileno() < 0

    def send(self, frames: bytes) -> None:
        self._transfer(lambda buffers: self._socket.sendmsg(buffers, (), socket.MSG_NOSIGNAL), [memoryview(frames)])

    def receive(self) -> Any:
        """Return the content of the next frame."""
        self.receive_into([memoryview(length := bytearray(LENGTH.size))])
        self.receive_into([memoryview(packed := bytearray(*LENGTH.unpack(length)))])
        return parse(packed)

    def receive_into(self, buffers: Sequence[memoryview]) -> None:
        self._transfer(lambda some: self._socket.recvmsg_into(some, 0, socket.MSG_WAITALL)[0], buffers)

    def close(self) -> None:
        self._socket.close()

    def _transfer(self, call: Callable[[list[memoryview]], int], buffers: Sequence[memoryview]) -> None:
        rest, at = [buffer for buffer in buffers if len(buffer)], 0
        while at < len(rest):
            try:
                count = call(rest[at : at + BUFFERS_AT_ONCE])
            except BlockingIOError:
                with suppress(OSError):
                    os.kill(self._pid, signal.SIGCONT)
                continue
            if not count:
                raise ConnectionResetError
            while count and count >= len(rest[at]):
                count, at = count - len(rest[at]), at + 1
            if count:
                rest[at] = rest[at][count:]


def _new_socket() -> socket.socket:
    _sockets.add(made := socket.socket(socket.AF_UNIX))
    made.settimeout(None)  # whatever default the user's program has set
    return made


def _close_inherited() -> None:
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)


def _launch_unless_running(address: str) -> None:
    """Launch the gateway if the address is free. Other processes' connections wait in its backlog meanwhile."""
    with _new_socket() as listener:
        try:
            listener.bind(address)
        except OSError:
            return
        listener.listen(socket.SOMAXCONN)
        require("obstore", extra="cloud")
        process, channel = launch("loaderd.storage.objects.gateway.server:main")
        with process, closing(channel), suppress(EOFError):
            channel.send(Listen(SECRET), listener.fileno())
            channel.receive()  # it closes the channel once it listens
