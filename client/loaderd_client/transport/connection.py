"""Connect to a daemon, and start it first if it is a private one.

ZeroMQ carries requests and answers (`send`, `receive`). A Unix socket, the channel, carries descriptors and everything
else (`tell`, `hear`), and its EOF says that the daemon is gone.
"""

import os
import secrets
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import zmq

from loaderd.errors import DaemonError, error_from_wire
from loaderd.protocol.channel import Channel, path_through
from loaderd.protocol.launch import await_exit, launch
from loaderd.protocol.messages import (
    ATTACH_SOCKET,
    CONTROL_SOCKET,
    MESSAGE_LIMIT,
    PROTOCOL_VERSION,
    SLOT_LIMIT,
    Hello,
    Message,
    Ping,
    Pong,
    Refused,
    Welcome,
)
from loaderd.protocol.zeromq import new_context
from loaderd.system.descriptors import O_PATH
from loaderd.system.environment import variable
from loaderd.system.shortage import wait_out
from loaderd_client.transport.memory_allowance import Allowance

# $LOADERD_WAIT replaces the first three.
ATTACH_WAIT_S = 10.0  # for a shared daemon to appear
RETURN_WAIT_S = 30.0  # for it to come back, which leaves a service manager time to restart it
SILENCE_LIMIT_S = 10.0  # a shared daemon that answers no ping for so long counts as lost
PRIVATE_SILENCE_LIMIT_S = 120.0  # Python can take a minute to start from a cold network file system
ATTACH_RETRY_S = 0.05
PING_INTERVAL_S = 1.0
_ADVICE = "Start one with 'loaderd serve', or leave out address= and LOADERD_ADDRESS to use a private one."
_READABLE = int(zmq.POLLIN)
_Expected = TypeVar("_Expected", bound=Message)


class ConnectionLost(Exception):
    """The daemon is gone, or has dropped this client. Starting over may help."""


def wait_limit(default_s: float) -> float:
    """Return the seconds to wait for a shared daemon: $LOADERD_WAIT, or else the default."""
    try:
        return max(0.0, float(variable("LOADERD_WAIT") or default_s))
    except ValueError:
        raise ValueError(f"LOADERD_WAIT must be a number of seconds, not {os.environ['LOADERD_WAIT']!r}") from None


class Connection:
    """The two sockets to one daemon. Only the process that made it may use it, and no wait outlasts the daemon."""

    def __init__(self, daemon: str | Allowance, wait_s: float = 0, advice: str = _ADVICE) -> None:
        """Attach to the daemon at an address, or start a private one with an allowance.

        An address is tried for `wait_s`. If no daemon answers, the error gives `advice`.
        """
        self.pid = os.getpid()
        self._private: subprocess.Popen[bytes] | None = None
        self._control: zmq.Socket[bytes] | None = None
        with ExitStack() as self._resources:
            self._resources.callback(_terminate, context := new_context())  # before a daemon can take the last threads
            control = self._resources.enter_context(context.socket(zmq.DEALER))
            control.linger, control.sndhwm = 0, 4 * SLOT_LIMIT
            endpoint, token = self._attach(daemon, wait_s, advice) if isinstance(daemon, str) else self._start(daemon)
            control.identity = token
            control.connect(endpoint)
            self._control = control
            self._both_sockets = _poller(self._channel.socket.fileno(), control)
            self._resources = self._resources.pop_all()

    def tell(self, message: Message, fd: int | None = None) -> None:
        """Send a message, and perhaps a descriptor, over the channel."""
        try:
            self._channel.send(message, fd)
        except ConnectionError:
            while True:
                self.hear()  # raises the daemon's last word, or that it is gone

    def hear(self) -> tuple[Message, int | None]:
        """Wait for the next message on the channel, and return it with its descriptor, if any."""
        while True:
            self._await(self._channel_only)
            if heard := self._read_channel():
                return heard

    def expect(self, kind: type[_Expected]) -> _Expected:
        """Wait for the next message on the channel, which must be of this kind."""
        message, _ = self.hear()
        if not isinstance(message, kind):
            raise DaemonError(f"the daemon sent {type(message).__name__} where {kind.__name__} was due")
        return message

    def send(self, message: Message) -> None:
        """Send a message over ZeroMQ, without waiting."""
        assert self._control is not None
        if len(data := message.encode()) > MESSAGE_LIMIT:  # ZeroMQ would drop it without a word
            raise ValueError(
                f"a batch's indices take {len(data):,} bytes, over the limit of {MESSAGE_LIMIT:,}. Use smaller batches."
            )
        try:
            self._control.send(data, zmq.DONTWAIT)
        except zmq.Again:
            raise ConnectionLost from None

    def receive(self, *, wait: bool) -> tuple[Message, int | None] | None:
        """Return the next message on either socket; without `wait`, only one that has already come over ZeroMQ."""
        assert self._control is not None
        while not int(self._control.get(zmq.EVENTS)) & _READABLE:
            if not wait:
                return None
            if self._control in self._await(self._both_sockets):
                break
            if heard := self._read_channel():
                return heard
        return Message.decode(self._control.recv()), None

    def close(self) -> None:
        if self.pid == os.getpid():
            self._resources.close()

    def _await(self, poller: zmq.Poller) -> dict[Any, int]:
        """Wait until a socket is readable, and ping the daemon meanwhile.

        Silence is counted in polls, not by the clock, so that a suspended job does not give up when it resumes.
        """
        silent_s = 0.0
        while not (ready := poller.poll(int(PING_INTERVAL_S * 1000))):
            if (silent_s := silent_s + PING_INTERVAL_S) >= self._silence_limit_s:
                raise ConnectionLost
            if self._private:
                self._private.send_signal(signal.SIGCONT)  # nobody else looks after it
            if self._control:
                self.send(Ping())
        return dict(ready)

    def _read_channel(self) -> tuple[Message, int | None] | None:
        try:
            message, fd = self._channel.receive()
        except EOFError:
            raise ConnectionLost from None
        if isinstance(message, Refused):
            raise error_from_wire(message.error)
        return None if isinstance(message, Pong) else (message, fd)

    def _start(self, allowance: Allowance) -> tuple[str, bytes]:
        endpoint = f"ipc://@loaderd-{secrets.token_hex(12)}"  # an abstract socket leaves no file behind
        start = partial(launch, "loaderd.daemon.private:main", endpoint=endpoint, **allowance._asdict())
        self._private, self._channel = wait_out(start)
        self._resources.callback(await_exit, self._private)
        self._resources.callback(self._channel.close)
        self._silence_limit_s = PRIVATE_SILENCE_LIMIT_S
        return endpoint, self._greet("the private daemon")

    def _attach(self, address: str, wait_s: float, advice: str) -> tuple[str, bytes]:
        deadline = time.monotonic() + wait_s
        while True:
            with ExitStack() as attempt, suppress(FileNotFoundError, BlockingIOError, ConnectionError, ConnectionLost):
                folder = self._connect(address, attempt)
                self._silence_limit_s = max(deadline - time.monotonic(), 2 * PING_INTERVAL_S)
                token = self._greet(f"the daemon at {address}")
                self._silence_limit_s = max(wait_limit(SILENCE_LIMIT_S), 2 * PING_INTERVAL_S)
                self._resources.enter_context(attempt.pop_all())
                return f"ipc://{path_through(folder, CONTROL_SOCKET)}", token
            if time.monotonic() > deadline:
                raise DaemonError(f"no daemon answered at {address}{f' within {wait_s:g} s' * bool(wait_s)}. {advice}")
            time.sleep(ATTACH_RETRY_S)

    def _connect(self, address: str, attempt: ExitStack) -> int:
        """Connect the channel to a shared daemon, and return the descriptor of its socket folder."""
        try:
            folder = os.open(address, O_PATH | os.O_DIRECTORY)
            attempt.callback(os.close, folder)
            self._channel = Channel(attempt.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)))
            self._channel.socket.setblocking(False)  # or a stopped daemon's full backlog would block it
            self._channel.socket.connect(path_through(folder, ATTACH_SOCKET))
            self._channel.socket.setblocking(True)
        except (PermissionError, NotADirectoryError) as error:
            raise DaemonError(
                f"the daemon at {address} cannot be reached: {error.strerror}. The address must be the "
                "daemon's socket folder, and this process must run as the daemon's user or in its --group."
            ) from None
        return folder

    def _greet(self, name: str) -> bytes:
        self._channel_only = _poller(self._channel.socket.fileno())
        self.tell(Hello(PROTOCOL_VERSION))
        welcome = self.expect(Welcome)
        if welcome.version != PROTOCOL_VERSION:
            raise DaemonError(
                f"{name} speaks protocol version {welcome.version}, and this client version {PROTOCOL_VERSION}. "
                "Install the same release of loaderd for both."
            )
        return welcome.token


def _terminate(context: zmq.Context[Any]) -> None:
    """Destroy a ZeroMQ context, with signals blocked.

    If one interrupts that, as torch's handler for SIGCHLD can, pyzmq abandons the threads and descriptors.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        context.destroy()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _poller(*sockets: int | zmq.Socket[bytes]) -> zmq.Poller:
    poller = zmq.Poller()
    for member in sockets:
        poller.register(member, zmq.POLLIN)
    return poller
