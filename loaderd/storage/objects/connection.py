"""Call the gateway, and launch it if it is not running.

Processes that descend from one another share a secret, and by it one gateway, if their environments are the same. It
listens on an abstract socket, and leaves soon after its last connection has closed.
"""

from __future__ import annotations

import hashlib
import os
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any
from weakref import WeakSet, finalize

from loaderd.errors import ShortageError, error_from_wire
from loaderd.protocol.launch import launch
from loaderd.protocol.messages import Listen
from loaderd.storage.objects.wire import LENGTH, Greeting, Range, Reply, frame, parse
from loaderd.storage.traffic import Traffic
from loaderd.system.extras import require
from loaderd.system.shortage import RETRY_DELAYS_S, naming_shortages

ATTEMPTS = 5  # at a call, since the gateway may be leaving or be killed
HINTS_AT_ONCE = 4096
BUFFERS_AT_ONCE = 1024  # Linux's IOV_MAX
# After an outage has been reported, calls fail at once for this long. Every other route to the batch, and each retry
# after a shortage, would otherwise wait it out again.
OUTAGE_STANDS_S = 2 * sum(RETRY_DELAYS_S)
_CREDENTIALS = struct.Struct("3i")  # a peer's pid, uid and gid

_SECRET = os.urandom(16)
_sockets: WeakSet[socket.socket] = WeakSet()


def _close_all(sockets: list[socket.socket]) -> None:
    while sockets:
        sockets.pop().close()


os.register_at_fork(after_in_child=lambda: _close_all(list(_sockets)))

Receiver = Callable[[Any], Sequence[memoryview]]  # given a call's result, says where the bytes that follow it go


class Gateway:
    """One bucket's connections to the gateway: one for each thread that is calling. A forked child makes its own."""

    def __init__(self, url: str, options: dict[str, Any], traffic: Traffic, patience_s: float, *, is_indexed: bool):
        self._greeting, self._traffic = Greeting(_SECRET, url, options, patience_s, is_indexed), traffic
        self._idle: list[socket.socket] = []
        self._hints: list[tuple[Range, bool]] = []
        self._outage: tuple[float, str] = 0.0, ""  # until when it stands, and its message
        finalize(self, _close_all, self._idle)

    def call(self, *message: Any, into: Receiver | None = None) -> Any:
        """Return the result of a call. Raises DataError, or ShortageError for an outage."""
        if (began := time.monotonic()) < self._outage[0]:
            raise ShortageError(self._outage[1])
        reply = self._exchange(self._take_hints() + frame(message), lambda link: _receive_reply(link, into))
        self._traffic.requests += reply.requests
        self._traffic.retries += reply.retries
        self._traffic.network_bytes += reply.network_bytes
        self._traffic.network_s += time.monotonic() - began
        match reply.error:
            case None:
                return reply.result
            case ["DaemonError", str(cause)]:
                self._outage = time.monotonic() + OUTAGE_STANDS_S, cause
                raise ShortageError(cause)
        raise error_from_wire(reply.error)

    def hint(self, wanted: Range, *, is_block: bool) -> None:
        """Note a range to prefetch. It is sent with the next call or `flush`, so that neighbours can be merged."""
        self._hints.append((wanted, is_block))
        if len(self._hints) >= HINTS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if hints := self._take_hints():
            with suppress(ShortageError):  # reading will report it
                self._exchange(hints, lambda _: None)

    def close(self) -> None:
        """Close the connections, which drops what they have prefetched. A later call makes a new one."""
        self._hints.clear()
        _close_all(self._idle)

    def _take_hints(self) -> bytes:
        hints, self._hints = self._hints, []
        return frame(("prefetch", hints)) if hints else b""

    def _exchange(self, frames: bytes, receive: Callable[[socket.socket], Any]) -> Any:
        for _ in range(ATTEMPTS):
            with naming_shortages(f"{self._greeting.url} cannot be read"), ExitStack() as on_failure:
                with suppress(ConnectionError):
                    link = on_failure.enter_context(self._take_idle() or self._connect())
                    link.sendall(frames, socket.MSG_NOSIGNAL)
                    received = receive(link)
                    on_failure.pop_all()
                    self._idle.append(link)
                    return received
                self.close()
        raise ShortageError(f"the process that reads {self._greeting.url} keeps ending; its error output says why")

    def _take_idle(self) -> socket.socket | None:
        with suppress(IndexError):
            while (link := self._idle.pop()).fileno() < 0:  # it was the parent's
                pass
            return link
        return None

    def _connect(self) -> socket.socket:
        family = hashlib.sha256(_SECRET + repr(sorted(os.environb.items())).encode())
        _launch_unless_running(address := f"\0loaderd-gateway-{family.hexdigest()[:32]}")
        with ExitStack() as on_failure:
            (link := on_failure.enter_context(_new_socket())).connect(address)
            _, user, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
            if user != os.geteuid():  # it must not be told the credentials
                raise ShortageError(f"user {user} has taken the socket of the process that reads {self._greeting.url}")
            link.sendall(frame(self._greeting), socket.MSG_NOSIGNAL)
            on_failure.pop_all()
        return link


def _new_socket() -> socket.socket:
    _sockets.add(made := socket.socket(socket.AF_UNIX))
    made.settimeout(None)  # whatever default the user's program has set
    return made


def _launch_unless_running(address: str) -> None:
    """Whoever can bind the address launches the gateway. The others' connections wait in its backlog meanwhile."""
    with _new_socket() as listener:
        try:
            listener.bind(address)
        except OSError:
            return
        listener.listen(socket.SOMAXCONN)
        require("obstore", extra="cloud")
        process, channel = launch("loaderd.storage.objects.gateway.server:main")
        with process, closing(channel):  # it forks and leaves, since it outlives the reader that happened to come first
            channel.send(Listen(_SECRET), listener.fileno())


def _receive_reply(link: socket.socket, into: Receiver | None) -> Reply:
    _fill(link, [memoryview(length := bytearray(LENGTH.size))])
    _fill(link, [memoryview(packed := bytearray(*LENGTH.unpack(length)))])
    reply = Reply(*parse(packed))
    if into and not reply.error:
        _fill(link, into(reply.result))
    return reply


def _fill(link: socket.socket, buffers: Sequence[memoryview]) -> None:
    rest, at = [buffer for buffer in buffers if len(buffer)], 0
    while at < len(rest):
        if not (count := link.recvmsg_into(rest[at : at + BUFFERS_AT_ONCE], 0, socket.MSG_WAITALL)[0]):
            raise ConnectionResetError
        while count and count >= len(rest[at]):
            count, at = count - len(rest[at]), at + 1
        if count:
            rest[at] = rest[at][count:]
