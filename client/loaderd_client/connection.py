"""The two sockets to a daemon, and the daemon itself if it is a private one."""

from __future__ import annotations

import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from typing import TypeVar

import zmq

from loaderd.protocol.channel import Channel, path_through
from loaderd.protocol.errors import DaemonError, error_from_wire
from loaderd.protocol.launch import await_exit, launch
from loaderd.protocol.messages import (
    ATTACH_SOCKET,
    CONTROL_SOCKET,
    PROTOCOL_VERSION,
    SLOT_LIMIT,
    Hello,
    Message,
    Refused,
    Welcome,
)

ATTACH_WAIT_S = 10.0  # for a shared daemon to appear; $LOADERD_WAIT changes it
ATTACH_RETRY_S = 0.05
PRIVATE_START_S = 120.0  # Python can take a minute to start from a cold network file system
_READABLE = int(zmq.POLLIN)
_Expected = TypeVar("_Expected", bound=Message)


class ConnectionLost(Exception):
    """The daemon is gone, or has dropped this client. Starting over may help."""


class Connection:
    """Belongs to the process that made it."""

    def __init__(self, address: str | None, workers: int = 0, wait_s: float | None = None) -> None:
        """Without an address, start a private daemon with so many clean workers."""
        self.pid = os.getpid()
        with ExitStack() as self._resources:
            endpoint, token = self._start(workers) if address is None else self._attach(address, wait_s)
            context = self._resources.enter_context(zmq.Context())
            self._control = self._resources.enter_context(context.socket(zmq.DEALER))
            self._control.linger, self._control.identity, self._control.sndhwm = 0, token, 4 * SLOT_LIMIT
            self._control.connect(endpoint)
            self._poller = zmq.Poller()
            self._poller.register(self._control, zmq.POLLIN)
            self._poller.register(self._channel.socket.fileno(), zmq.POLLIN)
            self._resources = self._resources.pop_all()

    def tell(self, message: Message, fd: int | None = None) -> None:
        """Over the channel."""
        try:
            self._channel.send(message, fd)
        except ConnectionError:
            while True:
                self.hear()  # raises the daemon's last word, or that it is gone

    def hear(self) -> tuple[Message, int | None]:
        try:
            message, fd = self._channel.receive()
        except EOFError:
            raise ConnectionLost from None
        if isinstance(message, Refused):
            raise error_from_wire(message.error)
        return message, fd

    def expect(self, kind: type[_Expected]) -> _Expected:
        message, _ = self.hear()
        if not isinstance(message, kind):
            raise DaemonError(f"the daemon sent {type(message).__name__} where {kind.__name__} was due")
        return message

    def send(self, message: Message) -> None:
        """Over ZeroMQ."""
        self._control.send(message.encode(), zmq.DONTWAIT)

    def receive(self, *, wait: bool) -> tuple[Message, int | None] | None:
        """The next message on either socket; without `wait`, only one that has already come over ZeroMQ."""
        if not int(self._control.get(zmq.EVENTS)) & _READABLE:
            if not wait:
                return None
            if self._control not in dict(self._poller.poll()):
                return self.hear()
        return Message.decode(self._control.recv()), None

    def close(self) -> None:
        if self.pid == os.getpid():
            self._resources.close()

    def _start(self, workers: int) -> tuple[str, bytes]:
        endpoint = f"ipc://@loaderd-{secrets.token_hex(12)}"  # an abstract socket leaves no file behind
        process, self._channel = launch("loaderd.daemon.private:main", endpoint=endpoint, workers=workers)
        self._resources.callback(await_exit, process)
        self._resources.callback(self._channel.close)
        try:
            return endpoint, self._greet(PRIVATE_START_S, "the private daemon")
        except (ConnectionLost, TimeoutError):
            raise DaemonError("the private daemon did not start; its error output says why") from None

    def _attach(self, address: str, wait_s: float | None) -> tuple[str, bytes]:
        wait_s = float(os.environ.get("LOADERD_WAIT", ATTACH_WAIT_S)) if wait_s is None else wait_s
        deadline = time.monotonic() + wait_s
        while True:
            with ExitStack() as attempt, suppress(FileNotFoundError, ConnectionError, TimeoutError, ConnectionLost):
                try:
                    folder = os.open(address, os.O_PATH | os.O_DIRECTORY)
                    attempt.callback(os.close, folder)
                    self._channel = Channel(attempt.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)))
                    self._channel.socket.settimeout(patience_s := max(deadline - time.monotonic(), 1))
                    self._channel.socket.connect(path_through(folder, ATTACH_SOCKET))
                except (PermissionError, NotADirectoryError, BlockingIOError) as error:
                    raise DaemonError(
                        f"the daemon at {address} cannot be reached: {error.strerror}. The address must be the "
                        "daemon's socket folder, and this process must run as the daemon's user or in its --group."
                    ) from None
                token = self._greet(patience_s, f"the daemon at {address}")
                self._resources.enter_context(attempt.pop_all())
                return f"ipc://{path_through(folder, CONTROL_SOCKET)}", token
            if time.monotonic() > deadline:
                raise DaemonError(
                    f"no daemon answered at {address}{f' within {wait_s:g} s' * bool(wait_s)}. Start one with "
                    "'loaderd serve', or leave out address= and LOADERD_ADDRESS to use a private one."
                )
            time.sleep(ATTACH_RETRY_S)

    def _greet(self, patience_s: float, name: str) -> bytes:
        self._channel.socket.settimeout(patience_s)
        self.tell(Hello(PROTOCOL_VERSION))
        welcome = self.expect(Welcome)
        self._channel.socket.settimeout(None)
        if welcome.version != PROTOCOL_VERSION:
            raise DaemonError(
                f"{name} speaks protocol version {welcome.version}, and this client version {PROTOCOL_VERSION}. "
                "Install the same release of loaderd for both."
            )
        return welcome.token
