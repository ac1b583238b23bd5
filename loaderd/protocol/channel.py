"""Messages over a Unix socket, which unlike ZeroMQ carries descriptors and reports the peer's death as EOF."""

from __future__ import annotations

import array
import os
import socket
import weakref
from contextlib import suppress
from typing import ClassVar

from loaderd.errors import ShortageError
from loaderd.protocol.messages import MESSAGE_LIMIT, Message, ProtocolError
from loaderd.system import memfd
from loaderd.system.shortage import NO_DESCRIPTORS

PACKET_BYTES = 32 * 2**10  # well inside any socket buffer
_SPILLED = b"\xc1"  # no msgpack begins so: the message is too long for a packet, and is in the last descriptor
_FD_LIMIT = 2
_FD_SPACE = socket.CMSG_SPACE(_FD_LIMIT * 4)
# As ints, since enums are slow to combine.
_CLOSE_ON_EXEC, _NO_WAIT = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_DONTWAIT)
_TRUNCATED = int(socket.MSG_TRUNC | socket.MSG_CTRUNC)


class Channel:
    """One end of a Unix socket that carries whole messages, each with at most one descriptor.

    Every channel is closed in forked children, so that the peer's EOF means that this very process is gone.
    """

    _all: ClassVar[weakref.WeakSet[Channel]] = weakref.WeakSet()

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        Channel._all.add(self)

    @staticmethod
    def pair() -> tuple[Channel, socket.socket]:
        """Create a channel, and the socket at its other end to hand to a new process."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return Channel(ours), theirs

    @staticmethod
    def inherit(fd: int) -> Channel:
        """Wrap a socket descriptor from another process as a blocking channel, which then owns it."""
        os.set_inheritable(fd, False)
        inherited = socket.socket(fileno=fd)
        inherited.setblocking(True)
        return Channel(inherited)

    @property
    def is_closed(self) -> bool:
        return self.socket.fileno() < 0

    def send(self, message: Message, fd: int | None = None) -> None:
        """Send a message, and a copy of `fd` if one is given. The caller still owns `fd`.

        A message longer than a packet travels in a memfd. Raises ValueError if it is over MESSAGE_LIMIT.
        """
        data, fds = message.encode(), [] if fd is None else [fd]
        if len(data) <= PACKET_BYTES:
            self._send_packet(data, fds)
            return
        if len(data) > MESSAGE_LIMIT:
            raise ValueError(f"a message of {len(data):,} bytes is over the limit of {MESSAGE_LIMIT:,}")
        with open(memfd.create("loaderd-message"), "wb", buffering=0) as spill:
            spill.write(data)
            self._send_packet(_SPILLED, [*fds, spill.fileno()])

    def receive(self, *, wait: bool = True) -> tuple[Message, int | None]:
        """Return the next message and its descriptor, which the caller closes.

        Raises EOFError once the peer is gone, BlockingIOError if nothing has arrived and `wait` is false, ProtocolError
        for an invalid message, and ShortageError if this process had no room for the descriptor.
        """
        data, ancillary, outcome, _ = self._receive_packet(_CLOSE_ON_EXEC | (0 if wait else _NO_WAIT))
        fds = [fd for _, _, packed in ancillary for fd in array.array("i", packed)]
        try:
            if not data:
                raise EOFError
            if outcome & _TRUNCATED:
                if outcome & socket.MSG_CTRUNC and len(fds) < _FD_LIMIT:  # the kernel had no number for one
                    raise ShortageError(f"a message was lost: {NO_DESCRIPTORS}")
                raise ProtocolError("a message that is too long, or has too many descriptors")
            if data == _SPILLED and fds:
                data = _read_spilled(fds[-1])
                os.close(fds.pop())
            return Message.decode(data), fds.pop(0) if fds else None
        finally:
            for fd in fds:
                os.close(fd)

    def close(self) -> None:
        self.socket.close()

    def _receive_packet(self, flags: int) -> tuple[bytes, list[tuple[int, int, bytes]], int, object]:
        # The peer may have left with messages unread. Linux reports that once, before the peer's own last messages;
        # gVisor reports it for good.
        for _ in range(2):
            with suppress(ConnectionResetError):
                return self.socket.recvmsg(PACKET_BYTES, _FD_SPACE, flags)
        raise EOFError

    def _send_packet(self, data: bytes, fds: list[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)


def path_through(folder_fd: int, name: str) -> str:
    """Return a short path to a socket in an open folder: socket paths end at 107 bytes, and folders' paths do not."""
    return f"/proc/self/fd/{folder_fd}/{name}"


def _read_spilled(fd: int) -> bytes:
    if not memfd.is_memory(fd):
        raise ProtocolError("a message in something other than a memfd")
    if (size := os.fstat(fd).st_size) > MESSAGE_LIMIT:
        raise ProtocolError(f"a message of {size:,} bytes")
    return os.pread(fd, size, 0)


def _close_all() -> None:
    for channel in list(Channel._all):
        channel.close()


os.register_at_fork(after_in_child=_close_all)
